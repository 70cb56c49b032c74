import pytest
import torch

import fstep
from fstep import Key
from fstep.models import Decoding, sample
from fstep.models.sampling.decoding import draw
from tests.families import FAMILIES, plain_model, ragged, save_model

PROMPTS = [example.sequences[0].ids.tolist() for example in ragged()[:5]]


@pytest.mark.parametrize("family", [*FAMILIES, "mixtral", "bloom"])
def test_greedy_sampling_matches_generate(family, tmp_path):
    peer, (model, params) = plain_model(save_model(tmp_path, family)), fstep.models.load(tmp_path)

    def generate(prompt, stop):
        ids = torch.tensor([prompt])
        options = {
            "max_new_tokens": 9,
            "do_sample": False,
            "eos_token_id": stop,
            "attention_mask": torch.ones_like(ids),
        }
        return peer.generate(ids, **options)[0, len(prompt) :].tolist()

    stop = generate(PROMPTS[0], 2)[2]  # so that the first sequence leaves the batch early
    expected = [[generate(prompt, stop)] * 2 for prompt in PROMPTS]
    assert sample(model, params, PROMPTS, 2, Decoding(9, temperature=0, stop={stop}), Key(0)) == expected


def test_tokens_do_not_depend_on_batching_or_the_path(tmp_path):
    folder, decoding = save_model(tmp_path, "gemma2"), Decoding(7, 0.8, top_k=50, top_p=0.9, stop=range(40))

    def run(seed=0, **options):
        return sample(*fstep.models.load(folder, **options), PROMPTS, 3, decoding, Key(seed))

    assert run() == run(microbatch_tokens=1) == run(packed=False) != run(seed=1)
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
    monkeypatch.setattr("fstep.models.sampling.decoding._BLOCK", 2)
    logits, count = torch.tensor([8.0, 1, 4, 2, 1]).log(), 40_000
    drawn = draw(logits.expand(count, -1), Decoding(1, **options), Key(0), torch.arange(count))
    expected = torch.tensor(weights) / sum(weights)
    error = (drawn.bincount(minlength=5) / count - expected).abs()
    assert (error <= 4 * (expected * (1 - expected) / count).sqrt()).all()


def test_a_prompt_is_run_once_and_finished_sequences_leave(tmp_path):
    model, params = fstep.models.load(save_model(tmp_path))
    sizes = []
    model.capabilities.packed.modules.model.get_input_embeddings().register_forward_pre_hook(
        lambda _, x: sizes.append(x[0].numel())
    )
    (group,) = sample(model, params, PROMPTS[:1], 6, Decoding(30, stop=range(100)), Key(0))
    assert sizes == [len(PROMPTS[0]), *(sum(len(t) > n for t in group) for n in range(1, max(map(len, group))))]
