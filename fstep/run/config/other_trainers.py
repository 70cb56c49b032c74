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
    "trust_remote_code": "`model.trust_remote_code`",
    "chat_template chat_template_jinja": "`model.chat_template`, a file or a model's name; the default is its own",
    "tokens special_tokens eot_tokens": "`model.add_tokens` and `model.eos_token`; nothing is padded",
    "unfrozen_parameters": "`model.freeze`, with the opposite meaning",
    "adapter": 'a `[lora]` section, and for qlora `model.quantize = "nf4"`',
    "load_in_8bit": 'there is only 4-bit: `model.quantize = "nf4"`',
    "lora_model_dir": "give the adapter's folder as `model.name`",
    "lora_target_linear lora_target_parameters": "`lora.targets`, whose default is the linear layers and the experts",
    "peft_use_dora": "`lora.dora`",
    "peft_use_rslora": "`lora.rslora`",
    "datasets": "`data.path`, a list of files and hub sets",
    "pretraining_dataset streaming": "`data.path`, with `data.stream = true`",
    "type ds_type message_property_mappings": "the form of the rows in `data.path` is recognised",
    "field_messages field_prompt field_chosen field_rejected field_tools": "`data.columns`",
    "message_field_training message_field_training_detail": "the usual keys are read; rename others in `data.function`",
    "train_on_inputs roles_to_train train_on_eos train_on_eot": "`data.targets`; a turn includes its terminator",
    "sequence_len": "`data.max_length`",
    "excess_length_strategy": "`data.truncation`",
    "shuffle_merged_datasets": "`data.shuffle`",
    "dataset_prepared_path dataset_processes": "`data.path` is tokenized once, on every core, and cached",
    "sample_packing eval_sample_packing": "packing is on (`execution.packed`), and changes no result",
    "pad_to_sequence_len group_by_length": "nothing is padded under `execution.packed`",
    "micro_batch_size": "`train.batch_size`, which is the examples in one update, over all ranks",
    "num_epochs": "`train.epochs`",
    "optimizer": '`optimizer.kind`: adamw, sgd, muon or your own. For 8-bit Adam, `optimizer.moments = "8bit"`',
    "cosine_min_lr_ratio": "`optimizer.final_lr_ratio`",
    "rl reward_model": "`objective.kind`",
    "rl_beta": "`objective.beta`",
    "val_set_size": "`eval.fraction`",
    "test_datasets": "`eval.path`",
    "evals_per_epoch": "`eval.every`, in steps",
    "eval_batch_size": "evaluation is cut by `execution.microbatch_tokens`",
    "saves_per_epoch": "`checkpoint.every`, in steps, or `checkpoint.minutes`",
    "auto_resume_from_checkpoints": "run the same command again, with the same `output`",
    "wandb_project wandb_entity wandb_name wandb_watch wandb_log_model use_tensorboard use_mlflow": (
        "`log.trackers` and `log.project`"
    ),
    "tf32": "`execution.precision`",
    "flash_attention sdp_attention flex_attention": "`execution.packed` has its own attention",
    "plugins lora_mlp_kernel lora_qkv_kernel lora_o_kernel": "`execution.packed` has its own kernels",
    "fsdp_version dp_shard_size": "`execution.shard`",
    "tensor_parallel_size": "`execution.tensor_parallel`",
    "context_parallel_size sequence_parallel_degree": "`execution.context_parallel`",
}
_LLAMA_FACTORY = {
    "stage pref_loss": "`objective.kind`, then for dpo `objective.loss`",
    "pref_beta": "`objective.beta`",
    "finetuning_type": "a `[lora]` section, or `model.freeze`, or neither",
    "lora_target": "`lora.targets`, whose default is the linear layers and the experts",
    "adapter_name_or_path": "give the adapter's folder as `model.name`",
    "quantization_bit": 'there is only 4-bit: `model.quantize = "nf4"`',
    "trust_remote_code": "`model.trust_remote_code`",
    "template": "the model's own is used, or `model.chat_template`",
    "dataset_dir": "`data.path` names the files themselves, and no dataset_info.json is needed",
    "cutoff_len": "`data.max_length`",
    "train_on_prompt mask_history": "`data.targets`",
    "buffer_size": "`data.shuffle_buffer`",
    "use_muon": '`optimizer.kind = "muon"`',
    "early_stopping_steps": "`eval.patience`",
    "preprocessing_num_workers overwrite_cache": "`data.path` is tokenized once, on every core, and cached",
    "val_size eval_dataset": "`eval.fraction` or `eval.path`",
}
_SWIFT = {
    "model adapters": "`model.name`, a hub name, a folder or an adapter",
    "rlhf_type": "`objective.kind`",
    "train_type tuner_type": "a `[lora]` section, or none",
    "target_modules": "`lora.targets`, whose default is the linear layers and the experts",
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
