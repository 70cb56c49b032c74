"""Bases that are published already quantized."""

import functools
import json

import peft
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, Mxfp4Config

import fstep
from fstep.hf.quantized import FourBit, Quantized
from fstep.models import LoraConfig
from tests import runs
from tests.families import assert_same_tensors, gradients, plain_model, plain_sft_loss, ragged, save_family, save_model
from tests.published import edit_tensors, save_bnb, save_fp8, save_mxfp4

OPTIONS = {"device": "cpu", "router_balance": 0.0}
SAVERS = {
    "nf4": functools.partial(save_bnb, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True),
    "mxfp4": save_mxfp4,
    "fp8": save_fp8,
    "fp4": save_bnb,
    "nf4 stored as bf16": functools.partial(save_bnb, bnb_4bit_quant_type="nf4", bnb_4bit_quant_storage="bfloat16"),
    "gpt2 in nf4": functools.partial(save_bnb, family="gpt2", bnb_4bit_quant_type="nf4"),
    "fp8 with short blocks": functools.partial(save_fp8, family="llama"),
}
QUICK = ("nf4", "mxfp4", "fp8")
KINDS = [pytest.param(kind, marks=[pytest.mark.full] * (kind not in QUICK)) for kind in SAVERS]


def step(model, params):
    state = fstep.init(params, fstep.optim.SGD(lr=0.1))
    return fstep.accumulate(fstep.objectives.sft(model)).gradient(state, model.microbatches(ragged()))


def moved(params):
    generator = torch.Generator().manual_seed(0)
    return {name: param + 0.05 * torch.randn(param.shape, generator=generator) for name, param in params.items()}


def packed(model):
    return {name: weight for name, weight in model.frozen.items() if isinstance(weight, Quantized)}


@pytest.mark.parametrize("kind", KINDS)
def test_an_adapter_trains_on_the_published_values_which_stay_quantized(kind, tmp_path):
    peer = SAVERS[kind](base := tmp_path / "base")
    model, params = fstep.models.load(base, lora=LoraConfig(rank=2), **OPTIONS)
    found = step(model, params := moved(params))
    fstep.models.export(model, params, tmp_path / "adapter")
    peft.PeftModel.from_pretrained(peer, tmp_path / "adapter", is_trainable=True)
    (loss := plain_sft_loss(peer.eval(), ragged())).backward()
    assert found.metrics["loss"] == pytest.approx(loss.item(), rel=1e-5)
    assert_same_tensors(found.grads, gradients(peer), tolerance=1e-3)
    stored = load_file(base / "model.safetensors")
    codes = [key for key in stored if f"{key}.absmax" in stored or f"{key}_scale_inv" in stored or "_blocks" in key]
    assert sum(weight.codes.nbytes for weight in packed(model).values()) == sum(stored[key].nbytes for key in codes) > 0

    fstep.models.export(model, params, tmp_path / "merged", merge=True, dtype="fp32")
    assert "quantization_config" not in json.loads((tmp_path / "merged/config.json").read_text())
    assert plain_sft_loss(plain_model(tmp_path / "merged"), ragged()).item() == pytest.approx(loss.item(), rel=1e-5)


@pytest.mark.full
@pytest.mark.parametrize("kind", QUICK)
def test_without_an_adapter_it_is_dequantized_and_all_weights_train(kind, tmp_path):
    peer = SAVERS[kind](tmp_path / "base").requires_grad_()
    model, params = fstep.models.load(tmp_path / "base", **OPTIONS)
    plain_sft_loss(peer, ragged()).backward()
    assert_same_tensors(step(model, params).grads, gradients(peer), tolerance=1e-3)


@pytest.mark.full
@pytest.mark.parametrize("kind", ["mxfp4", "fp8"])
def test_transformers_reads_the_same_values_from_the_tests_checkpoints(kind, tmp_path):
    twin = SAVERS[kind](tmp_path / "base").state_dict()
    # Otherwise, where Triton is installed, transformers would fetch a kernel for MXFP4.
    how = {"quantization_config": Mxfp4Config(dequantize=True)} if kind == "mxfp4" else {}
    read = AutoModelForCausalLM.from_pretrained(tmp_path / "base", dtype=torch.float32, **how).state_dict()
    assert_same_tensors(read, twin, tolerance=0)


