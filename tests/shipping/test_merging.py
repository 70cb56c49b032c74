"""`fstep export ADAPTER OUTPUT --merge`, for an adapter without a run."""

import json
import shutil

import peft
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

from fstep.cli import export
from fstep.cli.arguments import parsers
from tests import pictures
from tests.families import save_model
from tests.runs import fstep, make_config, train

IDS = torch.tensor([[5, 80, 17, 200, 9]])


@pytest.fixture(scope="module")
def adapter(tmp_path_factory):
    """One that peft wrote, and its logits."""
    folder = tmp_path_factory.mktemp("Zq7Private")
    base = AutoModelForCausalLM.from_pretrained(save_model(folder / "base"))
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(0)
        model = peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)).eval()
        model.save_pretrained(folder / "adapter")
        return folder / "adapter", model(IDS).logits


@pytest.fixture(scope="module")
def merged(adapter, tmp_path_factory):
    folder = tmp_path_factory.mktemp("merged")
    assert fstep("export", adapter[0], folder, "--merge") == 0
    return folder


def test_it_gives_the_logits_that_peft_gives(adapter, merged):
    assert not (merged / "adapter_config.json").exists()
    torch.testing.assert_close(AutoModelForCausalLM.from_pretrained(merged)(IDS).logits, adapter[1], atol=1e-4, rtol=0)


def test_it_is_checked_against_its_base(merged):
    assert "keeps 100% of what training changed" in (merged / "README.md").read_text()


def test_it_has_a_modelfile(merged):
    assert "<|im_start|>assistant" in (merged / "Modelfile").read_text()


def test_it_holds_no_path(merged):
    assert not any(b"Zq7Private" in file.read_bytes() for file in merged.iterdir())


@pytest.fixture
def without_base(adapter, tmp_path):
    folder = shutil.copytree(adapter[0], tmp_path / "adapter")
    config = json.loads((folder / "adapter_config.json").read_text())
    (folder / "adapter_config.json").write_text(json.dumps(config | {"base_model_name_or_path": None}))
    return folder


def test_an_adapter_that_names_no_base_asks_for_one(without_base, tmp_path, capsys):
    assert fstep("export", without_base, tmp_path / "out", "--merge") == 2
    assert "names no base" in capsys.readouterr().err


@pytest.mark.full
def test_base_replaces_the_one_that_it_names(adapter, without_base, merged, tmp_path):
    words = [without_base, tmp_path / "out", "--merge", "--base", adapter[0].with_name("base")]
    export.checked(parsers()[1]["export"].parse_args(map(str, words)), None)()
    assert (tmp_path / "out/model.safetensors").read_bytes() == (merged / "model.safetensors").read_bytes()


@pytest.mark.parametrize(("flags", "message"), [([], "Add --merge"), (["--merge", "--original-base"], "is for QLoRA")])
def test_options_that_do_not_fit_are_refused(adapter, tmp_path, capsys, flags, message):
    assert fstep("export", adapter[0], tmp_path / "out", *flags) == 2
    assert message in capsys.readouterr().err


@pytest.mark.full
@pytest.mark.parametrize(
    ("kind", "keys"),
    [
        ("sft", ["model.quantize=nf4"]),
        ("sft", ["lora.dora=true"]),
        ("sft", ['model.add_tokens=["<new>"]']),
        ("reward", []),
    ],
)
def test_an_exported_adapter_merges_as_its_run_does(tmp_path, kind, keys):
    train(make_config(tmp_path, kind=kind), "train.steps=2", "lora.rank=2", *keys)
    bare = shutil.copytree(tmp_path / "run/export", tmp_path / "bare")
    assert fstep("export", bare, tmp_path / "of-adapter", "--merge") == 0
    assert fstep("export", tmp_path / "run", tmp_path / "of-run", "--merge") == 0
    auto = AutoModelForSequenceClassification if kind == "reward" else AutoModelForCausalLM
    of_adapter, of_run = (auto.from_pretrained(tmp_path / name).state_dict() for name in ("of-adapter", "of-run"))
    torch.testing.assert_close(of_adapter, of_run)


@pytest.mark.full
def test_an_adapter_on_a_vision_tower_merges_as_its_run_does(tmp_path):
    train(pictures.make_config(tmp_path), "lora.rank=2", "model.train_vision=all")
    bare = shutil.copytree(tmp_path / "run/export", tmp_path / "bare")
    assert fstep("export", bare, tmp_path / "of-adapter", "--merge") == 0
    assert fstep("export", tmp_path / "run", tmp_path / "of-run", "--merge") == 0
    of_adapter, of_run = (load_file(tmp_path / name / "model.safetensors") for name in ("of-adapter", "of-run"))
    torch.testing.assert_close(of_adapter, of_run)
