"""The optimizer protocol, AdamW and SGD on torch's fused kernels, and Muon."""

import math
from fnmatch import fnmatchcase
from typing import Any, ClassVar, Literal, Protocol

import msgspec
import torch
from torch import Tensor
from torch.optim.adamw import adamw
from torch.optim.sgd import sgd

Slots = dict[str, Any]
"""An optimizer's state for one parameter."""

_MOMENT_DTYPES = {"bf16": (torch.bfloat16, torch.bfloat16), "8bit": (torch.int8, torch.uint8)}
_NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)
_LOWEST_OCTAVE = -32
_CODES_PER_OCTAVE = 6.25
"""In 8 bits, sqrt(v) runs from 2^-32 to 2^8.8, in steps of 12%."""
_LARGEST_RATIO = 8.0
"""Of m to sqrt(v): the usual betas allow 7.3. The byte holds its square root, so small ones get finer steps."""
_GOLDEN = (math.sqrt(5) - 1) / 2
_SILVER = math.sqrt(2) - 1


class Optimizer(Protocol):
    """The arithmetic of an update. Copying, groups, schedules and clipping are added around it.

    It gets a few whole tensors at a time, which are gathered if they are split over ranks. One that treats each
    element alone can set `elementwise = True`, and then gets each rank's pieces, which is faster.

    Example:
        >>> class Sign:
        ...     lr, weight_decay = 0.25, 0.0
        ...
        ...     def init(self, param):
        ...         return {}
        ...
        ...     def update(self, params, grads, slots, lr, weight_decay):
        ...         for param, grad in zip(params, grads):
        ...             param -= lr * grad.sign()
        >>> state = fstep.init({"w": torch.tensor(1.0)}, Sign())
        >>> fstep.accumulate(lambda params, x: fstep.Sum(params["w"] * x, 1))(state, [2.0])[0].params
        {'w': tensor(0.7500)}
    """

    @property
    def lr(self) -> float: ...

    @property
    def weight_decay(self) -> float: ...

    def init(self, param: Tensor) -> Slots:
        """The first state for one `param`."""

    def update(
        self, params: list[Tensor], grads: list[Tensor], slots: list[Slots], lr: float, weight_decay: float
    ) -> None:
        """Change `params` and `slots` in place; they belong to the new state alone. Leave `grads` as they are.

        `lr` and `weight_decay` are this step's, for the group that these params are in.
        """


def is_elementwise(optimizer: Optimizer) -> bool:
    return getattr(optimizer, "elementwise", False)


class _Tagged(msgspec.Struct, frozen=True, tag_field="kind", forbid_unknown_fields=True):
    elementwise: ClassVar[bool] = True

    def __post_init__(self) -> None:
        for name, value in msgspec.structs.asdict(self).items():
            if isinstance(value, int | float) and not value >= 0:
                raise ValueError(f"{type(self).__name__}: {name} must be 0 or more, not {value}.")


