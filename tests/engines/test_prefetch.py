"""Pixels that go up while the GPU works must reach the right rows."""

from contextlib import closing

import numpy as np
import pytest

from dfbnet.engines.model import Model
from dfbnet.engines.runtime import prefetch
from dfbnet.engines.runtime.chain import ImageRow
from helpers import MAX_BATCH, forcing


@pytest.fixture
def chain(gpu, bundle, pixels, monkeypatch):
    # A small ring that no batch divides, so that it fills and wraps.
    monkeypatch.setattr(prefetch, "_AHEAD", 11)
    monkeypatch.setattr(prefetch, "_PIECE_BYTES", 3 * pixels[0].nbytes)
    with closing(Model.load(bundle, backend="onnxruntime").chain) as chain:
        gpu.forget()
        yield chain


@pytest.mark.parametrize("polls", [0, 1, 2, 100])
def test_rows_get_their_own_pixels_however_long_a_step_takes(gpu, chain, pixels, scores, polls):
    gpu.polls_per_step = polls
    exits = np.random.default_rng(polls).integers(0, 3, len(pixels))
    rows = chain.complete(pixels, list(map(forcing, exits)))
    expected = scores[exits, np.arange(len(pixels))]
    np.testing.assert_allclose([row.answer() for row in rows], expected, atol=1e-4)
    assert sum(gpu.uploaded) == sum(image.nbytes for image in pixels)


def test_only_the_first_batch_keeps_a_slow_gpu_waiting(gpu, chain, pixels, monkeypatch):
    gpu.polls_per_step, between_steps = 100, []
    device = chain.workspace.device
    upload = device.upload
    monkeypatch.setattr(device, "upload", lambda *a: between_steps.append(len(a[1])) or upload(*a))
    chain.complete(pixels, [forcing(0)] * len(pixels))
    assert between_steps == [MAX_BATCH]


@pytest.mark.parametrize("given_up", [[8], [10], [15], [17], range(8, 16)], ids=str)
def test_rows_that_are_given_up_after_their_upload_shift_no_other(
    gpu, chain, pixels, scores, given_up
):
    def give_up(_):
        for index in given_up:
            rows[index].unwanted = True

    gpu.polls_per_step = 100
    rows = [ImageRow(image, forcing(0), give_up) for image in pixels[:40]]
    chain.submit(rows)
    chain.run()
    for index, row in enumerate(rows):
        expected = [] if index in given_up else [scores[0, index]]
        np.testing.assert_allclose(row.scores, expected, atol=1e-4)


def test_an_array_that_is_not_contiguous_is_uploaded_as_it_reads(chain, pixels, scores):
    planar = [np.ascontiguousarray(image.transpose(2, 0, 1)).transpose(1, 2, 0) for image in pixels]
    rows = chain.complete(planar, [forcing(0)] * len(planar))
    np.testing.assert_allclose([row.answer() for row in rows], scores[0], atol=1e-4)
