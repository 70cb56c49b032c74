"""A fused rotation of queries and keys, for a model whose own is seen to be the usual one."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fstep.kernels.choice import Shapes, fast
from fstep.kernels.elementwise import ROTARY, RotarySizes


def rotate(own: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """In place of `own`, transformers' `apply_rotary_pos_emb`."""
    if not torch.compiler.is_compiling() and len(args) == 4 and not kwargs and _usual_call(*args):
        q, k, cos, _ = args
        sizes = RotarySizes(q.shape[1], k.shape[1], q.shape[3], cos.shape[2])
        if _is_usual(own, sizes) and (kernel := fast(ROTARY, Shapes.of(q, sizes))):
            return kernel(*args)
    return own(*args, **kwargs)


def _usual_call(q: Any, k: Any, cos: Any, sin: Any) -> bool:
    if not all(isinstance(x, Tensor) for x in (q, k, cos, sin)):
        return False
    fixed = not (cos.requires_grad or sin.requires_grad)
    return fixed and q.ndim == 4 and q.shape[2:] == k.shape[2:] and cos.shape[:-1] == (len(q), q.shape[2])


@functools.cache
def _is_usual(own: Callable[..., Any], sizes: RotarySizes) -> bool:
    """The kernel reads only the first half of the angles, so the model's must do no more with the second."""
    try:
        arguments = [x.detach() for x in ROTARY.example(Shapes(torch.device("cpu"), torch.float32, sizes))]
        pairs = zip(own(*arguments), ROTARY.reference(*arguments), strict=True)
        return all(torch.allclose(found, wanted, 1e-5, 1e-5) for found, wanted in pairs)
    except Exception:
        return False
