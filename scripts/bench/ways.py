"""`ways.py WAY CONFIG` uses fstep from Python, as a user's program would, and logs each step as `fstep train` does.

`train` is `fstep.train`, and `loop` is a user's own loop. In `eval`, `export` and `generate`, a step is one such call.
It leaves the allocator and oneDNN's caches as they are, which the command does not.
"""

import json
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import episodes

import fstep
from fstep.data.batch import Forest
from fstep.models import Model
from fstep.objectives.config import BUILT_IN

PROMPT = "Count to a thousand: 1, 2, 3, 4,"
NEW_TOKENS = 64

Config = dict[str, Any]
Steps = Iterator[dict[str, int]]
"""It prepares and yields once, and then yields each step's counts."""


def counts(batches: Sequence[Forest]) -> dict[str, int]:
    return {
        "computed_tokens": sum(len(batch.computed.tokens) for batch in batches),
        "target_tokens": sum(len(batch.targets) for batch in batches),
    }


def read(config: Config, model: Model) -> fstep.data.Dataset:
    kinds = BUILT_IN[config["objective"]["kind"]].data_kinds
    return fstep.data.load(config["data"]["path"], model.tokenizer, kinds=kinds, chat=config["data"].get("chat", False))


def _load(config: Config) -> tuple[Model, fstep.Params]:
    lora = fstep.models.LoraConfig(**config["lora"]) if "lora" in config else None
    head = BUILT_IN[config["objective"]["kind"]].head
    options = config["model"] | config["execution"]
    if "processor" in options:
        options["pictures"] = True
    return fstep.models.load(lora=lora, head=head, **options)


def _objective(config: Config, model: Model, params: fstep.Params) -> fstep.objectives.Objective:
    keys = dict(config["objective"])
    match keys.pop("kind"):
        case "dpo":
            return fstep.objectives.dpo(model, params)
        case "distill":
            teacher = fstep.models.load(keys["teacher"], freeze=["*"], **config["execution"])
            return fstep.objectives.distill(model, *teacher)
        case "grpo":
            keys |= {"rewards": [episodes.last_number], "tools": [episodes.tables_free]}
            return fstep.objectives.grpo(model, **keys)
        case "reward":
            return fstep.objectives.reward(model)
    return fstep.objectives.sft(model)


def loop(config: Config) -> Steps:
    model, params = _load(config)
    objective = _objective(config, model, params)
    order = fstep.data.Order(read(config, model), config["train"]["batch_size"], shuffle=False)
    state = fstep.init(params, fstep.optim.AdamW(config["optimizer"]["lr"]), clip_norm=1.0)
    step = fstep.accumulate(objective, donate=True)
    del params
    yield {}
    for _ in range(config["train"]["steps"]):
        window, cursor = order.window(state.cursor)
        (examples,) = objective.prepare(state.params, window, state.key.fold("prepare"))
        batches = model.microbatches(examples)
        state, _ = step(state, batches, cursor=cursor)
        yield counts(batches)


def evaluate(config: Config) -> Steps:
    model, params = _load(config)
    examples = read(config, model)
    state = fstep.init(params, fstep.optim.SGD(0.0))
    step = fstep.accumulate(_objective(config, model, params))
    yield {}
    for _ in range(config["train"]["steps"]):
        step.evaluate(state, model.microbatches(examples))
        yield {}


def export(config: Config) -> Steps:
    model, params = _load(config)
    yield {}
    for number in range(config["train"]["steps"]):
        folder = Path(config["output"], f"export-{number}")
        fstep.models.export(model, params, folder, dtype=config["execution"]["precision"], merge=True)
        yield {}


def generate(config: Config) -> Steps:
    model, params = _load(config)
    prompts = [model.tokenizer.encode(PROMPT)]
    yield {}
    for _ in range(config["train"]["steps"]):
        fstep.models.sample(model, params, prompts, 1, fstep.models.Decoding(NEW_TOKENS, temperature=0), fstep.Key(0))
        yield {}


def _log(steps: Steps, output: Path) -> None:
    output.mkdir()
    next(steps)
    started = time.perf_counter()
    for row in steps:
        with (output / "metrics.jsonl").open("a") as stream:
            print(json.dumps({**row, "step_seconds": time.perf_counter() - started}), file=stream)
        started = time.perf_counter()


def main(way: str, path: str) -> None:
    config = json.loads(Path(path).read_text())
    with episodes.scripted() if "tools" in config.get("objective", {}) else nullcontext():
        if way == "train":
            fstep.train(config)
        else:
            steps = {"loop": loop, "eval": evaluate, "export": export, "generate": generate}[way]
            _log(steps(config), Path(config["output"]))


if __name__ == "__main__":
    main(*sys.argv[1:])
