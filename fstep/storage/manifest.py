"""Reading a checkpoint's manifest as plain values. It imports no torch."""

from pathlib import Path
from typing import Any

import msgspec

from fstep.errors import check_format
from fstep.storage import files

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


class Outline(msgspec.Struct, frozen=True):
    """What a run needs to know of a checkpoint without loading it."""

    step: int
    metrics: dict[str, float | None] = {}


def outline(checkpoint: Path) -> Outline:
    """It raises as `read` does."""
    try:
        return msgspec.convert(read(checkpoint), Outline)
    except msgspec.ValidationError as error:
        raise ValueError(f"{FILE}: {error}") from None
