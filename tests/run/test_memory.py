"""Running out of memory. The allocator really fails: the objective asks it for more than any machine has."""

import json
import subprocess
import sys

import pytest
import torch

from fstep.core import reducer
from fstep.kernels.elementwise import ACTIVATIONS
from tests.parallel.test_layouts import SGD, assert_same_result
from tests.parallel.test_long_examples import long_rows
from tests.runs import fstep, history, make_config, on_policy, train

GREEDY = """
import fstep, torch

def greedy(model, most, start, unless_recomputing=False):
    sft = fstep.objectives.sft(model)

    def loss_fn(params, batch, context):
        loss = sft(params, batch, context)
        if len(batch.tokens) > most and context.step >= start:
            if not (unless_recomputing and model.execution.recompute):
                loss.terms["loss"].total.register_hook(lambda _: torch.empty(2**55))
        return loss

    return loss_fn
"""


def greedy(folder, **options):
    (folder / "greedy.py").write_text(GREEDY)
    keys = f"objective.kind={folder}/greedy.py:greedy", f"objective.options={json.dumps(options)}"
    return make_config(folder), *SGD, *keys


@pytest.mark.parametrize(
    ("options", "kept"),
    [({"most": 20}, "microbatch_tokens"), ({"most": 1, "unless_recomputing": True}, "recompute")],
)
def test_the_window_is_cut_finer_and_no_step_changes(options, kept, tmp_path, capsys):
    config, *keys = greedy(tmp_path, start=1, **options)
    train(config, *SGD, f"output={tmp_path / 'roomy'}")
    train(config, *keys, "--stop-after", 2)
    assert f"done again with execution.{kept}=" in capsys.readouterr().err
    train(config, *keys)
    assert "ran out" not in (printed := capsys.readouterr().err)
    assert "layout has changed" not in printed
    assert_same_result(tmp_path / "run", tmp_path / "roomy")


def test_an_exact_run_recomputes_with_the_same_bits_and_never_lowers_its_budget(tmp_path, capsys):
    exact = "execution.exact=true", "--stop-after", 2
    train(*greedy(tmp_path, most=1, start=9), f"output={tmp_path / 'roomy'}", *exact)
    train(*greedy(tmp_path, most=1, start=1, unless_recomputing=True), *exact)
    assert history(tmp_path / "run") == history(tmp_path / "roomy")
    assert fstep("train", *greedy(tmp_path, most=20, start=1), f"output={tmp_path / 'tight'}", *exact) == 2
    assert "an exact run does not lower its budget by itself" in capsys.readouterr().err


@pytest.mark.parametrize("released", [False, True])
def test_an_example_that_does_not_fit_whole_goes_on_in_chunks(released, tmp_path, capsys, monkeypatch):
    """Format 1 recorded no `chunked`. Its runs take a long example whole, as they did, until memory runs out."""
    config, gate = make_config(tmp_path, rows=long_rows("sft")), torch.nn.functional.silu
    keys = *SGD, "train.steps=3", *["execution.microbatch_tokens=20"] * released
    train(config, *keys, "execution.chunked=false", f"output={tmp_path / 'roomy'}")
    train(config, *keys, *["execution.chunked=false"] * released, "--stop-after", 1)
    if released:
        record = json.loads((file := tmp_path / "run/run.json").read_text())
        del record["config"]["execution"]["chunked"]
        kept = {key: record[key] for key in ("config", "fingerprints", "sources")}
        layout = record["config"]["execution"] | record["plan"]["machine"]
        file.write_text(json.dumps(kept | {"layout": layout, "base": record["plan"]["base"], "dtype": "float32"}))
        train(config, *keys, "--stop-after", 2)
        assert history(tmp_path / "run") == history(tmp_path / "roomy")[:2]
        assert "layout has changed" not in capsys.readouterr().err

    def narrow(x):
        torch.empty(2**55 * (x.shape[-2] > 30 and x.requires_grad))
        return gate(x)

    monkeypatch.setitem(ACTIVATIONS, "silu", narrow)
    train(config, *keys)
    assert "execution.chunked=true" in capsys.readouterr().err
    assert_same_result(tmp_path / "run", tmp_path / "roomy")


def test_a_later_update_of_a_step_is_tried_again_without_repeating_the_earlier(tmp_path, monkeypatch):
    arguments, calls, gradient = (*on_policy(tmp_path, "grpo"), *SGD), [], reducer.gradient
    train(*arguments, f"output={tmp_path / 'roomy'}")

    def second_fails(*given):
        calls.append(len(given[3]))
        torch.empty(2**55 * (len(calls) == 2))
        return gradient(*given)

    monkeypatch.setattr(reducer, "gradient", second_fails)
    train(*arguments)
    assert len(calls) == 2 * 2 + 1
    assert_same_result(tmp_path / "run", tmp_path / "roomy")


@pytest.mark.parametrize(("recompute", "advice"), [("auto", "data.max_length"), ("false", "execution.recompute=true")])
def test_an_example_that_cannot_fit_is_named_and_the_steps_before_it_are_saved(recompute, advice, tmp_path, capsys):
    assert fstep("train", *greedy(tmp_path, most=1, start=2), f"execution.recompute={recompute}") == 2
    error = capsys.readouterr().err.splitlines()[-1]
    assert all(part in error for part in ("rows.jsonl:", "does not fit alone", advice))
    assert len(history(tmp_path / "run")) == 2
    assert (tmp_path / "run/checkpoints/step-000002").is_dir()


@pytest.mark.full
def test_several_ranks_stop_and_name_a_smaller_budget(tmp_path):
    arguments = greedy(tmp_path, most=1, start=1)
    (tmp_path / "greedy.py").write_text(GREEDY.replace(">= start:", ">= start and torch.distributed.get_rank():"))
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [*launcher, "--nproc-per-node=2", "-m", "fstep", "train", *arguments]
    done = subprocess.run(command, capture_output=True, text=True, timeout=200)
    assert done.returncode
    assert "error: Rank 1 ran out of memory. Run again with execution.microbatch_tokens=" in done.stderr
    assert "fstep/reducer.py" not in done.stderr


def test_running_out_in_evaluation_leaves_training_bit_for_bit(tmp_path, capsys):
    config, *keys = greedy(tmp_path, most=20, start=0)
    (tmp_path / "greedy.py").write_text(
        GREEDY.replace("context.step >= start", "context.key is None").replace(
            'loss.terms["loss"].total.register_hook(lambda _: torch.empty(2**55))', "torch.empty(2**55)"
        )
    )
    train(config, *keys, f"eval.path={tmp_path}/rows.jsonl", "eval.every=1")
    assert "ran out" in capsys.readouterr().err
    train(config, *keys, f"output={tmp_path / 'alone'}")
    training = [{k: v for k, v in row.items() if not k.startswith("eval/")} for row in history(tmp_path / "run")]
    assert training == history(tmp_path / "alone")
