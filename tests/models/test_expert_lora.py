"""LoRA on stacked experts. The peer is peft, which builds each expert's whole update."""

import peft
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import fstep
from fstep.models import LoraConfig, experts, runner
from fstep.models.model import flops
from tests.adapters import assert_peft_agrees, named_class, save_published
from tests.families import assert_same_tensors, plain_model, plain_sft_loss, ragged, save_model
from tests.nf4 import by_formula
from tests.objectives.variants import gradient, moved
from tests.runs import assert_same_run, exported, history, make_config, make_rows, train

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")
# Routed by transformers' interface, with biases and transposed, without a gate, all at once, and one by one.
SLOW = [pytest.param(family, marks=pytest.mark.full) for family in ("nemotron_h", "llama4_text", "jetmoe")]
KINDS = ["qwen3_moe", "gpt_oss", *SLOW]


def load(folder, lora=None, **options):
    model, params = fstep.models.load(folder, lora=lora or LoraConfig(rank=3), router_balance=0.0, **options)
    return model, moved({name: torch.zeros_like(param) for name, param in params.items()}, scale=0.1)


def grads(model, params, budget=25):
    return gradient(model, params, fstep.objectives.sft(model), ragged(), budget).grads


class Shapes(TorchDispatchMode):
    """Those of the tensors that are made, and not of views."""

    def __init__(self):
        super().__init__()
        self.made = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and not func.is_view:
            self.made.add(tuple(sorted(result.shape)))
        return result


@pytest.mark.parametrize("family", KINDS)
def test_experts_train_as_in_peft_and_merge(family, tmp_path):
    folder = save_published(tmp_path / "base", family)
    model, params = load(folder, recompute=family == "gpt_oss")
    peer = assert_peft_agrees(model, params, named_class(folder), tmp_path / "adapter")
    wrapped = [layer.get_param() for layer in peer.modules() if isinstance(layer, peft.tuners.lora.ParamWrapper)]
    stacks = [weight for name, weight in peer.named_parameters() if weight.ndim == 3 and "conv" not in name]
    assert len(wrapped) == len(stacks) > 0
    fstep.models.export(model, params, tmp_path / "merged", merge=True)
    torch.testing.assert_close(*(plain_sft_loss(m, ragged()) for m in (named_class(tmp_path / "merged"), peer)))


@pytest.mark.parametrize("family", ["qwen3_moe", *SLOW[1:]])
def test_no_update_of_an_experts_size_is_made(family, tmp_path):
    sizes = {"moe_intermediate_size" if family == "qwen3_moe" else "intermediate_size": 56}
    model, params = load(save_published(tmp_path, family, **sizes))
    with Shapes() as seen:
        gradient(model, params, fstep.objectives.sft(model), ragged()[4:5])  # too few rows to look like a weight
    whole = {(*stack, 32, width) for stack in ((), (4,)) for width in (56, 112)}
    assert any(shape[-1:] == (112,) for shape in seen.made)
    assert not whole & seen.made


def test_a_4_bit_base_gives_pefts_gradient_on_the_dequantized_experts(tmp_path):
    from bitsandbytes.functional import quantize_4bit

    base = plain_model(folder := save_model(tmp_path / "base", "qwen3_moe"))
    for name, matrix in base.named_parameters():
        if name.endswith(("proj.weight", "_proj")):
            matrix.data = by_formula(*quantize_4bit(matrix.data, blocksize=64, quant_type="nf4"))
    assert_peft_agrees(*load(folder, quantize="nf4"), base, tmp_path / "adapter")


def test_experts_are_held_and_multiplied_in_bf16(tmp_path):
    folder = save_model(tmp_path, "qwen3_moe", dtype=torch.bfloat16, initializer_range=0.05, num_experts=2)
    model, params = load(folder, precision="bf16")
    assert {weight.dtype for name, weight in model.frozen.items() if ".experts." in name} == {torch.bfloat16}
    assert_same_tensors(grads(model, params), grads(*load(folder)), 0.05)


