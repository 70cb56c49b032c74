"""How a pass's tokens are laid out, and so how the mixers (attention, convolutions, recurrences) reach earlier ones.

There are four layouts: a whole forest, one chunk of it, a new token for each sample, and the next turn of episodes.
The last two find the earlier tokens in a `Cache`. Tensors have a row for each token of the pass.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import attrs
import numpy as np
import torch
from einops import rearrange
from numpy.typing import NDArray
from torch import Tensor

from fstep.core.ranks import to_device
from fstep.data.batch import Forest
from fstep.data.split import Chunk
from fstep.kernels import attention, chunk_attention, decoding, recurrence
from fstep.kernels.attention import Kernel
from fstep.kernels.choice import HALF, Shapes
from fstep.kernels.forest import Ints, lengths_of, upload


class Layout(Protocol):
    def attend(self, kernel: Kernel, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Causal attention, with [tokens, heads, width] in and out."""

    def convolve(self, x: Tensor, taps: Tensor, dilation: int) -> Tensor:
        """A causal convolution of each channel of [tokens, channels], by `taps` of [width, channels]."""

    def scan(self, rule: recurrence.Recurrence, inputs: Sequence[Tensor], gates: Sequence[Tensor]) -> Tensor:
        """The output of the recurrence `rule` at each token."""


def planner(forest: Forest) -> attention.Planned:
    """A function of `(plan, *settings)` that computes `plan(forest, *settings)` once for all the layers."""
    return functools.cache(lambda plan, *settings: plan(forest, *settings))


