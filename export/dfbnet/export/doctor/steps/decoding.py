"""From a JPEG's bytes to the model's pixels: on one core, on all, and on the GPU's decoder."""

import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from functools import partial
from itertools import cycle, islice
from time import perf_counter, thread_time
from typing import Any

import numpy as np

from dfbnet.engines.backends.decoding.gpu_decoder import GpuDecoder
from dfbnet.engines.backends.devices.cuda import CudaDevice
from dfbnet.engines.bundle.bundle import MANIFEST, read_manifest
from dfbnet.engines.bundle.certificate import Resizing
from dfbnet.engines.bundle.model_metadata import Preprocessing
from dfbnet.engines.cores import usable_cores
from dfbnet.engines.errors import BackendError, first_line
from dfbnet.engines.images.decoder_processes import GROUP, HAS_SHARED_MEMORY, DecoderProcesses
from dfbnet.engines.images.file_facts import FileFacts
from dfbnet.engines.images.jpeg import Jpeg, for_gpu
from dfbnet.engines.images.pixels import to_pixels
from dfbnet.engines.images.resizing import RESIZERS
from dfbnet.export.doctor import workloads
from dfbnet.export.doctor.images import ImageSet
from dfbnet.export.doctor.isolation import TaskSkippedError
from dfbnet.export.doctor.report import DecodeTiming
from dfbnet.export.doctor.steps.context import Publish, StepContext

SIZES = ((500, 375), (1080, 1080), (1920, 1080), (4032, 3024))
_SYNTHETIC, _OWN = 8, 64
# The length of one timed run, and the number of interleaved rounds.
_SECONDS, _ROUNDS = 0.7, 3


def run(context: StepContext, publish: Publish) -> None:
    if not HAS_SHARED_MEMORY:
        raise TaskSkippedError("decoding in processes needs Linux")
    manifest = context.bundle and read_manifest(context.bundle / MANIFEST)
    preprocessing = manifest.preprocessing if manifest else workloads.PREPROCESSING
    # As a job resizes for a bundle from `optimize`.
    resizing = manifest.resizing("exact") if manifest else "quick"
    rows: tuple[DecodeTiming, ...] = ()
    with ExitStack() as stack:
        processes = stack.enter_context(
            closing(DecoderProcesses(usable_cores(), preprocessing, resizing))
        )
        decoder = _open_decoder(stack, context, preprocessing)
        for size in SIZES[:1] if context.data else SIZES:
            images = context.images(preprocessing, size, _OWN if context.data else _SYNTHETIC)
            publish(rows := (*rows, _time(images, preprocessing, resizing, processes, decoder)))


def _open_decoder(
    stack: ExitStack, context: StepContext, preprocessing: Preprocessing
) -> GpuDecoder | str:
    """The GPU's decoder, or why there is none. With no probes, a wrong one is measured too."""
    if context.device == "cpu":
        return "no GPU is in use"
    try:
        return GpuDecoder(stack.enter_context(closing(CudaDevice(context.device))), preprocessing)
    except Exception as error:  # Each library has its own types, and none is documented.
        return first_line(error)


def _time(
    images: ImageSet,
    preprocessing: Preprocessing,
    resizing: Resizing,
    processes: DecoderProcesses,
    decoder: GpuDecoder | str,
) -> DecodeTiming:
    files = [path.read_bytes() for path in images.files]
    seconds = _one_core_seconds(files, partial(to_pixels, resize=RESIZERS[resizing]), preprocessing)
    # The processes start with their first groups, which is not to be timed.
    _on_all_cores(processes, files, 1)
    runs = [partial(_on_all_cores, processes, files, math.ceil(_SECONDS / seconds))]
    on_gpu: dict[str, Any] = {"gpu_obstacle": decoder}
    if isinstance(decoder, GpuDecoder):
        taken, distance = _compare(decoder, files, preprocessing)
        on_gpu = {"gpu_share": len(taken) / len(files)}
        if taken:
            on_gpu["gpu_distance"] = distance
            runs.append(partial(_on_the_gpu, decoder, taken))
        else:
            on_gpu["gpu_obstacle"] = "it takes none of these files"
    cpu, *gpu = np.median([[timed() for timed in runs] for _ in range(_ROUNDS)], axis=0).tolist()
    return DecodeTiming(
        photos=images.description,
        mean_bytes=sum(map(len, files)) // len(files),
        one_core_ms=1000 * seconds,
        cores=usable_cores(),
        cpu_per_second=cpu,
        gpu_per_second=next(iter(gpu), None),
        **on_gpu,
    )


def _one_core_seconds(
    files: Sequence[bytes],
    decode: Callable[[bytes, Preprocessing], object],
    preprocessing: Preprocessing,
) -> float:
    decode(files[0], preprocessing)
    started, count = thread_time(), 0
    while (seconds := thread_time() - started) <= _SECONDS or not count:
        for content in files:
            decode(content, preprocessing)
        count += len(files)
    return seconds / count


def _on_all_cores(processes: DecoderProcesses, files: Sequence[bytes], each: int) -> float:
    """Images a second, with at least `each` for every core, in groups as a job sends them."""
    groups, source = math.ceil(each / GROUP), cycle(files)
    size, cores = math.ceil(each / groups), usable_cores()
    started = perf_counter()
    sent = [
        processes.decode([*islice(source, size)], False, FileFacts()) for _ in range(groups * cores)
    ]
    return sum(len(group.result()) for group in sent) / (perf_counter() - started)


def _compare(
    decoder: GpuDecoder, files: Sequence[bytes], preprocessing: Preprocessing
) -> tuple[list[Jpeg], int]:
    """The files that the GPU decodes, and the largest difference from the CPU's pixels."""
    taken, distance = list[Jpeg](), 0
    for content in files:
        if (jpeg := for_gpu(content, preprocessing)) and (image := decoder.decode([jpeg])[0]):
            gaps = decoder.read(image).astype(np.int16) - to_pixels(content, preprocessing)
            distance = max(distance, int(abs(gaps).max()))
            taken.append(jpeg)
    return taken, distance


def _on_the_gpu(decoder: GpuDecoder, jpegs: Sequence[Jpeg]) -> float:
    """Images a second, in full batches."""
    batch = [*islice(cycle(jpegs), decoder.batch_size)]
    started, count = perf_counter(), 0
    while (seconds := perf_counter() - started) <= _SECONDS or not count:
        images = [*filter(None, decoder.decode(batch))]
        for image in images:
            image.free()
        if not images:
            raise BackendError("the GPU's decoder takes these files one by one, and not in a batch")
        count += len(images)
    return count / seconds
