"""bf16 and compilation. The cases on CUDA are the same tests: `FSTEP_TEST_GPU=1 pytest -m gpu`."""

import pytest
import torch
from torch._dynamo.utils import counters

import fstep
from fstep.kernels.cpu import attention
from fstep.models import LoraConfig, runner
from tests.families import assert_same_tensors, gradients, plain_model, plain_sft_loss, ragged, save_model
from tests.objectives.variants import moved
from tests.runs import assert_same_run, make_config, on_policy, train

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def gradient(folder, examples, budget=25, **options):
    model, params = fstep.models.load(folder, **options)
    if "lora" in options:  # peft rounds its first draw to the stored dtype, and leaves one factor 0
        drawn = moved({name: torch.zeros(param.shape) for name, param in params.items()})
        params = {name: param.to(model.device) for name, param in drawn.items()}
    state = fstep.init(params, fstep.optim.SGD(lr=0.1))
    found = fstep.accumulate(fstep.objectives.sft(model)).gradient(state, model.microbatches(examples, budget))
    return {name: grad.cpu() for name, grad in found.grads.items()}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-4), ("bf16", 0.1)])
@pytest.mark.parametrize("family", ["qwen3", "gemma2"])
def test_each_device_and_precision_gives_the_plain_loops_gradient(family, precision, tolerance, device, tmp_path):
    folder = save_model(tmp_path, family, initializer_range=0.05)
    model, params = fstep.models.load(folder, device=device, precision=precision)
    state = fstep.init(params, fstep.optim.AdamW(lr=0.1))
    found = fstep.accumulate(fstep.objectives.sft(model)).gradient(state, model.microbatches(ragged(), 25))
    plain_sft_loss(peer := plain_model(folder), ragged()).backward()
    assert model.path == "packed"
    assert_same_tensors({name: grad.cpu() for name, grad in found.grads.items()}, gradients(peer), tolerance)
    state = fstep.apply(state, found)
    tensors = [*found.grads.values(), *state.params.values(), *(s["exp_avg"] for s in state.opt_state.values())]
    assert {tensor.dtype for tensor in tensors} == {torch.float32}


def test_sequences_too_long_for_tiles_give_the_same_gradient(tmp_path, monkeypatch):
    folder = save_model(tmp_path, "qwen3")
    tiled = gradient(folder, ragged())
    monkeypatch.setattr(attention, "LONGEST", {})
    assert_same_tensors(gradient(folder, ragged()), tiled)


@pytest.mark.parametrize("tied", [False, True])
def test_in_bf16_frozen_matrices_stay_in_bf16_and_nothing_changes(tied, tmp_path):
    in_bf16 = save_model(tmp_path / "in_bf16", dtype=torch.bfloat16, tie_word_embeddings=tied)
    in_fp32 = save_model(tmp_path / "in_fp32", tie_word_embeddings=tied)
    plain_model(in_bf16).save_pretrained(in_fp32)
    options = {"lora": LoraConfig(), "precision": "bf16", "device": "cpu"}
    dtypes = {name: weight.dtype for name, weight in fstep.models.load(in_bf16, **options)[0].frozen.items()}
    assert {n for n in dtypes if dtypes[n] == torch.bfloat16} == {n for n in dtypes if "norm" not in n}
    assert_same_tensors(gradient(in_bf16, ragged(), **options), gradient(in_fp32, ragged(), **options), 0)


COMPILED = [
    ("eager", "llama", {}),
    pytest.param("inductor", "llama", {"lora": LoraConfig(), "recompute": True}, marks=pytest.mark.full),
]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("backend", "family", "options"), COMPILED)
def test_compiled_layers_are_right_and_compile_once_for_all_lengths(
    backend, family, options, device, tmp_path, monkeypatch
):
    monkeypatch.setattr(runner, "BACKEND", backend)
    torch.compiler.reset()
    folder, options = save_model(tmp_path, family), {**options, "device": device, "precision": "fp32"}
    assert_same_tensors(gradient(folder, ragged(), compile=True, **options), gradient(folder, ragged(), **options))

    model, params = fstep.models.load(folder, compile=True, **options)
    step, state = fstep.accumulate(fstep.objectives.sft(model)), fstep.init(params, fstep.optim.SGD(lr=0.1))
    graphs = []
    for scale in (1, 2, 5):
        state, _ = step(state, model.microbatches(ragged(scale, scale), 25 * scale))
        graphs.append(counters["stats"]["unique_graphs"])
    assert 0 < graphs[0] == graphs[-1]


def test_compiling_a_model_that_drops_out_is_refused(tmp_path):
    with pytest.raises(fstep.InputError, match=r"lora\.dropout = 0"):
        fstep.models.load(save_model(tmp_path), lora=LoraConfig(dropout=0.1), compile=True)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("method", ["dpo", "grpo"])
def test_a_deterministic_bf16_run_resumes_bit_for_bit(method, device, tmp_path):
    arguments = on_policy(tmp_path, method) if method == "grpo" else (make_config(tmp_path, kind=method),)
    arguments += (f"execution.device={device}", "execution.precision=bf16", "execution.deterministic=true")
    arguments += ("lora={}", "model.quantize=nf4", "optimizer.moments=bf16")
    train(*arguments, f"output={tmp_path / 'unbroken'}")
    train(*arguments, "--stop-after", 1)
    train(*arguments)
    assert not torch.are_deterministic_algorithms_enabled()
    assert_same_run(tmp_path / "run", tmp_path / "unbroken")
