"""The built-in reward functions. They have TRL's signature, as a user's do."""

import re
from collections.abc import Callable
from decimal import Decimal
from typing import Any

from fstep.objectives.rl.numbers import last_number


def _text(completion: Any) -> str:
    """Of an episode, the assistant's last message: a tool's result is no answer."""
    if isinstance(completion, str):
        return completion
    return next((str(m["content"]) for m in reversed(completion) if m.get("role") != "tool"), "")


def exact_match(completions: list[Any], answer: list[Any]) -> list[float | None]:
    """1 where the completion is the row's `answer`, but for the white space around it."""
    pairs = zip(completions, answer, strict=True)
    return [None if wanted is None else float(_text(found).strip() == str(wanted).strip()) for found, wanted in pairs]


def final_number(completions: list[Any], answer: list[Any]) -> list[float | None]:
    """1 where the completion's last number is the last number in the row's `answer`."""
    return _same(last_number, completions, answer)


def _same(read: Callable[[str], object], completions: list[Any], answer: list[Any]) -> list[float | None]:
    pairs = zip(completions, (read(str(wanted)) for wanted in answer), strict=True)
    return [None if wanted is None else float(read(_text(found)) == wanted) for found, wanted in pairs]


def regex(completions: list[Any], pattern: str) -> list[float]:
    """1 where `pattern` is found in the completion."""
    return [float(bool(re.search(pattern, _text(found)))) for found in completions]


def length(completion_ids: list[list[int]], target: int) -> list[float]:
    """1 at `target` tokens, the stop token included, and less by the share of `target` that it is off."""
    return [1 - abs(len(ids) - target) / target for ids in completion_ids]


def _final_digits(completions: list[Any], answer: list[Any]) -> list[float | None]:
    def read(text: str) -> Decimal | None:
        numbers = re.findall(r"(?<![\w.])-?(?:\d[\d,]*(?:\.\d+)?|\.\d+)", text)
        return Decimal(numbers[-1].replace(",", "")) if numbers else None

    return _same(read, completions, answer)


CHECKS: dict[str, Callable[..., Any]] = {f.__name__: f for f in (exact_match, final_number, regex, length)}
FIRST_CHECKS = CHECKS | {"final_number": _final_digits}
"""Those of a run of conventions 1."""
