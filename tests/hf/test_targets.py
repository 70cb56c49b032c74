"""Which matrices get an adapter."""

import json

import pytest

import fstep
from fstep.hf import weights
from fstep.models import LoraConfig
from tests import runs
from tests.adapters import adapted_names, assert_peft_agrees, named_class, save_published
from tests.families import save_model
from tests.objectives.variants import moved
from tests.sweeps import adapters as sweep

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")
ATTENTION = {f"self_attn.{letter}_proj" for letter in "qkvo"}


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.full)


@pytest.mark.parametrize(
    "family",
    ["jamba", *map(slow, ("gemma3", "gemma4", "nemotron_h", "falcon_h1", "laguna", "deepseek_v4", "deepseek_v32"))],
)
def test_each_default_adapter_gets_a_gradient_and_peft_loads_it(family, tmp_path):
    assert sweep.fault(save_published(tmp_path, family)) == "ok"


@pytest.mark.parametrize(
    ("targets", "stacks", "others"),
    [
        (None, ["down_proj", "gate_up_proj"], ATTENTION),
        (("gate_proj", "up_proj", "down_proj"), ["down_proj", "gate_up_proj"], set()),
        (("gate_up_proj",), ["gate_up_proj"], set()),
        (("q_proj", "w2"), ["down_proj"], {"self_attn.q_proj"}),
        (("q_proj",), [], {"self_attn.q_proj"}),
    ],
)
@pytest.mark.parametrize("family", ["qwen3_moe", slow("gpt_oss")])
def test_experts_are_adapted_by_default_and_by_any_of_their_names(family, targets, stacks, others, tmp_path):
    folder = save_model(tmp_path / "base", family)
    model, params = fstep.models.load(folder, lora=LoraConfig(targets=targets), router_balance=0.0)
    assert adapted_names(params) == others | ({"mlp.experts"} if stacks else set())
    assert_peft_agrees(model, moved(params), named_class(folder), tmp_path / "adapter")
    saved = json.loads((tmp_path / "adapter/adapter_config.json").read_text())
    assert (saved["target_parameters"] or []) == [f"experts.{stack}" for stack in stacks]


def test_a_dense_mlp_beside_experts_can_be_adapted_without_them(tmp_path):
    folder = save_model(tmp_path / "base", "qwen3_moe", mlp_only_layers=[0])
    model, params = fstep.models.load(folder, lora=LoraConfig(targets=("mlp.up_proj",)), router_balance=0.0)
    assert adapted_names(params) == {"mlp.up_proj"}
    assert_peft_agrees(model, moved(params), named_class(folder), tmp_path / "adapter")


@pytest.mark.parametrize(("family", "targets"), [("gemma3", None), slow("gemma4", ("q_proj", "v_proj"))])
def test_no_adapter_lies_on_a_tower(family, targets, tmp_path):
    folder = save_published(tmp_path / "base", family)
    model, params = fstep.models.load(folder, lora=LoraConfig(targets=targets, train=("norm",)))
    assert all(name.startswith("model.language_model.") for name in params)
    assert_peft_agrees(model, moved(params), named_class(folder), tmp_path / "adapter", 1e-3)


@pytest.mark.parametrize(
    ("family", "lora", "message"),
    [
        (
            "qwen3_moe",
            {"targets": ("mlp",)},
            "'mlp' matches no module.*experts.down_proj, experts.gate_up_proj, k_proj",
        ),
        ("qwen3_moe", {"targets": ("v_prj",)}, r"Did you mean v_proj\? The names are: .*lm_head, o_proj"),
        ("qwen3_moe", {"targets": ("up_proj",)}, "hold gate_proj and up_proj as one matrix"),
        ("qwen3_moe", {"targets": ("down_proj",), "dora": True}, "peft has no DoRA"),
        ("gemma3", {"targets": ("fc1",)}, "lies on a tower"),
        ("jamba", {"targets": ("dt_proj",)}, "is not called as a linear map"),
        slow("falcon_h1", {"targets": ("out_proj",)}, "peft refuses an adapter"),
    ],
)
def test_a_target_that_cannot_train_is_refused_before_the_weights_load(family, lora, message, tmp_path, monkeypatch):
    monkeypatch.setattr(weights, "read_model", None)
    with pytest.raises(fstep.InputError, match=message):
        fstep.models.load(save_published(tmp_path, family), lora=LoraConfig(**lora))


def test_preview_and_the_run_say_what_is_adapted_and_the_share_that_is_not(tmp_path, capsys):
    config = runs.make_config(tmp_path, "qwen3_moe")
    sizes = {name: weight.numel() for name, weight in named_class(tmp_path / "model").named_parameters()}

    def share(*parts):
        return 1 - sum(size for name, size in sizes.items() if any(map(name.count, parts))) / sum(sizes.values())

    assert runs.fstep("preview", config, "lora.targets=[q_proj]") == 0
    adapted, left = capsys.readouterr().out.partition("\n\nEstimated")[0].splitlines()[-2:]
    assert adapted == "LoRA of rank 8 on q_proj"
    assert left.startswith(f"{share('q_proj'):.1%} of the weights are not adapted")
    assert f"experts.gate_up_proj {1 - share('gate_up_proj'):.0%}" in left
    assert runs.fstep("preview", config, "lora.dora=true") == 0
    assert "peft has no DoRA for stacked experts" in capsys.readouterr().out

    lines = "LoRA of rank 2 on q_proj, k_proj, v_proj, o_proj, experts.", f"{share('_proj'):.1%} of the weights are not"
    runs.train(config, "lora.rank=2")
    assert all(line in printed for printed in [capsys.readouterr().err] for line in lines)
    assert runs.fstep("preview", config, f"model.name={tmp_path / 'run'}", "lora={}", "output=other") == 0
    assert all(line in printed for printed in [capsys.readouterr().out] for line in lines)
