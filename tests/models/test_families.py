"""Each family on its path, against a plain loop with transformers' own model."""

import pytest
import torch
from safetensors.torch import load_file, save_file

import fstep
from fstep.kernels import attention
from fstep.kernels.cpu import attention as tiles
from fstep.models import heads
from tests.cases import in_turn
from tests.families import (
    DROPOUT,
    FAMILIES,
    assert_same_tensors,
    gradients,
    plain_model,
    plain_sft_loss,
    ragged,
    save_model,
    target_logprobs,
)


@pytest.fixture(autouse=True)
def _several_chunks_and_blocks(monkeypatch):
    monkeypatch.setitem(heads.CHUNK_LOGITS, "cpu", 2000)
    monkeypatch.setattr(attention, "_BLOCK", 4)
    monkeypatch.setattr(tiles, "_QUERIES", 12)


def assert_trains_like_a_plain_loop(folder, path, budgets=(1, 25, 999), examples=ragged, **options):
    """Two SGD steps: stock recomputation, for one, is right on the first and wrong on the second."""
    peer = plain_model(folder)
    expected = []
    optimizer = torch.optim.SGD(peer.parameters(), lr=0.1)
    for seed in range(2):
        optimizer.zero_grad()
        (loss := plain_sft_loss(peer, examples(seed))).backward()
        expected.append((loss.item(), {name: grad.clone() for name, grad in gradients(peer).items()}))
        optimizer.step()
    model, params = fstep.models.load(folder, **options)
    assert model.path == path if path == "packed" else model.path.startswith(path)
    step = fstep.accumulate(fstep.objectives.sft(model))
    for budget in budgets:
        state = fstep.init(params, fstep.optim.SGD(lr=0.1))
        for seed, (loss, grads) in enumerate(expected):
            found = step.gradient(state, [*model.microbatches(examples(seed), budget), model.batch([])])
            assert found.metrics["loss"] == pytest.approx(loss, rel=1e-4)
            assert found.norm == pytest.approx(torch.nn.utils.get_total_norm(grads.values()).item(), rel=1e-4)
            assert_same_tensors(found.grads, grads)
            state = fstep.apply(state, found)
        fstep.models.export(model, state.params, f"{folder}/export")
        assert_same_tensors(plain_model(f"{folder}/export").state_dict(), peer.state_dict())


@pytest.mark.parametrize(("family", "recompute"), in_turn(FAMILIES, [False, True]))
def test_packed_training_equals_a_plain_loop(family, recompute, tmp_path):
    assert_trains_like_a_plain_loop(save_model(tmp_path, family), "packed", recompute=recompute)


@pytest.mark.full
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("packed", [False, True])
def test_every_budget_equals_a_plain_loop_on_long_sequences(family, packed, tmp_path):
    folder, path = save_model(tmp_path, family), "packed" if packed else "plain"
    assert_trains_like_a_plain_loop(folder, path, range(1, 400, 57), lambda seed: ragged(seed, 6), packed=packed)


LONGROPE = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [4.0] * 4, "rope_theta": 100.0}
DYNAMIC = {"rope_type": "dynamic", "factor": 8.0, "rope_theta": 100.0}


@pytest.mark.parametrize(
    ("family", "changes", "path"),
    [
        ("bloom", {}, "padded"),  # ALiBi, inside an attention of its own
        ("phi3", {"rope_parameters": LONGROPE, "original_max_position_embeddings": 12}, "packed up to 12"),
        ("phimoe", {"sliding_window": 12, "router_aux_loss_coef": 0.0, "num_local_experts": 2}, "packed up to 12"),
        ("cohere", {"logit_scale": 0.3}, "packed"),
        ("granite", {"logits_scaling": 3.0}, "packed"),
    ],
)
def test_unusual_models_are_right_on_the_path_they_take(family, changes, path, tmp_path):
    folder = save_model(tmp_path, family, **changes)
    assert_trains_like_a_plain_loop(folder, path, (999,), recompute=True, dropout=False)


