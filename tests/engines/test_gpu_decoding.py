"""Files through the GPU's decoder, in a stream and a job, against the CPU's answers."""

import json
import sys
import tarfile
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from types import SimpleNamespace

import numpy as np
import pytest

from dfbnet.engines import BackendError, Classifier, ImageError
from dfbnet.engines.backends.decoding import codec, gpu_decoder
from dfbnet.engines.backends.decoding.selection import add_decoder
from dfbnet.engines.backends.devices import cuda_lane
from dfbnet.engines.backends.devices.cuda import CudaDevice
from dfbnet.engines.images import gpu_share
from dfbnet.engines.images.decoder_pool import DecoderPool
from dfbnet.engines.images.gpu_share import GpuShare
from dfbnet.engines.images.jpeg import for_gpu
from dfbnet.engines.images.pixels import to_pixels
from dfbnet.engines.images.source_file import SourceFile
from dfbnet.engines.model import Model
from dfbnet.engines.runtime import image_stream
from dfbnet.engines.runtime.image_stream import ImageStream
from helpers import PREPROCESSING, certify_by_hand, encode, forcing, jpegs_of, with_no_table
from standin import can_decode
from torch_fixtures import command  # noqa: F401

pytestmark = can_decode


@pytest.fixture(scope="module")
def files(pixels):
    return jpegs_of(pixels)


@pytest.fixture
def fake_gpu(stand_in):
    return stand_in("cuda-bindings")


def results(bundle, files, gpu=None, **options):
    """For each file, its probabilities or its error."""
    with Classifier.load(bundle, backend="onnxruntime", **options) as classifier:
        if gpu:
            gpu.forget()
        answers = [*classifier.stream(files, forcing(2))]
    return [str(item) if isinstance(item, ImageError) else item.probabilities for item in answers]


def assert_same(found, expected):
    for own, wanted in zip(found, expected, strict=True):
        if isinstance(wanted, str):
            assert own == wanted
        else:
            np.testing.assert_allclose(own, wanted, atol=1e-4)


def test_a_mixed_stream_gets_the_cpus_answers_and_errors(gpu, bundle, files, pixels):
    huge = files[0].replace(b"\x00\x28\x00\x31", b"\x30\x00\x30\x00")
    others = [encode(pixels[0]), pixels[1], b"", files[0][:-300], huge, "missing.jpg"]
    others.append(encode(pixels[2], "JPEG", progressive=True))
    mixed = [*files[:20], *others, *files[20:]]
    expected = results(bundle, mixed, device="cpu")
    assert sum(isinstance(item, str) for item in expected) == 4
    assert_same(results(bundle, mixed, gpu, decode_on="gpu"), expected)
    assert sorted(gpu.decoded) == sorted(files)
    # All of them shared the first segment's batches.
    assert (
        sum(len(launch.rows) for launch in gpu.launches if launch.input_name == "pixels")
        >= len(files) + 3
    )


def test_a_filter_keeps_an_image_only_on_the_cpus_pixels(fake_gpu, filtering, files):
    def answers(**options):
        with Classifier.load(filtering.bundle, backend="onnxruntime", **options) as classifier:
            return [*classifier.stream(files, forcing(2))]

    expected = answers(device="cpu")
    kept = [n for n, item in enumerate(expected) if item.kept]
    # The GPU's decoder takes every file for one that is kept.
    fake_gpu.mistakes = dict.fromkeys(files, files[kept[0]])
    found = answers(decode_on="gpu")
    assert {*files} <= {*fake_gpu.decoded}
    assert [item.kept for item in found] == [item.kept for item in expected]
    assert_same([found[n].scores for n in kept], [expected[n].scores for n in kept])
    assert 1 < len(kept) < len(files)


def test_a_file_that_the_gpu_declines_is_the_cpus_to_answer_or_refuse(fake_gpu, bundle, files):
    some = [files[0], with_no_table(files[1]), *files[2:6]]
    expected = results(bundle, some, device="cpu")
    assert "damaged" in expected[1]
    fake_gpu.declines = lambda content: content == files[3]
    assert_same(results(bundle, some, fake_gpu, decode_on="gpu"), expected)
    assert sorted(fake_gpu.decoded) == sorted(some)


def test_a_decoder_that_fails_loses_no_answer_and_no_row(
    fake_gpu, bundle, files, monkeypatch, caplog
):
    def full(*_):
        raise RuntimeError("out of memory")

    monkeypatch.setattr(gpu_decoder, "_MAX_ROWS", 8)
    expected = results(bundle, files, device="cpu")
    with Classifier.load(bundle, backend="onnxruntime", decode_on="gpu") as classifier:
        with monkeypatch.context() as patch:
            patch.setattr(codec.Codec, "decode", full)
            failing = [item.probabilities for item in classifier.stream(files, forcing(2))]
        fake_gpu.forget()
        after = [item.probabilities for item in classifier.stream(files, forcing(2))]
    assert_same(failing + after, expected * 2)
    assert len(fake_gpu.decoded) == len(files)
    assert caplog.text.count("The GPU's decoder failed") == 1


