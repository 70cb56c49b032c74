"""Features in combination. Each case equals its twin: one process, stored rows, the plain path, fp32, unbroken.

The twin follows the run: it takes the tokens that the run drew, and begins step 2 at the run's weights. Each gradient
is then compared at equal weights and on equal tokens, so that only rounding lies between the two.
"""

import contextlib
import itertools
import math
import shutil
from unittest import mock

import pytest
import torch

from fstep.models import runner, sampler
from fstep.run.loop import Loop
from fstep.storage import checkpoint, store
from tests.parallel.group import command
from tests.parallel.matrix import (
    EXCLUDED,
    FEATURES,
    PAIRS,
    QUICK,
    RANKS,
    SAMPLE,
    SAMPLING,
    case_of,
    name,
    pairs,
    table,
)
from tests.parallel.recipes import keys, recipe
from tests.parallel.test_exact import differences
from tests.runs import ROOT, history, train
from tests.runs import fstep as run_command

UNIT_ROUNDOFF = {"fp32": 2**-24, "bf16": 2**-8, "fp16": 2**-11, "fp8": 2**-4}
# n independent roundings of at most u each add up to about sqrt(n) u. A gradient passes through 16 matmuls in a row:
# four in each of two layers, forward and backward.
ROUNDINGS = {
    "fp8": 16 * 2,  # the operands
    "bf16": 16 * 4,  # the operands, the result, and the elementwise step after it
    "fp16": 16 * 4,
    "fp32": 16 * 4 * 1024,  # sums round too, and the longest, over a window's tokens, have about a thousand terms
}
BOUNDS = {precision: math.sqrt(ROUNDINGS[precision]) * u for precision, u in UNIT_ROUNDOFF.items()}
NEWTON_SCHULZ = 3.4445, -4.7750, 2.0315
# Each of Muon's five steps multiplies a small singular value, and so a rounding, by the first coefficient.
# Their sums run over a matrix's side, of up to about 64.
MUON_BOUND = NEWTON_SCHULZ[0] ** 5 * math.sqrt(64) * UNIT_ROUNDOFF["fp32"]
# The gradient jumps where a ratio or a value meets its clip, and only fp32 is unlikely to round one across.
NO_CLIP = {
    "grpo": ("objective.clip_low=1", "objective.clip_high=100"),
    "ppo": ("objective.clip_low=1", "objective.clip_high=100", "objective.value_clip=100"),
}
UNFINISHED = "train.steps=3", "--stop-after", 2  # such a run makes no export


def use_backend(name):
    runner.BACKEND = name
    torch.compiler.reset()


@contextlib.contextmanager
def noting_draws(forced):
    """Gives each draw's token and log-probability, by its key. A draw that is in `forced` goes on with that token."""
    draws = {}
    draw = sampler.draw

    def noted(logits, decoding, key, ids):
        tokens, logprobs = (tensor.clone() for tensor in draw(logits, decoding, key, ids))
        for row, slot in enumerate(ids.tolist()):
            own = int(tokens[row])
            if (key.seed, slot) in forced:
                tokens[row] = forced[key.seed, slot][0]
                logprobs[row] = logits[row].log_softmax(-1)[tokens[row]]
            draws[key.seed, slot] = own, float(logprobs[row])
        return tokens, logprobs

    with mock.patch.object(sampler, "draw", noted):
        yield draws


def drawing(function, *arguments):
    with noting_draws({}) as draws:
        return function(*arguments), draws


def launch(group, *arguments):
    """Train, and return the draws of all ranks."""
    if group.size == 1:
        return drawing(train, *arguments)[1]
    ends, draws = zip(*group.call(drawing, command, "train", *arguments), strict=True)
    (status, printed), *others = ends
    assert (status, others) == (0, [(0, "")] * (group.size - 1)), printed
    return {key: draw for of_rank in draws for key, draw in of_rank.items()}


def train_twin(arguments, draws, after_step_1):
    """Returns its starting weights and its own draws."""
    start = {}
    step = Loop.step

    def following(loop, watch):
        if loop.state.step == 0:
            start.update({key: weight.clone() for key, weight in loop.state.params.items()})
        else:
            loop.state = loop.state.with_params({key: after_step_1[key].clone() for key in loop.state.params})
        return step(loop, watch)

    with mock.patch.object(Loop, "step", following), noting_draws(draws) as own_draws:
        train(*arguments, *keys("plain", "kept", "fp32"), *UNFINISHED)
    return start, own_draws


