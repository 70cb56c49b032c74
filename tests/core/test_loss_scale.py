"""Loss scaling, on a loss function of the user's own that computes in fp16."""

import pytest
import torch

import fstep
from fstep import Loss, Sum
from fstep.core import loss_scale

X = torch.tensor([1.0, 2.0, 3.0, 4.0])


def in_fp16(factor):
    """Its gradient is `factor` times the mean of x, and passes through fp16 at the size of `factor`."""
    return lambda params, x: Sum((params["w"].expand(len(x)).half().float() * factor * x).sum(), len(x))


def start(scale):
    return fstep.init({"w": torch.tensor(0.0)}, fstep.optim.SGD(lr=1.0), loss_scale=scale)


def test_a_gradient_below_fp16s_range_is_kept():
    step = fstep.accumulate(in_fp16(2.0**-30))
    assert step(start(None), [X])[0].params["w"] == 0
    assert step(start(1024), [X])[0].params["w"] == -2.5 * 2.0**-30


def test_several_terms_are_scaled_as_totals_whatever_their_counts():
    def two_terms(params, x):
        total = in_fp16(2.0**-20)(params, x).total
        return Loss({"a": Sum(total, 10**6 * len(x)), "b": Sum(total, 3 * 10**6 * len(x))})

    gradient = fstep.accumulate(two_terms).gradient(start(1024), X.split(3))
    assert gradient.grads["w"].item() == pytest.approx(2.5 * 2.0**-20 * (1 + 1 / 3) / 10**6, rel=2e-3)


def test_an_overflow_gives_the_update_that_a_lower_scale_would_have():
    step = fstep.accumulate(in_fp16(700.3))
    (high, metrics), (low, _) = (step(start(scale), X.split(2)) for scale in (1024, 16))
    assert (metrics["loss_scale"], high.updates) == (16, 1)  # 4 x 700.3 x 64 is over 65,504
    assert high.params["w"].equal(low.params["w"])
    assert high.loss_scale.value == 1024 / 4
    assert high.params["w"].item() == pytest.approx(-2.5 * 700.3, rel=1e-3)


def test_the_scale_doubles_after_steady_updates_and_resumes_with_its_count(tmp_path, monkeypatch):
    monkeypatch.setattr(loss_scale, "_DOUBLES_AFTER", 3)
    step, state, scales = fstep.accumulate(in_fp16(1.0)), start(4), []
    for _ in range(7):
        state, metrics = step(state, [X])
        scales.append(metrics["loss_scale"])
        fstep.save(state, tmp_path / "state")
        state = fstep.load(tmp_path / "state")
    assert scales == [4, 4, 4, 8, 8, 8, 16]


@pytest.mark.parametrize("total", [lambda w: w * torch.nan, lambda w: w.sqrt()], ids=["loss", "gradient"])
def test_what_no_scale_mends_is_skipped_and_leaves_the_scale(total):
    state, metrics = fstep.accumulate(lambda params, x: Sum(total(params["w"]), 1))(start(1024), [X])
    assert (metrics["skipped"], state.updates, state.loss_scale.value) == ("non-finite gradient", 0, 1024)


@pytest.mark.parametrize("scale", [0, -1, float("nan"), float("inf"), True, "auto"])
def test_a_scale_that_is_no_positive_number_is_refused(scale):
    with pytest.raises(ValueError, match="loss_scale"):
        start(scale)
