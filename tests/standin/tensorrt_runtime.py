"""TensorRT with its real builder and parser. Only the run time, which needs a driver, stands in."""

import json
import sys
import weakref
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

import pytest

from standin.gpu import POISON
from standin.kernels import run_graph, session_for, tensors_of


@dataclass
class Plan:
    """What the real builder was asked for."""

    onnx: bytes
    profiles: list
    formats: dict
    capturable: bool
    workspace: int
    compute_capabilities: list


# By the plan's bytes. Plans outlive a test, in their bundle's cache.
PLANS = {}


def install(gpu, monkeypatch):
    real = pytest.importorskip("tensorrt_rtx")
    module = ModuleType(real.__name__)
    vars(module).update(vars(real))
    module.Builder, module.OnnxParser = recording_builder(gpu, real)
    for kind in runtime_classes(gpu, real):
        offered = {name for name in vars(kind) if not name.startswith("_")}
        assert offered <= set(dir(getattr(real, kind.__name__))), "the real bindings lack a call"
        setattr(module, kind.__name__, kind)
    monkeypatch.setitem(sys.modules, "tensorrt", module)


def recording_builder(gpu, real):
    parsed = []
    gpu.builds = gpu.compilations = 0

    class OnnxParser(real.OnnxParser):
        def parse_from_file(self, model):
            parsed.append(Path(model).read_bytes())
            return super().parse_from_file(model)

    class Builder(real.Builder):
        def create_optimization_profile(self):
            profile = super().create_optimization_profile()
            vars(self).setdefault("profiles", []).append(profile)
            return profile

        def build_serialized_network(self, network, config):
            gpu.require_context()
            gpu.builds += 1
            source = network.get_input(0)
            tensors = [source, *map(network.get_output, range(network.num_outputs))]
            plan = super().build_serialized_network(network, config)
            PLANS[bytes(plan)] = Plan(
                onnx=parsed.pop(),
                profiles=[[tuple(d) for d in p.get_shape(source.name)] for p in self.profiles],
                formats={
                    tensor.name: real.TensorFormat(tensor.allowed_formats.bit_length() - 1)
                    for tensor in tensors
                },
                capturable=config.get_flag(real.BuilderFlag.REQUIRE_USER_ALLOCATION),
                workspace=config.get_memory_pool_limit(real.MemoryPoolType.WORKSPACE),
                compute_capabilities=[
                    config.get_compute_capability(n) for n in range(config.num_compute_capabilities)
                ],
            )
            return plan

    return Builder, OnnxParser


def runtime_classes(gpu, real):
    class Runtime:
        __slots__ = ()

        def __init__(self, logger):
            gpu.require_context()

        def deserialize_cuda_engine(self, serialized_engine):
            gpu.require_context()
            gpu.require(serialized_engine in PLANS, "a damaged plan was deserialised")
            return ICudaEngine(PLANS[serialized_engine])

    class ICudaEngine:
        __slots__ = ("__weakref__", "_plan")

        def __init__(self, plan):
            self._plan = plan

        @property
        def device_memory_size_v2(self):
            # Any size will do that differs by engine.
            return len(self._plan.onnx)

        def get_tensor_format(self, name, profile_index):
            return self._plan.formats[name]

        def create_runtime_config(self):
            return IRuntimeConfig()

        def create_execution_context(self, setup):
            gpu.require_context()
            config = setup if isinstance(setup, IRuntimeConfig) else None
            managed = real.ExecutionContextAllocationStrategy.USER_MANAGED
            strategy = config._strategy if config else setup
            gpu.require(strategy == managed, "activation memory is not shared")
            return IExecutionContext(self, config)

    class IRuntimeCache:
        __slots__ = ("__weakref__", "_batches")

        def __init__(self):
            self._batches = set()

        def serialize(self):
            return json.dumps([gpu.driver_version, *self._batches]).encode()

        def deserialize(self, blob):
            driver_version, *batches = json.loads(blob)
            if fits := driver_version == gpu.driver_version:
                self._batches.update(batches)
            return fits

    class IRuntimeConfig:
        __slots__ = ("_cache", "_strategy", "dynamic_shapes_kernel_specialization_strategy")

        def __init__(self):
            self._cache = self._strategy = None
            lazy = real.DynamicShapesKernelSpecializationStrategy.LAZY
            self.dynamic_shapes_kernel_specialization_strategy = lazy

        def set_execution_context_allocation_strategy(self, strategy):
            self._strategy = strategy

        def create_runtime_cache(self):
            return IRuntimeCache()

        def set_runtime_cache(self, cache):
            self._cache = weakref.ref(cache)
            return True

        def _compile(self, batch):
            eager = real.DynamicShapesKernelSpecializationStrategy.EAGER
            strategy = self.dynamic_shapes_kernel_specialization_strategy
            gpu.require(strategy == eager, "a capture would keep the fallback kernels")
            gpu.require(self._cache and self._cache(), "no runtime cache, or a destroyed one")
            gpu.compilations += batch not in self._cache()._batches
            self._cache()._batches.add(batch)

    class IExecutionContext:
        __slots__ = (
            *("__weakref__", "_addresses", "_config", "_engine", "_plan", "_profile"),
            *("_scratch", "_shape", "_warm"),
        )

        def __init__(self, engine, config):
            self._config = config
            self._engine, self._plan = weakref.ref(engine), engine._plan
            self._profile, self._addresses = 0, {}
            self._shape = self._scratch = None
            self._warm = False

        def set_optimization_profile_async(self, profile_index, stream_handle):
            gpu.stream(stream_handle)
            self._profile, self._shape = profile_index, None
            return profile_index < len(self._plan.profiles)

        def set_device_memory(self, memory, size):
            gpu.require(size >= self._engine().device_memory_size_v2, "too little scratch memory")
            self._scratch = (memory, (size,), "uint8")

        def set_input_shape(self, name, shape):
            least, _, most = self._plan.profiles[self._profile]
            fits = all(a <= n <= b for a, n, b in zip(least, shape, most, strict=True))
            gpu.require(fits, "a shape outside the profile")
            self._shape, self._warm = shape, False
            return name == session_for(self._plan.onnx).get_inputs()[0].name

        def set_tensor_address(self, name, memory):
            self._addresses[name] = memory
            return name in [tensor.name for tensor in tensors_of(session_for(self._plan.onnx))]

        def execute_async_v3(self, stream_handle):
            gpu.require(self._shape and self._scratch, "no shape, or no scratch memory")
            queue = gpu.stream(stream_handle)
            if queue.captured is not None:
                gpu.require(self._warm and self._plan.capturable, "this launch cannot be captured")
            self._warm = True
            if self._config:
                self._config._compile(self._shape[0])
            # Copied now: a CUDA graph keeps them, whatever is set afterwards.
            addresses, batch, scratch = dict(self._addresses), self._shape[0], self._scratch
            plan, context, engine = self._plan, weakref.ref(self), self._engine
            hwc8 = [name for name, kind in plan.formats.items() if kind == real.TensorFormat.HWC8]

            def kernel():
                gpu.require(context() and engine(), "the context or its engine was destroyed")
                gpu.tensor_at(*scratch).fill(POISON)
                run_graph(gpu, session_for(plan.onnx), batch, addresses, hwc8)

            queue.enqueue(kernel)
            return True

    return Runtime, ICudaEngine, IRuntimeCache, IRuntimeConfig, IExecutionContext
