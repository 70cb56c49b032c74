"""Convert a config of LLaMA-Factory, with the entries of its dataset_info.json."""

from pathlib import Path
from typing import Any

import msgspec

from fstep.convert import corpora, methods, source, training
from fstep.convert.corpora import Corpus
from fstep.convert.draft import Draft
from fstep.errors import InputError, suggest
from fstep.run.config.parsing import check_plain

_DEFAULTS = {"cutoff_len": 2048, "lora_rank": 8, "lora_target": "all", "finetuning_type": "lora", "stage": "sft"}
_ALIASES = {
    "beta": "pref_beta",
    "lora_modules_to_save": "additional_target",
    "eval_strategy": "evaluation_strategy",
}
_LACKING = {
    "use_galore": "GaLore",
    "use_apollo": "APOLLO",
    "use_badam": "BAdam",
    "use_adam_mini": "Adam-mini",
    "use_llama_pro": "LLaMA Pro",
    "pissa_init": "PiSSA",
    "mixture_of_depths": "mixture of depths",
    "use_dft_loss": "the DFT loss",
    "use_asft_loss": "the ASFT loss",
    "use_eaft_loss": "the EAFT loss",
    "shift_attn": "LongLoRA",
    "train_from_scratch": "training from new weights",
}
_SPEAKERS = {"user_tag": "user", "assistant_tag": "assistant", "system_tag": "system", "observation_tag": "tool"}


class _Entry(msgspec.Struct):
    """One set in dataset_info.json."""

    file_name: str | None = None
    hf_hub_url: str | None = None
    formatting: str = "alpaca"
    subset: str | None = None
    split: str | None = None
    folder: str | None = None
    num_samples: int | None = None
    columns: dict[str, str | None] = {}
    tags: dict[str, str] = {}


def convert(draft: Draft) -> None:
    draft.aliases = _ALIASES
    draft.defaults = training.DEFAULTS | _DEFAULTS
    if draft.given("train_dataset"):
        methods.by_hand("sft", "its v1 trainer")
    if not draft.is_on("do_train"):
        raise InputError("it trains nothing, since do_train is not set. Give the config of a training run.")
    draft.refuse_any(_LACKING)
    stage = draft.need("stage", str)
    if stage == "dpo":
        draft.aliases = _ALIASES | {"loss_type": "pref_loss"}
    else:
        draft.leave("pref_loss", "it is only for DPO")
    splits = "tensor_model_parallel_size pipeline_model_parallel_size context_parallel_size"
    training.batch(draft, training.replicas(draft, splits))
    methods.choose(draft, {"pt": "sft", "rm": "reward"}.get(stage, stage), "stage do_train")
    _model(draft)
    _data(draft, stage)
    if draft.is_on("use_muon"):
        draft.defaults["optim"] = "muon"
    training.common(draft)
    draft.credit("optimizer.kind", "use_muon")


def _model(draft: Draft) -> None:
    draft.put("model.name", draft.need("model_name_or_path", str), "model_name_or_path")
    kind = draft.need("finetuning_type", str)
    if kind not in ("lora", "full", "freeze"):
        draft.refuse(f"the adapter {kind}", "finetuning_type")
    if draft.is_on("create_new_adapter") and draft.given("adapter_name_or_path"):
        draft.to_do("create_new_adapter adapter_name_or_path", "merge that adapter first, and make it model.name")
        training.adapter(draft, draft.words("lora_target", ","), "lora_target")
    elif kind == "lora" and not training.continued_adapter(draft, "adapter_name_or_path"):
        training.adapter(draft, draft.words("lora_target", ","), "lora_target")
    draft.defaults["lora_alpha"] = 2 * draft.count("lora_rank")
    if kind == "freeze":
        names = "finetuning_type freeze_trainable_layers freeze_trainable_modules freeze_extra_modules"
        draft.to_do(names, "no weight is frozen. List those that do not train in model.freeze")
    else:
        draft.credit("lora" if kind == "lora" else "model.name", "finetuning_type")
    training.quantized(draft, draft.get("quantization_bit", int), "quantization_bit")
    if draft.get("quantization_method", str) in ("bnb", "bitsandbytes"):
        draft.leave("quantization_method", "fstep quantizes as bitsandbytes does")
    training.vision(draft, "freeze_vision_tower", "freeze_multi_modal_projector")
    tokens = draft.words("add_tokens", ",") + draft.words("add_special_tokens", ",")
    draft.put("model.add_tokens", tokens or None, "add_tokens add_special_tokens resize_vocab")


