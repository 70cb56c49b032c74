"""Features in combination. Each case equals its twin: one process, stored rows, the plain path, fp32, unbroken."""

import itertools

import pytest
import torch

from fstep.models import runner
from fstep.storage import checkpoint
from tests.parallel.group import command
from tests.parallel.matrix import FEATURES, PAIRS, QUICK, RANKS, REFUSED, SAMPLE, case_of, name, pairs, table
from tests.parallel.recipes import keys, recipe
from tests.runs import ROOT, history, train
from tests.runs import fstep as run_command

BOUNDS = {"fp32": 1e-3, "bf16": 0.05}
# Muon scales up a gradient's weakest directions, of which bf16's rounding is a large part. Its momentum is the
# closer check, though the second gradient in it is taken at weights that already differ.
MUON_IN_BF16 = {"momentum": 0.1, "update": 0.6}


def use_backend(name):
    runner.BACKEND = name
    torch.compiler.reset()


def second_update(run):
    first, second = (checkpoint.load_params(path, "cpu") for path in sorted(run.glob("checkpoints/step-*")))
    return torch.cat([(second[key] - first[key]).flatten() for key in sorted(first)])


def momentum(run):
    state = checkpoint.load(run / "checkpoints/step-000002", device="cpu").opt_state
    return torch.cat([state[key].get("momentum_buffer", torch.empty(0)).flatten() for key in sorted(state)])


@pytest.mark.parametrize(
    "case", [pytest.param(c, marks=[] if c in QUICK else pytest.mark.full) for c in PAIRS + SAMPLE], ids=name
)
def test_a_combination_equals_its_plain_twin(case, groups, tmp_path, monkeypatch):
    chosen = dict(zip(FEATURES, case, strict=True))
    arguments, size = recipe(tmp_path, chosen), RANKS[chosen["layout"]]
    unfinished = "train.steps=3", "--stop-after", 2  # so that it makes no export
    train(*arguments, *keys("plain", "kept", "fp32"), f"output={tmp_path / 'twin'}", *unfinished)

    # The tracing is real. Generating code takes minutes a case, and test_execution.py does it.
    backend = "eager" if case in QUICK else "aot_eager"
    monkeypatch.setattr(runner, "BACKEND", backend)
    if "compiled" in case:
        groups(size).call(use_backend, backend) if size > 1 else use_backend(backend)
    launch = groups(size).train if size > 1 else train
    budget = (8 if "in chunks" in case else 25) * (12 if "tools" in case else 3 if "pictures" in case else 1)
    for stop in (1, 2) if "resumed" in case else (2,):
        launch(*arguments, *keys(*case), f"execution.microbatch_tokens={budget}", "--stop-after", stop)

    runs, bound = (tmp_path / "run", tmp_path / "twin"), BOUNDS[chosen["precision"]]
    for found, wanted in zip(*map(history, runs), strict=True):
        for key in ("target_tokens", "clip_fraction", "tool_calls"):
            assert found.get(key) == wanted.get(key)
        for key in ("loss", "grad_norm"):
            assert found[key] == pytest.approx(wanted[key], rel=bound, abs=bound / 100)
        assert "tools" not in case or (found["tool_calls"] > found["failed_tool_calls"] and found["turns"] > 1)
    wider = MUON_IN_BF16 if {"Muon", "bf16"} <= {*case} else {}
    for what, read in [("momentum", momentum)] * ("Muon" in case) + [("update", second_update)]:
        found, wanted = map(read, runs)
        assert (found - wanted).norm() < wider.get(what, bound) * wanted.norm(), what


@pytest.mark.parametrize(
    "pair",
    [pytest.param(pair, marks=[] if RANKS.get(pair[1], 2) == 2 else pytest.mark.full) for pair in REFUSED],
    ids="-".join,
)
def test_a_refused_combination_says_why_before_it_trains(pair, groups, tmp_path, capsys):
    chosen = dict(zip(FEATURES, case_of(*pair, *["grpo"] * ("tools" in pair)), strict=True))
    arguments, size = ("train", *recipe(tmp_path, chosen), *keys(*pair)), RANKS[chosen["layout"]]
    arguments += ("execution.microbatch_tokens=8",)
    if size > 1:
        (status, printed), *_ = groups(size).call(command, *arguments)
    else:
        status, printed = run_command(*arguments), capsys.readouterr().err
    assert (status, REFUSED[pair] in printed) == (2, True)
    assert not (tmp_path / "run/metrics.jsonl").exists()


def test_the_cases_cover_every_value_and_every_pair_and_the_docs_list_them():
    assert {value for case in QUICK for value in case} == {value for values in FEATURES.values() for value in values}
    every = {pair for a, b in itertools.combinations(FEATURES.values(), 2) for pair in itertools.product(a, b)}
    assert set().union(*map(pairs, PAIRS)) == every - REFUSED.keys()
    page = (ROOT / "docs/support.md").read_text()
    assert table() in page, table()
    assert all(f" {count} " in page for count in (len(QUICK), len(PAIRS), len(SAMPLE)))
