"""Peak memory over 500 steps of ragged lengths, with checkpoints, for each of the CPU's matmul libraries, and in bf16.

The model is wide enough, and a step long enough, for oneDNN to take the matmuls and keep a kernel for each shape.
"""

import json
import random
import tempfile
from pathlib import Path
from typing import get_args

from contender import Contender
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

from fstep.cli.process import quieten_libraries
from fstep.kernels.matmul import Library

TOKENIZER, STEPS, ROWS, TARGETS = "HuggingFaceTB/SmolLM2-135M-Instruct", 500, 4, 4
SHOWN = (50, 150, 300, STEPS)
WAYS = {library: {"matmul": library} for library in get_args(Library)} | {"bf16": {"precision": "bf16"}}


def main(folder: Path) -> None:
    quieten_libraries()
    tokenizer, generator = AutoTokenizer.from_pretrained(TOKENIZER), random.Random(0)
    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 2, "num_attention_heads": 4}
    for part in (LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), **sizes)), tokenizer):
        part.save_pretrained(folder / "model")
    with (folder / "rows.jsonl").open("w") as stream:
        for _ in range(ROWS * STEPS):
            ids = [generator.randrange(100, 49000) for _ in range(generator.randrange(16, 320))]
            print(json.dumps({"input_ids": ids, "labels": [-100] * (len(ids) - TARGETS) + ids[-TARGETS:]}), file=stream)
    print("| matmul | " + " | ".join(f"peak at step {n}, MB" for n in SHOWN) + " |\n" + "|---" * 5 + "|")
    for name, way in WAYS.items():
        config = {
            "output": str(output := folder / name),
            "model": {"name": str(folder / "model"), "freeze": ["*embed_tokens*", "lm_head*"]},
            "data": {"path": str(folder / "rows.jsonl")},
            "train": {"batch_size": ROWS, "steps": STEPS},
            "execution": {"device": "cpu", **way},
            "log": {"peak_memory": True},
        }
        output.with_suffix(".json").write_text(json.dumps(config))
        (run := Contender(name, ["-m", "fstep", "train", str(output.with_suffix(".json"))], output)).run(STEPS)
        print(f"| {name} | " + " | ".join(f"{run.rows[n - 1]['peak_memory_bytes'] / 1e6:.0f}" for n in SHOWN) + " |")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="fstep-bench-") as scratch:
        main(Path(scratch))
