"""Holding a mixture's routing still: the sampler records each token's experts, and the update gives it the same ones.

Otherwise a near tie in bf16, or newer weights, would send a token elsewhere and change its ratio for no reason. Every
`topk` that a router takes over a token's scores is held. The router then weighs those experts by its own formula, so
it still gets a gradient.
"""

import base64
import itertools
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import MethodType
from typing import Any, NamedTuple

import numpy as np
import safetensors.numpy
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fstep.data.batch import Forest
from fstep.data.encode.tokenizer import shared_length
from fstep.errors import InputError
from fstep.hf import experts
from fstep.models.forward_pass import ForwardPass

Routes = NDArray[np.integer[Any]]
"""[tokens, columns]: what the routers picked for each token, side by side. -1 leaves a pick to the router."""
Site = tuple[str, int]
"""A router's name, and which of its calls of `topk` it is. One may pick groups first, and then experts."""


class Pick(NamedTuple):
    """Where one site's picks lie among a token's routes, and how many options it has."""

    columns: slice
    options: int


Picks = Mapping[Site, Pick]


def watch_routers(model: nn.Module) -> None:
    """Let a pass's `routing` see and replace what these routers pick."""
    for name in experts.routers(model):
        router: Any = model.get_submodule(name)
        router.router_name = name
        router.free_forward = router.forward
        router.forward = MethodType(_forward, router)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _forward(router: Any, /, *args: Any, **kwargs: Any) -> Any:
    if (routing := ForwardPass.current().routing) is None:
        return router.free_forward(*args, **kwargs)
    with _Picking(router.router_name, routing):
        return router.free_forward(*args, **kwargs)


class _Picking(TorchFunctionMode):
    def __init__(self, router: str, routing: Callable[[Site, Tensor, int], Tensor]) -> None:
        self._router = router
        self._routing = routing
        self._calls = itertools.count()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if func not in (torch.topk, Tensor.topk) or not args or args[0].ndim != 2:
            return result
        scores = args[0]
        picked = self._routing((self._router, next(self._calls)), result.indices, scores.shape[1])
        return result if picked is result.indices else type(result)((scores.gather(1, picked), picked))


class Recorder:
    """A `routing` that notes what the routers picked in the last pass."""

    def __init__(self) -> None:
        self._picked: dict[Site, tuple[Tensor, int]] = {}
        self._calls = Counter[Site]()

    def __call__(self, site: Site, picked: Tensor, options: int) -> Tensor:
        self._picked[site] = picked, options
        self._calls[site] += 1
        return picked

    def routes(self) -> Tensor:
        return torch.cat([picked for picked, _ in self._picked.values()], 1)

    def picks(self, passes: int, tokens: int) -> Picks:
        """Describe the sites that it has seen. The result is empty unless each picked once a pass, for every token.

        It has seen so many `passes`, and the last had so many `tokens`.
        """
        if any(self._calls[site] != passes or len(picked) != tokens for site, (picked, _) in self._picked.items()):
            return {}
        ends = itertools.accumulate(picked.shape[1] for picked, _ in self._picked.values())
        pairs = zip(self._picked.items(), ends, strict=True)
        return {site: Pick(slice(end - picked.shape[1], end), options) for (site, (picked, options)), end in pairs}


class Replay:
    """A `routing` that gives each node of a forest its `routes`, and notes where the router would have differed."""

    def __init__(self, picks: Picks, batch: Forest) -> None:
        assert batch.routes is not None
        if batch.routes.shape[1] != width(picks):
            raise InputError("These examples have the routing of another model. Train the model that sampled them.")
        if len({example.id for example in batch.examples}) < len(batch.examples):
            raise InputError("Two examples of an update have the same id. Give each episode's example its own.")
        self._picks = picks
        self._routers = list(dict.fromkeys(router for router, _ in picks))
        self._batch = batch
        self._routes = batch.routes
        self._ids, self._nodes = batch.ids.sort(stable=True)
        self._changed = torch.zeros(len(self._ids), len(self._routers), dtype=torch.bool, device=self._ids.device)

    def __call__(self, site: Site, picked: Tensor, options: int) -> Tensor:
        ids = ForwardPass.current().row_ids(picked)
        assert ids is not None
        nodes = self._nodes_of(ids.flatten())
        held = self._routes[:, self._picks[site].columns][nodes].long()
        held = torch.where(held < 0, picked, held)
        self._changed[:, self._routers.index(site[0])][nodes] |= (held.sort().values != picked.sort().values).any(1)
        return held

    def changed(self) -> Tensor:
        """For each node that this rank has run, the share of the routers that would have picked otherwise."""
        return self._changed[self._nodes_of(self._batch.ids)].float().mean(1)

    def _nodes_of(self, ids: Tensor) -> Tensor:
        """Every path, chunk and rank knows the identities of its rows, which dropout needs too."""
        return self._nodes[torch.searchsorted(self._ids, ids)]


