"""The peak memory of one epoch, by the number of distinct pictures. It needs Linux.

    python scripts/bench/picture_memory.py [--pictures 1000 10000]

The model is a tiny LLaVA that takes pictures of 224 pixels, so that keeping them, at 0.6 MB each, would show.
"""

import argparse
import json
import os
import runpy
import sys
import tempfile
from pathlib import Path

from contender import Contender

SCRIPTS = Path(__file__).parents[1]
BATCH = 50


def main(counts: list[int]) -> None:
    sys.path.append(str(SCRIPTS.parent))
    from tests.sweeps import seeing

    square = {"height": 224, "width": 224}
    own = {"patch_size": 56, "num_additional_image_tokens": 1, "vision_feature_select_strategy": "default"}
    sizes = {"vision_config": {"image_size": 224, "patch_size": 56}}, {"size": square, "crop_size": square}, own
    print("| pictures | peak GB | start-up s | token cache MB |\n|---|---|---|---|")
    for count in counts:
        with tempfile.TemporaryDirectory(prefix="fstep-bench-") as name:
            folder = Path(name)
            os.environ["FSTEP_CACHE"] = str(folder / "cache")
            seeing.save("llava", folder / "model", sizes=sizes)
            runpy.run_path(str(SCRIPTS / "draw_shapes.py"))["write"](folder, "rows", count)
            config = {
                "output": str(folder / "run"),
                "model": {"name": str(folder / "model")},
                "data": {"path": str(folder / "rows.jsonl")},
                "train": {"batch_size": BATCH, "epochs": 2},
            }
            (folder / "config.json").write_text(json.dumps(config))
            run = Contender("fstep", ["-m", "fstep", "train", str(folder / "config.json")], folder / "run")
            try:
                for _ in range(count // BATCH):
                    run.step()
            finally:
                run.end()
            stored = sum(file.stat().st_size for file in (folder / "cache").rglob("*") if file.is_file())
            print(f"| {count:,} | {run.peak / 1e9:.2f} | {run.start_up:.0f} | {stored / 1e6:.1f} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--pictures", type=int, nargs="+", default=[1_000, 10_000], help=f"multiples of {BATCH}")
    main(parser.parse_args().pictures)
