"""left @ right in fp32, by torch's BLAS library or by oneDNN."""

import torch
from torch import Tensor

from fstep.kernels import matmul

_FEW_ROWS, _LEAST_COLUMNS = 384, 64
_FEWEST_ROWS = 6  # up to here, the transposed product is faster by a quarter
_ONEDNN_ROWS = 8  # with fewer, BLAS is faster
_BLOCK = 4096  # oneDNN cannot write in place, so `out` is filled in blocks, and a head's product is never held twice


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
    """oneDNN compiles and keeps a kernel for each shape, so it is given only a few numbers of tokens.

    Where the tokens are the rows, zeros fill them up. In a weight's gradient they are the inner axis, and BLAS takes
    the last few.
    """
    (rows, inner), columns = left.shape, right.shape[1]
    if min(rows, inner) < _ONEDNN_ROWS:
        return blas(left, right, out, add)
    if out is not None and rows > _BLOCK:
        for part, room in zip(left.split(_BLOCK), out.split(_BLOCK), strict=True):
            onednn(part, right, room, add)
        return out
    most, filling = inner - inner % _step(inner), -rows % _step(rows)
    filled = torch.cat([left[:, :most], left.new_zeros(filling, most)]) if filling else left[:, :most]
    if out is None:
        out = _product(filled, right[:most])[:rows]
    else:
        for start in range(0, columns, _BLOCK):
            at = slice(start, start + _BLOCK)
            (out[:, at].add_ if add else out[:, at].copy_)(_product(filled, right[:most, at])[:rows])
    return out.addmm_(left[:, most:], right[most:]) if most < inner else out


def _product(left: Tensor, right: Tensor) -> Tensor:
    product: Tensor = torch.ops.mkldnn._linear_pointwise(left, right.T, None, "none", [], "")  # noqa: SLF001
    return product


def _step(size: int) -> int:
    """The multiple to round to. It grows with the size, but a multiple of 64, as most widths are, stays as it is."""
    power = 1 << (size.bit_length() - 1)
    return max(8, min(64, power // 8), power // 16) if size % 64 else 64
