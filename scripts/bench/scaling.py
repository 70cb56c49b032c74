"""How a step's time and memory grow with the batch and the pack's length.

It runs `fstep train` on a small random Llama with a real vocabulary, where logits would dwarf everything else if they
were all kept. Every token is a target, and no prefix is shared. SFT takes the fused head, and distillation the
general one.
"""

import json
import random
import statistics
import tempfile
from pathlib import Path

from contender import Contender
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

from fstep.cli.process import quieten_libraries

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
LENGTH = 128
STEPS = 4
SIZES = {"1x": (8, 8 * LENGTH), "10x the batch": (80, 8 * LENGTH), "10x the pack": (80, 80 * LENGTH)}
KINDS = ("sft", "distill")


def start(folder: Path, kind: str, name: str, lengths: list[int], batch: int, budget: int) -> Contender:
    generator = random.Random(0)
    output = folder / f"{kind}, {name}"
    rows = ([generator.randrange(100, 49000) for _ in range(length)] for length in lengths)
    output.with_suffix(".jsonl").write_text("".join(json.dumps({"input_ids": r, "labels": r}) + "\n" for r in rows))
    config = {
        "output": str(output),
        "model": {"name": str(folder / "model")},
        "data": {"path": str(output.with_suffix(".jsonl"))},
        "objective": {"kind": kind, **({"teacher": str(folder / "model")} if kind == "distill" else {})},
        "train": {"batch_size": batch, "steps": STEPS + 1},
        "execution": {"microbatch_tokens": budget, "recompute": False, "device": "cpu"},
    }
    output.with_suffix(".json").write_text(json.dumps(config))
    return Contender(output.name, ["-m", "fstep", "train", str(output.with_suffix(".json"))], output)


def take_turns(runs: list[Contender], steps: int) -> None:
    try:
        for run in runs * steps:
            run.step()
    finally:
        for run in runs:
            run.end()


def main(folder: Path) -> None:
    quieten_libraries()
    tokenizer = AutoTokenizer.from_pretrained(TOKENIZER)
    sizes = {"hidden_size": 64, "intermediate_size": 256, "num_hidden_layers": 4, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), tie_word_embeddings=True, **sizes))
    for part in (model, tokenizer):
        part.save_pretrained(folder / "model")
    print("| case | s a step | over 1x | peak GB | a pack's logits, GB |\n" + "|---" * 5 + "|")
    for kind in KINDS:
        runs = [start(folder, kind, name, [LENGTH] * 80, *size) for name, size in SIZES.items()]
        take_turns(runs, STEPS)
        for run, (_, budget) in zip(runs, SIZES.values(), strict=True):
            seconds, base = (statistics.median(each.seconds[1:]) for each in (run, runs[0]))
            logits = 4 * budget * len(tokenizer)
            print(f"| {run.name} | {seconds:.2f} | {seconds / base:.1f} | {run.peak / 1e9:.2f} | {logits / 1e9:.1f} |")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="fstep-bench-") as scratch:
        main(Path(scratch))
