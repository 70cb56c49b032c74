"""A kernel is used only once it has given the reference's outputs and gradients."""

import warnings

import pytest
import torch

from fstep.kernels import choice
from fstep.kernels.choice import Candidate, Op, Shapes

SHAPES = Shapes(torch.device("cpu"), torch.float32)


def right(x):
    return x * x


def wrong(x):
    return x * x + 0.1


def wrong_gradient(x):
    return x * x.detach()


def not_a_number(x):
    return x * x + torch.nan


def broken(x):
    raise RuntimeError("at 3:4:\n    some source\nout of resources: shared memory")


def square(*sources):
    sources = (source if ":" in source else f"{__name__}:{source}" for source in sources)
    candidates = (Candidate(source.partition(":")[2], source, "cpu", (torch.float32,)) for source in sources)
    return Op("squares", torch.square, lambda shapes: (shapes.random(5),), tuple(candidates))


@pytest.fixture(autouse=True)
def _no_earlier_choices(monkeypatch):
    monkeypatch.setattr(choice, "CHOICES", {})
    monkeypatch.setattr(choice, "_refused", set())


@pytest.mark.parametrize(
    ("source", "said"),
    [
        ("wrong", "off the reference"),
        ("wrong_gradient", "50% off the reference"),
        ("not_a_number", "off the reference"),
        ("broken", "is not used: out of resources: shared memory"),
        ("no_such_package.ops:kernel", "pip install no_such_package"),
        ("fla.absent:kernel", "extra named cuda. Install it: pip install liger-kernel fla-core"),
    ],
)
def test_a_bad_kernel_gives_one_line_and_the_next_is_used(source, said):
    op = square(source, "right")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert {choice.choose(op, SHAPES._replace(sizes=size)) for size in (1, 1, 2)} == {right}
    (line,) = (str(warning.message) for warning in caught)
    assert said in line and "\n" not in line
    assert choice.in_use(*SHAPES[:2]) == {"right": ["squares"]}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")])
def test_gradients_are_proved_whatever_mode_the_caller_is_in(mode):
    with mode(), pytest.warns(match="off the reference"):
        assert choice.choose(square("wrong_gradient"), SHAPES) is torch.square


def test_a_kernel_for_another_dtype_is_not_even_imported():
    with warnings.catch_warnings(action="error"):
        assert choice.fast(square("no_such_package:kernel"), SHAPES._replace(dtype=torch.bfloat16)) is None


def test_a_kernel_that_another_rank_refused_is_given_up():
    op = square("right")
    assert choice.choose(op, SHAPES) is right
    choice.agree(lambda own: [own, [[["squares", "right"]], {}]])
    assert choice.choose(op, SHAPES) is torch.square
