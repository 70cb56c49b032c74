import functools
import warnings

import pytest
import torch
from torch import nn

import fstep
from fstep import Key, Sum, accumulate


@pytest.mark.parametrize("p", [0.1, 0.5, 0.9])
def test_dropout_keeps_the_right_share_with_no_pattern(p):
    x = torch.ones(400, 500)
    first, second = (fstep.dropout(x, p, Key(0).fold(site), torch.arange(400)) for site in "ab")
    assert first.unique().tolist() == pytest.approx([0, 1 / (1 - p)])
    assert first.mean().item() == pytest.approx(1, abs=0.03)
    for a, b in (
        (first, second),
        (first[1:], first[:-1]),
        (first[:, 1:], first[:, :-1]),
        (first[:, :400], first[:, :400].T),
    ):
        assert abs(torch.corrcoef(torch.stack([a.flatten(), b.flatten()]))[0, 1]) < 0.01


def test_a_module_with_dropout_has_one_gradient_in_any_split():
    torch.manual_seed(0)
    params, call = fstep.functional(nn.Sequential(nn.Linear(3, 8), nn.Dropout(0.5), nn.Linear(8, 8), nn.Dropout(0.5)))
    x, state = torch.randn(7, 3), fstep.init(params, fstep.optim.SGD(0.0))
    step = accumulate(lambda p, ids, context: Sum(call(p, x[ids], key=context.key, ids=ids).square().sum(), len(ids)))
    with warnings.catch_warnings(action="error"):
        whole = step.gradient(state, [torch.arange(7)])
        parts = step.gradient(state, torch.tensor([6, 2, 0, 1, 5, 4, 3]).split([1, 0, 4, 2]))
    torch.testing.assert_close(parts.grads, whole.grads)
    later = step.gradient(fstep.apply(state, whole), [torch.arange(7)])
    assert len({whole.metrics["loss"], later.metrics["loss"], step.evaluate(state, [torch.arange(7)])["loss"]}) == 3


def test_batch_norm_in_training_mode_gets_a_warning_and_the_module_is_untouched():
    module = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3))
    params, call = fstep.functional(module)
    step, state = accumulate(lambda p, x: Sum(call(p, x).sum(), len(x))), fstep.init(params, fstep.optim.SGD(0.1))
    with pytest.warns(fstep.SplitWarning, match="BatchNorm1d"):
        step(state, [torch.randn(4, 3)])
    assert not module[1].running_mean.any()
    module.eval()
    with warnings.catch_warnings(action="error"):
        step(state, [torch.randn(4, 3)])


def test_a_missing_parameter_is_an_error():
    params, call = fstep.functional(nn.Linear(3, 3))
    with pytest.raises(RuntimeError, match="bias"):
        call({"weight": params["weight"]}, torch.ones(3))


class Attention(nn.Module):
    def forward(self, query, key, value, **options):
        return nn.functional.scaled_dot_product_attention(query, key, value, **options)


@pytest.mark.parametrize(
    "options",
    [
        {"is_causal": True, "scale": 0.3},
        {"attn_mask": torch.ones(5, 5, dtype=torch.bool).tril(-1)},
        {"attn_mask": torch.arange(25.0).view(5, 5).sin()},
    ],
)
def test_keyed_attention_is_torchs_with_some_probabilities_dropped(options):
    torch.manual_seed(0)
    inputs = torch.randn(30, 4, 5, 8), torch.randn(30, 2, 5, 8), torch.eye(5).expand(30, 2, 5, 5)
    _, call = fstep.functional(Attention())
    expected = Attention()(*inputs, enable_gqa=True, **options)
    run = functools.partial(call, {}, *inputs, ids=torch.arange(30), dropout_p=0.2, enable_gqa=True, **options)
    dropped = run(key=Key(0))
    torch.testing.assert_close(dropped, expected * (dropped > 0) / 0.8)
    assert (dropped > 0).sum() / (expected > 0).sum() == pytest.approx(0.8, abs=0.04)
    torch.testing.assert_close(run(key=None), expected)


def test_multi_head_attention_that_returns_its_weights_is_keyed():
    torch.manual_seed(0)
    module, x = nn.MultiheadAttention(4, 2, dropout=0.5, batch_first=True), torch.randn(3, 5, 4)
    params, call = fstep.functional(module)
    whole, last = (
        call(params, *[x[ids]] * 3, average_attn_weights=False, key=Key(0), ids=ids)[1]
        for ids in (torch.arange(3), torch.tensor([2]))
    )
    torch.testing.assert_close(last, whole[2:])
    assert 0.3 < (whole > 0).float().mean() < 0.7
    torch.testing.assert_close(whole, module.eval()(x, x, x, average_attn_weights=False)[1] * (whole > 0) * 2)


@pytest.mark.parametrize(
    ("second_site", "second_ids", "warning"),
    [("b", [2, 3], None), ("a", [2, 3], "called twice with the same key"), ("b", [0, 1], "start at 0 in every")],
)
def test_only_masks_that_repeat_are_warned_of(second_site, second_ids, warning):
    params, call = fstep.functional(nn.Sequential(nn.Linear(3, 3), nn.Dropout(0.5)))

    def loss_fn(params, ids, context):
        outputs = [call(params, torch.ones(2, 3), key=context.key.fold(site), ids=ids) for site in ("a", second_site)]
        return Sum(sum(outputs).sum(), len(ids))

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        accumulate(loss_fn)(fstep.init(params, fstep.optim.SGD(0.1)), torch.tensor([[0, 1], second_ids]).unbind())
    assert [warning in str(each.message) for each in caught] == ([True] if warning else [])
