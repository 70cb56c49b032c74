"""Convert a config of torchtune. Its components are known by their names, and none is imported."""

import re
from typing import Any, NamedTuple

from fstep.convert import corpora, methods, training
from fstep.convert.corpora import Corpus
from fstep.convert.draft import Draft
from fstep.errors import InputError


class _Builder(NamedTuple):
    """What one of torchtune's functions for a data set does by default."""

    source: str | None = None
    columns: dict[str, str] | None = None
    subset: str | None = None
    trains_input: bool = False


_BUILDERS = {
    "alpaca_dataset": _Builder("tatsu-lab/alpaca", trains_input=True),
    "alpaca_cleaned_dataset": _Builder("yahma/alpaca-cleaned", trains_input=True),
    "grammar_dataset": _Builder("liweili/c4_200m", {"prompt": "input", "completion": "output"}),
    "samsum_dataset": _Builder("Samsung/samsum", {"prompt": "dialogue", "completion": "summary"}),
    "slimorca_dataset": _Builder("Open-Orca/SlimOrca-Dedup"),
    "hh_rlhf_helpful_dataset": _Builder("RLHFlow/HH-RLHF-Helpful-standard"),
    "stack_exchange_paired_dataset": _Builder(
        "lvwerra/stack-exchange-paired", {"prompt": "question", "chosen": "response_j", "rejected": "response_k"}
    ),
    "cnn_dailymail_articles_dataset": _Builder("ccdv/cnn_dailymail", {"text": "article"}, "3.0.0"),
    "wikitext_dataset": _Builder("EleutherAI/wikitext_document_level", {"text": "page"}, "wikitext-103-v1"),
    "the_cauldron_dataset": _Builder("HuggingFaceM4/the_cauldron"),
    "gsm8k_sft": _Builder("openai/gsm8k", subset="main"),
    "instruct_dataset": _Builder(columns={"prompt": "input", "completion": "output"}),
    "chat_dataset": _Builder(),
    "preference_dataset": _Builder(),
    "text_completion_dataset": _Builder(),
}
_RESHAPING = ("the_cauldron_dataset", "gsm8k_sft")
"""The builders whose rows fstep cannot read as they are."""
_DEFAULTS = {
    "learning_rate": 1e-3,
    "weight_decay": 0.01,
    "max_grad_norm": 0.0,
    "lr_scheduler_type": "constant",
    "lora_rank": 8,
    "lora_alpha": 16,
    "kd_ratio": 0.5,
}
_ALIASES = {
    "per_device_train_batch_size": "batch_size",
    "num_train_epochs": "epochs",
    "optim": "optimizer._component_",
    "learning_rate": "optimizer.lr",
    "weight_decay": "optimizer.weight_decay",
    "momentum": "optimizer.momentum",
    "adam_beta1": "optimizer.betas[0]",
    "adam_beta2": "optimizer.betas[1]",
    "adam_epsilon": "optimizer.eps",
    "max_grad_norm": "clip_grad_norm",
    "warmup_steps": "lr_scheduler.num_warmup_steps",
    "eval_steps": "run_val_every_n_steps",
    "save_steps": "save_every_n_steps",
    "logging_steps": "log_every_n_steps",
    "save_total_limit": "checkpointer.keep_last_n_checkpoints",
    "beta": "loss.beta",
    "label_smoothing": "loss.label_smoothing",
    **{name: f"model.{name}" for name in ("lora_rank", "lora_alpha", "lora_dropout", "use_dora")},
}
_TRACKERS = {"WandBLogger": "wandb", "TensorBoardLogger": "tensorboard", "MLFlowLogger": "mlflow"}
_MASKS = {"train_on_all": "all", "train_on_assistant": "assistant", "train_on_last": "last"}
_MAX_TEXT = 500  # so that references to references cannot fill the memory
_REFERENCE = re.compile(r"\$\{([\w.]+)\}")


def resolved(tree: dict[str, Any]) -> dict[str, Any]:
    """Fill in each `${key}` that names another plain value. OmegaConf's resolvers, such as eval, stay as text."""

    def look_up(match: re.Match[str]) -> str:
        value: Any = tree
        for name in match[1].split("."):
            value = value.get(name) if isinstance(value, dict) else None
        return match[0] if isinstance(value, dict | list | None) or len(str(value)) > _MAX_TEXT else str(value)

    def fill(value: Any) -> Any:
        if isinstance(value, dict):
            return {name: fill(item) for name, item in value.items()}
        if isinstance(value, list):
            return [fill(item) for item in value]
        for _ in range(4):  # a reference may lead to another, or back to itself
            if isinstance(value, str) and len(value) < _MAX_TEXT:
                value = _REFERENCE.sub(look_up, value)
        return value

    return {name: fill(value) for name, value in tree.items()}


