"""TensorRT: an engine per graph, and an execution context and a CUDA graph per batch bucket."""

from collections.abc import Sequence
from typing import Any

from dfbnet.engines.backends.cuda import CudaDevice
from dfbnet.engines.backends.cuda_graphs import capture, graphs_wanted
from dfbnet.engines.backends.interfaces import Binding, Launch
from dfbnet.engines.backends.trt_builder import import_tensorrt, tensor_format, trt_logger
from dfbnet.engines.backends.trt_cache import load_plan
from dfbnet.engines.bundle import Bundle
from dfbnet.engines.errors import BackendError
from dfbnet.engines.manifest import Graph


class TensorRtBackend:
    def __init__(self, bundle: Bundle, graphs: Sequence[Graph], device: CudaDevice) -> None:
        self._trt = import_tensorrt()
        self._device = device
        self._buckets = device.buckets(bundle.manifest.max_batch)
        self._engines: dict[Graph, Any] = {}
        self._contexts: list[Any] = []
        self._runtime = self._trt.Runtime(trt_logger(self._trt))
        device.resources.callback(self._release)

        for graph in graphs:
            plan = load_plan(self._trt, bundle, graph, device, self._buckets)
            self._engines[graph] = self._runtime.deserialize_cuda_engine(plan)
            _require(self._engines[graph] is not None, f"load the plan of {graph.file.name}")

        # One stream runs one context at a time, so all of them can share one scratch area.
        self._scratch_size = max(1, *(e.device_memory_size_v2 for e in self._engines.values()))
        self._scratch = device.allocate_bytes(self._scratch_size)

    def prepare(self, binding: Binding, batch: int) -> Launch:
        trt, stream = self._trt, self._device.stream_handle
        engine = self._engines[binding.graph]
        context = engine.create_execution_context(
            trt.ExecutionContextAllocationStrategy.USER_MANAGED
        )
        _require(context is not None, "create an execution context")
        # The CUDA graph points into the context, which must outlive it.
        self._contexts.append(context)

        profile = self._buckets.index(batch)
        _require(context.set_optimization_profile_async(profile, stream), "select a profile")
        context.set_device_memory(self._scratch, self._scratch_size)
        source = binding.input.spec
        _require(context.set_input_shape(source.name, (batch, *source.shape)), "set a shape")
        for buffer in (binding.input, *binding.outputs):
            name = buffer.spec.name
            laid_out = engine.get_tensor_format(name, profile)
            _require(laid_out == tensor_format(trt, buffer.spec), f"keep the layout of {name}")
            _require(context.set_tensor_address(name, buffer.address), f"bind {name}")

        def enqueue(prepared: Any) -> None:
            _require(prepared.execute_async_v3(stream), "launch")

        if graphs_wanted():
            return capture(self._device, lambda: enqueue(context))
        # Found by its number, so that no launch keeps a context alive past its engine.
        number = len(self._contexts) - 1
        return lambda: enqueue(self._contexts[number])

    def _release(self) -> None:
        # Each must go before the thing that made it.
        self._contexts.clear()
        self._engines.clear()
        self._runtime = None


def _require(succeeded: bool, action: str) -> None:
    """TensorRT reports failure by its return value, and the reason to its logger."""
    if not succeeded:
        raise BackendError(f"TensorRT did not {action}; its log above says why")
