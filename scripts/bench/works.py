"""The works that are timed: for each, fstep's config, the same rows for a peer, and the peers' settings to try."""

import importlib.resources
import json
import runpy
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import episodes
import numpy as np

import fstep
from fstep.gpu_check import rewards

SYSTEM_TOKENS = 500
ANSWER_TOKENS = 8
LONG_TOKENS = 4000
_LEAN = "execution.microbatch_tokens=1024"
_UNSHARED = "execution.packed=false"


class Work(NamedTuple):
    title: str
    config: dict[str, Any]
    rows: list[dict[str, Any]]
    settings: dict[str, dict[str, Any]]
    """The peers', by name."""
    variants: tuple[str, ...] = ()
    """Overrides under which fstep also runs: to hold less memory, to share no prefix, or in fp32."""
    command: tuple[str, ...] = ("-m", "fstep")
    pictures: int = 0
    """The distinct pictures in a step."""


class Task(NamedTuple):
    sft: str
    pairs: str
    tokenizer: Any
    batch: int
    steps: int
    folder: Path
    model: str = ""
    seeing: str = ""
    """The vision-language model."""


def _batches(*sizes: int, **more: Any) -> dict[str, dict[str, Any]]:
    label = "".join(f", {key}" for key in more)
    return {
        f"batch {size}{label}": {"per_device_train_batch_size": size, "gradient_checkpointing": False, **more}
        for size in sizes
    }


PADDED = _batches(4, 8)
SETTINGS = {"default": {}, **_batches(1, 2), **PADDED}
"""Those that any work can be given by name."""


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
    work = _tokens(task, "SFT", _sequences(task)[: task.batch * task.steps])
    return work._replace(variants=(*work.variants, "execution.precision=fp32"))  # whose losses bf16's must follow


def lora(task: Task) -> Work:
    return _tokens(task, "LoRA, rank 8", _sequences(task)[: task.batch * task.steps], lora={"rank": 8})


def qlora(task: Task) -> Work:
    work = lora(task)
    return work._replace(title="QLoRA", config=work.config | {"model": {"quantize": "nf4"}})


def distill(task: Task) -> Work:
    """The model is its own teacher, which costs as much as another of its size."""
    work = lora(task)
    config = work.config | {"objective": {"kind": "distill", "teacher": task.model}}
    return work._replace(title="Distillation, LoRA", config=config)


def long(task: Task) -> Work:
    """Rows of other rows joined together. All their tokens are targets."""
    text = np.concatenate([s.ids for s in _sequences(task)])
    rows = np.resize(text, (task.batch * task.steps, LONG_TOKENS))
    sequences = [fstep.data.Tokens(ids, [1] * LONG_TOKENS) for ids in rows]
    return _tokens(task, f"LoRA, rows of {LONG_TOKENS:,} tokens", sequences, lora={"rank": 8})


def shared(task: Task) -> Work:
    """Other rows, as worked examples, stand before each prompt, and each answer keeps only its last tokens."""
    sequences = _sequences(task)
    prefixed = []
    system = np.concatenate([s.ids for s in reversed(sequences)])[:SYSTEM_TOKENS]
    for s in sequences[: task.batch * task.steps]:
        prompt = np.concatenate([system, s.ids[: s.targets[0]]])
        answer = s.ids[s.targets][-ANSWER_TOKENS:]
        prefixed.append(fstep.data.Tokens([*prompt, *answer], [0] * len(prompt) + [1] * len(answer)))
    return _tokens(task, "SFT, shared prompt", prefixed)._replace(settings=_batches(1, 2), variants=())


def dpo(task: Task) -> Work:
    rows = []
    for example in fstep.data.load(task.pairs, task.tokenizer, kinds=("pair",))[: task.batch * task.steps]:
        chosen, rejected = (side.ids[: side.targets[-1] + 1].tolist() for side in example.sequences)
        start = example.sequences[0].targets[0]
        rows.append({"prompt_ids": chosen[:start], "chosen_ids": chosen[start:], "rejected_ids": rejected[start:]})
    config = {"data": {"path": task.pairs}, "objective": {"kind": "dpo"}, "optimizer": {"lr": 1e-6}}
    return Work("DPO", config, rows, _batches(4, 8) | _batches(8, precompute_ref_log_probs=True), (_UNSHARED,))


