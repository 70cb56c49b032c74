"""`torch.compile`, inside the wrapper of each layer. Attention stays outside, so no graph depends on the forest."""

import copy
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.fx.experimental import _config as shape_config

from fstep.core import loss_call
from fstep.validation.errors import InputError

BACKEND = "inductor"
_VARIANTS = 32  # of one function: with and without gradients, the first layer, a single token, a teacher


def check(dropout: bool, device: torch.device) -> None:
    if dropout:
        raise InputError(
            "execution.compile cannot trace the keyed dropout that makes a run repeatable. Leave it out, or set "
            "model.dropout = false and lora.dropout = 0."
        )
    if device.type == "cpu" and not any(map(shutil.which, (os.environ.get("CXX", "g++"), "clang++"))):
        raise InputError("execution.compile needs a C++ compiler on CPU. Install g++, or leave the key out.")


@contextmanager
def compiled(layer: nn.Module, on: bool) -> Iterator[nn.Module]:
    """Weights are inputs and sizes are symbols, so one compilation serves every layer and length."""
    if not on:
        yield layer
        return
    if "_fstep_compiled" not in vars(layer):
        twin = copy.copy(layer)
        _skip_decorators(type(layer).forward)
        twin.compile(dynamic=True, backend=BACKEND)
        vars(layer)["_fstep_compiled"] = twin  # not by setattr, which would make it a child
    # Recomputation must meet the graph that forward met, and backward has no module hook.
    with (
        loss_call.watching_modules(False),
        torch._dynamo.config.patch(recompile_limit=_VARIANTS),
        # Or sizes that were equal by chance in the first call would share a symbol.
        shape_config.patch(use_duck_shape=False),  # type: ignore[attr-defined]
    ):
        yield vars(layer)["_fstep_compiled"]


def _skip_decorators(forward: Any) -> None:
    """Each would be traced as far as the attention, only to give an empty graph."""
    while hasattr(forward, "__wrapped__"):
        torch._dynamo.eval_frame.skip_code(forward.__code__)
        forward = forward.__wrapped__
