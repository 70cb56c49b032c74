"""Sampling for sequences that begin and end at any time, as a server's do.

Each sequence has a slot in one cache, and a step serves the slots that are busy. A slot keeps its tokens after its
sequence has ended, so a later prompt that begins with them computes only the rest.
"""

import itertools
from collections.abc import Callable, Sequence

import attrs
import numpy as np
import torch
from torch import Tensor

from fstep.core.ranks import to_device
from fstep.data.batch import forest
from fstep.data.encode.tokenizer import shared_length
from fstep.data.example import Example, Tokens
from fstep.kernels.decoding import Past, Place
from fstep.models.decoding import Passes, Replayed, prompt_bytes
from fstep.models.layout import Cache, Earlier
from fstep.models.model import Model

_MOST_SLOTS = {"cpu": 64, "cuda": 256}
_CACHE_SHARE = 2 / 3  # of sampling's memory; the rest is for the prompts that are being computed
_WORTH_SHARING = 16  # tokens


@attrs.define(eq=False)
class Slot:
    tokens: list[int] = attrs.field(factory=list)
    """Those that the cache holds."""
    cached: int = 0
    """How many of its prompt's tokens were found in the cache."""
    is_busy: bool = False
    freed: int = 0
    """When its last sequence ended, as a count of such ends."""


