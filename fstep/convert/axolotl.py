"""Convert a config of Axolotl."""

import re

from fstep.convert import corpora, methods, training, trl
from fstep.convert.corpora import Corpus
from fstep.convert.draft import Draft

_DEFAULTS = {
    "per_device_train_batch_size": 1,
    "num_train_epochs": 1,
    "lr_scheduler_type": "cosine",
    "max_grad_norm": 1.0,
    "max_length": 512,
    "save_strategy": "epoch",
}
_ALIASES = {
    "per_device_train_batch_size": "micro_batch_size",
    "num_train_epochs": "num_epochs",
    "lr_scheduler_type": "lr_scheduler",
    "optim": "optimizer",
    "max_length": "sequence_len",
    "eval_strategy": "evaluation_strategy",
    "beta": "trl.beta rl_beta dpo_beta orpo_alpha",
    "loss_type": "trl.loss_type dpo_loss_type",
}
_LACKING = {
    "process_reward_model": "process reward models",
    "qat": "quantization-aware training",
    "relora relora_steps": "ReLoRA",
    "lisa_n_layers": "LISA",
    "diffusion": "diffusion language models",
    "use_eaft": "the EAFT loss",
    "gptq": "training on a GPTQ model",
    "peft.loftq_config": "LoftQ",
    "llmcompressor": "sparse fine-tuning",
    "use_onebitllms": "1.58-bit training",
    "reinit_weights": "training from new weights",
    "kd_trainer": "distillation from stored log-probabilities",
}
_KERNEL_PLUGINS = r"^axolotl\.integrations\.(liger|cut_cross_entropy|kernels|expert_parallel|swanlab)\."
_TEXT_TYPES = ("completion", "pretrain")
_FIELDS = {
    "messages": "field_messages",
    "tools": "field_tools",
    "system": "field_system",
    "prompt": "field_prompt",
    "chosen": "field_chosen",
    "rejected": "field_rejected",
    "instruction": "field_instruction",
    "input": "field_input",
    "completion": "field_output field_completion",
}
_READ_AS_THEY_ARE = ("chat_template", "chat_template.default", "bradley_terry.chat_template", "input_output", "")


def convert(draft: Draft) -> None:
    table = draft.get("trl", dict) or {}
    draft.aliases = {name: f"trl.{name}" for name in table} | _ALIASES
    draft.refuse_any(_LACKING)
    method = draft.get("rl", str) or ("reward" if draft.is_on("reward_model") else "sft")
    if method == "ipo":
        method = "dpo"
        draft.defaults["loss_type"] = "ipo"
    inherited = trl.METHOD_DEFAULTS.get("cpo" if method == "simpo" else method, {})
    draft.defaults = {key: value for key, value in inherited.items() if key != "learning_rate"} | draft.defaults
    draft.defaults |= _DEFAULTS
    if not all(re.search(_KERNEL_PLUGINS, plugin) for plugin in draft.words("plugins")):
        draft.differs("plugins", "no plugin is run, so whatever it changed in training is not carried over")
    _batch(draft)
    methods.choose(draft, method, "rl reward_model num_labels" if method == "reward" else "rl")
    _model(draft)
    _data(draft)
    if draft.given("warmup_steps"):  # even where it is 0
        draft.aliases["warmup_ratio"] = "warmup_steps"
    elif not draft.given("warmup_ratio"):
        draft.defaults["warmup_ratio"] = 0.03
        draft.differs("", "Axolotl's default warm-up ends by step 100, and optimizer.warmup_ratio has no such limit")
    if draft.given("save_steps"):
        draft.defaults["save_strategy"] = "steps"
    training.common(draft)
    _each_epoch(draft)
    trackers = {"wandb": "wandb_project use_wandb", "tensorboard": "use_tensorboard", "mlflow": "use_mlflow"}
    chosen = {tracker: names for tracker, names in trackers.items() if draft.is_on(names)}
    draft.put("log.trackers", list(chosen) or None, " ".join(chosen.values()))
    draft.put("log.project", draft.get("wandb_project", str) or None, "wandb_project")


