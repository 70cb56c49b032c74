"""What a step and a sampled token may ask of a GPU. The limits are a tenth or so above today's counts."""

import pytest
import torch

import fstep
from fstep import testing
from fstep.data import Example, Tokens
from fstep.gpu_check import twins
from fstep.models import Decoding, LoraConfig
from fstep.models.decoding import Replayed
from fstep.models.sampler import Request, Session, draw
from fstep.objectives.interface import updates_of
from tests.simulator.trace import tracing

# Launches, kilobytes moved and kilobytes held at the peak, for two microbatches of a two-layer model.
BUDGETS = {
    ("dense", "sft"): (480, 4120, 370),
    ("dense", "LoRA with dropout"): (750, 2790, 120),
    ("dense", "dpo"): (710, 5970, 470),
    ("dense", "kto"): (1010, 6150, 460),
    ("dense", "reward"): (510, 3900, 290),
    ("dense", "distill"): (690, 6160, 440),
    ("dense", "grpo"): (620, 5020, 460),
    ("dense", "ppo"): (680, 4080, 340),
    ("mixture", "sft"): (960, 32560, 1790),
    ("hybrid", "sft"): (1420, 14120, 630),
}


def traced_step(model, params, objective, parts):
    state = fstep.init(params, fstep.optim.AdamW(1e-3), clip_norm=1e-6)
    with tracing() as trace:
        state, _ = fstep.accumulate(objective, donate=True)(state, [model.batch(part) for part in parts])
    assert state.updates == 1
    return trace


@pytest.mark.parametrize(("family", "case"), BUDGETS)
def test_a_step_reads_the_device_once_and_keeps_to_its_budget(family, case, load, counting):
    kind, head, make = twins.OBJECTIVES.get(case, twins.OBJECTIVES["sft"])
    model, params = load(family, head=head, **twins.VARIANTS.get(case, {}))
    if kind == "prompt":
        fstep.models.sample(model, params, [[3]], 1, Decoding(2), fstep.Key(0))
    counting()
    window = updates_of(make(model, params), params, testing.ragged_examples(kind, 4), fstep.Key(0)).updates[0]
    trace = traced_step(model, params, make(model, params), [window[:2], window[2:]])
    assert trace.syncs.total() == 1, trace.syncs
    found = len(trace.launches), sum(launch.bytes for launch in trace.launches) // 1000, trace.peak // 1000
    assert all(used <= allowed for used, allowed in zip(found, BUDGETS[family, case], strict=True)), found


def test_a_weight_is_cast_once_an_update_and_experts_multiply_in_bf16(load, counting):
    (model, params), examples = load("mixture"), testing.ragged_examples(count=3)
    counting()
    trace = traced_step(model, params, fstep.objectives.sft(model), [[example] for example in examples])
    assert {launch.dtype for launch in trace.launches if launch.flops and "grouped" in launch.name} == {torch.bfloat16}
    casts = [launch.bytes for launch in trace.launches if launch.name in ("cast", "_round")]
    assert casts.count(6 * params["lm_head.weight"].numel()) == 1
    # The experts' gradients come in bf16, and are widened for each of the three microbatches.
    assert casts.count(6 * params["model.layers.0.mlp.experts.gate_up_proj"].numel()) == 2 * (1 + 3)


def test_frozen_experts_and_a_reference_policy_are_held_in_bf16(load):
    model, _ = load("mixture", lora=LoraConfig(targets=("q_proj",)))
    assert {weight.dtype for name, weight in model.frozen.items() if "experts" in name} == {torch.bfloat16}
    model, params = load("dense")
    copy = model.frozen_copy(params)
    assert {copy[name].dtype for name in copy if "proj" in name} == {torch.bfloat16}
    assert all(copy[name].float().equal(params[name]) for name in params)


def test_a_shared_prompt_takes_no_more_memory_than_the_budget_counts(load, counting):
    model, params = load("dense", lora=LoraConfig())
    counting()
    shared = [Example((Tokens([3] * 200 + [4 + n, 5], [0] * 201 + [1]),)) for n in range(40)]
    alone = [Example((Tokens([3] * 200 + [5] * 41, [0] * 201 + [1] * 40),))]  # as many nodes, and as many targets
    assert len(model.microbatches(shared, 280)) == 1
    peaks = [traced_step(model, params, fstep.objectives.sft(model), [rows]).peak for rows in (shared, alone)]
    paths = 2 * 8 * 40 * 202  # a forest lists each sequence's nodes, with and without the tails
    assert peaks[0] - paths < 1.02 * peaks[1]


@pytest.mark.parametrize("family", ["dense", "mixture", "hybrid"])
def test_sampling_replays_a_graph_casts_no_weight_and_reads_once_in_16_tokens(family, load, counting):
    model, params = load(family)
    fstep.models.sample(model, params, [[3]], 1, Decoding(2), fstep.Key(0))
    counting()
    traces = []
    for tokens in (4, 20):
        with tracing() as trace:
            fstep.models.sample(model, params, [[3, 4], [5]], 2, Decoding(tokens), fstep.Key(0))
        traces.append(trace)
    assert [trace.syncs.total() for trace in traces] == [1, 2]
    later = traces[1].launches[len(traces[0].launches) :]
    assert sum(not launch.name.startswith("replayed") for launch in later) <= 16 * 3  # drawing a token
    assert {launch.bytes for launch in later if "cast" in launch.name or "_round" in launch.name}.isdisjoint(
        6 * weight.numel() for name, weight in params.items() if "proj" in name and weight.numel() > 256
    )


@pytest.mark.parametrize("family", ["dense", "hybrid"])
def test_a_later_turn_starts_from_the_cache_and_reads_the_device_no_more_often(family, load, counting):
    model, params = load(family)
    session, requests = Session(model, params, Decoding(4), True), [Request(0, n, [3, 4], 4) for n in range(2)]

    def turn(number):
        pairs = zip(requests, session(requests, fstep.Key(number)), strict=True)
        return [Request(0, r.sample, [*r.ids, *reply.ids, 5], 3 + r.sample) for r, reply in pairs]

    for number in range(2):
        requests = turn(number)
    counting()
    with tracing() as trace:
        turn(2)
    assert trace.syncs.total() == 1, trace.syncs


def test_a_step_that_waits_for_the_device_is_run_and_not_captured():
    step = Replayed(lambda x: x + x.item())
    assert [step(torch.tensor([n], device="cuda")).item() for n in range(5)] == [0, 2, 4, 6, 8]


@pytest.mark.parametrize("options", [{}, {"temperature": 0.7, "top_k": 5}, {"top_p": 0.3}])
def test_a_gpu_draws_the_tokens_that_a_cpu_does(options):
    logits = 3 * torch.randn(12, 20_000, generator=torch.Generator().manual_seed(0))[:, :19_001]
    ids, decoding = torch.arange(12) * 2**59 - 2**62, Decoding(1, **options)
    expected, _ = draw(logits, decoding, fstep.Key(3), ids)
    tokens, logprobs = draw(logits.cuda(), decoding, fstep.Key(3), ids.cuda())
    assert tokens.tolist() == expected.tolist()
    by_formula = (logits / decoding.temperature).log_softmax(-1)[torch.arange(12), expected]
    torch.testing.assert_close(logprobs.cpu(), by_formula, atol=1e-4, rtol=0)