def test_dynamic_rope_remembers_nothing_of_earlier_sequences(tmp_path):
    folder = save_model(tmp_path, rope_parameters=DYNAMIC, max_position_embeddings=12)
    model, params = fstep.models.load(folder)
    batch = model.batch(ragged())
    expected = torch.cat([target_logprobs(plain_model(folder), example.sequences[0]) for example in batch.examples])
    torch.testing.assert_close(model(params, batch).logprobs(), expected)


@pytest.mark.parametrize("family", ["gemma2", "llama"])
def test_a_bf16_checkpoint_trains_with_fp32_buffers_and_exports_in_bf16(family, tmp_path):
    folder = save_model(tmp_path, family, dtype=torch.bfloat16)
    model, params = fstep.models.load(folder)
    (example, *_) = ragged(scale=25)
    expected = target_logprobs(plain_model(folder), example.sequences[0])
    torch.testing.assert_close(model(params, model.batch([example])).logprobs(), expected, rtol=1e-5, atol=1e-4)
    fstep.models.export(model, params, tmp_path / "export")
    assert (tmp_path / "export/model.safetensors").read_bytes() == (tmp_path / "model.safetensors").read_bytes()


def test_chunked_logprobs_have_the_plain_gradient(tmp_path):
    folder = save_model(tmp_path, "gemma2")
    peer, (model, params) = plain_model(folder), fstep.models.load(folder)
    sum(target_logprobs(peer, example.sequences[0]).sum().square() for example in ragged()).backward()
    batch, leaves = model.batch(ragged()), {name: p.requires_grad_() for name, p in params.items()}
    batch.per_sequence(model(leaves, batch).logprobs()).square().sum().backward()
    assert_same_tensors({name: p.grad for name, p in leaves.items()}, gradients(peer))


def test_keyed_dropout_is_the_same_in_any_split_on_any_path(tmp_path):
    folder = save_model(tmp_path, "gpt2", **DROPOUT)

    def gradient(budget, seed=0, **options):
        model, params = fstep.models.load(folder, **options)
        assert model.path.startswith("packed") == options.get("packed", True)
        state = fstep.init(params, fstep.optim.SGD(lr=0.1), seed=seed)
        return fstep.accumulate(fstep.objectives.sft(model)).gradient(state, model.microbatches(ragged(), budget))

    before, whole = torch.get_rng_state(), gradient(999)
    for other in (gradient(1), gradient(30, recompute=True), gradient(30, packed=False)):
        assert_same_tensors(other.grads, whole.grads)
    off = gradient(999, dropout=False).metrics["loss"]
    assert torch.equal(torch.get_rng_state(), before)
    assert off == pytest.approx(plain_sft_loss(plain_model(folder), ragged()).item(), rel=1e-5)
    assert min(abs(whole.metrics["loss"] - other) for other in (off, gradient(999, seed=1).metrics["loss"])) > 1e-3


def test_bf16_precision_rounds_the_matmuls_and_keeps_gradients_in_fp32(tmp_path):
    peer = plain_model(save_model(tmp_path))
    plain_sft_loss(peer, ragged()).backward()
    model, params = fstep.models.load(tmp_path, precision="bf16", recompute=True)
    state = fstep.init(params, fstep.optim.SGD(lr=0.1))
    grads = fstep.accumulate(fstep.objectives.sft(model)).gradient(state, model.microbatches(ragged(), 30)).grads
    assert {grad.dtype for grad in grads.values()} == {torch.float32}
    assert_same_tensors(grads, gradients(peer), tolerance=0.1)
    with pytest.raises(AssertionError):
        assert_same_tensors(grads, gradients(peer))


def test_a_missing_weight_is_an_error_not_a_plausible_loss(tmp_path):
    model, params = fstep.models.load(save_model(tmp_path))
    del params["model.norm.weight"]
    with pytest.raises(KeyError, match=r"lacks model\.norm\.weight"):
        model(params, model.batch(ragged()))


def test_an_fp32_tensor_in_a_bf16_checkpoint_keeps_its_digits(tmp_path):
    file = f"{save_model(tmp_path, dtype=torch.bfloat16)}/model.safetensors"
    stored = {name: tensor.clone() for name, tensor in load_file(file).items()} | {"model.norm.weight": torch.rand(32)}
    save_file(stored, file)
    torch.testing.assert_close(fstep.models.load(tmp_path)[1], stored, rtol=0, atol=0, check_dtype=False)
