"""What a run logs and shows."""

import json
import math
import os
import pty
import re
import statistics
import sys
import termios

import pytest
import torch

from fstep.run import console, metrics
from tests.families import VOCABULARY
from tests.runs import history, make_config, make_rows, on_policy, train

RECORDER = """
import json
class Recorder:
    def __init__(self, run):
        self.path = run.folder / "reports.jsonl"
    def log(self, step, metrics):
        with self.path.open("a") as stream:
            print(json.dumps({"step": step, **metrics}), file=stream)
    def close(self, status):
        pass
"""


def recorded(folder):
    (folder / "recorder.py").write_text(RECORDER)
    return f'log.trackers=["{folder}/recorder.py:Recorder"]'


def reports(run):
    return [json.loads(line) for line in (run / "reports.jsonl").read_text().splitlines()]


def test_a_report_over_several_steps_is_one_step_on_all_their_rows(tmp_path, capsys):
    keys = make_config(tmp_path, kind="dpo"), "objective.sft_weight=0.5", "optimizer.lr=0", "data.shuffle=false"
    train(*keys, "train.batch_size=3", "log.every=3", recorded(tmp_path))
    assert re.findall(r"^step (\d)/4: loss", capsys.readouterr().err, re.MULTILINE) == ["3", "4"]
    train(*keys, "train.batch_size=9", f"output={tmp_path / 'whole'}")
    steps, reported = history(tmp_path / "run", without=()), reports(tmp_path / "run")
    assert ([row["step"] for row in steps], [row["step"] for row in reported]) == ([1, 2, 3, 4], [3, 4])
    for report, whole in zip(reported, history(tmp_path / "whole"), strict=True):
        for key in whole.keys() - {"step", "epoch", "grad_norm", "computed_tokens"}:
            assert report[key] == pytest.approx(whole[key], rel=1e-5, abs=1e-7), key
    assert reported[0]["loss"] != pytest.approx(statistics.fmean(row["loss"] for row in steps[:3]), rel=1e-4)
    seconds = sum(row["step_seconds"] for row in steps[:3])
    assert reported[0]["tokens_per_second"] == pytest.approx(reported[0]["input_tokens"] / seconds)
    assert reported[0]["grad_norm"] == max(row["grad_norm"] for row in steps[:3])


def test_a_report_takes_perplexity_from_its_whole_interval_and_ends_at_an_evaluation_or_a_stop(tmp_path):
    keys = [make_config(tmp_path), "train.steps=7", "log.every=4", recorded(tmp_path)]
    keys += ["eval.fraction=0.1", "eval.every=6"]
    train(*keys, "--stop-after", 3)
    train(*keys)
    steps, reported = history(tmp_path / "run"), reports(tmp_path / "run")
    assert [(row["step"], "eval/perplexity" in row) for row in reported] == [
        (3, False),
        (4, False),
        (6, True),
        (7, True),
    ]
    nats = sum(row["loss"] * row["target_tokens"] for row in steps[:3]) / reported[0]["target_tokens"]
    assert reported[0]["perplexity"] == pytest.approx(math.exp(nats))
    assert steps[-1]["total_tokens"] == sum(row["input_tokens"] for row in reported)
    assert [row["epoch"] for row in steps] == pytest.approx([step / 3 for step in range(1, 8)])


def test_a_report_pools_the_rewards_of_unequal_rollouts(tmp_path):
    config, *keys = on_policy(tmp_path, "grpo")
    (tmp_path / "rewards.py").write_text(
        "def low(prompts, completions, completion_ids, **columns):\n"
        f"    print(*map(sum, completion_ids), file=open({str(tmp_path / 'given')!r}, 'a'), flush=True)\n"
        "    return list(map(sum, completion_ids))\n"
    )
    keys += [f'objective.rewards=["{tmp_path}/rewards.py:low"]', "eval=null", "train.batch_size=7"]
    train(config, *keys, "log.every=2", recorded(tmp_path))
    given, (report,) = list(map(int, (tmp_path / "given").read_text().split())), reports(tmp_path / "run")
    assert (report["reward"], report["reward_std"]) == pytest.approx(
        (statistics.fmean(given), statistics.pstdev(given))
    )
    assert report["sampling_seconds"] == sum(row["sampling_seconds"] for row in history(tmp_path / "run", without=()))


