"""The code of docs/recipes.md and docs/optimizers.md, against plain loops."""

import json
import tomllib
import warnings

import pytest
import torch
from safetensors.torch import load_file
from torch.nn.functional import cross_entropy, normalize

import fstep
from fstep import testing
from tests.families import assert_same_tensors, gradients, plain_model
from tests.runs import history, make_config, make_rows, train
from tests.test_docs import blocks

FILES = {code.split()[1]: code for code in blocks("docs/recipes.md", "python") if code.startswith("# ")}
SCRIPTS = [c for page in ("recipes", "optimizers") for c in blocks(f"docs/{page}.md", "python") if c[0] != "#"]
ROWS = [{"text": row["completion"], "query": row["prompt"], "topic": n % 3} for n, row in enumerate(make_rows(count=6))]


def overrides(page, having):
    (table,) = (tomllib.loads(code) for code in blocks(f"docs/{page}.md", "toml") if having in code)
    return [f"{section}.{key}={json.dumps(value)}" for section in table for key, value in table[section].items()]


@pytest.fixture
def config(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, code in FILES.items():
        (tmp_path / name).write_text(code)
    return make_config(tmp_path, rows=ROWS)


def recipe(name):
    exec(FILES[f"{name}.py"], names := {})
    return names[name]


def last_states(module, sequences):
    return torch.stack([module.model(torch.tensor(s.ids)[None]).last_hidden_state[0, -1] for s in sequences])


@pytest.mark.parametrize("code", SCRIPTS, ids=len)
def test_the_scripts_run_and_their_assertions_hold(code, tmp_path, monkeypatch):
    assert "\nassert " in code
    monkeypatch.chdir(tmp_path)
    with torch.random.fork_rng():
        exec(code, {})


@pytest.mark.parametrize("name", ["probed", "classifier", "contrastive"])
def test_each_objective_passes_the_kit(name):
    model, params = testing.tiny_model()
    objective = recipe(name)(model, **({"classes": 3} if name == "classifier" else {}))
    testing.check(objective, params, list(fstep.data.load(ROWS[:4], model.tokenizer)), model.batch)


def test_the_classifier_learns_with_the_model_frozen_and_its_export_classifies(config, tmp_path, capsys):
    keys = 'optimizer.groups=[{"pattern": "head.*", "lr": 0.1}]', 'model.freeze=["*"]', "train.batch_size=6"
    train(config, *overrides("recipes", "classifier.py"), *keys, "train.steps=30", "optimizer.lr=0")
    assert "split" not in capsys.readouterr().err
    assert history(tmp_path / "run")[-1]["accuracy"] == 1
    model, head = fstep.models.load(tmp_path / "run")[0], load_file(tmp_path / "run/export/own_params.safetensors")
    sequences = [example.sequences[0] for example in fstep.data.load(ROWS, model.tokenizer)]
    assert all(sequence.ids[-1] == model.tokenizer.eos_token_id for sequence in sequences)
    logits = last_states(plain_model(tmp_path / "run/export"), sequences) @ head["head.weight"].T + head["head.bias"]
    assert logits.argmax(-1).tolist() == [row["topic"] for row in ROWS]


def test_the_contrastive_loss_has_the_whole_windows_gradient_with_one_example_a_microbatch(config, tmp_path):
    (model, params), module = fstep.models.load(tmp_path / "model"), plain_model(tmp_path / "model")
    objective = recipe("contrastive")(model)
    (window,) = objective.prepare(params, list(fstep.data.load(ROWS, model.tokenizer)), None)
    queries, passages = (normalize(last_states(module, [e.sequences[side] for e in window])) for side in (0, 1))
    (loss := cross_entropy(queries @ passages.T / 0.05, torch.arange(len(window)))).backward()
    state = fstep.init(params, fstep.optim.SGD(0.1))
    found = fstep.accumulate(objective).gradient(state, model.microbatches(window, 1))
    assert found.metrics["loss"] == pytest.approx(loss.item(), rel=1e-4)
    assert_same_tensors(found.grads, gradients(module))


def test_the_contrastive_run_is_the_same_on_two_sharded_ranks(config, groups, tmp_path, capsys):
    keys = *overrides("recipes", "contrastive.py"), "optimizer.kind=sgd", "eval.path=rows.jsonl"
    train(config, *keys, "output=alone")
    assert "split" not in capsys.readouterr().err
    keys = [
        key.replace('"contrastive.py', f'"{tmp_path}/contrastive.py').replace("=rows", f"={tmp_path}/rows")
        for key in keys
    ]
    groups(2).train(config, *keys, "execution.shard=true", "execution.microbatch_tokens=1")
    for found, expected in zip(history(tmp_path / "run"), history(tmp_path / "alone"), strict=True):
        for key in {"loss", "grad_norm", "eval/loss"} & expected.keys():
            assert found[key] == pytest.approx(expected[key], rel=1e-4)


NAIVE = """
import torch, fstep

def naive(model):
    def loss(prediction, batch, context):
        x = prediction.last_hidden() * prediction.params["scale"]
        return fstep.Sum(torch.nn.functional.cross_entropy(x @ x.T, torch.arange(len(x)), reduction="sum"), len(x))

    return fstep.objectives.objective(model, loss, params={"scale": torch.zeros(())})
"""


def test_a_run_warns_of_a_loss_that_compares_the_examples_of_a_microbatch(config, tmp_path, capsys):
    (tmp_path / "naive.py").write_text(NAIVE)
    with warnings.catch_warnings(record=True, action="always") as caught:
        train(config, "objective.kind=naive.py:naive", "execution.microbatch_tokens=1", "train.steps=1")
    said = capsys.readouterr().err + "".join(str(warning.message) for warning in caught)
    assert "naive.py:naive: The term 'loss' depends on the split" in said
    assert history(tmp_path / "run")[0]["loss"] == 0


@pytest.mark.parametrize("having", ["muon", "Prodigy"])
def test_the_documented_optimizers_train(having, config, tmp_path):
    (tmp_path / "mine.py").write_text(blocks("docs/optimizers.md", "python")[0])
    train(config, *overrides("optimizers", having), "train.steps=8", "train.batch_size=6")
    first, *_, last = history(tmp_path / "run")
    assert last["loss"] < first["loss"]
