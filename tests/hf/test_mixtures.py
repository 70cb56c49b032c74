"""A mixture's stacks of experts are put together only when they are read, and only as far as they are read."""

import peft
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import fstep
from fstep.core.rng import Key
from fstep.hf import deferred, internals, quantized, weights
from fstep.hf.conversion import Conversion
from fstep.hf.deferred import Deferred
from fstep.hf.pretrained import open_pretrained
from fstep.models import LoraConfig
from tests import nf4, runs
from tests.cases import full
from tests.families import assert_same_tensors, plain_model, save_family, save_model
from tests.published import edit_tensors, save_fp8, save_mxfp4
from tests.sweeps import architectures
from tests.sweeps.tiny_configs import tiny_config

STACK = "model.layers.1.mlp.experts.gate_up_proj"
OPTIONS = {"device": "cpu", "router_balance": 0.0, "packed": False}


def read(folder, reward=False, **options):
    source = open_pretrained(str(folder))
    return weights.read_model(source, weights.build_on_meta(source, reward), reward, Key(0), defer=True, **options)


def assert_same(tensors, expected):
    assert tensors.keys() == expected.keys()
    for name, tensor in tensors.items():
        torch.testing.assert_close(deferred.values(tensor), expected[name], atol=0, rtol=0, msg=name)


def ties(model):
    return {name for name, _ in model.named_parameters(remove_duplicate=False)} - dict(model.named_parameters()).keys()


def assert_as_transformers_reads(folder, dtype=torch.float32):
    model = read(folder)
    peer = type(model).from_pretrained(folder, dtype=dtype)
    assert_same(model.state_dict(), peer.state_dict())
    assert ties(model) == ties(peer)
    assert model.generation_config == peer.generation_config
    return model


@pytest.fixture
def touched(monkeypatch):
    """The keys whose values have been converted."""
    keys = set()
    convert = Conversion.__call__

    def noting(self, tensors):
        keys.update(key for key in self.keys if not tensors[key].is_meta)
        return convert(self, tensors)

    monkeypatch.setattr(Conversion, "__call__", noting)
    return keys


@pytest.mark.parametrize("family", ["qwen3_moe", "mixtral", full("deepseek_v3"), full("nemotron_h")])
def test_the_stacks_are_deferred_and_equal_those_of_transformers(family, tmp_path):
    model = assert_as_transformers_reads(save_family(tmp_path, family))
    stacks = {name for name, weight in model.named_parameters() if ".experts." in name and weight.ndim == 3}
    assert {name for name, weight in model.named_parameters() if isinstance(weight, Deferred)} == stacks != set()


def has_experts(family):
    try:
        with torch.device("meta"):
            model = AutoModelForCausalLM.from_config(tiny_config(family))
    except Exception:  # the sweep of architectures lists those that transformers cannot build
        return False
    return any(hasattr(module, "has_gate") for module in model.modules())


@pytest.mark.full
@pytest.mark.parametrize("family", MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
def test_every_family_with_experts_is_read_as_transformers_reads_it(family, tmp_path):
    if not has_experts(family):
        pytest.skip("it has no experts")
    architectures.build(family, str(tmp_path))
    assert_as_transformers_reads(tmp_path)


@pytest.mark.parametrize("head", ["absent", "equal", "different"])
def test_a_head_is_tied_unless_the_files_have_other_values_for_it(head, tmp_path):
    def add_head(tensors):
        if head != "absent":
            tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"] + (head == "different")

    edit_tensors(save_model(tmp_path, "qwen3_moe", tie_word_embeddings=True), add_head)
    assert bool(ties(assert_as_transformers_reads(tmp_path))) == (head != "different")


def test_a_renamed_tensor_of_another_dtype_keeps_its_bits_and_the_rest_keep_their_dtype(tmp_path):
    router = torch.rand(4, 32)
    save_model(tmp_path, "mixtral", dtype=torch.bfloat16)
    edit_tensors(tmp_path, lambda tensors: tensors.update({"model.layers.0.block_sparse_moe.gate.weight": router}))
    expected = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.bfloat16).state_dict()
    assert_same(read(tmp_path).state_dict(), expected | {"model.layers.0.mlp.gate.weight": router})