@pytest.mark.parametrize("family", ["qwen3_moe", SLOW[1]])
def test_dropout_reaches_the_experts_and_is_the_same_in_any_split_and_on_either_path(family, tmp_path):
    folder, noisy = save_published(tmp_path / "base", family), LoraConfig(rank=3, dropout=0.3, targets=("experts",))
    model, params = load(folder, noisy, recompute=True)
    found = grads(model, params)
    assert_same_tensors(found, grads(*load(folder, noisy, packed=False), budget=999))
    calm = grads(*load(folder, LoraConfig(rank=3, targets=("experts",))))
    assert all((found[name] - calm[name]).norm() > 0.1 * calm[name].norm() for name in calm)
    fstep.models.export(model, params, tmp_path / "adapter")
    peer = peft.PeftModel.from_pretrained(named_class(folder), tmp_path / "adapter")
    loss = -model(params, model.batch(ragged())).logprobs().mean()
    torch.testing.assert_close(plain_sft_loss(peer, ragged()), loss)


@pytest.mark.full
def test_experts_that_cannot_take_dropout_say_so(tmp_path):
    with pytest.warns(UserWarning, match="lora.dropout does not apply to JetMoe"):
        load(save_published(tmp_path, "jetmoe"), LoraConfig(dropout=0.1))


def test_where_our_code_for_experts_is_wrong_their_own_runs(tmp_path, monkeypatch):
    routed, folder = experts.mixed, save_model(tmp_path / "base", "qwen3_moe")
    monkeypatch.setattr(experts, "_AGREES", {})
    monkeypatch.setattr(experts, "mixed", lambda *arguments: 1.1 * routed(*arguments))
    with pytest.warns(UserWarning, match="does not match Qwen3MoeExperts"):
        model, params = load(folder)
    assert_peft_agrees(model, params, plain_model(folder), tmp_path / "adapter")


def test_only_the_factors_of_the_experts_that_a_token_takes_count_as_work(tmp_path):
    folder = save_model(tmp_path, "qwen3_moe")
    small, large = (flops(*load(folder, LoraConfig(rank=rank, targets=("experts",)))).node for rank in (1, 2))
    assert large - small == 6 * 2 * 2 * ((32 + 2 * 16) + (16 + 32))  # a weight, layers, experts, both stacks


@pytest.mark.full
def test_compiled_layers_give_the_same_gradient(tmp_path, monkeypatch):
    monkeypatch.setattr(runner, "BACKEND", "aot_eager")
    folder = save_model(tmp_path, "qwen3_moe")
    assert_same_tensors(grads(*load(folder, compile=True, recompute=True)), grads(*load(folder)))


def test_a_run_resumes_exactly_and_plain_peft_gives_the_loss_that_it_evaluated(tmp_path):
    arguments = make_config(tmp_path, "qwen3_moe"), "lora.dropout=0.1", "model.router_balance=0"
    arguments += (f"eval.path={tmp_path / 'rows.jsonl'}",)
    train(*arguments, "--stop-after", 1)
    train(*arguments)
    train(*arguments, f"output={tmp_path / 'unbroken'}")
    assert_same_run(tmp_path / "run", tmp_path / "unbroken")
    assert all(weight.any() for weight in exported(tmp_path / "run").values())
    peer = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "run/export")
    loss = plain_sft_loss(peer, list(fstep.data.load(make_rows(), fstep.models.load(tmp_path / "model")[0].tokenizer)))
    assert loss.item() == pytest.approx(history(tmp_path / "run")[-1]["eval/loss"], rel=1e-5)


@pytest.mark.parametrize(
    "keys",
    [
        ("execution.shard=true", "model.quantize=nf4", "execution.recompute=false"),
        pytest.param(("execution.shard=true", "execution.recompute=true"), marks=pytest.mark.full),
        pytest.param(("execution.shard=true", "execution.precision=bf16"), marks=pytest.mark.full),
        pytest.param(("execution.tensor_parallel=2",), marks=pytest.mark.full),
    ],
    ids=" ".join,
)
def test_two_ranks_train_the_adapter_that_one_does(keys, groups, tmp_path):
    config = make_config(tmp_path, "qwen3_moe", num_experts=2 if "bf16" in keys[-1] else 8, initializer_range=0.05)
    arguments = config, "lora.dropout=0.1", "optimizer.kind=sgd", "optimizer.lr=1"
    groups(2).train(*arguments, *keys, "execution.microbatch_tokens=25")
    train(*arguments, *(key for key in keys if key.startswith("model.")), f"output={tmp_path / 'one'}")
    assert_same_tensors(exported(tmp_path / "run"), exported(tmp_path / "one"), 0.05 if "bf16" in keys[-1] else 1e-4)
