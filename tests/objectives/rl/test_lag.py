"""With a lag, rollouts run ahead of training, and timing changes nothing."""

import asyncio
import json
import signal
import threading

import pytest
import torch

import fstep
from fstep import InputError, Key
from fstep.storage import checkpoint
from tests.cases import full
from tests.families import assert_same_tensors, plain_model, save_model
from tests.models.vllm_stand_in import StandIn
from tests.objectives.rl.agents import ask, plain_logprobs, varied
from tests.parallel.group import command as command_on_rank
from tests.parallel.test_layouts import SGD, assert_same_result
from tests.runs import assert_same_run, call, history, make_rows, on_policy, stop_at, train, write_rows
from tests.runs import fstep as command
from tests.sweeps import calling

ROWS = [{"prompt": row["prompt"], "number": index} for index, row in enumerate(make_rows(count=14))]


def settings(student, output, steps=5, **objective):
    return {
        "output": str(output),
        "model": {"name": student},
        "data": {"shuffle": False},
        "objective": {"kind": "grpo", "rewards": [varied], "group_size": 3, "max_new_tokens": 4, **objective},
        "optimizer": {"kind": "sgd", "momentum": 0, "lr": 0.05, "schedule": "constant", "clip_norm": 0},
        "train": {"batch_size": 2, "steps": steps},
    }


@pytest.mark.parametrize("lag", [1, 3])
def test_losses_and_gradients_match_a_plain_loop_that_keeps_the_old_weights(lag, student, tmp_path):
    sampled = {}

    def recorded(completion_ids, step):
        sampled[step] = completion_ids
        return varied(completion_ids)

    result = call(settings(student, tmp_path / "run", 6, rewards=[recorded], lag=lag), data=ROWS)
    model, policy, older = result.model, plain_model(student), plain_model(student)
    weights = [{name: param.detach().clone() for name, param in policy.named_parameters()}]
    for step, row in enumerate(history(tmp_path / "run")):
        older.load_state_dict(old_weights := weights[max(0, step - lag)], strict=False)
        prompts = [model.tokenizer.encode(row["prompt"]) for row in ROWS[2 * step : 2 * step + 2]]
        decoding = fstep.models.Decoding(4, stop=model.info.stop_ids)
        key = Key(0).fold("step", step).fold("prepare").fold("sample")
        groups = fstep.models.sample(model, old_weights, prompts, 3, decoding, key)
        assert [ids for group in groups for ids in group] == sampled[step]
        losses = []
        for prompt, group in zip(prompts, groups, strict=True):
            rewards = torch.tensor(varied(group))
            for ids, gain in zip(group, (rewards - rewards.mean()) / (rewards.std() + 1e-4), strict=True):
                example = fstep.data.Example((fstep.data.Tokens(prompt + ids, [0] * len(prompt) + [1] * len(ids)),))
                ratio = (plain_logprobs(policy, example) - plain_logprobs(older, example).detach()).exp()
                losses.append(-torch.minimum(ratio * gain, ratio.clamp(0.8, 1.2) * gain))
        loss = torch.cat(losses).mean()
        grads = torch.autograd.grad(loss, list(policy.parameters()))
        assert row["loss"] == pytest.approx(loss.item(), rel=1e-3, abs=1e-5)
        assert row["grad_norm"] == pytest.approx(torch.cat([g.flatten() for g in grads]).norm().item(), rel=1e-3)
        weights.append(
            {name: param - 0.05 * grad for (name, param), grad in zip(weights[-1].items(), grads, strict=True)}
        )
        policy.load_state_dict(weights[-1], strict=False)
    assert any(row["clip_fraction"] for row in history(tmp_path / "run"))
    moved = [{name: params[name] - weights[0][name] for name in params} for params in (result.params, weights[-1])]
    assert_same_tensors(*moved, 1e-3)


def test_that_many_rollouts_wait_at_once_while_the_run_trains(student, tmp_path):
    together, trained = threading.Barrier(3, timeout=60), threading.Event()

    def judge(completion_ids, step):
        if step < 3:
            together.wait()
        assert step == 0 or trained.wait(60)
        return varied(completion_ids)

    config = settings(student, tmp_path / "run", 3, rewards=[judge], lag=2)
    assert call(config, data=ROWS, callbacks=[lambda info: trained.set()]).finished


def test_a_checkpoint_holds_the_weights_that_a_resume_samples_with(student, tmp_path):
    seen = {}

    def keep(info):
        seen[info.step] = dict(info.state.params)

    call(settings(student, tmp_path / "run", 6, lag=2), data=ROWS, callbacks=[keep, stop_at(4)])
    state = fstep.load(tmp_path / "run/checkpoints/step-000004")
    assert (state.cursor, [past.step for past in state.past]) == ((0, 4), [2, 3])
    for past in state.past:
        torch.testing.assert_close(past.pieces, seen[past.step], rtol=0, atol=0)


