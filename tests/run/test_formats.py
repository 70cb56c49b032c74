"""What an earlier fstep stored, and what the docs say of it."""

import json
import os
import re
import shutil

import pytest
import torch
from safetensors.torch import load_file
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from fstep import Key, data, optim
from fstep.run import restoring
from fstep.run.folder import RunFolder, find
from fstep.run.record import FORMAT, Plan, Record
from fstep.storage import checkpoint, manifest
from fstep.storage import files as storage
from tests.damage import files
from tests.families import assert_same_tensors
from tests.make_fixtures import KINDS
from tests.remote import edit_json
from tests.runs import ROOT, assert_same_run, exported, fstep, history, train, write_rows

FIXTURES = ROOT / "tests/fixtures"
# Format 1 loaded these by other rules: what the adapter lies on, the class, and the 4-bit weights.
LOADED_OTHERWISE = ["mixture", "text-class", "text-class-full", "tower", "four-bit"]
SLOW = ["tools", "agent"]


@pytest.fixture
def folder(kind, tmp_path, monkeypatch):
    (stored,) = FIXTURES.glob(f"format-*/{kind}")
    monkeypatch.chdir(folder := shutil.copytree(stored, tmp_path / kind))
    return folder


def without_language_model(name):
    return name.replace("model.language_model.", "model.") if isinstance(name, str) else name


def as_in_format_1(tensors):
    """Without the towers, and without the part of the names that format 1 left out for some families."""
    named = {without_language_model(name): tensor for name, tensor in tensors.items()}
    return {name: tensor for name, tensor in named.items() if not re.search("visual|vision_tower", name)}


def test_every_stored_run_is_of_a_kind_that_is_resumed_here():
    assert sorted(stored.name for stored in FIXTURES.glob("format-*/*")) == sorted(KINDS)


@pytest.mark.parametrize(
    "kind", [pytest.param(kind, marks=[pytest.mark.full] * (kind in SLOW)) for kind in KINDS if kind != "four-bit"]
)
def test_a_stored_run_exports_resumes_and_ends_as_it_did_then(kind, folder, monkeypatch):
    if kind == "text-class":  # a layer's name keys its dropout, and the name is all that has changed
        fold = Key.fold
        monkeypatch.setattr(Key, "fold", lambda key, *names: fold(key, *map(without_language_model, names)))
    run, stored = folder / "run", history(folder / "run", without=())
    assert RunFolder(run).best() == run / "checkpoints/step-000002"
    assert len(list(run.glob("checkpoints/*/tensors-*"))) == KINDS[kind].ranks
    before = files(run)
    assert fstep("export", "run", "out") == 0
    assert files(run) == before
    train("config.toml")
    assert history(run, without=())[:2] == stored, "it started afresh"
    expected = map(json.loads, (folder / "expected.jsonl").read_text().splitlines())
    tolerance = 1e-2 if kind == "fp16" else 1e-3  # CPUs round fp16's matmuls in different ways
    for row, then in zip(history(run), expected, strict=True):
        assert {key: row[key] for key in then} == pytest.approx(then, rel=tolerance)
    assert history(run)[-1]["total_tokens"] == sum(row["input_tokens"] for row in history(run))
    expected, found = load_file(folder / "expected.safetensors"), exported(run)
    if kind in LOADED_OTHERWISE:
        expected, found = as_in_format_1(expected), as_in_format_1(found)
    assert_same_tensors(found, expected, tolerance=tolerance)


@pytest.mark.parametrize("kind", ["tower"])
def test_the_adapters_on_a_tower_had_learned_nothing_and_are_left_out(kind, folder):
    stored = checkpoint.load_params(folder / "run/checkpoints/step-000002", "cpu")
    on_tower = [tensor for name, tensor in stored.items() if "vision_tower" in name and "lora_B" in name]
    assert on_tower and not any(tensor.any() for tensor in on_tower)
    train("config.toml")
    assert not [name for name in exported(folder / "run") if "vision_tower" in name]


@pytest.mark.parametrize("kind", ["four-bit"])
def test_a_4_bit_run_goes_on_with_the_right_scales_and_says_so_once(kind, folder, capsys):
    """Its expected result had the wrong scales, so a new run on its export is the reference here."""
    assert fstep("export", "run", "adapter") == 0
    assert "each gets its own scales" in capsys.readouterr().err
    train("config.toml", "--stop-after=4")
    assert "each gets its own scales" in capsys.readouterr().err
    train("config.toml")
    assert "an earlier fstep" not in capsys.readouterr().err
    expected = [json.loads(line) for line in (folder / "expected.jsonl").read_text().splitlines()]
    for key in ("step", "lr", "examples", "input_tokens", "target_tokens"):
        assert [row[key] for row in history(folder / "run")] == pytest.approx([row[key] for row in expected])
    assert exported(folder / "run").keys() == load_file(folder / "expected.safetensors").keys()
    assert fstep("eval", "config.toml", "model.name=run", "output=new") == 0
    as_a_new_run_loads_it = json.loads(capsys.readouterr().out)["eval/loss"]
    assert history(folder / "run")[-1]["eval/loss"] == pytest.approx(as_a_new_run_loads_it, rel=1e-4)


