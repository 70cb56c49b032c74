"""Account for the keys that no trainer's rule has used: copy the plain renames, and give a reason for each other."""

from fnmatch import fnmatchcase

import msgspec

from fstep import settings
from fstep.convert.draft import Draft, Note
from fstep.objectives.config import BUILT_IN
from fstep.run.config.equivalents import Needless, Same, advice_for
from fstep.run.config.sections import Config

_NEEDLESS = {
    "it is about speed or memory, which [execution] decides by itself": (
        "*_kernel *_kernels kernel_config.* liger_* flash_* flex_attn* attn_impl* attention_backend *cross_entropy* "
        "*_fusion *_fusion_impl experts_impl* use_scattermoe use_sonicmoe use_flex *gradient_checkpointing* ac_* "
        "recompute_* *offload* low_cpu_* device_map* sleep_level move_model_batches use_logits_to_keep bfloat16 "
        "float16 torch_compile_* optimizer.fused optimizer_in_bwd moe_grouped_gemm moe_shared_expert_overlap overlap_* "
        "*double_quant* bnb_4bit_compute_dtype use_kt kt_* loss.num_output_chunks gemma4_hybrid_attn_impl"
    ),
    "it is about how the work is spread over devices, which changes no result here": (
        "ddp* *_parallel_size expert_parallel_* sequence_parallel *_parallel_plan* use_ray ray_* num_processes "
        "use_distributed_* local_rank *_pipeline_num_layers"
    ),
    "the rows are tokenized once, on every core, and cached": (
        "dataloader_num* dataloader_p* dataloader.num_workers dataloader.p* *collate_fn load_from_cache_file "
        "lazy_tokenize preprocessing_* dataset_num_proc"
    ),
    "it is about sampling with vLLM, which takes a server's URL in objective.engine": "vllm_* vllm.* trl.vllm_*",
    "it is about logs, which [log] decides": (
        "*swanlab* wandb_* mlflow_* *otel* profiler.* metric_logger.* log_level logging_* debug run_name strict "
        "loss_watchdog_* log_entropy"
    ),
    "it is about what is saved, which [checkpoint] and [export] decide": (
        "save_only_model save_safetensors no_save_* merge_lora finetune checkpointer.* save_every_n_epochs"
    ),
    "the tokenizer and the classes are those of model.name": (
        "tokenizer._component_ tokenizer.*path tokenizer.*file tokenizer_use_fast tokenizer_legacy"
    ),
    "credentials come from the environment, and are never copied": "*hub_token *_auth_token token *api_key",
}
"""More keys that do not change what is learned, as shell patterns, under the reason. The hints have the others."""
_KINDS: dict[type, type] = {
    msgspec.inspect.StrType: str,
    msgspec.inspect.IntType: int,
    msgspec.inspect.FloatType: float,
    msgspec.inspect.BoolType: bool,
}


def carry_renames(draft: Draft) -> None:
    """Copy each setting that fstep has under another name, or the trainer's default for it."""
    renames: dict[str, list[str]] = {}
    for name, advice in advice_for(draft.source.trainer).items():
        if isinstance(advice, Same):
            renames.setdefault(advice.key, []).append(name)
    objective = BUILT_IN[draft.ours["objective.kind"]]
    types = dict(settings.keys(Config[objective]))  # type: ignore[valid-type]
    for key, spellings in renames.items():
        names = " ".join(spellings)
        section = key.partition(".")[0]
        if key in draft.ours or key not in types:
            continue
        if section in ("lora", "eval") and not draft.has(section):
            draft.leave(names, f"the run has no [{section}]")
        elif section == "lora" and draft.continues_adapter and key != "lora.dropout":
            draft.leave(names, "the adapter has its own")
        elif key == "data.shuffle_buffer" and not draft.ours.get("data.stream"):
            draft.leave(names, "only a stream has a buffer")
        elif key == "checkpoint.keep" and (draft.get(names, int) or 0) < 1:
            draft.leave(names, "checkpoint.keep takes a number, and keeps 2 by default")
        elif key == "data.max_rows" and draft.ours.get("data.stream"):
            continue
        else:
            draft.carry(key, names, _KINDS.get(type(types[key]), object))


def explain(draft: Draft) -> None:
    """Give the reason for every key that is left. One that is not known to be harmless gets a warning."""
    hints = advice_for(draft.source.trainer)
    for key, value in list(draft.unaccounted()):
        hint = hints.get(key.rpartition(".")[2])
        text = (hint or "").replace("`", "")
        if value in (None, "", [], {}) or value is False:
            note = Note("left out", (key,), "it is empty or off")
        elif reason := _needless(key):
            note = Note("left out", (key,), reason)
        elif isinstance(hint, Needless):
            note = Note("left out", (key,), f"not needed. In fstep: {text}")
        elif hint:
            note = Note("differs", (key,), f"not carried over. In fstep: {text}")
        else:
            note = Note("differs", (key,), "not carried over, since fstep has no such setting")
        draft.notes.append(note)


def _needless(key: str) -> str | None:
    for reason, patterns in _NEEDLESS.items():
        if any(fnmatchcase(key, pattern) for pattern in patterns.split()):
            return reason
    return None