def states(run):
    return [checkpoint.load(run / f"checkpoints/step-00000{step}", device="cpu") for step in (1, 2)]


def flat(tensors):
    return torch.cat([tensors[key].double().flatten() for key in sorted(tensors)])


def moments(state):
    """The optimizer's averages of the gradient, and the roots of those of its square."""
    slots = {(key, slot): value for key, own in state.opt_state.items() for slot, value in own.items()}
    first = {place: value for place, value in slots.items() if place[1] in ("momentum", "momentum_buffer", "exp_avg")}
    second = {place: value.sqrt() for place, value in slots.items() if place[1] == "exp_avg_sq"}
    return [flat(tensors) for tensors in (first, second) if tensors]


def plain_muon_update(slots, earlier, step, in_bf16):
    """A weight's update, from its optimizer's state after this step and after the one before."""
    lr = 0.005
    momentum = 0.5
    if "exp_avg" in slots:
        mean = slots["exp_avg"].double() / (1 - 0.9**step)
        square = slots["exp_avg_sq"].double() / (1 - 0.999**step)
        return -lr * mean / (square.sqrt() + 1e-8)
    average = slots["momentum_buffer"].double()
    before = earlier["momentum_buffer"].double() if earlier else 0
    gradient = (average - momentum * before) / (1 - momentum)
    x = (1 - momentum) * gradient + momentum * average
    if in_bf16:  # only steps that round at the same places can be compared, and torch's do
        update = torch.zeros(x.shape)
        update.grad = x.float()
        torch.optim.Muon([update], lr, weight_decay=0, momentum=0, adjust_lr_fn="match_rms_adamw").step()
        return update
    x = x / x.norm().clamp(min=1e-7)
    a, b, c = NEWTON_SCHULZ
    for _ in range(5):
        gram = x @ x.T
        x = a * x + b * gram @ x + c * gram @ gram @ x
    return -lr * 0.2 * math.sqrt(max(x.shape)) * x


def moved_by(wanted, before, after, bound):
    """Whether the weights moved by `wanted`. Storing them in fp32 rounds them once more."""
    error = (after.double() - before.double() - wanted).norm()
    return error <= bound * wanted.norm() + 2 * UNIT_ROUNDOFF["fp32"] * after.norm()


def assert_same_moments(ours, twins, bound):
    for state, twin in zip(ours, twins, strict=True):
        for found, wanted in zip(moments(state), moments(twin), strict=True):
            assert (found - wanted).norm() < bound * wanted.norm(), f"step {state.step}"


def assert_same_updates(start, ours, twins, bound):
    for weights, state, twin in zip((start, ours[0].params), ours, twins, strict=True):
        before = flat(weights)
        assert moved_by(flat(twin.params) - before, before, flat(state.params), bound), f"step {state.step}"


def assert_muons_updates(start, ours, in_bf16):
    """Muon magnifies a gradient's rounding, so each update is held to the run's own moments, and not to the twin."""
    for before, earlier, state in zip((start, ours[0].params), ({}, ours[0].opt_state), ours, strict=True):
        wrong = []
        for key, slots in state.opt_state.items():
            wanted = plain_muon_update(slots, earlier.get(key), state.step, in_bf16)
            if not moved_by(wanted, before[key], state.params[key], MUON_BOUND):
                wrong.append(key)
        # Step 2's gradient is recovered only to fp32's rounding. So one element in 2**16 may round to another bf16
        # number than in the run, which changes its whole matrix. A matrix here has a few thousand elements.
        matrices = {key for key, slots in state.opt_state.items() if "momentum_buffer" in slots}
        excused = len(matrices) // 4 if in_bf16 and state.step == 2 else 0
        assert set(wrong) <= matrices and len(wrong) <= excused, f"step {state.step}: {wrong}"


def assert_same_metrics(run, twin, bound):
    for found, wanted in zip(history(run), history(twin), strict=True):
        for key in ("target_tokens", "clip_fraction", "tool_calls", "turns"):
            assert found.get(key) == wanted.get(key), key
        assert found["grad_norm"] == pytest.approx(wanted["grad_norm"], rel=bound)
        # A policy's loss is a mean of terms near 1 and -1 that cancel, each with a rounding of its own.
        assert found["loss"] == pytest.approx(wanted["loss"], rel=bound, abs=bound / math.sqrt(found["target_tokens"]))


