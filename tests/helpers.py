"""Images, references and servers that several test files use. It does not import torch."""

import asyncio
import errno
import io
import json
import socket
import subprocess
import sys
import sysconfig
import time
from contextlib import AsyncExitStack, asynccontextmanager, closing, contextmanager
from functools import partial
from pathlib import Path

import httpx
import numpy as np
import pytest
from PIL import Image

from dfbnet.engines.backends.tensorrt.builder import BuildTarget, build_plan
from dfbnet.engines.bundle.bundle import Bundle
from dfbnet.engines.bundle.certificate import Certificate
from dfbnet.engines.bundle.model_metadata import ModelMetadata, Preprocessing
from dfbnet.server.app import app_around
from dfbnet.server.core.local_host import LocalHost
from dfbnet.server.core.service import InferenceService
from dfbnet.server.kserve.repository import check_fit, read_configs
from dfbnet.server.settings import Address, Settings
from dfbnet.server.workers.dispatcher import Dispatcher
from dfbnet.server.workers.image_slots import ImageSlots
from dfbnet.server.workers.remote_host import RemoteHost
from support.server_process import server_process

ROOT = Path(__file__).parent.parent
CAT = ROOT / "benchmarks" / "samples" / "cat.png"
SCRIPTS = Path(sysconfig.get_path("scripts"))

MAX_BATCH = 8
PREPROCESSING = Preprocessing(size=12, mean=(0.5, 0.4, 0.3), std=(0.2, 0.25, 0.3))


def reference_answer(scores_by_exit, thresholds):
    """The decision rule for one image, as plainly as it can be put: (exit, fused, scores)."""
    for number, (scores, threshold) in enumerate(zip(scores_by_exit, thresholds, strict=True), 1):
        if float(max(scores)) > threshold:
            return number, False, scores
    return len(thresholds), True, sum(scores_by_exit) / len(thresholds)


def forcing(outcome, exits=3):
    """Thresholds that send any image to this exit, from 0; `exits` itself means fusion."""
    return tuple(1.0 if index < outcome else 0.0 for index in range(exits))


def encode(image, kind="PNG", **options):
    file = io.BytesIO()
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(file, kind, **options)
    return file.getvalue()


def jpegs_of(images, side=40):
    """With noise, so that no two are alike and none is small."""
    random = np.random.default_rng(0)
    larger = (np.asarray(Image.fromarray(image).resize((side + 9, side))) for image in images)
    noisy = (image ^ random.integers(0, 32, image.shape, np.uint8) for image in larger)
    return [encode(image, "JPEG", quality=95) for image in noisy]


def with_no_table(jpeg):
    """Its markers are all in order, but its scan names a table that it does not hold."""
    start = jpeg.index(b"\xff\xda") + 6
    return jpeg[:start] + b"\x33" + jpeg[start + 1 :]


def run(program, *arguments, status=0):
    """Runs an installed command, or a script of this repository."""
    start = [sys.executable, ROOT / program] if program.endswith(".py") else [SCRIPTS / program]
    command = [*start, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600, check=False)
    assert done.returncode == status, done.stderr
    assert "Traceback" not in done.stderr
    return done


def edit_manifest(bundle, **changes):
    path = bundle / "manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def add_flag(bundle, class_id, above):
    task = {"flags": [{"class_id": class_id, "above": above}]}
    edit_manifest(bundle, task=task, gate={"kind": "same-decision"})


def add_cuts(bundle, *cuts):
    curves = [[{"slope": 1, "offset": 0}, {"slope": 2, "offset": 0.5}]] * 2
    gate = {"kind": "same-decision", "curves": curves}
    edit_manifest(bundle, task={"accept_above": cuts}, gate=gate)


def assert_filtered(answers, filtering):
    """For the first images of the `filtering` fixture, as JSON."""
    for answer, outputs, is_kept in zip(answers, filtering.outputs, filtering.kept, strict=False):
        is_early = answer["exit"] < 3
        assert answer["kept"] == (is_kept and not is_early)
        assert answer["label"] == ("kept" if answer["kept"] else "dropped")
        if is_early:
            assert answer["outputs"] is None
        else:
            aesthetic, watermark, *embedding = (pytest.approx(n, abs=1e-4) for n in outputs)
            named = {"aesthetic": aesthetic, "watermark": watermark, "embedding": embedding}
            assert (answer["outputs"], answer["confidence"]) == (named, 1)