class Slots:
    """The sequences of a model on the packed path."""

    def __init__(self, model: Model, passes: Passes) -> None:
        self._model = model
        self._passes = passes
        self._cache = _SlotCache(model)
        self._run = passes.of_changing_rows(self._cache)
        self._slots: list[Slot] = []
        self._ends = itertools.count(1)
        self._stepping: tuple[list[Slot], Callable[[Tensor], Tensor]] | None = None

    def have_room(self, lengths: Sequence[int]) -> bool:
        """Whether sequences of these lengths can run together. One alone always may."""
        return len(lengths) <= max(1, self._affordable(_capacity_for(max(lengths, default=0))))

    def start(self, prompts: Sequence[list[int]]) -> tuple[dict[int, Slot], Tensor]:
        """Compute the first prompt, and those that suit its pass. Return their slots by index, and their logits."""
        sources = [self._source(prompt) for prompt in prompts]
        chosen = self._of_one_pass(prompts, [length for _, length in sources])
        self._cache.count([len(slot.tokens) for slot in self._slots])
        earlier = [Earlier(self._cache, *sources[index]) for index in chosen if sources[index][1]]
        tokens = [Tokens(prompts[index], [0] * len(prompts[index])) for index in chosen]
        way = self._passes.cached(tokens, 1, 1, earlier)
        logits = way.advance([], [], None)

        for part in earlier:  # one that a prompt goes on from has nothing more to give
            if not (source := self._slots[part.slot]).is_busy and len(source.tokens) - part.length < _WORTH_SHARING:
                self._slots[part.slot] = Slot()
        self._make_room(len(chosen), max(map(len, tokens)))
        idle = sorted((slot.freed, at) for at, slot in enumerate(self._slots) if not slot.is_busy)
        places = [at for _, at in idle[: len(chosen)]]
        for index, at in zip(chosen, places, strict=True):
            self._slots[at] = Slot(list(prompts[index]), sources[index][1], is_busy=True)
        assert way.cache is not None
        self._cache.fill(places, way.cache)
        self._stepping = None
        return {index: self._slots[at] for index, at in zip(chosen, places, strict=True)}, logits

    def advance(self, slots: list[Slot], tokens: Sequence[int]) -> Tensor:
        """Add a token to each slot, and return the next logits. The next call may overwrite them."""
        device = self._model.device
        self._make_room(0, 1 + max(len(slot.tokens) for slot in slots))
        if self._stepping is None or self._stepping[0] != slots:
            self._cache.count([len(slot.tokens) for slot in self._slots])
            self._cache.keep(to_device(torch.tensor(list(map(self._slots.index, slots))), device))
            self._stepping = slots, Replayed(self._decode) if device.type == "cuda" else self._decode
        logits = self._stepping[1](to_device(torch.tensor(tokens), device))
        for slot, token in zip(slots, tokens, strict=True):
            slot.tokens.append(token)
        return logits

    def release(self, slot: Slot) -> None:
        slot.is_busy = False
        slot.freed = next(self._ends)

    def _decode(self, newest: Tensor) -> Tensor:
        logits = self._run(newest, self._cache.advance())
        self._cache.settle()
        return logits

    def _source(self, prompt: list[int]) -> tuple[int, int]:
        """The slot that has the most of a prompt's start, and how many tokens that is, if they are worth taking."""
        start = prompt[:-1]  # the last token must run, to give the logits
        best = 0, 0
        for at, slot in enumerate(self._slots):
            if len(slot.tokens) >= _WORTH_SHARING and slot.tokens[:_WORTH_SHARING] == start[:_WORTH_SHARING]:
                shared = shared_length(slot.tokens, start)
                # A recurrent state is known only where the slot ends.
                if shared > best[1] and (shared == len(slot.tokens) or not self._cache.recurrent):
                    best = at, shared
        return best

    def _of_one_pass(self, prompts: Sequence[list[int]], cached: Sequence[int]) -> list[int]:
        """The first prompt and those that can join it. Either all have a start in the cache, or none has.

        The latter form a forest. Of the former, one that shares more with another waits until that is cached.
        """
        chosen = [0]
        for index, prompt in enumerate(prompts[1:], 1):
            if bool(cached[index]) != bool(cached[0]):
                continue
            shared = max(shared_length(prompt, prompts[other]) for other in chosen)
            if cached[0] and shared - cached[index] >= _WORTH_SHARING and not self._cache.recurrent:
                continue
            length = max(len(prompts[i]) for i in (*chosen, index))
            uncached = max(len(prompts[i]) - cached[i] for i in (*chosen, index))
            needed = (len(chosen) + 1) * prompt_bytes(self._model, length, uncached, 1, 1)
            if needed > (1 - _CACHE_SHARE) * self._passes.room:
                break
            chosen.append(index)
        return chosen

    def _affordable(self, capacity: int) -> int:
        """How many slots of so many tokens the cache may have."""
        capabilities = self._model.capabilities
        device = self._model.device
        per_token = self._model.execution.dtype.itemsize * capabilities.cached_per_token
        size = per_token * Past.tokens(device, capacity, 1, 1) + 16 * capabilities.cached_per_sequence
        return int(min(_MOST_SLOTS[device.type], _CACHE_SHARE * self._passes.room / max(size, 1)))

    def _make_room(self, more: int, length: int) -> None:
        """Resize the cache for `more` busy slots and for `length` tokens. As many idle slots stay as fit."""
        wanted = more + sum(bool(slot.tokens) for slot in self._slots)
        if length <= self._cache.capacity and wanted <= len(self._slots):
            return
        busy = [slot for slot in self._slots if slot.is_busy]
        least = _capacity_for(max([length, *(len(slot.tokens) for slot in busy)]))
        capacity = max(least, self._cache.capacity)
        if self._affordable(capacity) < len(busy) + more:
            capacity = least
        count = max(len(busy) + more, min(self._affordable(capacity), 1 << (wanted - 1).bit_length()))
        if (count, capacity) == (len(self._slots), self._cache.capacity):
            return
        idle = [slot for slot in self._slots if not slot.is_busy and 0 < len(slot.tokens) <= capacity]
        kept = (busy + sorted(idle, key=lambda slot: -slot.freed))[:count]
        self._cache.resize(list(map(self._slots.index, kept)), count, capacity)
        self._slots = kept + [Slot() for _ in range(count - len(kept))]
        self._stepping = None


