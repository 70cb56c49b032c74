"""Convert a config or a command line of TRL."""

import re
from typing import Any

from fstep.convert import corpora, methods, training
from fstep.convert.draft import Draft

_SHORT = {"learning_rate": 1e-6, "max_length": 1024, "beta": 0.1}
_SAMPLED = {"learning_rate": 1e-6, "max_completion_length": 512}
METHOD_DEFAULTS: dict[str, dict[str, Any]] = {
    "sft": {"learning_rate": 2e-5, "max_length": 1024},
    "dpo": _SHORT,
    "kto": _SHORT | {"train_sampling_strategy": "sequential"},
    "orpo": _SHORT,
    "cpo": _SHORT | {"cpo_alpha": 1.0},
    "reward": {"learning_rate": 1e-4, "max_length": 1024},
    "grpo": _SAMPLED | {"num_generations": 8, "loss_type": "dapo"},
    "rloo": _SAMPLED | {"num_generations": 2, "loss_type": "grpo", "beta": 0.05},
    "gkd": {"learning_rate": 2e-5, "max_completion_length": 128, "lmbda": 0.5, "beta": 0.5, "temperature": 0.9},
    "distillation": _SAMPLED | {"lmbda": 1.0, "beta": 1.0},
}
_DEFAULTS = {"lora_r": 16, "lora_alpha": 32, "lora_dropout": 0.05, "dataset_test_split": "test"}
_ALIASES = {
    "max_length": "max_seq_length",
    "max_completion_length": "max_new_tokens",
    "eval_strategy": "evaluation_strategy",
    "dataset_streaming": "streaming",
}
_MARKS = {
    "grpo": "reward_funcs reward_model_name_or_path num_generations",
    "distillation": "teacher_model_name_or_path",
    "kto": "desirable_weight undesirable_weight",
    "reward": "center_rewards_coefficient",
    "dpo": "beta",
}
"""The keys that give a method away, where neither a command nor the file's name does."""
_LACKING = ("online", "nash", "xpo", "bco", "prm", "tpo", "gold", "sdft", "sdpo", "ssd")
"""The first words of the names of TRL's scripts for methods that fstep lacks."""
_SCRIPTS = {"gspo": "grpo", "mpo": "dpo"}


def convert(draft: Draft) -> None:
    draft.aliases = _ALIASES
    method = _method(draft)
    draft.defaults = training.DEFAULTS | _DEFAULTS | METHOD_DEFAULTS.get(method, {})
    training.batch(draft, training.replicas(draft))
    methods.choose(draft, method, "")
    draft.put("model.name", draft.need("model_name_or_path", str), "model_name_or_path")
    if draft.get("use_peft", bool):
        targets = draft.words("lora_target_modules") + draft.words("lora_target_parameters")
        training.adapter(draft, targets, "lora_target_modules lora_target_parameters")
        draft.credit("lora", "use_peft lora_task_type")
    training.loaded_in_bits(draft)
    if re.search(r"zero[1-3]|fsdp", draft.get("accelerate_config", str) or ""):
        draft.put("execution.shard", True, "accelerate_config")
    _data(draft, method)
    training.common(draft)


def _method(draft: Draft) -> str:
    """Return the method, which TRL takes from the command and not from the config."""
    command = draft.source.method
    words = re.split(r"[^a-z]+", (command or draft.source.path.stem).lower())
    named = [_SCRIPTS.get(word, word) for word in words if word in {*METHOD_DEFAULTS, *_SCRIPTS, "ppo"}]
    if command and words[0] in _LACKING:
        draft.refuse(f"the method {command}")
    if command and command not in METHOD_DEFAULTS:
        draft.differs("", "only the command is read. What its script sets or does to the rows is not carried over")
    if command and named:
        return named[0]
    method = next(iter(named), None) or next((name for name, keys in _MARKS.items() if draft.given(keys)), "sft")
    draft.differs("", f"the method is taken to be {method}. For another, convert the trl command that names it")
    return method


def _data(draft: Draft, method: str) -> None:
    mixture = [
        [f"{entry}.{key}" for key in ("path", "name", "split", "data_files")] for entry in draft.entries("datasets")
    ]
    sets = [corpus for keys in mixture for corpus in corpora.loaded(draft, *keys)]
    names = " ".join(key for keys in mixture for key in keys)
    evaluates = draft.get("eval_strategy", object) not in (None, False, "no")
    if not sets:
        names = "dataset_name dataset_config dataset_train_split"
        sets = corpora.loaded(draft, "dataset_name", "dataset_config", "dataset_train_split", "")
        if evaluates:
            tests = corpora.loaded(draft, "dataset_name", "dataset_config", "dataset_test_split", "")
            if tests != sets:  # a file has no splits
                corpora.put(draft, "eval.path", tests, "dataset_test_split")
    corpora.put(draft, "data.path", sets, names)
    draft.carry("data.stream", "dataset_streaming", bool)
    training.held_out(draft, "test_split_size")
    if field := draft.get("dataset_text_field", str):
        draft.put("data.columns", corpora.columns({"text": field}), "dataset_text_field")
    if (order := draft.get("train_sampling_strategy", str)) in ("sequential", "random"):
        draft.put("data.shuffle", order == "random", "train_sampling_strategy")
    if method in ("grpo", "rloo"):
        draft.carry("data.shuffle", "shuffle_dataset", bool)
        return
    draft.carry("data.max_length", "max_length", int)
    if draft.is_on("max_length") or "max_length" not in draft.source.tree:
        truncation = "left" if draft.get("truncation_mode", str) == "keep_end" else "right"
    else:
        truncation = "drop"  # they set no limit, so only the model's context remains
        draft.ours.pop("data.max_length", None)
    if draft.is_on("packing") and draft.get("packing_strategy", str) not in (None, "bfd"):
        truncation = "split"
    masks = "assistant_only_loss completion_only_loss"
    targets = "all" if method == "sft" and not draft.is_on(masks) else "assistant"
    corpora.rows(draft, targets, "drop" if method == "reward" else truncation, masks, "truncation_mode")
    if targets == "all" and not draft.given("completion_only_loss dataset_text_field"):
        draft.differs(
            "",
            "every token trains, as in TRL for text and for messages. If the rows have a prompt and a completion, TRL "
            'trained only the completion: set data.targets = "assistant"',
        )
    if draft.is_on("packing"):
        corpora.packs(draft, "packing packing_strategy")
