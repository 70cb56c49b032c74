"""An example that is over the budget runs in chunks, and gives what it gives whole."""

import attrs
import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import fstep
from fstep.core.rng import Key
from fstep.data import Example, Tokens
from fstep.models import LoraConfig
from fstep.models import probe as splitting
from fstep.models.layout import Carry
from tests.families import DROPOUT, FAMILIES, HYBRIDS, MIXTURES, assert_same_tensors, save_family, save_model
from tests.models.preferences import assert_same_step, fstep_step, pairs, plain_step

full = pytest.mark.full


def quick(names, *chosen):
    return [pytest.param(name, marks=() if name in chosen else full) for name in names]


def sft_gradient(model, params, budget):
    state = fstep.init(params, fstep.optim.SGD(lr=0.1))
    gradient = fstep.accumulate(fstep.objectives.sft(model)).gradient(state, model.microbatches(pairs(), budget))
    return gradient.metrics, gradient.grads


def assert_same_in_chunks(model, params, budget=24):
    (metrics, grads), (whole_metrics, whole) = (sft_gradient(model, params, each) for each in (budget, 1000))
    assert metrics == pytest.approx(whole_metrics, rel=1e-4)
    assert_same_tensors(grads, whole, 1e-3)
    assert model.capabilities.splitting == [""]


@pytest.mark.parametrize("family", quick([*FAMILIES, *HYBRIDS], "gemma2", "qwen3_5", "gpt_oss", "gemma4"))
def test_dpo_in_chunks_is_the_plain_loops(family, tmp_path):
    folder = save_model(tmp_path, family) if family in FAMILIES else save_family(tmp_path, family)
    model, params = fstep.models.load(folder, router_balance=0.0)
    assert_same_step(fstep_step(model, params, 24), plain_step(folder))
    assert model.capabilities.splitting == [""]


@pytest.mark.parametrize("family", quick(MIXTURES, "qwen3_moe"))
def test_a_mixtures_balancing_term_trains_its_routers(family, tmp_path):
    model, params = fstep.models.load(save_model(tmp_path, family))
    assert model.info.router_balance
    assert_same_in_chunks(model, params)


def test_dropout_draws_the_same_masks(tmp_path):
    model, params = fstep.models.load(save_model(tmp_path, "gpt2", **DROPOUT), lora=LoraConfig(dropout=0.2))
    assert_same_in_chunks(
        model, {name: p + 0.1 * torch.randn(p.shape, generator=Key(0).generator()) for name, p in params.items()}
    )


class Shapes(TorchDispatchMode):
    """The most rows that a matmul or a norm's root was given."""

    def __init__(self):
        super().__init__()
        self.most = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.overloadpacket in (torch.ops.aten.mm, torch.ops.aten.addmm, torch.ops.aten.rsqrt):
            sizes = (size for x in args if isinstance(x, torch.Tensor) for size in x.shape)
            self.most = max(self.most, *(size for size in sizes if size != 259))  # the vocabulary
        return func(*args, **kwargs or {})


def long_example(length):
    return Example((Tokens(np.arange(length) % 200 + 3, np.ones(length)),))


@pytest.mark.parametrize("head", ["cross_entropy", "map"])
def test_nothing_but_attention_sees_more_than_the_budget_and_only_the_layers_inputs_are_kept(head):
    model, params = fstep.testing.tiny_model(microbatch_tokens=50)
    assert not splitting.obstacle(model, params)
    leaves, kept = {name: param.requires_grad_() for name, param in params.items()}, {}
    model(leaves, batch := model.batch([long_example(301)]))  # the kernels are chosen

    def keep(x):
        kept[x.untyped_storage().data_ptr()] = x.numel() if x.is_floating_point() and 300 in x.shape else 0
        return x.detach()

    with Shapes() as seen:
        with torch.autograd.graph.saved_tensors_hooks(keep, lambda x: x):
            found = model(leaves, batch)
        (
            found.map(lambda logits, _: logits.sum(-1)).sum() if head == "map" else found.token_totals()["loss"]
        ).backward()
    assert seen.most == 50
    assert sum(kept.values()) == 300 * (3 * 32 + 2 * 8)  # two layers and the last norm; the rotary angles


def test_a_model_that_fails_the_check_runs_whole_with_a_warning(monkeypatch):
    model, params = fstep.testing.tiny_model()
    attend = Carry.attend
    monkeypatch.setattr(Carry, "attend", lambda self, kernel, q, k, v: attend(self, kernel, q, k.detach(), v))
    with pytest.warns(match="runs whole, since this llama model fails the check in chunks .*gradient"):
        _, grads = sft_gradient(model, params, 24)
    assert_same_tensors(grads, sft_gradient(model, params, 1000)[1])


def test_without_chunks_a_long_example_keeps_its_bits():
    model, params = fstep.testing.tiny_model()
    whole = attrs.evolve(model, execution=attrs.evolve(model.execution, chunked=False))
    found, chunked, roomy = (
        each(params, model.microbatches([long_example(90)], budget)[0]).logprobs()
        for each, budget in ((whole, 20), (model, 20), (model, 100))
    )
    assert torch.equal(found, roomy)
    assert not torch.equal(chunked, roomy)
