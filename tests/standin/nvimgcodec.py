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
    # Maps a file to another file, whose pixels it gets instead.
    gpu.mistakes = {}
    # None, "sound" or "crude".
    gpu.decoding_hardware = None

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
            gpu.require(len(backends) == 1, "a fallback from the hardware can crash")
            on_cpu, kind = real.BackendKind.CPU_ONLY, backends[0].backend_kind
            gpu.require(kind != on_cpu, "a CPU back end")
            self._is_hardware = kind == real.BackendKind.HW_GPU_ONLY
            if self._is_hardware and not gpu.decoding_hardware:
                raise RuntimeError("Could not create decoder")
            is_crude = (
                gpu.decoding_hardware == "crude" if self._is_hardware else gpu.upsamples_crudely
            )
            is_fancy = ":fancy_upsampling=1" in options.split() and not is_crude
            others |= {"options": f":fancy_upsampling={is_fancy:d}"}
            self._real = real_decoder(NO_DEVICE, backends=[real.Backend(on_cpu)], **others)

        def decode(self, srcs, *, params, cuda_stream):
            gpu.require_context()
            files = [gpu.mistakes.get(content, content) for content in srcs]
            queue, images = gpu.stream(cuda_stream), self._real.decode(files, params=params)
            gpu.decoded += srcs
            if self._is_hardware and any(image is None for image in images):
                return [None] * len(srcs)
            return [
                None if image is None or gpu.declines(content) else Image(np.array(image), queue)
                for content, image in zip(srcs, images, strict=True)
            ]

    monkeypatch.setattr(real, "Decoder", Decoder)
