"""The works that compare.py times: for each, fstep's config, the same rows for TRL, and TRL's settings to try."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import fstep

SYSTEM_TOKENS, ANSWER_TOKENS = 500, 8
_LEAN, _UNSHARED = "execution.microbatch_tokens=384", "execution.packed=false"


class Work(NamedTuple):
    title: str
    config: dict[str, Any]
    rows: list[dict[str, Any]]
    settings: dict[str, dict[str, Any]]
    """TRL's, by name."""
    variants: tuple[str, ...] = ()
    """Overrides under which fstep also runs: to hold less memory, or to share no prefix."""


class Task(NamedTuple):
    sft: str
    pairs: str
    tokenizer: Any
    batch: int
    steps: int
    folder: Path


def odd_tokens(completion_ids: list[list[int]], record: str | None = None, **_: Any) -> list[float]:
    """A reward that differs within every group, so that no work can be skipped."""
    if record:
        with Path(record).open("a") as stream:
            stream.write(json.dumps(completion_ids) + "\n")
    return [sum(token % 2 for token in ids) / len(ids) for ids in completion_ids]


def _batches(*sizes: int, **more: Any) -> dict[str, dict[str, Any]]:
    label = "".join(f", {key}" for key in more)
    return {
        f"batch {size}{label}": {"per_device_train_batch_size": size, "gradient_checkpointing": False, **more}
        for size in sizes
    }


PADDED = _batches(4, 8)


def _tokens(task: Task, title: str, sequences: list[fstep.data.Tokens], **sections: Any) -> Work:
    path = task.folder / "rows.jsonl"
    labelled = [{"input_ids": s.ids.tolist(), "labels": np.where(s.weights, s.ids, -100).tolist()} for s in sequences]
    path.write_text("".join(json.dumps(row) + "\n" for row in labelled))
    rows = [{"input_ids": s.ids.tolist(), "completion_mask": (s.weights > 0).astype(int).tolist()} for s in sequences]
    config = {"data": {"path": str(path)}, "objective": {"kind": "sft"}, **sections}
    return Work(title, config, rows, _batches(1, 2) | _batches(2, 8, padding_free=True), (_LEAN,))


def _sequences(task: Task) -> list[fstep.data.Tokens]:
    examples = fstep.data.load(task.sft, task.tokenizer, kinds=("sequence",))
    return [example.sequences[0] for example in examples[: task.batch * task.steps + SYSTEM_TOKENS]]


def sft(task: Task) -> Work:
    return _tokens(task, "SFT", _sequences(task)[: task.batch * task.steps])


def lora(task: Task) -> Work:
    return _tokens(task, "LoRA, rank 8", _sequences(task)[: task.batch * task.steps], lora={"rank": 8})


def shared(task: Task) -> Work:
    """Other rows, as worked examples, stand before each prompt, and each answer keeps only its last tokens."""
    sequences, found = _sequences(task), []
    system = np.concatenate([s.ids for s in reversed(sequences)])[:SYSTEM_TOKENS]
    for s in sequences[: task.batch * task.steps]:
        prompt, answer = np.concatenate([system, s.ids[: s.targets[0]]]), s.ids[s.targets][-ANSWER_TOKENS:]
        found.append(fstep.data.Tokens([*prompt, *answer], [0] * len(prompt) + [1] * len(answer)))
    settings = _batches(1, 2)
    return _tokens(task, "SFT, shared prompt", found)._replace(settings=settings, variants=())


def dpo(task: Task) -> Work:
    rows = []
    for example in fstep.data.load(task.pairs, task.tokenizer, kinds=("pair",))[: task.batch * task.steps]:
        chosen, rejected = (side.ids[: side.targets[-1] + 1].tolist() for side in example.sequences)
        start = example.sequences[0].targets[0]
        rows.append({"prompt_ids": chosen[:start], "chosen_ids": chosen[start:], "rejected_ids": rejected[start:]})
    config = {"data": {"path": task.pairs}, "objective": {"kind": "dpo"}, "optimizer": {"lr": 1e-6}}
    return Work("DPO", config, rows, _batches(4, 8) | _batches(8, precompute_ref_log_probs=True), (_UNSHARED,))


def grpo(task: Task) -> Work:
    prompts = task.batch // 2
    examples = fstep.data.load(task.sft, task.tokenizer, kinds=("prompt",))[: prompts * task.steps]
    reward = {"source": f"{__file__}:odd_tokens", "options": {"record": str(task.folder / "samples.jsonl")}}
    config = {
        "data": {"path": task.sft},
        "objective": {"kind": "grpo", "rewards": [reward], "group_size": 8, "max_new_tokens": 32},
        "optimizer": {"lr": 1e-6},
        "train": {"batch_size": prompts},
    }
    return Work("GRPO", config, [{"prompt": example.fields["prompt"]} for example in examples], _batches(2, 8))


def hybrid(task: Task) -> Work:
    work = dpo(task)
    return work._replace(title="DPO, hybrid", settings=_batches(2) | work.settings)


def mixture(task: Task) -> Work:
    return lora(task)._replace(title="LoRA, mixture", settings=_batches(2, 8) | _batches(8, padding_free=True))


WORKS: dict[str, Callable[[Task], Work]] = {
    work.__name__: work for work in (sft, lora, dpo, shared, grpo, hybrid, mixture)
}
