"""The tables that have a row for each token, and the rows of them that train beside an adapter."""

import json
from typing import Any

from torch import nn

from fstep.models.config import LoraConfig
from fstep.models.loading.pretrained import Pretrained
from fstep.validation.errors import InputError


def tables(model: Any) -> list[str]:
    """The names of the embedding, and of the head if it gives logits."""
    both = model.get_input_embeddings(), model.get_output_embeddings()
    return [name for table in both for name, module in model.named_modules() if module is table]


def new_rows(model: Any, source: Pretrained) -> dict[str, set[int]]:
    """For each table, the rows that are not as the base's files have them. `model` has grown, and has no adapter."""
    text = source.config.get_text_config()
    found = {
        name: {*source.new_tokens, *range(getattr(text, "vocab_size", 2**62), len(model.get_submodule(name).weight))}
        for name in tables(model)
    }
    for name, module in model.named_modules():
        if name.endswith(".embed_tokens_per_layer"):  # Gemma 3n and 4 have a second embedding
            within = (token for token in source.new_tokens if token < len(module.weight))
            found[name] = {*within, *range(text.vocab_size_per_layer_input, len(module.weight))}
    return found if source.new_tokens else {name: set() for name in found}


def trained_rows(model: Any, source: Pretrained, lora: LoraConfig) -> dict[str, list[int]] | None:
    """peft's `trainable_token_indices`. It leaves out a head that is tied, and the tables that train whole."""
    rows = new_rows(model, source) if source.conventions > 1 else {name: set() for name in tables(model)}
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    found = {}
    for name, new in rows.items():
        table = model.get_submodule(name)
        tied = table is head and head.weight is embedding.weight
        ids = sorted(token for token in {*new, *source.trained_tokens} if token < len(table.weight))
        if ids and not tied and not name.endswith(lora.train or ()):
            found[name] = ids
        if ids and source.conventions > 1 and not name.endswith(lora.train or ()) and not _is_plain(model, name):
            raise InputError(
                f"model.add_tokens: peft cannot train single rows of this model's {name}. To train it whole, set "
                f"lora.train = {json.dumps(tables(model))}."
            )
    return found or None


def _is_plain(model: Any, name: str) -> bool:
    """peft finds a table by the end of its name, and replaces its forward with a lookup, a scale or a product."""
    table, alike = (
        model.get_submodule(name),
        (other for other, _ in model.named_modules() if other.endswith(f".{name}")),
    )
    usual = type(table).forward in (nn.Linear.forward, nn.Embedding.forward) or hasattr(table, "embed_scale")
    return usual and not any(alike)


def check_tie(hollow: Any, source: Pretrained, lora: LoraConfig) -> None:
    whole = {name: name.endswith(lora.train or ()) for name in tables(hollow)}
    if source.trained_tokens and getattr(hollow.config, "tie_word_embeddings", False) and len({*whole.values()}) > 1:
        raise InputError(f"lora.train: with new tokens, list both or neither of the tied {' and '.join(whole)}.")
