"""Tests a certificate against new images, allowing for chance."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from dfbnet.engines.bundle.certificate import Certificate, Risk
from dfbnet.engines.calibration.bounds import is_refuted, share_interval
from dfbnet.engines.calibration.evidence import Evidence
from dfbnet.engines.calibration.trials import ThresholdTrial
from dfbnet.engines.evaluation.claims import RISKS, describe_recall
from dfbnet.engines.evaluation.scored_images import ScoredImages
from dfbnet.engines.runtime.task import Floats, Mask
from dfbnet.engines.runtime.thresholds import Thresholds

INTERVAL_CONFIDENCE = 0.95


def contradictions(certificate: Certificate, sample: ScoredImages) -> Iterator[str]:
    """For a true certificate, P(any contradiction) <= 1 - confidence."""
    risk, answers = certificate.risk, replace(sample.answers, risk=certificate.risk)
    truth = sample.truth if risk == "accuracy_loss" else None
    trial, evidence = ThresholdTrial.run(certificate.thresholds, answers, truth), _evidence(sample)
    flags = answers.task.flag_labels if certificate.min_recall else ()
    confidence = 1 - (1 - certificate.confidence) / (1 + len(flags))

    def excess(risk: Risk, losses: Floats | Mask, among: Evidence, bound: float) -> float | None:
        if not len(among) or (seen := float(losses[among.images].mean())) <= bound:
            return None
        means, weights = among.by_group(losses)
        return seen if is_refuted(risk, means, bound, confidence, weights) else None

    can_tell = risk != "accuracy_loss" or truth is not None
    if can_tell and (seen := excess(risk, trial.losses, evidence, certificate.bound)):
        yield f"{seen:.2%} of {RISKS[risk]}, where it allows {certificate.bound * 100:g}%"
    recall = certificate.min_recall or 0
    for flag, label in enumerate(flags):
        flagged = evidence.among(answers.flagged[:, flag])
        if seen := excess("disagreement", trial.lost_flags[:, flag], flagged, 1 - recall):
            found = describe_recall(answers.task.spec, label, 1 - seen)
            yield f"{found}, where it promises {recall * 100:g}%"


def disagreement_interval(thresholds: Thresholds, sample: ScoredImages) -> tuple[float, float]:
    changed = sample.answers.changed(sample.answers.replay(thresholds)[1])
    low, high = share_interval(*_evidence(sample).by_group(changed), INTERVAL_CONFIDENCE)
    # The largest groups weigh less in the interval than in the share.
    return min(low, float(changed.mean())), max(high, float(changed.mean()))


def _evidence(sample: ScoredImages) -> Evidence:
    shuffled = np.random.default_rng(0).permutation(np.unique(sample.groups))
    return Evidence.of(sample.groups, shuffled)