@pytest.mark.full
@pytest.mark.parametrize("settings", [{"dora": True}, {"train": ("down_proj",)}], ids=str)
def test_an_adapter_that_reads_or_copies_a_quantized_weight_starts_goes_on_and_merges(settings, tmp_path):
    expected = plain_sft_loss(SAVERS["nf4"](tmp_path / "base"), ragged()).item()
    model, params = fstep.models.load(tmp_path / "base", lora=LoraConfig(rank=2, **settings), **OPTIONS)
    assert step(model, params).metrics["loss"] == pytest.approx(expected, rel=1e-5)
    fstep.models.export(model, params := moved(params), tmp_path / "adapter")
    for lora in (LoraConfig(), None):
        again = step(*fstep.models.load(tmp_path / "adapter", lora=lora, **OPTIONS))
        assert again.metrics["loss"] == pytest.approx(step(model, params).metrics["loss"], rel=1e-5)


@pytest.mark.full
def test_nf4_is_for_the_matrices_that_are_not_in_four_bits_yet(tmp_path):
    for kind, spared in (("mxfp4", True), ("fp8", False)):
        SAVERS[kind](tmp_path / kind)
        model, _ = fstep.models.load(tmp_path / kind, lora=LoraConfig(rank=2), quantize="nf4", **OPTIONS)
        ours = {name for name, weight in packed(model).items() if weight.format == FourBit()}
        assert ours == {name for name in packed(model) if not (spared and "experts" in name)}
        assert any("q_proj" in name for name in ours)


@pytest.mark.full
@pytest.mark.parametrize("kind", QUICK)
def test_two_sharded_ranks_train_a_quantized_base_as_one_does(kind, groups, tmp_path):
    SAVERS[kind](tmp_path / "base")
    keys = runs.make_config(tmp_path), f"model.name={tmp_path / 'base'}", "lora.rank=2", "optimizer.kind=sgd"
    runs.train(*keys, "--stop-after=1")
    runs.train(*keys)
    groups(2).train(*keys, f"output={tmp_path / 'two'}", "execution.shard=true", "execution.recompute=true")
    assert_same_tensors(runs.exported(tmp_path / "two"), runs.exported(tmp_path / "run"), tolerance=1e-3)


@pytest.mark.parametrize("family", ["lfm2", pytest.param("qwen3_5_moe", marks=pytest.mark.full)])
def test_nf4_takes_linear_maps_and_experts_and_no_convolution(family, tmp_path):
    peer = plain_model(save_family(tmp_path, family))
    model, _ = fstep.models.load(tmp_path, lora=LoraConfig(rank=2), quantize="nf4", packed=False, **OPTIONS)
    linear = {f"{name}.weight" for name, part in peer.named_modules() if type(part) is torch.nn.Linear}
    stacks = {name for name, _ in peer.named_parameters() if ".experts." in name}
    assert {name.replace(".base_layer", "") for name in packed(model)} == linear - {"lm_head.weight"} | stacks


@pytest.mark.parametrize(
    ("settings", "name"),
    [
        ({"quant_method": "gptq", "bits": 4}, "gptq"),
        ({"quant_method": "compressed-tensors"}, "compressed-tensors"),
        ({"quant_method": "bitsandbytes", "load_in_8bit": True}, "bitsandbytes 8-bit"),
        ({"bits": 4, "group_size": 64}, "MLX"),
    ],
)
def test_another_format_is_named_with_what_to_use(settings, name, tmp_path):
    edit_tensors(save_model(tmp_path), dict.copy, quantization_config=settings)
    with pytest.raises(fstep.InputError, match=f"quantized in {name}.* 16-bit original"):
        fstep.models.load(tmp_path, lora=LoraConfig())


def test_a_weight_without_its_scales_is_refused(tmp_path):
    save_fp8(base := tmp_path / "base", "llama")
    edit_tensors(base, lambda tensors: tensors.pop("model.layers.1.mlp.up_proj.weight_scale_inv"))
    with pytest.raises(fstep.InputError, match=r"lacks the scales of its weight model\.layers\.1\.mlp\.up_proj"):
        fstep.models.load(base, lora=LoraConfig())
