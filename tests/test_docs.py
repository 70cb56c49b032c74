"""The examples in the docs, the shipped configs and the demo."""

import importlib
import json
import math
import re
import runpy
import subprocess
import sys
import tomllib

import pytest
import torch

import fstep
from fstep.objectives import config as objective_config
from fstep.objectives import methods
from fstep.run.config.parsing import known_keys
from tests import pictures
from tests.families import save_model
from tests.runs import ROOT, assert_same_run, history, make_config, train
from tests.runs import fstep as command

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
PICTURES = ROOT / "scripts/configs/pictures.toml"


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def run_script(monkeypatch, name, *arguments):
    monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
    with torch.random.fork_rng():
        return runpy.run_path(str(ROOT / name), run_name="__main__")


@pytest.mark.parametrize(
    "code",
    [code for page in ("README.md", "docs/core.md", "docs/long-examples.md") for code in blocks(page, "python")],
    ids=len,
)
def test_python_blocks_run_and_their_assertions_hold(code, tmp_path, monkeypatch):
    assert "\nassert " in code
    monkeypatch.chdir(tmp_path)
    exec(code, {})


def test_the_page_on_training_from_python_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with torch.random.fork_rng():
        exec("".join(blocks("docs/python.md", "python")), {})
    assert sorted(path.parent.name for path in tmp_path.glob("runs/*/export")) == ["loaded", "sums", "watched"]


def test_the_batch_goes_through_the_code_as_the_page_says():
    exec("".join(blocks("docs/architecture.md", "python")[:-2]), names := {})
    assert names["state"].cursor == (0, 1)


def test_a_method_takes_its_config_a_row_and_its_file(tmp_path, monkeypatch, request):
    *_, section, method = blocks("docs/architecture.md", "python")
    exec(section, names := dict(vars(objective_config)))
    monkeypatch.setattr(objective_config, "FocalConfig", names["FocalConfig"], raising=False)
    monkeypatch.setitem(objective_config.BUILT_IN, "focal", names["FocalConfig"])
    (tmp_path / "focal.py").write_text(method)
    monkeypatch.setattr(methods, "__path__", [*methods.__path__, str(tmp_path)])
    request.addfinalizer(known_keys.cache_clear)

    file = make_config(tmp_path)
    for name, keys in {"sft": [], "flat": ["objective.kind=focal", "objective.gamma=0"]}.items():
        train(file, *keys, f"output={tmp_path / name}")
    flat, sft = ([row["loss"] for row in history(tmp_path / name)] for name in ("flat", "sft"))
    assert flat == pytest.approx(sft, rel=1e-4)
    train(file, "objective.kind=focal", "eval.fraction=0.2", "--stop-after", 1)
    assert command("train", file, "objective.kind=focal", "eval.fraction=0.2", "objective.gamma=1") == 2
    train(file, "objective.kind=focal", "eval.fraction=0.2")
    assert "eval/loss" in history(tmp_path / "run")[-1]