def dpo_lora(task: Task) -> Work:
    work = dpo(task)
    config = work.config | {"lora": {"rank": 8}, "optimizer": {"lr": 1e-5}}
    return work._replace(title="DPO, LoRA", config=config, settings=_batches(2) | work.settings, variants=())


def reward(task: Task) -> Work:
    return Work("A reward model", {"data": {"path": task.pairs}, "objective": {"kind": "reward"}}, [], {})


def grpo(task: Task) -> Work:
    prompts = task.batch // 2
    examples = fstep.data.load(task.sft, task.tokenizer, kinds=("prompt",))[: prompts * task.steps]
    reward = {"source": f"{rewards.__file__}:odd_tokens", "options": {"record": str(task.folder / "samples.jsonl")}}
    config = {
        "data": {"path": task.sft},
        "objective": {"kind": "grpo", "rewards": [reward], "group_size": 8, "max_new_tokens": 32},
        "optimizer": {"lr": 1e-6},
        "train": {"batch_size": prompts},
    }
    return Work("GRPO", config, [{"prompt": example.fields["prompt"]} for example in examples], _batches(2, 8))


def agent(task: Task) -> Work:
    """TRL needs a template with tools of its own, so both take Qwen2.5's."""
    work = grpo(task)
    functions = {"tools": "tables_free", "rewards": "last_number"}
    objective = {key: [f"{episodes.__file__}:{name}"] for key, name in functions.items()}
    config = work.config | {
        "model": {"chat_template": str(importlib.resources.files("trl") / "chat_templates/qwen2_5.jinja")},
        "data": {"path": task.sft, "chat": True},
        "objective": {"kind": "grpo", "group_size": episodes.GROUP, "max_new_tokens": 256, **objective},
    }
    rows = [
        row if isinstance(row["prompt"], list) else {"prompt": [{"role": "user", "content": row["prompt"]}]}
        for row in work.rows
    ]
    return Work("GRPO, three turns", config, rows, _batches(2, 8), command=(episodes.__file__,))


def hybrid(task: Task) -> Work:
    work = dpo(task)
    return work._replace(title="DPO, hybrid", settings=_batches(2) | work.settings)


def mixture(task: Task) -> Work:
    return lora(task)._replace(title="LoRA, mixture", settings=_batches(2, 8) | _batches(8, padding_free=True))


def _pictured(task: Task, title: str, kind: str, questions: int) -> Work:
    """Rank 8 on the language model, and frozen towers. No picture comes twice, but for `questions` rows in a row."""
    draw = runpy.run_path(str(Path(__file__).parents[1] / "draw_shapes.py"))["write"]
    rows = []
    for shape in draw(task.folder, "drawn", task.batch * task.steps // questions):
        asked, answer = shape["messages"]
        image = str(task.folder / shape["images"][0])
        for number in range(questions):
            text = f"{asked['content'].removeprefix('<image>')} This is parcel {number + 1}."
            prompt = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": text}]}]
            good, bad = (
                [{"role": "assistant", "content": [{"type": "text", "text": t}]}]
                for t in (answer["content"], "I cannot tell which bin.")
            )
            rows.append(
                {"prompt": prompt, "images": [image]}
                | ({"completion": good} if kind == "sft" else {"chosen": good, "rejected": bad})
            )
    (path := task.folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    config = {
        "model": {"name": task.seeing, "processor": {"do_image_splitting": False}},
        "data": {"path": str(path)},
        "objective": {"kind": kind},
        "lora": {"rank": 8},
    }
    return Work(title, config, rows, _batches(1, 2, 8), pictures=task.batch // questions)


def picture(task: Task) -> Work:
    return _pictured(task, "SFT, a picture a row", "sft", 1)


def questions(task: Task) -> Work:
    return _pictured(task, "SFT, 4 rows a picture", "sft", 4)


def picture_pairs(task: Task) -> Work:
    return _pictured(task, "DPO, pictures", "dpo", 1)


_COMPARED = (sft, lora, dpo, dpo_lora, shared, grpo, agent, hybrid, mixture, picture, questions, picture_pairs)
COMPARED = [work.__name__ for work in _COMPARED]
"""The works that TRL runs too."""
WITH_UNSLOTH = ("sft", "lora", "dpo_lora", "grpo")
WORKS: dict[str, Callable[[Task], Work]] = {work.__name__: work for work in (*_COMPARED, qlora, distill, reward, long)}
