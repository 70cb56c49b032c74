"""Other trainers' settings in fstep's terms. Errors, `fstep convert` and docs/moving-over.md use these tables."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, Self

from fstep.errors import InputError


class Same(str):
    """The advice for a key that fstep has under another name. `fstep convert` copies its value."""

    key: str

    def __new__(cls, key: str) -> Self:
        advice = super().__new__(cls, f"`{key}`")
        advice.key = key
        return advice


class Needless(str):
    """The advice for a key that does not change what is learned. `fstep convert` leaves it out, with no warning."""


class Trainer(NamedTuple):
    """The keys that only Axolotl, LLaMA-Factory or ms-swift has. They take the rest from transformers, as TRL does."""

    marks: str
    """The keys by which its config is recognised. Spaces separate keys, here and in every table below."""
    advice: dict[str, str]


class Equivalent(NamedTuple):
    """Some keys of torchtune and of TRL, and what takes their place. fstep's keys stand in backticks."""

    torchtune: str
    trl: str
    advice: str


_AXOLOTL = {
    "base_model": "`model.name`, a hub name or a folder",
    "revision_of_model": Same("model.revision"),
    "model_type tokenizer_type processor_type": Needless("no classes are named: `model.name` gives them all"),
    "tokenizer_config": "the tokenizer is that of `model.name`",
    "chat_template chat_template_jinja": "`model.chat_template`, a file or a model's name; the default is its own",
    "tokens special_tokens eot_tokens": "`model.add_tokens` and `model.eos_token`; nothing is padded",
    "unfrozen_parameters": "`model.freeze`, with the opposite meaning",
    "freeze_mm_modules": "the towers are frozen unless `model.train_vision` is set",
    "processor_kwargs image_size": "`model.processor`, in the names of the model's own processor",
    "adapter": 'a `[lora]` section, and for qlora `model.quantize = "nf4"`',
    "quantize_moe_experts": Needless('`model.quantize = "nf4"` includes the experts'),
    "lora_model_dir": "give the adapter's folder as `model.name`",
    "lora_target_linear": "`lora.targets`, whose default is the linear layers and the experts",
    "peft_use_dora": Same("lora.dora"),
    "peft_use_rslora": Same("lora.rslora"),
    "datasets": "`data.path`, a list of files and hub sets",
    "pretraining_dataset streaming": "`data.path`, with `data.stream = true`",
    "streaming_multipack_buffer_size": Same("data.shuffle_buffer"),
    "type ds_type message_property_mappings": "the form of the rows in `data.path` is recognised",
    "field_messages field_prompt field_chosen field_rejected field_tools": "`data.columns`",
    "message_field_training message_field_training_detail": "the usual keys are read; rename others in `data.function`",
    "train_on_inputs roles_to_train train_on_eos train_on_eot": "`data.targets`; a turn includes its terminator",
    "sequence_len": "`data.max_length`",
    "excess_length_strategy": "`data.truncation`",
    "shuffle_merged_datasets": "`data.shuffle`",
    "dataset_prepared_path dataset_processes skip_prepare_dataset": (
        Needless("`data.path` is tokenized once, on every core, and cached")
    ),
    "sample_packing eval_sample_packing": Needless("packing is on (`execution.packed`), and changes no result"),
    "pad_to_sequence_len group_by_length": Needless("nothing is padded under `execution.packed`"),
    "micro_batch_size batch_size": "`train.batch_size`, which is the examples in one update, over all ranks",
    "num_epochs": "`train.epochs`, which may be a fraction",
    "optimizer": '`optimizer.kind`: adamw, sgd, muon or your own. For 8-bit Adam, `optimizer.moments = "8bit"`',
    "cosine_min_lr_ratio": "`optimizer.final_lr_ratio`",
    "lr_groups embedding_lr": "`optimizer.groups`",
    "rl reward_model": "`objective.kind`",
    "rl_beta dpo_beta orpo_alpha": Same("objective.beta"),
    "dpo_loss_type": "`objective.loss`",
    "dpo_label_smoothing": Same("objective.label_smoothing"),
    "kto_desirable_weight": Same("objective.desirable_weight"),
    "kto_undesirable_weight": Same("objective.undesirable_weight"),
    "trl": "GRPO's keys are in `[objective]`",
    "vllm": Needless("start the server yourself, and give its URL as `objective.engine`"),
    "val_set_size": "`eval.fraction`",
    "test_datasets": "`eval.path`",
    "evals_per_epoch": '`eval.every`, in steps or "epoch"',
    "generate_samples num_generation_samples": Needless("`eval.samples`"),
    "do_causal_lm_eval eval_causal_lm_metrics": "`eval.scores`",
    "eval_batch_size": Needless("evaluation is cut by `execution.microbatch_tokens`"),
    "saves_per_epoch": '`checkpoint.every`, in steps or "epoch"',
    "auto_resume_from_checkpoints": "run the same command again, with the same `output`",
    "wandb_project wandb_entity wandb_name wandb_watch wandb_log_model use_tensorboard use_mlflow": (
        Needless("`log.trackers` and `log.project`")
    ),
    "tf32": Needless("`execution.precision`"),
    "flash_attention sdp_attention flex_attention": Needless("`execution.packed` has its own attention"),
    "plugins lora_mlp_kernel lora_qkv_kernel lora_o_kernel": Needless("`execution.packed` has its own kernels"),
    "liger_rope liger_rms_norm liger_layer_norm liger_glu_activation liger_fused_linear_cross_entropy": (
        Needless("`execution.packed` chooses the kernels, among them Liger's if it is installed")
    ),
    "tiled_mlp tiled_mlp_num_shards": Needless("an example over `execution.microbatch_tokens` runs in chunks"),
    "fsdp_version dp_shard_size": Needless("`execution.shard`"),
    "dp_replicate_size": Needless("`execution.shard_group`, which is the ranks that share one copy"),
    "tensor_parallel_size": Same("execution.tensor_parallel"),
    "context_parallel_size sequence_parallel_degree": Same("execution.context_parallel"),
    "expert_parallel_size": Same("execution.expert_parallel"),
}
_LLAMA_FACTORY = {
    "stage pref_loss": "`objective.kind`, then for dpo `objective.loss`",
    "pref_beta": Same("objective.beta"),
    "pref_ftx": Same("objective.sft_weight"),
    "dpo_label_smoothing": Same("objective.label_smoothing"),
    "kto_chosen_weight": Same("objective.desirable_weight"),
    "kto_rejected_weight": Same("objective.undesirable_weight"),
    "reward_model ppo_epochs": "`objective.rewards` and `objective.epochs`",
    "ref_model": "the reference is `model.name` as the run found it",
    "moe_aux_loss_coef": Same("model.router_balance"),
    "finetuning_type freeze_trainable_layers": "a `[lora]` section, or `model.freeze`, or neither",
    "lora_target": "`lora.targets`, whose default is the linear layers and the experts",
    "additional_target": "`lora.train`",
    "adapter_name_or_path": "give the adapter's folder as `model.name`",
    "quantization_bit quantization_method": 'there is only 4-bit: `model.quantize = "nf4"`',
    "add_tokens add_special_tokens resize_vocab": "`model.add_tokens`",
    "freeze_vision_tower freeze_multi_modal_projector": "both are frozen unless `model.train_vision` is set",
    "image_max_pixels image_min_pixels": "`model.processor`, in the names of the model's own processor",
    "template": "the model's own is used, or `model.chat_template`",
    "enable_thinking": "`data.template_options`",
    "dataset_dir": "`data.path` names the files themselves, and no dataset_info.json is needed",
    "media_dir": Same("data.picture_root"),
    "mix_strategy interleave_probs": "`data.path.weight`, for each corpus",
    "max_samples": Same("data.max_rows"),
    "disable_shuffling": "`data.shuffle`, with the opposite meaning",
    "neat_packing": Needless("under `execution.packed`, no example attends to another"),
    "cutoff_len": "`data.max_length`",
    "train_on_prompt mask_history": "`data.targets`",
    "buffer_size": Same("data.shuffle_buffer"),
    "use_muon": '`optimizer.kind = "muon"`',
    "early_stopping_steps": "`eval.patience`",
    "preprocessing_num_workers overwrite_cache": Needless("`data.path` is tokenized once, on every core, and cached"),
    "val_size eval_dataset": "`eval.fraction` or `eval.path`",
    "predict_with_generate compute_accuracy": "`eval.scores`",
    "overwrite_output_dir": Needless("nothing is overwritten: a run resumes, or takes a new `output`"),
    "plot_loss": Needless("fstep plot draws the run in `output`"),
    "export_dir export_size": "the result is in `output`, under export/; see `export.merge` and `export.shard_size`",
    "pure_bf16": Needless("trained weights stay fp32 under any `execution.precision`"),
    "disable_gradient_checkpointing": Needless("`execution.recompute`, with the opposite meaning"),
    "flash_attn enable_liger_kernel use_unsloth": Needless("`execution.packed` has its own attention and kernels"),
}
_SWIFT = {
    "model adapters": "`model.name`, a hub name, a folder or an adapter",
    "rlhf_type": "`objective.kind`",
    "multi_turn_scheduler max_turns": "`objective.tools` or `objective.environment`, and `objective.max_turns`",
    "train_type tuner_type": "a `[lora]` section, or none",
    "target_modules": "`lora.targets`, whose default is the linear layers and the experts",
    "freeze_vit freeze_aligner": "both are frozen unless `model.train_vision` is set",
    "ROOT_IMAGE_DIR": "`data.picture_root`, in place of that environment variable",
    "max_pixels": "`model.processor`, in the names of the model's own processor",
    "template": "the model's own is used, or `model.chat_template`",
    "system": "add the system turn to the rows, or in `data.function`",
    "loss_scale": "`data.targets`, and a weight on a message",
    "truncation_strategy": "`data.truncation`",
    "shuffle_buffer_size": Same("data.shuffle_buffer"),
    "early_stop_interval": "`eval.patience`",
    "predict_with_generate eval_use_evalscope": "`eval.scores`",
    "overlong_filter": Same("objective.mask_cut_off"),
    "dynamic_sample": Same("objective.refill"),
    "sequence_parallel_size": Same("execution.context_parallel"),
    "expert_model_parallel_size": Same("execution.expert_parallel"),
    "split_dataset_ratio val_dataset": "`eval.fraction` or `eval.path`",
}

