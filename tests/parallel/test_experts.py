"""Expert parallelism. The peer is a plain loop in transformers. Functions without `test_` run on each rank."""

import shutil
from unittest import mock

import peft
import pytest
import torch
from safetensors import safe_open
from torch.nn import functional

import fstep
from fstep.data import Example, Tokens
from fstep.models import LoraConfig, decoding
from fstep.parallel import Mesh
from tests.cases import full
from tests.families import (
    assert_same_tensors,
    gradients,
    plain_model,
    ragged,
    save_family,
    save_model,
    target_logprobs,
)
from tests.parallel.group import command
from tests.parallel.test_exact import differences
from tests.runs import assert_same_run, exported, history, make_config, make_rows, on_policy, train

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")
TWO = "execution.expert_parallel=2"
SGD = "optimizer.kind=sgd", "optimizer.lr=0.05", "optimizer.momentum=0.5"
LAYOUTS = {
    "2": (2, {"expert_parallel": 2}),
    "2, sharded": (2, {"expert_parallel": 2, "shard": True}),
    "4": (4, {"expert_parallel": 4}),
    "4, sharded": (4, {"expert_parallel": 4, "shard": True}),
    "2 x 2 copies": (4, {"expert_parallel": 2}),
    "2 x 2 shards": (4, {"expert_parallel": 2, "shard": True}),
    "4, in shard groups": (4, {"expert_parallel": 4, "shard_group": 2}),
    "2, context": (2, {"expert_parallel": 2, "context_parallel": 2}),
    "2 x 2 tensor": (4, {"expert_parallel": 2, "tensor_parallel": 2}),
}
BETA = 0.5


def pairs():
    rows = [example.sequences[0] for example in ragged() if len(example.sequences[0].targets)]
    return [Example(pair, id=index) for index, pair in enumerate(zip(rows, rows[2:], strict=False))]


def length(completions):
    return [float(len(text)) for text in completions]


def gradient_on_ranks(folder, layout, kind, lora, options=None, budget=20, examples=None):
    """The whole gradient and the examples that gave it. An adapter is moved from zero, and left in the folder."""
    mesh = Mesh(**layout)
    model, start = fstep.models.load(
        folder, mesh=mesh, lora=lora and LoraConfig(rank=3), router_balance=0.0, **options or {}
    )
    state = fstep.init(start, fstep.optim.SGD(0.1), mesh=mesh)
    if lora:
        noise = {
            name: 0.1 * torch.randn(p.shape, generator=fstep.Key(0).fold(name).generator()) for name, p in start.items()
        }
        state = state.with_params(noise)
        fstep.models.export(model, state.params, f"{folder}/adapter")
    if kind == "grpo":
        objective = fstep.objectives.grpo(model, [length], group_size=3, max_new_tokens=5)
        prompts = [Example((Tokens(e.sequences[0].ids, 0 * e.sequences[0].weights),), id=e.id) for e in ragged()[:3]]
        with mock.patch.object(decoding, "device_memory", lambda _: 2**16):  # too little to gather the experts in
            (examples,) = objective.prepare(state.params, prompts, state.key)
    elif kind == "dpo":
        objective, examples = fstep.objectives.dpo(model, start, beta=BETA), pairs()
    else:
        objective, examples = fstep.objectives.sft(model), examples or ragged()
    gradient = fstep.accumulate(objective).gradient(state, model.microbatches(examples, budget))
    return {name: mesh.whole(grad).numpy() for name, grad in gradient.grads.items()}, list(examples)


def plain_gradient(folder, kind, lora, examples):
    model, reference = plain_model(folder), plain_model(folder).requires_grad_(False)
    if lora:
        model = peft.PeftModel.from_pretrained(model, f"{folder}/adapter", is_trainable=True).get_base_model()
    logprobs = [[target_logprobs(model, tokens) for tokens in example.sequences] for example in examples]
    if kind == "dpo":
        before = [[target_logprobs(reference, tokens).sum() for tokens in e.sequences] for e in examples]
        margins = [(a.sum() - a0) - (b.sum() - b0) for (a, b), (a0, b0) in zip(logprobs, before, strict=True)]
        loss = -functional.logsigmoid(BETA * torch.stack(margins)).mean()
    else:
        factors = [example.fields.get("advantage", 1.0) for example in examples]
        loss = -torch.cat([factor * each for factor, (each,) in zip(factors, logprobs, strict=True)]).mean()
    loss.backward()
    return gradients(model)


