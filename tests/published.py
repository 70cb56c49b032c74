"""Tiny checkpoints as their makers publish them: multimodal ones, and quantized ones."""

import json
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from tests.families import save_model
from tests.sweeps import published
from tests.tokenizer import small_tokenizer

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
BLOCK = 32


def save_published(folder, family):
    with torch.random.fork_rng():
        published.save(family, folder)
    return str(folder)


def edit_tensors(folder, edit, **settings):
    file, config = Path(folder, "model.safetensors"), Path(folder, "config.json")
    tensors = {key: tensor.clone() for key, tensor in load_file(file).items()}
    edit(tensors)
    file.unlink()
    save_file(tensors, file, metadata={"format": "pt"})
    config.write_text(json.dumps(json.loads(config.read_text()) | settings))


def save_bnb(folder, family="llama", **options):
    """By transformers. It gives the model as transformers dequantizes it."""
    sizes = {"n_embd": 64} if family == "gpt2" else {"hidden_size": 64, "intermediate_size": 128}
    settings = BitsAndBytesConfig(load_in_4bit=True, **options)
    original = save_model(f"{folder}-original", family, **sizes)
    AutoModelForCausalLM.from_pretrained(original, quantization_config=settings, device_map="cpu").save_pretrained(
        folder
    )
    small_tokenizer().save_pretrained(folder)
    peer = AutoModelForCausalLM.from_pretrained(folder, device_map="cpu", attn_implementation="eager")
    shapes = {name: p.quant_state.shape for name, p in peer.named_parameters() if hasattr(p, "quant_state")}
    for name, shape in shapes.items():  # as one row, since with AVX-512 a row inside a block gets the wrong scales
        peer.get_parameter(name).quant_state.shape = torch.Size((1, shape.numel()))
    peer.dequantize()
    for name, shape in shapes.items():
        peer.get_parameter(name).data = peer.get_parameter(name).data.reshape(shape)
    return peer


def save_mxfp4(folder):
    """Random codes. The twin in `folder`-plain has the values that the format's specification gives them."""
    settings = {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 64, "dtype": torch.bfloat16}
    generator, values = torch.Generator().manual_seed(0), {}

    def pack(tensors):
        for key in [key for key in tensors if key.endswith(("gate_up_proj", "down_proj"))]:
            experts, inputs, outputs = tensors.pop(key).shape
            codes = torch.randint(16, (experts, outputs, inputs // 32, 32), generator=generator)
            scales = torch.randint(121, 124, codes.shape[:-1], generator=generator)
            values[key] = (E2M1[codes] * 2.0 ** (scales[..., None] - 127)).flatten(2).mT.contiguous().bfloat16()
            tensors[f"{key}_blocks"] = (codes[..., ::2] + 16 * codes[..., 1::2]).byte()
            tensors[f"{key}_scales"] = scales.byte()

    edit_tensors(save_model(folder, "gpt_oss", **settings), pack, quantization_config={"quant_method": "mxfp4"})
    return _twin(folder, "gpt_oss", settings, values)


def save_fp8(folder, family="qwen3_moe", **changes):
    """A scale for each block, the last of which may be short. The twin has each code times its scale."""
    settings, values = {"moe_intermediate_size": 64} | changes, {}

    def pack(tensors):
        for key in [key for key in tensors if key.endswith("proj.weight")]:
            weight = tensors[key]
            scales = torch.tensor([[b.abs().max() / 448 for b in rows.split(BLOCK, 1)] for rows in weight.split(BLOCK)])
            spread = scales.repeat_interleave(BLOCK, 0).repeat_interleave(BLOCK, 1)[: len(weight), : weight.shape[1]]
            tensors[key], tensors[f"{key}_scale_inv"] = (weight / spread).to(torch.float8_e4m3fn), scales
            values[key] = tensors[key].float() * spread

    described = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [BLOCK, BLOCK]}
    edit_tensors(save_model(folder, family, **settings), pack, quantization_config=described)
    return _twin(folder, family, settings, values)


def _twin(folder, family, settings, values):
    edit_tensors(twin := save_model(f"{folder}-plain", family, **settings), lambda tensors: tensors.update(values))
    return AutoModelForCausalLM.from_pretrained(twin, dtype=torch.float32, attn_implementation="eager")
