"""The error for input that the user can mend, and the wording its messages share."""

import difflib
import re
from collections.abc import Iterable

from fstep.secrets import scrub

_CONTROL = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


class InputError(ValueError):
    """Bad input. The command line shows it without a traceback.

    Args:
        message: What is wrong, where, and what to do. Secrets in it are hidden, and control characters spelt out.

    Example:
        >>> print(fstep.InputError("api_key=abc123 was refused. Check it."))
        api_key=<hidden> was refused. Check it.
    """

    def __init__(self, message: str) -> None:
        super().__init__(printable(scrub(message)))  # it may quote a config, a path or a row


class SplitWarning(UserWarning):
    """Something in the loss function makes the result depend on how a window is cut into microbatches.

    Example:
        >>> step = fstep.accumulate(lambda params, batch: fstep.Sum(params["w"] * torch.rand(()), 1))
        >>> state = fstep.init({"w": torch.tensor(1.0)}, fstep.optim.SGD(lr=0.5))
        >>> with warnings.catch_warnings(record=True, action="always") as caught:
        ...     state, _ = step(state, ["first", "second"])
        >>> caught[0].category.__name__
        'SplitWarning'
    """


def out_of_host_memory(error: BaseException) -> bool:
    """Whether the host ran out of memory. torch's CPU allocator has no error class of its own."""
    return isinstance(error, MemoryError) or (isinstance(error, RuntimeError) and "can't allocate memory" in str(error))


def suggest(name: str, valid: Iterable[str]) -> str:
    """A sentence that offers the valid name nearest to `name`, or all of them when none is near."""
    names = sorted(valid)
    if near := difflib.get_close_matches(name, names, n=1):
        return f"Did you mean {near[0]}?"
    return f"Choose from: {', '.join(names)}."


def check_format(stored: object, known: int, path: object) -> None:
    """Refuse a later version's file before its unknown fields are taken for damage."""
    version = stored.get("format") if isinstance(stored, dict) else None
    if isinstance(version, int) and version > known:
        raise InputError(f"{path} has format {version}, and this fstep reads formats up to {known}. Upgrade fstep.")


def printable(text: str) -> str:
    """Spell out the control characters other than newlines, so that a terminal does not obey them."""
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def one_line(text: str) -> str:
    """Spell out all control characters, for a name that must not begin a line of its own."""
    return printable(text).replace("\n", "\\n")


def brief(value: object, width: int = 60) -> str:
    """A value, short enough for a message."""
    text = repr(value[:width] if isinstance(value, (str, list)) else value)
    return text if len(text) <= width else text[: width - 3] + "..."
