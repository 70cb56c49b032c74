"""Time the preparation of data against `datasets.map`, and a start from the cache.

    python scripts/bench/data.py [--rows 100000 1000000] [--chat-rows 100000] [--tools fstep] [--model NAME]

Each measurement runs in a process of its own, with an empty cache. The clock starts, and the memory's baseline is
taken, once the imports are done and the tokenizer is loaded. Memory is the peak resident size; it needs Linux.
It is that of the reading process, without fstep's workers. To time another commit, put its folder on PYTHONPATH.
"""

import argparse
import json
import multiprocessing
import os
import random
import re
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

WORDS = "the a of to and in river stone quick garden window seven paper number light carry under yellow market".split()  # noqa: SIM905

TOOLS = ("fstep", "fstep, cached", "datasets.map", "datasets.map, ids only")

Work = Callable[[], int]
"""Does what is timed, and returns the number of examples."""


def write_rows(path: Path, form: str, count: int) -> None:
    rng = random.Random(0)
    with path.open("w") as file:
        for number in range(count):
            question = f"Question {number}: {' '.join(rng.choices(WORDS, k=rng.randint(4, 12)))}?"
            answer = f" {' '.join(rng.choices(WORDS, k=rng.randint(4, 16)))}."
            turns = [{"role": "user", "content": question}, {"role": "assistant", "content": answer.lstrip()}]
            row = {"messages": turns} if form == "messages" else {"prompt": question, "completion": answer}
            file.write(json.dumps(row) + "\n")


def with_fstep(path: Path, tokenizer: Any) -> Work:
    from fstep.core.state import Cursor
    from fstep.data import Order, load

    def work() -> int:
        dataset = load(path, tokenizer, context_length=8192)
        order = Order(dataset, 8)
        order.window(Cursor(1, order.steps_per_epoch // 2))
        dataset.summary()
        return len(dataset) if dataset.longest else 0

    return work


def with_datasets(path: Path, tokenizer: Any, mask: bool) -> Work:
    """Batched, in one process, keeping only the new columns. Without `mask` it finds no targets: a lower bound."""
    import datasets

    datasets.disable_progress_bars()

    def encode(batch: dict[str, Any]) -> dict[str, Any]:
        if "messages" in batch:
            ids = tokenizer.apply_chat_template(batch["messages"], return_dict=False)
            if not mask:
                return {"input_ids": ids}
            asked = [messages[:-1] for messages in batch["messages"]]
            prompts = tokenizer.apply_chat_template(asked, add_generation_prompt=True, return_dict=False)
        elif mask:
            prompts, ends = (tokenizer(batch[name], return_attention_mask=False).input_ids for name in batch)
            ids = [[*prompt, *end, tokenizer.eos_token_id] for prompt, end in zip(prompts, ends, strict=True)]
        else:
            texts = [p + c + tokenizer.eos_token for p, c in zip(batch["prompt"], batch["completion"], strict=True)]
            return {"input_ids": tokenizer(texts, return_attention_mask=False).input_ids}
        return {"input_ids": ids, "first_target": [len(prompt) for prompt in prompts]}

    def work() -> int:
        rows = datasets.Dataset.from_json(str(path), cache_dir=str(path.parent / f"datasets-{mask}"))
        return len(rows.map(encode, batched=True, remove_columns=rows.column_names))

    return work


def megabytes(name: str) -> float:
    return int(re.findall(rf"{name}:\s+(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def measure(tool: str, path: Path, model: str) -> tuple[int, float, float]:
    from transformers import AutoTokenizer

    os.environ["FSTEP_CACHE"] = str(path.parent / "fstep")
    tokenizer = AutoTokenizer.from_pretrained(model)
    work = with_fstep(path, tokenizer) if "fstep" in tool else with_datasets(path, tokenizer, "ids only" not in tool)
    baseline = megabytes("VmRSS")
    start = time.perf_counter()
    examples = work()
    return examples, time.perf_counter() - start, megabytes("VmHWM") - baseline


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", type=int, nargs="*", default=[100_000, 1_000_000], help="prompt/completion rows")
    parser.add_argument("--chat-rows", type=int, nargs="*", help="messages rows (default: the first of --rows)")
    parser.add_argument("--tools", nargs="+", choices=TOOLS, default=TOOLS)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="whose tokenizer to use")
    arguments = parser.parse_args()
    chat_rows = arguments.rows[:1] if arguments.chat_rows is None else arguments.chat_rows
    print("| form | rows | tool | seconds | µs a row | MB above the imports |\n|---|---|---|---|---|---|")
    for form, count in [("strings", n) for n in arguments.rows] + [("messages", n) for n in chat_rows]:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "rows.jsonl")
            write_rows(path, form, count)
            for tool in arguments.tools:
                with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                    examples, seconds, memory = process.submit(measure, tool, path, arguments.model).result()
                assert examples == count, f"{tool} made {examples} examples of {count} rows"
                figures = f"{seconds:.2f} | {seconds / count * 1e6:.1f} | {memory:.0f}"
                print(f"| {form} | {count:,} | {tool} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
