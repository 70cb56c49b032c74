"""`fstep init`, the schema, `fstep plot` and the tutorial."""

import json
import math
import subprocess
import sys
import tomllib
from xml.etree import ElementTree

import jsonschema
import peft
import pytest
import torch
from matplotlib.image import imread

from fstep import settings
from fstep.cli import plot
from fstep.cli.init import KINDS, schema
from fstep.objectives.config import BUILT_IN
from fstep.run.config.sections import Config
from tests import tutorial
from tests.families import plain_model, save_model
from tests.runs import ROOT, fstep, history, make_rows, train, write_rows

REAL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LEAST = {"output": "run", "model": {"name": "m"}, "data": {"path": "rows.jsonl"}}


@pytest.fixture(scope="module")
def validator():
    jsonschema.Draft7Validator.check_schema(made := schema())
    return jsonschema.Draft7Validator(made)


@pytest.mark.parametrize("kind", KINDS)
def test_each_starter_fits_the_schema_that_it_names_and_trains(kind, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert fstep("init", kind) == 0
    text = (tmp_path / f"{kind}.toml").read_text()
    samples = kind in ("grpo", "ppo")
    named = jsonschema.Draft7Validator(json.loads((tmp_path / text.split()[1]).read_text()))
    named.validate(tomllib.loads(text))
    rows = make_rows(kind, 4)
    write_rows(tmp_path / "train.jsonl", [{"prompt": r["prompt"], "answer": "yes"} for r in rows] if samples else rows)
    keys = [f"objective.teacher={save_model(tmp_path / 'teacher')}"] if kind == "distill" else []
    keys += ["objective.max_new_tokens=2"] if samples else []
    train(f"{kind}.toml", f"model.name={save_model(tmp_path / 'm')}", *keys)
    baseline, row = history(tmp_path / "runs" / kind)
    assert baseline["step"] == 0
    assert math.isfinite(row["loss"])
    named.validate(json.loads((tmp_path / "runs" / kind / "config.json").read_text()))


def test_init_overwrites_no_config(tmp_path, capsys):
    (tmp_path / "mine.toml").write_text("mine")
    assert [fstep("init", "sft", tmp_path / name) for name in ("mine.toml", "mine.yaml")] == [2, 2]
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_the_schema_takes_the_shipped_configs_and_describes_every_key(validator):
    for path in ROOT.glob("scripts/configs/*.toml"):
        validator.validate(tomllib.loads(path.read_text()))
    validator.validate(LEAST | {"objective": {"kind": "own.py:loss", "options": {"gamma": 2}}})
    tables, page = validator.schema["definitions"].values(), (ROOT / "docs/config.md").read_text()
    assert all(entry["description"] for table in tables for entry in table["properties"].values())
    keys = {key for section in BUILT_IN.values() for key, _ in settings.keys(Config[section]) if "." in key}
    assert [key for key in keys if f"\n| `{key.rpartition('.')[2]}` |" not in page] == []


@pytest.mark.parametrize(
    "mistake",
    [
        {"trian": {}},
        {"train": {"batch_size": 0}},
        {"optimizer": {"schedule": "cosin"}},
        {"objective": {"beta": 0.1}},
        {"objective": {"kind": "dop"}},
        {"objective": {"kind": "kto", "loss": "ipo"}},
        {"objective": {"kind": "grpo"}},
    ],
    ids=json.dumps,
)
def test_the_schema_refuses_a_mistake(mistake, validator):
    assert validator.is_valid(LEAST)
    assert not validator.is_valid(LEAST | mistake)


def made_up(folder, steps, scale=1.0):
    rows = [
        {"step": n, "loss": scale / n, "lr": 0.1, "tokens_per_second": 9.0, "epoch": n / 4} for n in range(1, steps + 1)
    ]
    rows[1]["loss"], rows[-1]["eval/loss"] = None, 0.5
    folder.mkdir(parents=True)
    write_rows(folder / "metrics.jsonl", rows)
    return rows


def test_a_plot_has_each_runs_own_points(tmp_path):
    runs = {"short": made_up(tmp_path / "a", 4, 3.0), "long": made_up(tmp_path / "b", 120)}
    loss, evaluation, *others = plot.figure({name: plot.Run(rows) for name, rows in runs.items()}, [], "epoch").axes
    titles = [axes.get_title() for axes in (loss, evaluation, *others)]
    assert titles == ["loss", "eval/loss", "lr", "tokens_per_second"]
    short, faint, mean = loss.lines
    assert list(short.get_xdata()) == [0.25, 0.5, 0.75, 1]
    assert list(short.get_ydata()) == pytest.approx([3, math.nan, 1, 0.75], nan_ok=True)
    assert (faint.get_ydata()[9], mean.get_ydata()[9]) == pytest.approx((0.1, sum(1 / n for n in range(7, 14)) / 7))
    assert [line.get_xydata().tolist() for line in evaluation.lines] == [[[1, 0.5]], [[30, 0.5]]]


def test_plot_writes_png_and_svg_of_runs_that_are_still_logging(tmp_path):
    runs = [tmp_path / side / "run" for side in ("left", "_$right$")]
    for run in runs:
        made_up(run, 3)
    with (runs[0] / "metrics.jsonl").open("a") as stream:
        stream.write('{"step": 4, "lo')
    for name in ("p.png", "p.svg"):
        assert fstep("plot", *runs, "-o", tmp_path / name, "--keys", "loss,lr") == 0
    assert imread(tmp_path / "p.png").std() > 0
    assert ElementTree.parse(tmp_path / "p.svg").getroot().tag.endswith("svg")
    assert "left/run" in (tmp_path / "p.svg").read_text()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("absent", "has no metrics.jsonl"),
        ("run ./run", "given twice"),
        ("run --keys los", "Did you mean loss?"),
        ("run -o plot.jpg", "must end in .png or .svg"),
        ("broken", "metrics.jsonl:1 is not a row"),
        ("run", "pip install matplotlib"),
    ],
)
def test_plot_explains_bad_input(arguments, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    for name in ("run", "broken"):
        made_up(tmp_path / name, 2)
    (tmp_path / "broken/metrics.jsonl").write_text("loss\n")
    assert fstep("plot", *arguments.split()) == 2
    assert message in capsys.readouterr().err


def test_init_and_plot_import_no_torch(tmp_path):
    made_up(tmp_path / "run", 2)
    code = "import sys; from fstep.cli.main import main; print(main(['init', 'sft']), main(['plot', 'run']), "
    code += "'torch' in sys.modules)"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, cwd=tmp_path)
    assert done.stdout.split() == ["0", "0", "False"], done.stderr


def test_the_tutorial_runs_at_tiny_size(tmp_path, monkeypatch):
    model = save_model(tmp_path / "tiny")
    monkeypatch.chdir(tmp_path)
    tutorial.follow(fstep, [(REAL, model), ("batch_size = 8", "batch_size = 43")])
    assert history(tmp_path / "runs/dpo")[1]["loss"] == pytest.approx(math.log(2))
    assert (tmp_path / "curves.png").is_file()
    ids = torch.arange(3, 40)[None]
    sft, dpo = (
        peft.AutoPeftModelForCausalLM.from_pretrained(f"runs/{run}/export")(ids).logits for run in ("sft", "dpo")
    )
    merged = plain_model("booker")(ids).logits
    assert (merged - dpo).norm() < 0.1 * (dpo - sft).norm() < 0.1 * (dpo - plain_model(model)(ids).logits).norm()


@pytest.mark.full
def test_the_tutorial_teaches_the_real_model_what_it_says(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    tutorial.follow(fstep)
    assert capsys.readouterr().out.endswith("\nMarta | Thursday | 5\n")
