"""Convolutions, recurrences, sinks and the general mixer, against each family's own forward."""

import attrs
import pytest
import torch
from transformers.models.qwen3_5 import modeling_qwen3_5

import fstep
from fstep.kernels import recurrence
from fstep.models import Decoding, LoraConfig, padded, sample
from fstep.parallel import Mesh
from tests.cases import full
from tests.families import HYBRIDS, PADDED, assert_same_tensors, plain_model, ragged, save_family, save_model
from tests.models.preferences import assert_same_step, fstep_step, pairs, plain_step
from tests.runs import assert_same_run, make_config, on_policy, train

PLAINLY = {"dropout": False, "router_balance": 0.0}


def families(*quick):
    return [family if family in quick else full(family) for family in (*HYBRIDS, *PADDED)]


def gradient(folder, budget=999, **options):
    model, params = fstep.models.load(folder, **options)
    params = {name: p + 0.05 if "lora_B" in name else p for name, p in params.items()}
    state = fstep.init(params, fstep.optim.SGD(lr=0.1))
    return fstep.accumulate(fstep.objectives.sft(model)).gradient(state, model.microbatches(ragged(), budget)).grads


@pytest.mark.parametrize("family", families("qwen3_5", "nemotron_h", "gpt_oss", "llama4_text"))
def test_dpo_equals_a_plain_loop_at_two_budgets(family, tmp_path):
    expected = plain_step(save_family(tmp_path, family))
    for budget, recompute in ((100, True), (999, False)):
        model, params = fstep.models.load(tmp_path, recompute=recompute, **PLAINLY)
        assert model.path.split()[0] == ("padded" if family in PADDED else "packed")
        assert len(model.batch(pairs()).tokens) < 0.5 * len(model.batch(pairs()).paths)
        assert_same_step(fstep_step(model, params, budget), expected)


def sharded_step(folder):
    mesh = Mesh(shard=True)
    model, params = fstep.models.load(folder, mesh=mesh, **PLAINLY)
    loss, grads = fstep_step(model, params, 100, mesh=mesh)
    return model.path, loss, {name: grad.numpy() for name, grad in grads.items()}


@pytest.mark.parametrize("family", families("lfm2"))
def test_dpo_on_two_sharded_ranks_equals_a_plain_loop(family, groups, tmp_path):
    expected = plain_step(save_family(tmp_path, family))
    for path, loss, grads in groups(2).call(sharded_step, tmp_path):
        assert not path.startswith("plain")
        assert_same_step((loss, {name: torch.tensor(grad) for name, grad in grads.items()}), expected)


@pytest.mark.parametrize("family", families("qwen3_5", "nemotron_h", "gpt_oss", "jamba"))
def test_cached_sampling_runs_each_token_once_and_equals_uncached(family, tmp_path):
    prompts = [example.sequences[0].ids.tolist() for example in ragged()[2:6]]  # one begins another; one has 2 tokens
    model, params = fstep.models.load(save_family(tmp_path, family), **PLAINLY)
    decoding = Decoding(7, 0.3, stop=range(50))
    uncached = attrs.evolve(model, capabilities=attrs.evolve(model.capabilities, packed=None, own_cache=False))
    expected = sample(uncached, params, prompts, 2, decoding, fstep.Key(0))
    runner = model.capabilities.plain if model.capabilities.pads else model.capabilities.packed
    sizes = []
    runner.modules.model.get_input_embeddings().register_forward_pre_hook(lambda _, x: sizes.append(x[0].numel()))
    assert sample(model, params, prompts, 2, decoding, fstep.Key(0)) == expected
    lengths = [len(tokens) for group in expected for tokens in group]
    assert len(set(lengths)) > 2
    assert sum(sizes) <= sum(map(len, prompts)) + sum(lengths) - len(lengths)


@pytest.mark.parametrize("family", families("qwen3_5"))
def test_an_adapter_with_dropout_has_the_plain_paths_gradient(family, tmp_path):
    options = {"lora": LoraConfig(dropout=0.2), "recompute": True}
    expected = gradient(save_family(tmp_path, family), packed=False, **options)
    assert_same_tensors(gradient(tmp_path, 40, **options), expected, 1e-3)


