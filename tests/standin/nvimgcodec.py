"""The real nvImageCodec, whose CPU back end decodes into the stand-in's memory."""

import numpy as np

from dfbnet.engines import BackendError
from dfbnet.engines.backends.decoding.codec import import_nvimgcodec

NO_DEVICE = -99999


def install(gpu, monkeypatch):
    try:
        real = import_nvimgcodec()
    except BackendError:
        return
    real_decoder = real.Decoder
    # A test may change these: which files nvJPEG declines, and whether it ignores our options.
    gpu.declines, gpu.upsamples_crudely = lambda content: False, False
    # By file: another, whose pixels it gets instead.
    gpu.mistakes = {}

    class Image:
        def __init__(self, pixels, queue):
            self._queue, self._address = queue, gpu.allocate(pixels.nbytes)
            memory = gpu.bytes_at(self._address, pixels.nbytes)
            queue.enqueue(lambda: np.copyto(memory, pixels.ravel()))
            layout = {"shape": pixels.shape, "strides": None, "typestr": pixels.dtype.str}
            self.__cuda_array_interface__ = layout | {"data": (self._address, False), "version": 3}

        def __del__(self):
            if self._queue.pending:
                gpu.violations.append("an image was dropped before its stream was waited for")
            gpu.drop(self._address)

    class Decoder:
        def __init__(self, *, device_id, backends, options, **others):
            gpu.require(0 <= device_id < gpu.count, "invalid device ordinal")
            on_cpu = real.BackendKind.CPU_ONLY
            gpu.require(on_cpu not in [item.backend_kind for item in backends], "a CPU back end")
            is_fancy = ":fancy_upsampling=1" in options.split() and not gpu.upsamples_crudely
            others |= {"options": f":fancy_upsampling={is_fancy:d}"}
            self._real = real_decoder(NO_DEVICE, backends=[real.Backend(on_cpu)], **others)

        def decode(self, srcs, *, params, cuda_stream):
            gpu.require_context()
            files = [gpu.mistakes.get(content, content) for content in srcs]
            queue, images = gpu.stream(cuda_stream), self._real.decode(files, params=params)
            gpu.decoded += srcs
            return [
                None if image is None or gpu.declines(content) else Image(np.array(image), queue)
                for content, image in zip(srcs, images, strict=True)
            ]

    monkeypatch.setattr(real, "Decoder", Decoder)
