"""An engine per graph, and an execution context per batch bucket."""

from collections.abc import Sequence
from typing import Any

from dfbnet.engines.backends.devices.cuda import CudaDevice
from dfbnet.engines.backends.tensorrt.builder import tensor_format
from dfbnet.engines.backends.tensorrt.cache import EngineCache
from dfbnet.engines.backends.tensorrt.library import import_tensorrt, is_rtx, trt_logger
from dfbnet.engines.bundle.bundle import Bundle, GraphFolder
from dfbnet.engines.bundle.manifest import Graph
from dfbnet.engines.errors import BackendError
from dfbnet.engines.runtime.interfaces import Binding, Launch


class TensorRtBackend:
    def __init__(
        self, bundle: Bundle | GraphFolder, graphs: Sequence[Graph], device: CudaDevice
    ) -> None:
        self._trt = trt = import_tensorrt(device.properties, bundle.precision)
        self._stream = device.stream
        self._caches = {graph: EngineCache(trt, bundle, graph, device) for graph in graphs}
        self._engines: dict[Graph, Any] = {}
        self._compilers: dict[Graph, _RtxCompiler] = {}
        self._contexts: list[Any] = []
        self._runtime = trt.Runtime(trt_logger(trt))
        device.resources.callback(self._release)

        for graph, cache in self._caches.items():
            self._engines[graph] = self._runtime.deserialize_cuda_engine(cache.plan())
            _require(self._engines[graph] is not None, f"load the plan of {graph.file.name}")
            if is_rtx(trt):
                self._compilers[graph] = _RtxCompiler(trt, self._engines[graph], cache)

        # One stream runs one context at a time, so all of them can share one scratch area.
        self._scratch_size = max(1, *(e.device_memory_size_v2 for e in self._engines.values()))
        self._scratch = device.driver.allocate(self._scratch_size)

    def prepare(self, binding: Binding, batch: int) -> Launch:
        trt, stream = self._trt, self._stream
        engine, compiler = self._engines[binding.graph], self._compilers.get(binding.graph)
        context = engine.create_execution_context(
            compiler.config if compiler else trt.ExecutionContextAllocationStrategy.USER_MANAGED
        )
        _require(context is not None, "create an execution context")
        # A CUDA graph points into the context, which must outlive it.
        self._contexts.append(context)

        buckets = self._caches[binding.graph].buckets
        profile = buckets.index(batch)
        _require(context.set_optimization_profile_async(profile, stream), "select a profile")
        context.set_device_memory(self._scratch, self._scratch_size)
        source = binding.input.spec
        _require(context.set_input_shape(source.name, (batch, *source.shape)), "set a shape")
        for buffer in (binding.input, *binding.outputs):
            name = buffer.spec.name
            laid_out = engine.get_tensor_format(name, profile)
            _require(laid_out == tensor_format(trt, buffer.spec), f"keep the layout of {name}")
            _require(context.set_tensor_address(name, buffer.address), f"bind {name}")

        # Found by its number, so that no launch keeps a context alive past its engine.
        number = len(self._contexts) - 1

        def launch() -> None:
            _require(self._contexts[number].execute_async_v3(stream), "launch")

        if compiler:
            # The first launch is what compiles the kernels for this shape.
            launch()
            if batch == buckets[-1]:
                compiler.save()
        return launch

    def _release(self) -> None:
        # Each must go before the thing that made it.
        self._contexts.clear()
        self._compilers.clear()
        self._engines.clear()
        self._runtime = None


class _RtxCompiler:
    """TensorRT-RTX compiles its kernels on the GPU, at each load unless they were saved."""

    def __init__(self, trt: Any, engine: Any, cache: EngineCache) -> None:
        self._cache = cache
        self.config = engine.create_runtime_config()
        managed = trt.ExecutionContextAllocationStrategy.USER_MANAGED
        self.config.set_execution_context_allocation_strategy(managed)
        # Left lazy, it starts with slow fallback kernels, and a capture would keep those.
        eager = trt.DynamicShapesKernelSpecializationStrategy.EAGER
        self.config.dynamic_shapes_kernel_specialization_strategy = eager
        self._kernels = self.config.create_runtime_cache()
        saved = cache.kernels()
        # TensorRT rejects kernels that were compiled under another driver.
        self._is_saved = saved is not None and self._kernels.deserialize(saved)
        _require(self.config.set_runtime_cache(self._kernels), "take a runtime cache")

    def save(self) -> None:
        if not self._is_saved:
            self._cache.save_kernels(bytes(self._kernels.serialize()))


def _require(succeeded: bool, action: str) -> None:
    """TensorRT reports failure by its return value, and the reason to its logger."""
    if not succeeded:
        raise BackendError(f"TensorRT did not {action}; its log above says why")
