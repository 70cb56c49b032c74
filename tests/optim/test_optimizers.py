import math

import pytest
import torch

import fstep
from fstep import Sum, accumulate, optim


def weights():
    generator = torch.Generator().manual_seed(0)
    # The transpose would trip the fused kernels if it, or its gradient, reached them as it is.
    return {"a.weight": torch.randn(5, 3, generator=generator).T, "a.bias": torch.randn(3, generator=generator)}


def loss_fn(params, seed):
    x = torch.randn(6, 5, generator=torch.Generator().manual_seed(seed))
    return Sum((x @ params["a.weight"].T + params["a.bias"]).square().sum(), 6)


@pytest.mark.parametrize("clip_norm", [0, 0.5])
@pytest.mark.parametrize(
    ("ours", "cls", "options"),
    [
        (optim.AdamW(0.1, (0.8, 0.9), 1e-3, 0.2), torch.optim.AdamW, {"betas": (0.8, 0.9), "eps": 1e-3}),
        (optim.SGD(0.1, weight_decay=0.2), torch.optim.SGD, {}),
        (optim.SGD(0.1, 0.9, 0.2), torch.optim.SGD, {"momentum": 0.9}),
        (optim.Torch(torch.optim.RMSprop, 0.1, weight_decay=0.2), torch.optim.RMSprop, {}),
        (optim.Torch(torch.optim.Adagrad, 0.1, weight_decay=0.2), torch.optim.Adagrad, {}),
        (optim.Torch(torch.optim.NAdam, 0.1, weight_decay=0.2), torch.optim.NAdam, {}),
    ],
)
def test_updates_match_torch_with_groups_schedule_and_clipping(ours, cls, options, clip_norm, tmp_path):
    peer = {name: w.clone().requires_grad_() for name, w in weights().items()}
    groups = [{"params": [peer["a.weight"]]}, {"params": [peer["a.bias"]], "lr": 0.03, "weight_decay": 0.0}]
    optimizer = cls(groups, lr=0.1, weight_decay=0.2, **options)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / 8)
    state = fstep.init(
        weights(), ours, schedule=optim.Linear(8), groups=[optim.Group("*.bias", 0.03, 0.0)], clip_norm=clip_norm
    )
    for seed in range(5):
        optimizer.zero_grad()
        (loss_fn(peer, seed).total / 6).backward()
        norm = torch.nn.utils.clip_grad_norm_(peer.values(), clip_norm or math.inf)
        state, metrics = accumulate(loss_fn, donate=bool(seed % 2))(state, [seed])
        assert (metrics["grad_norm"], metrics["lr"]) == pytest.approx((norm.item(), scheduler.get_last_lr()[0]), 1e-5)
        optimizer.step()
        scheduler.step()
        fstep.save(state, tmp_path)
        state = fstep.load(tmp_path, optimizer=ours if isinstance(ours, optim.Torch) else None)
    torch.testing.assert_close(state.params, peer)


def test_a_frozen_group_has_no_gradient_no_moments_and_no_decay():
    state = fstep.init(weights(), optim.AdamW(0.1, weight_decay=0.5), groups=[optim.Group("*.bias", frozen=True)])
    assert list(accumulate(loss_fn).gradient(state, [0]).grads) == list(state.opt_state) == ["a.weight"]
    state, _ = accumulate(loss_fn)(state, [0])
    assert torch.equal(state.params["a.bias"], weights()["a.bias"])


@pytest.mark.parametrize(
    ("groups", "message"),
    [([optim.Group("bias")], "'bias' matches no parameter"), ([optim.Group("*", frozen=True)], "no parameter left")],
)
def test_groups_that_cannot_be_meant_are_refused(groups, message):
    with pytest.raises(fstep.InputError, match=message):
        fstep.init(weights(), optim.SGD(0.1), groups=groups)


def test_schedules_follow_their_formulas():
    assert [optim.Constant(warmup_steps=2)(step) for step in range(4)] == [0.5, 1, 1, 1]
    assert [optim.Linear(6, warmup_steps=2)(step) for step in range(8)] == [0.5, 1, 1, 0.75, 0.5, 0.25, 0, 0]
    assert [optim.Cosine(3, final=0.2)(step) for step in range(5)] == pytest.approx([1, 0.8, 0.4, 0.2, 0.2])


def test_a_custom_optimizer_needs_only_the_protocol():
    class Sign:
        lr, weight_decay = 0.25, 0.0

        def init(self, param):
            return {"calls": 0}

        def update(self, params, grads, slots, lr, weight_decay):
            for param, grad, slot in zip(params, grads, slots, strict=True):
                param -= lr * grad.sign()
                slot["calls"] += 1

    before = fstep.init({"w": torch.tensor([1.0, -1.0])}, Sign())
    after, _ = accumulate(lambda params, batch: Sum(params["w"].square().sum(), 1))(before, [0])
    assert (after.params["w"].tolist(), after.opt_state) == ([0.75, -0.75], {"w": {"calls": 1}})
    assert (before.params["w"].tolist(), before.opt_state) == ([1, -1], {"w": {"calls": 0}})


def test_an_optimizer_that_needs_a_closure_is_refused():
    with pytest.raises(ValueError, match="evaluates the loss itself"):
        optim.Torch(torch.optim.LBFGS, lr=1.0)


def test_bf16_moments_follow_fp32_ones_through_a_long_slow_decay():
    """After the gradients shrink, v falls by 0.1% a step. Rounded to nearest, it would never move."""
    generator = torch.Generator().manual_seed(0)
    optimizer, param = fstep.optim.AdamW(1e-3, moments="bf16"), torch.zeros(200)
    slots, peer = optimizer.init(param), torch.zeros(200, requires_grad=True)
    plain = torch.optim.AdamW([peer], 1e-3, weight_decay=0)
    for step in range(2000):
        peer.grad = (torch.randn(200, generator=generator) + 0.3) * (1 if step < 300 else 0.1)
        optimizer.update([param], [peer.grad], [slots], 1e-3, 0.0)
        plain.step()
    assert slots["exp_avg"].dtype == slots["exp_avg_sq"].dtype == torch.bfloat16
    torch.testing.assert_close(slots["exp_avg_sq"].float(), plain.state[peer]["exp_avg_sq"], rtol=0.1, atol=0)
    assert (param - peer).norm() < 0.02 * peer.norm()
