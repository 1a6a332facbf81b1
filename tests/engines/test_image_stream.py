"""`Classifier.stream`, and the decoders that run ahead of it."""

import io
import itertools
import os
import shutil
import signal
import subprocess
import sys
import threading
from contextlib import closing
from multiprocessing.connection import Connection
from unittest.mock import Mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image

from dfbnet.engines import BackendError, Classifier, DfbnetError, ImageError, ThresholdError
from dfbnet.engines.errors import ShortageError
from dfbnet.engines.images import decoder_processes
from dfbnet.engines.images.file_facts import FileFacts
from dfbnet.engines.images.jpeg import for_gpu
from dfbnet.engines.images.shared_files import SharedFile, write_page
from dfbnet.engines.model import Model
from dfbnet.engines.runtime.image_stream import ImageStream
from dfbnet.engines.runtime.task import ranked
from helpers import CAT, MAX_BATCH, PREPROCESSING, encode, jpegs_of, reference_answer

MIXED = (0.45, 0.4, 0)


@pytest.fixture
def classifier(bundle):
    with Classifier.load(bundle, device="cpu") as loaded:
        yield loaded


def test_a_bad_image_keeps_its_place_on_threads_and_in_processes(classifier, pixels, scores):
    files = [*map(encode, pixels), b"junk", "absent.png"]
    rounds = 2000 // len(files)
    answers = list(classifier.stream(iter(files * rounds), MIXED))
    expected = [reference_answer(own, MIXED) for own in scores.swapaxes(0, 1)]
    for start in range(0, rounds * len(files), len(files)):
        *good, junk, absent = answers[start : start + len(files)]
        assert [item.exit for item in good] == [number for number, *_ in expected]
        found = [item.probabilities for item in good]
        np.testing.assert_allclose(found, [own for *_, own in expected], atol=1e-3)
        assert isinstance(junk, ImageError) and "cannot read absent.png" in str(absent)


def test_it_reads_only_so_far_ahead_and_can_be_left(classifier, pixels):
    taken, threads = itertools.count(), threading.active_count()
    with closing(classifier.stream(pixels[0] for _ in taken)) as answers:
        next(answers)
    assert next(taken) <= 32 * (2 * os.cpu_count() + 2)
    assert threading.active_count() == threads
    assert len(classifier.classify(pixels)) == len(pixels)


def test_a_generator_may_reuse_its_buffer_close_its_file_and_fail(classifier, pixels, scores):
    (exif := Image.Exif())[ExifTags.Base.Orientation] = 6
    sideways = encode(Image.open(CAT), exif=exif)

    def frames():
        buffer = np.empty_like(pixels[0])
        for image in pixels:
            buffer[:] = image
            yield buffer
        with Image.open(io.BytesIO(sideways)) as opened:
            yield opened
        raise LookupError

    answers = []
    with pytest.raises(LookupError):
        answers.extend(classifier.stream(frames(), "0,0,0"))
    *found, cat = (answer.probabilities for answer in answers)
    np.testing.assert_allclose(found, scores[0], atol=1e-3)
    np.testing.assert_allclose(
        cat, classifier.classify([sideways], "0,0,0")[0].probabilities, atol=1e-4
    )


def test_mistakes_are_raised_at_the_call_and_a_dead_back_end_ends_it(classifier, pixels):
    with pytest.raises(TypeError, match="list of images"):
        classifier.stream("cat.png")
    with pytest.raises(ThresholdError):
        classifier.stream(pixels, "1")
    classifier.close()
    with pytest.raises(BackendError, match="closed"):
        next(classifier.stream(pixels))


@pytest.mark.slow
def test_a_script_needs_no_main_guard_and_may_end_in_the_middle(bundle):
    script = f"""
import itertools
from dfbnet.engines import Classifier
print("started")
answers = Classifier.load({str(bundle)!r}).stream(itertools.repeat({str(CAT)!r}))
print(len(list(itertools.islice(answers, 1200))))
"""
    done = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, timeout=120, check=True
    )
    assert (done.stdout.split(), done.stderr) == ([b"started", b"1200"], b"")


@pytest.mark.slow
def test_a_thread_may_stream_after_the_main_thread_has_ended(bundle):
    script = f"""
import threading
from dfbnet.engines import Classifier
classifier = Classifier.load({str(bundle)!r})
def work():
    threading.main_thread().join()
    print(sum(answer.exit > 0 for answer in classifier.stream([{str(CAT)!r}] * 1100)))
threading.Thread(target=work).start()
"""
    done = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, timeout=120, check=True
    )
    assert (done.stdout.split(), done.stderr) == ([b"1100"], b"")


class Fatal(bytes):
    """It kills the decoder that receives it."""

    def __reduce__(self):
        return signal.raise_signal, (signal.SIGKILL,)


@pytest.mark.skipif(not decoder_processes.HAS_SHARED_MEMORY, reason="needs Linux")
def test_an_image_that_kills_its_decoder_is_the_only_one_lost(bundle, pixels, scores):
    files = [*map(encode, pixels[:3]), Fatal(), encode(pixels[3])]
    chain = Model.load(bundle, device="cpu").chain
    with closing(chain), ImageStream([chain], PREPROCESSING, "exact", 1, on_threads=0) as stream:
        (rows,) = stream.run(enumerate(files), (0, 0, 0))
    assert "the decoder died on it: its process was killed by SIGKILL" in str(rows.pop(3)[1].result)
    np.testing.assert_allclose([row.answer() for _, row in rows], scores[0, :4], atol=1e-3)


