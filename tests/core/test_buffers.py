"""A module's buffers are state."""

import copy
import warnings

import pytest
import torch
from torch import nn

import fstep
from fstep import Loss, Sum, accumulate, optim
from fstep.core.rng import seeded

pytestmark = pytest.mark.filterwarnings("ignore::fstep.SplitWarning")
X = torch.randn(20, 2, 5, 5, generator=torch.Generator().manual_seed(0)) + 1
IDS = list(torch.arange(20).split([3, 5, 4, 2, 6]))  # two ranks get three and two


class Counting(nn.Module):
    """It replaces a buffer, and has a constant one."""

    def __init__(self):
        super().__init__()
        self.register_buffer("rows", torch.tensor(0))
        self.register_buffer("floor", torch.tensor(-torch.inf))

    def forward(self, x):
        self.rows = self.rows + len(x) * self.training
        return x.maximum(self.floor)


def network(p=0.3):
    with seeded(fstep.Key(0)):
        first = nn.Conv2d(2, 4, 3, bias=False), nn.BatchNorm2d(4), nn.ReLU(), nn.Dropout2d(p), Counting()
        return nn.Sequential(*first, nn.Flatten(), nn.Linear(36, 3), nn.BatchNorm1d(3, momentum=None))


def prepared(module, **options):
    """Its loss has two terms and no measure, so each step also makes a pass that only counts."""
    params, call = fstep.functional(module)

    def loss_fn(params, ids, context):
        y = call(params, X[ids], key=context.key, ids=ids, buffers=context.extra["buffers"])
        return Loss({"fit": Sum((y - X[ids, 0, 0, :3]).square().sum(), len(y)), "small": Sum(y.abs().sum(), y.numel())})

    extra = {"buffers": dict(module.named_buffers())}
    return accumulate(loss_fn), fstep.init(params, optim.SGD(0.05), extra=extra, **options)


def test_buffers_move_once_a_microbatch_as_in_a_plain_loop_and_only_in_the_new_state():
    module = network(p=0.0)
    (step, first), peer = prepared(module), copy.deepcopy(module)
    second, _ = step(first, IDS)
    for ids in IDS:
        peer(X[ids])
    torch.testing.assert_close(second.extra["buffers"], dict(peer.named_buffers()))
    torch.testing.assert_close(first.extra["buffers"], dict(network().named_buffers()))
    torch.testing.assert_close(fstep.apply(first, step.gradient(first, IDS)).extra, second.extra, rtol=0, atol=0)


def test_evaluation_is_the_modules_eval_mode_and_changes_nothing():
    step, state = prepared(module := network())
    state, _ = step(state, IDS)
    before, peer = copy.deepcopy(state.extra), network().eval()
    peer.load_state_dict({**state.params, **state.extra["buffers"]})
    y = peer(X)
    expected = (y - X[:, 0, 0, :3]).square().sum(-1).mean() + y.abs().mean()
    assert step.evaluate(state, IDS)["loss"] == pytest.approx(expected.item(), rel=1e-5)
    torch.testing.assert_close(state.extra, before, rtol=0, atol=0)
    assert all(part.training for part in module.modules())


class Detector(nn.Module):
    """As torchvision's do, it returns its losses only in training mode."""

    def __init__(self, p):
        super().__init__()
        self.p, self.attention = p, nn.MultiheadAttention(5, 1, dropout=p, batch_first=True)

    def forward(self, x):
        x = nn.functional.dropout(self.attention(x, x, x)[0], self.p, self.training)
        x = nn.functional.scaled_dot_product_attention(x, x, x, dropout_p=self.p * self.training)
        x = nn.functional.scaled_dot_product_attention(x, x, x, None, self.p * self.training)
        return {"loss": x.square().sum()} if self.training else x


def test_in_evaluation_a_network_returns_what_it_does_in_training_but_with_no_dropout():
    (params, call), peer = fstep.functional(module := Detector(0.5)), Detector(0.0)
    peer.load_state_dict(module.state_dict())
    step = accumulate(lambda params, x: Sum(call(params, x)["loss"], 1))
    loss = step.evaluate(fstep.init(params, optim.SGD(0.1)), [X[:, 0]])["loss"]
    assert loss == pytest.approx(peer(X[:, 0])["loss"].item(), rel=1e-5)


def test_a_skipped_step_keeps_the_buffers():
    step, state = prepared(network())
    state = fstep.init({n: p * torch.nan for n, p in state.params.items()}, optim.SGD(0.1), extra=state.extra)
    after, metrics = step(state, IDS)
    assert metrics["skipped"]
    torch.testing.assert_close(after.extra, state.extra)


def test_buffers_outside_the_state_get_a_warning():
    params, call = fstep.functional(module := network())
    outside = copy.deepcopy(dict(module.named_buffers()))
    step = accumulate(lambda p, ids: Sum(call(p, X[ids], ids=ids, buffers=outside).sum(), len(ids)))
    with pytest.warns(UserWarning, match="buffers that are not in the state"):
        step(fstep.init(params, optim.SGD(0.1)), IDS)
    assert outside["1.num_batches_tracked"] == len(IDS)


def trained(folder=None):
    """With a folder, it evaluates, saves and loads after each step."""
    warnings.simplefilter("ignore", fstep.SplitWarning)
    mesh = fstep.parallel.Mesh()
    step, state = prepared(network(), mesh=mesh)
    for window in (IDS, IDS[:1], IDS[1:]):
        state, _ = step(state, window)
        if folder:
            step.evaluate(state, IDS)
            fstep.save(state, folder)
            state = fstep.load(folder, mesh=mesh)
    return {name: tensor.tolist() for name, tensor in {**state.params, **state.extra["buffers"]}.items()}


def test_two_ranks_have_one_processs_buffers_and_resume_bit_for_bit(groups, tmp_path):
    first, second = groups(2).call(trained)
    assert [first, second] == [first, first] == groups(2).call(trained, tmp_path / "checkpoint")
    shared, alone = ({name: torch.tensor(value) for name, value in side.items()} for side in (first, trained()))
    torch.testing.assert_close(shared, alone, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (nn.Dropout1d, (60, 9, 4)),
        (nn.Dropout2d, (60, 9, 2, 2)),
        (nn.Dropout3d, (60, 9, 2, 2, 2)),
        (nn.AlphaDropout, (60, 9, 4)),
        (nn.FeatureAlphaDropout, (60, 9, 4)),
    ],
)
def test_every_kind_of_dropout_is_keyed_gives_torchs_values_and_is_off_in_evaluation(layer, shape):
    _, call = fstep.functional(layer(0.25))
    x = torch.ones(shape)
    ids = torch.arange(60)
    keyed, plain = call({}, x, key=fstep.Key(0), ids=ids), layer(0.25)(x)
    torch.testing.assert_close(keyed.unique(), plain.unique())
    assert (keyed == keyed.min()).float().mean() == pytest.approx(0.25, abs=0.06)
    assert keyed.flatten(2).diff().any() == plain.flatten(2).diff().any()
    assert call({}, x[7:], key=fstep.Key(0), ids=ids[7:]).equal(keyed[7:])
    assert call({}, x, ids=ids).equal(x)
    step = accumulate(lambda params, x: Sum((call({}, x) - x).abs().sum(), 1))
    assert step.evaluate(fstep.init({"w": torch.ones(())}, optim.SGD(0.1)), [x])["loss"] == 0
