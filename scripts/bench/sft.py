"""Seconds an SFT step for `fstep train` and for TRL, side by side: same model, token ids, fp32, AdamW and clipping.

Each contender runs in its own process, in turn, and each process's first step is left out. It fails if any loss
differs from fstep's by more than 1e-3.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

BATCH, LR = 8, 2e-5


def run_trl(arguments: argparse.Namespace) -> None:
    import torch
    from datasets import Dataset
    from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback
    from trl import SFTConfig, SFTTrainer

    import fstep

    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    examples = fstep.data.load(arguments.data, tokenizer, kinds=("sequence",))[: BATCH * arguments.steps]
    rows = [
        {"input_ids": s.ids.tolist(), "completion_mask": (s.weights > 0).astype(int).tolist()}
        for (s,) in (example.sequences for example in examples)
    ]
    seconds = []

    class Clock(TrainerCallback):  # type: ignore[misc]
        def on_step_begin(self, *_: Any, **__: Any) -> None:
            self.started = time.perf_counter()

        def on_step_end(self, *_: Any, **__: Any) -> None:
            seconds.append(time.perf_counter() - self.started)

    config = SFTConfig(
        arguments.output,
        per_device_train_batch_size=arguments.as_trl,
        gradient_accumulation_steps=BATCH // arguments.as_trl,
        gradient_checkpointing=False,
        bf16=False,
        use_cpu=True,
        learning_rate=LR,
        lr_scheduler_type="constant",
        max_steps=arguments.steps,
        max_length=None,
        completion_only_loss=True,
        train_sampling_strategy="sequential",
        logging_steps=1,
        save_strategy="no",
        report_to=[],
    )
    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
    trainer = SFTTrainer(model, config, None, Dataset.from_list(rows), processing_class=tokenizer, callbacks=[Clock()])
    trainer.train()
    losses = [row["loss"] for row in trainer.state.log_history if "loss" in row]
    lines = [json.dumps({"loss": loss, "step_seconds": s}) for loss, s in zip(losses, seconds, strict=True)]
    Path(arguments.output, "metrics.jsonl").write_text("\n".join(lines))


def measure(arguments: argparse.Namespace, batch: int | None) -> tuple[list[dict[str, float]], float]:
    """The metrics and the peak memory in GB of one process: fstep's, or TRL's at this batch size."""
    with tempfile.TemporaryDirectory() as folder:
        output, recipe = f"{folder}/run", Path(folder, "config.json")
        config = {
            "output": output,
            "model": {"name": arguments.model},
            "data": {"path": arguments.data, "shuffle": False},
            "optimizer": {"lr": LR, "schedule": "constant"},
            "train": {"batch_size": BATCH, "steps": arguments.steps},
            "execution": {"precision": "fp32", "device": "cpu"},
        }
        recipe.write_text(json.dumps(config))
        command = [__file__, *sys.argv[1:], f"--as-trl={batch}", f"--output={output}"]
        with Path(folder, "log").open("w+") as log:
            command = command if batch else ["-m", "fstep", "train", str(recipe)]
            process = subprocess.Popen([sys.executable, *command], stdout=log, stderr=log)
            _, status, usage = os.wait4(process.pid, 0)
        if status:
            sys.exit(Path(folder, "log").read_text())
        lines = Path(output, "metrics.jsonl").read_text().splitlines()
        return [json.loads(line) for line in lines], usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9


def compare(arguments: argparse.Namespace) -> int:
    contenders = {"fstep": None} | {f"TRL, {size} x {BATCH // size}": size for size in arguments.trl_batches}
    runs: dict[str, list[tuple[list[dict[str, float]], float]]] = {name: [] for name in contenders}
    for _ in range(arguments.rounds):
        for name, batch in contenders.items():
            runs[name].append(measure(arguments, batch))
    losses = [row["loss"] for row in runs["fstep"][0][0]]
    times = {name: [row["step_seconds"] for rows, _ in found for row in rows[1:]] for name, found in runs.items()}
    print(
        "| contender | median s a step | range | over fstep's | peak GB | largest loss difference |\n"
        + "|---" * 6
        + "|"
    )
    worst = 0.0
    for name, found in runs.items():
        gap = max(abs(row["loss"] - loss) for rows, _ in found for row, loss in zip(rows, losses, strict=True))
        worst, median = max(worst, gap), statistics.median(times[name])
        print(
            f"| {name} | {median:.1f} | {min(times[name]):.1f} to {max(times[name]):.1f} "
            f"| {median / statistics.median(times['fstep']):.2f} | {max(peak for _, peak in found):.1f} | {gap:.0e} |"
        )
    return int(worst > 1e-3)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default="scripts/data/bookings.jsonl")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--trl-batches", type=int, nargs="+", default=[1, 2], help="TRL's examples a forward pass")
    parser.add_argument("--as-trl", type=int, help=argparse.SUPPRESS)
    parser.add_argument("--output", help=argparse.SUPPRESS)
    parsed = parser.parse_args()
    if parsed.as_trl:
        run_trl(parsed)
    else:
        sys.exit(compare(parsed))
