from functools import partial

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from dfbnet.engines import Classifier
from dfbnet.engines.bundle.bundle import Bundle, roll_back
from dfbnet.engines.images.pixels import to_pixels
from dfbnet.engines.images.resizing import RESIZERS, resize_quickly
from dfbnet.engines.model import Model
from helpers import PREPROCESSING, certify_by_hand, edit_manifest, encode, run_in_process


def noise(height, width):
    return np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8)


@pytest.mark.parametrize("interpolation", ["nearest", "bilinear", "bicubic", "lanczos"])
@pytest.mark.parametrize("shape", [(375, 500), (90, 61), (224, 300), (1, 400), (2500, 2400)])
@pytest.mark.parametrize("more", [{"resize": 256}, {"squash": True}, {"channels": "grey"}])
def test_the_quick_way_is_within_rounding_of_pillows(interpolation, shape, more):
    changes = {"size": 224, "resize": 224, "interpolation": interpolation} | more
    preprocessing, image = PREPROCESSING.model_copy(update=changes), Image.fromarray(noise(*shape))
    quick = to_pixels(image, preprocessing, resize=resize_quickly).astype(int)
    difference = abs(quick - to_pixels(image, preprocessing))
    assert (difference.max() <= 2, difference.mean() < 0.05) == (True, True)


@given(st.integers(1, 700), st.integers(1, 700), st.integers(100, 140), st.integers(0, 40))
def test_any_size_and_crop_keeps_the_same_part(height, width, size, margin):
    preprocessing = PREPROCESSING.model_copy(update={"size": size, "resize": size + margin})
    # Never clipped, so that it does not matter which side Pillow scales first.
    image = Image.fromarray(noise(height, width) // 2 + 64)
    quick = to_pixels(image, preprocessing, resize=resize_quickly).astype(int)
    assert abs(quick - to_pixels(image, preprocessing)).max() <= 2


@pytest.mark.parametrize("exact", [True, False])
def test_the_server_resizes_quickly_by_default(bundle, monkeypatch, exact):
    used = []

    def spy(*arguments):
        used.append(True)
        return resize_quickly(*arguments)

    monkeypatch.setitem(RESIZERS, "quick", spy)
    model = Model.load(bundle)
    squashing = {"preprocessing": PREPROCESSING.model_copy(update={"squash": True})}
    object.__setattr__(model.bundle, "manifest", model.bundle.manifest.model_copy(update=squashing))

    async def scenario(client):
        return await client.post("/classify", content=encode(noise(120, 160)))

    assert run_in_process("alone", model, scenario, exact_resize=exact).is_success
    assert bool(used) != exact


@pytest.mark.parametrize("proved_with", ["exact", "quick"])
def test_a_certified_bundle_is_resized_as_it_was_proved(own_bundle, monkeypatch, proved_with):
    used = []

    def spy(name, resize, *arguments):
        used.append(name)
        return resize(*arguments)

    for name, resize in RESIZERS.items():
        monkeypatch.setitem(RESIZERS, name, partial(spy, name, resize))
    edit_manifest(own_bundle, preprocessing=PREPROCESSING.model_dump() | {"squash": True})
    certify_by_hand(own_bundle, (0.5, 0.5, 0.0), resizing=proved_with)
    image = encode(noise(120, 160))

    async def scenario(client):
        return await client.post("/classify", content=image)

    assert run_in_process("alone", Model.load(own_bundle), scenario).is_success
    with Classifier.load(own_bundle) as classifier:
        classifier.classify([image])
    assert used == [proved_with] * 2


def test_a_proof_with_the_other_resizing_is_a_version_that_can_be_rolled_back(own_bundle):
    certify_by_hand(own_bundle, (0.5, 0.5, 0.0), resizing="exact")
    first = Bundle.open(own_bundle).manifest
    certify_by_hand(own_bundle, (0.5, 0.5, 0.0), resizing="quick")
    assert Bundle.open(own_bundle).manifest.version != first.version
    assert roll_back(own_bundle) == first