@pytest.mark.parametrize("kind", ["text-class-full"])
def test_patterns_follow_the_weights_to_their_new_names(kind, folder):
    group = {"pattern": "model.layers.0.*", "lr": 0.0}
    stored = json.loads((folder / "run/run.json").read_text())
    stored["config"]["optimizer"]["groups"] = [group]
    (folder / "run/run.json").write_text(json.dumps(stored))
    start = checkpoint.load_params(folder / "run/checkpoints/step-000002", "cpu")
    for stop in (3, 4):
        train("config.toml", f"optimizer.groups={json.dumps([group])}", f"--stop-after={stop}")
    end = as_in_format_1(checkpoint.load_params(folder / "run/checkpoints/step-000004", "cpu"))
    assert {name for name in start if start[name].equal(end[name])} == {name for name in start if ".layers.0." in name}


@pytest.mark.parametrize("kind", ["tower"])
def test_keys_that_name_only_a_tower_do_not_stop_a_resume(kind, folder):
    changes = {
        "model": {"freeze": ["*vision_tower*"]},
        "lora": {"train": ["multi_modal_projector"]},
        "optimizer": {"groups": [{"pattern": "*vision_tower*", "lr": 0.0}]},
    }
    stored = json.loads((folder / "run/run.json").read_text())
    for section, keys in changes.items():
        stored["config"][section] |= keys
    (folder / "run/run.json").write_text(json.dumps(stored))
    (folder / "run/config.json").write_text(json.dumps(stored["config"]))
    assert fstep("replay", "run", "--step=2") == 0
    train("run/config.json")
    expected = load_file(folder / "expected.safetensors")
    assert_same_tensors(as_in_format_1(exported(folder / "run")), as_in_format_1(expected), tolerance=1e-3)


@pytest.mark.parametrize("kind", ["tower"])
def test_a_projector_that_an_old_run_held_is_left_out(kind, folder):
    path = folder / "run/checkpoints/step-000002"
    model, params, _ = restoring.restore(find(str(path)), torch.device("cpu"))
    stored = manifest.read(path)
    stored["params"]["dict"].append(["model.multi_modal_projector.mm_input_projection_weight", {"tensor": "x"}])
    assert {name for name, _ in restoring.upgrade(path, model, params)(stored)["params"]["dict"]} == params.keys()


@pytest.mark.parametrize("kind", ["new-tokens"])
def test_an_old_run_may_spell_out_its_defaults(kind, folder):
    train("config.toml", "lora.alpha=4", "lora.dora=false", "optimizer.moments=fp32", "--stop-after=3")


def as_of_conventions_1(run):
    edit_json(run / "run.json", conventions=1)


@pytest.mark.parametrize("kind", ["new-tokens"])
def test_a_run_of_the_first_rules_keeps_its_count_of_rows_for_new_tokens(kind, folder):
    as_of_conventions_1(folder / "run")
    assert RunFolder(folder / "run").record.plan.token_rows == {"embed_tokens": 2}
    train("config.toml")
    assert_same_tensors(exported(folder / "run"), load_file(folder / "expected.safetensors"), tolerance=1e-3)


@pytest.mark.parametrize("kind", ["full"])
def test_rows_that_are_now_read_differently_go_on_with_one_warning(kind, folder, capsys):
    rows = [json.loads(line) for line in (folder / "rows.jsonl").read_text().splitlines()]
    write_rows(folder / "rows.jsonl", [row | {"completion": row["completion"] + "."} for row in rows])
    os.utime("run/run.json", (0, 0))
    before = files(folder / "run")
    assert fstep("train", "config.toml") == 2
    assert "rows.jsonl was written after" in capsys.readouterr().err
    assert files(folder / "run").items() >= before.items()
    os.utime("run/run.json")
    assert fstep("train", "config.toml", f"data.path={shutil.copy2('rows.jsonl', 'other.jsonl')}") == 2
    train("config.toml", "--stop-after=3")
    assert "reads some rows better" in capsys.readouterr().err
    train("config.toml", "--stop-after=4")
    assert "reads some rows better" not in capsys.readouterr().err
    write_rows(folder / "rows.jsonl", rows)
    assert fstep("train", "config.toml") == 2, "from now on it has a hash of its rows"