SLOW = """
import asyncio, os, pathlib, random, time

def delay():
    return random.random() * float(os.environ.get("DELAY", 0))

def double(n: int):
    '''Double.

    Args:
        n: It.
    '''
    time.sleep(delay())
    return 2 * n

def varied(completion_ids, number):
    time.sleep(delay())
    if pathlib.Path(__file__).with_name("fault").exists() and 4 in number:
        raise KeyError("broken")
    return [sum(ids) % 2 for ids in completion_ids]

async def late(completion_ids, step):
    await asyncio.sleep(delay())
    return [len(ids) > 2 + step % 2 for ids in completion_ids]
"""


@pytest.fixture(scope="module")
def slow(tmp_path_factory):
    """The config of a run whose tool and rewards take a random time, up to $DELAY."""
    folder = tmp_path_factory.mktemp("slow")
    calling.save(save_model(folder / "base"), folder / "model")
    (folder / "slow.py").write_text(SLOW)
    functions = {
        "tools": [f"{folder}/slow.py:double"],
        "rewards": [f"{folder}/slow.py:{f}" for f in ("varied", "late")],
    }
    config = {
        "model": {"name": str(folder / "model")},
        "data": {"path": write_rows(folder / "rows.jsonl", [ask(f"go {n}", number=n) for n in range(9)])},
        "objective": {"kind": "grpo", **functions, "max_new_tokens": 200, "max_turns": 3, "group_size": 2},
        "optimizer": {"lr": 0.001},
        "train": {"batch_size": 2, "steps": 5},
        "execution": {"microbatch_tokens": 500},
    }
    (folder / "config.json").write_text(json.dumps(config))
    return folder / "config.json"


@pytest.mark.parametrize(
    "keys",
    [
        ("objective.lag=2", "objective.refill=true"),
        full(("objective.lag=1", "lora.rank=2", "execution.precision=bf16", "eval.fraction=0.2", "eval.every=2")),
        full(("objective.lag=3", "objective.epochs=2", "objective.beta=0.1", "objective.tool_concurrency=1")),
        full(("objective.lag=3", "objective.refill=true", "data.stream=true")),
    ],
    ids=" ".join,
)
def test_delays_and_stops_change_no_bit(keys, slow, tmp_path, monkeypatch):
    train(slow, *keys, f"output={tmp_path / 'unbroken'}")
    monkeypatch.setenv("DELAY", "0.05")
    for stop in (1, 3):
        train(slow, *keys, f"output={tmp_path / 'run'}", "--stop-after", stop)
    train(slow, *keys, f"output={tmp_path / 'run'}")
    assert_same_run(tmp_path / "run", tmp_path / "unbroken")
    assert sum(bool(row["tool_calls"] and row["grad_norm"]) for row in history(tmp_path / "run")) >= 3
    assert any(row.get("refilled_prompts", True) for row in history(tmp_path / "run"))


def test_a_finished_run_that_refills_is_extended_bit_for_bit(student, tmp_path):
    def uneven(number):
        return [bool(n % 3) and index % 3 for index, n in enumerate(number)]

    for output, steps in ("unbroken", 4), ("run", 2), ("run", 4):
        call(settings(student, tmp_path / output, steps, rewards=[uneven], lag=2, refill=True), data=ROWS)
    assert_same_run(tmp_path / "run", tmp_path / "unbroken")


def _delayed(*arguments):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DELAY", "0.05")
        return command_on_rank("train", *arguments)


@pytest.mark.parametrize("layout", ["execution.shard=true", full("execution.shard=false")])
def test_an_exact_run_has_the_same_bits_on_two_ranks_and_across_a_resume(layout, slow, groups, tmp_path):
    keys = slow, "objective.lag=2", "objective.refill=true", "execution.exact=true"
    train(*keys, f"output={tmp_path / 'one'}")
    ends = groups(2).call(_delayed, *keys, layout, f"output={tmp_path / 'two'}", "--stop-after", 3)
    assert [status for status, _ in ends] == [0, 0], ends
    train(*keys, f"output={tmp_path / 'two'}")
    assert_same_run(tmp_path / "two", tmp_path / "one")


@pytest.mark.full
@pytest.mark.parametrize("layout", ["shard=false", "shard=true", "tensor_parallel=2", "context_parallel=2"])
def test_two_ranks_agree_with_one_and_resume_bit_for_bit(layout, slow, groups, tmp_path):
    keys = slow, "objective.lag=2", *SGD, "optimizer.lr=0.002"
    train(*keys, f"output={tmp_path / 'one'}")
    groups(2).train(*keys, f"execution.{layout}", f"output={tmp_path / 'two'}")
    assert_same_result(tmp_path / "two", tmp_path / "one")
    for stop in (["--stop-after", 2], []):
        groups(2).call(_delayed, *keys, f"execution.{layout}", f"output={tmp_path / 'resumed'}", *stop)
    assert_same_run(tmp_path / "resumed", tmp_path / "two")


