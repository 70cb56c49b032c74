"""A model that has learned to call a tool, under GRPO and PPO."""

import json

import pytest
import torch

import fstep
from fstep import Key, objectives, testing
from tests.cases import full
from tests.families import assert_same_tensors, gradients, plain_model
from tests.objectives.rl import agents
from tests.objectives.rl.agents import Script, ask, call, double, plain_logprobs, save_caller, varied
from tests.objectives.variants import moved
from tests.parallel.test_layouts import SGD, assert_same_result
from tests.runs import assert_same_run, history, train, write_rows
from tests.runs import call as train_from_python
from tests.tokenizer import CHATML

OPTIONS = {"max_new_tokens": 260, "max_turns": 3}


@pytest.fixture(scope="module")
def caller(tmp_path_factory):
    return save_caller(tmp_path_factory.mktemp("caller"))


def prompts(model, count=2):
    return list(fstep.data.load([ask("go")] * count, model.tokenizer, kinds=("prompt",)))


def config(caller, folder, kind):
    own = {"group_size": 3, "minibatches": 2} if kind == "grpo" else {"epochs": 2}
    functions = {"tools": [f"{agents.__file__}:double"], "rewards": [f"{agents.__file__}:varied"]}
    settings = {
        "output": str(folder / "run"),
        "model": {"name": caller},
        "data": {"path": write_rows(folder / "rows.jsonl", [ask("go")] * 6)},
        "objective": {"kind": kind, **functions, **OPTIONS, **own},
        "train": {"batch_size": 3, "steps": 2},
    }
    (folder / "config.json").write_text(json.dumps(settings))
    return folder / "config.json"


@pytest.mark.parametrize(
    ("kind", "layout"),
    [("grpo", ()), *(full("ppo", (key,)) for key in ("execution.shard=true", "execution.tensor_parallel=2"))],
)
def test_a_run_with_a_tool_resumes_bit_for_bit_and_is_the_same_on_two_ranks(kind, layout, caller, groups, tmp_path):
    arguments = config(caller, tmp_path, kind), *SGD, "optimizer.lr=0.002"
    train(*arguments, f"output={tmp_path / 'unbroken'}")
    train(*arguments, "--stop-after", 1)
    train(*arguments)
    assert_same_run(tmp_path / "run", tmp_path / "unbroken")
    rows = history(tmp_path / "run")
    assert all(row["tool_calls"] > row["failed_tool_calls"] and row["turns"] > 1 and row["grad_norm"] for row in rows)
    groups(2).train(*arguments, *layout, "execution.microbatch_tokens=100", f"output={tmp_path / 'two'}")
    assert_same_result(tmp_path / "two", tmp_path / "run")
    shown = [(tmp_path / run / "samples.jsonl").read_text() for run in ("run", "two")]
    assert shown[0] == shown[1]
    assert '"role": "tool"' in shown[0]


def test_the_loss_is_a_plain_loops_over_the_recorded_episodes_and_the_cache_changes_no_token(caller, monkeypatch):
    (model, params), peer, seen = fstep.models.load(caller), plain_model(caller), []

    def record(completions, completion_ids):
        seen.append((completions, varied(completion_ids)))
        return seen[-1][1]

    options = {"tools": [double], "group_size": 6, "normalization": "sequence", **OPTIONS}
    (examples,) = (objective := objectives.grpo(model, [record], **options)).prepare(params, prompts(model, 1), Key(0))
    monkeypatch.setattr("fstep.models.decoding.device_memory", lambda device: 0)
    objective.prepare(params, prompts(model, 1), Key(0))
    (episodes, rewards), again = seen
    assert again == (episodes, rewards)
    assert {len(messages) for messages in episodes} >= {1, 3}
    rewards = torch.tensor(rewards)
    gains = (rewards - rewards.mean()) / (rewards.std() + 1e-4)
    logprobs = [plain_logprobs(peer, example) for example in examples]
    sum(-gain * (own - own.detach()).exp().mean() / 6 for gain, own in zip(gains, logprobs, strict=True)).backward()
    state = fstep.init(params, fstep.optim.SGD(lr=0.1))
    assert_same_tensors(
        fstep.accumulate(objective).gradient(state, model.microbatches(examples, 450)).grads, gradients(peer)
    )


def test_an_export_writes_tools_as_training_did_and_python_passes_them_as_objects(tmp_path):
    fstep.models.export(*testing.tiny_model(), tmp_path / "model")
    objective = {"kind": "ppo", "tools": [double], "rewards": [varied], "loss": squared, "max_new_tokens": 3}
    settings = {"output": str(tmp_path / "run"), "model": {"name": str(tmp_path / "model")}, "objective": objective}
    train_from_python(settings, data=[ask("go")] * 2)
    tokenizer = fstep.models.load(tmp_path / "run/export")[0].tokenizer
    assert '"name": "double"' in tokenizer.apply_chat_template(ask("go")["prompt"], tools=[double], tokenize=False)


def squared(logprobs, old_logprobs, advantages):
    return (logprobs - old_logprobs).square() - advantages * logprobs / len(logprobs)


def by_formula(loss, new, old, gain):
    ratio = (new - old).exp()
    if loss == "cispo":
        return -(ratio.clamp(max=1.01).detach() * gain * new)
    if loss == "gspo":
        ratio = (new - old).mean().exp().expand(len(new))
    return squared(new, old, gain) if callable(loss) else -torch.minimum(ratio * gain, ratio.clamp(0.99, 1.01) * gain)


@pytest.mark.parametrize("loss", ["clipped", "gspo", "cispo", squared])
def test_each_loss_follows_its_formula_over_episodes_with_branches_in_any_split(loss, roomy):
    """The template drops reasoning from earlier turns, so each episode is two sequences."""
    template = "{# <think></think> #}" + CHATML.replace("m.content", "m.content.split('</think>')[-1]")
    model, start = fstep.models.load(roomy[0].info.name, chat_template=template)
    script, peer = Script("<think>one</think>" + call(n=1), "yes"), plain_model(model.info.name)

    def ragged(*arguments):
        groups = script(*arguments)
        return [[[10 + n] * n + ids for n, ids in enumerate(group)] for group in groups]

    bounds = {} if callable(loss) else {"clip_high": 0.01} if loss == "cispo" else {"clip_low": 0.01}
    bounds |= {"normalization": "sequence"} if loss == "gspo" else {}
    objective = objectives.grpo(
        model, [varied], sampler=ragged, tools=[double], loss=loss, group_size=3, epochs=2, **bounds
    )
    examples, now = next(iter(objective.prepare(start, prompts(model, 1), Key(0)))), moved(start, 1, 0.02)
    assert [len(example.sequences) for example in examples] == [2, 2, 2]
    with torch.no_grad():
        old = [plain_logprobs(peer, example) for example in examples]
    peer.load_state_dict(now)
    parts = [
        by_formula(loss, plain_logprobs(peer, e), o, e.fields["advantage"]) for e, o in zip(examples, old, strict=True)
    ]
    (expected := sum(part.mean() for part in parts) / 3 if loss == "gspo" else torch.cat(parts).mean()).backward()
    for budget in (1, 10**4):
        actual = fstep.accumulate(objective).gradient(
            fstep.init(now, fstep.optim.SGD(lr=0.1)), model.microbatches(examples, budget)
        )
        assert actual.metrics["loss"] == pytest.approx(expected.item(), rel=1e-3, abs=1e-5)
        assert_same_tensors(actual.grads, gradients(peer))
    assert callable(loss) or 0 < actual.metrics["clip_fraction"] < 1
