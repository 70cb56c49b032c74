"""The keys and values of a batch that is being sampled. A prompt's are held once for its whole group."""

import torch
from einops import rearrange
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from fstep.data.batch.forest import Forest


class KVCache:
    """Sample s of prompt p has the slot p * samples + s. `live` holds the slots of the tokens being run."""

    def __init__(self, prompts: Forest, samples: int, steps: int) -> None:
        self._prompts, self._samples, self._steps = prompts, samples, steps
        self._layers: dict[nn.Module, tuple[Tensor, Tensor, Tensor, Tensor]] = {}
        self.lengths = torch.tensor([span.length for span in prompts.spans], device=prompts.tokens.device)
        self.live: Tensor | None = None
        self.step = 0
        """How many sampled tokens came before those being run."""

    def prefill(self, layer: nn.Module, key: Tensor, value: Tensor) -> None:
        """From [nodes, heads, width] of the prompts' forest."""
        lengths = [span.length for span in self._prompts.spans]
        padded = (pad_sequence(list(x[self._prompts.paths].split(lengths)), True) for x in (key, value))
        k, v = (rearrange(x, "prompt token head width -> prompt head token width").contiguous() for x in padded)
        own_k, own_v = (x.new_zeros(len(x), x.shape[1], self._samples, self._steps, x.shape[-1]) for x in (k, v))
        self._layers[layer] = k, v, own_k, own_v

    def attend(
        self, layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, scale: float, window: int | None, softcap: float | None
    ) -> Tensor:
        """One new token for each live slot, as [live, heads, width], attends to its prompt and its own past."""
        assert self.live is not None
        prompt_k, prompt_v, own_k, own_v = self._layers[layer]
        prompt, sample, seen = self.live // self._samples, self.live % self._samples, self.step + 1
        own_k[prompt, :, sample, self.step], own_v[prompt, :, sample, self.step] = k.to(own_k), v.to(own_v)
        prompts, heads, longest, _ = prompt_k.shape
        # `query` runs over the query heads of one key head.
        grid = prompt_k.new_zeros(prompts, heads, self._samples, q.shape[1] // heads, q.shape[2])
        grid[prompt, :, sample] = rearrange(q, "live (head query) width -> live head query width", head=heads).to(grid)
        scores = torch.cat([self._by_prompt(grid, prompt_k.mT), grid @ own_k[:, :, :, :seen].mT], dim=-1) * scale
        if softcap:
            scores = torch.tanh(scores / softcap) * softcap

        places = torch.arange(max(longest, seen), device=q.device)
        in_prompt = self.lengths[:, None] + self.step - places[:longest]
        distance = torch.cat([in_prompt, (self.step - places[:seen]).expand(prompts, -1)], dim=1)
        hidden = torch.cat([in_prompt <= self.step, torch.zeros_like(distance[:, longest:], dtype=torch.bool)], dim=1)
        hidden = hidden | (distance >= window) if window else hidden
        weights = scores.masked_fill(hidden[:, None, None, None], -torch.inf).softmax(-1, dtype=torch.float32).to(own_v)
        mixed = self._by_prompt(weights[..., :longest], prompt_v) + weights[..., longest:] @ own_v[:, :, :, :seen]
        return rearrange(mixed[prompt, :, sample], "live head query width -> live (head query) width")

    def _by_prompt(self, rows: Tensor, matrix: Tensor) -> Tensor:
        """rows @ matrix, where a prompt's matrix meets its whole group at once."""
        product = rearrange(rows, "prompt head sample query x -> prompt head (sample query) x") @ matrix
        return rearrange(product, "prompt head (sample query) y -> prompt head sample query y", sample=self._samples)
