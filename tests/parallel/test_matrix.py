"""Features in combination. Each case equals its twin: one process, the plain path, fp32, unbroken."""

import itertools

import pytest
import torch

from fstep.models.forward import compiling
from fstep.storage import checkpoint
from tests.parallel.group import command
from tests.parallel.matrix import ALLOWED, BOUNDS, FEATURES, PAIRS, QUICK, RANKS, REFUSED, SAMPLE, table
from tests.runs import ROOT, history, make_config, make_rows, on_policy, train

SMALL = {"initializer_range": 0.05}  # so that bf16's rounding seldom changes a sampled token
COMMON = ("optimizer.kind=sgd", "optimizer.lr=0.1", "optimizer.momentum=0.5", "optimizer.schedule=constant")
COMMON += ("train.steps=2", "checkpoint.every=1")


def keys(*values):
    return [key for known in FEATURES.values() for value in values for key in known.get(value, ())]


def recipe(folder, objective):
    if objective in ("grpo", "ppo"):
        # The gradient jumps at a bound. bf16 moves a ratio by up to 0.006, and none lies within 0.015 of these.
        return (
            *on_policy(folder, objective, **SMALL),
            "eval=null",
            "objective.clip_low=0.24",
            "objective.clip_high=0.19",
        )
    return (make_config(folder, kind=objective, rows=make_rows(objective, 7), **SMALL),)


def use_backend(name):
    compiling.BACKEND = name
    torch.compiler.reset()


def second_update(run):
    first, second = (checkpoint.load_params(path, "cpu") for path in sorted(run.glob("checkpoints/step-*")))
    return torch.cat([(second[name] - first[name]).flatten() for name in sorted(first)])


@pytest.mark.parametrize(
    "case",
    [pytest.param(c, marks=[] if c in QUICK else pytest.mark.full) for c in dict.fromkeys(QUICK + PAIRS + SAMPLE)],
    ids="-".join,
)
def test_a_combination_equals_its_plain_twin(case, groups, tmp_path, monkeypatch):
    objective, weights, layout, *_, precision, resume = case
    arguments, size = (*recipe(tmp_path, objective), *COMMON), RANKS[layout]
    train(*arguments, *keys(weights, "plain", "kept", "fp32"), f"output={tmp_path / 'twin'}")

    # The tracing is real. Generating code takes minutes a case, and test_execution.py does it.
    backend = "eager" if case in QUICK else "aot_eager"
    monkeypatch.setattr(compiling, "BACKEND", backend)
    if "compiled" in case:
        groups(size).call(use_backend, backend) if size > 1 else use_backend(backend)
    launch = groups(size).train if size > 1 else train
    for stop in (1, 2) if resume == "resumed" else (2,):
        launch(*arguments, "execution.microbatch_tokens=25", *keys(*case), "--stop-after", stop)

    runs, bound = (tmp_path / "run", tmp_path / "twin"), BOUNDS[precision]
    for found, wanted in zip(*map(history, runs), strict=True):
        assert found["target_tokens"] == wanted["target_tokens"]
        assert found.get("clip_fraction") == wanted.get("clip_fraction")
        for key in ("loss", "grad_norm"):
            assert found[key] == pytest.approx(wanted[key], rel=bound, abs=bound / 100)
    found, wanted = map(second_update, runs)
    assert (found - wanted).norm() < bound * wanted.norm()


@pytest.mark.parametrize(
    "pair",
    [pytest.param(pair, marks=[] if RANKS.get(pair[1], 2) == 2 else pytest.mark.full) for pair in REFUSED],
    ids="-".join,
)
def test_a_refused_combination_says_why_before_it_trains(pair, groups, tmp_path):
    (status, printed), *_ = groups(RANKS.get(pair[1], 2)).call(command, "train", make_config(tmp_path), *keys(*pair))
    assert (status, REFUSED[pair] in printed) == (2, True)
    assert not (tmp_path / "run/metrics.jsonl").exists()


def test_the_cases_cover_every_value_and_every_pair_and_the_docs_list_them():
    assert {value for case in QUICK for value in case} == {value for values in FEATURES.values() for value in values}
    every = {pair for a, b in itertools.combinations(FEATURES.values(), 2) for pair in itertools.product(a, b)}
    assert {pair for case in PAIRS for pair in itertools.combinations(case, 2)} == every - REFUSED.keys()
    page = (ROOT / "docs/support.md").read_text()
    assert table() in page, table()
    assert all(f"{count:,} " in page for count in (len(ALLOWED), len(PAIRS), len(SAMPLE)))
