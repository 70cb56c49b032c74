"""Adding an adapter into its base."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from peft.tuners.lora import LoraLayer
from peft.tuners.trainable_tokens import TrainableTokensLayer
from torch import Tensor, nn

from fstep.models import meta_model

Keep = Callable[[Tensor], Tensor]
"""Where a merged weight goes, in place of memory."""


def merge(adapted: Any, keep: Keep) -> Any:
    """The transformers model with the adapter added in. If the head and the embedding have come apart, it says so."""
    model = meta_model.inner(adapted)
    was_tied = getattr(model.config, "tie_word_embeddings", False)
    tied = list(model.get_input_embeddings().parameters())
    head = model.get_output_embeddings()
    with_rows = [module for module in model.modules() if isinstance(module, TrainableTokensLayer)]
    for table in filter(None, (model.get_input_embeddings(), head, *with_rows)):
        for parameter in table.parameters():
            parameter.data = parameter.data.to(torch.float32, copy=True)
    for module in head.modules() if head is not None else ():
        # Merging writes in place, and through a tie it would change the embedding too.
        if isinstance(module, nn.Linear) and any(module.weight is p for p in tied):
            module.weight = nn.Parameter(module.weight.detach().clone(), requires_grad=False)
    for layer in [module for module in model.modules() if isinstance(module, LoraLayer)]:
        # A layer at a time, in fp32, and on a copy: the weight may be mapped from its file, or be the model's own.
        weight = getattr(layer.get_base_layer(), getattr(layer, "parameter_name", "weight"))
        weight.data = weight.data.to(torch.float32, copy=True)
        layer.merge()
        weight.data = keep(weight.data)
    with warnings.catch_warnings(action="ignore"):  # peft says that the layers are merged already
        model = adapted.merge_and_unload()
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    if head is not None and was_tied:
        model.config.tie_word_embeddings = head.weight.equal(embedding.weight)
        if model.config.tie_word_embeddings:
            head.weight = embedding.weight
        else:
            model.all_tied_weights_keys = {}
    vars(model).pop("peft_config", None)
    return model