TRAINERS = {
    "Axolotl": Trainer(
        "base_model sequence_len micro_batch_size val_set_size sample_packing train_on_inputs", _AXOLOTL
    ),
    "LLaMA-Factory": Trainer("finetuning_type cutoff_len lora_target dataset_dir", _LLAMA_FACTORY),
    "ms-swift": Trainer("train_type tuner_type rlhf_type split_dataset_ratio", _SWIFT),
}

_ROWS = {
    "Model": [
        ("checkpointer checkpoint_dir", "model_name_or_path", "`model.name`, a hub name or a folder"),
        (
            "_component_ model_type checkpoint_files",
            "",
            Needless("no classes or files are named: `model.name` gives the model"),
        ),
        (
            "tokenizer",
            "pad_token pad_to_multiple_of",
            Needless("the tokenizer is that of `model.name`, and nothing is padded"),
        ),
        ("", "model_revision", Same("model.revision")),
        ("", "trust_remote_code", Same("model.trust_remote_code")),
        ("", "model_init_kwargs", "save the model that you want to a folder, and give it as `model.name`"),
        ("", "chat_template_path", Same("model.chat_template")),
        ("prompt_template new_system_prompt", "", "build the row in `data.function`, or set `model.chat_template`"),
        ("resize_token_embeddings", "", "`model.add_tokens`"),
        ("", "eos_token", Same("model.eos_token")),
        ("", "disable_dropout", "`model.dropout`, with the opposite meaning"),
        ("", "router_aux_loss_coef", Same("model.router_balance")),
        ("", "use_peft lora_task_type", "a `[lora]` section, which may be empty"),
        ("lora_rank", "lora_r", Same("lora.rank")),
        ("lora_alpha", "lora_alpha", Same("lora.alpha")),
        ("lora_dropout", "lora_dropout", Same("lora.dropout")),
        (
            "lora_attn_modules apply_lora_to_mlp apply_lora_to_output",
            "lora_target_modules",
            "`lora.targets`, in transformers' names, such as o_proj and lm_head",
        ),
        ("", "lora_modules_to_save", "`lora.train`"),
        ("", "lora_target_parameters", "`lora.targets`, whose default includes the experts"),
        ("use_dora", "use_dora", Same("lora.dora")),
        ("", "use_rslora", Same("lora.rslora")),
        ("quantize_base", "load_in_4bit bnb_4bit_quant_type", '`model.quantize = "nf4"`'),
        ("", "load_in_8bit", 'there is only 4-bit: `model.quantize = "nf4"`'),
    ],
    "Data": [
        ("dataset data_files", "dataset_name datasets", "`data.path`"),
        ("", "dataset_config dataset_train_split", "`data.path.subset` and `data.path.split`"),
        ("column_map conversation_column", "dataset_text_field", "`data.columns`"),
        ("image_dir", "", "`data.picture_root`"),
        ("conversation_style", "", "the form of the rows in `data.path` is recognised"),
        ("max_seq_len", "max_length max_seq_length max_prompt_length", "`data.max_length`"),
        ("truncation_type", "truncation_mode", '`data.truncation`, where "right" keeps the start'),
        ("train_on_input masking_strategy", "completion_only_loss assistant_only_loss", "`data.targets`"),
        ("", "chat_template_kwargs", Same("data.template_options")),
        ("", "dataset_streaming streaming", "`data.stream = true`, which needs `train.steps`"),
        ("shuffle", "shuffle_dataset train_sampling_strategy", "`data.shuffle`"),
        (
            "packed",
            "packing packing_strategy padding_free eval_packing",
            Needless("packing is on (`execution.packed`), and `train.batch_size` counts examples, not packs"),
        ),
        (
            "",
            "dataset_num_proc dataloader_num_workers remove_unused_columns",
            Needless("`data.path` is tokenized once, on every core, and cached"),
        ),
    ],
    "Updates": [
        (
            "batch_size gradient_accumulation_steps",
            "per_device_train_batch_size gradient_accumulation_steps",
            "`train.batch_size`, which is batch per device x accumulation steps x data-parallel ranks. "
            "`execution.microbatch_tokens` bounds the memory",
        ),
        ("epochs", "num_train_epochs", "`train.epochs`, which may be a fraction"),
        ("", "max_steps", "`train.steps`"),
        ("max_steps_per_epoch", "", Same("train.max_steps_per_epoch")),
        ("", "data_seed", Needless("`seed`")),
        (
            "fused optimizer_in_bwd",
            "optim optim_args",
            '`optimizer.kind`: adamw, sgd, muon or your own. For 8-bit Adam, `optimizer.moments = "8bit"`',
        ),
        ("", "learning_rate", Same("optimizer.lr")),
        ("", "weight_decay", Same("optimizer.weight_decay")),
        ("", "adam_beta1 adam_beta2 adam_epsilon", "`optimizer.betas` and `optimizer.eps`"),
        ("clip_grad_norm", "max_grad_norm", Same("optimizer.clip_norm")),
        (
            "lr_scheduler",
            "lr_scheduler_type lr_scheduler_kwargs",
            "`optimizer.schedule`: cosine, linear, constant or wsd; then `optimizer.final_lr_ratio` and "
            "`optimizer.cooldown_ratio`",
        ),
        (
            "num_warmup_steps",
            "warmup_steps",
            "`optimizer.warmup_steps`; for a share of the run, `optimizer.warmup_ratio`",
        ),
        ("", "warmup_ratio", "`optimizer.warmup_ratio`"),
    ],
    "Objectives": [
        ("loss", "loss_type", "`objective.kind`, then `objective.loss`, and for grpo `objective.normalization`"),
        ("", "beta", "`objective.beta`; for distill, `objective.divergence` and `objective.jsd_weight`"),
        ("", "loss_weights cpo_alpha", "`objective.sft_weight` adds an SFT term to dpo"),
        ("", "label_smoothing", Same("objective.label_smoothing")),
        ("", "desirable_weight", Same("objective.desirable_weight")),
        ("", "undesirable_weight", Same("objective.undesirable_weight")),
        ("", "simpo_gamma discopop_tau", "`objective.gamma` and `objective.tau`"),
        ("ref_checkpointer", "precompute_ref_log_probs", "the reference is `model.name` as the run found it"),
        ("", "center_rewards_coefficient", Same("objective.center_weight")),
        ("teacher_model teacher_checkpointer", "teacher_model_name_or_path", "`objective.teacher`"),
        ("kd_loss kd_ratio", "", "`objective.divergence`, and `objective.sft_weight` at (1 - kd_ratio) / kd_ratio"),
        ("", "reward_funcs reward_weights", "`objective.rewards`, each with its `objective.rewards.weight`"),
        ("", "num_generations", "`objective.group_size`; `train.batch_size` counts prompts, not completions"),
        ("", "max_completion_length", "`objective.max_new_tokens`"),
        ("", "temperature", Same("objective.temperature")),
        ("", "top_k", "`objective.top_k`"),
        ("", "top_p", Same("objective.top_p")),
        ("", "scale_rewards", "`objective.scale_rewards`, which is by group or off"),
        ("", "epsilon", Same("objective.clip_low")),
        ("", "epsilon_high", Same("objective.clip_high")),
        ("", "num_iterations", Same("objective.epochs")),
        ("", "steps_per_generation generation_batch_size", "a step is one rollout, cut into `objective.minibatches`"),
        ("", "mask_truncated_completions", Same("objective.mask_cut_off")),
        ("", "importance_sampling_level", '`objective.loss = "gspo"`'),
        ("", "tools environment_factory", "`objective.tools` and `objective.environment`"),
        ("", "max_tool_calling_iterations", "`objective.max_turns`, which is one more"),
        (
            "",
            "use_vllm vllm_mode vllm_server_base_url vllm_server_host vllm_server_port",
            Needless("`objective.engine`, the URL of a vLLM server; without it, the model in training samples"),
        ),
        ("", "vllm_server_timeout", Needless("`objective.engine_timeout`")),
        (
            "",
            "vllm_importance_sampling_mode vllm_importance_sampling_clip_max vllm_importance_sampling_cap",
            "`objective.engine_ratio_cap`, which truncates each token's ratio",
        ),
    ],
    "Evaluating, saving and logging": [
        ("output_dir", "output_dir run_name", "`output`"),
        ("dataset_val", "dataset_test_split test_split_size do_eval", "`eval.path` or `eval.fraction`"),
        ("run_val_every_n_steps", "eval_steps eval_strategy", '`eval.every`, in steps or "epoch"'),
        ("", "eval_on_start", Same("eval.at_start")),
        ("", "early_stopping_patience early_stopping_threshold", "`eval.patience` and `eval.min_delta`"),
        (
            "batch_size_val",
            "per_device_eval_batch_size",
            Needless("evaluation is cut by `execution.microbatch_tokens`"),
        ),
        (
            "save_every_n_steps save_every_n_epochs",
            "save_steps save_strategy",
            '`checkpoint.every`, in steps or "epoch"',
        ),
        ("keep_last_n_checkpoints", "save_total_limit", Same("checkpoint.keep")),
        ("enable_async_checkpointing", "", Same("checkpoint.background")),
        (
            "",
            "load_best_model_at_end metric_for_best_model greater_is_better",
            "`checkpoint.lowest` or `checkpoint.highest` keeps it, and with `eval.patience` it is exported",
        ),
        (
            "resume_from_checkpoint recipe_checkpoint",
            "resume_from_checkpoint",
            "run the same command again, with the same `output`",
        ),
        ("save_adapter_weights_only", "", Needless("`export.merge`, with the opposite meaning")),
        (
            "",
            "push_to_hub hub_model_id hub_token",
            Needless("fstep export --hub uploads the result, which is in `output`"),
        ),
        ("log_every_n_steps", "logging_steps logging_strategy", Needless("`log.every`, in steps")),
        ("log_peak_memory_stats", "skip_memory_metrics", Same("log.peak_memory")),
        ("metric_logger", "report_to", Needless("`log.trackers`")),
        ("", "log_completions", Needless("`eval.samples`")),
    ],
    "Speed and memory": [
        ("device", "use_cpu", Needless("`execution.device`")),
        (
            "dtype",
            "bf16 fp16 dtype torch_dtype",
            Needless("`execution.precision`, by default bf16 on a GPU; `export.dtype` for the result"),
        ),
        (
            "enable_activation_checkpointing",
            "activation_checkpointing gradient_checkpointing gradient_checkpointing_kwargs",
            Needless("`execution.recompute`, which is on where the memory needs it"),
        ),
        ("enable_activation_offloading fsdp_cpu_offload", "activation_offloading", Needless("`execution.offload`")),
        ("compile", "torch_compile", Needless("`execution.compile`")),
        (
            "",
            "attn_implementation use_liger_kernel",
            Needless("`execution.packed` has its own attention and chunked head"),
        ),
        ("data_parallel_shard_dim custom_sharded_layers", "fsdp fsdp_config deepspeed", Needless("`execution.shard`")),
        (
            "data_parallel_replicate_dim",
            "",
            Needless("`execution.shard_group`, which is the ranks that share one copy"),
        ),
        (
            "tensor_parallel_dim tensor_parallel_plan context_parallel_dim",
            "parallelism_config",
            "`execution.tensor_parallel` and `execution.context_parallel`",
        ),
        ("cudnn_deterministic_mode", "full_determinism", Same("execution.deterministic")),
    ],
}
EQUIVALENTS = {topic: [Equivalent(*row) for row in rows] for topic, rows in _ROWS.items()}
_ADVICE = {key: advice for rows in _ROWS.values() for tune, trl, advice in rows for key in f"{tune} {trl}".split()}


