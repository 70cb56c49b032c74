"""What the mixers remember of a batch that is being sampled: keys and values, and recurrent states.

A prompt's keys and values are held once for its whole group. Its state is copied for each sample. The next turn of an
episode starts a new cache from this one, and computes only the tokens that are new.
"""

from collections.abc import Sequence
from typing import NamedTuple

import attrs
import torch
from einops import rearrange
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from fstep.data.batch.forest import Forest, Span, to_device
from fstep.kernels import decoding
from fstep.kernels.reference import Kernel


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
        self._store(*(self._narrow(x)[self._prompts.paths] for x in (key, value)))

    def resume(self, kernel: Kernel, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """The new tokens, as [nodes, heads, width], attend to their sequences' earlier ones and to each other."""
        new, keys, values = [span.length for span in self._prompts.spans], list[Tensor](), list[Tensor]()
        for earlier, *own in zip(self._earlier, self._narrow(k).split(new), self._narrow(v).split(new), strict=True):
            old_keys, old_values = earlier.cache.keys_and_values(self._turn, earlier.slot, earlier.length)
            keys += *old_keys, own[0]
            values += *old_values, own[1]
        k, v = torch.cat(keys), torch.cat(values)
        self._store(k, v)
        spans = tuple(Span(whole, e.length, 0) for whole, e in zip(self._whole, self._earlier, strict=True))
        return kernel(attrs.evolve(self._prompts, spans=spans), q, k, v)

    def resumed(self, *inputs: Tensor) -> list[tuple[Tensor, ...]]:
        """For each sequence, the running mixer's earlier state, and then its new rows of each of `inputs`."""
        new = [span.length for span in self._prompts.spans]
        states = [earlier.cache.state(self._turn, earlier.slot) for earlier in self._earlier]
        return list(zip(states, *(x.split(new) for x in inputs), strict=True))

    def keys_and_values(self, mixer: int, slot: int, length: int) -> list[list[Tensor]]:
        """Those of a slot's first tokens, each in two pieces of [tokens, heads, width]."""
        past, (prompt, sample) = self._attention[mixer], divmod(slot, self._samples)
        first = min(length, self._whole[prompt])
        return [
            [shared[prompt, :, :first].transpose(0, 1), own[prompt, :, sample, : length - first].transpose(0, 1)]
            for shared, own in ((past.prompt_k, past.own_k), (past.prompt_v, past.own_v))
        ]

    def state(self, mixer: int, slot: int) -> Tensor:
        """As it was at the end of a slot's prompt."""
        return self._after_prompts[mixer][slot // self._samples]

    def _narrow(self, x: Tensor) -> Tensor:
        return x.bfloat16() if self._dtype == torch.bfloat16 else x

    def _store(self, key: Tensor, value: Tensor) -> None:
        """From a row for each token of each prompt."""
        padded = (pad_sequence(list(x.split(self._whole)), True) for x in (key, value))
        k, v = (rearrange(x, "prompt token head width -> prompt head token width").contiguous() for x in padded)
        own_k, own_v = (x.new_zeros(len(x), x.shape[1], self._samples, self._steps, x.shape[-1]) for x in (k, v))
        self._attention[self._turn] = decoding.Past(k, v, own_k, own_v)
        self._turn += 1

    def attend(self, kernel: Kernel, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """One new token for each live slot, as [live, heads, width], attends to its prompt and its own past."""
        place = decoding.Place(self._live, self._lengths, self._step, self._steps if self._static else self._passes)
        self._turn += 1
        return decoding.attend(kernel, q, k, v, self._attention[self._turn - 1], place)
