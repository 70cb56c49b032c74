"""How a model runs. It changes speed, memory and rounding, and nothing else."""

import attrs
import torch

from fstep.models.config import Precision


@attrs.define
class Execution:
    """A run's models share one, which is not frozen: after running out of memory, the run lowers it for them all."""

    precision: Precision = "fp32"
    recompute: bool = False
    microbatch_tokens: int = 2048
    compile: bool = False

    @property
    def dtype(self) -> torch.dtype:
        return torch.bfloat16 if self.precision == "bf16" else torch.float32


def find_precision(precision: Precision, device: torch.device) -> Precision:
    if precision != "auto":
        return precision
    return "bf16" if device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False) else "fp32"
