"""fp16 and FP8, which a CPU computes slowly and with a GPU's rounding."""

import json
import subprocess
import sys
import warnings

import pytest
import torch

import fstep
from fstep.errors import InputError
from fstep.models import LoraConfig
from tests.families import ragged, save_model
from tests.runs import ROOT, assert_same_run, history, make_config, train

# bf16 keeps 8 bits of a number, fp16 11 and FP8 4. So they should be off fp32 by 1/8 and by 16 times what bf16 is.
# Twice that is allowed to fp16, and FP8 gets no allowance, since only some of its operands are in FP8.
BOUNDS = {"fp16": 2 / 8, "fp8": 16}


def gradient(folder, precision, budget=1000, **options):
    model, params = fstep.models.load(folder, precision=precision, **options)
    state = fstep.init({name: param + 0.02 * param.sub(1).sign() for name, param in params.items()}, fstep.optim.SGD(1))
    found = fstep.accumulate(fstep.objectives.sft(model)).gradient(state, model.microbatches(ragged(), budget))
    return torch.cat([grad.flatten() for grad in found.grads.values()])


def distance(found, wanted):
    return float((found - wanted).norm() / wanted.norm())


@pytest.mark.parametrize("lora", [None, LoraConfig()], ids=["full", "LoRA"])
@pytest.mark.parametrize("precision", BOUNDS)
def test_a_gradient_follows_fp32s_as_its_bits_say_at_any_budget(precision, lora, tmp_path):
    folder = save_model(tmp_path, dtype=torch.bfloat16)
    exact, in_bf16, found = (gradient(folder, each, lora=lora) for each in ("fp32", "bf16", precision))
    rounding = distance(in_bf16, exact)
    assert BOUNDS[precision] / 8 < distance(found, exact) / rounding < BOUNDS[precision]
    assert distance(gradient(folder, precision, 40, lora=lora), found) < distance(found, exact) / 2
    assert gradient(folder, precision, lora=lora, recompute=True).equal(found)


@pytest.mark.parametrize("precision", BOUNDS)
def test_a_run_resumes_bit_for_bit_and_learns_as_in_fp32(precision, tmp_path):
    # A wide eps keeps Adam from magnifying the rounding in a gradient that is nearly 0.
    config, keys = make_config(tmp_path), ("train.steps=4", "export.dtype=fp32", "optimizer.eps=1e-3")
    train(config, *keys, f"output={tmp_path}/fp32")
    keys += (f"execution.precision={precision}",)
    train(config, *keys, f"output={tmp_path}/unbroken")
    train(config, *keys, "--stop-after=2")
    train(config, *keys)
    assert_same_run(tmp_path / "run", tmp_path / "unbroken")
    losses = ([row["loss"] for row in history(tmp_path / name)] for name in ("run", "fp32"))
    assert next(losses) == pytest.approx(next(losses), rel={"fp16": 2**-9, "fp8": 2**-4}[precision])
    assert ("loss_scale" in history(tmp_path / "run")[0]) == (precision == "fp16")


def test_a_loop_of_your_own_gets_a_loss_scale_without_asking(tmp_path):
    model, params = fstep.models.load(save_model(tmp_path), precision="fp16")

    def faint(params, batch):
        return fstep.Sum(1e-7 * model(params, batch).logprobs().sum(), len(batch.targets))

    state, step = fstep.init(params, fstep.optim.SGD(0.1)), fstep.accumulate(faint)
    state, metrics = step(state, model.microbatches(ragged()))
    model, _ = fstep.models.load(tmp_path)
    wanted = step(fstep.init(params, fstep.optim.SGD(0.1)), model.microbatches(ragged()))[1]
    assert (state.loss_scale.value, metrics["grad_norm"]) == (1024, pytest.approx(wanted["grad_norm"], rel=0.01))


def test_a_model_that_overflows_on_any_input_is_refused_as_it_loads(tmp_path):
    model, params = fstep.models.load(save_model(tmp_path / "base"))
    params["model.layers.1.mlp.up_proj.weight"] *= 1e5
    fstep.models.export(model, params, tmp_path / "loud")
    with pytest.raises(InputError, match=r'model\.layers\.1 of .*loud overflows fp16.*"fp32"'):
        fstep.models.load(tmp_path / "loud", precision="fp16")


@pytest.mark.parametrize("direction", ["forward", "backward"])
def test_a_layer_that_overflows_at_any_scale_stops_the_step_by_name(direction, tmp_path):
    model, params = fstep.models.load(save_model(tmp_path), precision="fp16")
    params["model.layers.1.mlp.up_proj.weight"] *= 1e5 if direction == "forward" else 1
    weight = 1.0 if direction == "forward" else 1e20

    def loss_fn(params, batch):
        return fstep.Sum(weight * model(params, batch).hidden().sum(), 1)

    with pytest.raises(InputError, match=r"model\.layers\.1 of .* overflows fp16"):
        fstep.accumulate(loss_fn)(fstep.init(params, fstep.optim.SGD(0.1)), model.microbatches(ragged()))


