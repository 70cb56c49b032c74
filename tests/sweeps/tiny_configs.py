"""A tiny config for any family of transformers: its default, with every size cut and every kind of layer kept."""

import dataclasses
import re
from typing import Any

from transformers import CONFIG_MAPPING, PreTrainedConfig

VOCABULARY = 288
LAYERS = 4
WINDOW = 20
"""Longer than the probe that fstep runs on loading, so that the probe alone cannot find a window."""

# The first pattern that matches a whole key gives its value.
_SIZES: dict[str, Any] = {
    r"(decoder_|unpadded_)?vocab_size(_per_layer_input)?": VOCABULARY,
    r".*vocab(_size)?(_base)?|codebook_size": 64,
    r"sliding_window(_size)?|(attention_|keep_)?window_size|local_attention(_window_len)?|attention_chunk_size"
    r"|floor_scale|log_scaling_n_floor|index_topk|indexer_budget|index_num_local_tokens|rel_extent": WINDOW,
    r"original_max_position_embeddings": WINDOW,
    r"max_(position_embeddings|seq_len|target_positions)|n_positions|n_ctx|context_length": 128,
    r"(num_hidden|num|n|decoder|encoder|num_decoder|num_encoder)_layers?|num_blocks|max_window_layers": LAYERS,
    r"depth|num_global_layers|conf_num_hidden_layers|num_layers_per_stack|n_(input|output|recurrent)_layers": 2,
    r"first_k_dense_replace|num_dense_layers|attn_layer_offset|n_groups?|topk_group|num_expert_group": 1,
    r"attn_layer_period|full_attention_interval|layer_group_size|o_groups|num_kv_shared_layers": 2,
    r".*(key_value|kv|kv_n)_heads": 2,
    r"mamba_(n|num)_heads": 8,
    r".*heads|n_head|num_query_groups": 4,
    r"qk_head_dim": 16,
    r".*head_?dim|.*d_head|dim_head|attention_head_size|kv_channels|d_kv|rotary_dim|d_rel|.*(d_state|state_size)": 8,
    r".*_rank|.*_lowrank|(mamba_)?chunk_size|hidden_size_per_layer_input|split_ngram_parts": 8,
    r".*experts_per_tok(en)?|moe_k|moe_top_?k|zero_expert_num": 2,
    r"(num|num_local|n_routed|moe_num)_experts": 4,
    r".*intermediate_size.*|.*ffn_(dim|hidden_size)|d_ff|dff|dim_ff|d_inner|feed_forward_size|mlp_dim": 48,
    r".*hidden_size(_global)?|d_model|n_embd|emb_dim|.*embed(ding)?(_proj)?_(dim|size)|lru_width": 32,
    r".*(_in|_out|_input|_output)_dim|.*_channels?|adapter_input_size": 32,
}
_SECTIONS = {"mrope_section": [2, 1, 1]}
_ROPE = _SECTIONS | {"original_max_position_embeddings": WINDOW}
_UNSET = ("sliding_window", "head_dim", "num_key_value_heads", "num_experts_per_tok")
"""These get a size even where the default is None."""

# What the patterns cannot know.
_INDEXER = {f"indexer_{name}": size for name, size in (("n_heads", 4), ("kv_heads", 1), ("head_dim", 8))}
_CHANGES: dict[str, dict[str, Any]] = {
    "cohere_compass_text": {
        "rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 1e4} | _SECTIONS}
    },
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}},
    "dory": {"n_input_layers": 1, "n_output_layers": 1},
    "dots1": {"n_shared_experts": 1, "n_routed_experts": 4},
    "falcon_h1": {"mamba_d_ssm": 64},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "kolibri1_1": {
        "head_dim": 16,
        "index_num_heads": 2,
        "index_compression": 4,
        "index_pool_size": 24,
        "layer_types": ["sliding_attention", "indexed_attention"] * 2,
        "index_layers": [1],
        "kv_source_layers": [0, 1, 2, 1],
    },
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mamba2": {"num_heads": 8},
    "minimax_m3_vl_text": {
        "index_block_size": 10,
        "index_topk_blocks": 2,
        "index_n_heads": 2,
        "layer_types": ["indexed_attention"] * 4,
    },
    "qwen4_exp_text": _INDEXER | {"indexer_budget": WINDOW, "indexer_compress_ratio": 2},
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local"] * 2},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"tie_word_embeddings": False, "attention_hidden_size": 64, "attention_head_dim": 16},
}


def tiny_config(family: str, **changes: Any) -> Any:
    kind = CONFIG_MAPPING[family]
    return kind(**_settings(kind, _CHANGES.get(family, {}) | changes, family))


def _settings(kind: Any, changes: dict[str, Any], family: str, usual: Any = None) -> dict[str, Any]:
    """The arguments that make a `kind` tiny."""
    try:
        usual = usual or kind()
    except Exception:
        usual = None
    declared = {field.name: field.default for field in dataclasses.fields(kind)}
    values = {name: getattr(usual, "__dict__", {}).get(name, default) for name, default in declared.items()}
    settings = _layer_lists(values, getattr(usual, "num_hidden_layers", None))
    for name, value in values.items():
        if isinstance(value, PreTrainedConfig):
            own = _CHANGES.get(value.model_type, {}) if value.model_type != family else {}
            inner = _settings(type(value), own | changes.get(name, {}), family, value)
            settings[name] = inner | ({"model_type": value.model_type} if value.model_type else {})
        elif name in ("is_decoder", "causal", "use_sliding_window"):
            settings[name] = True
        elif type(value) is int and re.fullmatch(r".*_(token_id|token_index|id)", name) and value > 3:
            settings[name] = VOCABULARY - 1 - sorted(values).index(name) % 24
        elif (type(value) is int and value > 0) or (value is None and name in _UNSET):
            if sizes := [size for pattern, size in _SIZES.items() if re.fullmatch(pattern, name)]:
                settings[name] = min(sizes[0], value or sizes[0])
        elif isinstance(value, dict) and value.keys() & _ROPE.keys():
            settings[name] = {key: _ROPE.get(key, entry) for key, entry in value.items()}
    if "kv_lora_rank" in values:  # latent attention has no groups of heads
        settings["num_key_value_heads"] = 4
    return settings | {name: new for name, new in changes.items() if not isinstance(values.get(name), PreTrainedConfig)}


def _layer_lists(values: dict[str, Any], layers: int | None) -> dict[str, Any]:
    """The lists that have an entry for each layer, cut so that each kind of layer stays."""
    lists = {n: v for n, v in values.items() if isinstance(v, list | tuple) and len(v) == layers and len(v) > LAYERS}
    rows = list(zip(*lists.values(), strict=True))
    firsts = [index for index, row in enumerate(rows) if row not in rows[:index]]
    chosen = sorted(list(dict.fromkeys([*firsts, len(rows) - 1, *range(len(rows))]))[:LAYERS])
    return {name: [entries[index] for index in chosen] for name, entries in lists.items()}
