"""A dict and a list that refuse to change, and say what to do instead. Their copies are ordinary ones.

They are subclasses, since safetensors, `json` and `load_state_dict` methods test for the built-in types.
"""

from collections import OrderedDict
from contextlib import suppress
from typing import Any, NoReturn, TypeVar

import numpy as np
from torch import Tensor

K = TypeVar("K")
V = TypeVar("V")


class _LikeBuiltIn(type):
    """Makes a class equal to the built-in type under it. torch's pytrees and YAML look up a value's exact type."""

    def _built_in(cls) -> type:
        return cls.__mro__[-2]

    def __eq__(cls, other: object) -> bool:
        return cls._built_in() is (other._built_in() if isinstance(other, _LikeBuiltIn) else other)

    def __hash__(cls) -> int:
        return hash(cls._built_in())

    def __str__(cls) -> str:  # the structures of pytrees compare their types by this
        return repr(cls._built_in())


class _ReadOnly:
    advice = (
        "What a state or a context holds is read-only. For a copy that you may edit, use dict(...), list(...) or "
        "copy.deepcopy. For a state with other values, use state.with_params({**state.params, name: value}) or "
        "state.with_extra(tree)."
    )

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError(self.advice)

    def __setitem__(self, key: Any, value: Any) -> NoReturn:
        held: Any = self
        with suppress(LookupError):
            if isinstance(value, Tensor | np.ndarray) and held[key] is value:
                raise TypeError(
                    f"An operator such as += has already changed the tensor at {key!r} in place, for all that hold "
                    f"it. Compute a new one instead, as with x + 1. {self.advice}"
                )
        self._refuse()

    __delitem__ = __ior__ = __iadd__ = __imul__ = _refuse
    append = clear = extend = insert = pop = popitem = remove = reverse = setdefault = sort = update = _refuse


class ReadOnlyDict(_ReadOnly, dict[K, V], metaclass=_LikeBuiltIn):
    def __reduce__(self) -> tuple[Any, ...]:
        return OrderedDict, (), None, None, iter(self.items())  # torch.load's safe mode does not allow a call of dict


class ReadOnlyList(_ReadOnly, list[V], metaclass=_LikeBuiltIn):
    def __reduce__(self) -> tuple[Any, ...]:
        return list, (), None, iter(self)
