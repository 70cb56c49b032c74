"""The embedding's gradient, and its dtype where it is frozen."""

import pytest
import torch

import fstep
from fstep.data import Example, Tokens
from tests.families import assert_same_tensors, gradients, plain_model, plain_sft_loss, ragged, save_model


@pytest.mark.parametrize("tied", [False, True])
def test_an_embedding_adds_its_rows_to_the_sum_and_leaves_out_the_padding(tied, tmp_path):
    folder = save_model(tmp_path, tie_word_embeddings=tied)
    model, params = fstep.models.load(folder)
    examples = [Example((Tokens([5, 0, 5, n, 7], [0, 1, 1, 1, 1]),)) for n in (8, 9)]
    state = fstep.init(params, fstep.optim.SGD(0.1))
    gradient = fstep.accumulate(fstep.objectives.sft(model)).gradient(state, [model.batch([e]) for e in examples])
    plain = plain_model(folder)
    plain_sft_loss(plain, examples).backward()
    assert_same_tensors(gradient.grads, gradients(plain))


@pytest.mark.parametrize("packed", [True, False])
def test_a_frozen_embedding_stays_in_bf16_and_gives_the_same_bits(packed, tmp_path):
    folder = save_model(tmp_path, dtype=torch.bfloat16, tie_word_embeddings=True)
    whole, params = fstep.models.load(folder, precision="bf16", packed=packed)
    model, rest = fstep.models.load(folder, precision="bf16", packed=packed, freeze=["*embed*"])
    assert [weight.dtype for weight in model.frozen.values()] == [torch.bfloat16]
    assert model(rest, model.batch(ragged())).logprobs().equal(whole(params, whole.batch(ragged())).logprobs())
