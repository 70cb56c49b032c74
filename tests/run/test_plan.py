"""A run stores its answers, and a resume inherits them."""

import json
from pathlib import Path

import pytest

from fstep.cli.main import main
from fstep.data import cache, dataset
from fstep.data.encode import row_forms
from fstep.hf import adapters, lora_targets
from fstep.objectives.config import SftConfig
from fstep.run import preflight
from fstep.run.config import parsing, sections
from fstep.run.folder import RunFolder
from tests.runs import assert_same_run, exported, fstep, history, make_config, make_rows, train, write_rows


def default_of_a_key(patch):
    """As if the field's own default had been edited."""
    to_config = parsing.to_config

    def with_another_default(tree):
        return to_config(tree | {"optimizer": {"clip_norm": 0.01, **tree.get("optimizer", {})}})

    patch.setattr(parsing, "to_config", with_another_default)


def default_of_the_objective(patch):
    patch.setattr(SftConfig, "default_rates", (0.5, 0.5))


def default_that_follows_from_a_key(patch):
    fill = sections.OptimizerKeys.with_defaults
    patch.setattr(
        sections.OptimizerKeys, "with_defaults", lambda self: fill(sections.replace(self, eps=self.eps or 0.1))
    )


def default_rank(patch):
    patch.setattr(adapters, "DEFAULT_RANK", 3)


def default_targets(patch):
    patch.setattr(lora_targets, "_is_router", lambda model, name: "mlp" in name)


def rule_for_holding_out(patch):
    draw = dataset.Dataset.draw
    patch.setattr(dataset.Dataset, "draw", lambda self, fraction, seed, *rest: draw(self, fraction, seed + 1, *rest))


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plan")
    arguments = make_config(folder), "optimizer.lr=null", "lora={}", "eval.fraction=0.3", "train.steps=3"
    train(*arguments)
    return arguments, folder / "run"


@pytest.mark.parametrize(
    "change",
    [
        default_of_a_key,
        default_of_the_objective,
        default_that_follows_from_a_key,
        default_rank,
        default_targets,
        rule_for_holding_out,
    ],
)
def test_a_stopped_run_keeps_its_own_value_when_a_default_changes(change, unbroken, tmp_path, monkeypatch):
    arguments, expected = unbroken
    train(*arguments, f"output={tmp_path}/run", "--stop-after=1")
    change(monkeypatch)
    train(*arguments, f"output={tmp_path}/run", "--stop-after=2")
    train(*arguments, f"output={tmp_path}/run")
    assert_same_run(tmp_path / "run", expected)
    assert main(["train", *arguments, f"output={tmp_path}/new"]) == 0  # it may not share another run's probe
    assert history(tmp_path / "new") != history(expected), "the change should reach a new run"


def test_the_plan_leaves_nothing_to_choose(unbroken):
    config = RunFolder(unbroken[1]).record.plan.config
    assert "auto" not in json.loads((unbroken[1] / "run.json").read_text())["plan"]["config"]["execution"].values()
    assert (config.lora.rank, config.lora.alpha, config.optimizer.lr) == (8, 16, 2e-4)
    assert (config.optimizer.betas, config.optimizer.eps, config.optimizer.decay_steps) == ((0.9, 0.999), 1e-8, 3)
    assert set(config.lora.targets) == {f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")}


def test_a_resume_may_spell_out_a_default_and_may_not_drop_a_key(unbroken, tmp_path, capsys):
    arguments = *unbroken[0], f"output={tmp_path}/run"
    train(*arguments, "optimizer.weight_decay=0.1", "--stop-after=1")
    assert fstep("train", *arguments) == 2
    assert "optimizer.weight_decay: was 0.1, now 0.0" in capsys.readouterr().err
    train(
        *arguments,
        "optimizer.weight_decay=0.1",
        "lora.rank=8",
        "lora.dora=false",
        "optimizer.eps=1e-8",
        "--stop-after=2",
    )
    train(*arguments, "optimizer.weight_decay=0.1")


def test_a_stored_run_cannot_name_code_for_a_resume_to_run(unbroken, tmp_path):
    arguments = *unbroken[0], f"output={tmp_path}/run"
    train(*arguments, "--stop-after=1")
    (tmp_path / "code.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')\ndef rows(row): return row\n")
    stored = json.loads((tmp_path / "run/run.json").read_text())
    for config in (stored["plan"]["config"], stored["config"]):
        config["data"]["function"] = f"{tmp_path}/code.py:rows"
        (tmp_path / "run/run.json").write_text(json.dumps(stored))
        fstep("train", *arguments, "--stop-after=2")
        assert not (tmp_path / "ran").exists()


def test_a_resume_reads_its_record_once(unbroken, tmp_path, monkeypatch):
    arguments = *unbroken[0], f"output={tmp_path}/run"
    train(*arguments, "--stop-after=1")
    read_bytes, read = Path.read_bytes, []
    monkeypatch.setattr(Path, "read_bytes", lambda path: read.append(path.name) or read_bytes(path))
    train(*arguments)
    assert read.count("run.json") == 1


def test_a_better_reader_goes_on_with_the_same_rows_held_out_and_changed_rows_do_not(tmp_path, monkeypatch, capsys):
    rows = make_rows(count=20)
    arguments = make_config(tmp_path, rows=rows), "eval.fraction=0.25", "train.steps=3", "data.bad_rows=drop"
    train(*arguments, "--stop-after=1")
    before = RunFolder(tmp_path / "run").record.plan.held_out
    lines = [int(name.rpartition(":")[2]) for name in before.rows[0].split(",")]
    dropped = rows[next(line for line in range(1, 21) if line not in lines) - 1]
    parse = row_forms.Forms.parse

    def stricter(self, row):
        if row == dropped:
            raise row_forms.RowError("a later fstep finds a fault in it")
        return parse(self, row)

    monkeypatch.setattr(row_forms.Forms, "parse", stricter)
    for module in (cache, preflight):
        monkeypatch.setattr(module, "reader_digest", lambda: "later")
    write_rows(tmp_path / "rows.jsonl", [*rows, rows[0]])
    assert fstep("train", *arguments) == 2
    assert "the examples have changed" in capsys.readouterr().err
    write_rows(tmp_path / "rows.jsonl", rows)
    train(*arguments)
    assert "reads some rows better" in capsys.readouterr().err
    after = RunFolder(tmp_path / "run").record.plan.held_out
    assert after.rows == before.rows and after.examples != before.examples
    assert exported(tmp_path / "run")
