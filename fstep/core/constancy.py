"""While the reducer runs, no parameter changes. So what is derived from one, such as a bf16 copy, can be kept."""

from collections.abc import Iterator, MutableMapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, cast

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

Copies = MutableMapping[Tensor, Any]
_COPIES: ContextVar[Copies | None] = ContextVar("copies", default=None)


def copies() -> Copies:
    """Those of the block that is running. Outside one, the caller gets a table of its own."""
    found = _COPIES.get()
    return cast(Copies, WeakIdKeyDictionary()) if found is None else found


@contextmanager
def params_held_constant() -> Iterator[None]:
    """A tensor's version cannot stand in for this: the fused optimizers do not raise it."""
    token = _COPIES.set(table := cast(Copies, WeakIdKeyDictionary()))
    try:
        yield
    finally:
        _COPIES.reset(token)
        table.clear()