def convert(draft: Draft) -> None:
    draft.aliases = _ALIASES
    draft.defaults = dict(_DEFAULTS)
    if draft.given("grpo_samples inference.group_size policy_model"):
        methods.by_hand("ppo" if draft.given("policy_model") else "grpo", "its reinforcement learning")
    if not draft.given("optimizer"):
        raise InputError("it trains nothing, since it has no optimizer. Give the config of a training recipe.")
    draft.refuse_any({"quantizer": "quantization-aware training", "early_exit_loss": "early-exit training"})
    training.batch(draft, training.replicas(draft, "tensor_parallel_dim context_parallel_dim"))
    _objective(draft)
    _model(draft)
    _data(draft)
    _optimizer(draft)
    training.common(draft)
    draft.credit("optimizer.schedule", "lr_scheduler._component_")
    if tracker := _TRACKERS.get(_component(draft, "metric_logger")):
        draft.put("log.trackers", [tracker], "metric_logger._component_")
    draft.carry("execution.tensor_parallel", "tensor_parallel_dim", int)
    draft.carry("execution.context_parallel", "context_parallel_dim", int)


def _component(draft: Draft, name: str) -> str:
    return (draft.get(f"{name}._component_", str) or "").rpartition(".")[2]


def _objective(draft: Draft) -> None:
    loss = _component(draft, "loss")
    if loss in ("DPOLoss", "RSOLoss"):
        draft.defaults["loss_type"] = "hinge" if loss == "RSOLoss" else "sigmoid"
        draft.aliases = _ALIASES | {"beta": "loss.beta loss.gamma"}
        methods.choose(draft, "dpo", "loss._component_")
        if draft.get("ref_checkpointer.checkpoint_dir", str) == draft.get("checkpointer.checkpoint_dir", str):
            draft.leave("ref_checkpointer", "the reference is the model as the run found it")
    elif loss and not re.search("CrossEntropy|CEWith", loss):
        draft.refuse(f"the loss {loss}", "loss._component_")
    elif draft.given("teacher_checkpointer"):
        divergence = _component(draft, "kd_loss")
        ratio = draft.need("kd_ratio", float)
        if not divergence.startswith(("ForwardKL", "ReverseKL")) or ratio <= 0:
            draft.refuse(f"the distillation loss {divergence} at this ratio", "kd_loss._component_ kd_ratio")
        draft.put("objective.kind", "distill", "loss._component_ teacher_model")
        draft.put("objective.teacher", draft.need("teacher_checkpointer.checkpoint_dir", str), "teacher_checkpointer")
        draft.put("objective.divergence", f"{divergence[:7].lower()}_kl", "kd_loss")
        draft.put("objective.sft_weight", (1 - ratio) / ratio, "kd_ratio")
        draft.differs("", "the loss is theirs over kd_ratio. Adam takes the same steps, but clipping sets in sooner")
    else:
        methods.choose(draft, "sft", "loss._component_")


def _model(draft: Draft) -> None:
    draft.put("model.name", draft.need("checkpointer.checkpoint_dir", str), "checkpointer.checkpoint_dir")
    if _component(draft, "checkpointer") != "FullModelHFCheckpointer":
        draft.to_do("checkpointer._component_", "fstep loads Hugging Face's format. Give such a copy as model.name")
    builder = _component(draft, "model")
    if draft.given("model.lora_attn_modules"):
        targets = [name.replace("output_proj", "o_proj") for name in draft.words("model.lora_attn_modules")]
        if draft.is_on("model.apply_lora_to_mlp"):
            targets += ["gate_proj", "up_proj", "down_proj"]
        if draft.is_on("model.apply_lora_to_output"):
            targets.append("lm_head")
        if "phi" in builder:
            fused = dict.fromkeys(("q_proj", "k_proj", "v_proj"), "qkv_proj")
            fused |= dict.fromkeys(("gate_proj", "up_proj"), "gate_up_proj")
            targets = list(dict.fromkeys(fused.get(target, target) for target in targets))
            draft.differs("", "Phi holds several projections in one matrix, which gets one adapter here")
        training.adapter(draft, targets, "model.lora_attn_modules model.apply_lora_to_mlp model.apply_lora_to_output")
    if draft.get("model.decoder_trainable", object) in (False, "frozen"):
        draft.to_do(
            "model.decoder_trainable", "the language model trains here. See model.freeze and model.train_vision"
        )
    if builder.startswith("qlora") or draft.is_on("model.quantize_base"):
        training.quantized(draft, 4, "model._component_ model.quantize_base")


