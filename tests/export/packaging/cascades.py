"""The tiny model under each task, with thresholds that spread its images over the exits."""

import numpy as np

from dfbnet.engines import Classifier
from dfbnet.engines.bundle.bundle import Bundle
from dfbnet.engines.evaluation.exit_answers import ExitAnswers
from dfbnet.engines.runtime.tasks import task_of
from helpers import PREPROCESSING, edit_manifest, forcing

_WEIGHTS = {"bias": -1, "odds": 0.5, "margin": 0.3, "lead": 0.2, "spread": -0.2}
_WEIGHTS |= {"same_top": 0.5, "earlier_odds": 0.4}
_FLAGS = [{"class_id": 1, "above": 0.6}, {"class_id": 4}]
_SAME = {"kind": "same-decision", "sharpness": [0.7, 1.3]}
_TAGS = {"kind": "multi-label", "tag_thresholds": [0.6]}
_GUARD = {
    "classes": [{"class_id": 0, "cut": 0.25}, {"class_id": 3, "cut": 0.3}],
    "floors": [0.3, 0],
}
# Changes to a manifest. Those with a `kind` are for the tagger, whose graphs end in sigmoids.
TASKS = {
    "one label": {},
    "learned": {"gate": {"kind": "learned", "weights": [_WEIGHTS] * 2}},
    "guarded": {
        "gate": {
            "kind": "learned",
            "weights": [_WEIGHTS] * 2,
            "sharpness": [2, 0.6],
            "guard": _GUARD,
        }
    },
    "flags": {"task": {"flags": _FLAGS}, "gate": _SAME | {"flag_weights": [2, 3]}},
    "top sigmoid": {"task": {"kind": "top-sigmoid"}, "gate": _SAME},
    "tags": {"task": _TAGS, "gate": _SAME},
    "tags, guarded": {
        "task": _TAGS,
        "gate": _SAME | {"guard": _GUARD | {"classes": [{"class_id": 3, "cut": 0.5}]}},
    },
    "tags, a flag": {"task": _TAGS | {"flags": [{"class_id": 1, "above": 0.9}]}, "gate": _SAME},
    "tag overlap": {"task": _TAGS, "gate": _SAME | {"kind": "tag-overlap"}},
}


def has_sigmoids(task):
    return "kind" in TASKS[task].get("task", {})


def spread_over_exits(bundle, pixels, **changes):
    """Returns the answers that the bundle then gives."""
    edit_manifest(bundle, **changes)
    with Classifier.load(bundle) as classifier:
        by_exit = [classifier.classify(pixels, forcing(index)) for index in range(3)]
        scores = np.array([[answer.probabilities for answer in row] for row in by_exit])
        task, thresholds = task_of(Bundle.open(bundle).manifest), []
        remaining = np.ones(len(pixels), bool)
        for gates in ExitAnswers.from_scores(scores, task).confidences:
            # In the widest gap around the top third, so that there is no near tie.
            different = np.unique(gates[remaining])
            near = different[len(different) * 2 // 3 - 2 :][:4]
            thresholds.append(float(near[np.diff(near).argmax() :][:2].mean()))
            remaining &= gates <= thresholds[-1]
        answers = classifier.classify(pixels, thresholds)
    edit_manifest(bundle, thresholds=thresholds)
    assert len({(answer.exit, answer.fused) for answer in answers}) == 4
    return answers


def normalised(pixels):
    values = (np.array(pixels) / 255 - PREPROCESSING.mean) / PREPROCESSING.std
    return values.transpose(0, 3, 1, 2).astype(np.float32)


def probabilities(answers):
    return np.array([answer.probabilities for answer in answers])