def test_a_stream_that_is_left_gives_the_decoder_its_rows_back(
    fake_gpu, bundle, files, monkeypatch
):
    monkeypatch.setattr(gpu_decoder, "_MAX_ROWS", 8)
    with Classifier.load(bundle, backend="onnxruntime", decode_on="gpu") as classifier:
        for _ in range(3):
            with closing(classifier.stream(files * 5)) as answers:
                next(answers)
        assert classifier._model.chain.decoder._free.qsize() == 8


def test_auto_leaves_the_gpu_alone_until_the_cores_fall_behind(
    fake_gpu, bundle, files, monkeypatch
):
    monkeypatch.setattr(gpu_share, "_SMALLEST_FILE", 0)
    model = Model.load(bundle, backend="onnxruntime", decode_on="auto")
    queue, may_go_on = [files[n % len(files)] for n in range(160)], threading.Event()
    with (
        model,
        ImageStream([model.chain], PREPROCESSING, "exact", 1, decode_on="auto") as stream,
    ):
        assert sum(map(len, stream.run(enumerate(queue[:64]), forcing(0)))) == 64
        assert stream.gpu_decoded() == 0

        def read_far_ahead():
            yield from enumerate(queue)
            may_go_on.set()

        on_cpu = stream._to_pixels
        stream._to_pixels = lambda source: may_go_on.wait(60) and on_cpu(source)
        assert sum(map(len, stream.run(read_far_ahead(), forcing(0)))) == 160
        assert stream.gpu_decoded() == 96


def test_the_gpu_takes_more_files_as_soon_as_it_has_room_while_the_cores_are_busy(
    fake_gpu, bundle, files, monkeypatch
):
    monkeypatch.setattr(gpu_share, "_SMALLEST_FILE", 0)
    # One group fills the GPU.
    monkeypatch.setattr(gpu_share, "_CAPACITY_BYTES", 1)
    monkeypatch.setattr(image_stream, "_groups_ahead", lambda *_: 8)
    model = Model.load(bundle, backend="onnxruntime", decode_on="auto")
    queue, may_go_on = [files[n % len(files)] for n in range(160)], threading.Event()

    def read_far_ahead():
        yield from enumerate(queue)
        may_go_on.set()

    def held_up(source):
        may_go_on.wait(20)
        may_go_on.set()
        return on_cpu(source)

    with (
        model,
        ImageStream([model.chain], PREPROCESSING, "exact", 1, decode_on="auto") as stream,
        # A thread for each image that is held up, and one for the GPU's groups.
        DecoderPool(65) as stream._threads,
    ):
        on_cpu, stream._to_pixels = stream._to_pixels, held_up
        assert sum(map(len, stream.run(read_far_ahead(), forcing(0)))) == 160
        assert stream.gpu_decoded() == 96


@pytest.mark.parametrize(("size", "kept"), [(300_000, 12), (None, 12), (1000, 32)])
def test_a_quarter_of_the_cores_feed_the_gpu_unless_the_files_are_too_small_for_it(
    fake_gpu, bundle, size, kept
):
    model = Model.load(bundle, backend="onnxruntime", decode_on="auto")
    with model, ImageStream([model.chain], PREPROCESSING, "exact", 16, decode_on="auto") as stream:
        claims = [stream._await_room([SourceFile("a", "a", size=size)]) for _ in range(32)]
    assert [not claim for claim in claims] == [True] * kept + [False] * (32 - kept)


def test_the_gpu_gets_no_more_than_it_has_capacity_for():
    share = GpuShare("auto")
    assert share.claim([1000] * 32) == 0
    claims = [share.claim([100 << 20]) for _ in range(4)]
    assert claims == [100 << 20] * 3 + [0]
    share.release(claims[0])
    assert share.claim([None]) == 512 << 10
    assert GpuShare("cpu").claim([1 << 20]) == 0


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ({"upsamples_crudely": True}, r"420\.jpg are \d+ levels away from the CPU's"),
        ({"declines": lambda _: True}, "declined the probe"),
        ({"driver_version": 12_040}, "built for CUDA 13"),
        ({"loads_kernels": False}, "INVALID_IMAGE"),
    ],
)
def test_a_decoder_that_fails_its_probes_is_not_used(
    fake_gpu, bundle_in, files, caplog, fault, reason
):
    preprocessing = PREPROCESSING.model_copy(update={"size": 64})
    with closing(Model.load(bundle_in["fp32"], backend="onnxruntime").chain) as chain:
        vars(fake_gpu).update(fault)
        device, held = chain.workspace.device, len(fake_gpu.allocations)
        device.properties = type(device.properties)(
            0, "Stand-in", (8, 9), divmod(fake_gpu.driver_version, 1000)
        )
        assert (add_decoder(chain, preprocessing, "auto"), chain.decoder) == ("cpu", None)
        assert len(fake_gpu.allocations) == held
        with pytest.raises(BackendError, match=f"cannot decode on the GPU: .*{reason}") as refusal:
            add_decoder(chain, preprocessing, "gpu")
    assert f"Decoding stays on the CPU: {str(refusal.value).partition(': ')[2]}" in caplog.text


