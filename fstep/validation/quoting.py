"""Putting a user's text into a message."""

import re

_CONTROL = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """`text` with its control characters, other than newlines, spelt out, so that a terminal does not obey them."""
    return _CONTROL.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def brief(value: object, width: int = 60) -> str:
    """A value, short enough for a message."""
    text = repr(value[:width] if isinstance(value, (str, list)) else value)
    return text if len(text) <= width else text[: width - 3] + "..."
