"""fstep: a functional training core on PyTorch. Loss functions return sums; one reducer makes the gradient."""

from typing import TYPE_CHECKING

from fstep import lazy

if TYPE_CHECKING:
    from fstep import data, models, objectives, optim, parallel, testing
    from fstep.checkpoint import load, save
    from fstep.cursor import Cursor
    from fstep.errors import InputError, SplitWarning
    from fstep.modules import functional
    from fstep.reducer import Gradient
    from fstep.rng import Key, dropout
    from fstep.state import Params, TrainState, init
    from fstep.step import Step, accumulate
    from fstep.sums import Context, Loss, Sum
    from fstep.update import apply
else:
    __getattr__ = lazy.exports(
        __name__,
        {
            **{name: name for name in ("data", "models", "objectives", "optim", "parallel", "testing")},
            **dict.fromkeys(("load", "save"), "checkpoint"),
            **dict.fromkeys(("InputError", "SplitWarning"), "errors"),
            **dict.fromkeys(("Key", "dropout"), "rng"),
            **dict.fromkeys(("Params", "TrainState", "init"), "state"),
            **dict.fromkeys(("Step", "accumulate"), "step"),
            **dict.fromkeys(("Context", "Loss", "Sum"), "sums"),
            "Cursor": "cursor",
            "Gradient": "reducer",
            "apply": "update",
            "functional": "modules",
        },
    )

__all__ = [
    "Context",
    "Cursor",
    "Gradient",
    "InputError",
    "Key",
    "Loss",
    "Params",
    "SplitWarning",
    "Step",
    "Sum",
    "TrainState",
    "accumulate",
    "apply",
    "data",
    "dropout",
    "functional",
    "init",
    "load",
    "models",
    "objectives",
    "optim",
    "parallel",
    "save",
    "testing",
]
