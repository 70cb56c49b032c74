"""Adam's moments in a byte each."""

import pytest
import torch

import fstep
from fstep.optim import optimizers
from tests.runs import assert_same_run, exported, make_config, train


def adam(gradients):
    """The weights under 8-bit moments and under torch's AdamW, and the states of both."""
    ours, optimizer = torch.zeros_like(gradients[0]), fstep.optim.AdamW(1e-3, moments="8bit")
    theirs, slots = torch.zeros_like(ours), optimizer.init(ours)
    peer = torch.optim.AdamW([theirs], 1e-3, weight_decay=0)
    for gradient in gradients:
        optimizer.update([ours], [gradient], [slots], 1e-3, 0.0)
        theirs.grad = gradient
        peer.step()
    return ours, theirs, slots, peer.state[theirs]


def test_the_weights_follow_fp32_adam_at_every_scale_of_gradient():
    noise = torch.randn(400, 9, 200, generator=torch.Generator().manual_seed(0))
    ours, theirs, slots, _ = adam((noise + 0.2) * torch.logspace(-7, 1, 9)[:, None])
    assert ((ours - theirs).norm(dim=1) / theirs.norm(dim=1)).max() < 0.12
    assert ((ours * theirs).sum(1) / theirs.square().sum(1)).tolist() == pytest.approx([1] * 9, abs=0.02)
    assert slots["exp_avg"].nbytes + slots["exp_avg_sq"].nbytes == 2 * ours.numel()


def test_a_slow_decay_is_kept_and_a_weight_without_a_gradient_stays():
    start = torch.cat([torch.linspace(0.5, 2, 500), torch.zeros(1)])
    ours, _, slots, peer = adam([start] * 100 + [start * 0] * 700)
    _, square = optimizers.load_8bit(slots, (0.9, 0.999))
    assert (square / peer["exp_avg_sq"])[:-1].log().mean().abs() < 0.1
    assert ours[-1] == 0


def test_a_run_resumes_bit_for_bit_and_in_another_layout(groups, tmp_path):
    arguments = make_config(tmp_path), "optimizer.moments=8bit", "train.steps=4", "optimizer.lr=1e-3"
    train(*arguments, f"output={tmp_path / 'unbroken'}")
    for name in ("run", "moved"):
        train(*arguments, f"output={tmp_path / name}", "--stop-after=2")
    train(*arguments)
    assert_same_run(tmp_path / "run", tmp_path / "unbroken")
    groups(2).train(*arguments, f"output={tmp_path / 'moved'}", "execution.shard=true")
    moved, expected = exported(tmp_path / "moved"), exported(tmp_path / "run")
    assert sum((moved[name] - weight).abs().mean() for name, weight in expected.items()) / len(moved) < 1e-6
