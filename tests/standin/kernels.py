"""The arithmetic of a launch, done by ONNX Runtime on the stand-in's memory."""

import functools

import numpy as np
import onnxruntime

# Taken now, before a test replaces it.
CpuSession = onnxruntime.InferenceSession

DTYPES = {"tensor(uint8)": np.uint8, "tensor(float16)": np.float16, "tensor(float)": np.float32}


@functools.cache
def session_for(model):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 3
    return CpuSession(model, options, providers=["CPUExecutionProvider"])


def tensors_of(session):
    return [*session.get_inputs(), *session.get_outputs()]


def run_graph(gpu, session, batch, addresses, channels_last=()):
    views = []
    for tensor in tensors_of(session):
        gpu.require(tensor.name in addresses, f"{tensor.name} has no address")
        shape = (batch, *tensor.shape[1:])
        view = gpu.tensor_at(addresses[tensor.name], shape, DTYPES[tensor.type])
        if tensor.name in channels_last:
            gpu.require(shape[1] % 8 == 0, "HWC8 would pad these channels")
            view = view.reshape(batch, *shape[2:], shape[1]).transpose(0, 3, 1, 2)
        gpu.require(not any(np.may_share_memory(view, other) for other in views), "aliased tensors")
        views.append(view)
    name, (source, *targets) = session.get_inputs()[0].name, views
    gpu.record_launch(name, source)
    results = session.run(None, {name: np.ascontiguousarray(source)})
    for target, result in zip(targets, results, strict=True):
        target[...] = result
