"""A model's folder may come from anyone. Nothing in it is unpickled or run unasked, and it names no file outside."""

import json
import shutil
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import dynamic_module_utils

import fstep
from fstep.hf.config import ModelConfig
from fstep.hf.pretrained import open_pretrained
from fstep.models import LoraConfig, loading
from tests.families import assert_same_tensors, gradients, plain_model, plain_sft_loss, ragged, save_model
from tests.objectives.variants import gradient
from tests.remote import edit_json, save_remote_model

_unpickled = []
sys.addaudithook(lambda event, arguments: event == "pickle.find_class" and _unpickled.append(arguments))


@pytest.fixture(autouse=True)
def _nothing_is_unpickled_or_asked(monkeypatch, tmp_path):
    monkeypatch.setattr(torch, "load", lambda *_, **__: pytest.fail("torch.load was called"))
    monkeypatch.setattr("builtins.input", lambda *_: pytest.fail("transformers asked a question"))
    monkeypatch.setattr(dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    _unpickled.clear()
    yield
    assert not _unpickled


@pytest.fixture
def base(tmp_path):
    save_model(tmp_path / "base")
    return tmp_path / "base"


@pytest.fixture
def adapter(base, tmp_path):
    fstep.models.export(*fstep.models.load(base, lora=LoraConfig()), tmp_path / "adapter")
    return tmp_path / "adapter"


def refusal(folder, **options):
    with pytest.raises(fstep.InputError) as raised:
        fstep.models.load(folder, **options)
    return str(raised.value)


def pickled(file, name):
    torch.save(load_file(file), file.with_name(name))


def test_pickled_weights_are_passed_over_or_refused(base, adapter):
    pickled(base / "model.safetensors", "pytorch_model.bin")
    pickled(adapter / "adapter_model.safetensors", "adapter_model.bin")
    fstep.models.load(adapter)
    (base / "model.safetensors").unlink()
    assert "unpickles nothing" in refusal(base)
    assert "unpickles nothing" in refusal(adapter)
    (adapter / "adapter_model.safetensors").unlink()
    assert "not a LoRA adapter in safetensors" in refusal(adapter)


def test_a_config_cannot_send_transformers_to_a_pickle(base):
    pickled(base / "model.safetensors", "adapter_model.bin")
    edit_json(base / "config.json", transformers_weights="adapter_model.bin")
    assert "sends transformers to 'adapter_model.bin'" in refusal(base)


@pytest.mark.parametrize("name", ["../w.safetensors", "{}/w.safetensors", "sub/../../w.safetensors", "w.bin"])
def test_an_index_names_only_safetensors_inside_its_folder(name, base, tmp_path):
    def index(file):
        names = dict.fromkeys(load_file(base / "w.safetensors"), file)
        (base / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": names}))

    shutil.copy((base / "model.safetensors").rename(base / "w.safetensors"), tmp_path)
    pickled(base / "w.safetensors", "w.bin")
    (base / "sub").mkdir()
    index("w.safetensors")
    fstep.models.load(base)
    index(name.format(tmp_path))
    assert "not a safetensors file inside its folder" in refusal(base)


def test_a_config_cannot_choose_kernels_to_fetch(base):
    edit_json(base / "config.json", attn_implementation="someone/kernel", experts_implementation="someone/kernel")
    assert fstep.models.load(base)[0].path == "packed"


def test_an_adapter_can_neither_name_a_module_to_import_nor_be_its_own_base(adapter):
    edit_json(adapter / "adapter_config.json", base_model_name_or_path=str(adapter))
    assert "is an adapter too" in refusal(adapter)
    edit_json(adapter / "adapter_config.json", megatron_config={"a": 1}, megatron_core="this")
    assert "Megatron" in refusal(adapter)


@pytest.mark.parametrize(
    ("file", "text"),
    [
        ("config.json", "[]"),
        ("config.json", '{"model_type": "llama", "hidden_size": "wide"}'),
        ("tokenizer.json", '{"added_tokens": []}'),
        ("adapter_config.json", "3"),
        ("model.safetensors", "text"),
    ],
)
def test_a_file_of_the_wrong_shape_is_refused_without_a_traceback(file, text, base):
    (base / file).write_text(text)
    assert "cannot read" in refusal(base)


def test_a_models_own_code_runs_only_when_it_is_trusted(tmp_path):
    ran = save_remote_model(folder := tmp_path / "own")
    assert "set model.trust_remote_code=true" in refusal(folder)
    assert not ran.exists()

    source = open_pretrained(str(folder), trust=True)
    model, params = loading.build(source, ModelConfig(name=str(folder)), device=torch.device("cpu"))
    assert (ran.exists(), model.path) == (True, "packed")
    peer = plain_model(save_model(tmp_path / "same", hidden_act="tanh"))
    plain_sft_loss(peer, ragged()).backward()
    assert_same_tensors(gradient(model, params, fstep.objectives.sft(model), ragged()).grads, gradients(peer))

    fstep.models.export(model, params, tmp_path / "export")
    assert "set model.trust_remote_code=true" in refusal(tmp_path / "export")
    assert type(open_pretrained(str(tmp_path / "export"), trust=True).config).__name__ == "OwnConfig"


def test_a_tokenizers_own_code_is_not_run(base):
    (base / "own.py").write_text(f"open({str(base / 'ran')!r}, 'w')\n")
    edit_json(base / "tokenizer_config.json", tokenizer_class="Own", auto_map={"AutoTokenizer": ["own.Own", None]})
    assert "set model.trust_remote_code=true" in refusal(base)
    assert not (base / "ran").exists()


def test_a_family_that_transformers_has_runs_without_its_code_and_says_what_goes_unused(tmp_path):
    ran, file = save_remote_model(tmp_path, "llama"), tmp_path / "model.safetensors"
    save_file({name: t.clone() for name, t in load_file(file).items()} | {"model.gate": torch.ones(1)}, file)
    with pytest.warns(UserWarning, match="no use for its weight model.gate"):
        fstep.models.load(tmp_path)
    assert not ran.exists()
