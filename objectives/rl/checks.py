"""The built-in reward functions. They have TRL's signature, as a user's do."""

import re
from collections.abc import Callable
from decimal import Decimal
from typing import Any

_NUMBER = re.compile(r"(?<![\w.])-?(?:\d[\d,]*(?:\.\d+)?|\.\d+)")


def _text(completion: Any) -> str:
    return str(completion if isinstance(completion, str) else completion[-1]["content"])


def _last_number(text: str) -> Decimal | None:
    numbers = _NUMBER.findall(text)
    return Decimal(numbers[-1].replace(",", "")) if numbers else None


def exact_match(completions: list[Any], answer: list[Any]) -> list[float | None]:
    """1 where the completion is the row's `answer`, but for the white space around it."""
    pairs = zip(completions, answer, strict=True)
    return [None if wanted is None else float(_text(found).strip() == str(wanted).strip()) for found, wanted in pairs]


def final_number(completions: list[Any], answer: list[Any]) -> list[float | None]:
    """1 where the completion's last number is the last number in the row's `answer`."""
    pairs = zip(completions, (_last_number(str(wanted)) for wanted in answer), strict=True)
    return [None if wanted is None else float(_last_number(_text(found)) == wanted) for found, wanted in pairs]


def regex(completions: list[Any], pattern: str) -> list[float]:
    """1 where `pattern` is found in the completion."""
    return [float(bool(re.search(pattern, _text(found)))) for found in completions]


def length(completion_ids: list[list[int]], target: int) -> list[float]:
    """1 at `target` tokens, the stop token included, and less by the share of `target` that it is off."""
    return [1 - abs(len(ids) - target) / target for ids in completion_ids]


CHECKS: dict[str, Callable[..., Any]] = {f.__name__: f for f in (exact_match, final_number, regex, length)}
