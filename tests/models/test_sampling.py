"""Sampling, against transformers' `generate` and the softmax."""

from unittest import mock

import pytest
import torch

import fstep
from fstep import Key
from fstep.hf.quantized import Quantized
from fstep.models import Decoding, sample
from fstep.models.sampler import draw
from tests.families import FAMILIES, VOCABULARY, plain_model, ragged, save_model

PROMPTS = [example.sequences[0].ids.tolist() for example in ragged()[:5]]


@pytest.mark.parametrize("family", [*FAMILIES, "mixtral", "bloom"])
def test_greedy_sampling_matches_generate(family, tmp_path):
    peer, (model, params) = plain_model(save_model(tmp_path, family)), fstep.models.load(tmp_path)

    def generate(prompt, stop):
        ids = torch.tensor([prompt])
        options = {"do_sample": False, "eos_token_id": stop, "attention_mask": torch.ones_like(ids)}
        return peer.generate(ids, max_new_tokens=9, **options)[0, len(prompt) :].tolist()

    stop = generate(PROMPTS[0], 2)[2]  # so that the first sequence leaves the batch early
    expected = [[generate(prompt, stop)] * 2 for prompt in PROMPTS]
    assert sample(model, params, PROMPTS, 2, Decoding(9, temperature=0, stop={stop}), Key(0)) == expected


def test_tokens_do_not_depend_on_batching_or_the_path(tmp_path):
    folder, decoding = save_model(tmp_path, "gemma2"), Decoding(7, 0.8, top_k=50, top_p=0.9, stop=range(40))

    def run(seed=0, **options):
        return sample(*fstep.models.load(folder, **options), PROMPTS, 3, decoding, Key(seed))

    assert run() == run(sampling_gb=1e-9) == run(packed=False) != run(seed=1)
    assert len({len(tokens) for group in run() for tokens in group}) > 2
    assert run()[0] != run()[3]  # the same prompt twice
    assert all(len(set(map(tuple, group))) == 3 for group in run())


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({}, [8, 1, 4, 2, 1]),
        ({"temperature": 0.5}, [64, 1, 16, 4, 1]),
        ({"top_k": 2}, [8, 0, 4, 0, 0]),
        ({"top_p": 0.8}, [8, 0, 4, 2, 0]),
    ],
)
def test_frequencies_match_the_softmax(options, weights, monkeypatch):
    monkeypatch.setattr("fstep.kernels.draw.BLOCK", 2)
    logits, count = torch.tensor([8.0, 1, 4, 2, 1]).log(), 40_000
    drawn, _ = draw(logits.expand(count, -1), Decoding(1, **options), Key(0), torch.arange(count))
    expected = torch.tensor(weights) / sum(weights)
    error = (drawn.bincount(minlength=5) / count - expected).abs()
    assert (error <= 4 * (expected * (1 - expected) / count).sqrt()).all()


def test_a_prompt_is_run_once_and_finished_sequences_leave(tmp_path):
    model, params = fstep.models.load(save_model(tmp_path))
    sizes = []
    embedding = model.capabilities.packed.modules.model.get_input_embeddings()
    embedding.register_forward_pre_hook(lambda _, x: sizes.append(x[0].numel()))
    (group,) = sample(model, params, PROMPTS[:1], 6, Decoding(30, stop=range(100)), Key(0))
    assert sizes == [len(PROMPTS[0]), *(sum(len(t) > n for t in group) for n in range(1, max(map(len, group))))]


def rows_of_each_pass(model, params, prompts, samples):
    sizes = []
    embedding = model.capabilities.packed.modules.model.get_input_embeddings()
    with embedding.register_forward_pre_hook(lambda _, x: sizes.append(x[0].numel())):
        sample(model, params, prompts, samples, Decoding(400, stop=range(VOCABULARY // 2)), Key(0))
    return sizes


def test_all_samples_are_one_batch_where_their_cache_fits_whatever_the_training_budget(tmp_path):
    folder, prompts = save_model(tmp_path), [[3 + n, 4, 5] for n in range(32)]
    cache = 32 * 8 * 400 * 2 * 2 * 2 * 8 * 4  # samples x tokens x layers x (keys, values) x heads x width x bytes
    roomy, tight = (
        fstep.models.load(folder, microbatch_tokens=16, sampling_gb=share * cache / 1e9) for share in (2, 0.6)
    )
    assert rows_of_each_pass(*roomy, prompts, 8)[0] == 32 * 3
    assert 32 * 3 / 3 <= rows_of_each_pass(*tight, prompts, 8)[0] <= 0.6 * 32 * 3


@pytest.mark.parametrize(("gigabytes", "restored_for_each_token"), [(1.0, 0), (1e-9, 2 * 7)])
def test_quantized_weights_are_restored_once_where_they_fit(gigabytes, restored_for_each_token, tmp_path):
    options = {"lora": fstep.models.LoraConfig(), "quantize": "nf4", "sampling_gb": gigabytes}
    model, params = fstep.models.load(save_model(tmp_path), **options)
    counts = []
    for tokens in (2, 3):
        with mock.patch.object(Quantized, "restore", autospec=True, side_effect=Quantized.restore) as restore:
            sample(model, params, PROMPTS[:1], 1, Decoding(tokens), Key(0))
        counts.append(restore.call_count)
    assert counts[1] - counts[0] == restored_for_each_token
