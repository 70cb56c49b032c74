"""Some published tokenizers have more tokens than their model has rows for. Only a row that uses one is a fault."""

from typing import Any

from fstep.data.example import Example
from fstep.validation.errors import InputError


def check_ids(example: Example, rows: int, tokenizer: Any) -> None:
    """`rows` are those of the model's embedding."""
    for sequence in example.sequences:
        if not sequence.media and (token := int(sequence.ids.max())) >= rows:  # a placeholder is never looked up
            raise InputError(
                f"{example.origin or f'Example {example.id}'} has the token {tokenizer.decode([token])!r}, id {token}, "
                f"and the model has rows for {rows:,}. Take it out of the data, use the model's own tokenizer, or give "
                "the model the rows with resize_token_embeddings."
            )
