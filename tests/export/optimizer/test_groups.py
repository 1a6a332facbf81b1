"""The optimiser on a sample of bursts."""

import numpy as np
import pytest
from colours import PREPROCESSING

from dfbnet.engines.bundle.bundle import Bundle
from dfbnet.engines.bundle.model_metadata import Preprocessing
from dfbnet.engines.images.digests import digest, seen_images
from dfbnet.export.optimizer.sample import read_sample
from dfbnet.export.optimizer.summary import summarise_optimize
from helpers import save_images


def bursts_of(photos, lengths):
    frames = np.repeat(photos, lengths, axis=0)
    return frames + np.random.default_rng(0).integers(0, 4, frames.shape, np.uint8)


def test_one_image_stands_for_each_group_and_long_bursts_come_no_earlier(photos, tmp_path):
    frames = bursts_of(photos[:200], [1, 8] * 100)
    sample = read_sample(save_images(frames, tmp_path), Preprocessing(**PREPROCESSING), "quick")
    assert (len(sample), sample.groups[:200]) == (200, tuple(range(200)))
    assert sum(group < 100 for group in sample.groups) == pytest.approx(450, abs=60)


@pytest.mark.slow
@pytest.mark.parametrize(("bound", "step"), [(0.02, "proving"), (0.5, "choosing exits")])
def test_too_few_groups_give_the_model_as_it_is(bound, step, photos, run_job, tmp_path):
    (folder := tmp_path / "bursts").mkdir()
    result = run_job(data=save_images(bursts_of(photos[:15], 8), folder), max_disagreement=bound)
    assert result.certificate is None
    assert result.obstacle.startswith(step)
    assert "the 120 images form only 15 groups" in result.obstacle


@pytest.mark.slow
def test_no_burst_is_in_both_the_search_and_the_proof(photos, run_job, costs, only_small, tmp_path):
    costs.by_word["small"] = 0.05
    (folder := tmp_path / "bursts").mkdir()
    result = run_job(data=save_images(frames := bursts_of(photos, 3), folder), train_minutes=0)
    assert "300 among 900 images, of which the proof had 150" in summarise_optimize(result)
    bundle = Bundle.open(result.bundle)
    seen = seen_images(bundle.path(bundle.manifest.checkpoint))
    is_seen = np.reshape([digest(frame.tobytes()) in seen for frame in frames], (300, 3))
    assert np.bincount(is_seen.sum(axis=1)).tolist() == [150, 0, 0, 150]
    assert (result.certificate.tested, result.certificate.provisional) == (450, False)