@pytest.mark.parametrize(
    ("weight", "part"), [("model.layers.1.mlp.up_proj.weight", "model.layers.1"), ("lm_head.weight", "the head")]
)
def test_an_overflow_is_an_error_in_training_evaluation_and_sampling_alike(weight, part, tmp_path):
    model, params = fstep.models.load(save_model(tmp_path), precision="fp16")
    params[weight] *= 5e4
    step, state = fstep.accumulate(fstep.objectives.sft(model)), fstep.init(params, fstep.optim.SGD(0.1))
    for use in (step, step.evaluate):
        with pytest.raises(InputError, match=f"{part} of .* overflows fp16"):
            use(state, model.microbatches(ragged()))
    with pytest.raises(InputError, match=r"Sampling from .* overflows fp16"):
        fstep.models.sample(model, params, [[4, 5, 6]], 1, fstep.models.Decoding(3), fstep.Key(0))


def test_a_heavy_row_trains_and_does_not_leave_the_scale_low(tmp_path):
    model, params = fstep.models.load(save_model(tmp_path), precision="fp16")
    heavy = model.batch([fstep.data.Example((fstep.data.Tokens([4, 5, 6], [0, 1e10, 1e10]),))])
    state, metrics = fstep.accumulate(fstep.objectives.sft(model))(fstep.init(params, fstep.optim.SGD(0.1)), [heavy])
    assert (state.updates, state.loss_scale.value) == (1, 256) and metrics["loss_scale"] < 2**16 / 1e10


def test_fp16_keeps_the_cpus_kernel_for_chunks_under_a_sliding_window(tmp_path):
    folder = save_model(tmp_path, "mistral")
    with warnings.catch_warnings(action="error", category=UserWarning):
        assert distance(gradient(folder, "fp16", 8), gradient(folder, "fp32")) < 0.01


@pytest.mark.parametrize(
    ("family", "options", "said"),
    [("llama", {"compile": True}, "compile"), ("llama", {"packed": False}, "packed"), ("gpt2", {}, "have none")],
)
def test_fp8_is_refused_where_nothing_would_run_in_it(family, options, said, tmp_path):
    with pytest.raises(InputError, match=f'{said}.*"bf16"'):
        fstep.models.load(save_model(tmp_path, family), precision="fp8", **options)


def test_an_export_from_fp8_has_the_files_and_dtypes_of_one_from_bf16(tmp_path):
    folder, files = save_model(tmp_path / "base", dtype=torch.bfloat16), []
    for precision in ("bf16", "fp8"):
        fstep.models.export(*fstep.models.load(folder, precision=precision), tmp_path / precision)
        files.append([(tmp_path / precision / name).read_bytes() for name in ("model.safetensors", "config.json")])
    assert files[0] == files[1]


AGAINST_TORCHAO = """
import json, torch
from torchao.float8 import Float8LinearConfig, convert_to_float8_training
from fstep.kernels import fp8, mixed_linear
from fstep.kernels.linear import Matrix

torch.manual_seed(0)
peer = torch.nn.Sequential(torch.nn.Linear(64, 96, bias=False)).bfloat16()
convert_to_float8_training(peer, config=Float8LinearConfig.from_recipe_name("rowwise_with_gw_hp"))
x = (torch.randn(48, 64) * torch.logspace(-3, 3, 48)[:, None]).bfloat16().requires_grad_()
weight, upstream = peer[0].weight, (torch.randn(48, 96) * torch.logspace(2, -2, 48)[:, None]).bfloat16()
matrix = Matrix(weight, weight.detach(), fp8=fp8.Weight(fp8.quantized(weight.detach())))
outputs = peer(x), mixed_linear.linear(x, matrix, None, None)
sides = ([y, *torch.autograd.grad(y, (x, weight), upstream)] for y in outputs)
print(json.dumps([float(((a - b).float().norm(dim=1) / b.float().norm(dim=1)).max()) for a, b in zip(*sides)]))
"""


@pytest.mark.full
def test_fp8_is_torchaos_recipe(tmp_path):
    """torchao is installed apart, since transformers and peft would import it in every test."""
    install = [sys.executable, "-m", "pip", "install", "--no-deps", "--target", tmp_path, "torchao==0.18.0"]
    subprocess.run(install, check=True, capture_output=True)
    program = f"import sys; sys.path.insert(0, {str(tmp_path)!r})\n{AGAINST_TORCHAO}"
    done = subprocess.run([sys.executable, "-c", program], cwd=ROOT, check=True, capture_output=True, text=True)
    assert max(json.loads(done.stdout)) < 2**-7  # one rounding to bf16, where another recipe would be off by 2**-5