def _data(draft: Draft, stage: str) -> None:
    sets = _sets(draft, "dataset", stage)
    strategy = draft.get("mix_strategy", str) or "concat"
    if strategy != "concat" and len(sets) > 1:
        weights = draft.numbers("interleave_probs")
        if weights and len(weights) != len(sets):
            raise InputError(f"interleave_probs has {len(weights)} shares for {len(sets)} sets.")
        sets = [corpus | {"weight": weights[index] if weights else 1} for index, corpus in enumerate(sets)]
        draft.differs("mix_strategy interleave_probs", "an epoch of the mixture is as long as all its sets together")
    else:
        draft.leave("mix_strategy", "an epoch holds every row once")
    corpora.put(draft, "data.path", sets, "dataset dataset_dir")
    corpora.put(draft, "eval.path", _sets(draft, "eval_dataset", stage), "eval_dataset")
    draft.carry("data.stream", "streaming", bool)
    training.held_out(draft, "val_size")
    draft.carry("data.max_length", "cutoff_len", int)
    if draft.is_on("disable_shuffling"):
        draft.put("data.shuffle", False, "disable_shuffling")
    corpora.thinking(draft)
    if stage == "pt":
        corpora.rows(draft, "all", "right" if draft.get("packing", bool) is False else "split", "")
        draft.leave("template", "plain text takes no template")
    else:
        targets = "all" if draft.is_on("train_on_prompt") else "last" if draft.is_on("mask_history") else "assistant"
        corpora.rows(draft, targets, "left" if targets == "last" else "right", "train_on_prompt mask_history")
        draft.differs("", "LLaMA-Factory shortens both the prompt and the answer of a long row. See data.truncation")
        draft.put("data.chat", True)
        corpora.own_template(draft, "template")
    if draft.is_on("packing neat_packing") or (stage == "pt" and not draft.given("packing")):
        corpora.packs(draft, "packing neat_packing")


def _sets(draft: Draft, key: str, stage: str) -> list[Corpus]:
    """Look up the sets that a key lists."""
    names = draft.words(key, ",")
    folder = draft.get("dataset_dir", str) or "data"
    if folder == "ONLINE" or not names:
        return [{"path": corpora.hub_or_local(name)} for name in names]
    file = source.find_near(f"{folder}/dataset_info.json", draft.source.path)
    if file is None:
        raise InputError(f"there is no {folder}/dataset_info.json. Set dataset_dir to the folder on disk that has it.")
    entries: dict[str, Any] = source.read_tree(file)
    sets = []
    for name in names:
        if name not in entries:
            raise InputError(f"{key} names {name}, which is not in {file}. {suggest(name, map(str, entries))}")
        check_plain(entries[name], f"{file}: {name}")
        try:
            entry = msgspec.convert(entries[name], _Entry)
        except msgspec.ValidationError as error:
            raise InputError(f"{file}: {name} cannot be read: {error}.") from None
        sets.append(_corpus(draft, name, entry, file.parent) | {"columns": _columns(draft, name, entry, stage)})
    return sets


def _corpus(draft: Draft, name: str, entry: _Entry, folder: Path) -> Corpus:
    corpus: Corpus = {}
    if entry.hf_hub_url:
        corpus = {"path": corpora.hub_or_local(entry.hf_hub_url), "subset": entry.subset, "split": entry.split}
    else:
        corpus = {"path": str(folder / (entry.file_name or name))}
        if entry.columns.get("images") and not draft.given("media_dir"):
            corpus["picture_root"] = str(folder)
    if entry.folder or not (entry.hf_hub_url or entry.file_name):
        draft.to_do("", f"fstep cannot fetch the files of {name}. Download them, and name them in the config")
    if entry.num_samples and not draft.is_on("streaming"):
        corpus["max_rows"] = min(entry.num_samples, draft.get("max_samples", int) or entry.num_samples)
        draft.differs(
            "", f"num_samples of {name} drew rows at random, with repeats if need be. max_rows takes the first"
        )
    return corpus


def _columns(draft: Draft, name: str, entry: _Entry, stage: str) -> dict[str, str]:
    given = entry.columns
    if given.get("videos") or given.get("audios"):
        draft.refuse(f"training on video or audio, which the set {name} holds")
    if stage == "pt":
        return {"text": given.get("prompt") or "instruction"}
    fields = {column: given.get(column) for column in ("system", "tools", "chosen", "rejected")}
    if stage == "kto":
        fields["label"] = given.get("kto_tag")
    if entry.formatting != "alpaca":
        fields["messages"] = given.get("messages")
    else:
        is_alpaca = given.get("query") or given.get("history") or given.get("prompt") == "instruction"
        fields["instruction" if is_alpaca else "prompt"] = given.get("prompt")
        fields |= {"input": given.get("query"), "history": given.get("history")}
        fields["completion"] = None if given.get("chosen") else given.get("response")
    if given.get("history"):
        draft.differs("", f"the earlier answers in the history of {name} are context here. LLaMA-Factory trains them")
    speakers = {entry.tags[tag]: role for tag, role in _SPEAKERS.items() if tag in entry.tags}
    if not corpora.reads_messages(entry.tags.get("role_tag"), entry.tags.get("content_tag"), speakers):
        draft.to_do("", f"fstep does not know the tags of {name}. Rename its messages' keys in data.function")
    if given.get("images") not in (None, "images", "image"):
        draft.to_do("", f"rename the field {given['images']} of {name} to images, in data.function")
    return corpora.columns(fields)
