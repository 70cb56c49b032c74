"""Taking over the dropout inside a module, to key it or to turn it off. The module's own code runs as it is."""

import math
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import FunctionType
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fstep.core.autograd import transformed
from fstep.core.rng import Key, dropout
from fstep.errors import InputError, SplitWarning

Drop = Callable[[Tensor, float, Key], Tensor]

_LOG: ContextVar["MaskLog | None"] = ContextVar("mask_log", default=None)
_SELU_FLOOR = -1.7580993408473766
_VARIANTS: dict[Any, tuple[int | None, bool]] = {
    nn.functional.dropout1d: (3, False),
    nn.functional.dropout2d: (2, False),
    nn.functional.dropout3d: (5, False),
    nn.functional.alpha_dropout: (None, True),
    nn.functional.feature_alpha_dropout: (2, True),
}
"""For each: the fewest dimensions of a batched input if it drops whole channels, and whether it is for SELU."""


class KeyedDropout(TorchFunctionMode):
    """Sends each active `F.dropout` call to `drop`, with the next key. Where there is none, dropout is off."""

    def __init__(self, next_key: Callable[[], Key | None], drop: Drop) -> None:
        super().__init__()
        self._next_key = next_key
        self._drop = drop

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not nn.functional.dropout:
            return func(*args, **kwargs or {})
        return self._dropped(args[0], kwargs["p"] if kwargs["training"] else 0.0)

    def _dropped(self, x: Tensor, p: float) -> Tensor:
        key = self._next_key() if p else None
        return self._drop(x, p, key) if key else x