def test_a_reward_model_gets_a_new_head(tmp_path):
    tensors = read(save_model(tmp_path, "qwen3_moe"), reward=True).state_dict()
    expected = AutoModelForSequenceClassification.from_pretrained(tmp_path, num_labels=1).state_dict()
    assert tensors["score.weight"].std() > 0
    assert isinstance(tensors[STACK], Deferred)
    assert_same(tensors, expected | {"score.weight": tensors["score.weight"]})


@pytest.mark.parametrize("save", [lambda folder: save_model(folder, "qwen3_moe"), save_fp8], ids=["plain", "fp8"])
@pytest.mark.parametrize(
    ("lost", "message"),
    [
        ("layers.1.mlp.experts.3.", "not fit its config.json"),
        ("layers.1.mlp.experts.3.up_proj", "not fit its config.json|cannot read"),
        ("layers.1.mlp.experts.", "lacks 2 of the model's weights"),
    ],
)
def test_a_checkpoint_that_lacks_experts_is_refused(save, lost, message, tmp_path):
    save(base := tmp_path / "base")
    edit_tensors(base, lambda tensors: [tensors.pop(key) for key in list(tensors) if lost in key])
    with pytest.raises(fstep.InputError, match=message):
        read(base)


def test_without_transformers_rules_for_conversion_a_mixture_is_read_whole(tmp_path, monkeypatch):
    optional = internals.optional
    monkeypatch.setattr(internals, "optional", lambda path: None if "conversion" in path else optional(path))
    model = assert_as_transformers_reads(save_model(tmp_path, "qwen3_moe"))
    assert not isinstance(model.get_parameter(STACK), Deferred)


@pytest.mark.parametrize("experts", [slice(9, 11), slice(0, 12), slice(12, 12)], ids=str)
def test_a_region_is_read_from_its_own_experts_keys(experts, touched, tmp_path):
    base = save_model(tmp_path, "qwen3_moe", num_experts=12)
    region = experts, slice(3, 20), slice(None)
    piece = weights.region_of(read(base).get_parameter(STACK).detach(), region)
    assert piece.equal(plain_model(base).get_parameter(STACK)[region])
    prefix = STACK.removesuffix("gate_up_proj")
    assert touched == {f"{prefix}{n}.{kind}_proj.weight" for n in range(12)[experts] for kind in ("gate", "up")}


@pytest.mark.parametrize("save", [save_fp8, save_mxfp4])
def test_a_quantized_base_that_trains_whole_is_restored_as_it_is_read(save, tmp_path):
    expected = save(tmp_path / "base").state_dict()
    tensors = read(tmp_path / "base").state_dict()
    assert isinstance(tensors[STACK], Deferred)
    assert_same({name: tensor.float() for name, tensor in tensors.items()}, expected)
    assert weights.region_of(tensors[STACK], (slice(1, 3),)).float().equal(expected[STACK][1:3])


def restored_part(stack, experts):
    codes, scales = (weights.region_of(part, (experts,)) for part in quantized.stored(stack))
    shape = torch.Size((len(codes), *stack.shape[1:]))
    return quantized.Quantized(codes, scales, shape, stack.format).restore(torch.float32)


@pytest.mark.parametrize(("save", "keys"), [(save_fp8, 4), (save_mxfp4, 0)])
def test_a_published_stacks_codes_and_scales_split_by_expert(save, keys, touched, tmp_path):
    expected = save(tmp_path / "base").get_parameter(STACK)
    stack = read(tmp_path / "base", keep_quantized=True).get_parameter(STACK).quantized
    touched.clear()
    assert restored_part(stack, slice(2, 4)).equal(expected[2:])
    assert len(touched) == keys


