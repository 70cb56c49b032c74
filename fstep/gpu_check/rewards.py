"""The reward of the timed works. It can record its samples, so that a peer trains on the same ones."""

import json
import os
from pathlib import Path
from typing import Any

REWARD = f"{__file__}:odd_tokens"


def odd_tokens(completion_ids: list[list[int]], record: str | None = None, **_: Any) -> list[float]:
    """A reward that differs within every group, so that no work can be skipped."""
    if record:
        with Path(record).open("a") as stream:
            stream.write(json.dumps([os.getpid(), completion_ids]) + "\n")
    return [sum(token % 2 for token in ids) / len(ids) for ids in completion_ids]


def recorded(record: str, step: int) -> list[list[int]]:
    """The samples of the run that wrote first. Its variants write to the same file."""
    lines = [json.loads(line) for line in Path(record).read_text().splitlines()]
    samples: list[list[list[int]]] = [ids for process, ids in lines if process == lines[0][0]]
    return samples[step]
