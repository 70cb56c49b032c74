"""Reading a checkpoint's manifest. It imports no torch."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from fstep.errors import check_format
from fstep.storage import files

T = TypeVar("T")
FILE = "manifest.json"
FORMAT = 3
"""Each format only adds keys to the one before, so `fstep.load` reads an earlier manifest as it is."""


def read(checkpoint: Path) -> dict[str, Any]:
    """Read the manifest, and refuse one of a later format. Damage raises OSError, ValueError or RecursionError."""
    try:
        stored = msgspec.json.decode(files.plain_file(checkpoint / FILE).read_bytes(), type=dict[str, Any])
    except (msgspec.DecodeError, UnicodeError) as error:
        raise ValueError(f"{FILE}: {error}") from None
    check_format(stored, FORMAT, checkpoint)
    return stored


def read_as(kind: type[T], checkpoint: Path, upgrade: Callable[[dict[str, Any]], dict[str, Any]] = dict) -> T:
    """Read the manifest into a struct. It raises as `read` does."""
    try:
        return msgspec.convert(upgrade(read(checkpoint)), kind)
    except msgspec.ValidationError as error:
        raise ValueError(f"{FILE}: {error}") from None


class Outline(msgspec.Struct, frozen=True):
    """What a run needs to know of a checkpoint without loading it."""

    step: int
    metrics: dict[str, float | None] = {}


def outline(checkpoint: Path) -> Outline:
    return read_as(Outline, checkpoint)
