"""A model's weights on a mesh: cut into pieces on loading, and brought together a layer at a time."""

import functools
from collections.abc import Callable, Mapping
from types import MethodType
from typing import Any

import attrs
import torch
from torch import Tensor

from fstep.core.rank_group import RankGroup
from fstep.core.ranks import Sharding
from fstep.models.forward_pass import ForwardPass
from fstep.models.weights import Placement
from fstep.parallel.collectives import Gathering, all_gather_rows, enter, gather, leave
from fstep.parallel.mesh import Mesh
from fstep.parallel.tensor_parallel import Plan, make_plan


class MeshPlacement(Placement):
    def __init__(self, mesh: Mesh, model: Any) -> None:
        self._mesh = self.ranks = mesh
        self._plan = make_plan(model, mesh.tensor_size) if mesh.tensor_size > 1 else Plan()
        self.sharded, self.splits_blocks, self.notes = mesh.shard, bool(self._plan.blocks), tuple(self._plan.notes)
        if mesh.context_size > 1:
            all_gather = functools.partial(all_gather_rows, mesh.context_group)
            self.context = RankGroup(mesh.context_rank, mesh.context_size, all_gather)

    def piece(self, name: str, weight: Tensor, device: torch.device, dtype: torch.dtype) -> Tensor:
        tensor_dim = self._plan.dims.get(name)
        # Shard along the axis that tensor parallelism leaves alone.
        free = [dim for dim in range(weight.ndim) if dim != tensor_dim and self.sharded]
        sharding = Sharding(tuple(weight.shape), free[0] if free else None, tensor_dim)
        own = weight[self._mesh.region(sharding)]
        return self._mesh.join(own.to(device, dtype, copy=True, memory_format=torch.contiguous_format), sharding)

    def start(
        self, weights: Mapping[str, Tensor], dtypes: Mapping[str, torch.dtype]
    ) -> Callable[[], dict[str, Tensor]]:
        pieces = {id(weight): self._mesh.split(weight) for weight in weights.values()}  # tied weights travel once
        for place, weight in weights.items():
            if pieces[id(weight)][1].tensor_dim != self._plan.dims.get(place):
                raise ValueError(f"{place} is not split as this model is. Load a state with mesh=mesh, like=params.")
        cuts = {key: (s.data_dim, s.shape[s.data_dim]) for key, (_, s) in pieces.items() if s.data_dim is not None}
        sent = [pieces[key][0] for key in cuts]
        # A weight that is also used in another way, as a tied embedding is, travels as it is held.
        narrow = {id(weights[place]): dtypes[place] for place in dtypes if place not in self._plan.copies}
        wide = {id(weight) for place, weight in weights.items() if place not in dtypes}
        packed = [pieces[key][0].detach().to(None if key in wide else narrow.get(key)) for key in cuts]
        arrive = gather(Gathering(packed, list(cuts.values()), self._mesh.shard_group), sent) if cuts else None

        def finish() -> dict[str, Tensor]:
            wholes = dict(zip(cuts, arrive(), strict=True)) if arrive else {}
            found = {place: wholes.get(id(weight), pieces[id(weight)][0]) for place, weight in weights.items()}
            copies = [place for place in found if place in self._plan.copies]
            if trained := [place for place in copies if found[place].requires_grad]:
                entered = enter(self._mesh.tensor_group, *(found[place] for place in trained))
                found |= zip(trained, entered, strict=True)
            return found | {p: found[p] * self._plan.copies[p] for p in copies if self._plan.copies[p] != 1}

        return finish

    def wrap_blocks(self, model: Any) -> None:
        for places, wrapper in ((self._plan.blocks, _block), (self._plan.rows, _rows)):
            for module in map(model.get_submodule, places):
                # A method, since the compiler would trace a partial again for each layer.
                module.mesh, module.unsplit_forward = self._mesh, module.forward
                module.forward = MethodType(wrapper, module)

    def runs(self, own: int) -> int:
        return self._mesh.all_reduce_max(own) if self.sharded else own


def _block(module: Any, /, *args: Any, **kwargs: Any) -> Any:
    """One all-reduce in forward, as the block is left, and one in backward, as it is entered."""
    if not torch.compiler.is_compiling() and ForwardPass.current().weights.whole:
        return module.unsplit_forward(*args, **kwargs)
    if "hidden_states" in kwargs:
        kwargs["hidden_states"] = _enter(module, kwargs["hidden_states"])
    else:
        args = (_enter(module, args[0]), *args[1:])
    output = _as_part(module, "head_part", args, kwargs)
    return (_leave(module, output[0]), *output[1:]) if isinstance(output, tuple) else _leave(module, output)


def _rows(module: Any, /, *args: Any, **kwargs: Any) -> Any:
    return _as_part(module, "feature_part", args, kwargs)


def _as_part(module: Any, part: str, args: Any, kwargs: Any) -> Any:
    """Only dropout reads `part`. A compiled layer has none, and would be traced again for each pass that it read."""
    if torch.compiler.is_compiling() or (call := ForwardPass.current()).weights.whole:
        return module.unsplit_forward(*args, **kwargs)
    with attrs.evolve(call, **{part: module.mesh.tensor_rank}).entered():
        return module.unsplit_forward(*args, **kwargs)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _enter(module: Any, x: Tensor) -> Tensor:
    return enter(module.mesh.tensor_group, x)[0]


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _leave(module: Any, x: Tensor) -> Tensor:
    return leave(module.mesh.tensor_group, x)
