"""The first step: the user's model, the goal, the sample, and the back ends that may serve."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace

from dfbnet.engines.bundle.certificate import Resizing
from dfbnet.engines.bundle.goal import Goal
from dfbnet.engines.cli.options import decode_on_with
from dfbnet.engines.errors import DfbnetError
from dfbnet.engines.images.jpeg import DecodeOn
from dfbnet.export.int8.sample import IMAGES_AFTER_A_SEARCH
from dfbnet.export.optimizer.earlier_exits import EarlierExits
from dfbnet.export.optimizer.pixel_store import PixelStore
from dfbnet.export.optimizer.preprocessing.expect_check import check_expected
from dfbnet.export.optimizer.preprocessing.processor_check import check_processor
from dfbnet.export.optimizer.sample import Sample, read_sample
from dfbnet.export.optimizer.settings import OptimizerSettings
from dfbnet.export.optimizer.teacher import Teacher
from dfbnet.export.optimizer.work_folder import WorkFolder, work_folder
from dfbnet.export.target import ServingTarget, needing_memory_on
from dfbnet.models.loaders.preprocessing_options import PreprocessingOptions


@dataclass(frozen=True)
class Inputs:
    settings: OptimizerSettings
    # The back ends to try, in order. All are on one device.
    targets: list[ServingTarget]
    work: WorkFolder
    teacher: Teacher
    goal: Goal
    sample: Sample
    pixels: PixelStore
    # False for `attach`, whose sample need not be large enough for a proof.
    will_prove: bool
    # The exits in `out`, if they were made for an earlier version of the model.
    earlier: EarlierExits | None

    @property
    def decode_on(self) -> DecodeOn:
        return decode_on_with(self.settings.exact_resize, self.settings.decode_on)


@contextmanager
def open_inputs(settings: OptimizerSettings, will_prove: bool = True) -> Iterator[Inputs]:
    assert settings.source is not None
    targets = serving_targets(settings, int8_by_default=will_prove)
    # A bundle with no certificate is served with Pillow's resizing.
    resizing: Resizing = "quick" if will_prove and not settings.exact_resize else "exact"
    with work_folder(settings.out, settings.keep_scores) as work:
        teacher = load_teacher(settings, targets[0].gpu)
        goal = Goal.for_task(
            teacher.metadata.task,
            settings.max_disagreement,
            settings.min_recall,
            settings.confidence,
        )
        sample = read_sample(settings.source, teacher.preprocessing, resizing, settings.max_images)
        check_processor(teacher, PreprocessingOptions.of(settings), sample.images.paths)
        targets = [_without_int8_if_too_few(target, len(sample)) for target in targets]
        earlier = EarlierExits.find(settings.out, teacher, sample, goal) if will_prove else None
        sample = earlier.sample if earlier else sample
        with closing(PixelStore(sample.images, work.scratch)) as pixels:
            yield Inputs(
                settings, targets, work, teacher, goal, sample, pixels, will_prove, earlier
            )


def serving_targets(
    settings: OptimizerSettings, int8_by_default: bool = True
) -> list[ServingTarget]:
    targets = ServingTarget.choices(
        settings.backend,
        settings.device,
        settings.precision,
        int8_by_default,
        settings.batch_size,
        settings.threads,
    )
    if settings.decode_on == "gpu" and targets[0].gpu is None:
        raise DfbnetError("--decode-on gpu needs a GPU, and this run is on the CPU")
    return targets


def load_teacher(settings: OptimizerSettings, gpu: int | None) -> Teacher:
    """With the preprocessing that gives the answers of `--expect`, if there are any."""
    teacher = Teacher.load(settings, gpu)
    with needing_memory_on(gpu):
        teacher.expected_answers = check_expected(teacher, settings)
    return teacher


def _without_int8_if_too_few(target: ServingTarget, images: int) -> ServingTarget:
    """The ranges of int8 must come from images that the search would have used in any case."""
    if images >= (needed := 2 * IMAGES_AFTER_A_SEARCH) or target.no_int8_reason:
        return target
    return replace(target, no_int8_reason=f"int8 takes {needed} images")
