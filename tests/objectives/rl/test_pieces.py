"""Changing one piece: advantages, the entropy bonus, refilling, and the state of `prepare`."""

import asyncio
import math
import os

import attrs
import pytest
import torch

import fstep
from fstep import InputError, Key, objectives, testing
from fstep.objectives import PrepareContext, Updates
from fstep.objectives.rl import checks
from fstep.parallel import Mesh
from tests.cases import full
from tests.families import assert_same_tensors, gradients, plain_model, save_model
from tests.models.vllm_stand_in import StandIn
from tests.objectives.rl.agents import Script, ask, call, double, plain_logprobs, play, varied
from tests.objectives.rl.test_lag import ROWS, settings
from tests.runs import assert_same_run, history, stop_at, write_rows
from tests.runs import call as train
from tests.sweeps import calling
from tests.test_docs import blocks

PROMPTS = testing.ragged_examples("prompt", 2)


def gradient(model, params, objective, examples):
    state = fstep.init(params, fstep.optim.SGD(lr=0.1))
    return fstep.accumulate(objective).gradient(state, model.microbatches(examples, 300))


@pytest.mark.filterwarnings("ignore:objective.engine draws")
@pytest.mark.parametrize("engine", [False, True])
def test_grpos_own_advantage_as_a_users_function_gives_the_same_update_with_tools(engine, tmp_path):
    exec(blocks("docs/rl-recipes.md", "python")[0], names := {})
    calling.save(save_model(tmp_path / "base"), tmp_path / "model")
    model, params = fstep.models.load(tmp_path / "model")
    rows = list(fstep.data.load([ask("go"), ask("on")], model.tokenizer, kinds=("prompt",)))
    grads = []
    with StandIn(tmp_path / "model") as server:
        for own in ({}, {"advantage": names["standardized"]}):
            options = {"tools": [double], "max_new_tokens": 100, "max_turns": 2, "group_size": 3, **own}
            objective = objectives.grpo(model, [varied], engine=server.url if engine else None, **options)
            updates = objective.prepare(params, rows, Key(0))
            assert updates.metrics["tool_calls"]
            grads.append(gradient(model, params, objective, updates.updates[0]))
    assert grads[0].norm > 0
    assert_same_tensors(grads[1].grads, grads[0].grads, 1e-6)


@pytest.mark.parametrize("unit", ["episode", "turn", "token"])
def test_an_advantage_for_each_episode_turn_or_token_weighs_those_tokens(unit, roomy):
    model, params = roomy

    def advantage(rewards, episodes):
        sizes = {"turn": len(episodes[0].turns), "token": len(episodes[0].tokens)}
        return [reward + (torch.arange(sizes[unit]) if unit in sizes else 1) for reward in rewards]

    script = Script(call(n=1), "no")
    updates, _ = play(model, params, script, tools=[double], advantage=advantage)
    first, second = map(len, script.said)
    added = {"episode": [1] * (first + second), "turn": [0] * first + [1] * second, "token": range(first + second)}
    peer = plain_model(model.info.name)
    gains = [reward + torch.tensor(added[unit]) for reward in (0, 1)]
    logprobs = [plain_logprobs(peer, example) for example in updates.updates[0]]
    (-torch.cat(gains) * torch.cat(logprobs)).mean().backward()
    actual = gradient(model, params, objectives.policy_loss(model), updates.updates[0])
    assert_same_tensors(actual.grads, gradients(peer))


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (lambda rewards: rewards[1:], "returned 2 values for 3 completions"),
        (lambda rewards: [[1.0, 2.0]] * 3, r"returned 2 numbers for an episode of 1 turn\(s\) and 4 token\(s\)"),
        (lambda rewards: [math.nan] * 3, "returned nan, not a finite number"),
        (lambda rewards: [[0, 0, math.inf, 0]] * 3, "returned inf, not a finite number"),
        (lambda rewards: [None] * 3, "returned None, not a finite number"),
        (lambda rewards: rewards[9], r"raised IndexError\(.*\)"),
    ],
)
def test_a_bad_advantage_names_the_function_and_the_row(result, message, roomy):
    def mine(rewards, number):
        return result(rewards) if number[0] == 1 else rewards

    model, params = roomy
    rows = list(fstep.data.load(ROWS[:2], model.tokenizer, kinds=("prompt",)))
    objective = objectives.grpo(model, [varied], advantage=mine, group_size=3, max_new_tokens=4)
    with pytest.raises(InputError, match=f"The advantage mine {message}, on {rows[1].origin}\\."):
        objective.prepare(params, rows, Key(0))


