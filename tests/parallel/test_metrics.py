"""Every objective logs the same keys in every layout, and docs/metrics.md defines them all."""

import contextlib
import io
import json
import re

import pytest
import torch

from fstep.run.metrics import peak_memory
from tests.cases import in_turn
from tests.parallel.group import command
from tests.runs import ROOT, history, make_config, make_rows, on_policy, train, write_rows
from tests.tokenizer import small_tokenizer

LAYOUTS = {"one": (1, ()), "two": (2, ()), "tensor": (2, ("execution.tensor_parallel=2",))}
SAMPLING = {"grpo": 3, "ppo": 1, "on-policy": 1}
"""The completions of a prompt."""


def documented(user):
    rows = re.findall(r"^\| (`.*?) \| (.*?) \| .* \|$", (ROOT / "docs/metrics.md").read_text().split("\n##")[1], re.M)
    return {key for keys, users in rows if user in users.split(", ") for key in re.findall("`(.*?)`", keys)}


def lengths(row, kind):
    """Each sequence's tokens and targets. With one new token, a completion's length is known."""
    encode = small_tokenizer().encode
    answers = [len(encode(row[side])) + 1 for side in ("completion", "chosen", "rejected") if side in row]
    return [(len(encode(row["prompt"])) + n, n) for n in ([1] * SAMPLING[kind] if kind in SAMPLING else answers)]


@pytest.mark.parametrize(("kind", "layout"), in_turn(["sft", "dpo", "kto", "reward", "distill", *SAMPLING], LAYOUTS))
def test_every_objective_logs_the_documented_keys_with_the_rows_own_counts(kind, layout, groups, tmp_path):
    (size, keys), rows = LAYOUTS[layout], make_rows(kind, 5)
    if kind in SAMPLING:
        config, *own = on_policy(tmp_path, kind.replace("on-policy", "distill"))
        keys = (*own, "objective.max_new_tokens=1", "eval=null", *keys)
        write_rows(tmp_path / "rows.jsonl", rows)
    else:
        config = make_config(tmp_path, kind=kind, rows=rows)
    (train if size == 1 else groups(size).train)(config, *keys, "train.batch_size=3", "data.shuffle=false")
    expected, total = documented("all") | documented(kind), 0
    expected |= documented("distill") if kind == "on-policy" else set()
    expected |= {"loss/policy", "loss/value"} if kind == "ppo" else set()
    if "reward/NAME" in expected:
        expected ^= {"reward/NAME", "reward/low", "reward/length"}
    for row, window, epoch in zip(history(tmp_path / "run", without=()), (rows[:3], rows[3:]), (0.5, 1), strict=True):
        assert row.keys() == expected
        tokens, targets = map(sum, zip(*(pair for each in window for pair in lengths(each, kind)), strict=True))
        total, seconds = total + tokens, row["step_seconds"]
        counts = [row[key] for key in ("examples", "input_tokens", "target_tokens", "total_tokens", "epoch")]
        assert counts == [len(window), tokens, targets, total, epoch]
        rates = [row[key] for key in ("tokens_per_second", "target_tokens_per_second", "tokens_per_second_per_device")]
        assert rates == pytest.approx([tokens / seconds, targets / seconds, tokens / seconds / size])


def test_the_optional_keys_are_documented_too(tmp_path):
    config, other = make_config(tmp_path, "mixtral"), write_rows(tmp_path / "b.jsonl", make_rows(seed=1))
    keys = f"data.path={json.dumps([str(tmp_path / 'rows.jsonl'), other])}", "eval.fraction=0.1", "train.steps=1"
    train(config, *keys, "log.peak_flops=1e12", "log.peak_memory=true")
    found = {re.sub("/.*", "/NAME", key) for key in history(tmp_path / "run", without=())[0]}
    users = "all", "sft", "several terms", "several corpora", "a known peak", "`log.peak_memory`", "`[eval]`"
    assert found == set().union(*map(documented, users))


def hold(size):
    """The second rank briefly holds `size` bytes more."""
    torch.ones(size * torch.distributed.get_rank(), dtype=torch.uint8)
    return peak_memory(torch.device("cpu"))


def test_peak_memory_is_the_highest_ranks(groups, tmp_path):
    first, second = groups(2).call(hold, 400_000_000)
    groups(2).train(make_config(tmp_path), "log.peak_memory=true", "train.steps=1")
    assert history(tmp_path / "run")[0]["peak_memory_bytes"] >= second > first


def printed(*arguments):
    with contextlib.redirect_stdout(io.StringIO()) as stream:
        return command(*arguments)[0], stream.getvalue()


@pytest.mark.parametrize("layout", ["execution.shard=true", "execution.tensor_parallel=2"])
def test_ranks_give_the_single_evaluation_and_sample_answers(layout, groups, tmp_path):
    keys = make_config(tmp_path), "eval.fraction=0.3", "eval.samples=3", "eval.max_new_tokens=3", "optimizer.kind=sgd"
    train(*keys)
    (status, found), other = groups(2).call(printed, "eval", tmp_path / "run", layout)
    logged = {key: value for key, value in history(tmp_path / "run")[-1].items() if key.startswith("eval/")}
    assert (status, other, json.loads(found)) == (0, (0, ""), pytest.approx({"step": 2, **logged}, rel=1e-4))
    groups(2).train(*keys, layout, f"output={tmp_path / 'two'}")
    assert (tmp_path / "two/samples.jsonl").read_text() == (tmp_path / "run/samples.jsonl").read_text()


def test_a_tracker_that_cannot_start_stops_every_rank(groups, tmp_path):
    (tmp_path / "own.py").write_text("def down(run):\n    raise OSError('https://me:s3cret@host is down')\n")
    ends = groups(2).call(command, "train", make_config(tmp_path), f'log.trackers=["{tmp_path}/own.py:down"]')
    assert [(status, "cannot start" in shown, "s3cret" in shown) for status, shown in ends] == [(2, True, False)] * 2
