"""Finding the last number in a text, as a person would read it in prose or in LaTeX."""

import re
from decimal import Decimal
from fractions import Fraction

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


def last_number(text: str) -> Fraction | None:
    r"""Where the text has a \boxed answer, only the last of those is read."""
    text = next(reversed(_BOXED.findall(text)), text)
    found = [match for match in _NUMBER.finditer(text) if match.lastgroup]
    try:
        return _value(found[-1]) if found else None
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