def width(picks: Picks) -> int:
    return max((pick.columns.stop for pick in picks.values()), default=0)


class Trail:
    """The routes of one batch of samples, as it is drawn. They stay on the device until the end."""

    def __init__(self) -> None:
        self.prompts: Sequence[Tensor] = ()
        """Of each prompt, the tokens that no earlier turn had cached."""
        self._slots: list[int] = []
        self._rows: list[Tensor] = []

    def add(self, slots: Sequence[int], routes: Tensor) -> None:
        """Note the routes of these slots' newest tokens."""
        self._slots += slots
        self._rows.append(routes.to(torch.int16, copy=True))

    def as_text(self, lengths: Sequence[int]) -> str:
        """The routes for the other ranks, of slots that have drawn so many tokens. A slot may have run on beyond."""
        rows = torch.cat([*(prompt.short() for prompt in self.prompts), *self._rows]).cpu().numpy()
        rows = rows.astype(np.min_scalar_type(rows.max()))
        *prompts, drawn = np.split(rows, np.cumsum([len(prompt) for prompt in self.prompts]))
        slots = np.array(self._slots, np.int64)
        by_slot = [drawn[slots == slot][: length - 1] for slot, length in enumerate(lengths)]
        parts = {"prompts": prompts, "drawn": by_slot}
        arrays = {name: np.concatenate(part) for name, part in parts.items()}
        arrays |= {f"{name}_ends": np.cumsum(list(map(len, part))) for name, part in parts.items()}
        return base64.b64encode(safetensors.numpy.save(arrays)).decode()

    @staticmethod
    def from_text(text: str) -> list[tuple[Routes, Routes]]:
        """For each slot, the routes of its prompt and of what it drew."""
        arrays = safetensors.numpy.load(base64.b64decode(text))
        prompts, drawn = (np.split(arrays[name], arrays[f"{name}_ends"][:-1]) for name in ("prompts", "drawn"))
        return [(prompts[slot * len(prompts) // len(drawn)], routes) for slot, routes in enumerate(drawn)]


class Passage(NamedTuple):
    """The tokens that the sampler ran for one reply, with the routes of the last of them."""

    ids: list[int]
    prompt: Routes
    """The replies to one prompt share this array."""
    drawn: Routes
    """The last token that was drawn is not run, so it has none."""
    picks: Picks


def along(ids: list[int], passages: Iterable[Passage]) -> Routes | None:
    """The routes of a sequence: for each token, those of the first passage that ran it after the same tokens."""
    routes = None
    for passage in reversed(list(passages)):
        known = np.concatenate([passage.prompt, passage.drawn])
        if routes is None:
            routes = np.full((len(ids), known.shape[1]), -1, np.int16)
        start = len(passage.ids) - len(known)
        end = max(start, shared_length(passage.ids, ids))
        routes[start:end] = known[: end - start]
    return routes


def loads(passages: Sequence[Passage]) -> dict[str, float]:
    """For each layer, how many of the drawn tokens its busiest expert took, over the mean of its experts."""
    if not passages:
        return {}
    routes = np.concatenate([part for passage in passages for part in (passage.prompt[-1:], passage.drawn)])
    last = {router: pick for (router, _), pick in passages[0].picks.items()}
    counts = {_layer(name): np.bincount(routes[:, p.columns].ravel(), minlength=p.options) for name, p in last.items()}
    return {f"expert_load/{layer}": float(count.max() / count.mean()) for layer, count in counts.items()}


def _layer(router: str) -> str:
    return "_".join(re.findall(r"\.(\d+)", router)) or router
