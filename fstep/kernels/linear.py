"""A linear map, with or without LoRA's low-rank update.

What backward saves and where the gradients go is here. `cpu/linear.py` and `mixed_linear.py` give the `Arithmetic`.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional

from fstep.kernels.choice import HALF, Candidate, Op, Shapes
from fstep.kernels.elementwise import DROPOUT, Mask, example_mask
from fstep.kernels.fp8 import Weight
from fstep.kernels.gradient_sums import accumulated
from fstep.kernels.matmul import Library


class Matrix(NamedTuple):
    param: Tensor
    """The parameter. It gets the gradient, in its own dtype."""
    cast: Tensor
    """The same in the dtype of the matmuls, without a graph."""
    library: Library = "torch"
    """Whose matmul multiplies it, in fp32 on a CPU."""
    fp8: Weight | None = None
    """Its codes, if it is multiplied in FP8."""


class Update(NamedTuple):
    """scale mask(x) down' up'"""

    down: Matrix
    up: Matrix
    scale: float
    mask: Mask | None = None


class Arithmetic(Protocol):
    """The matmuls of one call, on rows. `low` is mask(x) down', and the arithmetic decides where the scale goes.

    It lives until backward, so it must hold no weight. Each matrix's gradient may be added to `total`, the sum so far,
    and then that very tensor is the result.
    """

    chains: bool
    """Whether `x` is a second output, whose gradient from later maps `grad_x` adds to."""
    adds_factors: bool
    """Whether down and up are given a `total` too. Looking one up takes time."""

    def forward(self, x: Tensor, weight: Matrix, bias: Tensor | None, update: Update | None) -> tuple[Tensor, Any]:
        """The output, and `low` if there is an update."""

    def formula(self, x: Tensor, rows: Tensor) -> tuple[Callable[..., Tensor], tuple[Tensor, ...]]:
        """A function that gives `x` or its `rows` again in backward, and the inputs to save for it."""

    def grad_low(self, grad: Tensor, up: Tensor) -> Tensor: ...
    def grad_x(self, grad: Tensor, weight: Tensor, grad_low: Tensor | None, down: Tensor, later: Any) -> Tensor: ...
    def grad_weight(self, grad: Tensor, x: Tensor, total: Tensor | None) -> Tensor: ...
    def grad_down(self, grad_low: Tensor, masked: Tensor, total: Tensor | None) -> Tensor: ...
    def grad_up(self, grad: Tensor, low: Tensor, total: Tensor | None) -> Tensor: ...


def fused_linear(arithmetic: Arithmetic, x: Tensor, weight: Matrix, bias: Tensor | None, update: Update | None) -> Any:
    """x weight' + bias + the update. If the arithmetic `chains`, `x` is a second result."""
    if not (arithmetic.chains or torch.is_grad_enabled()):
        return _shaped(arithmetic.forward(x.reshape(-1, x.shape[-1]), weight, bias, update)[0], x)
    params = (weight.param, update.down.param, update.up.param) if update else (weight.param,)
    return _Linear.apply(x, bias, (arithmetic, weight, update), *params)  # type: ignore[no-untyped-call]


def _shaped(output: Tensor, x: Tensor) -> Tensor:
    """Give `output` the leading dimensions of `x`.

    Detached, it is no view. Autograd would forbid writing to one, as some models do to their queries.
    """
    return output.view(*x.shape[:-1], output.shape[1]).detach()