def test_a_skipped_step_does_not_spoil_its_report(tmp_path):
    (tmp_path / "own.py").write_text(
        "import fstep\n"
        "def loss(model):\n"
        "    sft = fstep.objectives.sft(model)\n"
        "    return lambda p, b, c: sft(p, b, c).terms['loss'] * (float('nan') if c.step == 2 else 1.0)\n"
    )
    train(make_config(tmp_path), f"objective.kind={tmp_path}/own.py:loss", "log.every=3", recorded(tmp_path))
    (*good, bad), (report,) = history(tmp_path / "run"), reports(tmp_path / "run")
    assert (bad["loss"], report["examples"]) == (None, 10)
    total, count = (sum(row["target_tokens"] * row.get(key, 1) for row in good) for key in ("loss", None))
    assert report["loss"] == pytest.approx(total / count)


def test_mfu_is_the_formulas_flops_over_the_time_and_the_peak(tmp_path):
    config = make_config(tmp_path, rows=make_rows(count=1))
    train(config, "log.peak_flops=1e9", "log.peak_memory=true")
    (row,) = history(tmp_path / "run", without=())
    tokens = row["input_tokens"] - 1  # the last token predicts nothing
    layer = 2 * 32 * 32 + 2 * 32 * 16 + 3 * 32 * 48
    flops = (
        6 * 2 * layer * tokens + 6 * 32 * VOCABULARY * row["target_tokens"] + 12 * 2 * 32 * tokens * (tokens + 1) / 2
    )
    assert row["mfu"] == pytest.approx(flops / row["step_seconds"] / 1e9)
    # Linux counts pages in batches, so a later reading may be a few pages lower.
    assert 1e8 < row["peak_memory_bytes"] <= metrics.peak_memory(torch.device("cpu")) + 2**20


@pytest.mark.parametrize(
    ("name", "peak"),
    [
        ("NVIDIA H100 80GB HBM3", 989e12),
        ("NVIDIA H100 PCIe", 756e12),
        ("NVIDIA A100-SXM4-40GB", 312e12),
        ("NVIDIA A100-SXM4-40GB MIG 1g.5gb", None),
        ("NVIDIA L40", None),
        ("NVIDIA RTX A1000", None),
    ],
)
def test_a_gpu_is_known_by_its_whole_name(name, peak):
    assert metrics.known_peak(name) == peak


def test_on_a_terminal_the_bar_ticks_each_step_and_counts_only_this_commands_time(monkeypatch):
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 100))
    now = [0.0]
    with os.fdopen(theirs, "w") as terminal:
        monkeypatch.setattr(sys, "stderr", terminal)
        monkeypatch.setattr("tqdm.std.time", lambda: now[0])
        progress = console.ProgressBar(90, 100)
        for step in (91, 92):
            now[0] += 3
            progress.tick({"step": step})
        progress.show({"step": 92, "loss": 1.5, "lr": 1e-4, "tokens_per_second": 1234.0})
        progress.close()
        print("end", file=terminal, flush=True)
        shown = b""
        while b"end" not in shown:
            shown += os.read(ours, 9999)
    os.close(ours)
    assert re.search(r"step 91/100 \S.* 00:27 left", shown.decode())
    assert "00:24 left, loss 1.5000, lr 0.0001, 1,234 tokens/s" in shown.decode()


def test_off_a_terminal_there_are_plain_lines_and_the_end_says_how_to_load_the_result(tmp_path, capsys):
    config = make_config(tmp_path)
    train(config, "lora={}", "--stop-after", 1)
    capsys.readouterr()
    train(config, "lora={}")
    printed, shown = capsys.readouterr()
    assert (printed, "\r" in shown, "\x1b" in shown) == ("", False, False)
    assert "resumed from step 1" in shown
    assert re.findall(r"^step (\d)/3: loss .* left$", shown, re.MULTILINE) == ["2", "3"]
    exec(re.sub(r"\n +", "\n", re.search(r"^load +(.*\n.*)", shown, re.MULTILINE)[1]), names := {})
    assert names["model"].peft_config["default"].r == 8
