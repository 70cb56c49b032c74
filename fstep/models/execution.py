"""How a model runs. It changes speed, memory and rounding, and nothing else."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import attrs
import torch

from fstep.core.precision import is_fp32_required
from fstep.errors import InputError
from fstep.hf.config import Precision
from fstep.kernels.fp8 import has_fp8
from fstep.kernels.matmul import Library, gains_from_bf16

_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp8": torch.bfloat16}
_REPLACED: ContextVar[tuple["Execution", "Execution"] | None] = ContextVar("replaced", default=None)


@attrs.frozen
class Execution:
    """The settings, which all of a run's models share."""

    precision: Precision = "fp32"
    recompute: bool = False
    microbatch_tokens: int = 2048
    compile: bool = False
    chunked: bool = True
    offload: bool = False
    matmul: Library = "torch"
    sampling_gb: float | None = None

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of matmuls. Under fp8 it is that of all but the large linear maps."""
        return _DTYPES.get(self.precision, torch.float32)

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
        """These settings, or those that `replaced_by` has put in their place."""
        replaced = _REPLACED.get()
        execution = replaced[1] if replaced and replaced[0] is self else self
        return attrs.evolve(execution, precision="fp32") if is_fp32_required() else execution


def find_precision(precision: Precision, device: torch.device, width: int = 0) -> Precision:
    """Resolve "auto" for a model of this hidden size, and refuse or replace a precision that this device lacks."""
    if device.type != "cuda":
        fastest: Precision = "bf16" if device.type == "cpu" and gains_from_bf16(width) else "fp32"
        return fastest if precision == "auto" else precision
    card = torch.cuda.get_device_name(device)
    capability = torch.cuda.get_device_capability(device)
    default: Precision = "fp16" if capability >= (7, 0) else "fp32"  # older cards have no tensor cores
    if torch.cuda.is_bf16_supported(including_emulation=False):
        default = "bf16"
    if precision == "fp8" and not has_fp8(device):
        raise InputError(f'execution.precision: fp8 needs an NVIDIA GPU since Ada, not {card}. Use "{default}".')
    if precision == "bf16" and default != "bf16":
        warnings.warn(f"{card} has no bf16, so the precision is {default}.", stacklevel=1)
    return default if precision in ("auto", "bf16") else precision
