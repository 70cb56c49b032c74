"""The general mixer, for layers that fstep does not know: the padded path.

The model's own forward runs on a row for each sequence, padded at the right, where a causal model does not look. The
modules that are seen to treat each token alone, such as the projections, MLPs and experts, still run once a node.
"""

import functools
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.utils import _pytree as pytree

from fstep.core.rng import Key
from fstep.data.batch import Forest
from fstep.kernels.forest import lengths_of, upload
from fstep.models.forward_pass import ForwardPass


class Grid(NamedTuple):
    """A forest's sequences, each in a row of cells."""

    nodes: Tensor
    """[sequences, longest]. A short row repeats its last node."""
    firsts: Tensor
    """Where each node first lies in `nodes`, flat."""

    def to_nodes(self, rows: Tensor) -> Tensor:
        """A row for each node, from one for each cell. Rows that are already the nodes' are left."""
        return rows if len(rows) == len(self.firsts) else rows.index_select(0, self.firsts)


def grid_of(call: ForwardPass) -> Grid:
    assert call.planned is not None
    return cast(Grid, call.planned(_grid))


def _grid(forest: Forest) -> Grid:
    lengths = lengths_of(forest)[:, None]
    entries = lengths.cumsum(0) - lengths + np.minimum(np.arange(lengths.max()), lengths - 1)
    unshared = [row * lengths.max() + np.arange(span.shared, span.length) for row, span in enumerate(forest.spans)]
    cells, firsts = (upload(x, forest.paths.device) for x in (entries, np.concatenate(unshared)))
    return Grid(forest.paths[cells], firsts)


def share(model: nn.Module, names: Iterable[str]) -> None:
    """Make these modules run once for each node."""
    for module in map(model.get_submodule, names):
        module.forward = functools.partial(_once_a_node, module.forward)


def _once_a_node(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    gathered = _gather((args, kwargs))
    return _scatter(forward(*gathered[0], **gathered[1])) if gathered else forward(*args, **kwargs)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _gather(inputs: Any) -> Any:
    """`inputs` with a row for each node, or None if that saves nothing or one of them has no row for each cell."""
    grid = grid_of(ForwardPass.current())
    rows, length = grid.nodes.shape
    if len(grid.firsts) == rows * length or not _by_token(inputs, rows, length):
        return None

    def nodes(x: Tensor) -> Tensor:
        return grid.to_nodes(x) if _flat(x) else grid.to_nodes(x.flatten(0, 1))[None]

    return pytree.tree_map_only(Tensor, nodes, inputs)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _scatter(outputs: Any) -> Any:
    grid = grid_of(ForwardPass.current())

    def cells(x: Tensor) -> Tensor:
        if _flat(x):
            return x.index_select(0, grid.nodes.flatten())
        return x.squeeze(0).index_select(0, grid.nodes.flatten()).view(*grid.nodes.shape, *x.shape[2:])

    return pytree.tree_map_only(Tensor, cells, outputs)


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, Tensor)]


def _flat(x: Tensor) -> bool:
    """Whether it is features of [tokens, width]. Anything else is [sequences, length, ...], as token ids are."""
    return x.ndim == 2 and x.is_floating_point()


def _by_token(tree: Any, rows: int, length: int) -> bool:
    return all(len(x) == rows * length if _flat(x) else x.shape[:2] == (rows, length) for x in _tensors(tree))


@contextmanager
def watching(model: nn.Module, layers: Iterable[str], head: nn.Module) -> Iterator[list[str]]:
    """Run `model` on single sequences of several lengths in this block, without dropout.

    Afterwards the list names the outermost modules that hold a matrix and were seen to treat each token alone.
    """
    layers = set(layers)
    names: list[str] = []
    seen: dict[str, bool] = {}
    kinds: dict[tuple[type, ...], bool] = {}  # one trial serves the like modules of every layer
    trying = False

    def watch(name: str, module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        nonlocal trying
        if trying:
            return
        ids = ForwardPass.current().ids
        assert ids is not None
        inputs = _tensors((args, kwargs))
        fits = bool(inputs) and inputs[0].is_floating_point() and _by_token((inputs, output), 1, len(ids))
        # Deeper down, a flat input may be the tokens that chose an expert, in any order.
        fits = fits and (not _flat(inputs[0]) or name.rpartition(".")[0] in layers)
        kind = tuple(map(type, module.modules()))
        if fits and kind not in kinds:
            trying = True
            kinds[kind] = _treats_tokens_alone(module, args, kwargs)
            trying = False
        seen[name] = seen.get(name, True) and fits and kinds[kind]

    with ExitStack() as stack:
        for name, module in model.named_modules():
            holds_layer = any(f"{layer}.".startswith(f"{name}.") for layer in layers) or head in module.modules()
            if not holds_layer and any(weight.ndim > 1 for weight in module.parameters()):
                stack.enter_context(module.register_forward_hook(functools.partial(watch, name), with_kwargs=True))
        yield names
    for name in sorted(name for name, alone in seen.items() if alone):
        if not name.startswith(tuple(f"{outer}." for outer in names)):
            names.append(name)


def _treats_tokens_alone(module: nn.Module, args: Any, kwargs: Any) -> bool:
    """Whether its output for the later tokens stays the same without the first two."""

    def later(tree: Any) -> Any:
        return pytree.tree_map_only(Tensor, lambda x: x[2:] if _flat(x) else x[:, 2:], tree)

    generator = Key(0).generator()  # a weight that starts at zero would hide what it gates
    zeros = {name: weight for name, weight in module.named_parameters() if not weight.any()}
    awake = {name: 0.1 * torch.randn(weight.shape, generator=generator).to(weight) for name, weight in zeros.items()}
    try:
        cut, whole = (functional_call(module, awake, *inputs) for inputs in (later((args, kwargs)), (args, kwargs)))
        pairs = list(zip(_tensors(cut), _tensors(later(whole)), strict=True))
        return bool(pairs) and all((a - b).abs().max() <= 1e-4 * b.abs().max() for a, b in pairs)
    except Exception:
        return False