class EveryDropout(KeyedDropout):
    """Keys each kind of dropout by the rows' `ids`: also that of whole channels, of SELU and of attention.

    Without a key, all are off. Dropout on one of the `weights` has no rows, so every microbatch gets the same mask.
    """

    def __init__(self, key: Key | None = None, ids: Tensor | None = None, weights: Iterable[Tensor] = ()) -> None:
        super().__init__(self._key_of_next_site, self._by_ids)
        self._sites = 0
        self._key = key
        self._ids = torch.tensor(0) if ids is None else ids
        self._weights = WeakValueDictionary({id(weight): weight for weight in weights})

    def copy(self) -> "EveryDropout":
        """A copy that draws the masks that this one is yet to draw."""
        twin = EveryDropout(self._key, self._ids)
        twin._sites = self._sites
        twin._weights = self._weights
        return twin

    def log(self, module: nn.Module) -> None:
        """Tell the open `MaskLog`, if any, that a call of `module` has drawn masks."""
        if (log := _LOG.get()) and self._key and self._sites and self._ids.ndim == 1 and not transformed():
            log.add(module, self._key, self._ids)

    def _key_of_next_site(self) -> Key | None:
        self._sites += 1
        return self._key and self._key.fold(self._sites - 1)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _VARIANTS:
            return self._variant(args[0], kwargs["p"] if kwargs["training"] else 0.0, *_VARIANTS[func])
        if func is nn.functional.scaled_dot_product_attention:
            return self._attention(*args, **kwargs)
        if func is nn.functional.multi_head_attention_forward:
            return self._multi_head_attention(*args, **kwargs)
        result = super().__torch_function__(func, types, args, kwargs)
        if func is nn.functional.layer_norm and id(args[0]) in self._weights:  # as of DeBERTa's relative positions
            self._weights[id(result)] = result
        return result

    def _by_ids(self, x: Tensor, p: float, key: Key) -> Tensor:
        return dropout(x, p, key, torch.tensor(0) if id(x) in self._weights else self._ids)

    def _variant(self, x: Tensor, p: float, batched_ndim: int | None, for_selu: bool) -> Tensor:
        if not (self._key and p):
            return x
        mask_ndim = x.ndim
        if batched_ndim is not None:
            mask_ndim = 2 if x.ndim >= batched_ndim else 1
        factors = self._dropped(x.new_ones(*x.shape[:mask_ndim], *[1] * (x.ndim - mask_ndim)), p)
        if not for_selu or p == 1:
            return x * factors
        # Klambauer et al., 2017: what is dropped goes to SELU's floor, and the mean and the variance are restored.
        scale: float = ((1 - p) * (1 + p * _SELU_FLOOR**2)) ** -0.5
        return scale * (torch.where(factors > 0, x, _SELU_FLOOR) - p * _SELU_FLOOR)

    def _attention(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        **options: Any,
    ) -> Tensor:
        """Attention with keyed dropout. The fused kernel draws its own mask, so this computes the weights itself."""
        p = dropout_p if self._key else 0.0
        if not p or self._ids.ndim != 1 or len(query) != len(self._ids):
            return nn.functional.scaled_dot_product_attention(query, key, value, attn_mask, p, is_causal, **options)
        if options.get("enable_gqa"):
            key, value = (x.repeat_interleave(query.shape[-3] // x.shape[-3], -3) for x in (key, value))
        scores = query @ key.mT * (options.get("scale") or query.shape[-1] ** -0.5)
        if is_causal:
            attn_mask = scores.new_ones(scores.shape[-2:], dtype=torch.bool).tril()
        if attn_mask is not None:
            scores = scores.masked_fill(~attn_mask, -math.inf) if attn_mask.dtype == torch.bool else scores + attn_mask
        sees_nothing = scores.isneginf().all(-1, keepdim=True)
        probabilities = scores.masked_fill(sees_nothing, 0).softmax(-1).masked_fill(sees_nothing, 0)
        return self._dropped(probabilities.to(value.dtype), p) @ value

    def _multi_head_attention(self, query: Tensor, *args: Any, **kwargs: Any) -> Any:
        """Run torch's function with our dropout among its globals, since a mode does not see the calls inside it."""

        def drop(probabilities: Tensor, p: float) -> Tensor:  # [rows * heads, queries, keys]
            rows = query.shape[1] if query.ndim == 3 else 1
            return self._dropped(probabilities.unflatten(0, (rows, -1)), p).flatten(0, 1)

        original = nn.functional.multi_head_attention_forward
        ours = {"dropout": drop, "scaled_dot_product_attention": self._attention, "has_torch_function": lambda _: False}
        twin = FunctionType(original.__code__, original.__globals__ | ours, argdefs=original.__defaults__)
        return twin(query, *args, **kwargs)


def check_batch_first(layers: Iterable[nn.TransformerEncoderLayer | nn.TransformerDecoderLayer]) -> None:
    """Refuse a layer whose dropout would take the positions for the rows."""
    for layer in layers:
        if not layer.self_attn.batch_first and layer.dropout.training and layer.dropout.p:
            raise InputError(
                f"Keyed dropout takes the first dimension for the rows, but a {type(layer).__name__} has the positions "
                "there. Make it with batch_first=True, which has the same weights, and give it [rows, positions, ...]."
            )


class MaskLog:
    """The keys and ids with which one window's calls drew masks, to warn of masks that repeat by mistake."""

    def __init__(self) -> None:
        self._microbatch = 0
        self._ids = defaultdict[tuple[int, Key, int], list[Tensor]](list)
        """By module, key and microbatch. They are read only at the end, since they may be on a GPU."""

    @contextmanager
    def opened(self, microbatch: int) -> Iterator[None]:
        self._microbatch = microbatch
        token = _LOG.set(self)
        try:
            yield
        finally:
            _LOG.reset(token)

    def add(self, module: nn.Module, key: Key, ids: Tensor) -> None:
        self._ids[id(module), key, self._microbatch].append(ids)

    def warn(self) -> None:
        calls = [
            (microbatch, module, key, tuple(ids.tolist()))
            for (module, key, microbatch), all_ids in self._ids.items()
            for ids in all_ids
            if len(ids)
        ]
        if len(set(calls)) < len(calls):
            warnings.warn(
                "A module is called twice with the same key and ids, so both calls drop the same values. Give each "
                'call its own key: key=context.key and context.key.fold("second").',
                stacklevel=2,
            )
        microbatches = {microbatch for microbatch, *_ in calls}
        if len(microbatches) > 1 and all(ids == tuple(range(len(ids))) for *_, ids in calls):
            warnings.warn(
                "The ids of keyed dropout start at 0 in every microbatch, so the masks depend on the split. Give each "
                "row an id that goes with it, such as its index in the dataset.",
                SplitWarning,
                stacklevel=2,
            )
