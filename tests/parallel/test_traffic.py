"""What the ranks send each other, and when. The functions without `test_` run on each rank."""

import warnings
from unittest import mock

import torch
import torch.distributed as dist

import fstep
from fstep.kernels import choice
from fstep.models import Decoding, decoding
from fstep.parallel import Mesh, collectives
from tests.families import ragged, save_model


def replicated_events():
    events, reduce = [], dist.all_reduce

    def loss_fn(params, x):
        for name in "abc":
            (x := x * params[name]).register_hook(lambda _, name=name: events.append(name))
        return fstep.Sum(x.sum(), 1)

    def sending(tensor, **options):
        events.extend(["sent"] if options.get("async_op") else [])
        return reduce(tensor, **options)

    state = fstep.init(dict.fromkeys("abc", torch.full((2,), 2.0)), fstep.optim.SGD(0.1), mesh=Mesh())
    with mock.patch.object(collectives, "BUCKET_BYTES", 8), mock.patch.object(dist, "all_reduce", sending):
        gradient = fstep.accumulate(loss_fn).gradient(state, torch.arange(4.0).split(1))
    return events, [grad.tolist() for grad in gradient.grads.values()]


def test_gradients_are_sent_while_the_last_backward_still_runs(groups):
    events = ["c", "b", "a", "c", "sent", "b", "sent", "a", "sent"]
    assert groups(2).call(replicated_events) == [(events, [[4 * 1.5] * 2] * 3)] * 2


def overlapping_views():
    def loss_fn(params, x):
        return fstep.Sum(((params["a"].view(2, 2) + params["b"].view(2, 2)) * x).sum(), 1)

    state = fstep.init({name: torch.ones(4) for name in "ab"}, fstep.optim.SGD(0.1), mesh=Mesh())
    with mock.patch.object(collectives, "BUCKET_BYTES", 8):
        gradient = fstep.accumulate(loss_fn).gradient(state, [torch.full((2, 2), 1.0), torch.full((2, 2), 3.0)])
    return [grad.tolist() for grad in gradient.grads.values()]


def test_two_leaves_that_get_views_of_one_gradient_are_each_reduced_once(groups):
    assert groups(2).call(overlapping_views) == [[[2.0] * 4] * 2] * 2


def sharded_events(folder, precision):
    mesh, events, gathered = Mesh(shard=True), [], []
    model, params = fstep.models.load(folder, mesh=mesh, precision=precision)
    scatter, gather = collectives.reduce_scatter, collectives.all_gather

    def scattering(to, rows, **options):
        work, number = scatter(to, rows, **options), sum(event[0] == "sent" for event in events)
        events.append(("sent", number, str(rows.dtype)))
        return mock.Mock(wait=lambda: (events.append(("arrived", number)), work.wait()))

    def gathering(to, piece, **options):
        gathered.append(piece.nbytes)
        return gather(to, piece, **options)

    state, batches = fstep.init(params, fstep.optim.SGD(0.1), mesh=mesh), [model.batch(ragged())] * 2
    with mock.patch.multiple(collectives, reduce_scatter=scattering, all_gather=gathering):
        fstep.accumulate(fstep.objectives.sft(model)).gradient(state, batches)
    return events, gathered[1]


def test_layers_are_gathered_in_bf16_and_their_fp32_gradients_travel_during_the_next_backward(groups, tmp_path):
    folder = save_model(tmp_path, num_hidden_layers=2)
    events, bf16_bytes = groups(2).call(sharded_events, folder, "bf16")[0]
    _, fp32_bytes = groups(2).call(sharded_events, folder, "fp32")[0]
    assert events.index(("sent", 1, "torch.float32")) < events.index(("arrived", 0))
    assert 0.5 < bf16_bytes / fp32_bytes < 0.51  # the norms' weights stay fp32


def sampled(folder, memory):
    model, params = fstep.models.load(folder, mesh=Mesh(shard=True), sampling_gb=1)
    counts = []
    for tokens in (2, 6):
        with (
            mock.patch.object(collectives, "all_gather", wraps=collectives.all_gather) as gathers,
            mock.patch.object(decoding, "device_memory", return_value=memory),
        ):
            samples = fstep.models.sample(model, params, [[4, 5], [6], [7]], 2, Decoding(tokens), fstep.Key(0))
        counts.append(gathers.call_count)
    return samples, counts[1] - counts[0]


def test_sampling_gathers_the_weights_once_where_they_fit(groups, tmp_path):
    model, params = fstep.models.load(folder := save_model(tmp_path, num_hidden_layers=2))
    alone = fstep.models.sample(model, params, [[4, 5], [6], [7]], 2, Decoding(6), fstep.Key(0))
    assert groups(2).call(sampled, folder, 10**9) == [(alone, 0)] * 2
    assert groups(2).call(sampled, folder, 10) == [(alone, 4 * 2)] * 2


def kernels_after_loading(folder):
    broken = mock.Mock(side_effect=RuntimeError("no")) if dist.get_rank() else None
    with mock.patch.multiple(choice, CHOICES={}, _refused=set()), warnings.catch_warnings(action="ignore"):
        with mock.patch("fstep.kernels.cpu.elementwise._RmsNorm.apply", broken) if broken else mock.patch.dict({}):
            fstep.models.load(folder, mesh=Mesh())
        return choice.in_use(torch.device("cpu"), torch.float32)


def test_a_kernel_that_fails_on_one_rank_is_used_on_none(groups, tmp_path):
    others = ["attention", "gate", "head", "linear", "matmul", "rotary"]
    assert groups(2).call(kernels_after_loading, save_model(tmp_path)) == [{"fstep": others}] * 2
