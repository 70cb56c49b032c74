"""Terminators that a base model has never learned to say, and that an adapter alone cannot teach it."""

from collections.abc import Iterable

import attrs
import torch
from msgspec.structs import replace

from fstep.core.state import Params
from fstep.hf.pretrained import Pretrained
from fstep.models.model import Model
from fstep.run.config.sections import RunConfig
from fstep.run.console import note
from fstep.run.preflight import Preflight


def made_learnable(ready: Preflight, model: Model, params: Params) -> tuple[RunConfig, Pretrained] | None:
    """Return a config and a model with which a new adapter also trains the rows of such terminators, if it has any."""
    config = ready.config
    source = ready.source
    if config.lora is None or source.adapter or config.objective.room:  # a model that samples never says them
        return None
    if not (tokens := unlearnable(ready.inputs.train.terminators, model, params)):
        return None
    names = model.tokenizer.convert_ids_to_tokens(tokens)
    note("note", f"the model has not learned to say {', '.join(names)}, so its row trains beside the adapter.")
    settings = replace(config.model, add_tokens=(*config.model.add_tokens, *names))
    trained = tuple(sorted({*source.trained_tokens, *tokens}))
    return replace(config, model=settings), attrs.evolve(source, trained_tokens=trained)


@torch.no_grad()
def unlearnable(tokens: Iterable[int], model: Model, params: Params) -> list[int]:
    """Pick the tokens that the model cannot learn to say: their row in a frozen head is all but a copy of another."""
    prefix = model.capabilities.plain.head_prefix
    head_names = [name for path, name in model.meta_model.names.items() if path.startswith(prefix)]
    head_names = [name for name in head_names if "trainable_tokens_delta" not in name]
    if model.info.head == "reward" or any(name in params for name in head_names):
        return []
    rows = model.frozen[head_names[0]]
    assert isinstance(rows, torch.Tensor)
    rows = model.ranks.whole(rows).float()
    near = 0.05 * rows.norm(dim=1).median()
    frozen = sorted(set(tokens) - set(model.pretrained.trained_tokens) - set(model.pretrained.new_tokens))
    distances = torch.cdist(rows[frozen], rows, compute_mode="donot_use_mm_for_euclid_dist")  # which would copy `rows`
    return [token for token, distance in zip(frozen, distances, strict=True) if (distance < near).sum() > 1]