def test_a_run_with_a_bad_advantage_saves_and_stops(student, tmp_path):
    def mine(rewards, step):
        return rewards[step:]

    with pytest.raises(InputError, match="The advantage mine returned 2 values"):
        train(settings(student, tmp_path / "run", advantage=mine), data=ROWS)
    assert [path.name for path in tmp_path.glob("run/checkpoints/*")] == ["step-000001"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"advantage": varied, "scale_rewards": False}, "scale_rewards is not used by your own advantage"),
        ({"advantage": "mean"}, "advantage cannot be 'mean'"),
        ({"advantage": lambda scores: scores}, "advantage cannot be called .*'scores'"),
        ({"max_refills": 2}, "max_refills is not used without objective.refill"),
        ({"lag": -1}, "lag cannot be -1"),
        ({"rewards": [{"source": "final_number", "split": True}]}, "split is for your own functions"),
    ],
)
def test_bad_settings_are_refused(options, message, student, tmp_path):
    with pytest.raises(InputError, match=message):
        train(settings(student, tmp_path / "run", **options), data=ROWS)


@pytest.mark.parametrize("method", ["grpo", "ppo"])
def test_the_entropy_bonus_adds_the_gradient_of_the_mean_entropy(method, student):
    model, params = fstep.models.load(student, head="value" if method == "ppo" else "lm")
    made = [getattr(objectives, method)(model, [varied], beta=0, max_new_tokens=3, entropy_weight=w) for w in (0, 0.5)]
    (examples,) = made[0].prepare(params, PROMPTS, Key(0))
    without, bonus = (gradient(model, params, objective, examples).grads for objective in made)
    peer = plain_model(student)
    logits = [peer(torch.tensor(s.ids)[None]).logits[0, s.targets - 1] for e in examples for s in e.sequences]
    (-0.5 * torch.distributions.Categorical(logits=torch.cat(logits)).entropy().mean()).backward()
    assert_same_tensors({name: bonus[name] - without[name] for name in gradients(peer)}, gradients(peer), 1e-3)


def test_the_penalty_for_overlong_answers_follows_dapos_formula():
    assert checks.overlong([[0] * n for n in (1, 6, 7, 10, 11)], limit=10, buffer=4) == [0, 0, -0.25, -1, -1]


# Refilling.


@pytest.mark.parametrize("stream", [False, full(True)])
@pytest.mark.parametrize(
    ("lag", "expected"),
    [(0, [[0, 1, 2], [3, 4, 5], [6, 0, 1]]), (1, [[0, 1, 4], [2, 3, 0, 1], [5, 6, 4]])],
)
def test_refilling_takes_the_next_prompts_and_a_resume_goes_on_after_them(lag, expected, stream, student, tmp_path):
    """Every third prompt gets equal rewards. With a lag, a later step has its window first, even past the end."""
    played, trained = {}, {}

    def uneven(number, step):
        played.setdefault(step, []).extend(number[::3])
        return [bool(n % 3) and index % 3 for index, n in enumerate(number)]

    def noted(rewards, number, step):
        trained.setdefault(step, []).append(number[0])
        return rewards

    def run(output, *callbacks):
        config = settings(student, tmp_path / output, 3, rewards=[uneven], advantage=noted, refill=True, lag=lag)
        config["data"] |= {"stream": stream, "path": write_rows(tmp_path / "rows.jsonl", ROWS[:7])}
        train(config, callbacks=callbacks)

    run("unbroken")
    assert [played[step] for step in range(3)] == expected
    assert [trained[step] for step in range(3)] == [[n for n in numbers if n % 3] for numbers in expected]
    rows = history(tmp_path / "unbroken")
    assert [(row["examples"], row["refilled_prompts"]) for row in rows] == [
        (len(numbers), sum(n % 3 == 0 for n in numbers)) for numbers in expected
    ]
    run("run", stop_at(1))
    run("run")
    assert_same_run(tmp_path / "run", tmp_path / "unbroken")


