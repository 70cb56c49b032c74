"""left @ right in fp32, by torch's BLAS library or by oneDNN."""

import torch
from torch import Tensor
from torch.nn import functional

from fstep.kernels import matmul

_FEW_ROWS, _LEAST_COLUMNS = 384, 64
_FEWEST_ROWS = 6  # up to here, the transposed product is faster by a quarter
_ONEDNN_ROWS = 256


def blas(left: Tensor, right: Tensor, out: Tensor | None = None, add: bool = False) -> Tensor:
    """BLAS deals the rows to its threads, and each then reads all of `right`. With few rows, as in sampling, that
    reading is most of the work, so the columns are dealt instead."""
    (inner, columns), threads = right.shape, torch.get_num_threads()
    dealt = 1 < threads <= columns // _LEAST_COLUMNS and not columns % threads
    if add or len(left) > _FEW_ROWS or not dealt or right.stride() != (1, inner):
        return matmul.reference(left, right, out, add)
    lefts, rights = left.expand(threads, -1, -1), right.T.view(threads, -1, inner)
    parts = torch.bmm(rights, lefts.mT).mT if len(left) <= _FEWEST_ROWS else torch.bmm(lefts, rights.mT)
    return torch.cat(parts.unbind(), 1, out=out)


def onednn(left: Tensor, right: Tensor, out: Tensor | None = None, add: bool = False) -> Tensor:
    """oneDNN compiles and keeps a kernel for each shape, so zeros round the number of tokens up to one of a few.

    Those are the rows, or in a weight's gradient the inner axis. A width is usually such a number already.
    """
    rows, inner = left.shape
    if min(rows, inner) < _ONEDNN_ROWS:
        return blas(left, right, out, add)
    more_rows, more_inner = (-size % _step(size) for size in (rows, inner))
    if more_rows or more_inner:
        left = functional.pad(left, (0, more_inner, 0, more_rows))
    if more_inner:
        right = functional.pad(right, (0, 0, 0, more_inner))
    product: Tensor = torch.ops.mkldnn._linear_pointwise(left, right.T, None, "none", [], "")[:rows]  # noqa: SLF001
    return product if out is None else out.add_(product) if add else out.copy_(product)


def _step(size: int) -> int:
    """64, and from 2,048 on a sixteenth of the last power of 2."""
    return max(64, 1 << max(0, size.bit_length() - 5))
