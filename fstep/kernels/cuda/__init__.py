"""Kernels for CUDA, and how those in Triton are launched."""

from typing import Any

import torch


def launch(kernel: Any, grid: tuple[int, ...], *args: Any, **constants: Any) -> None:
    """Launch a Triton kernel on the device of its first argument. Triton itself would take the current one."""
    with torch.cuda.device_of(args[0]):
        kernel[grid](*args, **constants)


def padded(width: int) -> int:
    """The least side of a matmul's tile that holds `width`: a power of two."""
    return max(16, 1 << (width - 1).bit_length())
