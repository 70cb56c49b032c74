"""`fstep verify` on one rank. tests/parallel/test_faults.py has it launch its processes."""

import subprocess

from fstep.cli import verify
from tests.runs import fstep, make_config, on_policy


def in_process(command, **_):
    return subprocess.CompletedProcess(command, fstep(*command[command.index("train") :]), "", "")


def test_a_baseline_muon_and_an_optimizer_that_refuses_a_rate_of_zero_pass(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(verify.subprocess, "run", in_process)
    (tmp_path / "mine.py").write_text("from prodigyopt import Prodigy\n")
    keys = f"optimizer.kind={tmp_path}/mine.py:Prodigy", 'optimizer.groups=[{pattern = "*mlp*", kind = "muon"}]'
    assert fstep("verify", make_config(tmp_path), *keys, "eval.fraction=0.2", "eval.at_start=true", "--ranks=1") == 0
    assert "PASSED: 4 trials" in capsys.readouterr().out


def test_a_policys_loss_that_cancels_to_zero_is_no_difference(tmp_path, monkeypatch):
    monkeypatch.setattr(verify.subprocess, "run", in_process)
    arguments = [argument for argument in on_policy(tmp_path, "grpo") if not argument.startswith("objective.stop")]
    assert fstep("verify", *arguments, "objective.beta=0", "objective.minibatches=1", "--ranks", 1, "--steps", 1) == 0
