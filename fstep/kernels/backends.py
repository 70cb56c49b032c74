"""Overriding torch's choice of backends for a while. These are settings of the whole process, which threads share."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

_cudnn: Any = torch.backends.cudnn
_mkldnn: Any = torch.backends.mkldnn
_deterministic: Any = torch.utils.deterministic
_FP32_BACKENDS = torch.backends.cuda.matmul, _cudnn.conv, _mkldnn.matmul, _mkldnn.conv


class Override:
    """Sets `value` within a context. The first thread to enter sets it, and the last to leave restores the user's."""

    def __init__(self, read: Callable[[], Any], write: Callable[[Any], None], value: Any) -> None:
        self._read = read
        self._write = write
        self._value = value
        self._lock = threading.Lock()
        self._entered = 0
        self._before = None

    @contextmanager
    def __call__(self) -> Iterator[None]:
        with self._lock:
            if not self._entered:
                self._before = self._read()
                self._write(self._value)
            self._entered += 1
        try:
            yield
        finally:
            with self._lock:
                self._entered -= 1
                if not self._entered:
                    self._write(self._before)


def _fp32_precisions() -> list[str]:
    return [backend.fp32_precision for backend in _FP32_BACKENDS]


def _set_fp32_precisions(precisions: list[str]) -> None:
    for backend, precision in zip(_FP32_BACKENDS, precisions, strict=True):
        backend.fp32_precision = precision


true_fp32 = Override(_fp32_precisions, _set_fp32_precisions, ["ieee"] * len(_FP32_BACKENDS))
"""Turn TF32 off, for a check that compares two results in fp32. TF32's rounding would be taken for a fault."""

no_cudnn_attention = Override(torch.backends.cuda.cudnn_sdp_enabled, torch.backends.cuda.enable_cudnn_sdp, False)
"""Keep SDPA off cuDNN, which builds a plan for each new shape. Ragged sequences seldom repeat one."""


def _determinism() -> tuple[bool, bool, bool]:
    warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    return torch.are_deterministic_algorithms_enabled(), warn_only, _deterministic.fill_uninitialized_memory


def _set_determinism(mode: tuple[bool, bool, bool]) -> None:
    enabled, warn_only, _deterministic.fill_uninitialized_memory = mode
    torch.use_deterministic_algorithms(enabled, warn_only=warn_only)


deterministic = Override(_determinism, _set_determinism, (True, False, False))
"""Take torch's deterministic kernels, without its pass to fill each new tensor with NaN."""
