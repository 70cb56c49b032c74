"""The mixers on a chunk of a forest, and what they carry from one chunk to the next.

Attention carries all its keys and values. A convolution carries its last few inputs, and a recurrence its state, at
each place where a sequence leaves the chunk. The ranks that share a chunk gather a mixer's inputs, and each keeps the
output of its own nodes.
"""

from collections.abc import Sequence

import attrs
import torch
from torch import Tensor

from fstep.data.split import Chunk
from fstep.kernels import chunk_attention, convolution
from fstep.kernels import recurrence as segments
from fstep.kernels.attention import Planned
from fstep.kernels.choice import Shapes
from fstep.kernels.reference import Kernel


class Filled(Exception):  # a signal, not an error
    """The layer has left all that later chunks need, and the rest of it need not run."""


@attrs.define(eq=False)
class Carried:
    """For one layer, by the order in which its mixers run."""

    pasts: dict[int, chunk_attention.Past] = attrs.field(factory=dict)
    rows: dict[tuple[int, int], Tensor] = attrs.field(factory=dict)
    """By mixer and node. They are leaves, which collect the gradients of the chunks that read them."""


@attrs.define(eq=False)
class Carry:
    """One run of a layer on one chunk."""

    chunk: Chunk
    nodes: int
    """In the whole forest."""
    planned: Planned
    carried: Carried = attrs.field(factory=Carried)
    stop_after: int | None = None
    """Raise `Filled` once this many mixers have left their part."""
    mixers: int = 0
    owed: list[tuple[Tensor, Tensor]] = attrs.field(factory=list)
    """What this chunk hands on, with the gradient that later chunks have found for it."""

    def attend(self, kernel: Kernel, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        past = self.carried.pasts.setdefault(self.mixers, chunk_attention.Past(self.nodes))
        if self.chunk.dealt.group.size > 1:
            both = self.chunk.dealt.gather(torch.cat([x.to(Shapes.of(q).dtype) for x in (k, v)], -1))
            k, v = both.split([k.shape[-1], v.shape[-1]], -1)
        if self.mixers + 1 == self.stop_after:
            past.write(self.chunk, k, v)
        self._hand_on((), ())
        return chunk_attention.attend(kernel, q, k, v, past, self.chunk, self.planned)

    def convolve(self, x: Tensor, taps: Tensor, dilation: int) -> Tensor:
        chunk, reach = self.chunk, (len(taps) - 1) * dilation
        sources, taken, handed = self.planned(convolution.within, reach, chunk.start, chunk.stop)
        x = chunk.dealt.gather(x)
        extended = torch.cat([x, *(row[None] for row in self._take(taken))]) if taken else x
        self._hand_on(handed, [x[node - chunk.start] for node in handed])
        return chunk.dealt.keep(convolution.convolve(extended, taps, sources[:, ::dilation])[: len(x)])

    def scan(self, recurrence: segments.Recurrence, inputs: Sequence[Tensor], gates: Sequence[Tensor]) -> Tensor:
        """A state must pass through every rank's nodes in turn, so each rank scans the whole chunk."""
        chunk = self.chunk
        plan, taken, handed = self.planned(segments.within, chunk.start, chunk.stop)
        inputs, gates = ([chunk.dealt.gather(x) for x in group] for group in (inputs, gates))
        output, states = segments.scan(plan, recurrence, inputs, gates, True, self._take(taken))
        self._hand_on(handed, states)
        return chunk.dealt.keep(output)

    def _take(self, nodes: Sequence[int]) -> list[Tensor]:
        return [self.carried.rows[self.mixers, node] for node in nodes]

    def _hand_on(self, nodes: Sequence[int], rows: Sequence[Tensor]) -> None:
        """It ends the running mixer's turn."""
        for node, row in zip(nodes, rows, strict=True):
            if (leaf := self.carried.rows.pop((self.mixers, node), None)) is None:
                self.carried.rows[self.mixers, node] = row.detach().clone().requires_grad_()
            elif leaf.grad is not None:
                self.owed.append((row, leaf.grad))
        self.mixers += 1
        if self.mixers == self.stop_after:
            raise Filled
