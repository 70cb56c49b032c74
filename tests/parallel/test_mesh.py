"""The library on several ranks. The functions without `test_` run on each rank."""

import collections
import time
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode

import fstep
from fstep import Loss, Sum
from fstep.data import Example, Tokens
from fstep.data.batch import balance, costs
from fstep.parallel import Mesh, collectives
from fstep.parallel.mesh import side_group
from tests.cases import full
from tests.families import assert_same_tensors, gradients, plain_model, plain_sft_loss, ragged, save_model

X = torch.arange(1.0, 11)


def loss_fn(params, x):
    """Each expert is used by one rank alone."""
    if not len(x):
        return Loss({"all": Sum(0.0, 0), "large": Sum(0.0, 0)})
    y = params["low" if x[0] < 2 else "high"] * x
    return Loss({"all": Sum(y.square().sum(), len(x)), "large": Sum(y[x > 7].sum(), (x > 7).sum())})


def one_step(sizes):
    # Each rank starts from other values, as with an unseeded module.
    params = {name: torch.tensor(1.0 + dist.get_rank()) for name in ("low", "high", "unused")}
    state = fstep.init(params, fstep.optim.SGD(lr=1.0), mesh=Mesh())
    state, metrics = fstep.accumulate(loss_fn)(state, X[: sum(sizes)].split(sizes) if sizes else [])
    return {name: 1 - p.item() for name, p in state.params.items()}, metrics


@pytest.mark.parametrize("sizes", [[1, 9], [1, 4, 5], [1], [0, 1, 0, 9]])
def test_a_users_own_step_has_one_gradient_on_every_rank(sizes, groups):
    rows = X[: sum(sizes)]
    high = 2 * rows[1:].square().sum() / len(rows) + (rows[7:].mean() if len(rows) > 7 else 0)
    first, second = groups(2).call(one_step, sizes)
    assert first == second
    assert first[0] == pytest.approx({"low": 2 / len(rows), "high": high.item(), "unused": 0})


def test_a_window_with_no_targets_is_skipped_on_every_rank(groups):
    for sizes in ([], [0]):
        assert [metrics["skipped"] for _, metrics in groups(2).call(one_step, sizes)] == ["no targets"] * 2


def raw_gradient(folder, layout, options):
    mesh = Mesh(**layout)
    model, params = fstep.models.load(folder, mesh=mesh, **options)
    state = fstep.init(params, fstep.optim.AdamW(0.1), mesh=mesh)
    step = fstep.accumulate(fstep.objectives.sft(model))
    gradient = step.gradient(state, model.microbatches(ragged(), 20))
    state = fstep.apply(state, gradient)
    tensors = [
        *state.params.values(),
        *gradient.grads.values(),
        *(slots["exp_avg"] for slots in state.opt_state.values()),
    ]
    storages = {(storage := mesh.split(t)[0].untyped_storage()).data_ptr(): storage.nbytes() for t in tensors}
    share = sum(storages.values()) / sum(4 * t.numel() for t in tensors)
    norms = [mesh.split(p)[0].tolist() for name, p in state.params.items() if "q_norm" in name]
    return {name: mesh.whole(grad).numpy() for name, grad in gradient.grads.items()}, gradient.norm, share, norms


@pytest.mark.parametrize(
    ("size", "layout", "most"),
    [
        (2, {"shard": True}, 0.501),
        pytest.param(4, {"shard": True}, 0.251, marks=pytest.mark.full),
        (2, {"tensor_parallel": 2}, 0.8),
    ],
)
def test_raw_gradients_are_the_plain_loops_and_the_state_is_split(size, layout, most, groups, tmp_path):
    peer = plain_model(save_model(tmp_path, "qwen3"))
    plain_sft_loss(peer, ragged()).backward()
    results = groups(size).call(raw_gradient, str(tmp_path), layout, {})
    for grads, norm, share, _ in results:
        assert_same_tensors({name: torch.from_numpy(grad) for name, grad in grads.items()}, gradients(peer))
        assert norm == pytest.approx(torch.nn.utils.get_total_norm(gradients(peer).values()).item(), rel=1e-5)
        assert share < most
    if "tensor_parallel" in layout:
        assert results[0][3] == results[1][3] != []


