"""Tiny transformers models, ragged examples, and the plain loop that fstep is compared with."""

import tempfile
from pathlib import Path

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from fstep.data import Example, Tokens
from tests.sweeps.tiny_configs import tiny_config
from tests.tokenizer import small_tokenizer

VOCABULARY = len(small_tokenizer())
_SIZES = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 512,
}
_ALTERNATE = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
_EXPERTS = {"num_experts_per_tok": 2, "router_aux_loss_coef": 0.5}
# Windows are shorter than the sequences, and the caps are near the size of the logits.
FAMILIES = {
    "llama": _SIZES,
    "qwen2": _SIZES | _ALTERNATE | {"use_sliding_window": True, "tie_word_embeddings": True},
    "qwen3": _SIZES | _ALTERNATE | {"use_sliding_window": True},
    "gemma2": _SIZES
    | _ALTERNATE
    | {"attn_logit_softcapping": 0.7, "final_logit_softcapping": 1.5, "query_pre_attn_scalar": 4},
    "gemma3_text": _SIZES | _ALTERNATE | {"final_logit_softcapping": 1.5},
    "mistral": _SIZES | {"sliding_window": 5},
    "phi3": _SIZES | {"sliding_window": 5},
    "gpt2": {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 512}
    | dict.fromkeys(["attn_pdrop", "resid_pdrop", "embd_pdrop"], 0.0),
}
MIXTURES = {
    "mixtral": _SIZES | _EXPERTS | {"num_local_experts": 4},
    "qwen3_moe": _SIZES | _EXPERTS | {"num_experts": 4, "moe_intermediate_size": 16},
}
HYBRIDS = ["qwen3_5", "qwen3_5_moe", "qwen3_next", "lfm2", "nemotron_h", "granitemoehybrid", "falcon_h1", "gpt_oss"]
HYBRIDS += ["gemma4", "kimi_linear"]
PADDED = ["jamba", "llama4_text", "bloom"]
DROPOUT = {"attn_pdrop": 0.2, "resid_pdrop": 0.2, "embd_pdrop": 0.2}


_SAVED = {}


def save_model(folder, family="llama", **options):
    key = repr((family, sorted(options.items())))
    if key not in _SAVED:
        with tempfile.TemporaryDirectory() as scratch:
            _save_model(scratch, family, **options)
            _SAVED[key] = {path.name: path.read_bytes() for path in Path(scratch).iterdir()}
    Path(folder).mkdir(parents=True, exist_ok=True)
    for name, content in _SAVED[key].items():
        Path(folder, name).unlink(missing_ok=True)  # a model may still be mapped from it
        Path(folder, name).write_bytes(content)
    return str(folder)


def _save_model(folder, family, *, seed=0, dtype=torch.float32, **changes):
    settings = {
        "vocab_size": VOCABULARY,
        "initializer_range": 0.2,
        "pad_token_id": 0,
        "bos_token_id": 1,
        "eos_token_id": 2,
    }
    config = AutoConfig.for_model(family, **settings | (FAMILIES | MIXTURES).get(family, _SIZES) | changes)
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        AutoModelForCausalLM.from_config(config).to(dtype).save_pretrained(folder)
    small_tokenizer().save_pretrained(folder)


def save_family(folder, family, every_expert=False):
    """Any family as the sweep builds it, with every kind of its layers, and with no weight at zero.

    Where each token takes every expert, rounding cannot send it to another.
    """
    config = tiny_config(family)
    if every_expert and getattr(config.get_text_config(), "num_experts_per_tok", None):
        config.get_text_config().num_experts_per_tok = 4
    return save_noisy(folder, config, lambda config: AutoModelForCausalLM.from_config(config, dtype=torch.float32))


def save_noisy(folder, config, build, **changes):
    """`build(config)` at the test tokenizer's vocabulary, with noise on every weight so that none is zero."""
    text = config.get_text_config()
    text.update({"vocab_size": VOCABULARY, "max_position_embeddings": 512} | changes)
    if hasattr(text, "vocab_size_per_layer_input"):
        text.vocab_size_per_layer_input = text.vocab_size
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = build(config)
        for parameter in model.parameters():
            parameter.data += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    small_tokenizer().save_pretrained(folder)
    return str(folder)


def plain_model(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")


def ragged(seed=0, scale=1):
    """Shared prefixes of several depths, a repeat, a prefix of another, a row with no target, and strangers."""
    generator = np.random.default_rng(seed)
    stem, a, b, c, d = (generator.integers(3, VOCABULARY, n * scale).tolist() for n in (9, 8, 3, 14, 2))
    rows = [(stem + a, 11), (c, 1), (stem + b, 4), (stem + a, 3), (stem[:6], 2), (d, 1), (b + d, 99), (stem[:2] + c, 7)]
    return [
        Example((Tokens(ids, np.arange(len(ids)) >= start * scale),), id=index)
        for index, (ids, start) in enumerate(rows)
    ]


def target_logprobs(model, sequence):
    ids = torch.tensor(sequence.ids)
    logprobs = model(ids[None], use_cache=False).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])[:, 0]
    return logprobs[torch.tensor(sequence.weights[1:]) > 0]


def plain_sft_loss(model, examples):
    return -torch.cat([target_logprobs(model, example.sequences[0]) for example in examples]).mean()


def assert_same_tensors(found, expected, tolerance=1e-4):
    """Each tensor within `tolerance` of its own norm; one that is zero but for rounding, of the typical norm."""
    assert found.keys() == expected.keys()
    floor = 0.01 * torch.stack([tensor.norm() for tensor in expected.values()]).mean()
    assert floor > 0
    for name, tensor in expected.items():
        assert (found[name] - tensor).norm() <= tolerance * max(tensor.norm(), floor), name


def gradients(module):
    return {
        name: torch.zeros_like(p) if p.grad is None else p.grad
        for name, p in module.named_parameters()
        if p.requires_grad
    }
