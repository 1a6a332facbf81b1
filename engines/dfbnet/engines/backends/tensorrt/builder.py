"""ONNX to a TensorRT plan."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dfbnet.engines.backends.tensorrt.library import TURING, is_rtx, trt_logger
from dfbnet.engines.backends.tensorrt.progress import progress_monitor
from dfbnet.engines.bundle.files import write_atomically
from dfbnet.engines.bundle.manifest import Graph, TensorSpec
from dfbnet.engines.errors import BackendError

log = logging.getLogger(__name__)

# Part of every plan's cache key. Raise it with any change to how `build_plan` builds.
BUILD_REVISION = 2
_MAX_WORKSPACE = 4 << 30


@dataclass(frozen=True)
class BuildTarget:
    # Profile `n` of the plan is tuned for exactly `buckets[n]` rows.
    buckets: Sequence[int]
    compute_capability: tuple[int, int]
    free_memory: int
    timing_cache: Path


def tensor_format(trt: Any, spec: TensorSpec) -> Any:
    """Both engines at a fork must agree on the layout, so neither is left to choose."""
    # Tensor cores work channels-last. With whole groups of 8 there is no padding, so a row
    # keeps its size, and the chain can move rows without knowing their layout.
    if spec.dtype == "float16" and len(spec.shape) == 3 and spec.shape[0] % 8 == 0:
        return trt.TensorFormat.HWC8
    return trt.TensorFormat.LINEAR


def build_plan(trt: Any, onnx: Path, graph: Graph, target: BuildTarget) -> bytes:
    builder = trt.Builder(trt_logger(trt))
    # Strongly typed: the precision is whatever the ONNX says.
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, trt_logger(trt))
    if not parser.parse_from_file(str(onnx)):
        errors = "; ".join(parser.get_error(n).desc() for n in range(parser.num_errors))
        raise BackendError(f"TensorRT cannot read {onnx.name}: {errors}")

    specs = {spec.name: spec for spec in (graph.input, graph.features, graph.scores) if spec}
    for tensor in (network.get_input(0), *map(network.get_output, range(network.num_outputs))):
        tensor.allowed_formats = 1 << int(tensor_format(trt, specs[tensor.name]))

    config = _configure(trt, builder, graph.input, target)
    config.progress_monitor = progress_monitor(trt, onnx.name)
    # TensorRT-RTX times no kernels when it builds.
    with nullcontext() if is_rtx(trt) else _remembering_timings(config, target.timing_cache):
        plan = builder.build_serialized_network(network, config)
    if plan is None:
        raise BackendError(f"TensorRT could not build {onnx.name}; its log above says why")
    return bytes(plan)


@contextmanager
def _remembering_timings(config: Any, path: Path) -> Iterator[None]:
    """Segments, the full model and later exports share most layers, and so their timings."""
    timings = config.create_timing_cache(path.read_bytes() if path.exists() else b"")
    if timings is None or not config.set_timing_cache(timings, ignore_mismatch=False):
        log.warning("The timing cache %s does not fit this GPU, so it is rebuilt", path)
        timings = config.create_timing_cache(b"")
        config.set_timing_cache(timings, ignore_mismatch=False)
    yield
    try:
        write_atomically(path, bytes(config.get_timing_cache().serialize()))
    except OSError as error:
        log.warning("The next build will be slower, as %s was not saved: %s", path, error)


def _configure(trt: Any, builder: Any, source: TensorSpec, target: BuildTarget) -> Any:
    config = builder.create_builder_config()
    # TF32 keeps 10 bits of mantissa, too few for the fp32 tolerance.
    config.clear_flag(trt.BuilderFlag.TF32)
    config.max_aux_streams = 0
    # By default TensorRT takes the whole GPU, which a server may be using.
    workspace = min(target.free_memory // 4, _MAX_WORKSPACE)
    config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, workspace)
    if is_rtx(trt):
        # By default it allocates while it runs, which a CUDA graph cannot capture.
        config.set_flag(trt.BuilderFlag.REQUIRE_USER_ALLOCATION)
        if target.compute_capability == TURING:
            # Its default plan covers only the later GPUs.
            config.num_compute_capabilities = 1
            config.set_compute_capability(trt.ComputeCapability.SM75, 0)
    for bucket in target.buckets:
        shape = (bucket, *source.shape)
        profile = builder.create_optimization_profile()
        profile.set_shape(source.name, shape, shape, shape)
        config.add_optimization_profile(profile)
    return config
