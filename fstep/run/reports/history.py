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


def losses(folder: RunFolder, step: int) -> dict[int, float | None]:
    """Each step's loss, in a run that must have reached `step`."""
    found = {row["step"]: row.get("loss") for row in read(folder) if row["step"]}
    if step not in found:
        reached = f"Its log ends at step {max(found)}. Choose an earlier one." if found else "Train it first."
        raise InputError(f"{folder.path} never reached step {step}. {reached}")
    return found
