"""What looks right and is not gets a warning or an error."""

import warnings

import numpy as np
import pytest
import torch

import fstep
from fstep import Loss, Sum, accumulate, optim, testing

X = torch.arange(1.0, 9.0)


def start(**options):
    return fstep.init({"w": torch.tensor([1.0, 2.0])}, optim.SGD(1.0), **options)


def plain(params, x):
    return Sum(params["w"].square().sum() * x.sum(), len(x))


@pytest.mark.parametrize("make", [lambda: torch.nn.Linear(3, 1).weight, lambda: torch.ones(1, 3, requires_grad=True)])
def test_a_tensor_outside_params_that_gets_a_gradient_is_named(make):
    head = make()
    step = accumulate(lambda params, x: plain(params, x) * (head.sum() if x[0] > 1 else 1.0))
    with pytest.warns(UserWarning, match=r"shape \[1, 3\] gets a gradient but is not in params"):
        step(start(), X.split(4))


def test_so_is_a_head_that_the_loss_function_makes_anew_each_time():
    with pytest.warns(UserWarning, match="not in params"):
        accumulate(lambda params, x: plain(params, x) * torch.nn.Parameter(torch.ones(())))(start(), [X])


@pytest.mark.parametrize("copied", [True, False])
def test_the_input_of_a_gradient_penalty_gets_no_warning(copied):
    def loss_fn(params, x):
        x = (x.clone() if copied else x).requires_grad_()
        (slope,) = torch.autograd.grad((params["w"].sum() * x).square().sum(), x, create_graph=True)
        return Sum(slope.square().sum(), len(x))

    with warnings.catch_warnings(action="error"):
        accumulate(loss_fn)(start(), [X[:4].clone(), X[4:].clone()])


def test_a_term_without_a_gradient_is_named_unless_it_is_empty():
    def loss_fn(params, x):
        return Loss({"fit": plain(params, x), "idle": Sum(0.0, 0), "z": Sum(params["w"].detach().sum(), len(x))})

    with pytest.warns(UserWarning, match="The term 'z' has no gradient") as caught:
        accumulate(loss_fn)(start(), X.split(4))
    assert len(caught) == 1


@pytest.mark.parametrize(
    "edit",
    [
        lambda grads: grads["w"].mul_(100),
        lambda grads: grads["w"].data.mul_(100),
        lambda grads: grads.update(w=grads["w"] * 100),
        lambda grads: grads["w"].mul_(1e-3),
    ],
)
def test_an_edited_gradient_is_clipped_by_its_own_norm(edit):
    state = start(clip_norm=1.0)
    gradient = accumulate(plain).gradient(state, [X])
    edit(gradient.grads)
    expected = state.params["w"] - gradient.grads["w"] / gradient.grads["w"].norm().clamp(min=1)
    torch.testing.assert_close(fstep.apply(state, gradient).params["w"], expected)


def test_an_edit_decides_whether_a_gradient_is_finite():
    state, step = start(), accumulate(lambda params, x: Sum((params["w"] - 1).sqrt().sum(), 1))
    gradient = step.gradient(state, [X])
    assert fstep.apply(state, gradient).updates == 0
    gradient.grads["w"].nan_to_num_(posinf=0)
    assert fstep.apply(state, gradient).params["w"].tolist() == [1, 1.5]


def test_a_parameter_without_a_gradient_is_updated_as_if_it_were_zero():
    state = fstep.init({"w": torch.ones(2), "idle": torch.ones(())}, optim.AdamW(0.1, weight_decay=0.5))
    assert accumulate(plain)(state, [X])[0].params["idle"] == pytest.approx(0.95)


def with_own_rows():
    mesh = fstep.parallel.Mesh()
    model, params = testing.tiny_model(mesh=mesh)
    own, examples = X[mesh.rank :: 2], testing.ragged_examples()[mesh.rank :: 2]
    step, state = accumulate(lambda params, batch: plain(params, torch.as_tensor(batch["x"]))), start(mesh=mesh)
    sft, weights = accumulate(fstep.objectives.sft(model)), fstep.init(params, optim.SGD(0.1), mesh=mesh)
    for attempt in (
        lambda: step(state, [{"x": own}]),
        lambda: step.evaluate(state, [{"x": x} for x in own.split(2)]),
        lambda: step(state, [{"x": np.array(own.tolist())}]),
        lambda: step(state, [{"x": X}] * (2 + mesh.rank)),
        lambda: sft(weights, model.microbatches(examples)),
        lambda: sft(weights, [model.batch(examples)]),
    ):
        with pytest.raises(fstep.InputError, match=r"different microbatches.*DistributedSampler"):
            attempt()
    return step(state, [{"x": own} if rank == mesh.rank else None for rank in range(2)])[1]["loss"]


def test_ranks_that_pass_their_own_rows_get_an_error_whose_advice_works(groups):
    assert groups(2).call(with_own_rows) == [pytest.approx(5 * X.mean().item())] * 2
