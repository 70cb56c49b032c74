"""A model's weights on a mesh: cut into pieces on loading, and brought together a layer at a time."""

import functools
from collections import defaultdict
from collections.abc import Callable, Container, Mapping
from typing import Any

import torch
from torch import Tensor

from fstep.core.ordered import whole_leaf
from fstep.core.rank_group import RankGroup
from fstep.core.ranks import Sharding
from fstep.errors import InputError
from fstep.hf import experts as stacked
from fstep.hf.weights import region_of
from fstep.kernels.rounding import rounded
from fstep.models.experts import divisible, obstacle
from fstep.models.weights import Placement
from fstep.parallel import experts, tensor
from fstep.parallel.axes import Axes
from fstep.parallel.collectives import Gathering, all_gather_rows, enter, gather
from fstep.parallel.exact import with_gradients
from fstep.parallel.mesh import Mesh

_GATHERED = ("shard", "expert_shard")
"""The axes over which a weight is gathered for its use. Over the others, each rank computes with its own piece."""


class MeshPlacement(Placement):
    def __init__(self, mesh: Mesh, model: Any, trains: bool) -> None:
        self._mesh = self.ranks = mesh
        self._plan = tensor.make_plan(model, mesh.tensor_size) if mesh.tensor_size > 1 else tensor.Plan()
        self.sharded = mesh.shard
        self.splits_blocks = bool(self._plan.blocks)
        self.notes = tuple(self._plan.notes)
        if mesh.context_size > 1:
            all_gather = functools.partial(_all_gather_rows, mesh, "context")
            self.context = RankGroup(mesh.context_rank, mesh.context_size, all_gather)
        if mesh.axes.expert > 1 and (why := why_undivided(model, mesh.axes)):
            if trains:
                raise InputError(why)
        elif mesh.axes.expert > 1:
            self.divided = frozenset(stacked.weights(model))
            self.dispatch = functools.partial(experts.dispatched, mesh)

    def piece(self, name: str, weight: Tensor, device: torch.device, dtype: torch.dtype) -> Tensor:
        sharding = self._sharding(name, tuple(weight.shape))
        own = region_of(weight, self._mesh.region(sharding))
        return self._mesh.join(super().piece(name, own, device, dtype), sharding)

    def _sharding(self, name: str, shape: tuple[int, ...]) -> Sharding:
        axes = self._mesh.axes
        if name in self.divided:
            if shape[0] % axes.expert or len(shape) == 1:
                raise InputError(
                    f"execution.expert_parallel: the quantized blocks of {name} run across its experts. Use shard = "
                    "true in its place."
                )
            return axes.sharding(shape, expert=0, expert_shard=None if name.endswith("_bias") else 1)
        tensor_dim = self._plan.dims.get(name)
        other_dim = next((dim for dim in range(len(shape)) if dim != tensor_dim), None)
        return axes.sharding(shape, shard=other_dim, tensor=tensor_dim)

    def start(
        self, weights: Mapping[str, Tensor], dtypes: Mapping[str, torch.dtype]
    ) -> Callable[[], dict[str, Tensor]]:
        # All is by a weight's identity, so that tied weights travel once.
        pieces: dict[int, Tensor] = {}
        shardings: dict[int, Sharding] = {}
        for name, weight in weights.items():
            pieces[id(weight)], shardings[id(weight)] = self._mesh.split(weight)
            self._check(name, shardings[id(weight)])
        # A weight that is also used in another way, as a tied embedding is, travels as it is held.
        uncast = {id(weight) for name, weight in weights.items() if name not in dtypes or name in self._plan.copies}
        casts = {id(weights[name]): dtypes[name] for name in dtypes if id(weights[name]) not in uncast}
        leaves = self._exact_leaves(weights, shardings, casts)

        def sent(key: int) -> Tensor:
            return rounded(pieces[key], casts.get(key, pieces[key].dtype))

        cuts: dict[str, dict[int, tuple[int, int]]] = defaultdict(dict)
        for key, (shape, splits) in shardings.items():
            for axis, dim in splits:
                if axis in _GATHERED:
                    cuts[axis][key] = dim, shape[dim]
        waits = []
        for axis, along in cuts.items():
            gathering = Gathering(list(map(sent, along)), list(along.values()), self._mesh.group_along(axis))
            waits.append((along, gathering.wait if leaves else gather(gathering, [pieces[key] for key in along])))

        def finish() -> dict[str, Tensor]:
            wholes = {key: whole for keys, wait in waits for key, whole in zip(keys, wait(), strict=True)}
            divided = [key for key in leaves if shardings[key].dim("expert") is not None]
            for key in divided:
                own = wholes[key] if key in wholes else sent(key)
                wholes[key] = experts.by_sender(self._mesh.group_along("expert"), own, leaves[key])
            others = [key for key in leaves if key not in divided]
            values = with_gradients([wholes.get(key, pieces[key]) for key in others], [leaves[key] for key in others])
            wholes.update(zip(others, values, strict=True))
            return self._in_blocks({name: wholes.get(id(x), pieces[id(x)]) for name, x in weights.items()})

        return finish

    def _check(self, name: str, sharding: Sharding) -> None:
        is_divided = name.removesuffix("/") in self.divided  # a quantized weight's scales end in a slash
        if sharding.dim("tensor") != self._plan.dims.get(name) or (sharding.dim("expert") == 0) != is_divided:
            raise ValueError(f"{name} is not split as this model is. Load a state with mesh=mesh, like=params.")

    def _in_blocks(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """Prepare the weights that stay whole inside a split block, of whose gradient each rank finds a part."""
        factors = {name: self._plan.copies[name] for name in tensors if name in self._plan.copies}
        if trained := [name for name in factors if tensors[name].requires_grad]:
            entered = enter(self._mesh.group_along("tensor"), *(tensors[name] for name in trained))
            tensors |= zip(trained, entered, strict=True)
        return tensors | {name: tensors[name] * factor for name, factor in factors.items() if factor != 1}

    def _exact_leaves(
        self, weights: Mapping[str, Tensor], shardings: Mapping[int, Sharding], rounded_ahead: Container[int]
    ) -> dict[int, Tensor]:
        """In an exact run, where each weight's gradient goes, by the weight's identity.

        A gathered weight's uses add up before they reach its leaf. So those of one that is not split must too: by
        this way, or by way of its copy in 16 bits.
        """
        if not (self._mesh.exact and torch.is_grad_enabled()):
            return {}
        leaves: dict[int, Tensor] = {}
        for weight in (weight for weight in weights.values() if weight.requires_grad):
            if not shardings[id(weight)].is_split:
                leaves |= {} if id(weight) in rounded_ahead else {id(weight): weight}
            elif (leaf := whole_leaf(weight)) is not None:
                leaves[id(weight)] = leaf
            else:  # outside a step, a param has no such leaf
                return {}
        return leaves

    def all_experts(self, name: str, own: Tensor) -> Tensor:
        return _all_gather_rows(self._mesh, "expert", own) if name in self.divided else own

    def wrap_blocks(self, model: Any) -> None:
        tensor.wrap_blocks(model, self._plan, self._mesh)

    def runs(self, own: int) -> int:
        return self._mesh.all_reduce_max(own) if self.in_lockstep else own


def _all_gather_rows(mesh: Mesh, axis: str, rows: Tensor) -> Tensor:
    return all_gather_rows(mesh.group_along(axis), rows)


def why_undivided(model: Any, axes: Axes) -> str:
    """The refusal, if this model's experts cannot be divided as `axes` ask. `model` needs no weights."""
    key = "execution.expert_parallel"
    family = model.config.get_text_config().model_type
    sites = stacked.sites(model).values()
    if not sites:
        return f"{key}: this {family} model has no experts to divide. Leave the key out, or use shard = true."
    if why := next(filter(None, map(obstacle, sites)), ""):
        return f"{key}: the experts of this {family} model cannot be divided, since {why}. Use shard = true."
    if (count := divisible(model)) % axes.expert:
        sizes = ", ".join(map(str, axes.expert_sizes(count)))
        return f"{key} is {axes.expert}, which does not divide the model's {count} experts. Here, choose from {sizes}."
    return ""
