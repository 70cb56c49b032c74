"""`model(params, batch)` is a pure function."""

import copy
import pickle
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import torch
from transformers import initialization

import fstep
from fstep.models import LoraConfig
from tests.cases import full
from tests.families import ragged, save_model
from tests.objectives.variants import moved


@pytest.fixture
def frequent_switches():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(interval)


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


def test_threads_take_turns_to_build_their_models(tmp_path, monkeypatch):
    """transformers turns tying off while it builds one, and then puts back what it found."""
    folder, own = save_model(tmp_path, "qwen2"), initialization.no_tie_weights
    inside, both, met = threading.Semaphore(1), threading.Event(), []

    @contextmanager
    def watched():
        if not (first := inside.acquire(blocking=False)):
            both.set()
        met.append(both.wait(0.3))
        with own():
            yield
        if first:
            inside.release()

    monkeypatch.setattr(initialization, "no_tie_weights", watched)
    with ThreadPoolExecutor(2) as threads:
        list(threads.map(fstep.models.load, [folder] * 2))
    assert len(met) >= 2 and not any(met)