def test_a_run_of_the_first_rules_holds_out_the_examples_that_it_did():
    """Commit 3c66f3c printed these ids. It drew examples, so a long row lay on both sides."""
    symbols = ["<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    backend = Tokenizer(models.BPE({symbol: number for number, symbol in enumerate(symbols)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")
    dataset = data.load([{"text": f"{n} " * 30} for n in range(9)], tokenizer, max_length=16)
    record = RunFolder(FIXTURES / "format-1/full/run").record  # it has seed 3, and holds out a fifth
    assert record.held_out_members(dataset) == [[2, 5, 14, 20, 21, 33, 35]]


@pytest.mark.parametrize("kind", ["full"])
def test_a_folder_is_still_read_as_it_was(kind, folder):
    lines = (folder / "rows.jsonl").read_text().splitlines(True)
    (folder / "rows").mkdir()
    (folder / "rows/test.jsonl").write_text("".join(lines[2:5]))
    (folder / "rows/state.json").write_text("".join(lines[:2]))  # today it would count as a project's file
    (folder / "rows/train.jsonl").write_text("".join(lines[5:]))
    (folder / "rows/README.md").write_text("Left out then, too.")
    stored = json.loads((folder / "run/run.json").read_text())
    stored["config"]["data"]["path"] = "rows"
    (folder / "run/run.json").write_text(json.dumps(stored))
    train("config.toml", "data.path=rows", "--stop-after=4")
    train("config.toml", "data.path=rows")
    assert_same_tensors(exported(folder / "run"), load_file(folder / "expected.safetensors"), tolerance=1e-3)
    assert fstep("train", "config.toml", "data.path=rows", "output=new") == 2


@pytest.mark.parametrize("kind", ["text-class"])
@pytest.mark.parametrize("writes", range(3))
def test_a_migration_that_is_killed_after_any_write_loses_nothing(kind, writes, folder, monkeypatch):
    shutil.copytree("run", "unbroken")
    train("config.toml", "output=unbroken")
    write_file, done = storage.write_file, []

    def dying(path, content):
        if len(done) == writes:
            path.with_name(f".{path.name}.partial").write_bytes(content[:20])
            raise KeyboardInterrupt
        done.append(write_file(path, content))

    with monkeypatch.context() as patch:
        patch.setattr(storage, "write_file", dying)
        assert fstep("train", "config.toml") == 130
    train("config.toml")
    assert_same_run(folder / "run", folder / "unbroken")
    assert not list(folder.glob("run/kept-*"))


@pytest.mark.parametrize("kind", ["lora"])
def test_a_run_of_a_later_format_is_refused_and_left_as_it_is(kind, folder, capsys):
    edit_json(folder / "run/run.json", format=FORMAT + 1)
    before = files(folder / "run")
    for command in (("train", "config.toml"), ("eval", "run"), ("export", "run", "out"), ("generate", "run", "a")):
        assert fstep(*command) == 2
        assert "Upgrade fstep" in capsys.readouterr().err
    assert files(folder / "run") == before


@pytest.mark.parametrize("kind", ["lora"])
def test_a_run_of_format_1_is_left_as_it_is_until_it_trains_on_and_then_has_the_latest(kind, folder):
    def formats():
        paths = "run.json", "checkpoints/*/manifest.json", "export/fstep.json"
        return [json.loads(file.read_text())["format"] for path in paths for file in sorted(folder.glob(f"run/{path}"))]

    before = files(folder / "run")
    assert fstep("eval", "run") == fstep("generate", "run", "a") == 0
    assert fstep("export", "run", "out") == fstep("replay", "run", "--step=2") == 0
    assert (files(folder / "run"), formats()) == (before, [1, 1])
    train("config.toml", "checkpoint.keep=9")
    assert formats() == [3, 1, 3, 3, 2]


@pytest.mark.parametrize("kind", ["exact"])
def test_an_exact_run_of_two_ranks_stays_exact_on_one_and_keeps_the_budget_that_it_chose(kind, folder):
    then = json.loads((folder / "run/run.json").read_text())["plan"]["config"]["execution"]
    train("config.toml", "--stop-after=3")
    now = RunFolder(folder / "run").record.plan.config.execution
    assert (now.exact, now.microbatch_tokens, now.matmul) == (True, then["microbatch_tokens"], then["matmul"])


