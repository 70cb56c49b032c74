"""How long the command takes to show its help, to refuse a config, and to reach a first step and a resume's.

Each figure is the least of several rounds, in a new process with the model and the tokens already cached. Other
checkouts take turns with this one.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
CONFIG = "scripts/configs/demo.toml"
READY = "run "
"""How the last line before the first step begins."""


def seconds(checkout: Path, arguments: list[str], status: int = 0) -> tuple[float, float]:
    """Until the command is ready to train, and until it has exited."""
    environment = os.environ | {"PYTHONPATH": str(checkout), "HF_HUB_OFFLINE": "1"}
    command, lines, ready = [sys.executable, "-m", "fstep", *arguments], [], 0.0
    started = time.perf_counter()
    with subprocess.Popen(
        command, cwd=checkout, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as process:
        for line in process.stdout or ():
            lines.append(line)
            ready = time.perf_counter() - started if line.startswith(READY) else ready
    if process.returncode != status:
        sys.exit(f"fstep {' '.join(arguments)} failed in {checkout}:\n{''.join(lines)}")
    return ready, time.perf_counter() - started


def one_round(checkout: Path, overrides: list[str]) -> Iterator[tuple[str, float]]:
    yield "--help", seconds(checkout, ["--help"])[1]
    yield "a config's first error", seconds(checkout, ["train", CONFIG, "train.epoch=2"], status=2)[1]
    with tempfile.TemporaryDirectory() as scratch:
        # The steps are not timed, so they are made short.
        train = ["train", CONFIG, f"output={scratch}/run", "train.batch_size=1", *overrides]
        yield "to the first step", seconds(checkout, [*train, "--stop-after=1"])[0]
        yield "to a resume's first step", seconds(checkout, [*train, "--stop-after=2"])[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", help=f"of {CONFIG}")
    parser.add_argument("--against", type=Path, action="append", default=[], help="another checkout")
    parser.add_argument("--rounds", type=int, default=2)
    options = parser.parse_args()
    checkouts = [ROOT, *(path.resolve() for path in options.against)]
    times = defaultdict[str, dict[Path, list[float]]](lambda: defaultdict(list))
    for _ in range(options.rounds):
        for checkout in checkouts:
            for name, taken in one_round(checkout, options.overrides):
                times[name][checkout].append(taken)
    print(f"{'seconds':<26}" + "".join(f"{checkout.name:>12}" for checkout in checkouts))
    for name, row in times.items():
        print(f"{name:<26}" + "".join(f"{min(row[checkout]):>12.2f}" for checkout in checkouts))


if __name__ == "__main__":
    main()
