"""A mixture's update uses the experts that each token had when it was sampled. The peer is transformers' own model."""

from unittest import mock

import numpy as np
import pytest
import torch

import fstep
from fstep.data import Example, Tokens
from fstep.models import decoding, sampler
from fstep.models.routing import Passage, along
from tests.cases import full
from tests.families import assert_same_tensors, gradients, plain_model, save_family, save_model, target_logprobs
from tests.objectives.variants import moved
from tests.runs import history, on_policy, train

PROMPTS = [Example((Tokens(ids, [0] * len(ids)),), id=n) for n, ids in enumerate([[5, 6, 7, 8, 9], [5, 6, 20], [30]])]


def picked_by(model, ids):
    """[tokens, layers, k]: what each layer's router picks for these tokens."""
    picks, topk = [], torch.topk
    with mock.patch("torch.topk", lambda *args, **kwargs: picks.append(topk(*args, **kwargs)) or picks[-1]):
        model(torch.tensor(ids)[None], use_cache=False)
    return torch.stack([pick.indices for pick in picks], 1)


def with_picks(model, tokens, picks):
    """The targets' log-probabilities under these picks, and for each the share of layers that would pick others."""
    layers, topk, differs = iter(picks.unbind(1)), torch.topk, []

    def held(scores, k, dim):
        chosen = next(layers)
        differs.append((topk(scores, k, dim).indices.sort().values != chosen.sort().values).any(1))
        return scores.gather(dim, chosen), chosen

    with mock.patch("torch.topk", held):
        logprobs = target_logprobs(model, tokens)
    return logprobs, torch.stack(differs).float().mean(0)[tokens.targets - 1]


@pytest.mark.parametrize(
    ("family", "options", "budget"),
    [
        ("qwen3_moe", {}, 999),
        ("qwen3_moe", {"packed": False}, 999),
        full("qwen3_moe", {"recompute": True}, 999),
        full("qwen3_moe", {}, 8),
        full("jamba", {}, 999),
    ],
    ids=str,
)
def test_newer_weights_train_with_the_experts_that_sampled(family, options, budget, tmp_path):
    folder = save_family(tmp_path, family)
    model, old = fstep.models.load(folder, router_balance=0.0, **options)
    stop = model.tokenizer.convert_ids_to_tokens(list(range(40, 80)))  # so that some samples end early
    episodes = fstep.objectives.actor(model, max_new_tokens=9, stop=stop).play(old, PROMPTS, 2, fstep.Key(0))
    examples = [episode.example(index, advantage=1.0) for index, episode in enumerate(episodes)]
    state = fstep.init(moved(old, scale=0.03), fstep.optim.SGD(0.1))
    step = fstep.accumulate(fstep.objectives.policy_loss(model, clip_low=0.999, clip_high=1000.0))
    found = step.gradient(state, model.microbatches(examples, budget))

    sampling, training = plain_model(folder), plain_model(folder)
    training.load_state_dict(state.params, strict=False)
    rows = [example.sequences[0] for example in examples]
    results = [with_picks(training, tokens, picked_by(sampling, tokens.ids)) for tokens in rows]
    logprobs, differs = map(torch.cat, zip(*results, strict=True))
    sampled = torch.tensor([logprob for episode in episodes for logprob in episode.logprobs])
    (-(logprobs - sampled).exp().mean()).backward()
    assert len({len(episode.tokens) for episode in episodes}) > 1
    assert 0 < found.metrics["routing_changed"] == pytest.approx(differs.mean().item())
    assert_same_tensors(found.grads, gradients(training))


def test_a_model_routes_freely_unless_it_is_asked_to_replay(tmp_path):
    model, old = fstep.models.load(folder := save_model(tmp_path, "qwen3_moe"))
    (episode,) = fstep.objectives.actor(model, max_new_tokens=9).play(old, PROMPTS[:1], 1, fstep.Key(0))
    new, peer, example = moved(old, scale=0.1), plain_model(folder), episode.example(0)
    peer.load_state_dict(new)
    free, held = (model(new, model.batch([example]), replay=replay).logprobs() for replay in (False, True))
    torch.testing.assert_close(free, target_logprobs(peer, example.sequences[0]), atol=1e-4, rtol=0)
    assert not held.allclose(free, atol=1e-2)
    with pytest.raises(fstep.InputError, match="same id"):
        model(new, model.batch([example, example]), replay=True)


