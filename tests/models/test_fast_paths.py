"""Each shortcut in the packed path's arithmetic, against the formula or the module that it stands for."""

import copy
import importlib
import pickle

import attrs
import peft
import pytest
import torch
from torch import nn
from transformers.models.cohere.modeling_cohere import CohereLayerNorm
from transformers.models.gemma2.modeling_gemma2 import Gemma2RMSNorm
from transformers.models.llama.modeling_llama import LlamaConfig, LlamaMLP, LlamaRMSNorm

import fstep
from fstep.data import Example, Tokens
from fstep.kernels.cpu import elementwise
from fstep.kernels.elementwise import RotarySizes
from fstep.models import LoraConfig, fused
from tests.families import assert_same_tensors, ragged, save_model
from tests.objectives.variants import gradient, moved
from tests.tensors import drawn, with_gradients

FUSED = {"_LinearBackward", "_GateBackward", "_RotationBackward"}


def steps_of(tensor):
    """The names of the backward functions that `tensor` came through."""
    seen, waiting = set(), [tensor.grad_fn]
    while waiting:
        seen.add(node := waiting.pop())
        waiting += [following for following, _ in node.next_functions if following and following not in seen]
    return {type(node).__name__ for node in seen}


class Gated(LlamaRMSNorm):
    def forward(self, x, gate=None):
        return super().forward(x if gate is None else x * gate)


class EpsOutside(LlamaRMSNorm):
    def forward(self, x):
        return self.weight * x / (x.square().mean(-1, keepdim=True).sqrt() + self.variance_epsilon)


@pytest.mark.parametrize(
    ("make", "gated", "fuses"),
    [
        (LlamaRMSNorm, False, True),
        (Gemma2RMSNorm, False, True),
        (nn.RMSNorm, False, True),
        (Gated, True, False),
        (CohereLayerNorm, False, False),
        (EpsOutside, False, False),
    ],
)
def test_a_norm_is_fused_only_where_that_changes_nothing(make, gated, fuses):
    original, fast = make(8, eps=1e-3), make(8, eps=1e-3)
    fused.fuse_norms(fast)
    fast = pickle.loads(pickle.dumps(fast))
    x, gate, upstream, weight = drawn((2, 5, 3, 8), (2, 3, 5, 8), (2, 3, 5, 8), (8,))
    x, weight = (x * torch.logspace(-3, 1, 3)[:, None]).transpose(1, 2).requires_grad_(), weight.requires_grad_()
    outputs = [torch.func.functional_call(m, {"weight": weight}, (x, gate)[: 1 + gated]) for m in (fast, original)]
    assert ("_RmsNormBackward" in steps_of(outputs[0])) == fuses
    found, wanted = (with_gradients(output, (x, weight), upstream) for output in outputs)
    torch.testing.assert_close(found, wanted, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("family", "lora", "threads", "shortcuts"),
    [
        ("qwen3", None, 1, {"_RmsNormBackward", "_CrossEntropyBackward", "_TiledBackward", *FUSED}),
        ("gemma2", None, 2, FUSED),
        ("qwen2", None, 2, FUSED),
        ("gpt_neox", LoraConfig(rank=2, dropout=0.3), 1, {"_LinearBackward", "_RotationBackward"}),
        ("qwen2", LoraConfig(rank=3, alpha=5), 3, FUSED),  # with biases, and rows left over
        ("gpt2", LoraConfig(rank=2, dropout=0.3), 2, {"_UpdateBackward"}),
    ],
)
def test_the_shortcuts_are_taken_and_give_the_plain_paths_gradient(family, lora, threads, shortcuts, tmp_path, request):
    request.addfinalizer(lambda before=torch.get_num_threads(): torch.set_num_threads(before))  # noqa: B008
    torch.set_num_threads(threads)
    folder, grads = save_model(tmp_path, family), []
    for packed in (True, False):
        model, params = fstep.models.load(folder, lora=lora, packed=packed)
        loss = fstep.objectives.sft(model)
        grads.append(gradient(model, moved(params), loss, ragged()).grads)
        leaves = {name: param.detach().requires_grad_() for name, param in params.items()}
        taken = steps_of(loss(leaves, model.batch(ragged())).terms["loss"].total)
        assert taken & shortcuts == (shortcuts if packed else set())
    assert_same_tensors(*grads)


@pytest.mark.parametrize(("family", "lora"), [("qwen3", None), ("qwen2", LoraConfig(rank=3, dropout=0.1))])
def test_in_bf16_the_shortcuts_are_taken_and_round_no_more_than_autocast(family, lora, tmp_path):
    folder = save_model(tmp_path, family)

    def gradient_of(**execution):
        model, params = fstep.models.load(folder, lora=lora, **execution)
        loss = fstep.objectives.sft(model)
        leaves = {name: param.detach().requires_grad_() for name, param in params.items()}
        taken = steps_of(loss(leaves, model.batch(ragged())).terms["loss"].total)
        grads = (gradient(model, moved(params), loss, ragged(seed)).grads for seed in range(3))
        return torch.cat([grad.flatten() for of_window in grads for grad in of_window.values()]), taken

    exact, _ = gradient_of(precision="fp32", packed=False)
    autocast, _ = gradient_of(precision="bf16", packed=False)
    found, taken = gradient_of(precision="bf16")
    assert taken >= {"_RmsNormBackward", "_CrossEntropyBackward", "_TiledBackward", *FUSED}
    assert (found - exact).norm() < 1.25 * (autocast - exact).norm()  # two draws of rounding differ by that much


