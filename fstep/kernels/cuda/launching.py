"""Launching a Triton kernel."""

from typing import Any

import torch
import triton


def launch(kernel: Any, grid: tuple[int, ...], *args: Any, **constants: Any) -> None:
    """On the device of the first argument. Triton itself would take the current one."""
    with torch.cuda.device_of(args[0]):
        kernel[grid](*args, **constants)


def padded(width: int) -> int:
    """The least side of a matmul's tile that holds `width`."""
    return max(16, int(triton.next_power_of_2(width)))
