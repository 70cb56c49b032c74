"""Resident memory over 500 steps of ragged lengths, with checkpoints, in the command and in `fstep.train`.

The model is wide enough, and a step long enough, for oneDNN to take the matmuls and keep a kernel for each shape. It
fails if the peak at the end is more than 5% over that at step 100. It needs Linux.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

import ways
from contender import Contender

from fstep.cli.process import quieten_libraries
from fstep.gpu_check import models

STEPS = 500
ROWS = 2
VOCABULARY = 2048
SHOWN = (50, 100, 250, STEPS)
CHECKPOINT_EVERY = 40  # so that the first figure has one too
GROWTH = 1.05
COMMANDS = {"command": ["-m", "fstep", "train"], "train": [ways.__file__, "train"]}


def memory(run: Contender) -> dict[int, tuple[int, int]]:
    """The resident bytes after each of the shown steps, and their peak until then."""
    sizes = {}
    try:
        for step in range(1, STEPS + 1):
            run.step()
            if step in SHOWN:
                sizes[step] = run.memory("VmRSS"), run.memory("VmHWM")
    finally:
        run.end()
    return sizes


def main(arguments: argparse.Namespace, folder: Path) -> int:
    quieten_libraries()
    shape = models.small("dense", simulated=False) | {"vocab_size": VOCABULARY}
    lengths = {"prompt": (8, 160), "completion": (8, 160)}
    config = {
        "model": {"name": models.save(shape, folder / "model")},
        "data": {"path": models.write_rows(folder / "rows.jsonl", ROWS * STEPS, VOCABULARY, **lengths)},
        "train": {"batch_size": ROWS, "steps": 2 * STEPS},  # it is ended before its export
        "checkpoint": {"every": CHECKPOINT_EVERY},
        "execution": {"device": "cpu", "precision": arguments.precision},
    }
    columns = " | ".join(f"step {step}" for step in SHOWN)
    print(f"| resident MB, and their peak | {columns} |", "|---" * (len(SHOWN) + 1) + "|", sep="\n")
    grew = False
    for way in arguments.ways:
        path = folder / f"{way}.json"
        path.write_text(json.dumps(config | {"output": str(folder / way)}))
        sizes = memory(Contender(way, [*COMMANDS[way], str(path)], folder / way))
        cells = " | ".join(f"{now / 1e6:.0f}, {peak / 1e6:.0f}" for now, peak in sizes.values())
        print(f"| {way} | {cells} |", flush=True)
        grew |= sizes[STEPS][1] > GROWTH * sizes[100][1]
    return int(grew)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ways", nargs="+", choices=COMMANDS, default=list(COMMANDS), help="train is fstep.train")
    parser.add_argument("--precision", choices=("fp32", "bf16"), default="bf16")
    with tempfile.TemporaryDirectory(prefix="fstep-bench-") as scratch:
        sys.exit(main(parser.parse_args(), Path(scratch)))
