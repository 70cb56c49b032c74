"""An example that is over the budget runs in chunks, and gives what it gives whole."""

import attrs
import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import fstep
from fstep.data import Example, Tokens
from fstep.models import LoraConfig, probe
from fstep.models.layout import Chunked
from tests.cases import full
from tests.families import DROPOUT, FAMILIES, HYBRIDS, MIXTURES, assert_same_tensors, save_family, save_model
from tests.models.preferences import assert_same_step, fstep_step, pairs, plain_step
from tests.objectives.variants import gradient, moved


def quick(names, *chosen):
    return [name if name in chosen else full(name) for name in names]


def sft_gradient(model, params, budget):
    return gradient(model, params, fstep.objectives.sft(model), pairs(), budget)


def assert_same_in_chunks(model, params, budget=24):
    chunked, whole = sft_gradient(model, params, budget), sft_gradient(model, params, 1000)
    assert chunked.metrics == pytest.approx(whole.metrics, rel=1e-4)
    assert_same_tensors(chunked.grads, whole.grads, 1e-3)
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
    assert_same_in_chunks(model, moved(params, scale=0.1))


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
    assert not probe.obstacle(model, params)
    leaves = {name: param.requires_grad_() for name, param in params.items()}
    batch = model.batch([long_example(301)])
    model(leaves, batch)  # the kernels are chosen
    kept = {}

    def keep(x):
        kept[x.untyped_storage().data_ptr()] = x.numel() if x.is_floating_point() and 300 in x.shape else 0
        return x.detach()

    with Shapes() as seen:
        with torch.autograd.graph.saved_tensors_hooks(keep, lambda x: x):
            found = model(leaves, batch)
        loss = found.map(lambda logits, _: logits.sum(-1)).sum() if head == "map" else found.token_totals()["loss"]
        loss.backward()
    assert seen.most == 50
    assert sum(kept.values()) == 300 * (3 * 32 + 2 * 8)  # two layers and the last norm; the rotary angles


def test_a_model_that_fails_the_check_runs_whole_with_a_warning(monkeypatch):
    model, params = fstep.testing.tiny_model()
    attend = Chunked.attend
    monkeypatch.setattr(Chunked, "attend", lambda self, kernel, q, k, v: attend(self, kernel, q, k.detach(), v))
    with pytest.warns(match="runs whole, since this llama model fails the check in chunks .*gradient"):
        grads = sft_gradient(model, params, 24).grads
    assert_same_tensors(grads, sft_gradient(model, params, 1000).grads)


def test_without_chunks_a_long_example_keeps_its_bits():
    model, params = fstep.testing.tiny_model()
    whole = attrs.evolve(model, execution=attrs.evolve(model.execution, chunked=False))
    found, chunked, roomy = (
        each(params, model.microbatches([long_example(90)], budget)[0]).logprobs()
        for each, budget in ((whole, 20), (model, 20), (model, 100))
    )
    assert torch.equal(found, roomy)
    assert not torch.equal(chunked, roomy)
