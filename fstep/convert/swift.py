"""Convert a config or a command line of ms-swift, for its own trainer or for Megatron."""

import math
import re
from pathlib import Path
from typing import Any

from fstep.convert import corpora, methods, training
from fstep.convert.corpora import Corpus
from fstep.convert.draft import Draft
from fstep.errors import InputError, brief

_DEFAULTS = {
    "per_device_train_batch_size": 1,
    "lr_scheduler_type": "cosine",
    "weight_decay": 0.1,
    "adam_beta2": 0.95,
    "router_aux_loss_coef": 0.0,
    "tuner_type": "lora",
    "target_modules": "all-linear",
    "lora_rank": 8,
    "lora_alpha": 32,
    "lora_dropout": 0.05,
    "truncation_strategy": "delete",
    "loss_scale": "default",
    "max_completion_length": 512,
}
_METHOD_DEFAULTS: dict[str, dict[str, Any]] = {
    "pt": {"loss_scale": "all"},
    "simpo": {"beta": 2.0, "simpo_gamma": 1.0, "cpo_alpha": 1.0},
    "grpo": {
        "beta": 0.04,
        "loss_type": "grpo",
        "num_generations": 8,
        "temperature": 0.9,
        "truncation_strategy": "left",
    },
    "gkd": {"beta": 0.5, "lmbda": 0.5, "temperature": 0.9, "loss_scale": "last_round"},
}
_ALIASES = {
    "tuner_type": "train_type",
    "optim": "optimizer",
    "use_hf": "USE_HF",
    "lora_modules_to_save": "modules_to_save",
    "loraplus_lr_ratio": "lorap_lr_ratio",
    "teacher_model_name_or_path": "teacher_model",
    "reward_model_name_or_path": "reward_model",
    "max_completion_length": "response_length max_new_tokens",
}
_MEGATRON_DEFAULTS = {"tuner_type": "full", "global_batch_size": 16}
_MEGATRON_ALIASES = {
    "learning_rate": "lr",
    "max_steps": "train_iters",
    "num_train_epochs": "max_epochs",
    "lr_scheduler_type": "lr_decay_style",
    "warmup_steps": "lr_warmup_iters",
    "warmup_ratio": "lr_warmup_fraction",
    "max_grad_norm": "clip_grad",
    "adam_epsilon": "adam_eps",
    "router_aux_loss_coef": "moe_aux_loss_coeff",
}
_LACKING = {
    "use_galore": "GaLore",
    "lisa_activated_layers": "LISA",
    "enable_dft_loss": "the DFT loss",
    "neftune_noise_alpha": "NEFTune",
    "mtp_num_layers": "multi-token prediction",
}
_TARGETS = {"default": "assistant", "last_round": "last", "all": "all"}
_TRUNCATIONS = {"delete": "drop", "left": "left", "right": "right", "split": "split"}
_SET = re.compile(
    r"(?:(?P<hub>hf|ms)::)?(?P<path>.+?)(?::(?P<subsets>[^:#\\]+))?(?:#(?P<rows>[0-9]{1,9}))?", re.I | re.S
)


def flattened(tree: dict[str, Any]) -> dict[str, Any]:
    """Merge the table `train`, in which a config for Ray has some of the trainer's settings, into the rest."""
    if not isinstance(tree.get("train"), dict):
        return tree
    merged: dict[str, Any] = tree | tree["train"]
    del merged["train"]
    return merged


def convert(draft: Draft) -> None:
    command = draft.source.method
    is_megatron = command.startswith("megatron") or bool(draft.given("micro_batch_size global_batch_size"))
    method = draft.get("rlhf_type", str) or {"rlhf": "dpo", "pt": "pt"}.get(command.rpartition(" ")[2], "sft")
    draft.aliases = _ALIASES | (_MEGATRON_ALIASES if is_megatron else {})
    draft.defaults = training.DEFAULTS | _DEFAULTS | _METHOD_DEFAULTS.get(method, {})
    if is_megatron:
        draft.defaults |= _MEGATRON_DEFAULTS
        del draft.defaults["num_train_epochs"]
    _refuse_lacking(draft, method)
    draft.defaults["learning_rate"] = 1e-5 if draft.get("tuner_type", str) == "full" else 1e-4
    _batch(draft, method, is_megatron)
    methods.choose(draft, {"pt": "sft", "rm": "reward"}.get(method, method), "rlhf_type")
    _model(draft)
    _data(draft, method)
    if is_megatron and draft.given("num_train_epochs") and not draft.is_on("streaming"):
        draft.aliases["max_steps"] = ""
        draft.leave("train_iters", "the number of epochs sets the run's length")
    if draft.has("eval") and not draft.given("eval_steps eval_strategy"):  # it evaluates whenever it saves
        draft.aliases |= {"eval_steps": "save_steps", "eval_strategy": "save_strategy"}
    training.common(draft)