def assert_same_draws(draws, twins, precision):
    """Below fp32, a near tie may draw another token. Its probability must still be right."""
    shared = sorted(draws.keys() & twins.keys())
    found, wanted = (torch.tensor([each[key] for key in shared]) for each in (draws, twins))
    assert precision != "fp32" or found[:, 0].equal(wanted[:, 0])
    assert (found[:, 1] - wanted[:, 1]).square().mean().sqrt() < BOUNDS[precision]


@pytest.mark.parametrize(
    "case", [pytest.param(c, marks=[] if c in QUICK else pytest.mark.full) for c in PAIRS + SAMPLE], ids=name
)
def test_a_combination_equals_its_plain_twin(case, groups, tmp_path, monkeypatch):
    chosen = dict(zip(FEATURES, case, strict=True))
    precision = chosen["precision"]
    group = groups(RANKS[chosen["layout"]])
    config, *shared = recipe(tmp_path, chosen)
    if precision != "fp32":
        shared += NO_CLIP.get(chosen["objective"], ())

    # The tracing is real. Generating code takes minutes a case, and test_execution.py does it.
    backend = "eager" if case in QUICK else "aot_eager"
    monkeypatch.setattr(runner, "BACKEND", backend)
    if "compiled" in case:
        group.call(use_backend, backend) if group.size > 1 else use_backend(backend)
    room = {"tools": 12, "agent": 4}.get(chosen["episodes"], 3 if "pictures" in case else 1)
    budget = f"execution.microbatch_tokens={room * (8 if 'in chunks' in case else 25)}"
    run = tmp_path / "run"
    # A file:// URL takes the same code as S3. tests/run/stores tries the protocol, against moto.
    output = f"file://{run}" if "object store" in case else run
    draws = {}
    for stop in (1, 2) if "resumed" in case else (2,):
        draws |= launch(group, config, *keys(*case), *shared, budget, f"output={output}", "--stop-after", stop)
        if "object store" in case:  # so that a resume has only the store to go on from
            shutil.rmtree(store.local_path(output, "runs").parent)

    ours = states(run)
    start, twins_draws = train_twin((config, *shared, f"output={tmp_path / 'twin'}"), draws, ours[0].params)
    assert_same_metrics(run, tmp_path / "twin", BOUNDS[precision])
    twins = states(tmp_path / "twin")
    assert_same_moments(ours, twins, BOUNDS[precision])
    if "Muon" in case:
        assert_muons_updates(start, ours, in_bf16=precision in ("bf16", "fp8"))
    else:
        assert_same_updates(start, ours, twins, BOUNDS[precision])
    if chosen["objective"] in SAMPLING:
        assert_same_draws(draws, twins_draws, precision)
    for row in history(run):
        assert "tools" not in case or (row["tool_calls"] > row["failed_tool_calls"] and row["turns"] > 1)
        assert "agent" not in case or (row["turns"], row["failed_episodes"]) == (3, 0)
    if "exact" in case and (group.size > 1 or "resumed" in case):
        alone = [value for value in case if value not in RANKS]
        train(config, *keys(*alone), *shared, budget, f"output={tmp_path / 'alone'}", *UNFINISHED)
        assert differences(run, tmp_path / "alone") == []


@pytest.mark.parametrize(
    "pair",
    [
        pytest.param(pair, marks=[pytest.mark.full] if any(RANKS.get(value, 1) > 2 for value in pair) else [])
        for pair in EXCLUDED
    ],
    ids="-".join,
)
def test_a_refused_combination_says_why_before_it_trains(pair, groups, tmp_path, capsys):
    chosen = dict(zip(FEATURES, case_of(*pair), strict=True))
    arguments = "train", *recipe(tmp_path, chosen), *keys(*pair), "execution.microbatch_tokens=8"
    size = RANKS[chosen["layout"]]
    if size > 1:
        (status, printed), *_ = groups(size).call(command, *arguments)
    else:
        status, printed = run_command(*arguments), capsys.readouterr().err
    assert (status, EXCLUDED[pair] in printed) == (2, True), printed
    assert not (tmp_path / "run/metrics.jsonl").exists()


def test_the_cases_cover_every_value_and_every_pair_and_the_docs_list_them():
    assert {value for case in QUICK for value in case} == {value for values in FEATURES.values() for value in values}
    every = {pair for a, b in itertools.combinations(FEATURES.values(), 2) for pair in itertools.product(a, b)}
    assert set().union(*map(pairs, PAIRS)) == every - EXCLUDED.keys()
    page = (ROOT / "docs/support.md").read_text()
    assert table() in page, table()
    assert all(f" {count} " in page for count in (len(QUICK), len(PAIRS), len(SAMPLE)))
