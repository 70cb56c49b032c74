"""A model's dropout, keyed by the identities of its tokens."""

import torch
from torch import Tensor

from fstep.core import rng
from fstep.kernels import reference
from fstep.kernels.elementwise import Mask
from fstep.models.forward_pass import ForwardPass
from fstep.models.mixers import UnsupportedError


def token_rows(call: ForwardPass, x: Tensor) -> Tensor | None:
    """The identities of the rows of `x`, if it has one for each token."""
    assert call.ids is not None
    # On the padded path, a module that runs once for each node has the forest's rows.
    for rows in (call.ids, call.forest.ids if call.forest else call.ids):
        if x.shape[:-1] in (torch.atleast_2d(rows).shape, (rows.numel(),)):
            return rows
    return None


def token_mask(call: ForwardPass, x: Tensor, p: float, key: rng.Key, rows: Tensor) -> Mask:
    return Mask(p, key, rows, call.feature_part * x.shape[-1])


def drop(x: Tensor, p: float, key: rng.Key) -> Tensor:
    call = ForwardPass.current()
    if (rows := token_rows(call, x)) is not None:
        return token_mask(call, x, p, key, rows)(x)
    ids = call.ids
    assert ids is not None
    sequences, length = torch.atleast_2d(ids).shape
    if (ids.ndim == 2 or not call.forest) and x.ndim == 4 and (len(x), *x.shape[2:]) == (sequences, length, length):
        return reference.drop_weights(x, p, key, ids, torch.arange(length, device=x.device), call.head_part)
    if call.forest:
        raise UnsupportedError("it applies dropout to something other than tokens")
    return rng.drop(x, p, key, ids[-1], torch.arange(x.numel(), device=x.device))
