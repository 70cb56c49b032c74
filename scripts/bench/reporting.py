"""The share of a demo step that goes to metrics and logging, with each tracker on.

It trains the demo for a few steps with all the trackers, which write to a temporary folder, and times the calls that
measure, combine, write and send a row. Arguments go to `fstep train`.
"""

import json
import os
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

from fstep.cli import main as cli
from fstep.run import history, metrics
from fstep.run.callbacks import Logger
from fstep.run.config.sections import TRACKERS
from fstep.run.folder import RunFolder
from fstep.run.metrics import Meter
from fstep.run.tracking import Tracked

CONFIG = "scripts/configs/demo.toml"
SECONDS: dict[str, float] = defaultdict(float)


def timed(owner: Any, name: str) -> None:
    original = getattr(owner, name)

    def call(*arguments: Any) -> Any:
        started = time.perf_counter()
        result = original(*arguments)
        SECONDS[arguments[0].name if owner is Tracked else "all"] += time.perf_counter() - started
        return result

    setattr(owner, name, call)


def main(overrides: list[str]) -> int:
    for owner, name in ((Meter, "read"), (metrics, "measured"), (Logger, "__call__"), (Tracked, "log")):
        timed(owner, name)
    with tempfile.TemporaryDirectory() as scratch:
        os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", MLFLOW_DISABLE_TELEMETRY="true")
        os.environ["MLFLOW_TRACKING_URI"] = f"sqlite:///{scratch}/mlflow.db"
        keys = [f"log.trackers={json.dumps(list(TRACKERS))}", "log.peak_memory=true", "log.peak_flops=1e11"]
        if status := cli.main(["train", CONFIG, f"output={scratch}/run", "train.steps=6", *keys, *overrides]):
            return status
        steps = [row["step_seconds"] for row in history.read(RunFolder(Path(scratch, "run")))]
    own = SECONDS["all"] - sum(SECONDS[name] for name in TRACKERS)
    print(f"A step takes {statistics.median(steps):.2f} s, the median of {len(steps)}. Logging adds, on average:")
    rows = {"no tracker": own, **{name: own + SECONDS[name] for name in TRACKERS}, "all three": SECONDS["all"]}
    for name, seconds in rows.items():
        each = seconds / len(steps)
        print(f"  {name:<12}{each * 1000:>7.1f} ms{each / statistics.median(steps):>9.2%}")
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