def assert_plain(groups, layout, folder, kind="sft", lora=None, *more):
    size, keys = LAYOUTS[layout]
    results = groups(size).call(gradient_on_ranks, folder, keys, kind, lora, *more)
    expected = plain_gradient(folder, kind, lora, results[0][1])
    for grads, _ in results:
        assert_same_tensors({name: torch.from_numpy(grad) for name, grad in grads.items()}, expected, 1e-3)


QUICK = {("2", "grpo", None), ("2, sharded", "dpo", True)}


@pytest.mark.parametrize(
    ("layout", "kind", "lora"),
    [
        (pytest.param if (layout, kind, lora) in QUICK else full)(layout, kind, lora)
        for layout in LAYOUTS
        for kind in ("sft", "dpo", "grpo")
        for lora in (None, True)
    ],
)
def test_the_gradient_is_the_plain_loops(layout, kind, lora, groups, tmp_path):
    assert_plain(groups, layout, save_model(tmp_path, "qwen3_moe", num_experts=8), kind, lora)


@pytest.mark.parametrize(
    ("family", "layout", "options", "budget"),
    [
        ("qwen3_moe", "2", {}, 8),
        full("qwen3_moe", "2", {"recompute": True}, 20),
        full("qwen3_moe", "2, sharded", {"packed": False, "recompute": True}, 40),
        full("qwen3_moe", "2, context", {}, 8),
        full("qwen3_moe", "2 x 2 shards", {}, 8),
        full("qwen3_5_moe", "2", {}, 8),
        full("gpt_oss", "2 x 2 shards", {}, 8),
        full("jamba", "2", {}, 40),
    ],
    ids=str,
)
def test_ranks_with_other_numbers_of_chunks_or_passes_stay_in_step(family, layout, options, budget, groups, tmp_path):
    examples = [*ragged(scale=2)[:1], *ragged()[4:7]]
    assert_plain(groups, layout, save_family(tmp_path, family), "sft", None, options, budget, examples)


@pytest.mark.parametrize("recompute", [False, full(True)])
def test_one_rank_may_get_every_token_and_the_other_none(recompute, groups, tmp_path):
    model = plain_model(folder := save_family(tmp_path, "gpt_oss"))
    for layer in model.model.layers:
        layer.mlp.router.bias.data[2:] -= 100
    model.save_pretrained(folder)
    assert_plain(groups, "2", folder, "sft", None, {"recompute": recompute})
    grads = plain_gradient(folder, "sft", None, ragged())
    assert not any(grad[2:].any() for name, grad in grads.items() if ".experts." in name)


def keys_of(layout):
    return [f"execution.{key}={str(value).lower()}" for key, value in LAYOUTS[layout][1].items()]