@pytest.mark.parametrize("family", families("nemotron_h"))
def test_bf16_is_as_near_to_fp32_as_the_models_own_forward_is(family, tmp_path):
    exact = gradient(save_family(tmp_path, family, every_expert=True), **PLAINLY)

    def error(**options):
        found = gradient(tmp_path, precision="bf16", **PLAINLY, **options)
        return torch.nn.utils.get_total_norm([found[name] - exact[name] for name in exact])

    assert 0 < error() <= 3 * error(packed=False)


@pytest.mark.parametrize("family", [full("qwen3_5"), full("jamba")])
def test_grpo_resumes_bit_for_bit(family, tmp_path):
    arguments = *on_policy(tmp_path, "grpo"), f"model.name={save_family(tmp_path / 'hybrid', family)}"
    train(*arguments, f"output={tmp_path / 'unbroken'}")
    train(*arguments, "--stop-after", 1)
    train(*arguments)
    assert_same_run(tmp_path / "run", tmp_path / "unbroken")


def test_padded_dropout_draws_the_plain_paths_masks(tmp_path):
    folder = save_model(tmp_path, "bloom", hidden_dropout=0.2, attention_dropout=0.2)
    assert fstep.models.load(folder)[0].path.startswith("padded")
    assert_same_tensors(gradient(folder, 60), gradient(folder, packed=False))


def test_the_padded_path_runs_mlps_once_a_node_and_its_budget_counts_the_padding(tmp_path):
    model, params = fstep.models.load(save_model(tmp_path, "bloom"))
    rows = []
    inner = model.capabilities.packed.modules.model.transformer.h[0].mlp.dense_h_to_4h
    inner.register_forward_pre_hook(lambda _, x: rows.append(x[0].shape[:-1].numel()))
    model(params, batch := model.batch(pairs()))
    assert rows == [len(batch.computed.tokens)]
    for batch in model.microbatches(ragged(), 40):
        assert len(batch.spans) * max(span.length for span in batch.spans) <= 40


def test_a_mixer_with_a_wrong_output_is_not_used(tmp_path, monkeypatch):
    convolve = recurrence.convolve
    monkeypatch.setattr(recurrence, "convolve", lambda x, taps, sources: -convolve(x, taps, sources))
    model, _ = fstep.models.load(save_family(tmp_path, "lfm2"))
    assert model.path == "padded (its packed output differs from its own forward's)"


def test_a_mixer_with_a_right_output_and_a_wrong_gradient_is_not_used(tmp_path, monkeypatch):
    convolve = recurrence.convolve
    monkeypatch.setattr(recurrence, "convolve", lambda x, taps, sources: convolve(x, taps.detach(), sources))
    model, _ = fstep.models.load(save_family(tmp_path, "lfm2"))
    assert model.path == "padded (its packed gradient differs from its own forward's)"


def test_a_model_that_fails_both_probes_trains_plainly_and_says_why(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(padded, "_scatter", lambda outputs: outputs)
    train(make_config(tmp_path, "bloom", initializer_range=0.21))  # tests share the probes of equal models
    assert "plain (one of its layers would mix the sequences of a pack)" in capsys.readouterr().err


def test_other_models_in_the_process_keep_their_own_functions(tmp_path):
    before = dict(vars(modeling_qwen3_5)), modeling_qwen3_5.Qwen3_5GatedDeltaNet.forward
    peer, ids = plain_model(save_family(tmp_path, "qwen3_5")), torch.arange(4, 24).view(2, 10)
    expected = peer(ids).logits
    model, params = fstep.models.load(tmp_path)
    model(params, model.batch(pairs()))
    assert (vars(modeling_qwen3_5), modeling_qwen3_5.Qwen3_5GatedDeltaNet.forward) == before
    assert peer(ids).logits.equal(expected)
