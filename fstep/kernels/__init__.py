"""Tensors in, tensors out. Each operation has a reference, and faster kernels that `choose` proves against it."""

from fstep.kernels.choice import choose

__all__ = ["choose"]
