"""`fstep eval --tasks`, beside the harness's own `hf` backend."""

import importlib
import json
import random

import pytest
import yaml

from fstep.cli import tasks
from tests.families import save_model
from tests.runs import fstep, make_config, train, write_rows

WORDS = ["one", "two", "three", "four", "five", "yes", "no", "please", "thanks"]
TASKS = {
    "choose": {
        "output_type": "multiple_choice",
        "doc_to_text": "{{question}}?",
        "doc_to_choice": "choices",
        "doc_to_target": "label",
        "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}],
    },
    "complete": {
        "output_type": "loglikelihood",
        "doc_to_text": "{{question}}",
        "doc_to_target": "{{choices[label]}}",
        "metric_list": [{"metric": "perplexity"}, {"metric": "acc"}],
    },
    "write": {
        "output_type": "generate_until",
        "doc_to_text": "{{question}}?",
        "doc_to_target": "{{choices[label]}}",
        "generation_kwargs": {"until": ["e", "?"], "max_gen_toks": 12},
        "metric_list": [{"metric": "chrf"}],
    },
    "read": {
        "output_type": "loglikelihood_rolling",
        "doc_to_text": "",
        "doc_to_target": "{{question * 20}}",
        "num_fewshot": 0,
        "metric_list": [{"metric": "bits_per_byte"}],
    },
}


def write_task(folder, name):
    draw = random.Random(0)

    def words(most):
        return " ".join(draw.choices(WORDS, k=draw.randint(1, most)))

    rows = [{"question": words(9), "choices": [words(3) for _ in range(4)], "label": n % 4} for n in range(40)]
    files = {
        "train": write_rows(folder / "shots.jsonl", rows[:10]),
        "test": write_rows(folder / "test.jsonl", rows[10:]),
    }
    data = {"dataset_path": "json", "dataset_kwargs": {"data_files": files, "cache_dir": str(folder / "cache")}}
    task = {"task": name, **data, "test_split": "test", "fewshot_split": "train", **TASKS[name]}
    (folder / f"{name}.yaml").write_text(yaml.safe_dump(task))
    return str(folder / f"{name}.yaml")


@pytest.fixture
def harness(monkeypatch):
    monkeypatch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False)
    return importlib.import_module("lm_eval")  # only `make test-full` installs it


@pytest.mark.full
@pytest.mark.parametrize("chat", [False, True])
def test_every_kind_of_task_gives_the_hf_backends_results_even_past_the_context(chat, harness, tmp_path, capsys):
    folder = save_model(tmp_path / "model", max_position_embeddings=100 if chat else 64)
    files = [write_task(tmp_path, name) for name in TASKS]
    assert fstep("eval", folder, "--tasks", ",".join(files), "--shots", 5, *["--chat"] * chat) == 0
    ours = json.loads(capsys.readouterr().out)
    manager = harness.tasks.TaskManager(include_defaults=False)
    options = {"num_fewshot": 5, "apply_chat_template": chat, "device": "cpu", "task_manager": manager}
    results = harness.simple_evaluate("hf", {"pretrained": folder, "dtype": "float32"}, files, **options)["results"]
    for name, task in TASKS.items():
        for metric in (entry["metric"] for entry in task["metric_list"]):
            assert ours[f"{name}/{metric}"] == pytest.approx(results[name][f"{metric},none"], rel=1e-4)
    assert ours["choose/acc_stderr"] == pytest.approx(results["choose"]["acc_stderr,none"])


@pytest.mark.full
def test_a_run_is_its_export_and_step_0_is_its_base(harness, tmp_path, capsys):
    train(make_config(tmp_path), "lora.rank=2")
    task = write_task(tmp_path, "complete")

    def perplexity(*arguments):
        capsys.readouterr()
        assert fstep("eval", *arguments, "--tasks", task, "--limit", 5) == 0
        return json.loads(capsys.readouterr().out)["complete/perplexity"]

    trained, base = perplexity(tmp_path / "run"), perplexity(tmp_path / "run", "--step", 0)
    assert trained == pytest.approx(perplexity(tmp_path / "run/export"), rel=1e-4)
    assert trained != base == pytest.approx(perplexity(tmp_path / "model"), rel=1e-4)
    assert fstep("eval", tmp_path / "run", "--tasks", "missing.yaml") == 2


def test_what_tasks_would_ignore_or_lack_is_refused(tmp_path, monkeypatch, capsys):
    def refusal(*arguments):
        assert fstep("eval", tmp_path, *arguments) == 2
        return capsys.readouterr().err

    assert "--shots is for --tasks" in refusal("--shots", 0)
    monkeypatch.setattr(tasks, "find_spec", lambda name: True)
    assert "has no effect on --tasks" in refusal("--tasks", "a", "eval.path=b")
    monkeypatch.setattr(tasks, "find_spec", lambda name: None)
    assert "pip install lm-eval" in refusal("--tasks", "a")
