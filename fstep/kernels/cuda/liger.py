"""Liger's kernels, under the signatures of `fstep.kernels.elementwise`."""

from typing import Any

import torch
from liger_kernel.ops.geglu import geglu_backward, geglu_forward
from liger_kernel.ops.rope import LigerStridedRopeFunction
from liger_kernel.ops.swiglu import swiglu_backward, swiglu_forward
from torch import Tensor
from torch.autograd.function import once_differentiable

_GATES = {"silu": (swiglu_forward, swiglu_backward), "gelu": (geglu_forward, geglu_backward)}


def rotate(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    q, k = LigerStridedRopeFunction.apply(q.transpose(1, 2), k.transpose(1, 2), cos[0], sin[0], cos.shape[-1], 1)
    return q.transpose(1, 2), k.transpose(1, 2)


def gate(activation: str, gate: Tensor, up: Tensor) -> Tensor:
    output: Tensor = _Gate.apply(activation, gate.contiguous(), up.contiguous())  # type: ignore[no-untyped-call]
    return output


class _Gate(torch.autograd.Function):
    """Liger's gate, with its inputs marked as changed by backward.

    Liger's backward overwrites its inputs. Its own function hides that, so a second backward would be wrong.
    """

    @staticmethod
    def forward(ctx: Any, activation: str, gate: Tensor, up: Tensor) -> Any:
        forward, ctx.kernel = _GATES[activation]
        ctx.save_for_backward(gate, up)
        return forward(gate, up)[2]

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        torch.autograd.graph.increment_version(saved)
        return None, *ctx.kernel(*saved, grad.contiguous())