def metadata_of(classes, gate="same-decision", weights=(), sharpness=(), **task):
    return ModelMetadata(
        name="made up",
        labels=[f"class {number}" for number in range(classes)],
        preprocessing=PREPROCESSING,
        task=task,
        gate={"kind": gate, "flag_weights": weights, "sharpness": sharpness},
        thresholds=[0],
    )


def rare_class_scores(images, seed=0):
    """Two exits. Class 1 is 2% of the traffic, and exit 1 is unsure of it and leans against it."""
    random = np.random.default_rng(seed)
    full = np.where(random.random(images) < 0.02, 3, -7) + 1.5 * random.normal(size=images)
    early = 0.6 * full - 2.5 + random.normal(size=images)
    chances = 1 / (1 + np.exp(-np.array([early, full])))
    return np.stack([1 - chances, chances], axis=-1).astype(np.float32)


def certify_by_hand(bundle, thresholds, **more):
    opened = Bundle.open(bundle)
    certificate = Certificate(
        **{"risk": "disagreement", "bound": 0.05, "confidence": 0.95, "observed": 0} | more,
        **{"sample_size": 100, "tested": 80, "thresholds": thresholds, "precision": "fp32"},
        segments=opened.manifest.segment_hashes(on_cpu=True),
        preprocessing=opened.manifest.preprocessing,
        task=opened.manifest.task,
        gate=opened.manifest.gate,
    )
    opened.set_defaults(thresholds, certificate)


@contextmanager
def serving(*arguments, **environment):
    """A client for a real server, which is its attribute `server`."""
    with server_process(*arguments, **environment) as server:
        address = f"http://127.0.0.1:{server.port}"
        with httpx.Client(base_url=address, timeout=60, trust_env=False) as client:
            client.server = server
            yield client
        assert "Traceback" not in server.log.read_text()


def build_target(folder, buckets=(1,)):
    return BuildTarget(buckets, (8, 9), 8 << 30, folder / "timings")


def build_plans(bundle, folder):
    """Real TensorRT plans for every graph. Where TensorRT-RTX is missing, the test ends here."""
    trt = pytest.importorskip("tensorrt_rtx")
    for graph in (*bundle.manifest.segments, bundle.manifest.main_stream):
        assert build_plan(trt, bundle.path(graph.file), graph, build_target(folder, (1, 4)))


@asynccontextmanager
async def running_service(model, mode, **options):
    """The service, with its `LocalHost` as `local`. For "workers", a real link lies between."""
    settings = Settings(bundles=[model.bundle.folder], **options)
    local = LocalHost([model], settings, check=partial(check_fit, read_configs(settings)))
    async with AsyncExitStack() as stack:
        host = local
        if mode == "workers":
            await stack.enter_async_context(local.running())
            slots = stack.enter_context(closing(ImageSlots(settings)))
            ours, theirs = socket.socketpair()
            await Dispatcher(local).connect(ours, slots)
            host = RemoteHost(
                theirs, ImageSlots(settings, slots.descriptors), local.queue, settings
            )
        service = InferenceService(host, settings)
        service.local = local
        await stack.enter_async_context(service.running())
        yield service


def run_in_process(mode, model, scenario, **options):
    """Runs `scenario(client)` against the application, where a test can reach into the model."""

    async def main():
        async with running_service(model, mode, **options) as service:
            app = app_around(service, Address(), read_configs(service.settings))
            client = httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://test")
            client.app, client.host = app, service.local
            async with client:
                return await asyncio.wait_for(scenario(client), 60)

    return asyncio.run(main())


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def is_refused(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == errno.ECONNREFUSED


def save_images(images, folder):
    for number, image in enumerate(images):
        (folder / f"{number}.png").write_bytes(encode(image))
    return folder
