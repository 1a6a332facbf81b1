"""Process-wide settings that make long PyTorch jobs faster. Only a command may set them."""

import ctypes
import platform

import torch


def tune_process() -> None:
    torch.backends.cudnn.benchmark = True
    torch.set_flush_denormal(True)
    if platform.libc_ver()[0] == "glibc":
        # By default glibc returns each freed activation to the kernel, and faults it in again.
        trim_threshold, mmap_max = -1, -4
        ctypes.CDLL(None).mallopt(trim_threshold, 2**31 - 1)
        ctypes.CDLL(None).mallopt(mmap_max, 0)
