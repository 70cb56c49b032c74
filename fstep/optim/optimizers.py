"""The optimizer protocol, AdamW and SGD on torch's fused kernels, and an adapter for `torch.optim` classes."""

import inspect
from collections import defaultdict
from typing import Any, Literal, Protocol

import msgspec
import torch
from torch import Tensor
from torch.optim.adamw import adamw
from torch.optim.sgd import sgd

Slots = dict[str, Any]
"""An optimizer's state for one parameter."""
_MOMENTS = ("exp_avg", "exp_avg_sq")


class Optimizer(Protocol):
    """The arithmetic of an update. Copying, groups, schedules and clipping are added around it.

    Where weights are split over ranks it sees only pieces. One that needs whole tensors sets `elementwise = False`.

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


class _Tagged(msgspec.Struct, frozen=True, tag_field="kind", forbid_unknown_fields=True):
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
        moments: "bf16" stores m and v in half the memory. The arithmetic stays fp32.

    Example:
        >>> state = fstep.init({"w": torch.tensor(1.0)}, fstep.optim.AdamW(lr=0.1))
        >>> fstep.accumulate(lambda params, x: fstep.Sum(params["w"] * x, 1))(state, [2.0])[0].params
        {'w': tensor(0.9000)}
    """

    lr: float
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 0.0
    moments: Literal["fp32", "bf16"] = "fp32"

    def __post_init__(self) -> None:
        super().__post_init__()
        if not all(0 <= beta < 1 for beta in self.betas):
            raise ValueError(f"AdamW: betas must be at least 0 and below 1, not {self.betas}.")
        if self.moments not in ("fp32", "bf16"):
            raise ValueError(f"AdamW: moments is fp32 or bf16, not {self.moments!r}.")

    def init(self, param: Tensor) -> Slots:
        step = torch.zeros((), dtype=torch.float32, device=param.device)
        dtype = torch.bfloat16 if self.moments == "bf16" else param.dtype
        return {"step": step, **{name: torch.zeros_like(param, dtype=dtype) for name in _MOMENTS}}

    def update(
        self,
        params: list[Tensor],
        grads: list[Tensor],
        slots: list[Slots],
        lr: float,
        weight_decay: float,
        divisor: float = 1.0,
    ) -> None:
        """A `divisor` is applied to `grads`, in place, in the same pass."""
        steps = [slot["step"] for slot in slots]
        means, squares = ([s[name].to(p.dtype) for s, p in zip(slots, params, strict=True)] for name in _MOMENTS)
        adamw(
            params,
            grads,
            means,
            squares,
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
        if self.moments == "bf16":
            for name, moments in zip(_MOMENTS, (means, squares), strict=True):
                for slot, moment in zip(slots, moments, strict=True):
                    slot[name].copy_(_dithered(moment.float(), slot["step"]))


def _dithered(moment: Tensor, step: Tensor) -> Tensor:
    """Rounded to bf16 at a threshold that sweeps with the step.

    Rounding to nearest would lose v's decay, which is less than a bf16 step. Unlike random rounding, this does not
    depend on which piece of the tensor a rank holds.
    """
    threshold = (step.long() * 40503 % 2**16).int()  # 2**16 over the golden ratio, which spreads most evenly
    return moment.view(torch.int32).add_(threshold).bitwise_and_(-(2**16)).view(torch.float32)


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


class Torch:
    """An adapter for a `torch.optim.Optimizer` class whose step needs no closure.

    Args:
        cls: The class.
        lr: The peak rate.
        **options: The class's other keyword arguments.

    Example:
        >>> state = fstep.init({"w": torch.tensor(1.0)}, fstep.optim.Torch(torch.optim.Adagrad, lr=0.5))
        >>> fstep.accumulate(lambda params, x: fstep.Sum(params["w"] * x, 1))(state, [2.0])[0].params
        {'w': tensor(0.5000)}
    """

    def __init__(self, cls: type[torch.optim.Optimizer], lr: float, **options: Any) -> None:
        defaults = cls([torch.zeros(1, 1)], lr=lr, **options).defaults  # type: ignore[call-arg]
        closure = inspect.signature(cls.step).parameters.get("closure")
        if closure is not None and closure.default is inspect.Parameter.empty:
            raise ValueError(f"{cls.__name__} evaluates the loss itself, so it cannot take a reduced gradient.")
        self.cls, self.lr, self.options = cls, lr, options
        self.weight_decay: float = defaults.get("weight_decay", 0.0)
        self.elementwise = cls.__module__.startswith("torch.") and cls.__name__ not in ("Adafactor", "Muon")
        self._decays = "weight_decay" in defaults

    def init(self, param: Tensor) -> Slots:
        return {}  # torch's optimizers fill their state on the first update

    def update(
        self, params: list[Tensor], grads: list[Tensor], slots: list[Slots], lr: float, weight_decay: float
    ) -> None:
        if weight_decay and not self._decays:
            raise ValueError(f"{self.cls.__name__} has no weight decay, so a group cannot set one.")
        views = [param.detach() for param in params]
        optimizer = self.cls(views, lr=self.lr, **self.options)  # type: ignore[call-arg]
        optimizer.param_groups[0].update(lr=lr, weight_decay=weight_decay)
        for view, grad, slot in zip(views, grads, slots, strict=True):
            view.grad = grad.clone()  # some optimizers write to it
            if not slot:
                slot.update(optimizer.state.get(view, {}))  # and some make their state on construction
        optimizer.state = defaultdict(dict, zip(views, slots, strict=True))
        optimizer.step()
