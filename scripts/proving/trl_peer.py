"""TRL's side of each work, through the benchmark's own peer."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import peer

from proving.jobs import Result
from proving.speed import TIMED, WARM, summary


def timed(folder: Path, name: str, settings: dict[str, Any]) -> Iterator[Result]:
    job = json.loads((folder / name / "work.json").read_text())
    (output := folder / name / f"trl-{len(list((folder / name).iterdir()))}").mkdir()
    job["config"] |= {"output": str(output), "train": job["config"]["train"] | {"steps": WARM + TIMED}}
    job["rows"] = job["rows"][: (WARM + TIMED) * job["config"]["train"]["batch_size"]]
    peer.train(job | {"settings": settings | {"disable_tqdm": True}, "samples": str(folder / name / "samples.jsonl")})
    yield {"work": name, **summary([json.loads(line) for line in (output / "metrics.jsonl").read_text().splitlines()])}