class _Linear(torch.autograd.Function):
    """A linear map with its backward. `params` get the gradients of the weight, and of the update's down and up."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, bias: Tensor | None, call: tuple[Arithmetic, Matrix, Any], *params: Tensor) -> Any:
        arithmetic, weight, update = call
        rows = x.reshape(-1, x.shape[-1])
        output, low = arithmetic.forward(rows, weight, bias, update)
        ctx.formula, inputs = arithmetic.formula(x, rows) if any(ctx.needs_input_grad[3:5]) else (None, ())
        factors = (update.down.cast, update.up.cast) if update else (None, None)
        ctx.save_for_backward(weight.cast, *factors, low, *inputs)
        ctx.arithmetic = arithmetic
        ctx.mask = update and update.mask
        ctx.shape = x.shape
        if not arithmetic.chains:
            return _shaped(output, x)
        ctx.set_materialize_grads(False)
        if not ctx.needs_input_grad[0]:
            x = x.detach()
            ctx.mark_non_differentiable(x)
        return _shaped(output, x), x

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor | None, later: Tensor | None = None) -> tuple[Tensor | None, ...]:
        needs_x, needs_bias, _, *needs = ctx.needs_input_grad
        grads: list[Tensor | None] = [None] * len(needs)
        if grad is None:
            return later, None, None, *grads
        arithmetic = ctx.arithmetic
        weight, down, up, low, *inputs = ctx.saved_tensors
        grad = grad.reshape(-1, len(weight))
        grad_low = None if low is None else arithmetic.grad_low(grad, up)
        grad_x = arithmetic.grad_x(grad, weight, grad_low, down, later).view(ctx.shape) if needs_x else None

        x = ctx.formula(*inputs).reshape(-1, weight.shape[1]) if ctx.formula else None
        if needs[0]:
            grads[0] = accumulated(ctx.next_functions[-len(needs)][0], arithmetic.grad_weight, grad, x)
        if low is not None:
            nodes = [node for node, _ in ctx.next_functions[-2:]] if arithmetic.adds_factors else (None, None)
            if needs[1]:
                grads[1] = accumulated(nodes[0], arithmetic.grad_down, grad_low, ctx.mask(x) if ctx.mask else x)
            if needs[2]:
                grads[2] = accumulated(nodes[1], arithmetic.grad_up, grad, low)
        return grad_x, grad.sum(0, dtype=torch.float32) if needs_bias else None, None, *grads


def example_matrix(shapes: Shapes, rows: int, columns: int) -> Matrix:
    param = shapes.random(rows, columns, dtype=torch.float32, scale=columns**-0.5)
    return Matrix(param, param.detach().to(shapes.dtype))


def _linear(x: Tensor, weight: Matrix, bias: Tensor | None, update: Update | None) -> Tensor:
    result = functional.linear(x, weight.param, bias)
    if update is None:
        return result
    dropped = DROPOUT.reference(x, update.mask) if update.mask else x
    return result + update.scale * dropped @ update.down.param.T @ update.up.param.T


def _linear_example(shapes: Shapes) -> tuple[Any, ...]:
    update = Update(example_matrix(shapes, 8, 32), example_matrix(shapes, 48, 8), 0.5, example_mask(shapes, 19))
    bias = shapes.random(48, dtype=torch.float32)
    return shapes.random(1, 19, 32), example_matrix(shapes, 48, 32), bias, update if shapes.sizes else None


LINEAR = Op(
    "linear",
    _linear,
    _linear_example,
    (
        Candidate("fstep", "fstep.kernels.cpu.linear:linear", "cpu", (torch.float32, *HALF)),
        Candidate("torch", "fstep.kernels.mixed_linear:linear", "cuda", HALF),
    ),
)
"""Its sizes say whether there is an update."""


def _add_low_rank(result: Tensor, x: Tensor, down: Tensor, up: Tensor, scale: float) -> Tensor:
    return torch.addmm(result, x @ down.T, up.T, alpha=scale)


def _low_rank_example(shapes: Shapes) -> tuple[Any, ...]:
    return shapes.random(9, 24).detach(), shapes.random(9, 16), shapes.random(4, 16), shapes.random(24, 4), 0.5


LOW_RANK = Op(
    "adapter",
    _add_low_rank,
    _low_rank_example,
    (Candidate("fstep", "fstep.kernels.cpu.linear:add_low_rank", "cpu", (torch.float32,)),),
)
"""The update alone, added to the result of a layer of any kind. It may write to that result."""
