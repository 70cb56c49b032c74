"""Random models in the shapes of published ones, with a tokenizer and rows of their own. Nothing is downloaded."""

import json
import random
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast


def _qwen3(layers: int, width: int, inner: int, heads: int, tied: bool) -> dict[str, Any]:
    sizes = {"num_hidden_layers": layers, "hidden_size": width, "intermediate_size": inner, "vocab_size": 151936}
    attention = {"num_attention_heads": heads, "num_key_value_heads": 8, "head_dim": 128}
    return {"model_type": "qwen3", "tie_word_embeddings": tied, **sizes, **attention}


SHAPES = {
    "qwen3-0.6b": _qwen3(28, 1024, 3072, 16, True),
    "qwen3-1.7b": _qwen3(28, 2048, 6144, 16, True),
    "qwen3-8b": _qwen3(36, 4096, 12288, 32, False),
}
_WINDOWED = {"sliding_window": 12, "layer_types": ["sliding_attention", "full_attention"]}
_FAMILIES: dict[str, dict[str, Any]] = {
    "dense": {"model_type": "qwen3"},
    "hybrid": {
        "model_type": "qwen3_5_text",
        "layer_types": ["linear_attention", "full_attention"],
        **{f"linear_num_{kind}_heads": 2 for kind in ("key", "value")},
        **{f"linear_{kind}_head_dim": 32 for kind in ("key", "value")},
    },
    "mixture": {"model_type": "qwen3_moe", "num_experts": 8, "num_experts_per_tok": 4, "moe_intermediate_size": 64},
    "soft caps": {"model_type": "gemma2", "attn_logit_softcapping": 2.0, "final_logit_softcapping": 5.0, **_WINDOWED},
    "sinks": {"model_type": "gpt_oss", "num_local_experts": 4, "num_experts_per_tok": 2, **_WINDOWED},
    "biases": {"model_type": "qwen2", "tie_word_embeddings": True},
}


def small(family: str, simulated: bool) -> dict[str, Any]:
    """The config of a model of two layers. On a GPU their heads have the usual width."""
    width, heads, vocabulary = (32, 2, 304) if simulated else (512, 4, 5000)
    sizes = {"num_hidden_layers": 2, "hidden_size": width, "intermediate_size": 2 * width, "vocab_size": vocabulary}
    attention = {"num_attention_heads": heads, "num_key_value_heads": heads // 2, "head_dim": width // heads}
    return {**sizes, **attention, "initializer_range": width**-0.5, **_FAMILIES[family]}


def save(shape: dict[str, Any], folder: Path, seed: int = 0) -> str:
    """Save a random model in bf16, as models are published. Token n is the word "wn"."""
    config = AutoConfig.for_model(**shape, pad_token_id=0, eos_token_id=1, bos_token_id=None)
    torch.manual_seed(seed)
    with torch.device("cuda" if shape["hidden_size"] > 512 else "cpu"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    for name, weight in model.named_parameters():
        if name.endswith("A_log"):  # as it is drawn, a recurrent layer forgets at once, and magnifies any rounding
            weight.data.fill_(-3)
    model.save_pretrained(folder)
    vocabulary = {f"w{n}": n for n in range(2, config.vocab_size)} | {"<pad>": 0, "<eos>": 1}
    words = Tokenizer(models.WordLevel(vocabulary, "w2"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="<eos>").save_pretrained(folder)
    return str(folder)


def write_rows(path: Path, count: int, vocabulary: int, **lengths: tuple[int, int]) -> str:
    """Write rows in which each field is random words, as many as an even draw between its two `lengths`."""
    draw = random.Random(0)

    def text(fewest: int, most: int) -> str:
        return "".join(f" w{n}" for n in draw.choices(range(3, vocabulary), k=draw.randint(fewest, most)))

    rows = ({field: text(*bounds) for field, bounds in lengths.items()} for _ in range(count))
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)
