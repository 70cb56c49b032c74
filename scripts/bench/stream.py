"""What a stream costs: its start, resume and memory as the corpus grows, and its step against a stored one.

    python scripts/bench/stream.py start [--megabytes 20 2000] [--endings .jsonl .jsonl.gz .jsonl.zst] [--rounds 3]
    python scripts/bench/stream.py step [--steps 12] [--rounds 3]

Each run is a process of its own, with an empty cache, and its clock starts once the imports are done. `start` trains a
tiny model with the real tokenizer, so that loading hides nothing. Memory is the resident size; it needs Linux.
"""

import argparse
import gzip
import importlib
import itertools
import json
import logging
import multiprocessing
import os
import random
import re
import shutil
import statistics
import string
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

T = TypeVar("T")
Config = dict[str, Any]


def write_corpus(path: Path, megabytes: float) -> None:
    """Documents of 3 KB on average, from made-up words with Zipf's frequencies."""
    rng = random.Random(0)
    words = ["".join(rng.choices(string.ascii_lowercase, k=rng.randint(2, 8))) for _ in range(20_000)]
    weights = list(itertools.accumulate(1 / rank for rank in range(1, len(words) + 1)))
    paragraphs = [" ".join(rng.choices(words, cum_weights=weights, k=80)) + "." for _ in range(20_000)]
    openers: dict[str, Callable[[], Any]] = {
        ".jsonl": lambda: path.open("wt"),
        ".gz": lambda: gzip.open(path, "wt", compresslevel=1),  # noqa: SIM115
        ".zst": lambda: importlib.import_module("backports.zstd").open(path, "wt"),
    }
    with openers[path.suffix]() as file:
        written = 0
        while written < megabytes * 1e6:
            written += file.write(json.dumps({"text": "\n".join(rng.choices(paragraphs, k=rng.randint(1, 11)))}) + "\n")


def alone(function: Callable[..., T], *arguments: object) -> T:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def resident(name: str = "VmRSS") -> float:
    return int(re.findall(rf"{name}:\s+(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def save_tiny_model(name: str, folder: Path) -> None:
    from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

    tokenizer = AutoTokenizer.from_pretrained(name)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), tie_word_embeddings=True, **sizes)).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def train(config: Config, steps: int) -> tuple[list[float], float]:
    """The seconds to the end of each of so many steps, and the peak memory."""
    from transformers import LlamaForCausalLM  # noqa: F401 - or the run would import it

    import fstep
    from fstep.cli import process
    from fstep.run.api import train

    process.keep_freed_memory()
    process.quieten_libraries()
    logging.getLogger("fstep").setLevel(logging.ERROR)
    ends: list[float] = []

    def watch(info: fstep.StepInfo) -> fstep.Control:
        ends.append(time.perf_counter() - started)
        return fstep.Control(stop=len(ends) == steps)

    with tempfile.TemporaryDirectory() as os.environ["FSTEP_CACHE"]:
        started = time.perf_counter()
        train(config, callbacks=[watch])
    return ends, resident("VmHWM")


def move_to_the_end(config: Config, tokenized_megabytes: float) -> list[float]:
    """Put the run's checkpoint in the epoch's last buffer, as training would. The result is the memory on the way.

    Only the first megabytes are tokenized. The rest are read into buffers, which is all that the position needs.
    """
    import attrs
    import msgspec

    import fstep
    from fstep.data.buffers import Spot, Start
    from fstep.data.stream import Stream
    from fstep.data.windows import Place
    from fstep.run import origin
    from fstep.run.inputs import read_inputs
    from fstep.run.request import from_tree

    request = from_tree(config)
    with tempfile.TemporaryDirectory() as os.environ["FSTEP_CACHE"]:
        stream = read_inputs(request.config, origin.open_model(request.config, request.folder), request).windows
    assert isinstance(stream, Stream)
    memory = []
    place = Place()
    with stream.reading() as read:
        while not place.position or place.position["reports"][0]["rows"] * 3e3 < tokenized_megabytes * 1e6:
            place = read(place)[1]
        memory.append(resident())
    for buffer in itertools.takewhile(lambda each: not each.start.epoch, stream.feeds[0].buffers.from_start(Start())):
        if buffer.rows:
            last = Spot(buffer.start, buffer.digest, 0)
    memory.append(resident("VmHWM"))
    (checkpoint,) = Path(config["output"], "checkpoints").glob("step-*")
    state = fstep.load(checkpoint)
    position = state.progress["stream"] | {"spots": [msgspec.to_builtins(last)]}
    fstep.save(attrs.evolve(state, progress={**state.progress, "stream": position}), checkpoint)
    return memory