@pytest.mark.parametrize(
    ("layout", "keys"),
    [
        full("2", ()),
        full(
            "2 x 2 shards",
            ("optimizer.kind=muon", "optimizer.eps=1e-3", "optimizer.lr=0.005", "optimizer.momentum=null"),
        ),
        full("2", ("lora.dropout=0.2", "model.quantize=nf4")),
        full("2 x 2 shards", ("lora.dropout=0.2", "model.quantize=nf4", "export.merge=true")),
    ],
    ids=str,
)
def test_a_run_resumes_bit_for_bit_and_in_one_process_and_exports_the_same(layout, keys, groups, tmp_path):
    arguments = make_config(tmp_path, "qwen3_moe", rows=make_rows(count=9)), *SGD, *keys
    spread = groups(LAYOUTS[layout][0]).train
    train(*arguments, f"output={tmp_path / 'alone'}")
    spread(*arguments, *keys_of(layout), f"output={tmp_path / 'unbroken'}")
    spread(*arguments, *keys_of(layout), "--stop-after", 1)
    shutil.copytree(tmp_path / "run", tmp_path / "moved")
    spread(*arguments, *keys_of(layout))
    train(*arguments, f"output={tmp_path / 'moved'}")
    assert_same_run(tmp_path / "run", tmp_path / "unbroken")
    for run in ("run", "moved"):
        assert_same_tensors(exported(tmp_path / run), exported(tmp_path / "alone"))
    balance = ([row["loss/balance"] for row in history(tmp_path / run)] for run in ("run", "alone"))
    assert next(balance) == pytest.approx(next(balance), rel=1e-4)
    if not keys:
        for file in tmp_path.glob("run/checkpoints/*/tensors-*"):
            with safe_open(file, "pt") as stored:
                names = stored.keys()
                assert {stored.get_slice(name).get_shape()[0] for name in names if ".experts." in name} == {2}


@pytest.mark.parametrize(
    ("family", "kind", "layout", "keys"),
    [
        full("qwen3_moe", "sft", "2", ("execution.precision=bf16", "execution.microbatch_tokens=12")),
        full("qwen3_moe", "sft", "2 x 2 shards", ()),
        full("qwen3_moe", "dpo", "2 x 2 copies", ("execution.precision=bf16", "execution.recompute=true")),
        full(
            "qwen3_moe", "sft", "4, in shard groups", ("lora.rank=251", "lora.dropout=0.2", "execution.precision=bf16")
        ),
        full("qwen3_moe", "sft", "2, sharded", ("lora.rank=3", "execution.microbatch_tokens=12")),
        full("qwen3_moe", "grpo", "2", ("execution.precision=bf16",)),
        full("gpt_oss", "sft", "2 x 2 shards", ("execution.precision=bf16",)),
        full("gpt_oss", "sft", "2", ("execution.packed=false", "execution.chunked=false")),
    ],
    ids=str,
)
def test_an_exact_run_has_the_bits_of_one_process(family, kind, layout, keys, groups, tmp_path):
    config = on_policy(tmp_path, kind) if kind == "grpo" else [make_config(tmp_path, kind=kind)]
    save_family(tmp_path / "model", family)
    arguments = *config, "execution.exact=true", "execution.microbatch_tokens=25", "train.steps=2", *keys
    train(*arguments, f"output={tmp_path / 'alone'}")
    groups(LAYOUTS[layout][0]).train(*arguments, *keys_of(layout))
    assert not differences(tmp_path / "run", tmp_path / "alone")


@pytest.mark.parametrize(
    ("family", "changes", "keys", "message"),
    [
        ("llama", {}, (TWO,), "this llama model has no experts to divide"),
        ("qwen3_moe", {"num_experts": 3}, (TWO,), "does not divide the model's 3 experts. Here, choose from 1."),
        full("qwen3_moe", {}, ("execution.expert_parallel=4",), "the job has 2 process(es). Choose from 1, 2,"),
        full("llama4_text", {}, (TWO,), "Llama4TextExperts does not follow transformers' interface"),
    ],
)
def test_what_cannot_be_divided_is_refused_before_the_weights_load(family, changes, keys, message, groups, tmp_path):
    for status, printed in groups(2).call(without_weights, "train", make_config(tmp_path, family, **changes), *keys)[
        :1
    ]:
        assert status == 2
        assert message in printed


def without_weights(*arguments):
    with mock.patch("fstep.hf.weights.read_model", side_effect=AssertionError):
        return command(*arguments)


@pytest.mark.full
def test_a_dense_teacher_serves_a_divided_student(groups, tmp_path):
    arguments = make_config(tmp_path, "qwen3_moe", "distill"), *SGD
    train(*arguments, f"output={tmp_path / 'alone'}")
    groups(2).train(*arguments, TWO)
    assert_same_tensors(exported(tmp_path / "run"), exported(tmp_path / "alone"))
