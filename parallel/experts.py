"""Expert parallelism: the experts stay where they are, and the tokens travel to them and back by all-to-all.

No token is dropped, since each exchange is as large as the routing makes it. A rank that gets no token still makes
every exchange, forward and backward.
"""

from collections.abc import Mapping
from typing import Any

import attrs
import torch
import torch.distributed as dist
from torch import Tensor

from fstep.models.experts import Bank, Routed, mixed
from fstep.parallel import collectives
from fstep.parallel.mesh import Mesh


@attrs.frozen
class Trip:
    """How many rows this rank sends to each rank of the group, and how many it gets from each."""

    group: Any
    sent: list[int]
    received: list[int]

    def there(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        return collectives.all_to_all(self.group, self.sent, self.received, *tensors)

    def back(self, rows: Tensor) -> Tensor:
        return collectives.all_to_all(self.group, self.received, self.sent, rows)[0]


def _trip(group: Any, counts: Tensor) -> tuple[Trip, Tensor]:
    """Tell each rank its row of `counts`, whose first column is the rows to send. Also give what the ranks told."""
    told = torch.empty_like(counts)
    dist.all_to_all_single(told, counts, group=group)
    counts, told = torch.stack([counts, told]).cpu()  # the one read of the device
    return Trip(group, counts[:, 0].tolist(), told[:, 0].tolist()), told


def dispatched(mesh: Mesh, bank: Bank, routed: Routed) -> Tensor:
    """What `mixed` gives, where `bank` has only this rank's experts."""
    axis = mesh.axes.named["expert"]
    held = bank.size // axis.size
    first = held * axis.position(mesh.rank)
    send = by_choice if mesh.exact else by_token
    return send(mesh.group_along("expert"), bank, routed, slice(first, first + held))


def by_token(group: Any, bank: Bank, routed: Routed, own: slice) -> Tensor:
    """Send a token once to each rank that has any of its experts. That rank adds their outputs, and returns one row."""
    x, choices, shares, masks = routed
    held = own.stop - own.start
    owners = choices.T // held
    taken = choices.new_zeros(bank.size // held, len(x)).scatter_add_(0, owners, torch.ones_like(owners))
    trip, told = _trip(group, torch.stack([taken.count_nonzero(1), taken.sum(1)], 1))
    tokens = (taken == 0).flatten().byte().argsort(stable=True)[: sum(trip.sent)] % len(x)
    parcel = (x.to(bank.dtype), choices.int(), shares, *masks.values())
    x, choices, shares, *arrived_masks = trip.there(*(part.index_select(0, tokens) for part in parcel))

    is_own = (choices >= own.start) & (choices < own.stop)
    ids, order = torch.where(is_own, choices, bank.size).flatten().sort(stable=True)
    ids, order = (column[: int(told[:, 1].sum())].long() for column in (ids, order))
    rows = order // choices.shape[1]
    masks = {name: mask[rows] for name, mask in zip(masks, arrived_masks, strict=True)}
    # By way of fp32, in which backward then adds up the gradients from a token's experts.
    outputs = bank.holding(own)(x.float().index_select(0, rows).to(bank.dtype), ids - own.start, masks)
    weighted = bank.normed(outputs, ids) * shares.flatten().index_select(0, order).float()[:, None]
    partial = weighted.new_zeros(len(x), weighted.shape[1]).index_add_(0, rows, weighted)

    returned = trip.back(partial.to(bank.dtype)).float()
    return returned.new_zeros(len(routed.x), returned.shape[1]).index_add_(0, tokens, returned)


def by_choice(group: Any, bank: Bank, routed: Routed, own: slice) -> Tensor:
    """Send a row for each of a token's experts, and run each rank's rows apart, so that all rounds as in one process.

    Each rank's gradient of the experts stays apart too, and goes back to it, as a part of its microbatch's gradient.
    """
    ranks = dist.get_world_size(group)

    def apart(weight: Tensor, dims: int) -> tuple[Tensor, ...]:
        return weight.unbind() if weight.ndim > dims else (weight,) * ranks

    stacks = {name: apart(weight, 3) for name, weight in bank.stacks.items()}
    biases = {name: apart(weight, 2) for name, weight in bank.biases.items()}
    factors = {name: [by_sender(group, x[own], x).unbind() for x in pair] for name, pair in bank.factors.items()}

    def bank_for(rank: int) -> Bank:
        return attrs.evolve(
            bank,
            stacks={name: each[rank] for name, each in stacks.items()},
            biases={name: each[rank] for name, each in biases.items()},
            factors={name: (down[rank], up[rank]) for name, (down, up) in factors.items()},
        )

    def compute(rows: Tensor, ids: Tensor, masks: Mapping[str, Tensor]) -> Tensor:
        owners = ids // (own.stop - own.start)
        trip, _ = _trip(group, ids.new_zeros(ranks).scatter_add_(0, owners, torch.ones_like(ids))[:, None])
        arrived = (part.split(trip.received) for part in trip.there(rows, ids, *masks.values()))
        outputs = [
            bank_for(rank)(its_rows, its_ids - own.start, dict(zip(masks, its_masks, strict=True)))
            for rank, (its_rows, its_ids, *its_masks) in enumerate(zip(*arrived, strict=True))
        ]
        return trip.back(torch.cat(outputs))

    return mixed(bank, routed, compute)


def by_sender(group: Any, own: Tensor, whole: Tensor) -> Tensor:
    """This rank's experts once for each rank, [ranks, *own.shape]. Each one's gradient goes to that rank's `whole`."""
    repeated: Tensor = _BySender.apply(group, own.detach(), whole)  # type: ignore[no-untyped-call]
    return repeated


class _BySender(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, group: Any, own: Tensor, whole: Tensor) -> Tensor:
        ctx.group = group
        return own.expand(dist.get_world_size(group), *own.shape)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, None, Tensor]:
        by_owner = grad.new_empty(grad.shape)
        dist.all_to_all_single(by_owner, grad.contiguous(), group=ctx.group)
        return None, None, by_owner.flatten(0, 1)