def test_only_the_ancestors_of_targets_are_computed(tmp_path):
    model, params = fstep.models.load(save_model(tmp_path))
    rows = [([5, 6, 7, 8, 9], [0, 0, 1, 0, 0]), ([5, 6, 7, 8, 4, 3], [0, 0, 0, 0, 1, 0]), ([9, 8, 7], [0, 0, 0])]
    batch, ran = model.batch(Example((Tokens(*row),)) for row in rows), []
    embedding = model.capabilities.packed.modules.model.get_input_embeddings()
    embedding.register_forward_pre_hook(lambda _, ids: ran.append(ids[0]))
    model(params, batch)
    assert ran[0].tolist() == [[5, 6, 7, 8, 9]]  # a sequence without targets keeps one token
    assert batch.multiplicity.sum() == 14  # what an objective sees is whole, as on the plain path


def test_a_reward_model_scores_whole_sequences_of_a_language_models_batch(tmp_path):
    folder = save_model(tmp_path)
    (policy, _), (judge, params) = fstep.models.load(folder), fstep.models.load(folder, head="reward")
    alone = torch.cat([judge(params, judge.batch([example])).scores() for example in ragged()])
    torch.testing.assert_close(judge(params, policy.batch(ragged())).scores(), alone)


def test_a_batch_that_an_objective_alters_is_run_as_altered(tmp_path):
    model, params = fstep.models.load(save_model(tmp_path))
    batch, other = (model.batch([Example((Tokens([first, 6, 7], [0, 0, 1]),))]) for first in (4, 5))
    altered = attrs.evolve(batch, tokens=other.tokens)
    torch.testing.assert_close(model(params, altered).logprobs(), model(params, other).logprobs())


@pytest.mark.parametrize("lora", [None, LoraConfig()])
def test_params_in_float64_give_the_same_gradient(lora, tmp_path):
    model, params = fstep.models.load(save_model(tmp_path), lora=lora)
    casts = ({name: p.to(dtype) for name, p in moved(params).items()} for dtype in (torch.double, torch.float))
    assert_same_tensors(*(gradient(model, cast, fstep.objectives.sft(model), ragged(), None).grads for cast in casts))


def test_in_bf16_an_adapter_keeps_an_output_that_its_layer_made_in_fp32():
    class Router(nn.Linear):
        def forward(self, x):
            with torch.autocast("cpu", enabled=False):
                return super().forward(x)

    original = peft.inject_adapter_in_model(peft.LoraConfig(target_modules=["0"]), nn.Sequential(Router(8, 4)))
    fused.fuse_linear_maps(fast := copy.deepcopy(original))
    with torch.autocast("cpu", torch.bfloat16):
        assert fast(*drawn((3, 8))).equal(original(*drawn((3, 8))))


class Clamped(LlamaMLP):
    def forward(self, x):
        return self.down_proj(self.act_fn(self.gate_proj(x).clamp(max=7)) * self.up_proj(x))


@pytest.mark.parametrize(
    ("make", "activation", "fuses"),
    [
        (LlamaMLP, "silu", True),
        (LlamaMLP, "gelu_pytorch_tanh", True),
        (LlamaMLP, "gelu", False),
        (Clamped, "silu", False),
    ],
)
def test_a_gate_is_fused_only_where_that_changes_nothing(make, activation, fuses):
    fused.fuse_gates(module := make(LlamaConfig(hidden_size=32, intermediate_size=8, hidden_act=activation)))
    assert (type(module) is not make) == fuses


@pytest.mark.parametrize(
    ("family", "rotated", "usual"),
    [("llama", 8, True), ("gpt_neox", 4, True), ("cohere", 8, False), ("gpt_oss", 4, False)],
)
def test_a_rotation_is_fused_only_where_that_changes_nothing(family, rotated, usual):
    original = importlib.import_module(f"transformers.models.{family}.modeling_{family}").apply_rotary_pos_emb
    assert fused._is_usual_rotation(original, RotarySizes(4, 2, 8, rotated)) == usual


def test_a_bf16_copy_does_not_outlive_the_update_that_made_it(tmp_path):
    model, params = fstep.models.load(save_model(tmp_path, "qwen3_moe"), precision="bf16")
    step, state = fstep.accumulate(fstep.objectives.sft(model), donate=True), fstep.init(params, fstep.optim.SGD(1.0))
    step.evaluate(state, [model.batch(ragged())])
    state, _ = step(state, [model.batch(ragged())])  # it changes the very tensors that were evaluated
    fresh = fstep.init(state.params, fstep.optim.SGD(1.0))
    assert step.evaluate(state, [model.batch(ragged())]) == step.evaluate(fresh, [model.batch(ragged())])


@pytest.mark.parametrize("lora", [None, LoraConfig(rank=2)])
def test_of_an_mlps_four_wide_tensors_two_are_kept_for_backward(lora, tmp_path):
    folder, kept = save_model(tmp_path, intermediate_size=37), {}
    for packed in (True, False):
        model, params = fstep.models.load(folder, lora=lora, packed=packed)
        batch, wide = model.batch([Example((Tokens(range(3, 14), [0] + [1] * 10),))]), set()

        def pack(x, wide=wide):
            wide.update([x.data_ptr()] if x.shape[-2:] in ((10, 37), (11, 37)) else [])
            return x

        with torch.autograd.graph.saved_tensors_hooks(pack, lambda x: x):
            _graph = model({name: param.detach().requires_grad_() for name, param in params.items()}, batch)
        kept[packed] = len(wide) / model.config.num_hidden_layers
    assert kept == {True: 2, False: 4}


def test_an_output_that_was_written_to_is_not_computed_again_from_its_formula():
    x = elementwise.computed(torch.mul, *drawn((3,), (3,)))
    assert elementwise.formula_of(x).function is torch.mul
    function, inputs = elementwise.formula_of(x.add_(1))
    assert function(*inputs).equal(x)
