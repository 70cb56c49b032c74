import itertools
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import fstep
from fstep import Loss, Sum, accumulate
from fstep.optim import SGD, AdamW


def rows(n, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return {
        "x": torch.randn(n, 4, generator=generator),
        "y": torch.randn(n, generator=generator),
        "rare": torch.rand(n, generator=generator) < 0.4,
        "id": torch.arange(n),
    }


def cut(data, points):
    edges = [0, *sorted(points), len(data["x"])]
    return [{name: column[a:b] for name, column in data.items()} for a, b in itertools.pairwise(edges)]


def squared(params, batch):
    error = batch["x"] @ params["w"] - batch["y"]
    return Sum(error.square().sum(), count=len(error))


def two_terms(params, batch):
    error = batch["x"] @ params["w"] - batch["y"]
    rare = Sum(error[batch["rare"]].abs().sum(), batch["rare"].sum())
    return Loss({"all": squared(params, batch), "rare": 0.3 * rare}, {"above": Sum((error > 0).sum(), len(error))})


def counts(params, batch):
    return {"all": len(batch["x"]), "rare": batch["rare"].sum()}


def start(optimizer=None, **options):
    return fstep.init({"w": torch.linspace(-1, 1, 4)}, optimizer or SGD(lr=0.1), **options)


@given(
    n=st.integers(1, 12),
    points=st.lists(st.integers(0, 12), max_size=6),
    seed=st.integers(0, 99),
    case=st.sampled_from([(squared, None), (two_terms, None), (two_terms, counts)]),
)
def test_any_split_gives_the_gradient_of_the_whole_batch(n, points, seed, case):
    data, w = rows(n, seed), start().params["w"].requires_grad_()
    error = data["x"] @ w - data["y"]
    expected = error.square().mean()
    if case[0] is two_terms and data["rare"].any():
        expected = expected + 0.3 * error[data["rare"]].abs().mean()
    (grad,) = torch.autograd.grad(expected, w)

    gradient = accumulate(case[0], measure=case[1]).gradient(start(), cut(data, [min(p, n) for p in points]))

    torch.testing.assert_close(gradient.grads["w"], grad)
    assert gradient.metrics["loss"] == pytest.approx(expected.item(), rel=1e-5)
    assert gradient.metrics["grad_norm"] == pytest.approx(grad.norm().item(), rel=1e-5)
    if case[0] is two_terms:
        assert gradient.metrics["above"] == pytest.approx((error > 0).double().mean().item())
        assert (gradient.metrics["loss/rare"] is None) == (not data["rare"].any())


@pytest.mark.parametrize(
    ("loss_fn", "measure", "calls"), [(squared, None, 3), (two_terms, counts, 3), (two_terms, None, 5)]
)
def test_only_unmeasured_terms_cost_extra_forwards(loss_fn, measure, calls):
    seen = []
    step = accumulate(lambda params, batch: seen.append(1) or loss_fn(params, batch), measure=measure)
    step(start(), cut(rows(9), [2, 5]))
    assert len(seen) == calls


def test_the_counting_pass_draws_what_the_gradient_pass_draws():
    def loss_fn(params, batch):
        return two_terms(params, batch | {"rare": torch.rand(len(batch["x"])) < 0.5})

    before = torch.get_rng_state()
    with pytest.warns(fstep.SplitWarning, match="global generator"):
        first, second = (accumulate(loss_fn)(start(), cut(rows(60), [20, 40]))[1] for _ in range(2))
    assert first == second
    assert torch.equal(torch.get_rng_state(), before)


def test_statistics_of_the_whole_step_reach_the_loss():
    def centred(params, batch, context):
        return squared(params, batch | {"y": batch["y"] - context.stats["y"].mean + context.extra["shift"]})

    data = rows(7)
    step = accumulate(centred, measure=lambda params, batch: {"y": Sum(batch["y"].sum(), len(batch["y"]))})
    _, metrics = step(start(extra={"shift": 2.0}), cut(data, [1, 3]))
    expected = (data["x"] @ start().params["w"] - (data["y"] - data["y"].mean() + 2)).square().mean()
    assert metrics["loss"] == pytest.approx(expected.item(), rel=1e-5)


@pytest.mark.parametrize(
    ("window", "reason"),
    [
        ([], "no targets"),
        ([rows(0), rows(0)], "no targets"),
        ([rows(2), rows(2) | {"y": torch.tensor([0.0, math.inf])}], "non-finite gradient"),
    ],
)
def test_a_window_that_cannot_teach_moves_only_the_cursor(window, reason):
    step = accumulate(squared)
    state, _ = step(start(AdamW(lr=0.1, weight_decay=0.5)), [rows(3)])
    after, metrics = step(state, window)
    assert (metrics["skipped"], metrics["loss"], metrics["grad_norm"]) == (reason, None, None)
    assert (after.step, after.updates, after.cursor) == (2, 1, fstep.Cursor(0, 2))
    torch.testing.assert_close((after.params, after.opt_state), (state.params, state.opt_state), rtol=0, atol=0)
    assert after.params["w"].data_ptr() != state.params["w"].data_ptr()


def test_bf16_gradients_are_added_in_fp32():
    state = fstep.init({"w": torch.ones(1, dtype=torch.bfloat16)}, SGD(lr=0.1))
    gradient = accumulate(lambda params, batch: Sum(params["w"].sum(), 1)).gradient(state, range(512))
    assert gradient.grads["w"].tolist() == [1.0]


def test_the_norm_of_a_large_gradient_keeps_its_digits():
    state = fstep.init({"w": torch.zeros(4096, 2048)}, SGD(lr=0.1))
    gradient = accumulate(lambda params, batch: Sum(params["w"].sum() * 0.1, 1)).gradient(state, [0])
    assert gradient.norm == pytest.approx(0.1 * math.sqrt(4096 * 2048), rel=1e-5)


def test_several_updates_in_a_step_are_each_normalized_by_their_own_counts():
    parts, w = cut(rows(7), [2]), start().params["w"]
    for part in parts:
        w = w - 0.1 * 2 * part["x"].T @ (part["x"] @ w - part["y"]) / len(part["y"])
    before = start()
    state, metrics = accumulate(squared).several(before, [[part] for part in parts])
    torch.testing.assert_close(state.params["w"], w)
    assert (state.step, state.updates, metrics["step"]) == (1, 2, 1)
    assert torch.equal(before.params["w"], start().params["w"])


def test_evaluation_has_no_key_and_the_same_reduction():
    def loss_fn(params, batch, context):
        return squared(params, batch | {"x": fstep.dropout(batch["x"], 0.5, context.key, batch["id"])})

    data = rows(9)
    expected = (data["x"] @ start().params["w"] - data["y"]).square().mean().item()
    assert accumulate(loss_fn).evaluate(start(), cut(data, [1])) == {"loss": pytest.approx(expected)}


@pytest.mark.parametrize(
    ("loss_fn", "measure", "message"),
    [
        (lambda p, b: p["w"].sum(), None, "Return Sum"),
        (lambda p, b: Sum(p["w"], 1), None, "must be scalars"),
        (lambda p, b: Sum(p["w"].abs().sum().item(), 1), None, "does not depend on params"),
        (lambda p, b: Loss({str(len(b["x"])): squared(p, b)}), None, "same names"),
        (lambda p, b: Loss({"a": squared(p, b)}, {"lr": Sum(1, 1)}), None, "another name"),
        (two_terms, lambda p, b: {"all": 1, "rare": b["rare"].sum()}, "'all' counted 5"),
    ],
)
def test_a_wrong_loss_function_is_told_what_to_return(loss_fn, measure, message):
    with pytest.raises((TypeError, ValueError), match=message):
        accumulate(loss_fn, measure=measure)(start(), cut(rows(5), [2]))


def test_a_bare_batch_is_not_taken_for_microbatches():
    with pytest.raises(TypeError, match=r"\[batch\]"):
        accumulate(squared)(start(), rows(3))


@pytest.mark.parametrize("window", [[1.0], [1.0, 3.0]])
def test_parameters_that_autograd_gives_one_gradient_are_each_divided_once(window):
    state = fstep.init({"a": torch.ones(4), "b": torch.ones(4)}, SGD(lr=0.1))
    step = accumulate(lambda p, x: Sum(((p["a"].view(2, 2) + p["b"].view(2, 2)) * torch.full((2, 2), x)).sum(), 4))
    expected = [sum(window) / len(window) / 4] * 4
    assert [grad.tolist() for grad in step.gradient(state, window).grads.values()] == [expected] * 2
