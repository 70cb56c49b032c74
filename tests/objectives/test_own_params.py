"""An objective's own params, and the hidden states that they read."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

import fstep
from fstep import Sum, testing
from fstep.objectives import objective
from tests.cases import full
from tests.families import assert_same_tensors, plain_model, ragged, save_model
from tests.runs import fstep as command
from tests.runs import history, make_config, make_rows, train

HEADED = """
import torch, fstep

def headed(model, width=3):
    def loss(prediction, batch, context):
        guess = prediction.hidden() @ prediction.params["probe"]
        last = prediction.last_hidden() @ prediction.params["probe"] + prediction.params["shift"]
        each = fstep.Sum((guess - 1).square().sum(), len(guess))
        return fstep.Loss({"each": each, "last": fstep.Sum(last.square().sum(), len(last))})

    own = {"probe": 0.1 * torch.randn(model.config.hidden_size, width), "shift": torch.zeros(width)}
    return fstep.objectives.objective(model, loss, params=own)
"""
KEYS = ("optimizer.kind=sgd", "optimizer.momentum=0.5", "optimizer.schedule=constant", "optimizer.clip_norm=0")
KEYS += ('optimizer.groups=[{"pattern": "shift", "lr": 0.1}]', "optimizer.lr=0.002", "data.shuffle=false")


@pytest.fixture
def arguments(tmp_path):
    (tmp_path / "headed.py").write_text(HEADED)
    return make_config(tmp_path), f"objective.kind={tmp_path}/headed.py:headed", *KEYS


def weights(export):
    return {name: tensor for file in export.glob("*.safetensors") for name, tensor in load_file(file).items()}


def plain_loop(folder):
    module, tokenizer = plain_model(folder), fstep.models.load(folder)[0].tokenizer
    probe = 0.1 * torch.randn(module.config.hidden_size, 3, generator=fstep.Key(0).fold("objective").generator())
    own = {"probe": probe.requires_grad_(), "shift": torch.zeros(3, requires_grad=True)}
    groups = [{"params": [*module.parameters(), probe]}, {"params": [own["shift"]], "lr": 0.1}]
    optimizer, losses = torch.optim.SGD(groups, lr=0.002, momentum=0.5), []
    sequences = [example.sequences[0] for example in fstep.data.load(make_rows(), tokenizer)]
    for start in range(0, len(sequences), 4):
        states = [(module.model(torch.tensor(s.ids)[None])[0][0], s) for s in sequences[start : start + 4]]
        each = torch.cat([state[s.targets - 1] for state, s in states]) @ probe
        last = torch.stack([state[-1] for state, _ in states]) @ probe + own["shift"]
        loss = (each - 1).square().sum(-1).mean() + last.square().sum(-1).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses, {name: p.detach() for name, p in (dict(module.named_parameters()) | own).items()}


def test_a_head_matches_a_plain_loop_at_two_budgets_and_on_two_sharded_ranks(arguments, groups, tmp_path):
    losses, expected = plain_loop(tmp_path / "model")
    for budget in (12, 2048):
        train(*arguments, f"execution.microbatch_tokens={budget}", f"output={tmp_path / str(budget)}")
    groups(2).train(*arguments, "execution.shard=true", "execution.microbatch_tokens=25")
    for run in ("12", "2048", "run"):
        assert [row["loss"] for row in history(tmp_path / run)] == pytest.approx(losses, rel=1e-4)
        assert_same_tensors(weights(tmp_path / run / "export"), expected)


@pytest.mark.parametrize(
    "keys",
    [
        ("execution.shard=true",),
        full(("execution.tensor_parallel=2", "lora.rank=2")),
        full(("execution.shard=true", "lora.rank=2", "export.merge=true")),
        full(("execution.shard=true", 'model.freeze=["*"]')),
        full(("execution.recompute=true", "execution.packed=false")),
    ],
)
def test_a_head_resumes_bit_for_bit_in_a_layout_and_matches_one_process(keys, arguments, groups, tmp_path):
    train(*arguments, *(key for key in keys if "execution" not in key), f"output={tmp_path / 'alone'}")
    groups(2).train(*arguments, *keys, f"output={tmp_path / 'unbroken'}")
    groups(2).train(*arguments, *keys, "--stop-after", 1)
    groups(2).train(*arguments, *keys)
    resumed, unbroken, alone = (weights(tmp_path / run / "export") for run in ("run", "unbroken", "alone"))
    torch.testing.assert_close(resumed, unbroken, rtol=0, atol=0)
    assert_same_tensors(resumed, alone)
    assert resumed["shift"].any()


def test_every_command_restores_the_head_and_a_new_run_starts_from_it(arguments, tmp_path, capsys):
    run, rows = tmp_path / "run", f"eval.path={tmp_path}/rows.jsonl"
    train(*arguments, rows, "--stop-after", 1)
    train(*arguments, rows)
    trained, loss = load_file(run / "export/own_params.safetensors"), history(run)[-1]["eval/loss"]
    assert sorted(trained) == ["probe", "shift"]
    index = json.loads((run / "export/model.safetensors.index.json").read_text())["weight_map"]
    assert index.keys() == load_file(run / "export/model.safetensors").keys()
    assert "own_params.safetensors" in (run / "export/README.md").read_text()
    for source in ([run], [run / "config.json", f"model.name={run}", f"output={tmp_path / 'other'}"]):
        capsys.readouterr()
        assert command("eval", *source) == 0
        assert json.loads(capsys.readouterr().out)["eval/loss"] == pytest.approx(loss, rel=1e-5)
    assert command("generate", run, "one", "--max-new-tokens", 2) == 0

    (checkpoint,) = (run / "checkpoints").glob("step-*3")
    still = "optimizer.lr=0", "optimizer.groups=[]", "train.steps=1"
    train(*arguments, *still, f"model.name={checkpoint}", f"output={tmp_path / 'branch'}")
    assert command("export", run, tmp_path / "again", "--dtype", "bf16") == 0
    shutil.rmtree(run / "checkpoints")
    assert command("export", run, tmp_path / "from-export") == 0
    for export in ("branch/export", "again", "from-export"):
        torch.testing.assert_close(load_file(tmp_path / export / "own_params.safetensors"), trained, rtol=0, atol=0)
    train(arguments[0], f"model.name={run}", f"output={tmp_path / 'sft'}", "train.steps=1")
    assert "no params that fit probe, shift" in capsys.readouterr().err


@pytest.mark.parametrize("packed", [True, False])
@pytest.mark.parametrize("asked", [True, False])
def test_hidden_states_are_the_models_own_also_after_the_last_target(packed, asked, tmp_path):
    (model, params), module = fstep.models.load(save_model(tmp_path), packed=packed), plain_model(tmp_path)
    states = [(module.model(torch.tensor(e.sequences[0].ids)[None])[0][0], e.sequences[0]) for e in ragged()]
    prediction = model(params, model.batch(ragged()), last_hidden=asked)
    torch.testing.assert_close(prediction.hidden(), torch.cat([x[s.targets - 1] for x, s in states]), atol=1e-4, rtol=0)
    torch.testing.assert_close(prediction.last_hidden(), torch.stack([x[-1] for x, _ in states]), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("own", "message"),
    [
        ({"lm_head.weight": torch.zeros(2)}, "already has weights under 'lm_head'"),
        ({"model.norm.weight": torch.zeros(2)}, "already has weights under 'model'"),  # it is frozen
        ({"value_head.bias": torch.zeros(1)}, "already has weights under 'value_head'"),
        ({"count": torch.zeros(2, dtype=torch.long)}, r"params\['count'\] is torch.int64"),
        (torch.nn.Linear(2, 2), "params is a Linear"),
    ],
)
def test_params_that_cannot_be_the_objectives_own_are_refused(own, message):
    model, _ = testing.tiny_model(head="value", freeze=["*norm*"])
    with pytest.raises(fstep.InputError, match=message):
        objective(model, lambda *_: Sum(0, 0), params=own)


def test_params_that_lack_the_objectives_or_misname_the_models_are_refused():
    model, params = testing.tiny_model()
    batch = model.batch(testing.ragged_examples())
    with pytest.raises(fstep.InputError, match=r"lacks the objective's own 'probe'.*objective.params"):
        objective(model, lambda *_: Sum(0, 0), params={"probe": torch.zeros(2)})(params, batch)
    with pytest.raises(KeyError, match=r"unknown weight model\.layers\.9"):
        model({**params, "model.layers.9.weight": torch.zeros(2)}, batch)


def test_a_run_warns_once_of_a_head_that_the_factory_left_out_of_params(arguments, tmp_path, capsys):
    code = HEADED.replace("prediction.params", "own").replace(", params=own", "")
    (tmp_path / "headed.py").write_text(code.replace("width)}", "width, requires_grad=True)}"))
    train(*arguments, "optimizer.groups=[]")
    assert capsys.readouterr().err.count("shape [3] gets a gradient but is not in params") == 1


def test_a_built_in_method_refuses_a_model_that_is_all_frozen(tmp_path, capsys):
    assert command("train", make_config(tmp_path), 'model.freeze=["*"]') == 2
    assert "leaves no weight to train" in capsys.readouterr().err
