"""What an objective needs to know of a model."""

from typing import Any

import attrs

from fstep.data.example import Example
from fstep.errors import InputError
from fstep.hf.config import HeadKind


@attrs.frozen(eq=False)
class ModelInfo:
    """Facts about a loaded model, at `model.info`.

    Attributes:
        name: The hub name or folder of its base.
        head: "lm", "reward" or "value".
        context_length: The most tokens in a sequence, or None if its config sets no limit.
        vocab_size: How many of the logits are real tokens. A head may be padded beyond them.
        stop_ids: The tokens that end a generation: the tokenizer's EOS, and those of the generation config.
        router_balance: The weight of a mixture of experts' balancing term, or 0.

    Example:
        >>> info = fstep.testing.tiny_model()[0].info
        >>> info.vocab_size, info.stop_ids
        (259, frozenset({2}))
    """

    name: str
    head: HeadKind
    context_length: int | None
    router_balance: float
    _width: int = attrs.field(repr=False)
    _tokenizer: Any = attrs.field(repr=False)
    _generation_config: Any = attrs.field(repr=False)

    @property
    def vocab_size(self) -> int:
        tokens: int = max(self._tokenizer.get_vocab().values()) + 1
        return tokens if self.head == "reward" else min(tokens, self._width)

    @property
    def stop_ids(self) -> frozenset[int]:
        configured = getattr(self._generation_config, "eos_token_id", None)
        ids = self._tokenizer.eos_token_id, *(configured if isinstance(configured, list) else [configured])
        return frozenset(token for token in ids if token is not None)


def check_ids(example: Example, rows: int, tokenizer: Any) -> None:
    """Refuse a token beyond the embedding's `rows`. Some published tokenizers have more, which is harmless unused."""
    for sequence in example.sequences:
        token = 0 if sequence.media else int(sequence.ids.max())  # a placeholder is never looked up
        if token >= rows:
            raise InputError(
                f"{example.origin or f'Example {example.id}'} has the token {tokenizer.decode([token])!r}, id {token}, "
                f"and the model has rows for {rows:,}. Take it out of the data, use the model's own tokenizer, or give "
                "the model the rows with resize_token_embeddings."
            )
