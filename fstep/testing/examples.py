"""Ragged examples. Equal lengths would hide a mean of means."""

import random

from fstep.data.config import Kind
from fstep.data.example import Example, Tokens


def ragged_examples(kind: Kind = "sequence", count: int = 8, *, seed: int = 0, vocabulary: int = 256) -> list[Example]:
    """Random examples, with prompts and completions of many lengths. Some prompts share a prefix.

    Args:
        kind: "sequence", "pair", "labelled" or "prompt".
        count: How many.
        seed: For their lengths and tokens.
        vocabulary: Every token is below it.

    Example:
        >>> [len(example.sequences) for example in fstep.testing.ragged_examples("pair", 3)]
        [2, 2, 2]
    """
    generator = random.Random(seed)

    def tokens(fewest: int, most: int) -> list[int]:
        return generator.choices(range(3, vocabulary), k=generator.randint(fewest, most))

    stem, examples = tokens(6, 6), []
    for index in range(count):
        prompt = stem[: generator.choice([0, 3, 6])] + tokens(1, 6)
        completions = [[] if kind == "prompt" else tokens(2, 12) for _ in range(2 if kind == "pair" else 1)]
        sequences = tuple(Tokens(prompt + ids, [0] * len(prompt) + [1] * len(ids)) for ids in completions)
        examples.append(Example(sequences, index, {"label": index % 3 > 0} if kind == "labelled" else {}))
    return examples
