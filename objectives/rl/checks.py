"""The built-in reward functions. They have TRL's signature, as a user's do. It imports no torch.

Each raises a ValueError for a bad option, even on no completions, which is how a run checks them before it begins.
"""

import math
import re
from collections.abc import Callable
from decimal import Decimal
from fractions import Fraction
from typing import Any

_MINUS = r"[-\u2212\u2013\uff0d]"
_SEPARATOR = r"(?:,\\!|\{,\}|\\[, ]|[,\u00a0\u2009\u202f])"
_DIGITS = rf"(?:(?:\d{{1,3}}(?:{_SEPARATOR}\d{{3}})+(?!\d)|\d+)(?:\.\d+)?|(?<!\.)\.\d+)"
_VULGAR = {"\u00bd": (1, 2), "\u2153": (1, 3), "\u2154": (2, 3), "\u00bc": (1, 4), "\u00be": (3, 4)}
_NUMBER = re.compile(
    rf"""
    (?:[A-Za-z]_?\d+(?:\.\d+)*|[_^](?:\{{[^{{}}]*\}}|{_MINUS}?\d+(?!_|\d)))     # no number: H2O, x_1, the 2 of cm^2
    | (?P<minus>(?<![0-9A-Za-z)\]}}]){_MINUS})? (?:\\?[$\u20ac\u00a3\u00a5\u20b9])?
      (?:
        (?P<whole>\d+)?? [ ]?? (?:
            \\[dt]?frac\s* (?P<top>\{{{_MINUS}?{_DIGITS}\}}|\d) \s* (?P<bottom>\{{{_MINUS}?{_DIGITS}\}}|\d)
            | (?P<vulgar>[{"".join(_VULGAR)}])
        )
        | (?:(?P<mixed>\d+)[ ](?=\d/\d))? (?P<value>{_DIGITS}) (?:
            [ ]?/[ ]? (?P<under>{_DIGITS})
            | (?:[eE]|\s*(?:\\times|\\cdot|[x*\u00d7])\s*10\^\{{?) (?P<tens>(?:{_MINUS}|\+)?\d{{1,3}})(?!\d)
            | (?<!\d{{20}}) \^\{{? (?P<power>{_MINUS}?\d{{1,3}})(?!\d)
        )?
      )
    """,
    re.VERBOSE,
)
_BOXED = re.compile(r"\\boxed\s*\{((?:[^{}]|\{(?:[^{}]|\{[^{}]*\})*\})*)\}")


def exact_match(completions: list[Any], answer: list[Any]) -> list[float | None]:
    """1 where the completion is the row's `answer`, but for the white space around it."""
    return _agree(str.strip, completions, [None if wanted is None else str(wanted).strip() for wanted in answer])


def final_number(completions: list[Any], answer: list[Any]) -> list[float | None]:
    """1 where the completion's last number is the last number in the row's `answer`."""
    return _agree(_last_number, completions, [_last_number(str(wanted)) for wanted in answer])


def regex(completions: list[Any], pattern: str) -> list[float]:
    """1 where `pattern` is found in the completion. A run gives it the whole text, with the reasoning and its tags."""
    try:
        compiled = re.compile(pattern)
    except (re.error, TypeError, OverflowError, RecursionError) as error:
        raise ValueError(f"pattern is no regular expression: {error}") from None
    return [float(bool(compiled.search(_text(completion)))) for completion in completions]


def length(completion_ids: list[list[int]], target: int) -> list[float]:
    """1 at `target` tokens, the stop token included, and less by the share of `target` that it is off."""
    if not (isinstance(target, int | float) and 0 < target < math.inf):
        raise ValueError("target is a number above 0")
    return [1 - abs(len(ids) - target) / target for ids in completion_ids]


def overlong(completion_ids: list[list[int]], limit: int, buffer: int) -> list[float]:
    """DAPO's penalty (Yu et al., 2025): 0 up to `limit - buffer` tokens, and from there down to -1 at `limit`."""
    if not (isinstance(limit, int) and isinstance(buffer, int) and 0 < buffer <= limit):
        raise ValueError("its options are whole numbers, with buffer above 0 and at most limit")
    return [max(-1.0, min(0.0, (limit - buffer - len(ids)) / buffer)) for ids in completion_ids]


CHECKS: dict[str, Callable[..., Any]] = {f.__name__: f for f in (exact_match, final_number, regex, length, overlong)}


def _agree(read: Callable[[str], object], completions: list[Any], answers: list[Any]) -> list[float | None]:
    """1 where `read` finds the answer in the completion, and None where there is no answer."""
    pairs = zip(completions, answers, strict=True)
    return [None if answer is None else float(read(_text(completion)) == answer) for completion, answer in pairs]


def _text(completion: Any) -> str:
    """A completion's text. Of an episode it is the assistant's last message: a result or a reply is no answer."""
    if isinstance(completion, str):
        return completion
    answers = (message for message in reversed(completion) if message.get("role") not in ("tool", "user"))
    return next((str(message["content"]) for message in answers), "")


def _last_number(text: str) -> Fraction | None:
    r"""The last number, as a person would read it in prose or in LaTeX. Of a text with \boxed, only the last box."""
    text = next(reversed(_BOXED.findall(text)), text)
    numbers = [match for match in _NUMBER.finditer(text) if match.lastgroup]
    try:
        return _value(numbers[-1]) if numbers else None
    except ZeroDivisionError:
        return None


def _value(match: re.Match[str]) -> Fraction:
    def part(name: str, default: int) -> Fraction:
        if (text := match[name]) is None:
            return Fraction(default)
        return Fraction(Decimal(re.sub(r"[^\d.-]", "", re.sub(_MINUS, "-", text))))

    if match["vulgar"]:
        size = Fraction(*_VULGAR[match["vulgar"]])
    elif match["top"]:
        size = part("top", 0) / part("bottom", 1)
    else:
        size = part("value", 0) ** int(part("power", 1)) / part("under", 1) * Fraction(10) ** int(part("tens", 0))
    return (size + part("whole", 0) + part("mixed", 0)) * (-1 if match["minus"] else 1)