@attrs.frozen(eq=False)
class Packed:
    """A whole forest. Sampling runs its prompts this way, with a `cache` to fill."""

    forest: Forest
    planned: attention.Planned
    cache: "Cache | None" = None

    def attend(self, kernel: Kernel, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        if self.cache:
            self.cache.store(self.cache.cast(k), self.cache.cast(v))
        return attention.attend(self.forest, kernel, q, k, v, self.planned)

    def convolve(self, x: Tensor, taps: Tensor, dilation: int) -> Tensor:
        ancestors = self.planned(recurrence.ancestors, (len(taps) - 1) * dilation)
        if self.cache:
            self.cache.write(recurrence.windows(x, ancestors[self.forest.lasts(), 1:]))
        return recurrence.convolve(x, taps, ancestors[:, ::dilation])

    def scan(self, rule: recurrence.Recurrence, inputs: Sequence[Tensor], gates: Sequence[Tensor]) -> Tensor:
        output, states = recurrence.scan(self.planned(recurrence.plan), rule, inputs, gates, bool(self.cache))
        if self.cache:
            self.cache.write(torch.stack(states))
        return output


class Filled(Exception):  # a signal, not an error
    """The layer has left all that later chunks need, and the rest of it need not run."""


@attrs.define(eq=False)
class Chunked:
    """One chunk of a forest. The ranks that share it gather a mixer's inputs, and each keeps its own nodes' output.

    A layer's chunks share `pasts` and `rows`, by each mixer's index in the layer. Attention leaves all its keys and
    values there. A convolution leaves its last few inputs, and a recurrence its state, wherever a sequence goes on.
    """

    chunk: Chunk
    nodes: int
    """In the whole forest."""
    planned: attention.Planned
    pasts: dict[int, chunk_attention.Past] = attrs.field(factory=dict)
    rows: dict[tuple[int, int], Tensor] = attrs.field(factory=dict)
    """By mixer and node. They are leaves, which collect the gradients of the chunks that read them."""
    stop_after: int | None = None
    """Raise `Filled` once this many mixers have left their part."""
    mixers: int = 0
    """How many have run."""
    owed: list[tuple[Tensor, Tensor]] = attrs.field(factory=list)
    """Each row that this chunk hands on, with the gradient that later chunks have found for it."""

    def attend(self, kernel: Kernel, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        past = chunk_attention.Past(self.nodes)
        if self.chunk.stop - self.chunk.start < self.nodes:  # an only chunk keeps nothing, and so serves every layer
            past = self.pasts.setdefault(self.mixers, past)
        if self.chunk.dealt.group.size > 1:
            both = self.chunk.dealt.gather(torch.cat([x.to(Shapes.of(q).dtype) for x in (k, v)], -1))
            k, v = both.split([k.shape[-1], v.shape[-1]], -1)
        if self.mixers + 1 == self.stop_after:
            past.write(self.chunk, k, v)
        self._hand_on((), ())
        return chunk_attention.attend(kernel, q, k, v, past, self.chunk, self.planned)

    def convolve(self, x: Tensor, taps: Tensor, dilation: int) -> Tensor:
        chunk = self.chunk
        sources, taken, handed = self.planned(
            recurrence.ancestors_within, (len(taps) - 1) * dilation, chunk.start, chunk.stop
        )
        x = chunk.dealt.gather(x)
        extended = torch.cat([x, *(row[None] for row in self._take(taken))]) if taken else x
        self._hand_on(handed, [x[node - chunk.start] for node in handed])
        return chunk.dealt.keep(recurrence.convolve(extended, taps, sources[:, ::dilation])[: len(x)])

    def scan(self, rule: recurrence.Recurrence, inputs: Sequence[Tensor], gates: Sequence[Tensor]) -> Tensor:
        """Scan the whole chunk on every rank, since a state must pass through all ranks' nodes in order."""
        chunk = self.chunk
        plan, taken, handed = self.planned(recurrence.within, chunk.start, chunk.stop)
        inputs, gates = ([chunk.dealt.gather(x) for x in group] for group in (inputs, gates))
        output, states = recurrence.scan(plan, rule, inputs, gates, True, self._take(taken))
        self._hand_on(handed, states)
        return chunk.dealt.keep(output)

    def _take(self, nodes: Sequence[int]) -> list[Tensor]:
        return [self.rows[self.mixers, node] for node in nodes]

    def _hand_on(self, nodes: Sequence[int], rows: Sequence[Tensor]) -> None:
        """Leave the running mixer's rows, or in backward fetch their gradients, and move on to the next mixer."""
        for node, row in zip(nodes, rows, strict=True):
            if (leaf := self.rows.pop((self.mixers, node), None)) is None:
                self.rows[self.mixers, node] = row.detach().clone().requires_grad_()
            elif leaf.grad is not None:
                self.owed.append((row, leaf.grad))
        self.mixers += 1
        if self.mixers == self.stop_after:
            raise Filled


@attrs.frozen(eq=False)
class Decoding:
    """One new token for each live slot of `cache`, which follows its prompt and the slot's own earlier tokens."""

    cache: "Cache"

    def attend(self, kernel: Kernel, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return decoding.attend(kernel, q, k, v, *self.cache.next_past())

    def convolve(self, x: Tensor, taps: Tensor, dilation: int) -> Tensor:
        window = torch.cat([self.cache.read(), x[:, None]], dim=1)
        self.cache.write(window[:, 1:])
        return (window[:, ::dilation] * taps).sum(1)

    def scan(self, rule: recurrence.Recurrence, inputs: Sequence[Tensor], gates: Sequence[Tensor]) -> Tensor:
        output, state = rule([x[:, None] for x in (*inputs, *gates)], self.cache.read(), True)
        assert state is not None
        self.cache.write(state)
        return output[:, 0]


class Earlier(NamedTuple):
    """The first `length` tokens of a slot in an earlier turn's cache."""

    cache: "Cache"
    slot: int
    length: int


class Resuming:
    """The tokens that are `new` in a later turn. Each sequence follows its part of `earlier`, and both fill `cache`."""

    def __init__(self, new: Forest, earlier: Sequence[Earlier], cache: "Cache") -> None:
        self._earlier = earlier
        self._cache = cache
        self._new_lengths = [span.length for span in new.spans]
        self._whole = decoding.after(new, [part.length for part in earlier])
        self._planned = planner(self._whole)

        # Where each token's key and value lie, so that a few launches join them however many the sequences are.
        lengths = lengths_of(self._whole)
        sequences = np.repeat(np.arange(len(lengths)), lengths)
        depths = np.arange(len(sequences)) - (lengths.cumsum() - lengths)[sequences]
        cached = depths < np.array([part.length for part in earlier])[sequences]
        slots = np.array([part.slot for part in earlier])[sequences]
        self._indices: dict[Cache, list[Tensor]] = {}
        pieces = [np.flatnonzero(~cached)]
        for source in dict.fromkeys(part.cache for part in earlier):
            tokens = np.flatnonzero(cached & np.array([part.cache is source for part in earlier])[sequences])
            in_prompt, self._indices[source] = source.locate(slots[tokens], depths[tokens])
            pieces += tokens[in_prompt], tokens[~in_prompt]
        self._order = upload(np.concatenate(pieces).argsort(), new.tokens.device)

    def attend(self, kernel: Kernel, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        k, v = self._with_earlier(self._cache.cast(k), self._cache.cast(v))
        self._cache.store(k, v)
        return decoding.resume(self._whole, kernel, q, k, v, self._planned)

    def convolve(self, x: Tensor, taps: Tensor, dilation: int) -> Tensor:
        reach = (len(taps) - 1) * dilation
        rows = [torch.cat(parts) for parts in self._by_sequence(x)]
        self._cache.write(torch.stack([row[len(row) - reach :] for row in rows]))
        return torch.cat([(row.unfold(0, reach + 1, 1)[..., ::dilation] * taps.T).sum(-1) for row in rows])

    def scan(self, rule: recurrence.Recurrence, inputs: Sequence[Tensor], gates: Sequence[Tensor]) -> Tensor:
        runs = [rule([x[None] for x in rows], state[None], True) for state, *rows in self._by_sequence(*inputs, *gates)]
        outputs, states = zip(*runs, strict=True)
        self._cache.write(torch.cat(states))
        return torch.cat(outputs, 1)[0]

    def _with_earlier(self, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """The keys and values of whole sequences, from those of their new tokens."""
        keys, values = [k], [v]
        for source, indices in self._indices.items():
            old_keys, old_values = source.keys_and_values(self._cache.mixer, indices)
            keys += old_keys
            values += old_values
        return torch.cat(keys).index_select(0, self._order), torch.cat(values).index_select(0, self._order)

    def _by_sequence(self, *inputs: Tensor) -> list[tuple[Tensor, ...]]:
        """For each sequence, the running mixer's earlier state, and then its new rows of each of `inputs`."""
        states = [part.cache.state_after_prompt(self._cache.mixer, part.slot) for part in self._earlier]
        return list(zip(states, *(x.split(self._new_lengths) for x in inputs), strict=True))


class Cache:
    """The keys, values and recurrent states of a batch that is being sampled.

    Sample s of prompt p has the slot p * samples + s. A prompt's keys and values are held once for its whole group, and
    its states are copied for each sample. In a `static` cache, every pass between two calls of `keep` has the same
    shapes and the same tensors. With `earlier`, each sequence of `prompts` is what follows its part of that.
    """

    def __init__(
        self, prompts: Forest, samples: int, steps: int, dtype: torch.dtype, static: bool, earlier: Sequence[Earlier]
    ) -> None:
        self.mixer = 0
        """The running mixer's index in the pass. Its module is no key, since a looped model runs one several times."""
        self._samples = samples
        self._steps = steps
        self._dtype = dtype
        self._static = static
        self._pasts: dict[int, decoding.Past] = {}
        self._states: dict[int, Tensor] = {}
        self._after_prompts = self._states
        self._nodes = None if earlier else prompts.on_host.paths
        self._host_lengths = lengths_of(prompts)
        if earlier:
            self._host_lengths += [part.length for part in earlier]
        self._lengths = self._positions = to_device(torch.tensor(self._host_lengths), prompts.tokens.device)
        self._live = self._lengths[:0]  # none until the prompts have run
        self._step = self._lengths.new_full((), -1)
        self._passes = 0

    @property
    def recurrent(self) -> bool:
        return bool(self._after_prompts)

    @property
    def bytes(self) -> int:
        states = *self._states.values(), *self._after_prompts.values()
        return sum(past.bytes for past in self._pasts.values()) + sum(state.nbytes for state in states)

    def keep(self, live: Tensor) -> None:
        """Go on with these slots, which only get fewer."""
        rows = torch.searchsorted(self._live, live) if len(self._live) else live // self._samples
        self._states = {mixer: state.index_select(0, rows) for mixer, state in self._states.items()}
        self._live = live

    def shift(self, shifts: Tensor) -> None:
        """Move the positions that follow each prompt. A picture may take fewer positions than it has tokens."""
        self._positions = self._lengths + shifts

    def advance(self) -> Tensor:
        """Begin a pass with one more token for each live slot, and return their positions."""
        self.mixer = 0
        self._passes += 1
        most = self._steps if self._static else self._passes
        self._place = decoding.Place(self._live, self._lengths, self._step, most, {})
        return self._positions[self._live // self._samples] + self._step.add_(1)

    def mark(self) -> Callable[[], None]:
        """A function that lets the pass that has just begun run again. Attention then only writes the same places."""
        states = self._states

        def rewind() -> None:
            self.mixer = 0
            self._states = {mixer: state.clone() for mixer, state in states.items()}

        rewind()
        return rewind

    def read(self) -> Tensor:
        """The running mixer's state, a row for each live slot."""
        return self._states[self.mixer]

    def write(self, state: Tensor) -> None:
        """Set the running mixer's state, a row for each prompt or live slot, and move on to the next mixer."""
        self._states[self.mixer] = self.read().copy_(state) if self._static and len(self._live) else state
        self.mixer += 1

    def cast(self, x: Tensor) -> Tensor:
        return x.to(self._dtype) if self._dtype in HALF else x

    def store(self, key: Tensor, value: Tensor) -> None:
        """Keep the prompts' keys and values, a row for each node or in a later turn for each token, and move on."""
        padded = (x.index_select(0, self._rows).unflatten(0, (len(self._lengths), -1)) for x in (key, value))
        k, v = (rearrange(x, "prompt token head width -> prompt head token width") for x in padded)
        self._pasts[self.mixer] = decoding.Past.of(k, v, self._samples, self._steps)
        self.mixer += 1

    def next_past(self) -> tuple[decoding.Past, decoding.Place]:
        """Return the running attention's keys and values, and where the new ones go, and move on."""
        self.mixer += 1
        return self._pasts[self.mixer - 1], self._place

    def locate(self, slots: Ints, depths: Ints) -> tuple[NDArray[np.bool_], list[Tensor]]:
        """For the token at each of `depths` in each of `slots`: whether it is in a prompt, and its indices here."""
        prompts, samples = np.divmod(slots, self._samples)
        steps = depths - self._host_lengths[prompts]
        in_prompt = steps < 0
        indices = prompts[in_prompt], depths[in_prompt], prompts[~in_prompt], samples[~in_prompt], steps[~in_prompt]
        return in_prompt, [upload(x, self._lengths.device) for x in indices]

    def keys_and_values(self, mixer: int, indices: list[Tensor]) -> list[list[Tensor]]:
        """Those at `locate`'s indices, each as two pieces of [tokens, heads, width]: the prompts' and the samples'."""
        past = self._pasts[mixer]
        prompt, depth, sample_prompt, sample, step = indices
        return [
            [of_prompts[prompt, :, depth], of_samples[sample_prompt, :, sample, step]]
            for of_prompts, of_samples in ((past.prompt_k, past.own_k), (past.prompt_v, past.own_v))
        ]

    def of_prompts(self) -> tuple[dict[int, decoding.Past], dict[int, Tensor]]:
        """By mixer, the prompts' keys and values, and their states."""
        return self._pasts, self._after_prompts

    def state_after_prompt(self, mixer: int, slot: int) -> Tensor:
        return self._after_prompts[mixer][slot // self._samples]

    @functools.cached_property
    def _rows(self) -> Tensor:
        """The row for each entry of [prompts, longest]. Past a prompt's end, which nothing reads, it is its last."""
        lengths = torch.tensor(self._host_lengths)[:, None]
        tokens = lengths.cumsum(0) - lengths + torch.arange(self._host_lengths.max()).minimum(lengths - 1)
        rows = tokens if self._nodes is None else self._nodes[tokens]
        return to_device(rows.flatten(), self._lengths.device)
