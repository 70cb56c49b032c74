"""Rounding weights to 16 bits keeps a small update on average, and is the same for any piece of a tensor."""

import pytest
import torch

import fstep
from fstep.kernels.rounding import rounded
from tests.families import ragged, save_model

DTYPES = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


@DTYPES
def test_a_number_that_the_dtype_holds_stays(dtype):
    numbers = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)
    numbers = numbers[~numbers.isnan()]
    assert rounded(numbers.float(), dtype).equal(numbers)


@DTYPES
def test_any_other_becomes_one_of_its_two_neighbours(dtype):
    weight = normal(300, 500)
    nearest = weight.to(dtype)
    other = torch.nextafter(nearest, torch.where(weight > nearest, torch.inf, -torch.inf).to(dtype))
    result = rounded(weight, dtype)
    assert ((result == nearest) | (result == other)).all()


@DTYPES
def test_an_update_of_a_hundredth_of_a_gap_counts_on_average(dtype):
    start = normal(300, 500).to(dtype).float()
    update = normal(300, 500, seed=1).sign() * start * torch.finfo(dtype).eps / 100
    assert (start + update).to(dtype).equal(start.to(dtype))
    moved = rounded(start + update, dtype) - start
    assert (moved * update).sum() / update.square().sum() == pytest.approx(1, abs=0.15)


def test_a_piece_rounds_as_it_does_in_the_whole():
    weight = normal(300, 500)
    assert rounded(weight[7:, 3:40], torch.bfloat16).equal(rounded(weight, torch.bfloat16)[7:, 3:40])


@pytest.mark.parametrize(("family", "packed"), [("llama", True), ("llama", False), ("gpt2", True), ("mixtral", True)])
def test_a_models_matmuls_take_the_rounded_weights(family, packed, tmp_path):
    """Rounded to the nearest, the moved weights would be the starting ones."""
    model, params = fstep.models.load(save_model(tmp_path, family), precision="bf16", packed=packed)
    batch = model.batch(ragged())
    names = [name for name in params if params[name].ndim > 1 and (".mlp." in name or "attn" in name)]
    start = {name: params[name].bfloat16().float() for name in names if not name.endswith("mlp.gate.weight")}
    moved = {name: weight * (1 + 2**-10) for name, weight in start.items()}
    as_rounded = {name: rounded(weight, torch.bfloat16).float() for name, weight in moved.items()}
    before, after, wanted = (model(params | part, batch).logprobs() for part in (start, moved, as_rounded))
    assert after.equal(wanted)
    assert not after.equal(before)