@pytest.mark.full
@pytest.mark.parametrize("width", [64, 16])
def test_experts_that_bitsandbytes_quantized_one_by_one_split_by_expert(width, tmp_path):
    quantize_4bit = quantized.bitsandbytes().quantize_4bit
    expected = {}

    def pack(tensors):
        for key in [key for key in tensors if ".experts." in key]:
            tensors[key], state = quantize_4bit(tensors[key], blocksize=64, quant_type="nf4")
            tensors |= {f"{key}.{name}": part.clone() for name, part in state.as_dict(packed=True).items()}
            expected[key] = nf4.by_formula(tensors[key], state)

    save_model(tmp_path, "qwen3_moe", moe_intermediate_size=width)
    edit_tensors(tmp_path, pack, quantization_config={"quant_method": "bitsandbytes", "load_in_4bit": True})
    stack = read(tmp_path, keep_quantized=True).get_parameter("model.layers.1.mlp.experts.down_proj").quantized
    last = expected["model.layers.1.mlp.experts.3.down_proj.weight"]
    torch.testing.assert_close(restored_part(stack, slice(3, 4))[0], last)


def test_nf4_is_made_only_of_the_experts_that_are_read(touched, tmp_path):
    base = save_model(tmp_path, "qwen3_moe")
    stack = quantized.quantize_on(read(base).get_parameter(STACK).detach(), torch.device("cpu"))
    whole = quantized.quantize(plain_model(base).get_parameter(STACK).detach())
    assert restored_part(stack, slice(1, 2)).equal(whole.restore(torch.float32)[1:2])
    assert restored_part(whole, slice(1, 2)).equal(whole.restore(torch.float32)[1:2])
    assert len(touched) == 2


@pytest.mark.full
def test_an_adapter_on_experts_is_merged_as_peft_merges_it_on_loading_and_on_export(tmp_path):
    base = save_model(tmp_path / "base", "qwen3_moe", dtype=torch.bfloat16)
    model, params = fstep.models.load(base, lora=LoraConfig(rank=2), **OPTIONS)
    generator = torch.Generator().manual_seed(0)
    params = {name: torch.randn(param.shape, generator=generator) for name, param in params.items()}
    fstep.models.export(model, params, tmp_path / "adapter")
    fstep.models.export(model, params, tmp_path / "merged", merge=True, dtype="fp32")
    expected = peft.PeftModel.from_pretrained(plain_model(base), tmp_path / "adapter").merge_and_unload().state_dict()
    assert not expected[STACK].equal(plain_model(base).get_parameter(STACK))
    assert_same(fstep.models.load(tmp_path / "adapter", **OPTIONS)[1], expected)
    assert_same(plain_model(tmp_path / "merged").state_dict(), expected)


@pytest.mark.full
def test_an_untrained_export_with_new_tokens_has_the_bases_experts(tmp_path):
    base = save_model(tmp_path / "base", "mixtral", dtype=torch.bfloat16)
    fstep.models.export(*fstep.models.load(base, add_tokens=["<new>"], **OPTIONS), tmp_path / "out")
    exported, expected = (load_file(f"{folder}/model.safetensors") for folder in (tmp_path / "out", base))
    assert len(exported["lm_head.weight"]) == len(expected["lm_head.weight"]) + 1
    assert_same({key: tensor[: len(expected[key])] for key, tensor in exported.items()}, expected)


@pytest.mark.full
def test_two_sharded_ranks_train_and_merge_experts_in_nf4_as_one_does(groups, tmp_path):
    base = save_model(tmp_path / "base", "qwen3_moe")
    keys = runs.make_config(tmp_path), f"model.name={base}", "lora.rank=2", "optimizer.kind=sgd"
    keys += "model.quantize=nf4", "export.merge=true"
    runs.train(*keys)
    groups(2).train(*keys, f"output={tmp_path / 'two'}", "execution.shard=true")
    assert_same_tensors(runs.exported(tmp_path / "two"), runs.exported(tmp_path / "run"), tolerance=1e-3)
