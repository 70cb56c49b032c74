"""The rows of the embedding and the head: growing them, and finding those that were never trained."""

import copy
from typing import Any

import torch

from fstep.errors import InputError
from fstep.hf.pretrained import Pretrained

_CANNOT_GROW = "model.add_tokens: this model's vocabulary cannot grow, since {}. Use tokens that it already has."


@torch.no_grad()
def grow(model: Any, source: Pretrained) -> None:
    """Give each new token the mean of the old rows, which keeps its probability below the average token's."""
    if not source.new_tokens:
        return
    if max(source.new_tokens) >= model.get_input_embeddings().weight.shape[0]:
        try:
            model.resize_token_embeddings(len(source.tokenizer), mean_resizing=False)
        except (AttributeError, NotImplementedError) as error:
            raise InputError(_CANNOT_GROW.format("transformers cannot resize its embedding")) from error
        _check_grown(model)
    for table in filter(None, (model.get_input_embeddings(), model.get_output_embeddings())):
        for weight in (weight for weight in table.parameters() if len(weight) == len(table.weight)):
            weight[list(source.new_tokens)] = weight[: min(source.new_tokens)].float().mean(0).to(weight.dtype)


def _check_grown(model: Any) -> None:
    """transformers grows the embedding and the head. Some models have another table with a row for each token."""
    with torch.device("meta"):
        wanted = type(model)(copy.deepcopy(model.config)).state_dict()
    left = [name for name, tensor in model.state_dict().items() if wanted.get(name, tensor).shape != tensor.shape]
    if left:
        raise InputError(_CANNOT_GROW.format(f"{left[0]} would not grow with it"))
