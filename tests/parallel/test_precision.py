"""A low precision rounds the matmuls, and nothing that is added up or that counts positions."""

import numpy as np
import pytest
import torch

import fstep
from fstep.data import Example, Tokens
from fstep.parallel import Mesh
from tests.families import assert_same_tensors, plain_model, ragged, save_model, target_logprobs


def mean_of_ones(count):
    state = fstep.init({"w": torch.ones(1, dtype=torch.bfloat16)}, fstep.optim.SGD(lr=0.1), mesh=Mesh())
    found = fstep.accumulate(lambda params, batch: fstep.Sum(params["w"].sum(), 1)).gradient(state, range(count))
    return found.grads["w"].tolist()


def test_ranks_add_and_reduce_bf16_gradients_in_fp32(groups):
    assert groups(2).call(mean_of_ones, 1027) == [[1.0], [1.0]]


def sharded_gradients(folder, counts):
    mesh = Mesh(shard=True)
    model, params = fstep.models.load(folder, mesh=mesh, precision="bf16")
    state, step = fstep.init(params, fstep.optim.SGD(0.1), mesh=mesh), fstep.accumulate(fstep.objectives.sft(model))
    found = [step.gradient(state, [model.batch(ragged()[:1])] * count).grads for count in counts]
    return [{name: mesh.whole(grad).numpy() for name, grad in grads.items()} for grads in found]


def test_a_long_sharded_window_in_bf16_loses_nothing_in_its_sum(groups, tmp_path):
    """The mean of equal microbatches is that of one. A running sum in bf16 would be off by about 1%."""
    few, many = groups(2).call(sharded_gradients, save_model(tmp_path, num_hidden_layers=1), (2, 38))[0]
    assert_same_tensors(*({name: torch.from_numpy(g) for name, g in grads.items()} for grads in (many, few)), 1e-5)


@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16])
def test_bf16_keeps_the_rotary_frequencies_exact_at_position_2000(stored, tmp_path):
    folder = save_model(tmp_path, dtype=stored, max_position_embeddings=4096, head_dim=16, num_hidden_layers=1)
    ids = torch.randint(3, 200, (2100,), generator=torch.Generator().manual_seed(0)).tolist()
    sequence, peer = Tokens(ids, [0] * 2000 + [1] * 100), plain_model(folder).requires_grad_(False)
    model, params = fstep.models.load(folder, precision="bf16")
    exact = target_logprobs(peer, sequence)
    peer.model.rotary_emb.to(torch.bfloat16)
    ours, rounded = model(params, model.batch([Example((sequence,))])).logprobs(), target_logprobs(peer, sequence)
    assert (ours - exact).norm() < 0.2 * (rounded - exact).norm()


def in_precision(folder, precision, shard, scale):
    mesh = Mesh(shard=shard)
    model, params = fstep.models.load(folder, mesh=mesh, precision=precision)
    state = fstep.init(params, fstep.optim.SGD(0.1), mesh=mesh, loss_scale=scale)
    found = fstep.accumulate(fstep.objectives.sft(model)).gradient(state, model.microbatches(ragged()))
    flat = torch.cat([mesh.whole(grad).flatten() for grad in found.grads.values()])
    return flat.numpy(), found.loss_scale and found.loss_scale.value


@pytest.mark.parametrize("shard", [False, True])
@pytest.mark.parametrize(("precision", "scale"), [("fp16", 2.0**20), ("fp8", None)])
def test_two_ranks_agree_with_one_and_lower_the_loss_scale_together(precision, scale, shard, groups, tmp_path):
    folder = save_model(tmp_path)
    (first, first_scale), (second, second_scale) = groups(2).call(in_precision, folder, precision, shard, scale)
    alone, exact = in_precision(folder, precision, False, scale)[0], in_precision(folder, "fp32", False, None)[0]
    assert (first == second).all() and first_scale == second_scale
    assert scale is None or first_scale < scale
    assert np.linalg.norm(first - alone) < np.linalg.norm(alone - exact) / 2