@pytest.mark.parametrize("recorded", [False, full(True)])
def test_later_turns_and_a_recorded_step_give_the_routes_of_a_plain_pass(recorded, tmp_path, monkeypatch):
    monkeypatch.setattr(decoding, "_RECORDED_WIDTH", 0 if recorded else 999)
    model, params = fstep.models.load(folder := save_model(tmp_path, "qwen3_moe"))
    session = sampler.Session(model, params, fstep.models.Decoding(18), remember=1, routes=True)
    first = session([sampler.Request(0, n, [5, 6, 7], 18) for n in range(2)], fstep.Key(0))
    contexts = [[5, 6, 7, *reply.ids, 8, 9] for reply in first]
    second = session([sampler.Request(0, n, context, 4) for n, context in enumerate(contexts)], fstep.Key(1))
    for context, earlier, later in zip(contexts, first, second, strict=True):
        ids = [*context, *later.ids]
        routes = along(ids, [earlier.passage, later.passage])
        assert len(later.passage.prompt) < len(context)
        assert routes[:-1].tolist() == picked_by(plain_model(folder), ids[:-1]).flatten(1).tolist()
        assert (routes[-1] == -1).all()


@pytest.mark.full
@pytest.mark.parametrize("lora", [{}, {"targets": ("q_proj",), "train": ("experts",)}], ids=str)
def test_routing_is_held_under_any_adapter(lora, tmp_path):
    model, old = fstep.models.load(save_model(tmp_path, "qwen3_moe"), lora=fstep.models.LoraConfig(**lora))
    (episode,) = fstep.objectives.actor(model, max_new_tokens=20).play(old, PROMPTS[:1], 1, fstep.Key(0))
    assert model(moved(old, scale=0.3), model.batch([episode.example(0)]), replay=True).rerouted.any()


def test_a_rewritten_context_takes_no_routes_from_beyond_where_it_differs():
    first = Passage([1, 2, 3, 4], np.array([[10], [20]]), np.array([[30], [40]]), {})
    second = Passage([1, 2, 9, 8], np.array([[21], [90]]), np.array([[80]]), {})
    assert along([1, 2, 9, 8, 7], [first, second]).ravel().tolist() == [10, 20, 90, 80, -1]


def test_the_load_of_a_layer_is_its_busiest_expert_over_the_mean(tmp_path):
    model, params = fstep.models.load(folder := save_model(tmp_path, "qwen3_moe"))
    objective = fstep.objectives.grpo(
        model, [lambda completions: [1.0] * len(completions)], group_size=2, max_new_tokens=5
    )
    updates = objective.prepare(params, PROMPTS, fstep.Key(0))
    rows = [example.sequences[0] for example in updates.updates[0]]
    picks = torch.cat([picked_by(plain_model(folder), tokens.ids)[tokens.targets - 1] for tokens in rows])
    for layer in range(2):
        counts = picks[:, layer].flatten().bincount(minlength=4).float()
        assert updates.metrics[f"expert_load/{layer}"] == pytest.approx((counts.max() / counts.mean()).item())


@pytest.mark.parametrize(("method", "keys"), [("grpo", ["objective.lag=1"]), full("ppo", ["objective.epochs=2"])])
def test_a_run_logs_how_much_routing_was_held(method, keys, tmp_path):
    train(*on_policy(tmp_path, method, "qwen3_moe"), *keys, "optimizer.lr=0.05")
    last = history(tmp_path / "run")[-1]
    assert 0 < last["routing_changed"] < 1
    assert 1 <= last["expert_load/1"] <= 2