class AdamW(_Tagged, frozen=True, tag="adamw"):
    """Adam with decoupled weight decay (Loshchilov and Hutter, 2019).

    m = b1 m + (1 - b1) g;  v = b2 v + (1 - b2) g^2;  p = p - lr (m' / (sqrt(v') + eps) + weight_decay p),
    where m' and v' are corrected for their bias by the number of updates applied.

    Args:
        lr: The peak rate.
        betas: b1 and b2.
        eps: What keeps the denominator above 0.
        weight_decay: The share of each weight that an update removes, times the rate.
        moments: "bf16" stores m and v in half the memory, and "8bit" in a quarter. The arithmetic stays fp32.

    Example:
        >>> state = fstep.init({"w": torch.tensor(1.0)}, fstep.optim.AdamW(lr=0.1))
        >>> fstep.accumulate(lambda params, x: fstep.Sum(params["w"] * x, 1))(state, [2.0])[0].params
        {'w': tensor(0.9000)}
    """

    lr: float
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 0.0
    moments: Literal["fp32", "bf16", "8bit"] = "fp32"

    def __post_init__(self) -> None:
        super().__post_init__()
        if not all(0 <= beta < 1 for beta in self.betas):
            raise ValueError(f"AdamW: betas must be at least 0 and below 1, not {self.betas}.")
        if self.moments not in ("fp32", "bf16", "8bit"):
            raise ValueError(f"AdamW: moments is fp32, bf16 or 8bit, not {self.moments!r}.")

    def init(self, param: Tensor) -> Slots:
        dtypes = _MOMENT_DTYPES.get(self.moments, (param.dtype, param.dtype))
        mean, square = (torch.zeros_like(param, dtype=dtype) for dtype in dtypes)
        step = torch.zeros((), dtype=torch.float32, device=param.device)
        return {"step": step, "exp_avg": mean, "exp_avg_sq": square}

    def update(
        self,
        params: list[Tensor],
        grads: list[Tensor],
        slots: list[Slots],
        lr: float,
        weight_decay: float,
        divisor: float = 1.0,
    ) -> None:
        """Update as the protocol says. A `divisor` is applied to `grads`, in place, in the same pass."""
        steps = [slot["step"] for slot in slots]
        moments = [self._load_moments(slot, param.dtype) for slot, param in zip(slots, params, strict=True)]
        adamw(
            params,
            grads,
            [mean for mean, _ in moments],
            [square for _, square in moments],
            [],
            steps,
            fused=True,
            grad_scale=None if divisor == 1 else torch.full_like(steps[0], divisor),
            amsgrad=False,
            beta1=self.betas[0],
            beta2=self.betas[1],
            lr=lr,
            weight_decay=weight_decay,
            eps=self.eps,
            maximize=False,
        )
        for slot, (mean, square) in zip(slots, moments, strict=True):
            if self.moments == "8bit":
                store_8bit(slot, mean, square, self.betas)
            elif self.moments == "bf16":
                slot["exp_avg"].copy_(_round_to_bf16(mean.float(), slot["step"]))
                slot["exp_avg_sq"].copy_(_round_to_bf16(square.float(), slot["step"]))

    def _load_moments(self, slot: Slots, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        mean, square = load_8bit(slot, self.betas) if self.moments == "8bit" else (slot["exp_avg"], slot["exp_avg_sq"])
        return mean.to(dtype), square.to(dtype)


def _round_to_bf16(moment: Tensor, step: Tensor) -> Tensor:
    """Round to bf16, in place, at a threshold that sweeps with the step.

    Rounding to nearest would lose v's decay, which is less than a bf16 step. Unlike random rounding, this does not
    depend on which piece of the tensor a rank holds.
    """
    threshold = (step.long() * 40503 % 2**16).int()  # 2**16 over the golden ratio, which spreads most evenly
    return moment.view(torch.int32).add_(threshold).bitwise_and_(-(2**16)).view(torch.float32)


def load_8bit(slot: Slots, betas: tuple[float, float]) -> tuple[Tensor, Tensor]:
    """Decode Adam's m and v from a byte each, into fp32.

    The usual 8-bit forms share a scale among a block of elements, so they would change with the piece of a tensor that
    a rank holds. Here each element stands alone. One byte is the logarithm of sqrt(v), and the other is m / sqrt(v),
    which Adam bounds. Both are corrected for their bias first, so that their range does not move with the step.
    """
    root = _decode_root(slot["exp_avg_sq"])
    ratio = slot["exp_avg"].float().div_(127)
    mean = ratio.abs().mul_(ratio).mul_(root).mul_(_LARGEST_RATIO * (1 - betas[0] ** slot["step"]))
    return mean, root.square_().mul_(1 - betas[1] ** slot["step"])


def store_8bit(slot: Slots, mean: Tensor, square: Tensor, betas: tuple[float, float]) -> None:
    """Write m and v into the bytes that they were decoded from.

    Rounding to the nearest would lose v's decay, which is far less than a step. So each is rounded at a threshold that
    moves with the step and with the element's last byte, and keeps its value on average.
    """
    step = slot["step"]
    threshold = slot["exp_avg"].float().mul_(_SILVER).add_((step.double() * _GOLDEN).frac().float()).remainder_(1)
    code = (square / (1 - betas[1] ** step)).log2_().div_(2).sub_(_LOWEST_OCTAVE).mul_(_CODES_PER_OCTAVE)
    slot["exp_avg_sq"].copy_(code.add_(threshold).floor_().clamp_(0, 255))
    ratio = (mean / (_LARGEST_RATIO * (1 - betas[0] ** step))).div_(_decode_root(slot["exp_avg_sq"]))
    code = ratio.abs().sqrt_().mul_(127).add_(threshold.mul_(37).frac_()).floor_().clamp_(max=127)
    slot["exp_avg"].copy_(code.mul_(ratio.sign()))


def _decode_root(codes: Tensor) -> Tensor:
    return codes.float().div_(_CODES_PER_OCTAVE).add_(_LOWEST_OCTAVE).exp2_()


class SGD(_Tagged, frozen=True, tag="sgd"):
    """Stochastic gradient descent: g = g + weight_decay p;  m = momentum m + g;  p = p - lr m.

    Args:
        lr: The peak rate.
        momentum: With 0, no state is kept.
        weight_decay: An L2 penalty, added to the gradient.

    Example:
        >>> state = fstep.init({"w": torch.tensor(1.0)}, fstep.optim.SGD(lr=0.1))
        >>> fstep.accumulate(lambda params, x: fstep.Sum(params["w"] * x, 1))(state, [2.0])[0].params
        {'w': tensor(0.8000)}
    """

    lr: float
    momentum: float = 0.0
    weight_decay: float = 0.0

    def init(self, param: Tensor) -> Slots:
        return {"momentum": torch.zeros_like(param)} if self.momentum else {}

    def update(
        self, params: list[Tensor], grads: list[Tensor], slots: list[Slots], lr: float, weight_decay: float
    ) -> None:
        sgd(
            params,
            grads,
            [slot.get("momentum") for slot in slots],
            fused=True,
            weight_decay=weight_decay,
            momentum=self.momentum,
            lr=lr,
            dampening=0.0,
            nesterov=False,
            maximize=False,
        )


class Muon(_Tagged, frozen=True, tag="muon"):
    """Muon (Jordan et al., 2024) for matrices, and AdamW for all else, both at one rate and one decay.

    m = momentum m + (1 - momentum) g;  p = p - lr (scale u + weight_decay p),
    where u is (1 - momentum) g + momentum m, made nearly orthogonal by five Newton-Schulz steps.

    Args:
        lr: The peak rate.
        momentum: Muon's.
        weight_decay: The share of each weight that an update removes, times the rate.
        adjust_lr: The scale. "match_rms_adamw" is 0.2 sqrt(max(rows, columns)), with which AdamW's rates carry over.
            "original" is sqrt(max(1, rows / columns)).
        adamw: Shell patterns for the names of matrices that take AdamW, such as embeddings and the head.
        betas: AdamW's.
        eps: AdamW's.
        precision: That of the Newton-Schulz steps, which magnify rounding several hundred times. "bf16" is faster on a
            GPU, and gives the bits of `torch.optim.Muon`.

    Example:
        >>> params = {"embedding": torch.ones(9, 4), "weight": torch.ones(4, 4), "bias": torch.ones(4)}
        >>> state = fstep.init(params, fstep.optim.Muon(lr=1e-3, adamw=("embedding",)))
        >>> [name for name, slots in state.opt_state.items() if "exp_avg" in slots]
        ['embedding', 'bias']
    """

    lr: float
    momentum: float = 0.95
    weight_decay: float = 0.0
    adjust_lr: Literal["match_rms_adamw", "original"] = "match_rms_adamw"
    adamw: tuple[str, ...] = ()
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    precision: Literal["fp32", "bf16"] = "fp32"

    elementwise: ClassVar[bool] = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.adjust_lr not in ("match_rms_adamw", "original"):
            raise ValueError(f"Muon: adjust_lr is match_rms_adamw or original, not {self.adjust_lr!r}.")
        if self.precision not in ("fp32", "bf16"):
            raise ValueError(f"Muon: precision is fp32 or bf16, not {self.precision!r}.")
        if isinstance(self.adamw, str):
            raise ValueError(f"Muon: adamw is a tuple of patterns. Write ({self.adamw!r},).")
        self.for_param("", 0)  # AdamW checks its own settings

    def for_param(self, name: str, ndim: int) -> "Muon | AdamW":
        if ndim == 2 and not any(fnmatchcase(name, pattern) for pattern in self.adamw):
            return self
        return AdamW(self.lr, self.betas, self.eps, self.weight_decay)

    def init(self, param: Tensor) -> Slots:
        return {"momentum_buffer": torch.zeros_like(param)}

    def update(
        self, params: list[Tensor], grads: list[Tensor], slots: list[Slots], lr: float, weight_decay: float
    ) -> None:
        dtype = torch.bfloat16 if self.precision == "bf16" else torch.float32
        for param, grad, slot in zip(params, grads, slots, strict=True):
            average = slot["momentum_buffer"].lerp_(grad, 1 - self.momentum)
            direction = _orthogonalized(grad.lerp(average, self.momentum).to(dtype))
            param.mul_(1 - lr * weight_decay).add_(direction, alpha=-lr * self._scale(*param.shape))

    def _scale(self, rows: int, columns: int) -> float:
        if self.adjust_lr == "original":
            return math.sqrt(max(1, rows / columns))
        return 0.2 * math.sqrt(max(rows, columns))


def _orthogonalized(x: Tensor) -> Tensor:
    """Five Newton-Schulz steps, each of which takes a singular value s to a s + b s^3 + c s^5. torch's are bf16."""
    if x.shape[0] > x.shape[1]:  # the Gram matrix is then the smaller one
        return _orthogonalized(x.T).T
    a, b, c = _NEWTON_SCHULZ
    x = x / x.norm().clamp(min=1e-7)
    for _ in range(5):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x
