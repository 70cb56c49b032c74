"""fstep: a functional training core on PyTorch. Loss functions return sums; one reducer makes the gradient."""

from typing import TYPE_CHECKING

from fstep import lazy

if TYPE_CHECKING:
    from fstep import data, models, objectives, optim, parallel, testing
    from fstep.core.module import functional
    from fstep.core.reducer import Gradient
    from fstep.core.rng import Key, dropout
    from fstep.core.state import Cursor, Params, TrainState, init
    from fstep.core.step import Step, accumulate
    from fstep.core.sums import Context, Loss, Sum
    from fstep.core.update import apply
    from fstep.errors import InputError, SplitWarning
    from fstep.run.api import Result, train
    from fstep.run.callbacks import Control, StepInfo
    from fstep.storage.checkpoint import load, save
else:
    __getattr__ = lazy.exports(
        __name__,
        {
            "Context": "core.sums",
            "Control": "run.callbacks",
            "Cursor": "core.state",
            "Gradient": "core.reducer",
            "InputError": "errors",
            "Key": "core.rng",
            "Loss": "core.sums",
            "Params": "core.state",
            "Result": "run.api",
            "SplitWarning": "errors",
            "Step": "core.step",
            "StepInfo": "run.callbacks",
            "Sum": "core.sums",
            "TrainState": "core.state",
            "accumulate": "core.step",
            "apply": "core.update",
            "data": "data",
            "dropout": "core.rng",
            "functional": "core.module",
            "init": "core.state",
            "load": "storage.checkpoint",
            "models": "models",
            "objectives": "objectives",
            "optim": "optim",
            "parallel": "parallel",
            "save": "storage.checkpoint",
            "testing": "testing",
            "train": "run.api",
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
