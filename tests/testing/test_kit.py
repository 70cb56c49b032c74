import itertools
import random

import pytest
import torch

from fstep import Loss, Sum, testing


@pytest.fixture(scope="module")
def tiny():
    return testing.tiny_model()


def right(nll, params, batch):
    return Sum(nll.sum(), len(nll))


def changes_a_parameter(nll, params, batch):
    params["model.norm.weight"].data.clamp_(max=1.0)
    return right(nll, params, batch)


CALLS = itertools.count()
FAULTS = {
    "mean of means": (lambda nll, p, b: Sum(nll.mean(), 1), "term 'planted' depends on the split.*mean of means"),
    "mean times examples": (
        lambda nll, p, b: Sum(nll.mean() * len(b.examples), len(b.examples)),
        "term 'planted' depends on the split.*mean of means",
    ),
    "counts the prompt too": (lambda nll, p, b: Sum(nll.sum(), len(b.paths)), "term 'planted'.*wrong mask"),
    "counts both sides": (
        lambda nll, p, b: Sum(nll[b.targets.sequence % 2 == 0].sum(), len(nll)),
        "term 'planted'.*wrong mask",
    ),
    "torch's RNG": (
        lambda nll, p, b: Sum((nll * torch.rand_like(nll)).sum(), len(nll)),
        "'planted'.*torch's global RNG",
    ),
    "Python's RNG": (lambda nll, p, b: Sum(nll.sum() * random.random(), len(nll)), "'planted'.*Python's global RNG"),
    "changed parameter": (changes_a_parameter, r"changed params\['model.norm.weight'\]"),
    "statistic": (
        lambda nll, p, b: Sum((nll - nll.mean()).square().sum(), len(nll)),
        "term 'planted' depends on the split.*statistic of the microbatch",
    ),
    "statistic in the gradient alone": (
        lambda nll, p, b: Sum(((nll - nll.detach()) * (nll.detach() - nll.detach().mean())).sum(), len(nll)),
        "gradient of the term 'planted' depends.*statistic",
    ),
    "hidden state": (lambda nll, p, b: Sum(nll.sum() * next(CALLS), len(nll)), "'planted' differs between two calls"),
    "NaN when empty": (lambda nll, p, b: Sum(nll.mean() * len(nll), len(nll)), "'planted' is nan / 0.0 on an empty"),
    "raises when empty": (lambda nll, p, b: Sum(nll.sum() + 0 * nll.max(), len(nll)), "empty microbatch raises"),
}


def with_term(model, term):
    def loss_fn(params, batch):
        nll = -model(params, batch).logprobs()
        return Loss({"sound": right(nll, params, batch), "planted": term(nll, params, batch)})

    return loss_fn


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_named_with_its_cause(fault, tiny):
    (model, params), (term, message) = tiny, FAULTS[fault]
    with pytest.raises(AssertionError, match=message):
        testing.check(with_term(model, term), params, testing.ragged_examples("pair"), model.batch)


@pytest.mark.parametrize("term", [right, lambda nll, p, b: Sum(nll.sum(), len(b.examples))])
def test_a_sound_function_passes(term, tiny):
    model, params = tiny
    assert testing.check(with_term(model, term), params, testing.ragged_examples("pair"), model.batch) is None


def test_state_outside_the_train_state_fails_to_resume(tiny):
    model, params = tiny
    with pytest.raises(AssertionError, match=r"loss/planted.*Keep it in extra"):
        testing.assert_resumes(
            with_term(model, FAULTS["hidden state"][0]), params, testing.ragged_examples(), model.batch
        )


def test_the_kit_serves_plain_tensors():
    rows = [torch.tensor(row) for row in ([1.0, 2.0], [-1.0], [3.0, -2.0, 5.0], [4.0])]
    arguments = {"w": torch.ones(())}, rows, lambda rows: torch.cat([torch.zeros(0), *rows])
    testing.check(lambda p, x: Sum((p["w"] * x[x > 0]).square().sum(), (x > 0).sum()), *arguments)
    with pytest.raises(AssertionError, match="wrong mask"):
        testing.check(lambda p, x: Sum((p["w"] * x[x > 0]).square().sum(), len(x)), *arguments)
