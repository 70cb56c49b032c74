"""The fused head's arithmetic on a CPU. A node that predicts several tokens gets one row of logits."""

from typing import NamedTuple

import torch
from torch import Tensor

from fstep.core import threads
from fstep.kernels import matmul
from fstep.kernels.forest import Targets
from fstep.kernels.head import ENTROPY, HIT, LOGPROB, Head, Upstream, chunks, fused_cross_entropy, fused_policy

_BLOCK = 144
"""Rows are padded to an odd number of these. Vocabularies are multiples of large powers of 2, and at such a stride all
rows fall into the same cache sets, which slows the matmuls."""
_COPIED_ROWS = 32  # of logits in bf16, whose copy in fp32 stays in the cache
_CACHED_ROWS = 8  # of logits, which stay in the cache between the passes for their entropy


def logprobs(features: Tensor, head: Head, targets: Targets, most_logits: int) -> Tensor:
    return fused_policy(*_inputs(features, head, targets, most_logits, entropy=False))[0]


def policy(features: Tensor, head: Head, targets: Targets, most_logits: int) -> tuple[Tensor, Tensor]:
    return fused_policy(*_inputs(features, head, targets, most_logits, entropy=True))


def cross_entropy(features: Tensor, head: Head, targets: Targets, most_logits: int) -> tuple[Tensor, Tensor]:
    return fused_cross_entropy(*_inputs(features, head, targets, most_logits, entropy=False), targets.weight)


def _inputs(
    features: Tensor, head: Head, targets: Targets, most_logits: int, entropy: bool
) -> tuple["_Arithmetic", Tensor, Head]:
    """Keep one row of features for each node, and move the head's scale into the features and the bias."""
    vocabulary = len(head.weight.param)
    if not 0 <= targets.token.min() <= targets.token.max() < vocabulary:  # it would read the padding
        raise IndexError(f"A target's id is outside the model's vocabulary of {vocabulary}.")
    nodes, rows = targets.node.unique(return_inverse=True)
    indices = torch.arange(len(rows))
    firsts = rows.new_zeros(len(nodes)).scatter_reduce_(0, rows, indices, "amin", include_self=False)
    if not firsts.equal(indices):  # they are equal in one long sequence, where a copy would set the peak
        features = features.index_select(0, firsts)
    if head.scale != 1:
        features = features * head.scale
        head = Head(head.weight, None if head.bias is None else head.bias * head.scale)
    features = features.to(head.weight.cast.dtype)
    return _Arithmetic(head, rows, targets.token, chunks(len(nodes), vocabulary, most_logits), entropy), features, head


class _Cells(NamedTuple):
    """Some of a chunk's `rows`, and the `targets` that they predict, each with its `row` among them and its `token`."""

    rows: slice
    targets: Tensor
    row: Tensor
    token: Tensor


