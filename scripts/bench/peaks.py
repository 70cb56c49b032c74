"""Compare the plan of `fstep preview` with the peak of a whole run on the simulated device, for the shipped configs.

Each run loads its model at its real size and takes two steps, for a card of 24 GB. A config with a `data.max_length`
also runs on rows of that length, which share nothing and are all targets. It fails if a plan is over 15% off.
"""

import argparse
import gc
import json
import runpy
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[2]))

from tests import simulator

simulator.install()

from msgspec.structs import replace

from fstep.cli import process
from fstep.cli.preview import Planner
from fstep.run import origin, recipe
from fstep.run.config.sections import RunConfig
from fstep.run.folder import RunFolder
from fstep.run.request import from_file
from tests.simulator import full_size

CARD = 24e9
TOLERANCE = 0.15


def cases(path: Path, overrides: list[str], folder: Path) -> Iterator[tuple[str, RunConfig]]:
    if path.stem == "pictures":
        runpy.run_path("scripts/draw_shapes.py")["write"](folder, "shapes", 12)
        overrides = [*overrides, f"data.path={folder}/shapes.jsonl", "eval=null"]
    if path.stem == "calculator":  # it starts from an earlier run, which has this model's shape
        overrides = ["model.name=HuggingFaceTB/SmolLM2-135M-Instruct", *overrides]
    config = recipe.with_defaults(full_size.stood_in(from_file(str(path), overrides).config, folder))
    yield "its own", config
    if length := config.data.max_length:
        fields = ("chosen", "rejected") if config.objective.kind == "dpo" else ("completion",)
        count = max(1, min(config.train.batch_size, 2**15 // length))
        rows = ({"prompt": f"{n}:", **{key: key[0] * (length - 8) for key in fields}} for n in range(count))
        (rows_path := folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        yield f"{length:,} tokens", replace(config, data=replace(config.data, path=str(rows_path)), eval=None)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--configs", type=Path, nargs="+", default=sorted(Path("scripts/configs").glob("*.toml")))
    parser.add_argument("--steps", type=int, default=2)
    parser.add_argument("overrides", nargs="*", metavar="section.key=value")
    arguments = parser.parse_args()
    worst = 0.0
    process.quieten_libraries()
    print("| config | rows | `microbatch_tokens` | estimate, GB | traced, GB | error |\n" + "|---" * 6 + "|")
    with tempfile.TemporaryDirectory() as folder:
        for path in arguments.configs:
            for rows, config in cases(path, arguments.overrides, Path(folder)):
                plan = Planner(config, origin.open_model(config, RunFolder(Path(config.output))), CARD, 1).plan()
                ran, peak = full_size.traced(config, CARD, arguments.steps)
                gc.collect()
                budget = f"{ran.execution.microbatch_tokens:,}{', recomputing' if ran.execution.recompute else ''}"
                error = plan.estimate.peak / peak - 1
                sizes = f"{plan.estimate.peak / 1e9:.2f} | {peak / 1e9:.2f}"
                print(f"| {path.stem} | {rows} | {budget} | {sizes} | {error:+.0%} |", flush=True)
                # What an agent will write is not known, so its estimate is for a full microbatch, and is only a bound.
                worst = max(worst, -error if config.objective.has_agent else abs(error))
    return int(worst > TOLERANCE)


if __name__ == "__main__":
    sys.exit(main())
