"""`fstep eval --tasks` beside lm-evaluation-harness's `hf` backend, on a local multiple-choice task with five shots.

The questions are instructions, and the choices are one's own answer and three others. Both sides run as commands, in
one precision, and their start-up counts. The peer's time is that of its best batch size.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import yaml

BOOKINGS = Path(__file__).parents[1] / "data/bookings.jsonl"
SHOTS = 5
DTYPES = {"fp32": "float32", "bf16": "bfloat16"}


def write_task(arguments: argparse.Namespace, folder: Path) -> Path:
    if arguments.rows:
        pairs = [
            (f"{r['instruction']} {r['input']}".strip(), r["output"]) for r in json.loads(arguments.rows.read_text())
        ]
    else:
        chats = [json.loads(line)["messages"] for line in BOOKINGS.read_text().splitlines()]
        pairs = [(chat[-2]["content"], chat[-1]["content"]) for chat in chats]
    draw = random.Random(0)
    rows = []
    for number, (question, answer) in enumerate(pairs[: 4 * SHOTS + arguments.questions]):
        choices = [other for _, other in draw.sample(pairs, 3)]
        choices.insert(number % 4, answer)
        rows.append({"question": question, "choices": choices, "label": number % 4})
    files = {"train": rows[: 4 * SHOTS], "test": rows[4 * SHOTS :]}
    for split, part in files.items():
        (folder / f"{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in part))
    task = {
        "task": "choose",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {split: str(folder / f"{split}.jsonl") for split in files}},
        "test_split": "test",
        "fewshot_split": "train",
        "fewshot_config": {"sampler": arguments.sampler},
        "num_fewshot": SHOTS,
        "output_type": "multiple_choice",
        "doc_to_text": "Question: {{question}}\nAnswer:",
        "doc_to_choice": "choices",
        "doc_to_target": "label",
        "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}],
    }
    (folder / "choose.yaml").write_text(yaml.safe_dump(task))
    return folder / "choose.yaml"


def timed(folder: Path, *arguments: Any) -> tuple[float, str]:
    offline = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_CACHE": str(folder / "cache"), "HF_HUB_DISABLE_TELEMETRY": "1"}
    started = time.perf_counter()
    command = [sys.executable, "-m", *map(str, arguments)]
    done = subprocess.run(command, env=os.environ | offline, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr[-3000:])
    return time.perf_counter() - started, done.stdout


def main(arguments: argparse.Namespace) -> None:
    print("| contender | s | over fstep's | acc | acc_norm |", "|---" * 5 + "|", sep="\n")
    with tempfile.TemporaryDirectory(prefix="fstep-bench-") as scratch:
        folder = Path(scratch)
        task = write_task(arguments, folder)
        precision = f"execution.precision={arguments.precision}"
        ours, printed = timed(folder, "fstep", "eval", arguments.model, precision, "--tasks", task)
        row = json.loads(printed)
        print(f"| fstep | {ours:.0f} | | {row['choose/acc']:.3f} | {row['choose/acc_norm']:.3f} |", flush=True)
        for batch in arguments.batches:
            model = f"pretrained={arguments.model},dtype={DTYPES[arguments.precision]}"
            options = "--device", "cpu", "--batch_size", batch, "--output_path", folder / str(batch)
            seconds, _ = timed(folder, "lm_eval", "--model", "hf", "--model_args", model, "--tasks", task, *options)
            row = json.loads(next((folder / str(batch)).rglob("results*.json")).read_text())["results"]["choose"]
            figures = f"{seconds:.0f} | {seconds / ours:.1f} | {row['acc,none']:.3f} | {row['acc_norm,none']:.3f}"
            print(f"| hf, batch {batch} | {figures} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="it must be on this machine")
    parser.add_argument("--rows", type=Path, help="a JSON list in Alpaca's form (default: the sample bookings)")
    parser.add_argument("--questions", type=int, default=100)
    parser.add_argument("--sampler", choices=("first_n", "default"), default="default", help="default: random shots")
    parser.add_argument("--precision", choices=DTYPES, default="bf16")
    parser.add_argument("--batches", nargs="+", type=int, default=[1, 8])
    main(parser.parse_args())