def _batch(draft: Draft) -> None:
    if draft.given("batch_size") and not draft.given("gradient_accumulation_steps"):  # it counts one device's examples
        steps = draft.count("batch_size") // draft.count("micro_batch_size")
        draft.defaults["gradient_accumulation_steps"] = steps
    draft.leave("batch_size", "it only gives the steps of accumulation, where those are left out")
    draft.aliases["context_parallel_size"] = "sequence_parallel_degree"
    least = draft.count("dp_shard_size") * draft.count("dp_replicate_size")
    training.batch(draft, training.replicas(draft, "tensor_parallel_size context_parallel_size", least))


def _model(draft: Draft) -> None:
    draft.put("model.name", draft.need("base_model", str), "base_model")
    adapter = draft.get("adapter", str)
    if adapter not in (None, "", "lora", "qlora"):
        draft.refuse(f"the adapter {adapter}", "adapter")
    if adapter and not training.continued_adapter(draft, "lora_model_dir"):
        targets = draft.words("lora_target_modules") + draft.words("lora_target_parameters")
        if draft.is_on("lora_target_linear"):
            targets = ["all", *(target for target in targets if target in ("embed_tokens", "lm_head"))]
        training.adapter(draft, targets, "lora_target_modules lora_target_parameters lora_target_linear")
        draft.put("lora.rank", draft.need("lora_r", int), "lora_r")
        draft.put("lora.alpha", draft.need("lora_alpha", float), "lora_alpha")
    draft.credit("lora", "adapter")
    training.loaded_in_bits(draft)
    if draft.given("unfrozen_parameters"):
        draft.to_do("unfrozen_parameters", "no weight is frozen. List those that do not train in model.freeze")
    elif draft.given("processor_type") and not adapter and not draft.is_on("freeze_mm_modules"):
        draft.put("model.train_vision", "all", "processor_type")
    draft.carry("model.eos_token", "special_tokens.eos_token", str)
    draft.leave("special_tokens.pad_token", "nothing is padded")
    if isinstance(draft.get("tokens", object), list):
        draft.put("model.add_tokens", draft.words("tokens"), "tokens")
    draft.leave("eot_tokens", "the token that ends a turn is found from the chat template, and trained")
    draft.carry("model.chat_template", "chat_template_jinja", str)
    if draft.get("chat_template", str) in (None, "tokenizer_default", "jinja"):
        draft.leave("chat_template", "the template is the model's own, or model.chat_template")
    else:
        corpora.own_template(draft, "chat_template")


def _data(draft: Draft) -> None:
    is_stream = bool(draft.given("pretraining_dataset")) or draft.is_on("streaming")
    entries = draft.entries("pretraining_dataset") or draft.entries("datasets")
    _sets(draft, "data.path", entries)
    _sets(draft, "eval.path", draft.entries("test_datasets"))
    if is_stream:
        draft.put("data.stream", True, "streaming")
    training.held_out(draft, "val_set_size")
    if "data.max_length" not in draft.ours:
        draft.carry("data.max_length", "max_length", int)
    texts = [entry for entry in entries if _type(draft, entry) in _TEXT_TYPES]
    truncation = "right" if draft.get("excess_length_strategy", str) == "truncate" else "drop"
    if texts == entries:
        truncation = "split"
    elif texts:
        draft.differs("", "Axolotl splits long texts. Here data.truncation holds for all corpora, and so for them too")
    targets = "all" if draft.is_on("train_on_inputs") else "assistant"
    corpora.rows(draft, targets, truncation, "train_on_inputs", "excess_length_strategy")
    if draft.is_on("sample_packing") or draft.given("pretraining_dataset"):
        corpora.packs(draft, "sample_packing")
    if draft.get("shuffle_merged_datasets", bool):
        draft.put("data.shuffle", True, "shuffle_merged_datasets")
    elif draft.given("shuffle_merged_datasets"):
        draft.differs("shuffle_merged_datasets", "each epoch is shuffled. For file order, set data.shuffle = false")


