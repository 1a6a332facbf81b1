"""Several launches are in flight at once, and every row must still get its own scores."""

from contextlib import closing

import numpy as np
import pytest

from dfbnet.engines.backends.devices import cuda_lane
from dfbnet.engines.bundle.bundle import Bundle
from dfbnet.engines.images.pixel_memory import PixelMemory
from dfbnet.engines.model import Model
from dfbnet.engines.runtime.row import ImageRow
from helpers import MAX_BATCH, forcing
from standin import can_decode, own_kernels


@pytest.fixture
def chain(gpu, bundle):
    with closing(Model.load(bundle, backend="onnxruntime").chain) as chain:
        gpu.forget()
        yield chain


@pytest.mark.parametrize("has_kernels", [True, False])
def test_rows_get_their_own_scores_in_a_long_queue(gpu, bundle, pixels, scores, has_kernels):
    gpu.loads_kernels = has_kernels
    random = np.random.default_rng(0)
    images, exits = random.integers(0, len(pixels), 400), random.integers(0, 3, 400)
    with closing(Model.load(bundle, backend="onnxruntime").chain) as chain:
        gpu.forget()
        rows = chain.complete([pixels[image] for image in images], list(map(forcing, exits)))
    np.testing.assert_allclose([row.answer() for row in rows], scores[exits, images], atol=1e-4)
    assert sum(gpu.uploaded) == 400 * pixels[0].nbytes
    assert bool(gpu.kernel_launches) == bool(has_kernels and own_kernels.library())


def test_the_next_batch_is_launched_before_the_last_is_answered(gpu, chain, pixels):
    launched_by_then = []
    rows = [
        ImageRow(pixels[0], forcing(0), lambda _: launched_by_then.append(gpu.graph_launches))
        for _ in range(5 * chain.workspace.batches[0])
    ]
    chain.submit(rows)
    chain.run()
    assert sorted({*launched_by_then}) == [3, 4, 5]


@can_decode
def test_scattered_survivors_move_in_one_call(gpu, chain, pixels):
    count = chain.workspace.batches[0]
    chain.complete([pixels[0]] * count, [forcing(row % 2) for row in range(count)])
    assert (gpu.kernel_launches, gpu.copied) == (["move_rows"], [])


def test_a_lone_image_makes_no_use_of_events_or_moves(gpu, chain, pixels):
    for event in gpu.events.values():
        event.place = None
    chain.complete(pixels[:1], [forcing(2)])
    assert (gpu.kernel_launches, gpu.copied, gpu.waits) == ([], [], 3)
    assert not any(event.place for event in gpu.events.values())


@pytest.mark.parametrize(
    ("work", "expected"),
    [((1, 24), [4, 4]), ((1, 25), [4, 2]), ((50, 1), [2, 1]), ((60, 1), [1, 1]), ((0, 0), [1, 1])],
)
def test_an_early_exit_takes_as_many_images_as_cost_one_full_batch(bundle, work, expected):
    manifest = Bundle.open(bundle).manifest
    graphs = (*manifest.segments, manifest.main_stream)
    *segments, full = (
        graph.model_copy(update={"multiply_adds": own})
        for graph, own in zip(graphs, (*work, 100, 100), strict=True)
    )
    manifest = manifest.model_copy(update={"segments": segments, "main_stream": full})
    batches = [manifest.largest_batch(graph) / MAX_BATCH for graph in (*segments, full)]
    assert batches == [*expected, 1, 1]


def test_rows_that_are_cancelled_shift_no_other(chain, pixels, scores):
    first = 3 * chain.workspace.batches[0]
    given_up = {first, first + 2, *range(first + 8, first + 16)}

    def give_up(_):
        for index in given_up:
            rows[index].unwanted = True

    rows = [ImageRow(pixels[n % len(pixels)], forcing(0), give_up) for n in range(first + 40)]
    chain.submit(rows)
    chain.run()
    for index, row in enumerate(rows):
        expected = [] if index in given_up else [scores[0, index % len(pixels)]]
        np.testing.assert_allclose(row.scores, expected, atol=1e-4)


def test_an_array_that_is_not_contiguous_is_uploaded_as_it_reads(chain, pixels, scores):
    planar = [np.ascontiguousarray(image.transpose(2, 0, 1)).transpose(1, 2, 0) for image in pixels]
    rows = chain.complete(planar, [forcing(0)] * len(planar))
    np.testing.assert_allclose([row.answer() for row in rows], scores[0], atol=1e-4)


@pytest.mark.parametrize(("can_pin", "pieces"), [(True, [3, 1, 1, 2]), (False, [4, 1, 2])])
def test_pixels_in_shared_memory_go_up_from_where_they_lie(
    gpu, chain, pixels, scores, monkeypatch, can_pin, pieces
):
    monkeypatch.setattr(cuda_lane, "_WORTH_A_CALL", 0)
    gpu.registers_memory, size = can_pin, pixels[0].nbytes
    shared = PixelMemory(-1, 16 * size).array((16, *pixels[0].shape))
    shared[:] = pixels[:16]
    numbers = [2, 3, 4, 9, 20, 0, 1]
    rows = chain.complete([shared[n] if n < 16 else pixels[n] for n in numbers], [forcing(0)] * 7)
    np.testing.assert_allclose([row.answer() for row in rows], scores[0, numbers], atol=1e-4)
    assert (gpu.uploaded, len(gpu.registered)) == ([size * count for count in pieces], can_pin)
    del shared, rows
    assert not gpu.registered
