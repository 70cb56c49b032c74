"""Attention over a forest by torch's variable-length FlashAttention.

Each sequence's own nodes attend to all its keys, so shared keys are copied for each sequence. That suits a forest that
shares little. It calls the operators under `torch.nn.attention.varlen`, whose arguments differ between versions.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import attention

from fstep.kernels.attention import Kernel, Planned
from fstep.kernels.backends import Override, deterministic
from fstep.kernels.choice import cast
from fstep.kernels.forest import Forest, upload


class _Sequences(NamedTuple):
    """A forest's sequences, as FlashAttention takes them."""

    query_starts: Tensor
    key_starts: Tensor
    most_queries: int
    most_keys: int


class _Copies(NamedTuple):
    """Where a forest's nodes lie among the tokens of its sequences."""

    paths: Tensor
    firsts: Tensor
    """Each node's first position."""
    repeats: Tensor
    """All other positions."""
    shared: Tensor
    """The nodes that have such positions."""
    owners: Tensor
    """For each repeat, its node's index in `shared`."""

    def summed(self, grad: Tensor) -> Tensor:
        """The gradient of each node, from those of its copies. They are added in fp32, in a fixed order."""
        total = grad.index_select(0, self.firsts)
        sums = total.index_select(0, self.shared).float()
        sums.index_put_((self.owners,), grad.index_select(0, self.repeats).float(), accumulate=True)
        return total.index_copy_(0, self.shared, sums.to(total.dtype))


class Flash:
    """One version of FlashAttention, by torch's name for it. None is version 2, which torch ships."""

    def __init__(self, name: str | None) -> None:
        self._active = Override(attention.current_flash_attention_impl, _activate, name)

    def attend(
        self, forest: Forest, kernel: Kernel, q: Tensor, k: Tensor, v: Tensor, sinks: None, planned: Planned
    ) -> Tensor:
        inputs = (cast(x).contiguous() for x in (q, k, v))
        output: Tensor = _Attention.apply(*inputs, self, kernel, planned(_sequences), planned(_copies))  # type: ignore[no-untyped-call]
        return output

    def resume(self, forest: Forest, kernel: Kernel, q: Tensor, k: Tensor, v: Tensor, planned: Planned) -> Tensor:
        return self.forward(kernel, cast(q).contiguous(), k, v, planned(_sequences))[0]

    def forward(self, kernel: Kernel, q: Tensor, k: Tensor, v: Tensor, sequences: _Sequences) -> list[Tensor]:
        """The output, and then what backward needs beside the inputs."""
        with self._active():
            flash = torch.ops.aten._flash_attention_forward
            return list(flash(q, k, v, *sequences, 0.0, True, False, **_options(kernel))[:4])

    def backward(self, kernel: Kernel, grad: Tensor, saved: Any, sequences: _Sequences) -> Any:
        q, k, v, output, lse, *random_state = saved
        with self._active(), deterministic():  # or it would add the queries' gradient in an order that varies
            flash = torch.ops.aten._flash_attention_backward
            return flash(grad, q, k, v, output, lse, *sequences, 0.0, True, *random_state, **_options(kernel))


def _sequences(forest: Forest) -> _Sequences:
    queries = [span.length - span.shared for span in forest.spans]
    keys = [span.length for span in forest.spans]
    starts = np.cumsum([[0, *queries], [0, *keys]], 1, np.int32)
    query_starts, key_starts = (upload(row, forest.depth.device) for row in starts)
    return _Sequences(query_starts, key_starts, max(queries), max(keys))


def _copies(forest: Forest) -> _Copies | None:
    paths = forest.on_host.paths.numpy()
    if len(paths) == len(forest.depth):
        return None
    firsts = np.unique(paths, return_index=True)[1]
    repeats = np.delete(np.arange(len(paths)), firsts)
    indices = firsts, repeats, *np.unique(paths[repeats], return_inverse=True)
    return _Copies(forest.paths, *(upload(x, forest.depth.device) for x in indices))


def _activate(name: str | None) -> None:
    if name:
        attention.activate_flash_attention_impl(name)
    elif attention.current_flash_attention_impl():
        attention.restore_flash_attention_impl()


def _options(kernel: Kernel) -> dict[str, Any]:
    window = {"window_size_left": kernel.window - 1, "window_size_right": 0} if kernel.window else {}
    return {"scale": kernel.scale, **window}


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, flash: Flash, kernel: Kernel, sequences: _Sequences, copies: Any
    ) -> Tensor:
        if copies:
            k, v = (x.index_select(0, copies.paths) for x in (k, v))
        results = flash.forward(kernel, q, k, v, sequences)
        ctx.save_for_backward(q, k, v, *results)
        ctx.settings = flash, kernel, sequences, copies
        return results[0]

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        flash, kernel, sequences, copies = ctx.settings
        grad_q, grad_k, grad_v = flash.backward(kernel, grad.contiguous(), ctx.saved_tensors, sequences)
        if copies:
            grad_k, grad_v = map(copies.summed, (grad_k, grad_v))
        return grad_q, grad_k, grad_v, None, None, None, None


VERSION_2 = Flash(None)
VERSION_3 = Flash("FA3")
VERSION_4 = Flash("FA4")
