"""`fstep replay`."""

import contextlib
import io
import json
import shutil

import pytest
import torch

from fstep.data import loader
from tests.families import plain_model, plain_sft_loss
from tests.parallel.group import command
from tests.run.test_results import files
from tests.run.test_train import encode
from tests.runs import call, fstep, history, make_config, make_rows, on_policy, settings, train, write_rows
from tests.tokenizer import small_tokenizer

CORRUPT = " \x1b[2Jq#\x07~Z"
POISONED = """
import os, fstep

def sft(model):
    def loss_fn(params, batch):
        poison = any(example.fields.get("poison") for example in batch.examples)
        scale = float("nan") if poison else float(os.environ.get("SCALE", 1))
        return fstep.Sum(-scale * model(params, batch).logprobs().sum(), len(batch.targets))

    return loss_fn

def remade(model):
    def prepare(params, window, key):
        return [[fstep.data.Example(example.sequences, fields=example.fields) for example in window]]

    def loss(prediction, batch, context):
        poison = any(example.fields["poison"] for example in batch.examples)
        return fstep.Sum(prediction.logprobs().sum() * (float("nan") if poison else -1), len(batch.targets))

    return fstep.objectives.objective(model, loss, prepare=prepare)
"""


def replayed(capsys, run, step, *more):
    capsys.readouterr()
    assert fstep("replay", run, "--step", step, "--json", *more) == 0
    return json.loads(capsys.readouterr().out)