@pytest.mark.parametrize("ranks", [1, full(2)])
def test_an_error_in_a_rollout_that_ran_ahead_stops_the_step_that_needs_it(ranks, slow, groups, tmp_path, capsys):
    keys = slow, "objective.lag=2", "data.shuffle=false", "train.steps=4"
    run = groups(2).train if ranks > 1 else train
    run(*keys, f"output={tmp_path / 'unbroken'}")
    (fault := slow.with_name("fault")).touch()
    try:
        arguments = "train", *keys, f"output={tmp_path / 'run'}"
        ends = groups(2).call(command_on_rank, *arguments) if ranks > 1 else [(command(*arguments), None)]
    finally:
        fault.unlink()
    assert [status for status, _ in ends] == [2] * ranks
    assert f"varied raised KeyError('broken'), on {slow.parent}/rows.jsonl:5" in (ends[0][1] or capsys.readouterr().err)
    assert [path.name for path in tmp_path.glob("run/checkpoints/step-*")] == ["step-000002"]
    run(*keys, f"output={tmp_path / 'run'}")
    assert_same_run(tmp_path / "run", tmp_path / "unbroken")


def test_a_stop_closes_the_environments_of_the_rollouts_under_way(student, tmp_path):
    made, never = [], threading.Event()

    class Waiting:
        async def reset(self, number):
            self.closed = 0
            made.append(self)
            while number > 1 and not never.is_set():
                await asyncio.sleep(0.01)

        def respond(self, messages):
            return None

        def close(self):
            self.closed += 1

    config = settings(student, tmp_path / "run", environment=Waiting, lag=2)
    config["data"]["chat"] = True
    call(config, data=ROWS, callbacks=[stop_at(1)])
    assert [environment.closed for environment in made] == [1] * 18


def test_a_reward_that_sets_an_alarm_is_told_why_it_cannot(student, tmp_path):
    def timed(completions):
        signal.signal(signal.SIGALRM, signal.SIG_DFL)

    with pytest.raises(InputError, match=r"objective\.lag.*parsing_timeout=None"):
        call(settings(student, tmp_path / "run", rewards=[timed], lag=1), data=ROWS)


@pytest.mark.parametrize("lag", [0, 1])
def test_an_async_reward_has_one_event_loop_in_training_and_evaluation(lag, student, tmp_path):
    loops = set()

    async def judge(completion_ids):
        loops.add(asyncio.get_running_loop())
        return varied(completion_ids)

    call(settings(student, tmp_path / "run", 2, rewards=[judge], lag=lag), data=ROWS, eval_data=ROWS[:2])
    assert len(loops) == 1


def test_a_lag_whose_weights_would_not_fit_is_refused_before_they_load(student, tmp_path, monkeypatch):
    monkeypatch.setattr("fstep.run.estimate.Job.older_weights", lambda job, lag: 30e9 * (lag + 1))
    monkeypatch.setattr("fstep.run.memory.device_memory", lambda device: 120e9)
    monkeypatch.setattr("fstep.models.loading.build", None)
    with pytest.raises(InputError, match=r"lag = 3 keeps 4 copies .* take 120\.0 GB .* Lower it to 2"):
        call(settings(student, tmp_path / "run", lag=3), data=ROWS)


@pytest.mark.filterwarnings("ignore:objective.engine draws")
@pytest.mark.parametrize(("method", "keys"), [("grpo", ["lora.rank=2"]), full("grpo", []), full("ppo", [])])
def test_a_server_samples_each_rollout_with_the_weights_that_the_lag_names(method, keys, tmp_path):
    """`engine_gap` compares its log-probabilities with those that fstep computes from the older weights."""
    given = *on_policy(tmp_path, method), "train.batch_size=2", "train.steps=5", "eval.every=2", "objective.lag=2"
    with StandIn(tmp_path / "model") as server:
        engine = f"objective.engine={server.url}", f"objective.engine_folder={tmp_path / 'sent'}"
        train(*given, *keys, *engine, "--stop-after", 3)
        train(*given, *keys, *engine)
    rows = history(tmp_path / "run")
    assert all(row["engine_gap"] < 1e-4 for row in rows)
    assert keys or rows[-1]["clip_fraction"] > 0  # the weights have moved, so other ones would show


@pytest.mark.full
def test_ppo_resumes_bit_for_bit_and_a_step_replays(tmp_path, capsys):
    arguments = *on_policy(tmp_path, "ppo"), "objective.lag=2", "train.steps=5"
    train(*arguments, f"output={tmp_path / 'unbroken'}")
    train(*arguments, "--stop-after", 2)
    train(*arguments)
    assert_same_run(tmp_path / "run", tmp_path / "unbroken")
    assert checkpoint.load(tmp_path / "run/checkpoints/step-000005").past[0].step == 3
    assert command("replay", tmp_path / "run", "--step", 4, "--json") == 0
    assert json.loads(capsys.readouterr().out)["equal_bits"]