def start(arguments: argparse.Namespace, folder: Path) -> None:
    alone(save_tiny_model, arguments.model, folder / "model")
    print("| corpus | first step, s | early resume, s | late resume, s | run, MB | tokenizing, MB | read through, MB |")
    print("|---|---|---|---|---|---|---|")
    for ending, megabytes in itertools.product(arguments.endings, arguments.megabytes):
        write_corpus(path := folder / f"corpus{ending}", megabytes)

        def config(output: str, path: Path = path) -> Config:
            data = {"path": str(path), "stream": True, "max_length": 256}
            model = {"name": str(folder / "model")}
            length = {"steps": 10**6, "batch_size": 4}
            return {"output": str(folder / "runs" / output), "model": model, "data": data, "train": length}

        fresh = [alone(train, config(str(number)), 1) for number in range(arguments.rounds)]
        shutil.copytree(folder / "runs/0", folder / "runs/late")
        memory = alone(move_to_the_end, config("late"), arguments.tokenize)
        resumed = [[alone(train, config(name), 1) for name in ("0", "late")] for _ in range(arguments.rounds)]
        seconds = [statistics.median(ends[0] for ends, _ in runs) for runs in (fresh, *zip(*resumed, strict=True))]
        cells = [*(f"{each:.2f}" for each in seconds), *(f"{each:.0f}" for each in (fresh[0][1], *memory))]
        print(f"| {megabytes:,g} MB, `{ending}` | {' | '.join(cells)} |", flush=True)
        shutil.rmtree(folder / "runs")
        path.unlink()


def step(arguments: argparse.Namespace, folder: Path) -> None:
    """Unshuffled, so both take the same windows. The first step, which waits for a buffer, is left out.

    A chunk lasts about 300 of these steps, so it takes as many for the tokenizing ahead to count in full.
    """
    write_corpus(folder / "corpus.jsonl", 5)
    seconds: dict[bool, list[float]] = {False: [], True: []}
    for number in range(arguments.rounds):
        for streamed in (False, True)[:: (-1) ** number]:
            config = {
                "output": str(folder / "run"),
                "model": {"name": arguments.model},
                "data": {"path": str(folder / "corpus.jsonl"), "stream": streamed, "shuffle": False, "max_length": 256},
                "train": {"steps": 10**6, "batch_size": 4},
            }
            ends, _ = alone(train, config, arguments.steps + 1)
            seconds[streamed].append((ends[-1] - ends[0]) / arguments.steps)
            shutil.rmtree(folder / "run")
    ratios = sorted(streamed / stored for stored, streamed in zip(*seconds.values(), strict=True))
    stored, streamed_step = map(statistics.median, seconds.values())
    print("| stored step, s | streamed step, s | ratio (least to most) |\n|---|---|---|")
    spread = f"{statistics.median(ratios):.3f} ({ratios[0]:.3f} to {ratios[-1]:.3f})"
    print(f"| {stored:.3f} | {streamed_step:.3f} | {spread} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=("start", "step"))
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--megabytes", type=float, nargs="+", default=[20, 2000], help="of text, before compression")
    parser.add_argument("--endings", nargs="+", default=[".jsonl"], choices=(".jsonl", ".jsonl.gz", ".jsonl.zst"))
    parser.add_argument("--tokenize", type=float, default=70, help="the megabytes to tokenize while watching memory")
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        measure = start if options.what == "start" else step
        measure(options, Path(scratch))
