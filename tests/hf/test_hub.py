"""Models on the hub: revisions, a run's commits, and what is said when the hub does not give them."""

import json
import shutil

import peft
import pytest
from huggingface_hub import constants
from safetensors.torch import load_file
from transformers import AutoTokenizer

import fstep
from fstep.hf.pretrained import open_pretrained
from tests import runs
from tests.families import plain_model, save_model
from tests.hub import serving
from tests.remote import edit_json

NAME, WEIGHT = "owner/tiny", "model.embed_tokens.weight"


@pytest.fixture
def hub(tmp_path):
    with serving(tmp_path / "cache") as hub:
        hub.first = hub.push(NAME, save_model(tmp_path / "first"), "v1")
        yield hub


def move_on(hub, tmp_path, name=NAME):
    return hub.push(name, save_model(tmp_path / "second", seed=5))


def weight(folder):
    return load_file(folder / "model.safetensors")[WEIGHT]


def loaded(name=NAME, **options):
    return fstep.models.load(name, packed=False, **options)[1][WEIGHT]


def test_a_revision_is_a_tag_or_a_commit_and_main_by_default(hub, tmp_path):
    move_on(hub, tmp_path)
    assert loaded().equal(weight(tmp_path / "second"))
    assert loaded(revision="v1").equal(weight(tmp_path / "first"))
    assert open_pretrained(NAME, revision=hub.first).files.commit == hub.first
    with pytest.raises(fstep.InputError, match="has no revision v2"):
        loaded(revision="v2")


def test_a_folder_takes_no_revision(tmp_path, capsys):
    assert runs.fstep("train", runs.make_config(tmp_path), "model.revision=v1") == 2
    assert "model.revision is for a model on the hub" in capsys.readouterr().err


def test_an_adapter_lies_on_the_revision_that_it_names(hub, tmp_path):
    adapter = tmp_path / "adapter"
    peft.get_peft_model(plain_model(tmp_path / "first"), peft.LoraConfig(r=2)).save_pretrained(adapter)
    edit_json(adapter / "adapter_config.json", base_model_name_or_path=NAME, revision="v1")
    hub.push("owner/adapter", adapter, "good")
    hub.push("owner/adapter", tmp_path / "first")
    move_on(hub, tmp_path)
    assert loaded(adapter).equal(weight(tmp_path / "first"))
    assert loaded("owner/adapter", revision="good").equal(weight(tmp_path / "first"))


def test_a_model_and_an_adapter_load_through_a_mirror(hub, tmp_path):
    adapter, hub.mirror = tmp_path / "adapter", True
    peft.get_peft_model(plain_model(tmp_path / "first"), peft.LoraConfig(r=2)).save_pretrained(adapter)
    edit_json(adapter / "adapter_config.json", base_model_name_or_path=NAME)
    hub.push("owner/adapter", adapter)
    assert loaded().equal(weight(tmp_path / "first"))
    assert loaded("owner/adapter").equal(weight(tmp_path / "first"))
    with pytest.raises(fstep.InputError, match="has no such model"):
        open_pretrained("owner/tinny")


def test_a_run_goes_on_with_the_commits_that_it_began_on(hub, tmp_path, capsys):
    config, run = runs.make_config(tmp_path, kind="distill"), tmp_path / "run"
    teacher = hub.push("owner/teacher", tmp_path / "teacher")
    keys = f"model.name={NAME}", "objective.teacher=owner/teacher", "lora.rank=2"
    runs.train(config, *keys, f"output={tmp_path}/unbroken")
    runs.train(config, *keys, "--stop-after=1")
    commits = {f"{NAME}@main": hub.first, "owner/teacher@main": teacher}
    assert json.loads((run / "run.json").read_text())["plan"]["commits"] == commits
    for name in (NAME, "owner/teacher"):
        move_on(hub, tmp_path, name)
    shutil.rmtree(tmp_path / "cache")  # as on another machine
    assert runs.fstep("eval", run) == 0
    runs.train(config, *keys)
    runs.assert_same_run(run, tmp_path / "unbroken")
    assert runs.fstep("export", run, tmp_path / "merged", "--merge") == 0
    assert weight(tmp_path / "merged").equal(weight(tmp_path / "first"))
    assert loaded(run).equal(weight(tmp_path / "first")), "the adapter does not name its base's commit"


def test_a_run_that_recorded_no_commit_resumes_once_it_is_given_one(hub, tmp_path, capsys):
    config = runs.make_config(tmp_path)
    runs.train(config, f"model.name={NAME}", "--stop-after=1")
    plan = json.loads((tmp_path / "run/run.json").read_text())["plan"]
    edit_json(tmp_path / "run/run.json", plan=plan | {"commits": {}})
    move_on(hub, tmp_path)
    assert runs.fstep("train", config, f"model.name={NAME}") == 2
    assert "model.revision" in capsys.readouterr().err
    runs.train(config, f"model.name={NAME}", f"model.revision={hub.first}", "--stop-after=2")


def trouble(hub, monkeypatch, kind):
    if kind == "unplugged":
        hub.unplug()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", kind == "offline mode")
    hub.gated, hub.failures = kind == "gated", [kind] * 99 * isinstance(kind, int)


TROUBLES = {
    "unplugged": "cannot be reached, so you may be offline",
    "offline mode": "Unset HF_HUB_OFFLINE",
    429: "rate limit",
    503: r"unavailable \(HTTP 503\)",
    "gated": "is gated. Accept its terms",
}


@pytest.mark.parametrize(("kind", "message"), TROUBLES.items())
def test_each_trouble_has_its_own_message_whenever_it_comes(kind, message, hub, monkeypatch):
    source = open_pretrained(NAME)
    trouble(hub, monkeypatch, kind)
    with pytest.raises(fstep.InputError, match=f"cannot download {NAME}, and it is not in the cache.*{message}"):
        open_pretrained(NAME, revision="v1")
    with pytest.raises(fstep.InputError, match=f"cannot download {NAME}.*{message}"):
        source.weight_files()
    with pytest.raises(fstep.InputError, match=f"cached copy of {NAME} has no safetensors weights.*{message}"):
        open_pretrained(NAME, revision=hub.first).weight_files()


@pytest.mark.parametrize(("kind", "message"), TROUBLES.items())
def test_a_cached_model_loads_whatever_the_trouble(kind, message, hub, monkeypatch, tmp_path, recwarn):
    plain_model(NAME), AutoTokenizer.from_pretrained(NAME)
    trouble(hub, monkeypatch, kind)
    assert loaded().equal(weight(tmp_path / "first"))
    told = [warning for warning in recwarn if "The cached copy" in str(warning.message)]
    assert len(told) == (kind != "offline mode")


def test_what_fstep_cached_opens_offline(hub, monkeypatch):
    files = open_pretrained(NAME, revision="v1").weight_files()
    trouble(hub, monkeypatch, "offline mode")
    assert open_pretrained(NAME, revision="v1").weight_files() == files


def test_a_short_outage_is_waited_out(hub):
    hub.failures = [429, 503]
    assert open_pretrained(NAME).files.commit == hub.first


def test_a_wrong_name_is_told_apart(hub):
    with pytest.raises(fstep.InputError, match="has no such model"):
        open_pretrained("owner/tinny")


def test_the_files_are_listed_from_the_hub_or_else_from_the_cache(hub, tmp_path):
    files = open_pretrained(NAME).files
    assert files.names() == sorted(path.name for path in (tmp_path / "first").iterdir())
    hub.unplug()
    with pytest.warns(match="Only the cached files"):
        assert {"config.json", "model.safetensors"} & {*files.names()} == {"config.json"}
