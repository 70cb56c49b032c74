"""Decoding on CPU: torch's fused attention over the prompts' keys and over each sample's own, joined by their sums."""

import torch
from torch import Tensor

from fstep.kernels.cpu.flash import FORWARD
from fstep.kernels.decoding import Past, Place
from fstep.kernels.reference import Kernel


def attend(kernel: Kernel, q: Tensor, k: Tensor, v: Tensor, past: Past, place: Place) -> Tensor:
    (prompts, heads, samples, _, width), step = past.own_k.shape, int(place.step)
    slots, ended = prompts * samples, len(q) < prompts * samples

    def by_head(x: Tensor) -> Tensor:
        """[prompts, key heads, samples, the query heads of one, width]"""
        x = x.new_zeros(slots, *x.shape[1:]).index_copy_(0, place.live, x) if ended else x
        return x.reshape(prompts, samples, heads, -1, width).transpose(1, 2)

    past.own_k.narrow(3, step, 1).copy_(by_head(k))
    past.own_v.narrow(3, step, 1).copy_(by_head(v))
    q = by_head(q).contiguous()
    padding = torch.arange(past.prompt_k.shape[2]) >= place.lengths.view(-1, 1, 1, 1)
    mask = torch.where(padding, -torch.inf, 0.0)
    shared, shared_sum = FORWARD(q.flatten(2, 3), past.prompt_k, past.prompt_v, attn_mask=mask, scale=kernel.scale)
    keys, values = (x.narrow(3, 0, step + 1).flatten(1, 2) for x in (past.own_k, past.own_v))
    own, own_sum = FORWARD(q.flatten(1, 2), keys, values, scale=kernel.scale)
    share = (own_sum.reshape(*q.shape[:-1], 1) - shared_sum.reshape(*q.shape[:-1], 1)).sigmoid_()
    mixed = torch.lerp(shared.reshape(q.shape), own.reshape(q.shape), share).transpose(1, 2).reshape(slots, -1, width)
    return mixed[place.live] if ended else mixed
