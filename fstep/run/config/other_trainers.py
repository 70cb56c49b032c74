"""The keys that only Axolotl, LLaMA-Factory or ms-swift has. They take the rest from transformers, as TRL does."""

from typing import NamedTuple


class Trainer(NamedTuple):
    marks: str
    """The keys by which its config is known. Spaces part keys, here and below."""
    advice: dict[str, str]


_AXOLOTL = {
    "base_model": "`model.name`, a hub name or a folder",
    "revision_of_model": "`model.revision`",
    "model_type tokenizer_type tokenizer_config processor_type": "no classes are named: `model.name` gives them all",
    "chat_template chat_template_jinja": "`model.chat_template`, a file or a model's name; the default is its own",
    "tokens special_tokens eot_tokens": "`model.add_tokens` and `model.eos_token`; nothing is padded",
    "unfrozen_parameters": "`model.freeze`, with the opposite meaning",
    "freeze_mm_modules": "the towers are frozen unless `model.train_vision` is set",
    "processor_kwargs image_size": "`model.processor`, in the names of the model's own processor",
    "adapter": 'a `[lora]` section, and for qlora `model.quantize = "nf4"`',
    "quantize_moe_experts": '`model.quantize = "nf4"` includes the experts',
    "lora_model_dir": "give the adapter's folder as `model.name`",
    "lora_target_linear": "`lora.targets`, whose default is the linear layers and the experts",
    "peft_use_dora": "`lora.dora`",
    "peft_use_rslora": "`lora.rslora`",
    "datasets": "`data.path`, a list of files and hub sets",
    "pretraining_dataset streaming": "`data.path`, with `data.stream = true`",
    "streaming_multipack_buffer_size": "`data.shuffle_buffer`",
    "type ds_type message_property_mappings": "the form of the rows in `data.path` is recognised",
    "field_messages field_prompt field_chosen field_rejected field_tools": "`data.columns`",
    "message_field_training message_field_training_detail": "the usual keys are read; rename others in `data.function`",
    "train_on_inputs roles_to_train train_on_eos train_on_eot": "`data.targets`; a turn includes its terminator",
    "sequence_len": "`data.max_length`",
    "excess_length_strategy": "`data.truncation`",
    "shuffle_merged_datasets": "`data.shuffle`",
    "dataset_prepared_path dataset_processes skip_prepare_dataset": (
        "`data.path` is tokenized once, on every core, and cached"
    ),
    "sample_packing eval_sample_packing": "packing is on (`execution.packed`), and changes no result",
    "pad_to_sequence_len group_by_length": "nothing is padded under `execution.packed`",
    "micro_batch_size batch_size": "`train.batch_size`, which is the examples in one update, over all ranks",
    "num_epochs": "`train.epochs`",
    "optimizer": '`optimizer.kind`: adamw, sgd, muon or your own. For 8-bit Adam, `optimizer.moments = "8bit"`',
    "cosine_min_lr_ratio": "`optimizer.final_lr_ratio`",
    "lr_groups embedding_lr": "`optimizer.groups`",
    "rl reward_model": "`objective.kind`",
    "rl_beta dpo_beta orpo_alpha": "`objective.beta`",
    "dpo_loss_type dpo_label_smoothing": "`objective.loss` and `objective.label_smoothing`",
    "kto_desirable_weight kto_undesirable_weight": "`objective.desirable_weight` and `objective.undesirable_weight`",
    "trl": "GRPO's keys are in `[objective]`",
    "vllm": "start the server yourself, and give its URL as `objective.engine`",
    "val_set_size": "`eval.fraction`",
    "test_datasets": "`eval.path`",
    "evals_per_epoch": "`eval.every`, in steps",
    "generate_samples num_generation_samples": "`eval.samples`",
    "eval_batch_size": "evaluation is cut by `execution.microbatch_tokens`",
    "saves_per_epoch": "`checkpoint.every`, in steps, or `checkpoint.minutes`",
    "auto_resume_from_checkpoints": "run the same command again, with the same `output`",
    "wandb_project wandb_entity wandb_name wandb_watch wandb_log_model use_tensorboard use_mlflow": (
        "`log.trackers` and `log.project`"
    ),
    "tf32": "`execution.precision`",
    "flash_attention sdp_attention flex_attention": "`execution.packed` has its own attention",
    "plugins lora_mlp_kernel lora_qkv_kernel lora_o_kernel": "`execution.packed` has its own kernels",
    "liger_rope liger_rms_norm liger_layer_norm liger_glu_activation liger_fused_linear_cross_entropy": (
        "`execution.packed` chooses the kernels, among them Liger's if it is installed"
    ),
    "tiled_mlp tiled_mlp_num_shards": "an example over `execution.microbatch_tokens` runs in chunks",
    "fsdp_version dp_shard_size": "`execution.shard`",
    "dp_replicate_size": "`execution.shard_group`, which is the ranks that share one copy",
    "tensor_parallel_size": "`execution.tensor_parallel`",
    "context_parallel_size sequence_parallel_degree": "`execution.context_parallel`",
}
_LLAMA_FACTORY = {
    "stage pref_loss": "`objective.kind`, then for dpo `objective.loss`",
    "pref_beta": "`objective.beta`",
    "pref_ftx": "`objective.sft_weight`",
    "dpo_label_smoothing": "`objective.label_smoothing`",
    "kto_chosen_weight kto_rejected_weight": "`objective.desirable_weight` and `objective.undesirable_weight`",
    "reward_model ppo_epochs": "`objective.rewards` and `objective.epochs`",
    "ref_model": "the reference is `model.name` as the run found it",
    "moe_aux_loss_coef": "`model.router_balance`",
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
    "media_dir": "a picture's path starts at the folder of its file in `data.path`",
    "mix_strategy interleave_probs": "`data.path.weight`, for each corpus",
    "max_samples": "`train.steps` or `train.max_steps_per_epoch` shortens a run",
    "disable_shuffling": "`data.shuffle`, with the opposite meaning",
    "neat_packing": "under `execution.packed`, no example attends to another",
    "cutoff_len": "`data.max_length`",
    "train_on_prompt mask_history": "`data.targets`",
    "buffer_size": "`data.shuffle_buffer`",
    "use_muon": '`optimizer.kind = "muon"`',
    "early_stopping_steps": "`eval.patience`",
    "preprocessing_num_workers overwrite_cache": "`data.path` is tokenized once, on every core, and cached",
    "val_size eval_dataset": "`eval.fraction` or `eval.path`",
    "overwrite_output_dir": "nothing is overwritten: a run resumes, or takes a new `output`",
    "plot_loss": "fstep plot draws the run in `output`",
    "export_dir export_size": "the result is in `output`, under export/; see `export.merge` and `export.shard_size`",
    "pure_bf16": "trained weights stay fp32 under any `execution.precision`",
    "disable_gradient_checkpointing": "`execution.recompute`, with the opposite meaning",
    "flash_attn enable_liger_kernel use_unsloth": "`execution.packed` has its own attention and kernels",
}
_SWIFT = {
    "model adapters": "`model.name`, a hub name, a folder or an adapter",
    "rlhf_type": "`objective.kind`",
    "multi_turn_scheduler max_turns": "`objective.tools` or `objective.environment`, and `objective.max_turns`",
    "train_type tuner_type": "a `[lora]` section, or none",
    "target_modules": "`lora.targets`, whose default is the linear layers and the experts",
    "freeze_vit freeze_aligner": "both are frozen unless `model.train_vision` is set",
    "max_pixels": "`model.processor`, in the names of the model's own processor",
    "template": "the model's own is used, or `model.chat_template`",
    "loss_scale": "`data.targets`, and a weight on a message",
    "truncation_strategy": "`data.truncation`",
    "shuffle_buffer_size": "`data.shuffle_buffer`",
    "early_stop_interval": "`eval.patience`",
    "sequence_parallel_size": "`execution.context_parallel`",
    "split_dataset_ratio val_dataset": "`eval.fraction` or `eval.path`",
}

TRAINERS = {
    "Axolotl": Trainer(
        "base_model sequence_len micro_batch_size val_set_size sample_packing train_on_inputs", _AXOLOTL
    ),
    "LLaMA-Factory": Trainer("finetuning_type cutoff_len lora_target dataset_dir", _LLAMA_FACTORY),
    "ms-swift": Trainer("train_type tuner_type rlhf_type split_dataset_ratio", _SWIFT),
}
