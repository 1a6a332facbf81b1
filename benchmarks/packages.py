"""Compares both packages with the bundle: their answers, and the share of its speed-up they keep.

Everything runs on one core, a batch at a time, interleaved in blocks of 32 images. Each cascade
runs every image. A plain model takes as long for any image, so it runs a fifth of them. Triton gets
normalised tensors over gRPC, and its plain model is the same ONNX file in ONNX Runtime, inside the
Python back end.
"""

import os
import subprocess
import tempfile
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import Annotated, Any

import numpy as np
import torch
import typer
from numpy.typing import NDArray
from tritonclient import grpc

from baselines.on_triton import write_plain_model
from dfbnet.engines.backends.ort import cpu_session
from dfbnet.engines.bundle.bundle import Bundle
from dfbnet.engines.bundle.onnx_signature import OnnxSignature
from dfbnet.engines.images.pixels import Pixels, to_pixels
from dfbnet.engines.images.resizing import RESIZERS
from dfbnet.engines.model import Model
from dfbnet.engines.terminal import run_program, track
from dfbnet.export.graphs import to_onnx
from dfbnet.export.packaging.cascade_graph import input_shape
from dfbnet.export.packaging.like_file import signature_of
from dfbnet.export.packaging.onnx_check import as_input, as_scores
from dfbnet.models.checkpoint import Checkpoint
from support.image_files import read_images
from support.local_triton import triton_process
from support.source_tree import DFBNET

BLOCK = 32
BATCHES = (1, 32)
_PLAIN_SHARE = 5
_HEADINGS = "         batch  plain ms  cascade ms  speed-up   kept  other answers  largest gap"

Run = Callable[[NDArray[Any]], NDArray[Any]]


def export_plain(bundle: Bundle, path: Path) -> Path:
    """As a user would export a model that came in another form."""
    network = Checkpoint.load(bundle.path(bundle.manifest.checkpoint)).full_model().eval()
    height, width, channels = bundle.manifest.preprocessing.shape
    example = torch.zeros(2, channels, height, width)
    path.write_bytes(to_onnx(network, example, "images", ["logits"]).model.SerializeToString())
    return path


def their_config(signature: OnnxSignature, image: tuple[int, ...]) -> str:
    sides = {
        "input": (signature.input_name, image),
        "output": (signature.output_name, signature.output_shape),
    }
    tensors = (
        f'{side} {{ name: "{name}" data_type: TYPE_FP32 dims: {[*dims]} }}'
        for side, (name, dims) in sides.items()
    )
    return " ".join([f"max_batch_size: {BLOCK}", *tensors, "dynamic_batching { }"])


def in_chain(model: Model, pixels: Pixels) -> NDArray[Any]:
    rows = model.chain.complete(list(pixels), [model.resolve(None)] * len(pixels))
    return np.array([row.answer() for row in rows])


def in_session(session: Any, images: NDArray[Any]) -> NDArray[Any]:
    names = [session.get_outputs()[0].name]
    return np.asarray(session.run(names, {session.get_inputs()[0].name: images})[0])


def in_triton(client: Any, model: str, name: str, images: NDArray[Any]) -> NDArray[Any]:
    given = grpc.InferInput(name, images.shape, "FP32").set_data_from_numpy(images)
    result = client.infer(model, [given])
    return np.asarray(result.as_numpy(result.get_response().outputs[0].name))


def package(bundle: Path, form: str, *options: object) -> None:
    command = [DFBNET, "package", bundle, "--as", form, "--fixed-thresholds", "--device", "cpu"]
    subprocess.run([*map(str, (*command, *options))], check=True, stdout=2)