def _optimizer(draft: Draft) -> None:
    if _component(draft, "optimizer") in ("SGD", "Adam"):
        draft.defaults["weight_decay"] = 0.0
        if _component(draft, "optimizer") == "Adam" and draft.is_on("weight_decay"):
            draft.differs("", "the weights decay as in AdamW, and not through the gradient")
    if scheduler := _component(draft, "lr_scheduler"):
        draft.defaults["lr_scheduler_type"] = "cosine" if scheduler == "get_cosine_schedule_with_warmup" else scheduler
    if draft.get("save_every_n_epochs", int) in (None, 1) and not draft.given("save_steps"):
        draft.defaults["save_strategy"] = "epoch"
    draft.differs("", "an epoch's last, short batch trains here. torchtune drops it")


def _data(draft: Draft) -> None:
    entries = draft.entries("dataset") or draft.entries("datasets")
    _sets(draft, "data.path", entries)
    if draft.is_on("run_val_every_n_steps"):
        _sets(draft, "eval.path", draft.entries("dataset_val"))
    else:
        draft.leave("dataset_val", "without run_val_every_n_steps, it was never evaluated")
    draft.carry("data.shuffle", "shuffle dataloader.shuffle", bool)
    draft.carry("data.max_length", "tokenizer.max_seq_len", int)
    draft.put("data.chat", True)
    masks = " ".join(f"{entry}.train_on_input {entry}.masking_strategy" for entry in entries)
    targets = [_targets(draft, entry) for entry in entries]
    if len(set(targets)) > 1:
        draft.differs(masks, "the sets differ in what they train, and data.targets holds for all. It is the first's")
    truncation = draft.get("tokenizer.truncation_type", str) or "right"
    corpora.rows(draft, targets[0], truncation, masks, "tokenizer.truncation_type")
    corpora.own_template(draft, "tokenizer.prompt_template")
    packing = " ".join(f"{entry}.packed" for entry in [*entries, "dataloader"])
    if draft.is_on(packing):
        corpora.packs(draft, packing)


def _targets(draft: Draft, entry: str) -> str:
    trains_input = draft.get(f"{entry}.train_on_input", bool)
    if trains_input is None and (strategy := draft.get(f"{entry}.masking_strategy", str)):
        return _MASKS.get(strategy, strategy)
    if trains_input is None:
        trains_input = _BUILDERS.get(_component(draft, entry), _Builder()).trains_input
    return "all" if trains_input else "assistant"


def _sets(draft: Draft, key: str, entries: list[str]) -> None:
    sets: list[Corpus] = []
    names = []
    for entry in entries:
        name = _component(draft, entry)
        builder = _BUILDERS.get(name, _Builder())
        if name not in _BUILDERS or name in _RESHAPING:
            draft.to_do(f"{entry}._component_ {entry}.transform", "build the rows as this did, in data.function")
        elif "alpaca" in name:
            draft.differs(
                f"{entry}._component_", "the user's turn is the instruction and the input, without a preamble"
            )
        if builder.source:
            draft.defaults |= {f"{entry}.source": builder.source, f"{entry}.subset": builder.subset}
        keys = [f"{entry}.source", f"{entry}.subset {entry}.name", f"{entry}.split", f"{entry}.data_files"]
        options = {
            "columns": _columns(draft, entry, builder, "alpaca" in name),
            "weight": draft.get(f"{entry}.weight", float),
            "picture_root": draft.get(f"{entry}.image_dir", str),
        }
        sets += [corpus | options for corpus in corpora.loaded(draft, *keys)]
        others = "_component_ column_map column conversation_column conversation_style weight image_dir"
        names += [*keys, *(f"{entry}.{other}" for other in others.split())]
        if draft.get(f"{entry}.add_eos", bool) is False:
            draft.differs(f"{entry}.add_eos", "every text ends in the EOS token here")
    corpora.put(draft, key, sets, " ".join(names or ["dataset"]))


def _columns(draft: Draft, entry: str, builder: _Builder, is_alpaca: bool) -> dict[str, str]:
    renamed = {"output": "completion"} if is_alpaca else {"input": "prompt", "output": "completion"}
    fields: dict[str, str | None] = dict(builder.columns or {})
    for column in map(str, draft.get(f"{entry}.column_map", dict) or {}):
        if column == "image":
            draft.to_do("", "name the field of the pictures image, in data.function")
        else:
            fields[renamed.get(column, column)] = draft.get(f"{entry}.column_map.{column}", str)
    fields["text"] = draft.get(f"{entry}.column", str) or fields.get("text")
    fields["messages"] = draft.get(f"{entry}.conversation_column", str)
    return corpora.columns(fields)
