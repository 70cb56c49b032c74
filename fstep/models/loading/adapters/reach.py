"""Which of a model's matrices text reaches. An adapter on any other would get no gradient.

The model's own forward runs on weights that are all one zero, with its matmuls skipped, and its graph is read. That
needs no real weights, and finds what no list of names could keep up with: towers, cross-attention, indexers that only
choose, and layers that read a linear map's weight without calling it.
"""

import functools
import re
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from fstep.models import meta_model

_LENGTHS = (8, 256)  # some layers compress blocks of tokens, and use their maps only once a block is full
_MATMULS = {"aten::mm", "aten::bmm", "aten::addmm", "aten::baddbmm"}


def reached(model: Any, modules: Collection[str], stacks: Collection[str]) -> set[str]:
    """Those of the linear maps and embeddings in `modules`, and of the weights in `stacks`, that shape the output."""
    limit = getattr(model.config.get_text_config(), "max_position_embeddings", None) or 0
    found: set[str] = set()
    for length in _LENGTHS:
        try:
            called, used = _trace(model, modules, stacks, min(length, limit) if limit > 0 else length)
        except Exception:  # whatever a model's own code makes of such weights
            return found or {*modules, *stacks}
        found |= used & {*called, *stacks}
        if called <= found:
            break
    kinds = set(map(_any_expert, found))  # a router of zeros always picks the same experts
    return {name for name in (*modules, *stacks) if _any_expert(name) in kinds}


def _any_expert(name: str) -> str:
    return re.sub(r"(experts\.\w*?)\d+", r"\1", name)


@torch.inference_mode(False)
@torch.enable_grad()
def _trace(model: Any, modules: Collection[str], stacks: Collection[str], length: int) -> tuple[set[str], set[str]]:
    """The modules that were called as peft can wrap them, and the names whose weights the logits depend on."""
    twin = meta_model.clone(model, [*model.parameters(), *model.buffers()]).eval()
    names: dict[int, str] = {}
    for place, parameter in list(twin.named_parameters()) + list(twin.named_parameters(remove_duplicate=False)):
        if twin.get_parameter(place) is parameter:  # a module may lie in several places
            zero = nn.Parameter(torch.zeros(()).expand(parameter.shape))
            meta_model.assign(twin, place, zero)
            names[id(zero)] = place if place in stacks else place.removesuffix(".weight")
    called: set[str] = set()

    def note(name: str, module: Any, inputs: tuple[Tensor, ...], output: object) -> None:
        if not isinstance(output, Tensor) or not output.requires_grad:
            return
        if not isinstance(module, nn.Linear) or output.shape == (*inputs[0].shape[:-1], module.out_features):
            called.add(name)

    for name in modules:
        twin.get_submodule(name).register_forward_hook(functools.partial(note, name))
    forgetting = torch.autograd.graph.saved_tensors_hooks(lambda _: None, torch.as_tensor)  # backward never runs
    with _SkippingMatmuls(), forgetting:  # type: ignore[no-untyped-call]
        logits = twin(input_ids=torch.full((1, length), 5), use_cache=False).logits
    seen, waiting = set(), [logits.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    return called, {names.get(id(node.variable), "") for node in seen if hasattr(node, "variable")}


class _SkippingMatmuls(TorchDispatchMode):
    """Autograd has recorded the operation by the time that it gets here."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.name() in _MATMULS:
            return args[-2].new_zeros(*args[-2].shape[:-1], args[-1].shape[-1])
        if func.name() in ("aten::_grouped_mm", "transformers::grouped_mm_fallback"):
            return args[0].new_zeros(*args[0].shape[:-1], args[1].shape[-1])
        return func(*args, **(kwargs or {}))
