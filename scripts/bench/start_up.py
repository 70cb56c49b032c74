"""The time that each command takes outside its steps: starting, the last save, the export, its check and the exit.

Each figure is the least of the rounds, in a new process with the model already downloaded. Other checkouts take turns
with this one. The run has one step of one row, and the time that its metrics give for that step is left out.
"""

import argparse
import compileall
import json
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
    """Until Python, given these arguments, is ready to train, and until it has exited."""
    environment = os.environ | {"PYTHONPATH": str(checkout), "HF_HUB_OFFLINE": "1"}
    command = [sys.executable, *arguments]
    lines = []
    ready = 0.0
    started = time.perf_counter()
    with subprocess.Popen(
        command, cwd=checkout, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as process:
        for line in process.stdout or ():
            lines.append(line)
            ready = time.perf_counter() - started if line.startswith(READY) else ready
    if process.returncode != status:
        sys.exit(f"python {' '.join(arguments)} failed in {checkout}:\n{''.join(lines)}")
    return ready, time.perf_counter() - started


def in_steps(run: Path) -> float:
    rows = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    return float(sum(row.get("step_seconds", 0) for row in rows))


def one_round(checkout: Path, overrides: list[str], everything: bool) -> Iterator[tuple[str, float]]:
    def fstep(*arguments: str, status: int = 0) -> tuple[float, float]:
        return seconds(checkout, ["-m", "fstep", *arguments], status)

    yield "--help", fstep("--help")[1]
    yield "a config's first error", fstep("train", CONFIG, "train.epoch=2", status=2)[1]
    for name, keys in (("SFT", []), ("LoRA", ["lora.rank=8"])):
        with tempfile.TemporaryDirectory() as scratch:
            run = Path(scratch, "run")
            train = ["train", CONFIG, f"output={run}", "train.batch_size=1", "train.epochs=null", *keys, *overrides]
            ready, whole = fstep(*train, "train.steps=1")
            yield f"{name}: to the first step", ready
            yield f"{name}: train, outside its steps", whole - in_steps(run)
            if not everything:
                continue
            yield f"{name}: export", fstep("export", str(run), f"{scratch}/export")[1]
            yield f"{name}: generate one token", fstep("generate", str(run), "Hello", "--max-new-tokens=1")[1]
            rows = Path(scratch, "rows.jsonl")
            rows.write_text('{"prompt": "Hello", "completion": " there"}\n')
            yield f"{name}: eval of one row", fstep("eval", str(run), f"eval.path={rows}")[1]
            config = json.loads((run / "config.json").read_text()) | {"output": f"{scratch}/program"}
            whole = seconds(checkout, ["-c", f"import fstep; fstep.train({config!r})"])[1]
            yield f"{name}: fstep.train, outside its steps", whole - in_steps(Path(config["output"]))
            yield f"{name}: to a resume's first step", fstep(*train, "train.steps=3", "--stop-after=2")[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", help=f"of {CONFIG}")
    parser.add_argument("--against", type=Path, action="append", default=[], help="another checkout")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--all", action="store_true", help="also export, generate, eval, fstep.train and a resume")
    options = parser.parse_args()
    checkouts = [ROOT, *(path.resolve() for path in options.against)]
    for checkout in checkouts:  # as an installation does
        for package in ("fstep", "objectives", "parallel"):
            compileall.compile_dir(checkout / package, quiet=1)
    times = defaultdict[str, dict[Path, list[float]]](lambda: defaultdict(list))
    for _ in range(options.rounds):
        for checkout in checkouts:
            for name, taken in one_round(checkout, options.overrides, options.all):
                times[name][checkout].append(taken)
    print(f"{'seconds':<40}" + "".join(f"{checkout.name:>12}" for checkout in checkouts))
    for name, row in times.items():
        print(f"{name:<40}" + "".join(f"{min(row[checkout]):>12.2f}" for checkout in checkouts))


if __name__ == "__main__":
    main()