class _Arithmetic:
    """The head's `Arithmetic` on a CPU.

    `rows` has each target's row of features. It scores either the `entropy` or the hits.

    The softmax is in fp32. Logits in bf16 are therefore copied a few rows at a time, and stay in the buffer.
    """

    keeps_buffer = True

    def __init__(self, head: Head, rows: Tensor, tokens: Tensor, chunks: list[slice], entropy: bool) -> None:
        self._is_fp32 = head.weight.cast.dtype == torch.float32
        self._matmul = matmul.of(head.weight.library, head.weight.cast.dtype)
        self._vocabulary = len(head.weight.param)
        self._entropy = entropy
        self.chunks = chunks
        self.targets = len(tokens)
        self.buffer_width = (-(-self._vocabulary // _BLOCK) | 1) * _BLOCK if self._is_fp32 else self._vocabulary
        self._cells: dict[int, list[_Cells]] = {}  # by a chunk's start
        all_rows = int(rows.max()) + 1
        for chunk in chunks:
            size = min(chunk.stop, all_rows) - chunk.start
            height = size if self._is_fp32 and not threads.are_fixed() else _COPIED_ROWS
            self._cells[chunk.start] = []
            for start in range(0, size, height):
                first = chunk.start + start
                stop = min(first + height, chunk.stop)
                (targets,) = ((rows >= first) & (rows < stop)).nonzero(as_tuple=True)
                cells = _Cells(slice(start, start + height), targets, rows[targets] - first, tokens[targets])
                self._cells[chunk.start].append(cells)

    def matmul(self, left: Tensor, right: Tensor, out: Tensor, add: bool = False) -> None:
        self._matmul(left, right, out, add)

    def sum_rows(self, x: Tensor, out: Tensor, add: bool) -> None:
        out.addmv_(x.T.float(), out.new_ones(len(x)), beta=int(add))

    def score(self, chunk: slice, buffer: Tensor, scores: Tensor) -> None:
        """In fp32 it leaves the probabilities in the buffer."""
        threads.each(lambda cells: self._score(cells, self._in_fp32(cells, buffer), scores), self._cells[chunk.start])

    def to_gradient(self, chunk: slice, buffer: Tensor, scores: Tensor, upstream: Upstream, scored: bool) -> None:
        def overwrite(cells: _Cells) -> None:
            logits = self._in_fp32(cells, buffer)
            if not (scored and self._is_fp32):
                logits[:, self._vocabulary :] = -torch.inf
                torch.softmax(logits, -1, out=logits)
            grad = logits[:, : self._vocabulary]
            _to_gradient(grad, cells, upstream)
            if not self._is_fp32:
                buffer[cells.rows] = grad

        threads.each(overwrite, self._cells[chunk.start])

    def _score(self, cells: _Cells, logits: Tensor, scores: Tensor) -> None:
        _, targets, row, token = cells
        logits[:, self._vocabulary :] = -torch.inf
        blocks = logits.unflatten(1, (-1, _BLOCK))
        all_rows = torch.arange(len(logits))
        block = blocks.amax(-1).argmax(-1)  # amax is vectorized, and argmax is not
        top = block * _BLOCK + blocks[all_rows, block].argmax(-1)
        highest = logits[all_rows, top]
        below_top = logits[row, token] - highest[row]
        if self._entropy:
            parts = zip(logits[:, : self._vocabulary].split(_CACHED_ROWS), highest.split(_CACHED_ROWS), strict=True)
            mean_below_top = torch.cat([_softmax_and_mean(part.sub_(tops[:, None])) for part, tops in parts])
            scores[targets, ENTROPY] = -(mean_below_top + logits[all_rows, top].log())[row]
        else:
            torch.softmax(logits, -1, out=logits)
            scores[targets, HIT] = (top[row] == token).float()
        scores[targets, LOGPROB] = below_top + logits[all_rows, top].log()[row]

    def _in_fp32(self, cells: _Cells, buffer: Tensor) -> Tensor:
        """These rows of the buffer, or else a copy of them that is padded to whole blocks."""
        rows = buffer[cells.rows]
        if self._is_fp32:
            return rows
        copy = torch.empty(len(rows), -(-self._vocabulary // _BLOCK) * _BLOCK)
        copy[:, : self._vocabulary] = rows
        return copy


def _to_gradient(probabilities: Tensor, cells: _Cells, upstream: Upstream) -> None:
    """Overwrite the probabilities with the gradient of their logits."""

    def by_row(values: Tensor) -> Tensor:
        return probabilities.new_zeros(len(probabilities)).index_add_(0, cells.row, values[cells.targets])[:, None]

    factors = by_row(-upstream.logprobs)
    if upstream.entropy is None:
        probabilities *= factors
    else:
        parts = (x.split(_CACHED_ROWS) for x in (probabilities, factors, by_row(upstream.entropy)))
        for part, factor, of_entropy in zip(*parts, strict=True):
            terms = torch.special.entr(part)  # -p log p, which adds up to the entropy
            part.mul_(factor - of_entropy * terms.sum(-1, keepdim=True)).addcmul_(terms, of_entropy)
    probabilities.index_put_((cells.row, cells.token), upstream.logprobs[cells.targets], accumulate=True)


def _softmax_and_mean(logits: Tensor) -> Tensor:
    """Overwrite the logits with their softmax, and return their mean under it. A masked logit counts for nothing."""
    probabilities = logits.softmax(-1)
    mean = logits.clamp_(min=-1e30).mul_(probabilities).sum(-1)
    logits.copy_(probabilities)
    return mean