class Collectives(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = collections.Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if "c10d" in func.namespace:
            self.seen[next(kind for kind in ("allreduce", "allgather", "reduce_scatter") if kind in str(func))] += 1
        return func(*args, **kwargs or {})


def count_collectives(folder, layout, microbatches):
    mesh = Mesh(**layout)
    model, params = fstep.models.load(folder, mesh=mesh)
    state, batches = fstep.init(params, fstep.optim.SGD(0.1), mesh=mesh), [model.batch(ragged())] * microbatches
    with Collectives() as watch:
        fstep.accumulate(fstep.objectives.sft(model))(state, batches)
    return dict(watch.seen)


def test_collectives_are_few_and_fixed(groups, tmp_path):
    def count(microbatches, **layout):
        return groups(2).call(count_collectives, folder, layout, microbatches)[0]

    folder = save_model(tmp_path, num_hidden_layers=3)
    assert count(2) == count(8) == {"allreduce": 3}  # the counts, the gradients' one bucket, the sums
    # Each layer is gathered for forward and for backward; the embedding and the head, once.
    assert count(2, shard=True) == {"allreduce": 2, "allgather": 2 * 3 + 1, "reduce_scatter": 3 + 1}
    assert count(1, tensor_parallel=2) == {"allreduce": 3 + 4 * 3}


def most_layers_held(folder, options):
    mesh, gathered, most, wait = Mesh(shard=True), [], [0], collectives.Gathering.wait

    def watched(self):
        wholes = wait(self)
        gathered.append([StorageWeakRef(whole.untyped_storage()) for whole in wholes if whole.ndim == 2])
        most[0] = max(most[0], sum(not all(ref.expired() for ref in group) for group in gathered))
        return wholes

    model, params = fstep.models.load(folder, mesh=mesh, **options)
    state = fstep.init(params, fstep.optim.SGD(0.1), mesh=mesh)
    with mock.patch.object(collectives.Gathering, "wait", watched):
        fstep.accumulate(fstep.objectives.sft(model))(state, model.microbatches(ragged(), 20))
    return most[0]


@pytest.mark.parametrize("options", [{}, full({"recompute": True}), full({"lora": fstep.models.LoraConfig()})])
def test_a_sharded_rank_holds_the_root_and_one_layer_at_a_time(options, groups, tmp_path):
    assert groups(2).call(most_layers_held, save_model(tmp_path, num_hidden_layers=6), options) == [2, 2]


def enter_beside_a_slow_rank(folder):
    mesh, connect = Mesh(), dist.new_group

    def slowly(**options):
        group = connect(**options)
        time.sleep(0.5 * mesh.rank)
        (folder / f"connected-{mesh.rank}").touch()
        return group

    with mock.patch.object(dist, "new_group", slowly), side_group(mesh):
        return len(list(folder.glob("connected-*")))


def test_no_rank_can_close_the_writers_group_while_another_connects(groups, tmp_path):
    assert groups(2).call(enter_beside_a_slow_rank, tmp_path) == [2, 2]


def test_ranks_are_balanced_by_cost_with_attention():
    examples = [Example((Tokens([1] * n, [1] * n),)) for n in (100, 400, 100, 100, 100, 100, 100, 100)]
    # At width 4, one sequence of 400 costs more than seven of 100. By tokens alone it would get company.
    assert sorted(len(part) for part in balance(costs(examples, 4), 2)) == [1, 7]
    parts = balance(costs(examples, 10**6), 2)
    assert sorted(sum(len(examples[i].sequences[0]) for i in part) for part in parts) == [500, 600]


def waits_for_a_busy_rank():
    mesh, world = Mesh(), dist.group.WORLD._get_backend(torch.device("cpu"))
    mesh.barrier()
    world._set_default_timeout(timedelta(seconds=0.5))
    try:
        return mesh.group.from_first_rank(lambda: time.sleep(2) or "a tool's answer")
    finally:
        world._set_default_timeout(timedelta(seconds=120))


def test_ranks_wait_for_tools_beyond_the_timeout_of_their_collectives(groups):
    assert groups(2).call(waits_for_a_busy_rank) == ["a tool's answer"] * 2


def sample_own_prompts(folder):
    model, params = fstep.models.load(folder, mesh=Mesh())
    with pytest.raises(fstep.InputError) as raised:
        fstep.models.sample(model, params, [[5 + dist.get_rank()], [7]], 1, fstep.models.Decoding(2), fstep.Key(0))
    return str(raised.value)


@pytest.mark.full
def test_ranks_that_sample_different_prompts_are_told_so(groups, tmp_path):
    assert all("different prompts" in said for said in groups(2).call(sample_own_prompts, save_model(tmp_path)))
