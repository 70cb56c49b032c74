"""fstep: a functional training core on PyTorch. Loss functions return sums; one reducer makes the gradient."""

from typing import TYPE_CHECKING

from fstep import lazy

if TYPE_CHECKING:
    from fstep import data, models, objectives, optim, parallel, testing
    from fstep.core.cursor import Cursor
    from fstep.core.functional import functional
    from fstep.core.reducer import Gradient
    from fstep.core.rng import Key, dropout
    from fstep.core.state import Params, TrainState, init
    from fstep.core.step import Step, accumulate
    from fstep.core.sums import Context, Loss, Sum
    from fstep.core.update import apply
    from fstep.run.api import Result, train
    from fstep.run.callbacks.interface import Control, StepInfo
    from fstep.storage.checkpoint import load, save
    from fstep.validation.errors import InputError, SplitWarning
else:
    __getattr__ = lazy.exports(
        __name__,
        {
            **{name: name for name in ("data", "models", "objectives", "optim", "parallel", "testing")},
            **dict.fromkeys(("load", "save"), "storage.checkpoint"),
            **dict.fromkeys(("InputError", "SplitWarning"), "validation.errors"),
            **dict.fromkeys(("Key", "dropout"), "core.rng"),
            **dict.fromkeys(("Params", "TrainState", "init"), "core.state"),
            **dict.fromkeys(("Step", "accumulate"), "core.step"),
            **dict.fromkeys(("Context", "Loss", "Sum"), "core.sums"),
            **dict.fromkeys(("Result", "train"), "run.api"),
            **dict.fromkeys(("Control", "StepInfo"), "run.callbacks.interface"),
            "Cursor": "core.cursor",
            "Gradient": "core.reducer",
            "apply": "core.update",
            "functional": "core.functional",
        },
    )

__version__ = "0.1.0"
__all__ = [
    "Context",
    "Control",
    "Cursor",
    "Gradient",
    "InputError",
    "Key",
    "Loss",
    "Params",
    "Result",
    "SplitWarning",
    "Step",
    "StepInfo",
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
    "train",
]
