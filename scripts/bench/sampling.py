"""Sampled tokens a second on a CPU, beside transformers' `generate` and the time to read the weights once.

Each figure is for a whole call, with the prompts' pass and fstep's recording. The two sides take turns, and each
keeps its best round. Every row has a prompt of its own, and no token stops it.
"""

import argparse
import functools
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import peft
import random_models
import torch
import transformers

import fstep
from fstep.cli.process import quieten_libraries
from fstep.hf.config import Precision

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = 32
RANK = 8
TOKENS = {1: 128, 32: 48}  # for each number of rows
DTYPES: dict[Precision, torch.dtype] = {"fp32": torch.float32, "bf16": torch.bfloat16}


def seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def least_seconds(works: Sequence[Callable[[], object]], rounds: int) -> list[float]:
    return [min(times) for times in zip(*([seconds(work) for work in works] for _ in range(rounds)), strict=True)]


def compare(name: str, precision: Precision, lora: bool, rounds: int) -> None:
    adapter = fstep.models.LoraConfig(rank=RANK) if lora else None
    model, params = fstep.models.load(name, device="cpu", precision=precision, lora=adapter)
    peer: Any = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=DTYPES[precision])
    weights = torch.ones(sum(weight.nbytes for weight in peer.parameters()) // 4)
    (read,) = least_seconds([weights.sum], 5)
    del weights
    if lora:
        peer = peft.get_peft_model(peer, peft.LoraConfig(r=RANK, target_modules="all-linear")).eval()

    def ours(prompts: torch.Tensor, tokens: int) -> None:
        fstep.models.sample(model, params, prompts.tolist(), 1, fstep.models.Decoding(tokens), fstep.Key(0))

    def theirs(prompts: torch.Tensor, tokens: int) -> None:
        options = {"do_sample": True, "temperature": 1.0, "top_k": 0, "top_p": 1.0, "eos_token_id": None}
        peer.generate(input_ids=prompts, attention_mask=torch.ones_like(prompts), max_new_tokens=tokens, **options)

    for rows, tokens in TOKENS.items():
        prompts = torch.randint(100, model.info.vocab_size, (rows, PROMPT), generator=fstep.Key(0).generator())
        for side in ours, theirs:
            side(prompts[:, :4], 2)
        mine, peers = least_seconds([functools.partial(side, prompts, tokens) for side in (ours, theirs)], rounds)
        work = f"{precision}{', LoRA' if lora else ''}"
        speeds = f"{rows * tokens / mine:.0f} | {rows * tokens / peers:.0f} | {peers / mine:.2f}"
        print(f"| {work} | {rows} x {tokens} | {speeds} | {1000 * mine / tokens:.1f} | {1000 * read:.1f} |", flush=True)


def hybrid(rounds: int) -> None:
    """How the time to sample from a hybrid grows with the tokens. The two lengths take turns."""
    with tempfile.TemporaryDirectory() as folder:
        base = random_models.save("hybrid", fstep.testing.tiny_model()[0].tokenizer, Path(folder))
        model, params = fstep.models.load(base, device="cpu")

    def sample(tokens: int) -> float:
        decoding = fstep.models.Decoding(tokens)
        return seconds(lambda: fstep.models.sample(model, params, [range(3, 35)], 4, decoding, fstep.Key(0)))

    sample(2)
    times = [(sample(32), sample(320)) for _ in range(rounds)]
    short, long = map(statistics.median, zip(*times, strict=True))
    ratios = sorted(b / a for a, b in times)
    print(f"32 tokens: {short:.2f} s. 320 tokens: {long:.2f} s.")
    print(f"Ratio: {statistics.median(ratios):.1f} ({ratios[0]:.1f} to {ratios[-1]:.1f})")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--hybrid", action="store_true", help="time a random hybrid at two lengths instead")
    arguments = parser.parse_args()
    quieten_libraries()
    if arguments.hybrid:
        hybrid(arguments.rounds)
        return
    print("| work | rows x tokens | fstep, tokens/s | generate | ratio | fstep, ms a step | ms to read the weights |")
    print("|---|---|---|---|---|---|---|")
    for precision in DTYPES:
        compare(arguments.model, precision, False, arguments.rounds)
    compare(arguments.model, "bf16", True, arguments.rounds)


if __name__ == "__main__":
    main()
