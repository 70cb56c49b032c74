"""What a family's tiny config, image processor and processor must agree on, beyond what `seeing` finds out."""

from collections.abc import Callable
from typing import Any

from tests.sweeps import published
from tests.sweeps.tiny_configs import VOCABULARY

Table = dict[str, Any]
Sizes = tuple[Table, Table, Table]
_CODES = 16


def sizes(family: str) -> Sizes:
    """What the config, the image processor and the processor need, to fit each other and to stay small."""
    square, edges = {"height": 16, "width": 16}, {"size": {"shortest_edge": 16**2, "longest_edge": 40**2}}
    vision: Table = {"image_size": 16, "patch_size": 4}
    own: Table
    tower: Table
    text: Table
    match family:
        case "idefics3" | "smolvlm":
            tiles = {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 16}}
            return {"vision_config": vision}, tiles, {"image_seq_len": 4}
        case "llava_next" | "llava_next_video" | "llava_onevision":
            grid = {"image_grid_pinpoints": [[16, 32], [32, 16], [32, 32]]}
            own = {"patch_size": 4, "num_additional_image_tokens": 1, "num_image_tokens": 16}
            own["vision_feature_select_strategy"] = "full" if family == "llava_onevision" else "default"
            size = square if family == "llava_onevision" else {"shortest_edge": 16}
            return {"vision_config": vision, **grid}, {"size": size, "crop_size": square, **grid}, own
        case "internvl" | "qianfan_ocr":
            tower = {"image_size": [16, 16], "patch_size": [4, 4]}
            return {"vision_config": tower}, {"size": square}, {"image_seq_length": 4}
        case "aya_vision" | "cohere2_vision":
            tokens = {"patch_size": 2 if family == "cohere2_vision" else 4, "img_size": 16, "downsample_factor": 2}
            return {"vision_config": vision}, {"size": square, "patch_size": 2}, tokens
        case "deepseek_vl":
            return {"vision_config": vision}, {"size": square}, {"num_image_tokens": 16}
        case "mistral3" | "mistral_large4" | "lighton_ocr":
            return (
                {"vision_config": {"patch_size": 14}},
                {"size": {"longest_edge": 112}},
                {"patch_size": 14, "spatial_merge_size": 2},
            )
        case "llama4":
            tower = {"image_size": 16, "patch_size": 4, "vision_output_dim": 32, "intermediate_size": 128}
            return {"vision_config": tower}, {"size": square}, {"patch_size": 4}
        case "idefics2":
            return {"vision_config": vision}, {"size": {"longest_edge": 16, "shortest_edge": 8}}, {}
        case "llava" | "vipllava" | "video_llava":
            crop = {"size": {"shortest_edge": 16}, "crop_size": square}
            own = {"patch_size": 4, "num_additional_image_tokens": 1, "vision_feature_select_strategy": "default"}
            layers = {"vision_feature_layers": [-2, -1]} if family == "vipllava" else {}
            return {"vision_config": vision, **layers}, crop, own
        case "gemma3":
            return {"vision_config": vision, "mm_tokens_per_image": 4}, {"size": square}, {"image_seq_length": 4}
        case "gemma4":
            text = {"use_bidirectional_attention": "vision"}
            tower = published.changes(family)["vision_config"] | {"position_embedding_size": 128, "patch_size": 4}
            return {"text_config": text, "vision_config": tower}, {"patch_size": 4, "max_soft_tokens": 70}, {}
        case "qwen2_5_vl" | "qwen2_5_omni_thinker" | "exaone4_5" | "hyperclovax_vision_v2":
            tower = {"patch_size": 4, "window_size": 16, "fullatt_block_indexes": [1]}
            return {"vision_config": tower}, {"patch_size": 4, **edges}, {}
        case "qwen2_vl" | "qwen3_5" | "qwen3_5_moe" | "qwen3_vl" | "qwen3_vl_moe" | "qwen3_omni_moe_thinker":
            tower = {"patch_size": 4} | (
                {"deepstack_visual_indexes": [0]} if family.startswith(("qwen3_vl", "qwen3_omni")) else {}
            )
            return {"vision_config": tower}, {"patch_size": 4, **edges}, {}
        case "cohere_compass" | "cosmos3_edge" | "ernie4_5_vl_moe" | "hunyuan_vl" | "minimax_m3_vl":
            return {"vision_config": {"patch_size": 4}}, edges, {}
        case "dots3_note" | "llava_onevision1_5":
            return {"vision_config": {"patch_size": 4}}, {"temporal_patch_size": 1, **edges}, {}
        case "ovis2_5":
            return {"vision_config": vision | {"window_size": 16}}, edges, {}
        case "muse_glimmer" | "muse_spark":
            return {"vision_config": {"patch_size": 4}, "out_hidden_size": 128}, {}, {}
        case "gemma4_unified":
            tower = published.changes(family)["vision_config"] | {"patch_size": 4, "output_proj_dims": 32}
            text = {"use_bidirectional_attention": "vision", "sliding_window": 80}  # as published, it holds a picture
            return {"text_config": text, "vision_config": tower}, {"max_soft_tokens": 70}, {}
        case "molmo2" | "molmo3":
            tower = {"image_size": [16, 16], "patch_size": 4, "num_position_embeddings": 16}
            return {"vision_config": tower}, {"size": square, "overlap_margins": [1, 1], "max_crops": 2}, {}
        case "aria":  # its processor insists on this size
            tower = {"image_size": 980, "patch_size": 140}
            return {"vision_config": tower, "projector_patch_to_query_dict": {49: 4}}, {}, {"size_conversion": {980: 4}}
        case "ovis2":
            return {"vision_config": vision}, {}, {"image_seq_length": 16}
        case "granite_docling":
            tower = vision | {"scale_factor": 2, "deepstack_visual_indexes": [0]}
            return {"vision_config": tower}, {}, {"image_seq_len": 4}
        case "granite4_vision":
            grid = {"image_grid_pinpoints": [[16, 32], [32, 16]]}
            own = {"patch_size": 4, "num_additional_image_tokens": 1, "vision_feature_select_strategy": "default"}
            wide = {"vision_config": vision | {"hidden_size": 64}, "spatial_target_layers": [0, 1, 2, 3]}
            return wide | grid, {"size": {"shortest_edge": 16}, **grid}, own | {"downsample_rate": "1/2"}
        case "step3p7":
            strides = {"patch_size": 56, "size": {"height": 112, "width": 112}}
            return {"vision_config": {"image_size": 112}}, strides, {}
        case "fuyu":
            return {"patch_size": 8}, {"size": {"height": 32, "width": 32}, "patch_size": {"height": 8, "width": 8}}, {}
        case "nemotron_h_omni":
            tower = {"patch_size": 4, "max_img_size": 64, "video_temporal_patch_size": 2, **vision}
            return {"vision_config": tower}, {"min_num_patches": 16, "max_num_patches": 64}, {}
    return _with_sam(family) or _with_codebook(family) or _with_timm(family) or ({}, {}, {})