def test_a_stored_checkpoint_of_format_3_has_its_loss_scale():
    stored = FIXTURES / "format-3/fp16/run"
    scale = checkpoint.load(stored / "checkpoints/step-000002").loss_scale
    assert scale.value == history(stored)[-1]["loss_scale"]


def test_a_stored_checkpoint_of_format_2_has_its_optimizers_and_its_schedule():
    state = checkpoint.load(FIXTURES / "format-2/muon/run/checkpoints/step-000002")
    assert (type(state.rule.optimizer), type(state.rule.schedule)) == (optim.Muon, optim.WarmupStableDecay)
    slots = (state.opt_state[f"model.layers.0.mlp.{name}_proj.weight"] for name in ("up", "down"))
    assert [{key: slot.itemsize for key, slot in each.items()} for each in slots] == [
        {"momentum_buffer": 4},
        {"step": 4, "exp_avg": 1, "exp_avg_sq": 1},
    ]


@pytest.mark.parametrize(
    "kind",
    [
        pytest.param(kind, marks=[pytest.mark.full] * (kind != "text-class"))
        for kind in LOADED_OTHERWISE
        if kind != "four-bit"
    ],
)
def test_a_released_run_is_evaluated_sampled_exported_and_branched_as_it_was_trained(kind, folder, capsys):
    loss = pytest.approx(history(folder / "run")[-1]["eval/loss"], rel=1e-4)

    def printed(*arguments):
        assert fstep(*arguments) == 0
        return capsys.readouterr().out

    assert json.loads(printed("eval", "run"))["eval/loss"] == loss
    ((prompt, answer),) = json.loads((folder / "expected.json").read_text()).items()
    assert printed("generate", "run", prompt, "--max-new-tokens=8") == answer
    whole = "output=other", "lora=null"
    printed("export", "run", "merged", *["--merge"] * (kind != "text-class-full"))
    assert json.loads(printed("eval", "config.toml", "model.name=merged", *whole))["eval/loss"] == loss
    branch = "output=other", "model.name=run/checkpoints/step-000002"
    assert json.loads(printed("eval", "config.toml", *branch))["eval/loss"] == loss


@pytest.mark.parametrize(
    ("title", "file", "written", "version"),
    [
        ("manifest key", "checkpoints/step-000002/manifest.json", checkpoint._Manifest, manifest.FORMAT),
        ("`run.json` key", "run.json", Record, FORMAT),
        ("`plan` key", "run.json", Plan, None),
    ],
)
def test_what_is_written_has_the_keys_of_the_latest_fixture_and_the_docs_list_them(title, file, written, version):
    table = (ROOT / "docs/formats.md").read_text().partition(f"| {title} |")[2].partition("\n\n")[0]
    listed = re.findall(r"`(\w+)`", " ".join(re.findall(r"^\| (`.*?) \|", table, re.MULTILINE)))
    stored = json.loads((FIXTURES / "format-3/lag/run" / file).read_text())
    keys = stored if version else stored["plan"]
    assert sorted(written.__struct_fields__) == sorted(keys) == sorted(listed), "a new key needs a new format"
    if version:
        assert stored["format"] == version, "a new format needs a fixture"
        assert f"| `format` | {version} |" in table


@pytest.mark.parametrize("kind", ["muon"])
def test_a_token_that_ends_no_turn_is_no_longer_a_stop_token(kind, folder):
    stored = json.loads((folder / "run/prompting.json").read_text())
    edit_json(folder / "run/prompting.json", stop_tokens=[*stored["stop_tokens"], 1])  # <|im_start|>
    assert fstep("export", "run", "out") == 0
    train("config.toml")
    for export in ("out", "run/export"):
        assert json.loads((folder / export / "generation_config.json").read_text())["eos_token_id"] in (2, [2])
    assert not list(folder.glob("run/kept-*"))


@pytest.mark.parametrize("kind", ["muon"])
def test_rows_keep_their_limit_where_the_context_now_follows_rope_scaling(kind, folder):
    assert RunFolder(folder / "run").record.plan.config.data.max_length is None
    edit_json(
        folder / "model/config.json", max_position_embeddings=64, rope_parameters={"rope_type": "yarn", "factor": 4}
    )
    edit_json(folder / "run/run.json", base=str(folder / "model"))
    assert RunFolder(folder / "run").record.plan.config.data.max_length == 64


@pytest.mark.parametrize("kind", ["muon"])
def test_a_run_that_is_lengthened_from_its_stored_config_trains_on(kind, folder):
    train("run/config.json", "train.steps=9")
    rates = [row["lr"] for row in history(folder / "run")]
    assert len(rates) == 9
    assert min(rates) > 0
