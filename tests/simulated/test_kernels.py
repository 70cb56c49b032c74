"""The kernels for CUDA, in Triton's interpreter."""

import pytest
import torch
from hypothesis import given, settings

from fstep.core import rng
from fstep.data.batch import Targets
from fstep.gpu_check import kernels, mixtures, twins
from fstep.kernels import attention, mixed_linear
from fstep.kernels.attention import Kernel
from fstep.kernels.choice import Shapes
from fstep.kernels.cuda import elementwise, head, liger
from fstep.kernels.elementwise import GATE, GateSizes, Mask
from fstep.kernels.head import Head
from fstep.kernels.linear import Matrix
from fstep.kernels.rounding import rounded
from tests.kernels.test_attention import SEQUENCES, WINDOWS, assert_attends
from tests.tensors import drawn


@pytest.mark.parametrize("part", ["gpt-oss", pytest.param("latent heads", marks=pytest.mark.full), "head", "layer"])
def test_each_kernel_passes_its_proof(part):
    results = [result for result in kernels.check(part, simulated=True) if "delta rule" not in result["name"]]
    assert {result["status"] for result in results} == {"passed"}, results
    assert all(result["kernel"] != "torch" or "norm" not in result["name"] for result in results)


@pytest.mark.parametrize(("family", "case"), [("biases", "LoRA with dropout"), ("hybrid", "sampling")])
def test_a_model_agrees_with_its_plain_twin(family, case):
    (result,) = twins.check(family, [case], simulated=True)
    assert result["status"] == "passed", result


@pytest.mark.full
@pytest.mark.parametrize("job", [mixtures.exchange, mixtures.routing])
def test_a_mixtures_exchange_and_its_held_routing_run_on_the_device(job):
    results = list(job(simulated=True))
    assert {result["status"] for result in results} == {"passed"}, results


@settings(max_examples=5)
@given(SEQUENCES, WINDOWS)
def test_attention_attends_to_exactly_the_ancestors(sequences, window):
    def on_device(batch, *inputs):
        batch = batch.to("cuda")
        with torch.autocast("cuda", torch.bfloat16):
            planned = lambda plan, *settings: plan(batch, *settings)  # noqa: E731
            return attention.attend(batch, Kernel(0.3, window), *(x.cuda() for x in inputs), planned).cpu()

    assert_attends(on_device, sequences, window, 0.05)


@pytest.mark.parametrize("p", [0.05, 0.5, 1.0])
@pytest.mark.parametrize("seed", range(3))
def test_dropout_draws_the_masks_that_a_cpu_draws(p, seed):
    (x,) = drawn((35, 260))
    rows = rng.combine(seed, torch.arange(35))
    key = rng.Key(seed)
    found = elementwise.drop(x.cuda(), Mask(p, key, rows.cuda(), 520)).cpu()
    torch.testing.assert_close(found, rng.drop(x, p, key, rows, torch.arange(520, 780)))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_weights_are_rounded_as_a_cpu_rounds_them(dtype):
    (weight,) = drawn((35, 260))
    assert elementwise.rounded(weight.cuda(), dtype).cpu().equal(rounded(weight, dtype))


def test_the_head_spans_blocks_of_an_odd_vocabulary_and_the_first_of_equal_logits_is_the_hit():
    features, weight = (x.bfloat16() for x in drawn((3, 16), (4099, 16)))
    weight[[7, 4098]] = 2 * features[0]
    features, tokens = features[[0, 0, 1]], torch.tensor([7, 4098, 4097])
    logits = (features @ weight.T).float().log_softmax(-1)
    targets = Targets(*(x.cuda() for x in (tokens, tokens, tokens, torch.tensor([1.0, 2.0, 4.0]))))
    arguments = features.cuda(), Head(Matrix(weight.cuda(), weight.cuda())), targets, 2 * 4099
    found = [x.cpu() for x in head.policy(*arguments)]
    torch.testing.assert_close(
        found, [logits[range(3), tokens], -(logits.exp() * logits).sum(-1)], atol=1e-4, rtol=1e-4
    )
    assert head.cross_entropy(*arguments)[1].item() == 1


@pytest.mark.parametrize("cap", [None, 2.0])
def test_the_heads_entropy_has_the_gradient_of_its_formula(cap):
    features, weight = (x.bfloat16().float() for x in drawn((3, 16), (4099, 16)))
    tokens = torch.tensor([7, 4098, 4097])
    logits = 0.5 * features.requires_grad_() @ weight.T
    plain = torch.distributions.Categorical(logits=cap * torch.tanh(logits / cap) if cap else logits)
    (expected,) = torch.autograd.grad((0.01 * plain.log_prob(tokens) + plain.entropy()).sum(), features)
    on_device = features.detach().cuda().requires_grad_()
    parts = Head(Matrix(weight.cuda(), weight.bfloat16().cuda()), None, 0.5, cap)
    logprobs, entropy = head.policy(on_device, parts, Targets(*[tokens.cuda()] * 4), 2 * 4099)
    (actual,) = torch.autograd.grad((0.01 * logprobs + entropy).sum(), on_device)
    assert (actual.cpu() - expected).norm() < 0.03 * expected.norm()


def mapped(weight, x):
    return mixed_linear.linear(x, Matrix(weight, weight.detach().bfloat16()), None, None).sum()


def test_a_weights_gradient_is_not_rounded_to_bf16_so_the_split_does_not_show():
    x, weight = (tensor.cuda() for tensor in drawn((60, 16), (8, 16)))
    weight.requires_grad_()
    for part in x.split([7, 33, 20]):
        mapped(weight, part).backward()
    torch.testing.assert_close(weight.grad.cpu(), x.cpu().bfloat16().float().sum(0).expand(8, 16))


def test_a_gradient_is_added_in_place_only_where_autograd_would_add_it():
    x, weight = torch.ones(2, 16, device="cuda"), torch.ones(8, 16, device="cuda", requires_grad=True)
    seen = []
    weight.grad = torch.zeros_like(weight)
    (asked,) = torch.autograd.grad(mapped(weight, x), weight)
    assert (asked.unique().tolist(), weight.grad.unique().tolist()) == ([2], [0])
    weight.register_hook(seen.append)
    mapped(weight, x).backward()
    assert (seen[0].unique().tolist(), weight.grad.unique().tolist()) == ([2], [2])


def test_a_second_backward_through_the_gate_raises_and_is_not_wrong():
    shapes = Shapes(torch.device("cuda"), torch.bfloat16, GateSizes("silu", 16))
    total = liger.gate(*GATE.example(shapes)).sum()
    total.backward(retain_graph=True)
    with pytest.raises(RuntimeError, match="inplace"):
        total.backward()
