"""Failures that a user can act on. Each message names the cause and, if there is one, the fix."""

import errno
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Self

_RESOURCES = {
    errno.ENOMEM: "memory",
    errno.EMFILE: "file descriptors",
    errno.ENFILE: "file descriptors",
    errno.ENOSPC: "disk space",
}
# In lower case, from the CUDA driver, PyTorch, pycuda, cuBLAS, cuDNN and ONNX Runtime's arena.
_GPU_IS_FULL = re.compile(
    r"cu(da|[a-z]+ failed).*out.of.memory|_status_\w*alloc\w*_failed"
    r"|failed to allocate memory for requested buffer"
)


class DfbnetError(Exception):
    """The base of every error that dfbnet raises on purpose."""

    code = "error"

    def bare(self) -> Self:
        """A copy without the traceback, which holds whole images and grows with each raise."""
        return type(self)(*self.args)

    def to_dict(self) -> dict[str, str]:
        return {"code": self.code, "message": str(self)}


class ImageError(DfbnetError):
    """An image cannot be read."""

    code = "bad_image"


class ImageTooLargeError(ImageError):
    """An image has more pixels than the limit."""

    code = "image_too_large"


class UnreadableError(ImageError):
    """A file cannot be read or a folder cannot be listed. The images there may be valid."""


class TensorError(DfbnetError):
    """A request names a tensor that the model lacks, or gives one of another type or shape."""

    code = "bad_request"


class ThresholdError(DfbnetError):
    """Thresholds are malformed, or do not fit the model."""

    code = "bad_thresholds"


class BundleError(DfbnetError):
    """A bundle or checkpoint is missing, damaged or from a newer release."""

    code = "bad_bundle"


class BackendError(DfbnetError):
    """A back end cannot run here, or computes the wrong scores."""

    code = "backend_failed"


class ScoreError(DfbnetError):
    """The network's scores for one image are not finite."""

    code = "non_finite_scores"


class ShortageError(DfbnetError):
    """The machine is out of a resource, through no fault of the input."""

    code = "out_of_resources"


class WriteError(OSError):
    """Names the file. The system's own error names none once it is open, or a temporary one."""

    def __str__(self) -> str:
        hint = "; see `ulimit -f`" if self.errno == errno.EFBIG else ""
        return f"cannot write {self.filename}: {self.strerror}{hint}"


@contextmanager
def writing(name: str | os.PathLike[str]) -> Iterator[None]:
    """Wraps the writing of a file, so that a failure names it."""
    try:
        yield
    except WriteError:
        raise
    except OSError as error:
        reason = error.strerror or first_line(error)
        # `mkdir` raises this when a file is in the folder's place.
        if isinstance(error, FileExistsError):
            reason = f"{error.filename} is not a folder"
        raise WriteError(error.errno, reason, os.fspath(name)) from error


def shortage(error: BaseException) -> ShortageError | None:
    """A `ShortageError`, if `error` means a lack of memory, descriptors, threads or disk space."""
    resource = _RESOURCES.get(getattr(error, "errno", None) or 0)
    # Image decoders and Python's threads report it only in the message.
    text = str(error).lower() if isinstance(error, OSError | RuntimeError) else ""
    if isinstance(error, MemoryError) or "out of memory" in text or text == "decoder error -9":
        resource = "memory"
    if text == "can't start new thread":
        resource = "threads"
    return ShortageError(f"this machine is out of {resource}; try again") if resource else None


def is_out_of_gpu_memory(error: BaseException | None) -> bool:
    """For errors from GPU work. Most libraries report it only in a message, perhaps a cause's."""
    while error and not _GPU_IS_FULL.search(str(error).lower()):
        error = error.__cause__
    return error is not None


def missing_extra(what: str, extra: str) -> DfbnetError:
    return DfbnetError(f"{what} needs the {extra} extra: pip install '.[{extra}]'")


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
