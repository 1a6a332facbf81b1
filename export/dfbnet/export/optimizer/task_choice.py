"""The task, from what the user asks for and what the model says of itself."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from dfbnet.engines.bundle.goal import check_min_recall
from dfbnet.engines.bundle.task_spec import Flag, GateSpec, TaskKind, TaskSpec
from dfbnet.engines.errors import DfbnetError
from dfbnet.engines.images.folders import match_labels
from dfbnet.export.optimizer.filter_choice import as_typed, filter_task, request_for
from dfbnet.models.loaders.pretrained import Activation, Pretrained
from dfbnet.models.loaders.questions import Question
from dfbnet.models.loaders.raw_outputs import RawRequest, choose_raw
from dfbnet.models.loaders.tag_lists import TagList
from dfbnet.models.loaders.task_files import read_tag_thresholds

_FOR_RAW_SCORES = "For raw scores, such as a rating or an embedding, pass --keep-if RULE or --raw"
_OF_ONE_OUTPUT = Question(
    "Output: the model gives one number, which may be a logit or a raw score. If a sigmoid of it "
    f"decides between two classes, pass --one-label. {_FOR_RAW_SCORES}"
)
_OF_THE_THRESHOLD = Question(
    "Tag threshold: this model often scores a correct tag far below 0.5. Pass --tag-threshold "
    "with the value that your code uses",
    {"tag_threshold": 0.01},
)
_TAG_THRESHOLD = 0.5


@dataclass(frozen=True)
class TaskOptions:
    """The options of `OptimizerSettings` that choose the task."""

    flag: Sequence[str] | None = None
    min_recall: float | None = None
    multi_label: bool = False
    tag_threshold: float | Path | None = None
    top_label: bool = False
    one_label: bool = False
    accept_above: Sequence[float] | None = None
    raw: bool = False
    keep_if: Sequence[str] | None = None
    also_return: Sequence[str] | None = None
    # No option, but the label file, if it has categories.
    tag_list: TagList | None = None

    @classmethod
    def of(cls, settings: object) -> Self:
        return cls(**{name: getattr(settings, name, None) for name in vars(cls())})  # type: ignore[arg-type]

    @property
    def raw_request(self) -> RawRequest | None:
        if not (self.raw or self.keep_if or self.also_return):
            return None
        return request_for(self.keep_if or (), self.also_return or ())

    @property
    def names_a_task(self) -> bool:
        return self.one_label or self.multi_label or self.top_label

    def questions(
        self, model: Pretrained, activations: Sequence[Activation], outputs: int
    ) -> tuple[Question, ...]:
        """`activations` are empty if the model does not say that it needs a softmax or sigmoids."""
        of_wd14: tuple[Question, ...] = ()
        if self.tag_list and self.tag_list.is_wd14 and not model.manifest:
            of_wd14 = (self.tag_list.threshold_question(),) * (self.tag_threshold is None)
        if activations or self.names_a_task:
            if of_wd14 and self._kind(activations) == "multi-label":
                return of_wd14
            needs_one = self.multi_label and model.has_low_sigmoids and self.tag_threshold is None
            return (_OF_THE_THRESHOLD,) * needs_one
        if outputs == 1:
            return (_OF_ONE_OUTPUT,)
        is_for_tags = self.tag_threshold is not None or (self.min_recall and not self.flag)
        is_a_tagger = is_for_tags or of_wd14 or re.search(r"tag(s|ger)", model.name, re.I)
        text = (
            f"Outputs: the model gives {outputs} numbers, with no softmax or sigmoid. Pass "
            "--one-label if your code takes the top class of a softmax, --multi-label if it takes "
            "every tag whose sigmoid is above a threshold, or --top-label if it takes the top "
            f"sigmoid. {_FOR_RAW_SCORES}"
        )
        return (Question(text, {"multi_label" if is_a_tagger else "one_label": True}), *of_wd14)

    def task(
        self,
        labels: Sequence[str],
        aliases: Sequence[str],
        activations: Sequence[Activation],
        stored: TaskSpec | None = None,
    ) -> TaskSpec:
        """Whatever is not asked for is as in `stored`, the task of the model's bundle."""
        kind = self._kind(activations)
        flags = [_flag(text, labels, aliases) for text in self.flag or ()]
        if stored:
            kind = kind if self.names_a_task else stored.kind
            flags = flags or [*stored.flags]
        by_class = {flag.class_id: flag for flag in flags}
        if twice := [flag for flag in flags if flag != by_class[flag.class_id]]:
            raise DfbnetError(f"--flag has {labels[twice[0].class_id]!r} twice; give it one test")
        # In the labels' order, so that the order of the --flag options changes no version.
        in_order = tuple(by_class[class_id] for class_id in sorted(by_class))
        cutoffs = self._tag_thresholds(kind, labels)
        if stored and stored.kind == kind and self.tag_threshold is None:
            cutoffs = stored.tag_thresholds
        cuts = tuple(sorted({*(self.accept_above or (stored.accept_above if stored else ()))}))
        if cuts and kind == "multi-label":
            raise DfbnetError(
                "--accept-above is for the top class, and this model's decision is a set of tags. "
                "Pass --top-label if you act on its top class, or else --tag-threshold"
            )
        task = TaskSpec(kind=kind, flags=in_order, tag_thresholds=cutoffs, accept_above=cuts)
        check_min_recall(task, self.min_recall)
        return task

    def raw_task(
        self, model: Pretrained, width: int, labels: Path | Sequence[str] | None
    ) -> TaskSpec:
        """`width` is how many numbers the model gives. A bundle keeps its rules, unless asked."""
        has_cuts = self.flag or self.accept_above or self.tag_threshold is not None
        if self.names_a_task or has_cuts or not (self.raw_request or model.manifest):
            raise DfbnetError(
                f"{model.name} is a regression model or a filter, and has no classes. "
                f"{_FOR_RAW_SCORES}, and no option of a classifier"
            )
        choice = model.raw or choose_raw(model.name, {"logits": (width,)}, RawRequest())
        rules, own_labels = self.keep_if or (), model.labels
        if model.manifest:
            rules, own_labels = rules or (() if self.raw else as_typed(model.manifest.task)), ()
        task = filter_task(choice, rules, self.also_return or (), labels, own_labels)
        check_min_recall(task, self.min_recall)
        return task

    def gate(self, task: TaskSpec) -> GateSpec:
        """The gate's sharpness and weights are fitted later."""
        if task.is_multi_label and self.min_recall:
            return GateSpec(kind="tag-overlap")
        return GateSpec() if task == TaskSpec() else GateSpec(kind="same-decision")

    def _kind(self, activations: Sequence[Activation]) -> TaskKind:
        if not (self.multi_label or self.top_label):
            if [*activations[:1]] == ["sigmoid"]:
                # A softmax would give other probabilities than the model's own.
                return "top-sigmoid" if self.one_label else "multi-label"
            return "one-label"
        if activations and "sigmoid" not in activations:
            raise DfbnetError(
                f"{'--multi-label' if self.multi_label else '--top-label'} needs a sigmoid for "
                "each of several classes, and this model's probabilities add up to 1. To act on "
                "one class above a probability, pass --flag LABEL=P"
            )
        return "multi-label" if self.multi_label else "top-sigmoid"

    def _tag_thresholds(self, kind: TaskKind, labels: Sequence[str]) -> tuple[float, ...]:
        given = self.tag_threshold
        if kind != "multi-label":
            if given is not None:
                raise DfbnetError("--tag-threshold is for a model with many labels: --multi-label")
            return ()
        if isinstance(given, Path):
            if "=" in str(given) and not given.is_file():
                if not self.tag_list:
                    raise DfbnetError(
                        "--tag-threshold by category needs a --labels file with the columns "
                        "`name` and `category`"
                    )
                return self.tag_list.thresholds(str(given), labels)
            if not given.is_file():
                raise DfbnetError(
                    f"--tag-threshold takes a number or a file, and {given} is neither"
                )
            return read_tag_thresholds(given, labels)
        if given is not None and not 0 < given < 1:
            raise DfbnetError(f"--tag-threshold must lie between 0 and 1, not {given:g}")
        return (given or _TAG_THRESHOLD,)


def _flag(text: str, labels: Sequence[str], aliases: Sequence[str]) -> Flag:
    name, above = text, None
    # A label may contain "=" itself.
    if "=" in text and text not in labels:
        name, _, number = text.rpartition("=")
        try:
            above = float(number)
        except ValueError:
            above = 0
        if not 0 < above < 1:
            raise DfbnetError(
                f"--flag takes LABEL or LABEL=P, with P between 0 and 1, not {text!r}"
            )
    (class_id,) = match_labels([name.strip()], labels, aliases, "flag")
    return Flag(class_id=class_id, above=above)