def _refuse_lacking(draft: Draft, method: str) -> None:
    draft.refuse_any(_LACKING)
    usual = {"task_type": ("causal_lm",), "tuner_type": ("lora", "full", "lora_llm"), "init_weights": ("true", "True")}
    if method in ("sft", "pt"):
        usual["loss_type"] = ()
    for name, values in usual.items():
        value = draft.get(name, object)
        if value is not None and str(value) not in values:
            draft.refuse(f"the method {value}", name)


def _batch(draft: Draft, method: str, is_megatron: bool) -> None:
    if is_megatron:
        draft.put("train.batch_size", draft.count("global_batch_size"), "global_batch_size")
        draft.leave("micro_batch_size", "the batch is cut by execution.microbatch_tokens")
        return
    ranks = training.replicas(draft, "sequence_parallel_size")
    assert draft.gpus
    if method != "grpo":  # it accumulates until the batch has 16 examples
        size = draft.count("per_device_train_batch_size") * draft.gpus
        draft.defaults["gradient_accumulation_steps"] = math.ceil(16 / size)
    elif ranks != draft.gpus:
        ranks = draft.gpus
        draft.differs("", "train.batch_size counts every GPU's completions. Check it, since some shared a sequence")
    training.batch(draft, ranks)


def _model(draft: Draft) -> None:
    draft.put("model.name", draft.need("model", str), "model")
    kind = draft.need("tuner_type", str)
    if kind != "full" and not training.continued_adapter(draft, "adapters"):
        training.adapter(draft, draft.words("target_regex target_modules"), "target_regex target_modules")
    draft.credit("model.name" if kind == "full" else "lora", "tuner_type")
    training.quantized(draft, draft.get("quant_bits", int), "quant_bits")
    if draft.get("quant_method", str) == "bnb":
        draft.leave("quant_method", "fstep quantizes as bitsandbytes does")
    if kind == "lora_llm":
        draft.defaults |= {"freeze_vit": False, "freeze_aligner": False}
    training.vision(draft, "freeze_vit", "freeze_aligner")


def _data(draft: Draft, method: str) -> None:
    if draft.given("cached_dataset"):
        raise InputError(
            "cached_dataset holds what ms-swift has prepared. Name the data that it came from, in dataset."
        )
    draft.carry("data.stream", "streaming", bool)
    if draft.is_on("system"):
        draft.to_do("system", "add this system turn to the rows that have none, or in `data.function`")
    corpora.put(draft, "data.path", _sets(draft, "dataset"), "dataset use_hf")
    corpora.put(draft, "eval.path", _sets(draft, "val_dataset"), "val_dataset")
    draft.carry("data.picture_root", "ROOT_IMAGE_DIR", str)
    training.held_out(draft, "split_dataset_ratio")
    if draft.get("dataset_shuffle", bool) is False and draft.get("train_dataloader_shuffle", bool) is False:
        draft.put("data.shuffle", False, "dataset_shuffle train_dataloader_shuffle")
    if "data.max_length" not in draft.ours:
        draft.carry("data.max_length", "max_length", int)
    scales = draft.need("loss_scale", str).split("+")
    targets = next((_TARGETS[scale] for scale in scales if scale in _TARGETS), "assistant")
    if others := [scale for scale in scales if scale not in _TARGETS]:
        draft.differs("loss_scale", f"the rule {others[0]} is not applied, so every target counts alike")
    truncation = draft.need("truncation_strategy", str)
    corpora.rows(draft, targets, _TRUNCATIONS.get(truncation, truncation), "loss_scale", "truncation_strategy")
    if method == "pt" or draft.get("use_chat_template", bool) is False:
        draft.differs("use_chat_template", "rows of messages go through the chat template. Give plain text as text")
    else:
        draft.put("data.chat", True)
        corpora.own_template(draft, "template use_chat_template")
    corpora.thinking(draft)
    if draft.is_on("packing"):
        corpora.packs(draft, "packing")


def _sets(draft: Draft, key: str) -> list[Corpus]:
    """Read sets that are written as hub::name:subset/subset#rows, where all but the name may be left out."""
    sets: list[Corpus] = []
    for text in draft.words(key):
        match = _SET.fullmatch(text)
        if match is None:
            raise InputError(f"{key} holds {brief(text)}, which names no set.")
        path = text if Path(text).exists() else corpora.hub_or_local(match["path"])
        if path == text and corpora.is_local(path):
            sets.append({"path": path})
            continue
        if not corpora.is_local(path) and (match["hub"] or ("hf" if draft.is_on("use_hf") else "ms")).lower() == "ms":
            draft.differs(key, "these are ModelScope's names, and fstep asks Hugging Face's hub. Check each set there")
        subsets = match["subsets"].split("/") if match["subsets"] else [None]
        rows = math.ceil(int(match["rows"] or 0) / len(subsets))
        if rows and draft.is_on("streaming"):
            rows = 0
            draft.differs(key, "a stream has no limit on its rows, so the number after # is left out")
        elif rows:
            draft.differs(
                key, "a number after # drew rows at random, with repeats if need be. max_rows takes the first"
            )
        sets += [{"path": path, "subset": subset, "max_rows": rows} for subset in subsets]
    return sets
