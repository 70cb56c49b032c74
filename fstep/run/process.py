"""Settings of the whole process, which a command may change and an import may not."""

import ctypes
import os
import platform
import signal
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from fstep.run.console import say


def keep_freed_memory() -> None:
    """glibc gives large blocks back to the kernel, and faulting them in again can cost a fifth of a CPU step."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max = -1, -4
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(mmap_max, 0)
        mallopt(trim_threshold, -1)


def use_deterministic_kernels() -> None:
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True)


@contextmanager
def stop_signals() -> Iterator[list[int]]:
    """Collects the first Ctrl-C or SIGTERM, so that the step can finish and be saved. A second one acts at once."""
    received: list[int] = []

    def restore() -> None:
        for number, handler in before.items():
            signal.signal(number, handler)

    def remember(number: int, _: object) -> None:
        received.append(number)
        restore()
        say("\nStopping after this step. Press Ctrl-C again to leave now.")

    before = {number: signal.signal(number, remember) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield received
    finally:
        restore()