def _with_sam(family: str) -> Sizes | None:
    """Those whose tower is Segment Anything's encoder, followed by two convolutions that each halve its grid."""
    sam = {"image_size": 64, "patch_size": 4, "global_attn_indexes": [1], "window_size": 4}
    tower: Table
    square, halving = {"height": 64, "width": 64}, {"downsample_channels": [8, 32]}
    match family:
        case "got_ocr2" | "pp_chart2table":  # a picture is always 256 tokens, so the grid is too large to attend whole
            tower = sam | {"image_size": 128, "patch_size": 2, "output_channels": 8, "global_attn_indexes": []}
            return {"vision_config": tower}, {}, {}
        case "deepseek_vl_hybrid":
            towers = {"vision_config": {"image_size": 16, "patch_size": 4}, "high_res_vision_config": sam}
            return towers, {"high_res_size": square}, {"num_image_tokens": 16}
        case "deepseek_ocr2":  # it has learned queries for a grid of 12 or 16 alone
            tower = {"sam_config": sam | halving | {"image_size": 48, "patch_size": 1, "global_attn_indexes": []}}
            return {"vision_config": tower}, {"size": {"height": 48, "width": 48}}, {"patch_size": 1}
        case "unlimited_ocr":
            parts = {"vision_config": {"sam_config": sam | halving}, "text_config": {"num_key_value_heads": 4}}
            return parts, {"size": square}, {"patch_size": 4}
    return None


