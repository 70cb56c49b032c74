"""What the mixers remember of a batch that is being sampled: keys and values, and recurrent states.

A prompt's keys and values are held once for its whole group. Its state is copied for each sample. The next turn of an
episode starts a new cache from this one, and computes only the tokens that are new.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from einops import rearrange
from numpy.typing import NDArray
from torch import Tensor

from fstep.data.batch import Forest, to_device
from fstep.kernels import decoding, resumed_attention
from fstep.kernels.choice import HALF
from fstep.kernels.reference import Kernel

_Ints = NDArray[np.int64]


class Earlier(NamedTuple):
    """The first `length` tokens of a slot in an earlier turn's cache."""

    cache: "Cache"
    slot: int
    length: int


class Cache:
    """Sample s of prompt p has the slot p * samples + s.

    Mixers are told apart by the order in which they run, since a looped model runs one module several times. In a
    `static` cache, every pass between two calls of `keep` has the same shapes and the same tensors.
    """

    def __init__(
        self,
        prompts: Forest,
        samples: int,
        steps: int,
        dtype: torch.dtype,
        static: bool,
        earlier: Sequence[Earlier] = (),
    ) -> None:
        """With `earlier`, each sequence of `prompts` is what follows its part of that."""
        self._prompts, self._samples, self._steps, self._dtype, self._static = prompts, samples, steps, dtype, static
        self._attention: dict[int, decoding.Past] = {}
        self._states: dict[int, Tensor] = {}
        self._after_prompts = self._states
        self._turn = self._passes = 0
        self._earlier, self._whole = earlier, [span.length for span in prompts.spans]
        if earlier:
            self._whole = [e.length + new for e, new in zip(earlier, self._whole, strict=True)]
        self._lengths = self._positions = to_device(torch.tensor(self._whole), prompts.tokens.device)
        self._live, self._step = self._lengths[:0], self._lengths.new_full((), -1)

    @property
    def decoding(self) -> bool:
        """Whether the prompts are done. Each token that runs is then the newest of a live slot."""
        return len(self._live) > 0

    @property
    def resuming(self) -> bool:
        """Whether the running pass continues an earlier turn's sequences."""
        return bool(self._earlier)

    @property
    def recurrent(self) -> bool:
        return bool(self._after_prompts)

    @property
    def bytes(self) -> int:
        held = (
            *self._states.values(),
            *self._after_prompts.values(),
            *(x for p in self._attention.values() for x in p),
        )
        return sum(x.nbytes for x in held)

    def keep(self, live: Tensor) -> None:
        """Go on with these slots, which only get fewer."""
        rows = torch.searchsorted(self._live, live) if self.decoding else live // self._samples
        self._states = {turn: state.index_select(0, rows) for turn, state in self._states.items()}
        self._live, self._earlier = live, ()
        vars(self).pop("_later_turn", None)  # it holds the earlier turn's cache

    def shift(self, shifts: Tensor) -> None:
        """Move the positions that follow each prompt. A picture may take fewer positions than it has tokens."""
        self._positions = self._lengths + shifts

    def advance(self) -> Tensor:
        """Begin a pass with one more token for each live slot. It gives their positions."""
        self._turn, self._passes = 0, self._passes + 1
        return self._positions[self._live // self._samples] + self._step.add_(1)

    def read(self) -> Tensor:
        """The running mixer's state, a row for each live slot."""
        return self._states[self._turn]

    def write(self, state: Tensor) -> None:
        """The running mixer's new state, a row for each prompt or live slot. It ends that mixer's turn."""
        self._states[self._turn] = self.read().copy_(state) if self._static and self.decoding else state
        self._turn += 1

    def prefill(self, key: Tensor, value: Tensor) -> None:
        """From [nodes, heads, width] of the prompts' forest."""
        self._store(self._narrow(key), self._narrow(value))

    def resume(self, kernel: Kernel, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """The new tokens, as [nodes, heads, width], attend to their sequences' earlier ones and to each other."""
        turn = self._later_turn
        k, v = turn.whole(self._turn, self._narrow(k), self._narrow(v))
        self._store(k, v)
        return resumed_attention.attend(turn.batch, kernel, q, k, v, turn.planned)

    @functools.cached_property
    def _later_turn(self) -> "_LaterTurn":
        return _LaterTurn(self._prompts, self._earlier)

    def resumed(self, *inputs: Tensor) -> list[tuple[Tensor, ...]]:
        """For each sequence, the running mixer's earlier state, and then its new rows of each of `inputs`."""
        new = [span.length for span in self._prompts.spans]
        states = [earlier.cache.state(self._turn, earlier.slot) for earlier in self._earlier]
        return list(zip(states, *(x.split(new) for x in inputs), strict=True))

    def places(self, slots: _Ints, depths: _Ints) -> tuple[NDArray[np.bool_], list[Tensor]]:
        """For the token at each of `depths` in each of `slots`: whether it is in a prompt, and indices for `tokens`."""
        prompts, samples = np.divmod(slots, self._samples)
        steps = depths - np.array(self._whole)[prompts]
        shared = steps < 0
        indices = prompts[shared], depths[shared], prompts[~shared], samples[~shared], steps[~shared]
        return shared, [to_device(torch.from_numpy(x), self._lengths.device) for x in indices]

    def tokens(self, mixer: int, indices: list[Tensor]) -> list[list[Tensor]]:
        """The keys and the values at those places, each as two pieces of [tokens, heads, width]: prompts' and own."""
        past = self._attention[mixer]
        prompt, depth, own_prompt, sample, step = indices
        return [
            [shared[prompt, :, depth], own[own_prompt, :, sample, step]]
            for shared, own in ((past.prompt_k, past.own_k), (past.prompt_v, past.own_v))
        ]

    def state(self, mixer: int, slot: int) -> Tensor:
        """As it was at the end of a slot's prompt."""
        return self._after_prompts[mixer][slot // self._samples]

    def _narrow(self, x: Tensor) -> Tensor:
        return x.to(self._dtype) if self._dtype in HALF else x

    def _store(self, key: Tensor, value: Tensor) -> None:
        """From a row for each node of the prompts, or in a later turn for each of their tokens."""
        padded = (x.index_select(0, self._rows).unflatten(0, (len(self._whole), -1)) for x in (key, value))
        k, v = (rearrange(x, "prompt token head width -> prompt head token width").contiguous() for x in padded)
        own_k, own_v = (x.new_zeros(len(x), x.shape[1], self._samples, self._steps, x.shape[-1]) for x in (k, v))
        self._attention[self._turn] = decoding.Past(k, v, own_k, own_v)
        self._turn += 1

    @functools.cached_property
    def _rows(self) -> Tensor:
        """The row for each place of [prompts, longest]. Past a prompt's end, which nothing reads, it is its last."""
        lengths = torch.tensor(self._whole)
        tokens = (lengths.cumsum(0) - lengths)[:, None] + torch.arange(max(self._whole)).minimum(lengths[:, None] - 1)
        rows = tokens if self.resuming else self._prompts.on_host.paths[tokens]
        return to_device(rows.flatten(), self._lengths.device)

    def attend(self, kernel: Kernel, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """One new token for each live slot, as [live, heads, width], attends to its prompt and its own past."""
        place = decoding.Place(self._live, self._lengths, self._step, self._steps if self._static else self._passes)
        self._turn += 1
        return decoding.attend(kernel, q, k, v, self._attention[self._turn - 1], place)


class _LaterTurn:
    """Joins the sequences' cached keys and values to their new ones, in a few launches however many they are."""

    def __init__(self, new: Forest, earlier: Sequence[Earlier]) -> None:
        self.batch = resumed_attention.after(new, [each.length for each in earlier])
        self.planned = functools.cache(functools.partial(_plan, self.batch))
        lengths = np.array([span.length for span in self.batch.spans])
        sequences = np.repeat(np.arange(len(lengths)), lengths)
        depths = np.arange(len(sequences)) - (lengths.cumsum() - lengths)[sequences]
        cached = depths < np.array([each.length for each in earlier])[sequences]
        slots = np.array([each.slot for each in earlier])[sequences]

        self._sources: dict[Cache, list[Tensor]] = {}
        pieces = [np.flatnonzero(~cached)]
        for cache in dict.fromkeys(each.cache for each in earlier):
            tokens = np.flatnonzero(cached & np.array([each.cache is cache for each in earlier])[sequences])
            shared, self._sources[cache] = cache.places(slots[tokens], depths[tokens])
            pieces += tokens[shared], tokens[~shared]
        self._order = to_device(torch.from_numpy(np.concatenate(pieces).argsort()), new.tokens.device)

    def whole(self, mixer: int, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """A row for each token of each sequence, from `k` and `v`, which have one for each new token."""
        keys, values = [k], [v]
        for cache, indices in self._sources.items():
            old_keys, old_values = cache.tokens(mixer, indices)
            keys += old_keys
            values += old_values
        return torch.cat(keys).index_select(0, self._order), torch.cat(values).index_select(0, self._order)


def _plan(batch: Forest, plan: Callable[..., Any], *settings: object) -> Any:
    return plan(batch, *settings)