def _type(draft: Draft, entry: str) -> str:
    """Return a set's type. One that is a table of fields and formats is called custom."""
    if isinstance(draft.get(f"{entry}.type", object), dict):
        return "custom"
    return draft.get(f"{entry}.type", str) or ("pretrain" if entry.startswith("pretraining") else "")


def _sets(draft: Draft, key: str, entries: list[str]) -> None:
    sets: list[Corpus] = []
    names = []
    for entry in entries:
        path = f"{entry}.path" if isinstance(draft.get(entry, object), dict) else entry
        keys = [path, f"{entry}.name", f"{entry}.split", f"{entry}.data_files"]
        fields = _fields(draft, entry)
        columns = corpora.columns({column: draft.get(name, str) for column, name in fields.items()})
        sets += [corpus | {"columns": columns} for corpus in corpora.loaded(draft, *keys)]
        names += [*keys, *fields.values()]
        _check_type(draft, entry)
        _check_messages(draft, entry)
    corpora.put(draft, key, sets, " ".join(names or ["datasets" if key == "data.path" else ""]))


def _fields(draft: Draft, entry: str) -> dict[str, str]:
    """Return the keys that may name each column's field."""
    kind = _type(draft, entry)
    if kind in _TEXT_TYPES:
        return {"text": f"{entry}.field {entry}.text_column"}
    table = f"{entry}.type" if kind == "custom" else entry
    return {column: " ".join(f"{table}.{name}" for name in names.split()) for column, names in _FIELDS.items()}


def _check_type(draft: Draft, entry: str) -> None:
    kind = _type(draft, entry)
    names = f"{entry}.type {entry}.ds_type"
    if kind in (*_TEXT_TYPES, *_READ_AS_THEY_ARE):
        draft.leave(names, "the form of the rows is recognised")
        if "chat_template" in kind:
            draft.put("data.chat", True)
    elif kind.partition(":")[0] == "alpaca":
        draft.put("data.chat", True)
        draft.differs(
            names,
            "an instruction goes through the model's chat template, in place of Alpaca's prompt. If the model has "
            "none, set model.chat_template",
        )
    else:
        draft.to_do(names, f"fstep lacks the prompts of the type {kind}. See fstep preview, and set data.function")


def _check_messages(draft: Draft, entry: str) -> None:
    """Account for the keys that say how a message is spelt, and which turns train."""
    role = f"{entry}.message_property_mappings.role {entry}.message_field_role"
    content = f"{entry}.message_property_mappings.content {entry}.message_field_content"
    table = draft.get(f"{entry}.roles", dict) or {}
    speakers = {speaker: name for name in table for speaker in draft.words(f"{entry}.roles.{name}")}
    names = f"{role} {content} {entry}.roles"
    if corpora.reads_messages(draft.get(role, str), draft.get(content, str), speakers):
        draft.leave(names, "messages that are spelt so are recognised")
    else:
        draft.to_do(names, "fstep does not know this spelling of a message. Rename its keys in data.function")
    for name in (f"{entry}.roles_to_train", "roles_to_train"):
        if set(draft.words(name)) <= {"assistant", "gpt"}:
            draft.leave(name, "the assistant's turns train")
    for name in (f"{entry}.train_on_eos", f"{entry}.train_on_eot"):
        if draft.get(name, str) == "turn":
            draft.leave(name, "the token that ends a trained turn trains too")


def _each_epoch(draft: Draft) -> None:
    """Evaluate and save once an epoch, where they did so once or more."""
    for key, name in (("eval.every", "evals_per_epoch"), ("checkpoint.every", "saves_per_epoch")):
        is_possible = "data.stream" not in draft.ours and (key != "eval.every" or draft.has("eval"))
        if draft.is_on(name) and is_possible:
            draft.put(key, "epoch", name)
            if draft.get(name, float) != 1:
                draft.differs(name, f"it becomes once an epoch. For more, set {key} to a number of steps")
        else:
            draft.leave(name, "there is no epoch's end, or nothing to evaluate on")
