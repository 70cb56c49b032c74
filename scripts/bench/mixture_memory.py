"""The host memory that loading and exporting a mixture need for a while, in layers. It needs Linux.

    python scripts/bench/mixture_memory.py [--layers 16] [--cases full adapter nf4]

The model is a random Qwen3-MoE in bf16, and a layer is counted in fp32, as it trains. A figure is the peak of the
process's anonymous memory, less what it holds afterwards: pages of mapped files do not count, since the system can drop
them. Loading is measured up to the probe, and its weights go to the meta device, as if to a GPU or to other ranks.
"""

import argparse
import gc
import os
import re
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from unittest import mock

import random_models
import torch
from transformers import AutoConfig, AutoModelForCausalLM

import fstep
from fstep.models import LoraConfig, probe
from fstep.models.weights import Placement

CASES: dict[str, dict[str, Any]] = {
    "full": {},
    "adapter": {"lora": LoraConfig(rank=4)},
    "nf4": {"lora": LoraConfig(rank=4), "quantize": "nf4"},
}
OPTIONS: dict[str, Any] = {"device": "cpu", "precision": "bf16", "packed": False}


def anonymous() -> int:
    (kilobytes,) = re.findall(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())
    return 1024 * int(kilobytes)


@contextmanager
def excess(results: list[int]) -> Iterator[None]:
    """Append to `results` by how many bytes the memory's peak exceeded what is held at the end."""
    peak = 0
    done = threading.Event()

    def watch() -> None:
        nonlocal peak
        while not done.is_set():
            peak = max(peak, anonymous())
            time.sleep(0.001)

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield
    finally:
        done.set()
        watcher.join()
    gc.collect()
    results.append(peak - anonymous())


def load_to_meta(base: str, options: dict[str, Any]) -> None:
    """Load up to the probe. Each weight is copied as it would be for a device, and then dropped."""
    piece = Placement.piece
    with (
        mock.patch.object(Placement, "piece", lambda *arguments: piece(*arguments).to("meta")),
        mock.patch.object(probe, "find_capabilities", side_effect=StopIteration),
        suppress(StopIteration),
    ):
        fstep.models.load(base, **options, **OPTIONS)


def measure(case: str, base: str, layer_bytes: int) -> None:
    results: list[int] = []
    with excess(results):
        load_to_meta(base, CASES[case])
    model, params = fstep.models.load(base, **CASES[case], **OPTIONS)
    with tempfile.TemporaryDirectory(prefix="fstep-bench-") as folder, excess(results):
        fstep.models.export(model, params, Path(folder, "export"), merge=True)
    print(f"| {case} | {results[0] / layer_bytes:.1f} | {results[1] / layer_bytes:.1f} |", flush=True)


def save(layers: int, folder: str) -> int:
    """Write the model, and return the bytes of one layer in fp32."""
    tokenizer = fstep.testing.tiny_model()[0].tokenizer
    shape = random_models.SHAPES["mixture"] | {"num_hidden_layers": layers, "num_experts": 32}
    sizes = {"hidden_size": 512, "num_attention_heads": 8, "num_key_value_heads": 2, "vocab_size": len(tokenizer)}
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**shape, **sizes), dtype=torch.bfloat16)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return 4 * sum(weight.numel() for weight in model.model.layers[0].parameters())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=16)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--measure", nargs=2, metavar=("MODEL", "LAYER_BYTES"), help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.measure:
        base, layer_bytes = arguments.measure
        for case in arguments.cases:
            measure(case, base, int(layer_bytes))
        return
    with tempfile.TemporaryDirectory(prefix="fstep-bench-") as base:
        layer_bytes = save(arguments.layers, base)
        print(f"{arguments.layers} layers of {layer_bytes / 1e6:.0f} MB in fp32\n")
        print("| case | loading | exporting, merged |\n|---|---|---|", flush=True)
        # glibc then returns each tensor's memory as it is freed. It reads the setting when a process starts.
        environment = os.environ | {"MALLOC_MMAP_THRESHOLD_": "65536"}
        command = [sys.executable, __file__, "--measure", base, str(layer_bytes), "--cases", *arguments.cases]
        subprocess.run(command, env=environment, check=True)


if __name__ == "__main__":
    main()
