"""Models with random weights, in the proportions of published ones that are too large to train on a few cores."""

from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

_COMMON = {"hidden_size": 512, "num_attention_heads": 8, "num_key_value_heads": 2, "tie_word_embeddings": True}
SHAPES: dict[str, dict[str, Any]] = {
    "hybrid": {
        "model_type": "qwen3_5_text",
        "num_hidden_layers": 12,
        "full_attention_interval": 4,
        "intermediate_size": 1792,
        "head_dim": 128,
        "linear_num_key_heads": 8,
        "linear_num_value_heads": 8,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
    },
    "mixture": {
        "model_type": "qwen3_moe",
        "num_hidden_layers": 8,
        "num_experts": 64,
        "num_experts_per_tok": 4,
        "moe_intermediate_size": 192,
        "head_dim": 64,
        "router_aux_loss_coef": 0.0,  # TRL balances each microbatch alone, so its loss would depend on its setting
    },
}


def save(shape: str, tokenizer: Any, folder: Path) -> str:
    special = {f"{name}_token_id": getattr(tokenizer, f"{name}_token_id") for name in ("bos", "eos", "pad")}
    config = AutoConfig.for_model(**_COMMON | SHAPES[shape], vocab_size=len(tokenizer), **special)
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config, dtype=torch.float32).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)