def test_the_readmes_config_trains(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    make_config(tmp_path)
    (tmp_path / "rows.jsonl").rename("train.jsonl")
    (tmp_path / "my.toml").write_text(blocks("README.md", "toml")[0])
    train("my.toml", "train.epochs=2", "model.name=model")
    assert len(history(tmp_path / "runs/mine")) == 4


def test_the_example_of_fine_tuning_runs_at_tiny_size(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    code = (ROOT / "docs/examples/sft.py").read_text()
    exec(code.replace("HuggingFaceTB/SmolLM2-135M-Instruct", save_model(tmp_path / "model")), {})
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines()] == ["1", "2", "3"]
    assert (tmp_path / "doubler/model.safetensors").is_file()


@pytest.mark.full
def test_a_real_model_is_fine_tuned_in_under_20_lines(tmp_path):
    script = ROOT / "docs/examples/sft.py"
    assert len(script.read_text().splitlines()) < 20
    done = subprocess.run([sys.executable, script], cwd=tmp_path, capture_output=True, text=True, check=True)
    losses = [float(line.split()[1]) for line in done.stdout.splitlines()]
    assert losses[2] < losses[0]
    assert (tmp_path / "doubler/model.safetensors").is_file()


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:.*set_vital")
def test_a_users_own_loop_resumes_exactly(tmp_path, monkeypatch, capsys):
    unbroken = run_script(monkeypatch, "docs/examples/own_loop.py", tmp_path / "unbroken", 18)["state"]
    printed = capsys.readouterr().out
    for steps in (3, 7, 9, 18):  # an epoch is 7 steps
        resumed = run_script(monkeypatch, "docs/examples/own_loop.py", tmp_path / "resumed", steps)["state"]
    assert capsys.readouterr().out == printed
    assert printed.count("loss/consistency") == 18
    torch.testing.assert_close(resumed.params, unbroken.params, rtol=0, atol=0)
    torch.testing.assert_close(resumed.extra["ema"], unbroken.extra["ema"], rtol=0, atol=0)


def test_the_documented_objective_passes_its_test_and_gets_the_whole_loop(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    objective, test = blocks("docs/own-objective.md", "python")
    (tmp_path / "focal.py").write_text(objective)
    exec(test + "\ntest_focal_keeps_the_promise()", {})

    config = make_config(tmp_path)
    keys = [
        f"objective.{line.replace(' = ', '=', 1)}"
        for line in blocks("docs/own-objective.md", "toml")[0].splitlines()[1:]
    ]
    train(config, *keys, "eval.fraction=0.2", "output=unbroken")
    train(config, *keys, "eval.fraction=0.2", "--stop-after", 1)
    (tmp_path / "focal.py").write_text(objective + "# edited\n")
    train(config, *keys, "eval.fraction=0.2")
    assert "focal.py:focal has changed" in capsys.readouterr().err
    (tmp_path / "focal.py").write_text(objective)
    assert command("eval", tmp_path / "run") == 0
    assert "focal.py:focal has changed" in capsys.readouterr().err
    assert_same_run(tmp_path / "run", tmp_path / "unbroken")
    assert "eval/sure" in history(tmp_path / "run")[-1]
    train(config, keys[0], "objective.options.gamma=0", "output=flat")
    train(config, "output=sft")
    flat, sft = ([row["loss"] for row in history(tmp_path / name)] for name in ("flat", "sft"))
    assert flat == pytest.approx(sft, rel=1e-4)


def test_the_documented_rewards_are_logged_by_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "rewards.py").write_text(blocks("docs/rl.md", "python")[0])
    rewards = json.dumps(tomllib.loads(blocks("docs/rl.md", "toml")[0])["objective"]["rewards"])
    train(
        make_config(tmp_path, kind="grpo"),
        f"objective.rewards={rewards}",
        "objective.max_new_tokens=2",
        "train.steps=1",
    )
    (row,) = history(tmp_path / "run")
    assert row["reward"] == pytest.approx(row["reward/polite"] + 0.1 * row["completion_length"] / 20)


@pytest.mark.parametrize(
    "config", sorted({*ROOT.glob("scripts/configs/*.toml")} - {PICTURES}), ids=lambda path: path.stem
)
def test_each_shipped_config_runs_at_tiny_size(config, tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    teacher = [f"objective.teacher={save_model(tmp_path / 'teacher', seed=1)}"] if config.stem == "distill" else []
    model = save_model(tmp_path / "model", max_position_embeddings=2**17)
    # A random model's rewards are all equal.
    whole = ["objective.drop_equal_groups=false", "eval=null"] * (config.stem == "calculator")
    whole += ["train.batch_size=1", "objective.group_size=2", "eval=null"] * (config.stem == "agent")
    train(config, f"model.name={model}", f"output={tmp_path / 'run'}", "train.steps=2", *teacher, *whole)
    assert [math.isfinite(row["loss"]) for row in history(tmp_path / "run")] == [True, True]


def test_the_guide_to_pictures_runs_at_tiny_size(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    run_script(monkeypatch, "scripts/draw_shapes.py")
    (shown,) = blocks("docs/pictures.md", "toml")
    assert tomllib.loads(shown)["model"] == tomllib.loads(PICTURES.read_text())["model"]
    small = ["model.processor.max_image_size.longest_edge=32", f"model.name={pictures.saved('idefics3')}"]
    train(PICTURES, *small, "train.steps=1", "eval.at_start=false", "eval.samples=1", "export.dtype=fp32")
    assert "keeps 100%" in capsys.readouterr().err
    exec("".join(blocks("docs/pictures.md", "python")), names := {})
    assert names["processor"].image_seq_len == 16
    assert names["logprobs"].isfinite().all()


def test_the_demo_prints_answers_before_and_after(tmp_path, forks):
    keys = f"model.name={save_model(tmp_path / 'model')}", f"output={tmp_path / 'run'}", "train.steps=2"
    done = forks.python("scripts/demo.py", *keys, cwd=ROOT)
    assert done.returncode == 0, done.stderr
    assert (done.stdout.count("\nbefore "), done.stdout.count("\nafter ")) == (4, 4)
    prompts = [
        {
            json.loads(line)["messages"][1]["content"]
            for line in (ROOT / f"scripts/data/{name}.jsonl").read_text().splitlines()
        }
        for name in ("bookings", "bookings_unseen")
    ]
    assert not prompts[0] & prompts[1]


def test_the_page_of_config_keys_is_current():
    script = runpy.run_path(str(ROOT / "tests/config_docs.py"))
    assert script["PAGE"].read_text() == script["page"](), "Run python -m tests.config_docs"


def test_the_reference_lists_exactly_the_public_names():
    sections = re.findall(r"## (\S+)\n(.*?)(?=\n## |\Z)", (ROOT / "docs/reference.md").read_text(), re.DOTALL)
    modules = [name for name in fstep.__all__ if type(getattr(fstep, name)) is type(fstep)]
    assert sorted(name for name, _ in sections) == ["fstep", *(f"fstep.{name}" for name in modules)]
    for name, text in sections:
        module = importlib.import_module(name)
        listed = re.findall(r"`(\w+)[^`]*`", " ".join(re.findall(r"^\| (`.*?) \|", text, re.MULTILINE)))
        assert sorted(listed) == sorted(module.__all__)
        assert all(getattr(module, public) is not None for public in module.__all__)


@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]


def test_the_readme_lists_every_page_once():
    listed = re.findall(r"\]\((docs/[^)]*)\)", (ROOT / "README.md").read_text().partition("## The manual")[2])
    assert sorted(ROOT / name for name in listed) == PAGES[1:]


def test_the_keys_and_files_that_the_pages_name_exist():
    text, keys = "".join(page.read_text() for page in PAGES), known_keys()
    sections = "|".join(key for key in keys if "." not in key)
    attributes = {"model.info", "model.microbatches", "model.local_microbatches", "model.ranks", "model.tokenizer"}
    attributes |= {"objective.prepare"}
    files = {"train.jsonl"}
    assert set(re.findall(rf"`((?:{sections})\.\w+)", text)) - keys - attributes - files == set()
    paths = re.findall(r"[` ]((?:fstep|objectives|scripts|tests)/[\w/.]*\w)", text)
    assert {path for path in paths if not (ROOT / path).exists()} <= {"objectives/methods/focal.py"}


def test_the_pages_that_the_code_names_exist():
    sources = [
        path for folder in ("fstep", "objectives", "parallel", "scripts") for path in ROOT.glob(f"{folder}/**/*.py")
    ]
    named = {name for path in sources for name in re.findall(r"docs/[\w-]+\.md", path.read_text())}
    assert {ROOT / name for name in named} <= set(PAGES)
