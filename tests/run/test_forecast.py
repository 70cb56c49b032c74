"""The plan of `fstep preview` and the automatic values. scripts/bench/peaks.py checks its peaks."""

import json
import re
import shutil
import subprocess
import sys

import pytest

from fstep.cli import preview
from fstep.run import plan
from tests.cases import full
from tests.families import save_model
from tests.runs import ROOT, fstep, make_config, train, write_rows
from tests.simulator import full_size

WEIGHTS = 8_190_735_360  # of Qwen3-8B
ROWS = [{"prompt": f"{n}:", "completion": "a" * 2000} for n in range(16)]


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """Qwen3-8B's config, with no weights to read."""
    folder = tmp_path_factory.mktemp("plan")
    model = full_size.zeros("Qwen/Qwen3-8B", folder)
    next(folder.glob("*/model.safetensors")).unlink()
    rows = write_rows(folder / "r.jsonl", ROWS)
    config = {"output": str(folder / "run"), "model": {"name": model}, "data": {"path": rows}}
    (folder / "config.json").write_text(json.dumps(config))
    return folder / "config.json"


def planned(capsys, *arguments):
    assert fstep("preview", *arguments) == 0
    text = capsys.readouterr().out.partition("Estimated peak memory")[2]
    return {name: float(size) for name, size in re.findall(r"^  (\w[\w ]*?) +([\d.]+) GB$", text, re.MULTILINE)}, text


@pytest.mark.parametrize(
    ("keys", "bytes_each"),
    [
        ((), {"weights": 4, "gradients": 4, "optimizer": 8}),
        (("optimizer.moments=8bit", "objective.kind=distill"), {"optimizer": 2}),
        (("data.stream=true", "train.steps=9"), {"weights": 4}),
        (("--ranks=16", "execution.shard_group=8"), {"weights": 4 / 8, "optimizer": 1}),
    ],
)
def test_the_state_takes_its_bytes_for_each_weight(keys, bytes_each, large, capsys):
    model = json.loads(large.read_text())["model"]["name"]
    teacher = [f"objective.teacher={model}"] if "objective.kind=distill" in keys else []
    parts, _ = planned(capsys, large, "--card=80", *keys, *teacher)
    for name, size in bytes_each.items():
        assert parts[name] == pytest.approx(size * WEIGHTS / 1e9, abs=0.06)
    assert parts.get("other models", 0) == pytest.approx(2 * WEIGHTS / 1e9 * bool(teacher), abs=0.06)
    assert parts.pop("in all") == pytest.approx(sum(parts.values()), abs=0.3)


@pytest.mark.parametrize(
    ("arguments", "remedy"),
    [
        (("--card=80", "--ranks=8"), "execution.shard=true"),
        (("--card=100",), "execution.offload=true"),
        (("--card=40",), "lora={}"),
        full(("--card=16",), "lora={} model.quantize=nf4"),
        full(
            (
                "--card=40",
                "lora={}",
                "execution.recompute=false",
                "execution.chunked=false",
                "execution.microbatch_tokens=16000",
            ),
            "execution.microbatch_tokens=null",
        ),
    ],
)
def test_a_run_that_does_not_fit_is_told_the_cheapest_keys_and_fits_with_them(arguments, remedy, large, capsys):
    _, text = planned(capsys, large, *arguments)
    assert re.search(r"does not fit.*\n.* with (.*)", text)[1] == remedy
    assert "does not fit" not in planned(capsys, large, *arguments, *remedy.split())[1]


def test_ranks_that_the_layout_does_not_divide_are_refused(large, capsys):
    assert fstep("preview", large, "--ranks=6", "execution.shard_group=4") == 2
    assert "Choose from 1, 2, 3, 6" in capsys.readouterr().err


def test_a_run_takes_the_automatic_values_that_its_plan_shows(tmp_path, capsys, monkeypatch):
    config = make_config(tmp_path, rows=[{"text": "one two " * 200}] * 2, max_position_embeddings=512)
    chosen = []
    for megabytes in (1000, 4, 2.5):
        for module in (plan, preview):
            monkeypatch.setattr(module, "device_memory", lambda _, size=megabytes * 1e6: size)
        _, text = planned(capsys, config)
        train(config, f"output={tmp_path / str(megabytes)}")
        execution = json.loads((tmp_path / str(megabytes) / "config.json").read_text())["execution"]
        assert f"up to {execution['microbatch_tokens']:,} tokens" in text
        assert execution["recompute"] == ("recomputing" in text)
        chosen.append((execution["microbatch_tokens"], execution["recompute"]))
    assert len(set(chosen)) > 1, chosen


@pytest.mark.full
def test_the_plan_is_within_15_percent_of_the_traced_peak_for_each_shipped_config():
    done = subprocess.run([sys.executable, "scripts/bench/peaks.py"], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_the_preview_cuts_rows_to_a_teachers_context_and_shows_them_without_a_teacher(tmp_path, capsys):
    config = make_config(tmp_path, kind="distill", rows=[{"prompt": "b c " * 15, "completion": "a"}])
    short = save_model(tmp_path / "short", max_position_embeddings=16)
    assert fstep("preview", config, f"objective.teacher={short}") == 0
    assert "1 cut, 0 dropped, 0 skipped; 1 example, 16 tokens" in capsys.readouterr().out
    (tmp_path / "short/config.json").unlink()
    assert fstep("preview", config, f"objective.teacher={short}") == 0
    shown = capsys.readouterr().out
    assert "0 cut" in shown and "no estimate of memory: objective.teacher" in shown


@pytest.fixture(scope="module")
def mixture(large):
    """The keys for Qwen3-8B's config with 16 experts of half its MLP's size in each layer."""
    folder = shutil.copytree(json.loads(large.read_text())["model"]["name"], large.parent / "mixture")
    config = json.loads((folder / "config.json").read_text())
    config |= {"model_type": "qwen3_moe", "num_experts": 16, "num_experts_per_tok": 2, "moe_intermediate_size": 6144}
    (folder / "config.json").write_text(json.dumps(config))
    return large, f"model.name={folder}"


@pytest.mark.parametrize(("keys", "shards"), [((), 1), full(("execution.shard=true",), 16)])
def test_a_rank_counts_only_its_own_experts(keys, shards, mixture, capsys):
    mlps = 36 * 3 * 4096 * 12288
    experts, others = 8 * mlps, WEIGHTS - mlps + 36 * 16 * 4096
    parts, _ = planned(capsys, *mixture, "--card=80", "--ranks=16", "execution.expert_parallel=8", *keys)
    assert parts["optimizer"] == pytest.approx(8 * (experts / max(8, shards) + others / shards) / 1e9, abs=0.06)


@pytest.mark.full
@pytest.mark.parametrize(
    ("card", "remedy"), [(200, "execution.expert_parallel=8"), (80, "execution.expert_parallel=8 execution.shard=true")]
)
def test_dividing_the_experts_is_named_where_it_is_the_cheapest_way_to_fit(card, remedy, mixture, capsys):
    arguments = *mixture, f"--card={card}", "--ranks=16"
    assert re.search(r"does not fit.*\n.* with (.*)", planned(capsys, *arguments)[1])[1] == remedy
    assert "does not fit" not in planned(capsys, *arguments, *remedy.split())[1]


def test_a_dense_model_has_no_experts_to_divide(large, capsys):
    assert fstep("preview", large, "execution.expert_parallel=2") == 2
    assert "no experts to divide" in capsys.readouterr().err
