"""`objective.agent`: an agent on a real client plays the episodes, and the tokens that were sampled train."""

import asyncio
import contextlib
import json
import os
import re
import threading
import time
import tomllib

import openai
import pytest
import torch

import fstep
from fstep import InputError, Key, objectives
from tests.cases import full
from tests.families import assert_same_tensors, gradients, plain_model, save_model
from tests.models.vllm_stand_in import StandIn
from tests.objectives.rl import branching
from tests.objectives.rl.agents import Script, ask, call
from tests.parallel.group import command as command_on_rank
from tests.parallel.test_layouts import SGD, assert_same_result
from tests.runs import assert_same_run, history, train, write_rows
from tests.runs import call as train_in_python
from tests.runs import fstep as command
from tests.sweeps import calling
from tests.test_docs import blocks

pytestmark = pytest.mark.filterwarnings("ignore:The reward .* has given", "ignore:deprecated")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Its model says calls of `double`, and soon ends its turn."""
    folder = tmp_path_factory.mktemp("agent")
    calling.save(save_model(folder / "base"), folder / "model")
    config = {
        "model": {"name": str(folder / "model")},
        "data": {"path": write_rows(folder / "rows.jsonl", [{"prompt": f"go {n}", "number": n} for n in range(6)])},
        "objective": {"kind": "grpo", "agent": f"{branching.__file__}:agent", "max_new_tokens": 4, "group_size": 2},
        "optimizer": {"lr": 0.001},
        "train": {"batch_size": 2, "steps": 2},
    }
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def prompts(model, rows):
    return list(fstep.data.load(rows, model.tokenizer, kinds=("prompt",)))


def play(roomy, agent, sampler=fstep.models.sample, samples=1, **options):
    model, params = roomy
    actor = objectives.actor(model, agent=agent, sampler=sampler, **{"max_new_tokens": 200} | options)
    return actor.play(params, prompts(model, [ask("go", number=1)]), samples, Key(0))


def say(base_url, api_key, messages, **fields):
    with branching.client_for(base_url, api_key) as client:
        return client.chat.completions.create(model="policy", messages=messages, **fields).choices[0]


def test_the_loss_and_the_gradient_are_those_of_a_plain_loop_over_the_calls_that_the_agent_recorded(folder):
    model, params = fstep.models.load(folder / "model")
    records = {}

    async def recording(base_url, api_key, model, prompt, seed):
        calls = []
        reward = await branching.play(base_url, api_key, model, prompt, calls)
        records.setdefault(prompt, []).append((reward, calls))
        return reward

    objective = objectives.grpo(model, [], agent=recording, group_size=3, max_new_tokens=4, temperature=0.9)
    (examples,) = objective.prepare(params, prompts(model, [{"prompt": "one"}, {"prompt": "two"}]), Key(0))
    peer, losses, surrogate = plain_model(folder / "model"), [], 0
    for group in records.values():
        rewards = torch.tensor([reward for reward, _ in group])
        for gain, (_, calls) in zip((rewards - rewards.mean()) / (rewards.std() + 1e-4), group, strict=True):
            assert len(calls) == 8
            for context, tokens in calls:
                logits = peer(torch.tensor([context + tokens])).logits[0, len(context) - 1 : -1] / 0.9
                surrogate -= gain * logits.log_softmax(-1)[range(len(tokens)), tokens].sum()
                losses += [-gain] * len(tokens)
    (surrogate / len(losses)).backward()
    state = fstep.init(params, fstep.optim.SGD(lr=0.1))
    for budget in 2000, 100:
        batches = model.microbatches(examples, budget)
        assert_same_tensors(fstep.accumulate(objective).gradient(state, batches).grads, gradients(peer), 1e-4)
    loss = objective(params, model.batch(examples)).terms["policy"].mean
    assert loss.item() == pytest.approx(torch.stack(losses).mean().item(), abs=1e-5)


def test_a_call_that_goes_on_has_the_very_tokens_and_a_rewritten_one_is_a_branch(roomy):
    tokenizer = roomy[0].tokenizer
    spelt_out = [*(tokenizer.encode(letter)[0] for letter in "answer"), 2]  # the tokenizer would join these
    script = Script(spelt_out, call(n=1), "no", "yes")
    tools = [{"type": "function", "function": {"name": "double", "parameters": {}}}]

    def agent(base_url, api_key, prompt):
        prompt += [say(base_url, api_key, prompt, tools=tools).message, {"role": "user", "content": "more"}]
        prompt.append(calling := say(base_url, api_key, prompt, tools=tools).message)
        prompt.append({"role": "tool", "tool_call_id": calling.tool_calls[0].id, "content": "<|im_end|>"})
        say(base_url, api_key, [{"role": "user", "content": "aside"}])
        say(base_url, api_key, prompt, tools=tools)
        return 0.5

    (episode,) = play(roomy, agent, script)
    first, second, aside, last = script.contexts
    assert second == first + spelt_out + tokenizer.encode("\n<|im_start|>user\nmore<|im_end|>\n<|im_start|>assistant\n")
    assert last[: len(second + script.said[1])] == second + script.said[1]
    assert last.count(2) == second.count(2) + 2
    assert [s.ids.tolist() for s in episode.example(0).sequences] == [
        context + said for context, said in zip((second, aside, last), script.said[1:], strict=True)
    ]
    assert episode.tokens == [token for said in script.said for token in said]
    contents = ["answer", "more", "", "aside", "no", "<|im_end|>", "yes"]
    assert [message["content"] for message in episode.completion] == contents
    assert (episode.prompt, episode.reward, episode.calls, episode.finished) == (ask("go")["prompt"], 0.5, 1, True)
    assert episode.row.fields["prompt"] == ask("go")["prompt"]


def test_a_text_completion_goes_on_from_the_very_tokens_and_stop_strings_end_what_trains(roomy):
    tokenizer, texts = roomy[0].tokenizer, []
    spelt_out = [tokenizer.encode(letter)[0] for letter in "answer"]
    script = Script([*spelt_out, 2], "yes\nno thanks")

    def agent(base_url, api_key, model):
        with branching.client_for(base_url, api_key) as client:
            texts.append(client.completions.create(model=model, prompt="one ").choices[0].text)
            chunks = client.completions.create(model=model, prompt=f"one {texts[0]}?", stop="\n", stream=True)
            texts.append("".join(chunk.choices[0].text for chunk in chunks))

    (episode,) = play(roomy, agent, script)
    assert texts == ["answer", "yes"]
    assert script.contexts[1] == [*tokenizer.encode("one "), *spelt_out, *tokenizer.encode("?")]
    assert (episode.turns[1].tokens, episode.reward) == (tokenizer.encode("yes\n"), None)


def test_draws_follow_the_episode_and_the_content_and_a_retry_gets_others(roomy):
    def answers(*order):
        def agent(base_url, api_key):
            for text in order:
                say(base_url, api_key, [{"role": "user", "content": text}])

        return [[turn.tokens for turn in episode.turns] for episode in play(roomy, agent, samples=2, max_new_tokens=5)]

    (a, again, b), other = answers("a", "a", "b")
    assert answers("b", "a", "a")[0] == [b, a, again]
    assert len({tuple(tokens) for tokens in (a, again, b, *other)}) == 6


def _delayed(*arguments):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DELAY", "0.2")
        return command_on_rank("train", *arguments)


@pytest.mark.parametrize(
    "keys",
    [
        ("objective.lag=1", "execution.precision=bf16", "lora.rank=2"),
        full(("eval.fraction=0.3", "objective.refill=true", "objective.minibatches=2")),
        full(("objective.kind=ppo", "objective.group_size=null", "objective.lag=2", "objective.tool_concurrency=1")),
    ],
    ids=" ".join,
)
def test_delays_and_a_stop_change_no_bit(keys, folder, tmp_path, monkeypatch):
    given = folder / "config.json", *keys
    train(*given, f"output={tmp_path / 'unbroken'}")
    monkeypatch.setenv("DELAY", "0.2")
    train(*given, f"output={tmp_path / 'run'}", "--stop-after", 1)
    train(*given, f"output={tmp_path / 'run'}")
    assert_same_run(tmp_path / "run", tmp_path / "unbroken")
    assert all(
        row["grad_norm"] and row["turns"] == 8 and not row["failed_episodes"] for row in history(tmp_path / "run")
    )
    sample = json.loads((tmp_path / "run/samples.jsonl").read_text().splitlines()[0])
    assert sum(message["role"] == "assistant" for message in sample["completion"]) >= 8
    assert ("eval/reward/agent" in history(tmp_path / "run")[-1]) == ("eval.fraction=0.3" in keys)


@pytest.mark.parametrize(
    "layout", ["shard=true", full("shard=false"), full("tensor_parallel=2"), full("context_parallel=2")]
)
def test_two_ranks_with_another_budget_agree_with_one(layout, folder, groups, tmp_path):
    given = folder / "config.json", *SGD, "optimizer.lr=0.002", "train.steps=1"
    train(*given, f"output={tmp_path / 'one'}")
    groups(2).train(*given, f"execution.{layout}", "execution.microbatch_tokens=100", f"output={tmp_path / 'two'}")
    assert_same_result(tmp_path / "two", tmp_path / "one")


@pytest.mark.full
def test_an_exact_run_with_a_lag_has_the_same_bits_on_two_ranks(folder, groups, tmp_path):
    given = folder / "config.json", "execution.exact=true", "execution.precision=bf16", "objective.lag=1"
    given += "objective.tool_concurrency=3", "execution.microbatch_tokens=200"
    train(*given, f"output={tmp_path / 'one'}")
    ends = groups(2).call(_delayed, *given, "execution.shard=true", f"output={tmp_path / 'two'}")
    assert [status for status, _ in ends] == [0, 0], ends
    assert_same_run(tmp_path / "two", tmp_path / "one")


@pytest.mark.filterwarnings("ignore:objective.engine draws")
@pytest.mark.parametrize("lag", [0, full(1)])
def test_vllm_samples_the_calls(lag, folder, tmp_path):
    with StandIn(folder / "model") as server:
        engine = f"objective.engine={server.url}", f"objective.engine_folder={tmp_path / 'sent'}"
        train(
            folder / "config.json",
            *engine,
            f"objective.lag={lag}",
            f"train.steps={1 + lag}",
            f"output={tmp_path / 'run'}",
        )
    assert all(row["engine_gap"] < 1e-4 and row["turns"] == 8 for row in history(tmp_path / "run"))


def test_openais_agents_framework_works_unmodified(roomy):
    import agents

    agents.set_tracing_disabled(True)

    @agents.function_tool
    def double(n: int) -> int:
        """Double."""
        return 2 * n

    async def agent(base_url, api_key, model, prompt, number):
        chats = agents.OpenAIChatCompletionsModel(model, openai.AsyncOpenAI(base_url=base_url, api_key=api_key))
        helper = agents.Agent(name="helper", instructions="Help.", tools=[double], model=chats)
        result = await agents.Runner.run(helper, prompt)
        streamed = agents.Runner.run_streamed(helper, [*result.to_input_list(), {"role": "user", "content": "again"}])
        async for _ in streamed.stream_events():
            pass
        return (result.final_output, streamed.final_output) == ("It is 42.", "It is 4.")

    (episode,) = play(roomy, agent, Script(f"Wait.\n{call(n=21)}", "It is 42.", call(n=2), "It is 4."))
    assert (episode.reward, len(episode.example(0).sequences)) == (1, 1)
    assert [message["content"] for message in episode.completion if message["role"] == "tool"] == ["42", "4"]


def test_other_sampling_settings_are_overruled_and_mentioned_once(roomy):
    def agent(base_url, api_key, prompt, **settings):
        say(base_url, api_key, prompt, max_tokens=3, **settings)

    def greedy(base_url, api_key, prompt):
        agent(base_url, api_key, prompt, temperature=0)

    with pytest.warns(UserWarning, match=r"asks for temperature = 0, and gets objective\.temperature, 1") as said:
        overruled = play(roomy, greedy, samples=2)
    plain = play(roomy, lambda base_url, api_key, prompt: agent(base_url, api_key, prompt), samples=2)
    assert [episode.tokens for episode in overruled] == [episode.tokens for episode in plain]
    assert (len(said), len(plain[0].tokens), plain[0].finished) == (1, 3, False)


def test_one_episodes_key_opens_no_others_and_a_proxy_gets_no_call(roomy, monkeypatch):
    monkeypatch.setattr(
        os, "environ", {**os.environ, "http_proxy": "http://127.0.0.1:9", "no_proxy": "", "NO_PROXY": ""}
    )
    doors, both = [], threading.Barrier(2, timeout=30)

    def agent(base_url, api_key, prompt):
        doors.append((base_url, api_key))
        both.wait()
        with pytest.raises(openai.AuthenticationError):
            say(next(url for url, _ in doors if url != base_url), api_key, prompt)
        with openai.OpenAI(base_url=base_url, api_key=api_key) as client:
            return len(client.models.list().data)

    assert [episode.reward for episode in play(roomy, agent, samples=2)] == [1, 1]
    assert all(re.fullmatch(r"http://127\.0\.0\.1:\d+/[\w-]+/v1", url) for url, _ in doors)


@pytest.mark.parametrize("is_stubborn", [False, full(True)])
def test_an_episode_ends_at_max_turns_and_is_still_scored(is_stubborn, roomy):
    def agent(base_url, api_key, prompt):
        while True:
            try:
                say(base_url, api_key, prompt)
            except openai.BadRequestError:
                if not is_stubborn:
                    raise

    (episode,) = play(roomy, agent, max_turns=2, max_new_tokens=2)
    assert (len(episode.turns), episode.finished, episode.failed) == (2, False, False)


def test_an_agent_that_raises_or_hangs_is_counted_and_left_out_of_its_group(roomy):
    model, params = roomy
    fates, never = iter(["raise", "hang", 1.0, 3.0]), threading.Event()

    def agent(base_url, api_key, prompt):
        fate = next(fates)
        say(base_url, api_key, prompt)
        while fate == "hang" and not never.wait(0.01):
            pass
        return {}[fate] if fate == "raise" else fate

    def length(completions):
        assert len(completions) == 2
        return [0, 0]

    objective = objectives.grpo(model, [length], agent=agent, group_size=4, max_new_tokens=2, tool_timeout=2)
    with pytest.warns(UserWarning, match="The agent .*agent (raised KeyError|neither called)") as said:
        updates = objective.prepare(params, prompts(model, [ask("go")]), Key(0))
    (examples,) = updates
    assert sorted(example.fields["advantage"] for example in examples) == pytest.approx([-0.707, 0.707], abs=1e-3)
    assert (updates.metrics["failed_episodes"], updates.metrics["reward"]) == (0.5, 2)
    assert any("never.wait(0.01)" in str(warning.message) for warning in said)


@pytest.mark.filterwarnings("ignore:The agent")
@pytest.mark.parametrize(("share", "words", "saved"), [(1, "All 4 episodes", 1), full(0.75, "Most episodes", 3)])
def test_where_failure_is_the_rule_the_run_saves_stops_and_shows_the_traceback(share, words, saved, folder, tmp_path):
    count = iter(range(-4, 100))

    async def agent(base_url, api_key):
        if (number := next(count)) >= 0 and number % 4 < 4 * share:
            await asyncio.sleep(0)
            raise KeyError("broken")
        return number

    config = json.loads((folder / "config.json").read_text()) | {
        "output": str(tmp_path / "run"),
        "train": {"steps": 5, "batch_size": 2},
    }
    config["objective"]["agent"] = agent
    with pytest.raises(
        InputError, match=rf'(?s){words}.* raised KeyError.*rows\.jsonl:\d.*Traceback.*raise KeyError\("broken"\)'
    ):
        train_in_python(config)
    assert [path.name for path in tmp_path.glob("run/checkpoints/step-*")] == [f"step-{saved:06}"]


@pytest.mark.full
def test_an_async_agent_that_blocks_the_event_loop_is_told_so(roomy):
    async def agent(base_url, api_key, prompt):
        say(base_url, api_key, prompt)

    with pytest.raises(InputError, match="blocks the event loop"):
        play(roomy, agent, samples=2, tool_timeout=1)


@pytest.mark.full
def test_a_call_that_comes_late_beside_another_is_mentioned(roomy):
    def slow(model, params, prompts, samples, decoding, key):
        sampling.set()
        time.sleep(1)
        return [[[2]] * samples for _ in prompts]

    def agent(base_url, api_key, prompt):
        late = threading.Thread(target=lambda: sampling.wait() and say(base_url, api_key, prompt))
        late.start()
        say(base_url, api_key, prompt)
        late.join()

    sampling = threading.Event()
    with pytest.warns(UserWarning, match="do not begin together"):
        assert len(play(roomy, agent, slow)[0].turns) == 2


@pytest.mark.parametrize(
    ("source", "keys", "words"),
    [
        ("def agent(prompt): pass", [], "must take base_url and api_key"),
        ("def agent(base_url, api_key, answer): pass", [], "missing a required argument: 'answer'"),
        ("def agent(base_url, api_key): return 'good'", [], "returned 'good', not a finite number, on "),
        ("def agent(base_url, api_key): pass", ["objective.max_result_tokens=3"], "not used with an agent"),
    ],
)
def test_an_agent_that_cannot_work_is_refused(source, keys, words, folder, tmp_path, capsys):
    (tmp_path / "mine.py").write_text(source)
    given = f"objective.agent={tmp_path}/mine.py:agent", f"output={tmp_path / 'run'}", *keys
    assert command("train", folder / "config.json", *given) == 2
    assert words in (said := capsys.readouterr().err)
    assert "do not go through" not in said


@pytest.mark.parametrize("index", [0, 1])
def test_the_documented_agents_are_paid_for_the_right_answer(index, roomy, tmp_path):
    model, params = roomy
    agents = [code for code in blocks("docs/agents.md", "python") if "def agent(" in code]
    (tmp_path / "documented.py").write_text(agents[index])
    settings = tomllib.loads(blocks("docs/agents.md", "toml")[-1])["objective"]
    script = Script(*["It is 5.", "4"][index:])
    options = {"agent": f"{tmp_path}/documented.py:agent", "max_new_tokens": settings["max_new_tokens"]}
    rows = prompts(model, [{"prompt": "2 + 2?", "answer": answer} for answer in (4, 5)])
    episodes = objectives.actor(model, sampler=script, **options).play(params, rows, 1, Key(0))
    assert [episode.reward for episode in episodes] == [1, 0]


@pytest.mark.filterwarnings("ignore:The agent")
def test_an_error_in_the_handler_of_a_refusal_is_a_failure(roomy):
    def agent(base_url, api_key, prompt):
        try:
            while True:
                say(base_url, api_key, prompt)
        except openai.BadRequestError:
            return {}[api_key]

    with pytest.warns(UserWarning, match=r"raised KeyError\('<hidden>'\)"):
        assert play(roomy, agent, max_turns=1, max_new_tokens=1)[0].failed


@pytest.mark.parametrize(
    ("fields", "words"), [({"verbosity": "low"}, "field `verbosity`"), ({"n": 1}, "maximum context length")]
)
def test_an_agent_that_hides_that_all_its_calls_are_refused_stops_the_run_with_the_reason(fields, words, roomy):
    def agent(base_url, api_key):
        with contextlib.suppress(Exception):
            say(base_url, api_key, [{"role": "user", "content": "x" * 5000}], **fields)
        return 0

    with pytest.warns(UserWarning, match=words), pytest.raises(InputError, match=f"All 4 episodes.*refused.*{words}"):
        play(roomy, agent, samples=4)


def test_a_rows_own_seed_goes_before_the_episodes_and_a_completion_has_the_runs_limit(roomy):
    def agent(base_url, api_key, seed):
        with branching.client_for(base_url, api_key) as client:
            client.completions.create(model="policy", prompt="one")
        return seed

    model, params = roomy
    actor = objectives.actor(model, agent=agent, sampler=Script([5] * 30), max_new_tokens=20)
    (episode,) = actor.play(params, prompts(model, [ask("go", seed=7)]), 1, Key(0))
    assert (episode.reward, len(episode.tokens)) == (7, 20)


def test_an_agent_may_name_any_model_and_label_its_calls(roomy):
    def agent(base_url, api_key):
        client = openai.OpenAI(base_url=base_url, api_key=api_key)
        client.chat.completions.create(model="gpt-4o-mini", messages=[{"role": "user", "content": "go"}], user="me")
        return 1.0

    (episode,) = play(roomy, agent, max_new_tokens=2)
    assert (episode.failed, episode.reward) == (False, 1.0)


def test_an_agent_that_returns_none_needs_another_reward(roomy):
    def agent(base_url, api_key):
        say(base_url, api_key, [{"role": "user", "content": "go"}])

    model, params = roomy

    def ends_at_once(model, params, contexts, samples, decoding, key):
        return [[[min(decoding.stop)]] * samples for _ in contexts]

    grpo = objectives.grpo(model, [], agent=agent, sampler=ends_at_once, group_size=2, max_new_tokens=2)
    with pytest.raises(InputError, match="returned None"):
        grpo.prepare(params, prompts(model, [ask("go")]), Key(0))