@pytest.mark.parametrize("hardware", ["sound", "crude"])
def test_decoding_hardware_is_used_if_it_passes_and_a_bad_file_fails_no_batch(
    fake_gpu, files, hardware
):
    fake_gpu.decoding_hardware, preprocessing = (
        hardware,
        PREPROCESSING.model_copy(update={"size": 64}),
    )
    with closing(device := CudaDevice(0)):
        chain = SimpleNamespace(workspace=SimpleNamespace(device=device))
        add_decoder(chain, preprocessing, "gpu")
        assert chain.decoder.codec.uses_hardware == (hardware == "sound")
        images = chain.decoder.decode(
            [for_gpu(file, preprocessing) for file in (files[0], with_no_table(files[1]))]
        )
        assert (chain.decoder.read(images[0]) == to_pixels(files[0], preprocessing)).all()
        assert images[1] is None


def test_many_streams_share_one_decoder(fake_gpu, bundle, files, monkeypatch):
    monkeypatch.setattr(gpu_decoder, "_MAX_ROWS", 8)
    with (
        ThreadPoolExecutor(8) as threads,
        Classifier.load(bundle, backend="onnxruntime", decode_on="gpu") as classifier,
    ):
        counts = threads.map(lambda _: len([*classifier.stream(files)]), range(8), timeout=120)
        assert [*counts] == [len(files)] * 8


def test_without_the_library_decoding_stays_on_the_cpu(
    fake_gpu, bundle, files, monkeypatch, caplog
):
    monkeypatch.setitem(sys.modules, "nvidia.nvimgcodec", None)
    monkeypatch.setattr(codec, "import_nvimgcodec", codec.import_nvimgcodec.__wrapped__)
    assert len(results(bundle, files[:3])) == 3
    assert "pip install nvidia-nvimgcodec-cu13" in caplog.text


def test_a_gpus_decoder_cannot_be_asked_of_a_cpu(bundle):
    with pytest.raises(BackendError, match="the model runs on the CPU"):
        Classifier.load(bundle, device="cpu", decode_on="gpu")
    with pytest.raises(BackendError, match="auto, cpu or gpu"):
        Classifier.load(bundle, decode_on="cuda")


@pytest.mark.parametrize(
    ("decoder", "used"), [(None, "cpu"), ("nvImageCodec 0.1", "cpu"), ("ours", "auto")]
)
def test_only_a_decoder_that_the_certificate_names_is_used(fake_gpu, own_bundle, decoder, used):
    certify_by_hand(
        own_bundle, (0.5, 0.5, 0), decoder=codec.codec_name() if decoder == "ours" else decoder
    )
    with closing((model := Model.load(own_bundle, backend="onnxruntime", decode_on="auto")).chain):
        assert model.decode_on == used
    if used == "cpu":
        with pytest.raises(BackendError, match="dfbnet calibrate"):
            Model.load(own_bundle, backend="onnxruntime", decode_on="gpu")


@pytest.mark.slow
@pytest.mark.parametrize("can_pin", [True, False])
def test_a_job_takes_loose_files_and_shards_to_the_gpu(
    fake_gpu,
    bundle,
    files,
    pixels,
    tmp_path,
    command,  # noqa: F811
    monkeypatch,
    can_pin,
):
    monkeypatch.setattr(cuda_lane, "_WORTH_A_CALL", 0)
    monkeypatch.setattr("gc.freeze", lambda: None)
    monkeypatch.setattr("signal.signal", lambda *_: None)
    fake_gpu.registers_memory = can_pin
    (images := tmp_path / "images").mkdir()
    contents = {f"{n:02}.jpg": file for n, file in enumerate(files)} | {"cut.jpg": files[0][:-300]}
    for name, content in (contents | {"other.png": encode(pixels[0])}).items():
        (images / name).write_bytes(content)
    with tarfile.open(tmp_path / "shard.tar", "w") as tar:
        tar.add(images, "inside")

    def rows(place):
        fake_gpu.forget()
        job = (images, tmp_path / "shard.tar", "--bundle", bundle, "--backend", "onnxruntime")
        out = tmp_path / f"{place}.jsonl"
        command("classify", *job, "--out", out, "--decode-on", place, "--max-failed", 0.1)
        return [json.loads(line) for line in out.read_text().splitlines()]

    expected = rows("cpu")
    assert fake_gpu.decoded == []
    for own, wanted in zip(rows("gpu"), expected, strict=True):
        assert (own["file"], own["label"], own["error"]) == (
            wanted["file"],
            wanted["label"],
            wanted["error"],
        )
        assert own["confidence"] == pytest.approx(wanted["confidence"], abs=1e-4)
    assert sum(file in files for file in fake_gpu.decoded) == 2 * len(files)
