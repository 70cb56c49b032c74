"""How a model runs. It changes speed, memory and rounding, and nothing else."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import attrs
import torch

from fstep.kernels.matmul import Library
from fstep.models.config import Precision

_REPLACED: ContextVar[tuple["Execution", "Execution"] | None] = ContextVar("replaced", default=None)


@attrs.frozen
class Execution:
    """A run's models share one."""

    precision: Precision = "fp32"
    recompute: bool = False
    microbatch_tokens: int = 2048
    compile: bool = False
    chunked: bool = True
    offload: bool = False
    matmul: Library = "torch"

    @property
    def dtype(self) -> torch.dtype:
        return torch.bfloat16 if self.precision == "bf16" else torch.float32

    @contextmanager
    def replaced_by(self, other: "Execution") -> Iterator[None]:
        """In this block, on this thread, the models that were loaded with these settings run with `other`.

        An objective closes over its models, so this is how smaller settings reach them after memory has run out.
        """
        token = _REPLACED.set((self, other))
        try:
            yield
        finally:
            _REPLACED.reset(token)

    def in_force(self) -> "Execution":
        replaced = _REPLACED.get()
        return replaced[1] if replaced and replaced[0] is self else self


def find_precision(precision: Precision, device: torch.device) -> Precision:
    """A GPU without bf16 would emulate it, more slowly than fp32."""
    if device.type != "cuda":
        return "fp32" if precision == "auto" else precision
    if precision != "fp32" and torch.cuda.is_bf16_supported(including_emulation=False):
        return "bf16"
    if precision == "bf16":
        warnings.warn(f"{torch.cuda.get_device_name(device)} has no bf16, so the precision is fp32.", stacklevel=1)
    return "fp32"
