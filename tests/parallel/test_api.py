"""`fstep.train` on several ranks."""

import json
import subprocess

import pytest
import torch.distributed as dist
from transformers import AutoModelForCausalLM

import fstep
from tests.parallel.test_faults import TORCHRUN
from tests.parallel.test_layouts import assert_same_result
from tests.runs import call, history, make_config, make_rows, settings, train
from tests.saves import kept

SECTIONS = {"optimizer": {"kind": "sgd", "lr": 0.1}, "train": {"batch_size": 4, "steps": 5}}


def second_rank_decides(config):
    def watch(info):
        if info.step == 3:
            raise KeyError("mine")
        return fstep.Control(save=info.step == 1, stop=info.step == 2, metrics={"own": 7})

    model, callbacks = AutoModelForCausalLM.from_pretrained(config["model"]["name"]), [watch] * dist.get_rank()
    model.lm_head.weight.data *= 2
    outcomes = []
    for _ in range(3):
        try:
            outcomes.append(call(config, data=make_rows(), model=model, callbacks=callbacks).state.step)
        except (KeyError, fstep.InputError) as error:
            outcomes.append(str(error))
    return outcomes


def test_what_a_callback_asks_or_raises_on_one_rank_holds_for_all(groups, tmp_path):
    file, run = make_config(tmp_path), tmp_path / "run"
    config = settings(file, run, **SECTIONS, execution={"shard": True}, checkpoint={"keep": 9})
    first, second = groups(2).call(second_rank_decides, config)
    assert first == [2, "A callback on rank 1 raised KeyError('mine'). The run is saved.", 5]
    assert second == [2, "'mine'", 5]
    assert (kept(run), [row.get("own") for row in history(run)]) == (["1", "2", "3", "5"], [7, 7, None, 7, 7])

    def same_metrics(info):
        return fstep.Control(metrics={} if info.step == 3 else {"own": 7})

    call(settings(file, tmp_path / "alone", **SECTIONS, model={"name": run / "start"}), callbacks=[same_metrics])
    assert_same_result(run, tmp_path / "alone")


def with_own_rows(config):
    with pytest.raises(fstep.InputError, match="differ in the content of data"):
        call(config, data=make_rows(seed=dist.get_rank()))


def test_ranks_with_other_rows_in_memory_refuse_to_start(groups, tmp_path):
    groups(2).call(with_own_rows, settings(make_config(tmp_path), tmp_path / "run"))
    assert not (tmp_path / "run").exists()


PROGRAM = """
import sys, fstep

assert not fstep.train(sys.argv[1], callbacks=[lambda info: fstep.Control(stop=info.step == 2)]).finished
assert fstep.train(sys.argv[1]).finished
"""


@pytest.mark.full
def test_a_program_under_torchrun_may_train_twice(tmp_path):
    file = make_config(tmp_path)
    (tmp_path / "program.py").write_text(PROGRAM)
    config = settings(file, tmp_path / "run", **SECTIONS, execution={"shard": True})
    (tmp_path / "own.json").write_text(json.dumps(config))
    done = subprocess.run([*TORCHRUN, "program.py", "own.json"], cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, "Traceback" in done.stderr) == (0, False), done.stderr
    train(tmp_path / "own.json", f"output={tmp_path / 'alone'}", "execution.shard=false")
    assert_same_result(tmp_path / "run", tmp_path / "alone")