def packages(
    bundle: Path,
    data: Annotated[Path, typer.Option(help="Real images.")],
    like: Annotated[Path | None, typer.Option(help="The user's file, in float32.")] = None,
    max_images: Annotated[int, typer.Option(min=BLOCK)] = 800,
) -> None:
    """Time each package against the plain model in its own runtime."""
    os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
    cascade = Model.load(bundle, backend="onnxruntime", device="cpu", threads=1)
    manifest, task = cascade.bundle.manifest, cascade.chain.task
    prepare = partial(
        to_pixels, preprocessing=manifest.preprocessing, resize=RESIZERS[cascade.resizing]
    )
    pixels = np.array([prepare(file) for file in read_images(data, max_images)])

    with ExitStack() as stack:
        work = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        plain = (like or export_plain(cascade.bundle, work / "plain.onnx")).resolve()
        signature = signature_of(plain, cascade.bundle)
        config = their_config(signature, input_shape(manifest, signature))
        write_plain_model(work / "models" / "plain", "OnTensors", plain, config)
        (theirs := work / "config.pbtxt").write_text(f'name: "cascade" {config}')
        package(bundle, "onnx", "--like", plain, "--out", work / "cascade.onnx")
        kind = "probabilities" if signature.output_kind == "probabilities" else "logits"
        options = ("--triton-config", theirs, "--triton-output", kind, "--out", work / "models")
        package(bundle, "triton", *options)
        triton = stack.enter_context(triton_process(work / "models"))
        client = stack.enter_context(grpc.InferenceServerClient(f"127.0.0.1:{triton.grpc}"))
        # For each: its plain model, and its cascade.
        runtimes: dict[str, list[Run]] = {
            "bundle": [partial(in_chain, m) for m in (cascade.load_full_model(), cascade)],
            "onnx": [
                partial(in_session, cpu_session(f, 1)) for f in (plain, work / "cascade.onnx")
            ],
            "triton": [
                partial(in_triton, client, m, signature.input_name) for m in ("plain", "cascade")
            ],
        }

        def given(runtime: str, block: Pixels) -> NDArray[Any]:
            return block if runtime == "bundle" else as_input(block, manifest, signature)

        print(_HEADINGS)
        for batch in BATCHES:
            seconds, outputs = benchmark(runtimes, given, pixels, batch)
            reference, best = outputs["bundle"], seconds["bundle"][0] / seconds["bundle"][1]
            for name, (alone, own) in seconds.items():
                scores = outputs[name]
                scores = scores if name == "bundle" else as_scores(scores, manifest, signature)
                other = task.differ(task.decide(scores), task.decide(reference)).sum()
                print(
                    f"{name:8}{batch:6}{1000 * alone:10.1f}{1000 * own:12.1f}{alone / own:9.2f}x"
                    f"{alone / own / best:7.0%}{f'{other} of {len(scores)}':>15}"
                    f"{np.abs(scores - reference).max():13.1e}"
                )


def benchmark(
    runtimes: dict[str, list[Run]],
    given: Callable[[str, Pixels], NDArray[Any]],
    pixels: Pixels,
    batch: int,
) -> tuple[dict[str, list[float]], dict[str, NDArray[Any]]]:
    """By runtime: the seconds for an image, plain and in the cascade; and the outputs."""
    totals, outputs = (
        {name: np.zeros((2, 2)) for name in runtimes},
        defaultdict[str, list[NDArray[Any]]](list),
    )
    for name, runs in runtimes.items():
        for run in runs:
            run(given(name, pixels[:batch]))
    names, batches_seen = list(runtimes), 0
    for number, start in enumerate(track(range(0, len(pixels), BLOCK), f"At batch {batch}")):
        block = pixels[start : start + BLOCK]
        for name in names[number % 3 :] + names[: number % 3]:
            images = given(name, block)
            batches = [images[row : row + batch] for row in range(0, len(images), batch)]
            for which, run in enumerate(runtimes[name]):
                for part in (
                    batches if which else batches[-batches_seen % _PLAIN_SHARE :: _PLAIN_SHARE]
                ):
                    started = perf_counter()
                    output = run(part)
                    totals[name][which] += (perf_counter() - started, len(part))
                    outputs[name] += [output] * which
        batches_seen += len(batches)
    seconds = {name: (total[:, 0] / total[:, 1]).tolist() for name, total in totals.items()}
    return seconds, {name: np.concatenate(parts) for name, parts in outputs.items()}


if __name__ == "__main__":
    run_program(lambda: typer.run(packages))