def lines(report):
    return [int(share["origin"].rpartition(":")[2]) for share in report["examples"]]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Line 38 is corrupt, and falls in step 10."""
    folder, rows = tmp_path_factory.mktemp("replay"), make_rows(count=44)
    rows[37]["completion"] = CORRUPT
    train(make_config(folder, rows=rows), "data.shuffle=false", "checkpoint.every=4", "checkpoint.keep=9")
    return folder


def test_a_corrupt_row_comes_first_and_nothing_in_the_run_changes(folder, capsys):
    before, report = files(folder / "run"), replayed(capsys, folder / "run", 10)
    assert (lines(report)[0], sorted(lines(report)), report["from_step"]) == (38, [37, 38, 39, 40], 8)
    assert report["loss"] == report["logged_loss"] == history(folder / "run")[9]["loss"]
    assert report["first_difference"] is None
    assert fstep("replay", folder / "run", "--step", 10) == 0
    printed = capsys.readouterr().out
    assert "\\x1b[2Jq#\\x07~Z" in printed
    assert all(line.isprintable() for line in printed.split("\n"))
    assert files(folder / "run") == before


def test_the_shares_and_the_worst_tokens_are_those_of_a_plain_loop(folder, capsys):
    model, examples = plain_model(folder / "model"), [encode(row) for row in make_rows(count=4)]
    counts = [len(example.sequences[0].targets) for example in examples]
    losses = [plain_sft_loss(model, [e]) * count / sum(counts) for e, count in zip(examples, counts, strict=True)]
    grads = [torch.cat([g.flatten() for g in torch.autograd.grad(loss, model.parameters())]) for loss in losses]
    report, whole = replayed(capsys, folder / "run", 1), sum(grads)
    for line, share in zip(lines(report), report["examples"], strict=True):
        projection = float(grads[line - 1] @ whole / (whole @ whole))
        expected = losses[line - 1].item(), counts[line - 1] / sum(counts), projection
        assert (share["loss"], share["weight"], share["gradient"]) == pytest.approx(expected, rel=1e-4)
        (tokens,) = examples[line - 1].sequences
        ids, at = torch.tensor(tokens.ids), torch.tensor(tokens.targets)
        surprise, index = (-model(ids[None]).logits[0].log_softmax(-1)[at - 1, ids[at]]).max(0)
        assert share["worst_tokens"][0]["text"] == small_tokenizer().decode(ids[at[index]])
        assert share["worst_tokens"][0]["loss"] == pytest.approx(surprise.item(), rel=1e-4)


@pytest.mark.parametrize(
    ("kind", "family"),
    [
        ("kto", "llama"),
        ("sft", "mixtral"),
        ("grpo", "llama"),
        *(pytest.param(kind, "llama", marks=pytest.mark.full) for kind in ("dpo", "reward", "ppo", "distill")),
    ],
)
def test_the_shares_add_up_for_every_objective(kind, family, tmp_path, capsys):
    if kind in ("grpo", "ppo", "distill"):
        train(*on_policy(tmp_path, kind))
    else:
        keys = ["model.router_balance=0.5"] if family == "mixtral" else []
        train(make_config(tmp_path, family, kind), *keys)
    report = replayed(capsys, tmp_path / "run", 2)
    assert report["loss"] == report["logged_loss"]
    assert sum(share["loss"] for share in report["examples"]) == pytest.approx(report["loss"], rel=1e-4, abs=1e-6)
    updates = {share["update"] for share in report["examples"] if share["gradient"] is not None}
    assert sum(share["gradient"] or 0 for share in report["examples"]) == pytest.approx(len(updates), rel=1e-3)
    assert updates
    assert all("rows.jsonl:" in share["origin"] for share in report["examples"])


def test_a_non_finite_step_names_its_row_and_another_loss_than_the_logged_one_is_said(tmp_path, capsys, monkeypatch):
    (tmp_path / "own.py").write_text(POISONED)
    rows = [row | {"poison": line == 7} for line, row in enumerate(make_rows(), 1)]
    train(make_config(tmp_path, rows=rows), f"objective.kind={tmp_path}/own.py:sft", "data.shuffle=false")
    assert f"at fault is {tmp_path}/rows.jsonl:7\n" in capsys.readouterr().err
    report = replayed(capsys, tmp_path / "run", 2)
    assert (lines(report)[0], [share["non_finite"] for share in report["examples"]]) == (7, [True, False, False, False])
    monkeypatch.setenv("SCALE", "2")
    assert fstep("replay", tmp_path / "run", "--step", 3) == 0
    assert "from step 1 on, the replay differs from the log" in capsys.readouterr().err


def test_of_the_examples_that_prepare_makes_only_the_non_finite_one_is_marked(tmp_path, capsys):
    (tmp_path / "own.py").write_text(POISONED)
    rows = [row | {"poison": line == 2} for line, row in enumerate(make_rows(count=4), 1)]
    train(make_config(tmp_path, rows=rows), f"objective.kind={tmp_path}/own.py:remade")
    assert f"at fault is an example that was made from {tmp_path}/rows.jsonl:1,2,3,4\n" in capsys.readouterr().err
    assert [share["non_finite"] for share in replayed(capsys, tmp_path / "run", 1)["examples"]] == [True] + [False] * 3


def test_a_stream_is_replayed_unless_it_has_changed_beyond_its_first_rows(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(loader, "FIRST_ROWS", (2,))
    train(make_config(tmp_path), "data.stream=true", "train.steps=4", "checkpoint.every=3")
    assert [replayed(capsys, tmp_path / "run", step)["first_difference"] for step in (3, 4)] == [None, None]
    write_rows(tmp_path / "rows.jsonl", make_rows()[:2] + make_rows(count=8, seed=1))
    assert fstep("replay", tmp_path / "run", "--step=1") == 2
    assert "its files have changed" in capsys.readouterr().err


def test_rows_from_python_are_replayed_from_a_file_unless_they_were_streamed(tmp_path, capsys):
    config, file = make_config(tmp_path), f"data.path={tmp_path}/rows.jsonl"
    for name in ("stored", "streamed"):
        tree = settings(config, tmp_path / name, data={"stream": name == "streamed"}, train={"steps": 1})
        call(tree, data=make_rows())
    assert replayed(capsys, tmp_path / "stored", 1, file)["first_difference"] is None
    assert fstep("replay", tmp_path / "streamed", "--step=1", file) == 2
    assert "it streamed rows from Python" in capsys.readouterr().err


@pytest.mark.full
def test_each_step_is_replayed_with_the_execution_that_it_had(tmp_path, capsys):
    config = make_config(tmp_path), "checkpoint.keep=9"
    for step, precision in enumerate(("fp32", "bf16", "fp32"), 1):
        train(*config, f"execution.precision={precision}", "--stop-after", step)
    assert [replayed(capsys, tmp_path / "run", step)["equal_bits"] for step in (1, 2, 3)] == [True] * 3
    assert not replayed(capsys, tmp_path / "run", 2, "execution.precision=fp32")["equal_bits"]


def test_a_damaged_checkpoint_is_passed_over_and_left(folder, tmp_path, capsys):
    run = shutil.copytree(folder / "run", tmp_path / "run")
    (run / "checkpoints/step-000008/tensors-0.safetensors").write_bytes(b"")
    before, report = files(run), replayed(capsys, run, 9)
    assert (report["from_step"], report["loss"], files(run)) == (4, report["logged_loss"], before)


def test_what_cannot_be_replayed_is_refused(folder, tmp_path, capsys):
    other = write_rows(tmp_path / "other.jsonl", make_rows(count=44, seed=1))
    for arguments, message in (
        ((folder / "run", "--step=12"), "never reached step 12. Its log ends at step 11"),
        ((folder / "run", "--step=2", f"data.path={other}"), "the examples have changed"),
        ((folder / "run", "--step=2", "seed=1"), "seed: was 0, now 1"),
        ((folder / "model", "--step=2"), "is not a run"),
    ):
        assert fstep("replay", *arguments) == 2
        assert message in capsys.readouterr().err


def printed(*arguments):
    with contextlib.redirect_stdout(io.StringIO()) as out:
        return command(*arguments), out.getvalue()


@pytest.mark.full
@pytest.mark.parametrize("layout", ["shard=true", "shard=false", "tensor_parallel=2"])
def test_two_ranks_find_the_same_shares(layout, folder, groups, capsys):
    alone = replayed(capsys, folder / "run", 10)
    (status, text), (_, other) = groups(2).call(
        printed, "replay", folder / "run", "--step=10", "--json", f"execution.{layout}"
    )
    assert (status[0], other) == (0, ""), status
    for ours, theirs in zip(json.loads(text)["examples"], alone["examples"], strict=True):
        for key in ("loss", "gradient"):
            assert ours[key] == pytest.approx(theirs[key], rel=1e-3)
