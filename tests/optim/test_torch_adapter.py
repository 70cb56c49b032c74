"""`optim.Torch` and `optim.Muon` against plain loops."""

import collections
import inspect
import random

import numpy as np
import pytest
import torch
from prodigyopt import Prodigy
from pytorch_optimizer import MADGRAD, SOAP, Lamb, Lion, Lookahead, ScheduleFreeAdamW

import fstep
from fstep import Sum, accumulate, optim
from fstep.core import update

X = torch.randn(32, 6, generator=torch.Generator().manual_seed(1))
CLASSES = [cls for _, cls in inspect.getmembers(torch.optim, inspect.isclass) if issubclass(cls, torch.optim.Optimizer)]
TORCHS = [cls for cls in CLASSES if cls.__name__ not in ("Optimizer", "LBFGS", "SparseAdam")]


def weights():
    generator = torch.Generator().manual_seed(0)
    return {name: torch.randn(shape, generator=generator) for name, shape in {"a": (6, 5), "b": (5, 2)}.items()}


def loss_fn(params, x):
    return Sum(((x @ params["a"]).tanh() @ params["b"] - x[:, :2]).square().sum(), len(x))


def assert_matches(ours, make, steps, folder):
    """With two groups and a schedule, and a save and a load after the first step and in the middle."""
    peer = {name: w.requires_grad_() for name, w in weights().items()}
    decay = 0.01 if ours.weight_decay else 0.0
    plain = make([{"params": [peer["a"]]}, {"params": [peer["b"]], "weight_decay": decay}])
    peak, schedule = ours.lr, optim.Linear(2 * steps)
    state = fstep.init(weights(), ours, schedule=schedule, groups=[optim.Group("b", weight_decay=decay)])
    for step in range(steps):
        plain.zero_grad()
        loss_fn(peer, X).mean.backward()
        for group in plain.param_groups:
            group["lr"] = peak * schedule(step)
        plain.step()
        earlier, (state, _) = state, accumulate(loss_fn, donate=step % 2)(state, [X])
        if step == 2:  # the earlier state is untouched, so it gives the same step again
            torch.testing.assert_close(accumulate(loss_fn)(earlier, [X])[0].params, state.params, rtol=0, atol=0)
        if step in (0, steps // 2):
            fstep.save(state, folder)
            state = fstep.load(folder, optimizer=ours if isinstance(ours, optim.Torch) else None)
    torch.testing.assert_close(state.params, peer, rtol=0, atol=0)
    assert loss_fn(peer, X).mean < loss_fn(weights(), X).mean


@pytest.mark.parametrize("cls", TORCHS)
def test_each_of_torchs_optimizers_matches_its_plain_loop(cls, tmp_path):
    assert_matches(optim.Torch(cls, 0.02), lambda groups: cls(groups, lr=0.02), 8, tmp_path)


@pytest.mark.parametrize(
    ("cls", "lr", "options"),
    [(Prodigy, 1.0, {}), (SOAP, 0.02, {}), (Lamb, 0.02, {"pre_norm": True}), (MADGRAD, 0.02, {}), (Lion, 0.01, {})],
)
def test_a_published_optimizer_matches_its_plain_loop(cls, lr, options, tmp_path, monkeypatch):
    monkeypatch.setitem(update._BUCKET_ELEMENTS, True, 1)  # it must still see all the params at once
    assert_matches(optim.Torch(cls, lr, **options), lambda groups: cls(groups, lr=lr, **options), 100, tmp_path)


@pytest.mark.parametrize("adjust", ["match_rms_adamw", "original"])
def test_muon_in_bf16_has_the_bits_of_torchs(adjust, tmp_path):
    ours = optim.Muon(0.02, 0.9, 0.1, adjust, precision="bf16")
    assert_matches(ours, lambda groups: torch.optim.Muon(groups, 0.02, 0.1, 0.9, adjust_lr_fn=adjust), 100, tmp_path)


class Scattered(torch.optim.Optimizer):
    """It keeps state in every place that it can, and replaces tensors where others write to them."""

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})
        self.all = [p for group in self.param_groups for p in group["params"]]
        self.anchors, self.calls = [p.detach().clone() for p in self.all], collections.defaultdict(int)

    def step(self):
        self.calls["steps"] += 1
        self.state["norm"] = self.state.get("norm", 1.0) + sum(float(p.grad.norm()) for p in self.all)
        for group in self.param_groups:
            group["boost"] = 1.1 * group.get("boost", 1.0)
        for p, anchor, group in zip(self.all, self.anchors, 2 * self.param_groups, strict=False):
            self.state[p] = {"sum": self.state[p].get("sum", 0) + p.grad}
            rate = group["lr"] * group["boost"] / self.state["norm"] / self.calls["steps"]
            p.data = p.data - rate * self.state[p]["sum"] + 0.01 * (anchor - p.data)


