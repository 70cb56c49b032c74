"""Sampling through a model's own cache, where the forest's cache does not serve its layers."""

from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from fstep.models.forward_pass import ForwardPass
from fstep.models.runner import Runner


class OwnCache:
    """Runs one prompt's samples through the model's own cache. They are equally long, so nothing is padded."""

    def __init__(self, runner: Runner, call: ForwardPass, to_head: bool) -> None:
        self._runner = runner
        self._call = call
        self._to_head = to_head
        self._cache: dict[str, Any] = {}

    def feed(self, tokens: Tensor) -> Tensor:
        """The logits that follow `tokens`, [rows, new tokens]. The first call gives the prompt, as one row."""
        with ExitStack() as stack:
            if self._to_head:
                head = self._runner.modules.head
                stack.enter_context(head.register_forward_pre_hook(lambda _, inputs: (inputs[0][:, -1:], *inputs[1:])))
            output = self._runner.forward(self._call, {"input_ids": tokens, "use_cache": True, **self._cache})
        name = next(name for name in ("cache", "past_key_values", "cache_params") if name in output)
        self._cache = {name: output[name]}
        logits: Tensor = output.logits[:, -1]
        return logits.float()

    def select(self, rows: list[int], device: torch.device) -> None:
        """Go on with these rows. One that is named several times forks."""
        for cache in self._cache.values():
            cache.reorder_cache(torch.tensor(rows, device=device))
