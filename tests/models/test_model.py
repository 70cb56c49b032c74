"""`model(params, batch)` is a pure function."""

import copy
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import fstep
from fstep.models import LoraConfig
from tests.cases import full
from tests.families import ragged, save_model


@pytest.fixture
def frequent_switches():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(interval)


def moved(params, seed):
    generator = torch.Generator().manual_seed(seed)
    return {name: value + 0.05 * torch.randn(value.shape, generator=generator) for name, value in params.items()}


@pytest.mark.usefixtures("frequent_switches")
@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {}),
        full("llama", {"lora": LoraConfig(dropout=0.2), "recompute": True}),
        full("gpt2", {"packed": False}),
    ],
)
def test_eighty_calls_from_two_threads_with_different_params_are_all_right(family, options, tmp_path):
    model, params = fstep.models.load(save_model(tmp_path, family), **options)
    cases = [(moved(params, seed), model.batch(ragged(seed)), fstep.Key(seed)) for seed in range(2)]

    def call(params, batch, key):
        leaves = {name: value.detach().requires_grad_() for name, value in params.items()}
        logprobs = model(leaves, batch, key=key).logprobs()
        return [logprobs, *torch.autograd.grad(logprobs.sum(), list(leaves.values()))]

    def right(case, expected):
        return sum(all(map(torch.equal, call(*case), expected)) for _ in range(40))

    alone = [call(*case) for case in cases]
    with ThreadPoolExecutor(2) as threads:
        assert sum(threads.map(right, cases, alone)) == 80


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_of_a_model_gives_the_same_result(duplicate, tmp_path):
    model, params = fstep.models.load(save_model(tmp_path))
    expected = model(params, model.batch(ragged())).logprobs()
    twin = duplicate(model)
    assert twin(params, twin.batch(ragged())).logprobs().equal(expected)