def test_state_in_the_groups_and_on_the_object_is_kept(tmp_path):
    assert_matches(optim.Torch(Scattered, 0.5), lambda groups: Scattered(groups, 0.5), 8, tmp_path)


class Late(torch.optim.SGD):
    """Its helper object changes only after the trial's few steps."""

    def __init__(self, params, lr):
        super().__init__(params, lr)
        self.steps, self.history = 0, collections.deque()

    def step(self):
        self.steps += 1
        self.history.extend([self.steps] * (self.steps > 8))
        super().step()


class Closed(torch.optim.SGD):
    def __init__(self, params, lr):
        super().__init__(params, lr)
        self.count = iter(range(1, 99)).__next__

    def step(self):
        for _ in range(self.count()):
            super().step()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (torch.optim.SparseAdam, "SparseAdam fails in a plain loop.*dense gradients"),
        (lambda params, lr: Lookahead(torch.optim.Adam(params, lr)), "cannot keep all the state of Lookahead"),
        (Late, "cannot keep all the state of Late: its 'history' changes"),
        (Closed, "cannot keep all the state of Closed.*does not match a plain loop"),
    ],
)
def test_an_optimizer_whose_state_cannot_be_kept_is_refused(make, message):
    with pytest.raises(fstep.InputError, match=message):
        state = fstep.init(weights(), optim.Torch(make, 0.01))
        for _ in range(10):
            state, _ = accumulate(loss_fn)(state, [X])


class Shaky(torch.optim.SGD):
    def step(self):
        for p in self.param_groups[0]["params"]:
            p.data += torch.rand(()) + random.random() + np.random.random()


def test_an_optimizer_that_draws_at_random_gives_each_step_its_own_draws_every_time():
    first, step = fstep.init({"w": torch.zeros(())}, optim.Torch(Shaky, 0.1)), accumulate(lambda p, _: Sum(p["w"], 1))
    second = step(first, [0])[0]
    assert step(first, [0])[0].params["w"] == second.params["w"] != step(second, [0])[0].params["w"] / 2


def test_an_optimizer_with_an_eval_mode_gets_a_warning():
    with pytest.warns(UserWarning, match="never calls ScheduleFreeAdamW.eval"):
        optim.Torch(ScheduleFreeAdamW, 0.01)


def test_a_group_has_its_own_optimizer_through_a_save_and_a_load(tmp_path):
    peer = {name: w.requires_grad_() for name, w in weights().items()}
    plain = [torch.optim.AdamW([peer["a"]], 0.1, weight_decay=0), torch.optim.RMSprop([peer["b"]], 0.03)]
    groups = [optim.Group("b", optimizer=optim.Torch(torch.optim.RMSprop, 0.03))]
    state = fstep.init(weights(), optim.AdamW(0.1), groups=groups)
    for _ in range(4):
        loss_fn(peer, X).mean.backward()
        for optimizer in plain:
            optimizer.step()
            optimizer.zero_grad()
        fstep.save(accumulate(loss_fn)(state, [X])[0], tmp_path)
        state = fstep.load(tmp_path, groups=groups)
    torch.testing.assert_close(state.params, peer)
    with pytest.raises(fstep.InputError, match=r"custom optimizer RMSprop.*groups="):
        fstep.load(tmp_path)
