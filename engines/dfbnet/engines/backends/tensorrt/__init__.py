"""The `tensorrt` back end, for TensorRT and TensorRT-RTX alike."""