def _with_codebook(family: str) -> Sizes | None:
    """Those that turn a picture into tokens of the language model's own vocabulary."""
    encoder = {"channel_multiplier": [1, 1, 1, 1], "num_res_blocks": 1}
    match family:
        case "chameleon":
            crop = {"size": {"shortest_edge": 16}, "crop_size": {"height": 16, "width": 16}}
            return {"vq_config": encoder | {"num_embeddings": _CODES, "resolution": 16}}, crop, {"image_seq_length": 4}
        case "emu3":
            return {"vq_config": encoder | {"codebook_size": _CODES}}, {"min_pixels": 16**2, "max_pixels": 32**2}, {}
    return None


def _with_timm(family: str) -> Sizes | None:
    """Those whose tower is one of timm's, which takes its sizes in `model_args`."""
    arguments: Table
    match family:
        case "gemma3n":  # the tower always gives 2048 channels
            arguments = {"channel_multiplier": 0.02, "msfa_output_resolution": 2}
            tower = {"hidden_size": 2048, "model_args": arguments, "vocab_size": 8}
            towers = {"vision_config": tower, "audio_config": {"vocab_size": 8}, "vision_soft_tokens_per_image": 4}
            return towers, {"size": {"height": 64, "width": 64}}, {"image_seq_length": 4}
        case "fast_vlm":
            arguments = {"inference_mode": True, "layers": [1] * 5, "embed_dims": [8, 8, 16, 32, 32]}
            tower = {"architecture": "fastvit_mci3", "model_args": arguments, "hidden_size": 64}
            crop = {"size": {"shortest_edge": 128}, "crop_size": {"height": 128, "width": 128}}
            return {"vision_config": tower}, crop, {"patch_size": 64}
        case "perception_lm":
            arguments = {"embed_dim": 32, "depth": 2, "num_heads": 4, "img_size": 56, "global_pool": ""}
            tower = {"architecture": "vit_pe_lang_large_patch14_448", "model_args": arguments, "do_pooling": False}
            tiles = {"tile_size": 56, "max_num_tiles": 2}
            return {"vision_config": tower, "projector_pooling_ratio": 2}, tiles, {"patch_size": 14}
    return None


def ids(family: str, id_of: Callable[[Any], Any]) -> Table:
    """The config's ids that it and the processor know by different names. `id_of` takes a token or a list of them."""
    codes = {number: VOCABULARY - _CODES + number for number in range(_CODES)}
    match family:
        case "chameleon":
            named = {f"IMGIMG{number}Z": token for number, token in codes.items()}
            return {"vocabulary_map": named | {"<image>": id_of("<image>")}}
        case "emu3":
            named = {f"<|visual token {number:06}|>": token for number, token in codes.items()}
            return {"vocabulary_map": named | {"<image>": id_of("<image>"), "<|extra_200|>": codes[0] - 1}}
        case "ovis2":
            marks = [f"<IMG_{name}>" for name in ("START", "GRID", "COL", "ROW", "END")]
            return {"visual_indicator_token_ids": id_of(marks)}
        case "qwen2_5_omni_thinker" | "qwen3_omni_moe_thinker":
            return {"vision_start_token_id": id_of("<vision_start>")}
        case "molmo3":
            return {"image_patch_id": id_of("<image_patch>"), "image_low_res_id": id_of("<image_low_res>")}
        case "gemma3n":  # each of its two embedders has the ids from its offset on
            return {"vision_config.vocab_offset": VOCABULARY, "audio_config.vocab_offset": VOCABULARY + 8}
    return {}
