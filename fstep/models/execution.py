"""How a model runs. It changes speed, memory and rounding, and nothing else."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import attrs
import torch

from fstep.models.config import Precision

_REPLACED: ContextVar[tuple["Execution", "Execution"] | None] = ContextVar("replaced", default=None)


@attrs.frozen
class Execution:
    """A run's models share one."""

    precision: Precision = "fp32"
    recompute: bool = False
    microbatch_tokens: int = 2048
    compile: bool = False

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
    if precision != "auto":
        return precision
    return "bf16" if device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False) else "fp32"