def advice_for(trainer: str) -> dict[str, str]:
    """Return the advice on each key that a trainer may have: its own keys, and those of TRL and torchtune."""
    rows = TRAINERS[trainer].advice if trainer in TRAINERS else {}
    return _ADVICE | {key: advice for keys, advice in rows.items() for key in keys.split()}


def marked_trainer(keys: Iterable[str]) -> str:
    """Return which of `TRAINERS` a config with these keys belongs to, or an empty name."""
    names = {str(key).replace("-", "_") for key in keys}
    return next((name for name, trainer in TRAINERS.items() if names & set(trainer.marks.split())), "")


def refuse_foreign(tree: dict[str, Any], known: set[str]) -> None:
    """Refuse a config with other trainers' keys, and give all their equivalents. `known` has our own keys, dotted."""
    sections = {key.rpartition(".")[0] for key in known}
    whose = marked_trainer(tree)
    table = advice_for(whose)

    def foreign(value: Any, path: str) -> Iterator[tuple[str, str]]:
        if isinstance(value, list):
            for item in value:
                yield from foreign(item, path)
        elif isinstance(value, dict) and (path in sections or path not in known):  # else its keys are the user's own
            for name, item in value.items():
                key = f"{path}.{name}" if path else name
                is_ours = key in known and (key not in sections or isinstance(item, dict))
                if not is_ours and (advice := table.get(name.replace("-", "_"))):
                    yield key, advice
                yield from foreign(item, key)

    keys: dict[str, list[str]] = {}
    for key, advice in dict(foreign(tree, "")).items():
        keys.setdefault(advice.replace("`", ""), []).append(key)
    if keys:
        owner = f"{whose}'s" if whose else "torchtune's or TRL's"
        raise InputError(
            f"these keys are {owner}. In fstep:\n"
            + "".join(f"  {', '.join(names)} -> {advice}.\n" for advice, names in keys.items())
            + "fstep convert writes the config for you. docs/moving-over.md says where the numbers will differ."
        )
