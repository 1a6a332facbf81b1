"""`optimize` stores the guard that its proof chose, and describes the bundle with it."""

import numpy as np
import pytest

from dfbnet.engines.bundle.bundle import Bundle
from dfbnet.engines.bundle.task_spec import GuardSpec
from dfbnet.engines.calibration.class_guard import ClassGuard
from dfbnet.export.optimizer.summary import summarise_optimize


@pytest.mark.slow
def test_the_guard_reaches_the_bundle_and_the_summary(run_job, costs, only_small, monkeypatch):
    def guard_for(self, *_):
        # No colour collapses. The real choice reads these, of the search's images and the proof's.
        assert self._missed_scores([0]).shape == (1, 300)
        return GuardSpec(classes=[{"class_id": 1, "cut": 0}], floors=[0])

    costs.by_word["small"] = 0.05
    costs.first_exit = 0.01
    monkeypatch.setattr(ClassGuard, "_guard_for", guard_for)
    monkeypatch.setattr("dfbnet.export.optimizer.proof.LEAST_MEASURED_GAIN", 0.5)
    result = run_job(train_minutes=0)
    manifest = Bundle.open(result.bundle).manifest
    assert manifest.gate.guard.cuts == {1: 0}
    assert manifest.certificate == result.certificate
    # With a cut of 0, only that colour's own answers leave early.
    np.testing.assert_allclose(result.exit_ratios[0], 1 / 3, atol=0.1)
    assert f"Guarded         {manifest.labels[1]}, " in summarise_optimize(result)