def _capacity_for(length: int) -> int:
    """A length to grow to. There are few of them, since each takes a copy of the cache."""
    step = max(128, (1 << length.bit_length()) // 4)
    return length + -length % step + 32  # on a CPU, a row of keys whose size is a power of two is slow to read


class _SlotCache(Cache):
    """A cache in which each slot is a prompt with one sample, and that sample's one token then joins the prompt."""

    def __init__(self, model: Model) -> None:
        one_token = forest([Example((Tokens([0], [0]),))]).to(model.device)
        super().__init__(one_token, 1, 1, model.execution.dtype, True, ())
        self.capacity = 0
        self._slots = 0
        self._step.zero_()

    def count(self, lengths: list[int]) -> None:
        """Note how many tokens each slot holds."""
        self._host_lengths = np.array(lengths, np.int64)
        self._lengths = to_device(torch.tensor(self._host_lengths), self._step.device)

    def resize(self, kept: list[int], slots: int, capacity: int) -> None:
        """Have so many slots of so many tokens, of which the first are those that are `kept`."""
        self._slots = slots
        self.capacity = capacity
        rows = to_device(torch.tensor(kept, dtype=torch.long), self._step.device)
        for mixer, past in self._pasts.items():
            self._pasts[mixer] = self._past_with(past.prompt_k[rows, :, :capacity], past.prompt_v[rows, :, :capacity])
        for mixer, state in self._states.items():
            self._states[mixer] = self._state_with(state[rows])

    def fill(self, slots: list[int], source: Cache) -> None:
        """Copy the prompts of `source` into these slots."""
        rows = to_device(torch.tensor(slots), self._step.device)
        pasts, states = source.of_prompts()
        for mixer, (k, v, *_) in pasts.items():
            if mixer not in self._pasts:
                self._pasts[mixer] = self._past_with(k[:0], v[:0])
            self._pasts[mixer].prompt_k[rows, :, : k.shape[2]] = k
            self._pasts[mixer].prompt_v[rows, :, : v.shape[2]] = v
        for mixer, state in states.items():
            if mixer not in self._states:
                self._states[mixer] = self._state_with(state[:0])
            self._states[mixer][rows] = state

    def keep(self, live: Tensor) -> None:
        self._live = live

    def advance(self) -> Tensor:
        self.mixer = 0
        self._place = Place(self._live, self._lengths, self._step, 1, {})
        return self._lengths[self._live]

    def settle(self) -> None:
        """End a pass: move each live slot's new key and value to the end of its prompt."""
        live = self._live
        ends = self._lengths[live]
        for past in self._pasts.values():
            past.prompt_k[live, :, ends] = past.own_k[:, :, 0, 0][live]
            past.prompt_v[live, :, ends] = past.own_v[:, :, 0, 0][live]
        self._lengths[live] = ends + 1

    def mark(self) -> Callable[[], None]:
        before = {mixer: state[self._live] for mixer, state in self._states.items()}

        def rewind() -> None:
            self.mixer = 0
            for mixer, rows in before.items():
                self._states[mixer][self._live] = rows

        return rewind

    def read(self) -> Tensor:
        return self._states[self.mixer][self._live]

    def write(self, state: Tensor) -> None:
        self._states[self.mixer][self._live] = state.to(self._states[self.mixer].dtype)
        self.mixer += 1

    def _past_with(self, k: Tensor, v: Tensor) -> Past:
        """One layer's slots, of which the first have these keys and values."""
        no_k, no_v = (x.new_zeros(()).expand(self._slots, x.shape[1], self.capacity, x.shape[3]) for x in (k, v))
        past = Past.of(no_k, no_v, 1, 1)
        past.prompt_k[: len(k), :, : k.shape[2]] = k
        past.prompt_v[: len(v), :, : v.shape[2]] = v
        return past

    def _state_with(self, rows: Tensor) -> Tensor:
        return torch.cat([rows, rows.new_zeros(self._slots - len(rows), *rows.shape[1:])])
