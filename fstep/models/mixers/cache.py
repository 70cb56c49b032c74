"""What the mixers remember of a batch that is being sampled: keys and values, and recurrent states.

A prompt's keys and values are held once for its whole group. Its state is copied for each sample.
"""

import torch
from einops import rearrange
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from fstep.data.batch.forest import Forest, to_device
from fstep.kernels import decoding
from fstep.kernels.reference import Kernel


class Cache:
    """Sample s of prompt p has the slot p * samples + s.

    Mixers are told apart by the order in which they run, since a looped model runs one module several times. In a
    `static` cache, every pass between two calls of `keep` has the same shapes and the same tensors.
    """

    def __init__(self, prompts: Forest, samples: int, steps: int, dtype: torch.dtype, static: bool) -> None:
        self._prompts, self._samples, self._steps, self._dtype, self._static = prompts, samples, steps, dtype, static
        self._attention: dict[int, decoding.Past] = {}
        self._states: dict[int, Tensor] = {}
        self._turn = self._passes = 0
        self._lengths = to_device(torch.tensor([span.length for span in prompts.spans]), prompts.tokens.device)
        self._live, self._step = self._lengths[:0], self._lengths.new_full((), -1)

    @property
    def decoding(self) -> bool:
        """Whether the prompts are done. Each token that runs is then the newest of a live slot."""
        return len(self._live) > 0

    def keep(self, live: Tensor) -> None:
        """Go on with these slots, which only get fewer."""
        rows = torch.searchsorted(self._live, live) if self.decoding else live // self._samples
        self._states = {turn: state.index_select(0, rows) for turn, state in self._states.items()}
        self._live = live

    def advance(self) -> Tensor:
        """Begin a pass with one more token for each live slot. It gives their positions."""
        self._turn, self._passes = 0, self._passes + 1
        return self._lengths[self._live // self._samples] + self._step.add_(1)

    def read(self) -> Tensor:
        """The running mixer's state, a row for each live slot."""
        return self._states[self._turn]

    def write(self, state: Tensor) -> None:
        """The running mixer's new state, a row for each prompt or live slot. It ends that mixer's turn."""
        self._states[self._turn] = self.read().copy_(state) if self._static and self.decoding else state
        self._turn += 1

    def prefill(self, key: Tensor, value: Tensor) -> None:
        """From [nodes, heads, width] of the prompts' forest."""
        lengths = [span.length for span in self._prompts.spans]
        narrow = (x.bfloat16() if self._dtype == torch.bfloat16 else x for x in (key, value))
        padded = (pad_sequence(list(x[self._prompts.paths].split(lengths)), True) for x in narrow)
        k, v = (rearrange(x, "prompt token head width -> prompt head token width").contiguous() for x in padded)
        own_k, own_v = (x.new_zeros(len(x), x.shape[1], self._samples, self._steps, x.shape[-1]) for x in (k, v))
        self._attention[self._turn] = decoding.Past(k, v, own_k, own_v)
        self._turn += 1

    def attend(self, kernel: Kernel, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """One new token for each live slot, as [live, heads, width], attends to its prompt and its own past."""
        place = decoding.Place(self._live, self._lengths, self._step, self._steps if self._static else self._passes)
        self._turn += 1
        return decoding.attend(kernel, q, k, v, self._attention[self._turn - 1], place)
