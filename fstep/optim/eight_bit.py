"""Adam's two moments in a byte each.

The usual 8-bit forms share a scale among a block of elements, so they would change with the piece of a tensor that a
rank holds. Here each element stands alone. One byte is the logarithm of sqrt(v), and the other is m / sqrt(v), which
Adam bounds. Both are corrected for their bias first, so that their range does not move with the step.
"""

import math

from torch import Tensor

_LOWEST, _PER_OCTAVE = -32, 6.25
"""sqrt(v) runs from 2^-32 to 2^8.8, in steps of 12%."""
_LARGEST_RATIO = 8.0
"""The usual betas allow 7.3. The byte holds the ratio's square root, so small ones get finer steps."""
_GOLDEN, _SILVER = (math.sqrt(5) - 1) / 2, math.sqrt(2) - 1


def decode(means: Tensor, squares: Tensor, step: Tensor, betas: tuple[float, float]) -> tuple[Tensor, Tensor]:
    """m and v in fp32, after `step` updates."""
    root, ratio = _root(squares), means.float().div_(127)
    mean = ratio.abs().mul_(ratio).mul_(root).mul_(_LARGEST_RATIO * (1 - betas[0] ** step))
    return mean, root.square_().mul_(1 - betas[1] ** step)


def encode(mean: Tensor, square: Tensor, step: Tensor, betas: tuple[float, float], out: tuple[Tensor, Tensor]) -> None:
    """Write m and v into the bytes that they were decoded from.

    Rounding to the nearest would lose v's decay, which is far less than a step. So each is rounded at a threshold that
    moves with the step and with the element's last byte, and keeps its value on average.
    """
    means, squares = out
    threshold = means.float().mul_(_SILVER).add_((step.double() * _GOLDEN).frac().float()).remainder_(1)
    code = (square / (1 - betas[1] ** step)).log2_().div_(2).sub_(_LOWEST).mul_(_PER_OCTAVE)
    squares.copy_(code.add_(threshold).floor_().clamp_(0, 255))
    ratio = (mean / (_LARGEST_RATIO * (1 - betas[0] ** step))).div_(_root(squares))
    code = ratio.abs().sqrt_().mul_(127).add_(threshold.mul_(37).frac_()).floor_().clamp_(max=127)
    means.copy_(code.mul_(ratio.sign()))


def _root(squares: Tensor) -> Tensor:
    return squares.float().div_(_PER_OCTAVE).add_(_LOWEST).exp2_()
