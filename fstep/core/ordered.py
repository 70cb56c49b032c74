"""Sums whose bits do not depend on the ranks that computed their terms, for an exact run.

Floating-point addition rounds, so its order matters. Here every microbatch's gradient and totals are computed from
zero, and added in the order of the window: ((first + second) + third) and so on. With n ranks, each round has the next
n microbatches. Every rank adds up one part of each gradient, and gets that part of each of the round's terms.
"""

from collections.abc import Iterable, Iterator, Mapping

import torch
from torch import Tensor

from fstep.core import sums, threads
from fstep.core.ranks import Ranks
from fstep.core.state import LocalState, Params, working_dtype
from fstep.core.sums import Loss
from fstep.errors import InputError

_SENT_BYTES = 2**25  # whole gradients of sharded weights are sent as soon as backward has completed so many
_WHOLE = "fstep_whole"


def whole_leaf(param: Tensor) -> Tensor | None:
    """In an exact step, the leaf that takes this rank's gradient of all of a sharded param."""
    return getattr(param, _WHOLE, None)


class GradientSum:
    """The sum of the microbatches' gradients. Those of one microbatch at a time lie on the `leaves`."""

    def __init__(self, leaves: Mapping[str, Tensor], local: LocalState) -> None:
        if threads.are_fixed() and torch.get_num_threads() > 1:
            raise InputError("An exact step needs torch's threads as its mesh set them. Set yours before making it.")
        self._leaves = leaves
        self._ranks = local.ranks
        self._shardings = local.shardings
        self._totals: dict[str, Tensor] = {}
        # A sharded weight's leaf is a piece. Its stand-in has the whole shape, and takes no memory.
        self._wholes = {
            name: leaf.new_zeros((), dtype=working_dtype(leaf)).expand(local.shardings[name].shape).requires_grad_()
            for name, leaf in leaves.items()
            if local.shardings[name].is_split
        }
        self._sent: set[str] = set()
        self._complete: list[str] = []
        self._hooks = [
            whole.register_post_accumulate_grad_hook(lambda _, name=name: self._completed(name))
            for name, whole in self._wholes.items()
        ]

    def mark(self, params: Params) -> None:
        """Give each sharded param its `whole_leaf`."""
        for name, whole in self._wholes.items():
            setattr(params[name], _WHOLE, whole)

    def end_microbatch(self) -> None:
        """Add this round's gradients, and clear the leaves. Every rank must call it."""
        for name in self._wholes:
            if self._leaves[name].grad is not None:
                raise _not_exact(name)
        self._send([name for name in self._leaves if name not in self._sent])
        self._sent.clear()
        self._complete.clear()

    def result(self) -> dict[str, Tensor]:
        """This rank's pieces of the sums."""
        for hook in self._hooks:
            hook.remove()
        pieces = self._ranks.gather_parts(self._totals, self._shardings)
        return {
            name: pieces[name] if name in pieces else torch.zeros_like(leaf, dtype=working_dtype(leaf))
            for name, leaf in self._leaves.items()
        }

    def _completed(self, name: str) -> None:
        """Queue a sharded weight's finished gradient, and send the queue once it is large.

        All ranks gather the same weights in the same order, so their backward passes get here alike.
        """
        if name in self._sent or name in self._complete:
            raise _not_exact(name)
        self._complete.append(name)
        if 4 * sum(self._wholes[name].numel() for name in self._complete) >= _SENT_BYTES:
            self._send(self._complete)
            self._complete.clear()

    @torch.no_grad()
    def _send(self, names: list[str]) -> None:
        grads = {}
        for name in names:
            leaf = self._wholes.get(name, self._leaves[name])
            if leaf.grad is not None:
                grads[name] = leaf.grad
            elif self._ranks.size > 1:  # another rank may have used it
                grads[name] = leaf.new_zeros((), dtype=working_dtype(leaf)).expand(leaf.shape)
            leaf.grad = None
        self._sent.update(names)
        for bucket in self._ranks.exchange_parts(grads, self._shardings):
            totals = threads.each(_added, map(self._totals.get, bucket), bucket.values())
            self._totals.update(zip(bucket, totals, strict=True))


def _added(total: Tensor | None, by_rank: Tensor) -> Tensor:
    """Add the ranks' terms to `total` in turn."""
    if total is None:
        total, by_rank = by_rank[0], by_rank[1:]
        total = total.clone() if len(by_rank) else total  # a view would keep the other ranks' terms alive
    for term in by_rank:
        total.add_(term)
    return total


def _not_exact(name: str) -> InputError:
    return InputError(
        f"execution.exact cannot add up the gradient of the sharded weight {name}, since the loss uses it outside the "
        "model or calls backward by itself. Give the model the params as they are, or leave out shard."
    )


def total(parts: Iterable[Loss], ranks: Ranks) -> Loss:
    """The sum of all ranks' `parts`, of which each has equally many.

    The first rank has it and the others have zeros, so that adding over the ranks changes nothing more.
    """

    def of_all_ranks() -> Iterator[Loss]:
        for part in parts:
            for values in ranks.all_gather_values(sums.flatten(part)):
                yield sums.unflatten(part, iter(values))

    return sums.detached_loss(sums.add(of_all_ranks()), ranks.rank == 0)


def squared_norm(grads: Iterable[Tensor], ranks: Ranks, device: torch.device) -> Tensor:
    """The sum of squares of all ranks' `grads`, which hold whole rows. As in `total`, only the first rank has it.

    Each row's sum is rounded to fp32. Those with one exponent then add up in float64 without any rounding, so in any
    order.
    """
    rows = torch.cat([torch.zeros(0, device=device), *threads.each(_squares_by_row, grads)])
    exponents = rows.view(torch.int32) >> 23 & 0xFF
    by_exponent = rows.new_zeros(256, dtype=torch.float64).index_add_(0, exponents, rows.double())
    (of_all,) = ranks.all_reduce_sum([], [by_exponent])
    squares = torch.as_tensor(of_all).sum()
    return squares if ranks.rank == 0 else torch.zeros_like(squares)


def _squares_by_row(grad: Tensor) -> Tensor:
    rows = grad.contiguous() if grad.ndim > 1 else grad.reshape(-1, 1)
    if rows.is_cpu:
        norms: Tensor = torch.linalg.vector_norm(rows, dim=-1)
        return norms.flatten().square().float()
    squares = rows.square()
    while (half := squares.shape[-1] // 2) > 0:  # a GPU's own sum adds a row otherwise if there are fewer rows
        squares[..., :half] += squares[..., -half:]
        squares = squares[..., :-half]
    return squares.flatten().float()