def test_refilling_stops_at_its_limit_and_says_why(student, tmp_path):
    def never(completions):
        return [0] * len(completions)

    config = settings(student, tmp_path / "run", rewards=[never], refill=True, max_refills=2)
    why = r"max_refills, 2: each of 6 prompts got one reward for its whole group \(all 0.0\)"
    with pytest.warns(UserWarning, match=f"{why}|has given"), pytest.raises(InputError, match=f"{why}.*for 3 steps"):
        train(config, data=ROWS)
    assert [(row["examples"], bool(row["skipped"])) for row in history(tmp_path / "run")] == [(6, True)] * 2


def test_refilling_replaces_a_group_that_is_wholly_masked(student):
    model, params = fstep.models.load(student)
    replies = iter([[[5, 6], [5, 7]], [[5, 2], [6, 7]]])  # only one of them ends
    options = {"group_size": 2, "max_new_tokens": 2, "refill": True, "mask_cut_off": True}
    objective = fstep.objectives.grpo(model, [varied], sampler=lambda *_: [next(replies)], **options)
    first, second = fstep.testing.ragged_examples("prompt", 2)
    updates = objective.prepare(params, [first], Key(0), fstep.objectives.PrepareContext(draw=lambda count: [second]))
    assert [len(example.sequences[0].targets) for example in updates.updates[0]] == [2, 0]


def test_group_advantages_take_a_tensor_and_refuse_what_they_cannot_use():
    assert fstep.objectives.group_advantages(torch.tensor([1.0, 0.0]), scale_rewards=False) == [0.5, -0.5]
    for arguments in ([1.0, 0.0], "median"), ([1.0, float("nan")],):
        with pytest.raises(InputError, match=r"median|finite"):
            fstep.objectives.group_advantages(*arguments)


# State.


def counting(model, plain=False, lag=0, value=None):
    """The loss reports the rows that `prepare` has counted."""

    def prepare(params, window, key, context):
        def counted(extra):
            return value or {"rows": (extra or {"rows": 0})["rows"] + len(window)}

        return Updates([window], extra=counted(context.extra) if plain else counted)

    def loss(prediction, batch, context):
        fit = fstep.Sum(-prediction.logprobs().sum(), len(batch.targets))
        return fstep.Loss({"fit": fit}, {"rows": fstep.Sum((context.extra or {"rows": 0})["rows"], 1)})

    return attrs.evolve(objectives.objective(model, loss, prepare=prepare), lag=lag)


def count(student, output, *callbacks, **options):
    config = settings(student, output, 3) | {"objective": {"options": options}, "eval": {"every": 1, "samples": 0}}
    rows = [{"text": row["prompt"]} for row in ROWS]
    return train(config, data=rows, eval_data=rows[:5], objective=counting, callbacks=callbacks)


@pytest.mark.parametrize("options", [{"plain": True}, {"lag": 2}])
def test_extra_is_saved_with_the_step_and_evaluation_cannot_change_it(options, student, tmp_path):
    count(student, tmp_path / "run", stop_at(1), **options)
    assert count(student, tmp_path / "run", **options).state.extra == {"rows": 6}
    rows = [row for row in history(tmp_path / "run") if row["step"]]
    assert [(row["rows"], row["eval/rows"]) for row in rows] == [(2, 2), (4, 4), (6, 6)]


def test_an_extra_that_a_lag_would_lose_is_refused(student, tmp_path):
    with pytest.raises(InputError, match="Return a function of the latest"):
        count(student, tmp_path / "run", plain=True, lag=1)


