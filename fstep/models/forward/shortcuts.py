"""Giving a module a faster forward, which may decline any call."""

import functools
from collections.abc import Callable
from typing import Any, cast

import torch
from torch import nn

Shortcut = Callable[..., Any]
"""`shortcut(module, *settings, x)`. Where it returns None, the module's own forward runs."""


def give(module: nn.Module, shortcut: Shortcut, *settings: object) -> None:
    module.__class__ = _with_shortcut(cast(Any, type(module)), shortcut, settings)


@functools.cache
def _with_shortcut(original: Any, shortcut: Shortcut, settings: tuple[object, ...]) -> type[nn.Module]:
    """A class, so that compiled layers share their code. The compiler gets the module's own, and fuses that."""

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        usual = len(args) == 1 and not kwargs and not torch.compiler.is_compiling()
        output = shortcut(self, *settings, args[0]) if usual else None
        return original.forward(self, *args, **kwargs) if output is None else output

    def reduce(self: Any) -> tuple[Any, ...]:
        return _blank, (original, shortcut, settings), self.__getstate__()

    return type(original.__name__, (original,), {"forward": forward, "__reduce__": reduce})


def _blank(original: Any, shortcut: Shortcut, settings: tuple[object, ...]) -> nn.Module:
    """For pickle, which cannot find a class that was made at run time."""
    return object.__new__(_with_shortcut(original, shortcut, settings))
