"""Reading `metrics.jsonl`, which a run may be writing."""

import json
from typing import Any

from fstep.run.folder import RunFolder
from fstep.validation.errors import InputError


def read(folder: RunFolder) -> list[dict[str, Any]]:
    """The whole rows."""
    path, rows = folder.path / "metrics.jsonl", []
    for number, line in enumerate(path.read_bytes().split(b"\n")[:-1] if path.is_file() else (), 1):
        try:
            row = json.loads(line)
        except ValueError:
            row = None
        if isinstance(row, dict) and isinstance(row.get("step"), int):
            rows.append(row)
        elif line.strip():
            raise InputError(f"{path}:{number} is not a row of metrics. Remove that line.")
    return rows