def test_an_extra_that_cannot_be_saved_is_refused_at_once():
    state = fstep.init({"w": torch.ones(1)}, fstep.optim.SGD(0.1))
    with pytest.raises(InputError, match="prepare's extra/seen is a set"):
        objectives.interface.with_extra_of(Updates([], extra={"seen": {1}}), state)


def test_a_fourth_parameter_with_a_default_and_another_name_is_not_the_context(roomy):
    made = objectives.objective(roomy[0], None, prepare=lambda params, window, key, times=2: [window] * times)
    assert made.prepare({}, [1], Key(0), PrepareContext()) == [[1], [1]]


def test_a_reward_gets_the_step_only_if_it_names_it_and_an_episode_has_that_of_its_weights(roomy):
    seen = []

    def named(completions, step):
        return [step] * len(completions)

    def everything(completions, **columns):
        seen.extend(columns)
        return [0] * len(completions)

    objective = objectives.grpo(roomy[0], [named, everything], max_new_tokens=1)
    episode = objective.prepare(roomy[1], PROMPTS, Key(0), PrepareContext(step=7, lag=2)).episodes[0]
    assert (episode.rewards, episode.step, "step" in seen) == ({"named": 7, "everything": 0}, 5, False)


# Nothing waits without need.


def test_async_rewards_run_together(roomy):
    barrier = asyncio.Barrier(2)

    async def meet(completions):
        await barrier.wait()
        return [1] * len(completions)

    rewards = [objectives.Reward(meet, name=name) for name in "ab"]
    objective = objectives.grpo(roomy[0], rewards, max_new_tokens=1, reward_timeout=30)
    assert objective.prepare(roomy[1], PROMPTS, Key(0)).metrics["reward"] == 2


def test_of_async_rewards_the_one_that_hangs_is_named(roomy):
    async def quick(completions):
        return [1] * len(completions)

    async def stuck(completions):
        await asyncio.sleep(600)

    objective = objectives.grpo(roomy[0], [quick, stuck], max_new_tokens=1, reward_timeout=0.3)
    with pytest.raises(InputError, match="stuck did not return within"):
        objective.prepare(roomy[1], PROMPTS, Key(0))


def _where_each_ran(folder):
    rank = int(os.environ["RANK"])

    class Place:
        def reset(self):
            return None

        def respond(self, messages):
            return None

        def get_reward(self):
            return rank

    def where(completions):
        return [rank] * len(completions)

    def reader(environments):
        return [environment.get_reward() for environment in environments]

    model, params = fstep.models.load(folder, mesh=Mesh())
    rows = list(fstep.data.load([ask("go"), ask("on")], model.tokenizer, kinds=("prompt",)))
    dealt = [objectives.Reward(where, name=name, split=name == "split") for name in ("first", "second", "split")]
    cases = [(dealt, {}), ([], {"tool_concurrency": 1}), ([reader], {}), ([objectives.Reward(reader, split=True)], {})]
    seen = []
    for rewards, options in cases:
        objective = objectives.grpo(model, rewards, environment=Place, max_new_tokens=2, group_size=2, **options)
        episodes = objective.prepare(params, rows, Key(0)).episodes
        seen.append({name: [episode.rewards[name] for episode in episodes] for name in episodes[0].rewards})
    return seen


def test_tools_and_rewards_are_spread_over_the_ranks_where_they_can_be(student, groups):
    first, by_prompt = [0] * 4, [0, 0, 1, 1]
    expected = [
        {"first": first, "second": [1] * 4, "split": by_prompt, "Place": by_prompt},
        {"Place": first},
        {"reader": first, "Place": first},
        {"reader": by_prompt, "Place": by_prompt},
    ]
    assert groups(2).call(_where_each_ran, student) == [expected] * 2


def test_a_piece_refuses_the_keys_of_another(roomy):
    with pytest.raises(InputError, match="actor takes no lag"):
        objectives.actor(roomy[0], lag=1)
    with pytest.raises(InputError, match="policy_loss takes no tools"):
        objectives.policy_loss(roomy[0], tools=[double])
