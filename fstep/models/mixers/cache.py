"""What the mixers remember of a batch that is being sampled: keys and values, and recurrent states.

A prompt's keys and values are held once for its whole group. Its state is copied for each sample.
"""

import torch
from einops import rearrange
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from fstep.data.batch.forest import Forest
from fstep.kernels.reference import Kernel, softmax


class Cache:
    """Sample s of prompt p has the slot p * samples + s.

    Mixers are told apart by the order in which they run, since a looped model runs one module several times.
    """

    def __init__(self, prompts: Forest, samples: int, steps: int) -> None:
        self._prompts, self._samples, self._steps = prompts, samples, steps
        self._attention: dict[int, tuple[Tensor, Tensor, Tensor, Tensor]] = {}
        self._states: dict[int, Tensor] = {}
        self._turn, self._step = 0, -1
        self._lengths = torch.tensor([span.length for span in prompts.spans], device=prompts.tokens.device)
        self._live = self._lengths[:0]
        self._kept: Tensor | None = None

    @property
    def decoding(self) -> bool:
        """Whether the prompts are done. Each token that runs is then the newest of a live slot."""
        return self._step >= 0

    def advance(self, live: Tensor) -> Tensor:
        """Begin a pass with one more token for each of these slots, which only get fewer. It gives their positions."""
        if not self.decoding:
            self._kept = live // self._samples
        else:
            self._kept = torch.searchsorted(self._live, live) if len(live) < len(self._live) else None
        self._live, self._turn, self._step = live, 0, self._step + 1
        return self._lengths[live // self._samples] + self._step

    def read(self) -> Tensor:
        """The running mixer's state, a row for each live slot."""
        state = self._states[self._turn]
        return state if self._kept is None else state.index_select(0, self._kept)

    def write(self, state: Tensor) -> None:
        """The running mixer's new state, a row for each prompt or live slot. It ends that mixer's turn."""
        self._states[self._turn] = state
        self._turn += 1

    def prefill(self, key: Tensor, value: Tensor) -> None:
        """From [nodes, heads, width] of the prompts' forest."""
        lengths = [span.length for span in self._prompts.spans]
        padded = (pad_sequence(list(x[self._prompts.paths].split(lengths)), True) for x in (key, value))
        k, v = (rearrange(x, "prompt token head width -> prompt head token width").contiguous() for x in padded)
        own_k, own_v = (x.new_zeros(len(x), x.shape[1], self._samples, self._steps, x.shape[-1]) for x in (k, v))
        self._attention[self._turn] = k, v, own_k, own_v
        self._turn += 1

    def attend(self, kernel: Kernel, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """One new token for each live slot, as [live, heads, width], attends to its prompt and its own past."""
        prompt_k, prompt_v, own_k, own_v = self._attention[self._turn]
        self._turn += 1
        prompt, sample, step, seen = self._live // self._samples, self._live % self._samples, self._step, self._step + 1
        own_k[prompt, :, sample, step], own_v[prompt, :, sample, step] = k.to(own_k), v.to(own_v)
        prompts, heads, longest, _ = prompt_k.shape
        # `query` runs over the query heads of one key head.
        grid = prompt_k.new_zeros(prompts, heads, self._samples, q.shape[1] // heads, q.shape[2])
        grid[prompt, :, sample] = rearrange(q, "live (head query) width -> live head query width", head=heads).to(grid)
        scores = kernel.scores(torch.cat([self._by_prompt(grid, prompt_k.mT), grid @ own_k[:, :, :, :seen].mT], dim=-1))

        places = torch.arange(max(longest, seen), device=q.device)
        in_prompt = self._lengths[:, None] + step - places[:longest]
        distance = torch.cat([in_prompt, (step - places[:seen]).expand(prompts, -1)], dim=1)
        hidden = torch.cat([in_prompt <= step, torch.zeros_like(distance[:, longest:], dtype=torch.bool)], dim=1)
        hidden = hidden | (distance >= kernel.window) if kernel.window else hidden
        sinks = None if kernel.sinks is None else kernel.sinks.view(heads, 1, -1, 1)
        weights = softmax(scores.masked_fill(hidden[:, None, None, None], -torch.inf), sinks).to(own_v)
        mixed = self._by_prompt(weights[..., :longest], prompt_v) + weights[..., longest:] @ own_v[:, :, :, :seen]
        return rearrange(mixed[prompt, :, sample], "live head query width -> live (head query) width")

    def _by_prompt(self, rows: Tensor, matrix: Tensor) -> Tensor:
        """rows @ matrix, where a prompt's matrix meets its whole group at once."""
        product = rearrange(rows, "prompt head sample query x -> prompt head (sample query) x") @ matrix
        return rearrange(product, "prompt head (sample query) y -> prompt head sample query y", sample=self._samples)