@pytest.mark.skipif(not decoder_processes.HAS_SHARED_MEMORY, reason="needs Linux")
@pytest.mark.parametrize("on_threads", [0, 1024])
def test_shared_files_outlast_a_decoder_and_can_be_read_on_threads(
    bundle, pixels, scores, on_threads
):
    chain = Model.load(bundle, device="cpu").chain

    def files():
        for image in map(encode, pixels[:4]):
            page = stream.pages.take(len(image))
            write_page(page.descriptor, page.offset, [b"pad", image])
            yield SharedFile(page, 3, len(image))
        yield Fatal()

    with closing(chain), ImageStream([chain], PREPROCESSING, "exact", 1, on_threads) as stream:
        ((*rows, (_, lost)),) = stream.run(enumerate(files()), (0, 0, 0))
    assert ("the decoder died on it" in str(lost.result)) == (not on_threads)
    np.testing.assert_allclose([row.answer() for _, row in rows], scores[0, :4], atol=1e-3)


@pytest.fixture
def processes():
    if not decoder_processes.HAS_SHARED_MEMORY:
        pytest.skip("needs Linux")
    with closing(decoder_processes.DecoderProcesses(1, PREPROCESSING, "exact")) as opened:
        yield opened


def test_a_reply_that_was_not_read_goes_to_no_other_group(processes, pixels, monkeypatch):
    processes.decode([encode(pixels[0])], False, FileFacts()).result(60)
    with monkeypatch.context() as patch:
        patch.setattr(Connection, "recv", Mock(side_effect=MemoryError))
        assert isinstance(
            processes.decode([b"junk"], False, FileFacts()).exception(60), ShortageError
        )
    group = processes.decode([encode(pixels[1])], False, FileFacts())
    np.testing.assert_array_equal(group.result(60), [pixels[1]])


def test_a_slot_is_reused_once_its_group_is_dropped_even_if_cancelled(processes, pixels):
    kept, slots = processes.decode([encode(pixels[0])], False, FileFacts()), set()
    for _ in range(10):
        processes.decode([b"junk"], False, FileFacts()).cancel()
        slots.add(
            processes.decode([encode(pixels[1])], False, FileFacts()).result(60)[0].ctypes.data
        )
    # Besides these two groups', the pool's thread may not have let go of the one before.
    assert len(slots) <= 3
    np.testing.assert_array_equal(kept.result(60), [pixels[0]])


def test_a_group_for_the_gpu_does_not_wait_behind_one_for_the_cpu(processes, pixels, tmp_path):
    os.mkfifo(slow := tmp_path / "slow.png")
    held_up, (jpeg,) = processes.decode([slow], False, FileFacts()), jpegs_of(pixels[:1])
    try:
        assert processes.decode([jpeg], True, FileFacts()).result(60) == [
            for_gpu(jpeg, PREPROCESSING)
        ]
        assert not held_up.done()
    finally:
        slow.write_bytes(encode(pixels[0]))


def test_shared_memory_for_jpegs_grows_only_with_their_size(processes, pixels):
    for _ in range(3):
        processes.decode(jpegs_of(pixels), True, FileFacts()).result(60)
    assert os.fstat(processes._return_pages.descriptor).st_size == 32 << 20


@pytest.mark.slow
def test_jpegs_come_back_whole_even_past_their_shared_memory(processes, pixels):
    first, *others = jpegs_of(pixels[:3])
    # Zeros in a scan are data, so the GPU would take this.
    huge = first[:-2] + bytes(decoder_processes._MOST_RETURN_BYTES) + first[-2:]
    files = [others[0], huge, others[1]]
    assert [jpeg.content for jpeg in processes.decode(files, True, FileFacts()).result(60)] == files


def test_a_decoder_that_cannot_start_is_no_images_fault(processes, pixels, monkeypatch):
    monkeypatch.setattr(sys, "executable", shutil.which("false"))
    with pytest.raises(DfbnetError, match="did not start: its process ended with status 1"):
        processes.decode([encode(pixels[0])], False, FileFacts()).result(60)


@pytest.mark.slow
def test_two_chains_on_a_gpu_share_the_work_in_full_batches(gpu, bundle, pixels, scores):
    first = Model.load(bundle, backend="onnxruntime", device=0)
    chains = [first.chain, first.copy_on(0).chain]
    with ImageStream(chains, PREPROCESSING, "exact") as stream:
        rows = [row for done in stream.run(enumerate(pixels * 32), MIXED) for _, row in done]
    for chain in chains:
        chain.close()
    expected = [reference_answer(own, MIXED)[2] for own in scores.swapaxes(0, 1)]
    np.testing.assert_allclose([row.answer() for row in rows], expected * 32, atol=1e-3)
    launches = np.array([chain.workspace.launches_by_size[0] for chain in chains])
    largest = first.chain.workspace.batches[0]
    assert largest > MAX_BATCH and launches[:, largest].all()
    assert launches.sum() == len(rows) / largest


@given(st.integers(1, 1500), st.integers(1, 8), st.integers(0, 100))
def test_classes_are_ranked_as_a_stable_sort_ranks_them(classes, count, seed):
    scores = np.random.default_rng(seed).integers(0, classes, (3, classes)).astype(np.float32)
    expected = (-scores).argsort(kind="stable")[:, :count]
    np.testing.assert_array_equal(ranked(scores, count), expected)
    np.testing.assert_array_equal(ranked(scores[0], count), expected[0])
