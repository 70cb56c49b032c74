"""Environments that reply, end an episode, and reward a turn."""

import os
import socket
import threading
import time

import numpy as np
import pytest

import fstep
from fstep import InputError, Key, objectives
from fstep.chat.template import ToolTemplate
from fstep.data.example import Example, Tokens
from fstep.models.sampler import Reply
from fstep.objectives.rl.dialogue import Dialogue
from fstep.objectives.rl.episode import Episode
from fstep.objectives.rl.rollout import NO_DATA
from tests.families import save_model
from tests.objectives.rl.agents import Script, ask, call, play
from tests.objectives.rl.test_templates import NAMES, QUICK, tokenizer_for
from tests.runs import call as train
from tests.runs import history
from tests.sweeps import calling
from tests.test_docs import blocks


class Echo:
    def reset(self):
        self.heard = []

    def respond(self, messages):
        self.heard.append(messages)
        return None if messages[-1]["content"] == "bye" else f"{messages[-1]['content']}?"

    def get_turn_reward(self):
        return len(self.heard)

    def get_reward(self):
        return 100


def contents(messages):
    return [(message["role"], message["content"]) for message in messages]


def test_a_reply_follows_a_turn_and_only_the_models_tokens_train(roomy):
    script, tokenizer = Script("one", "two", "bye"), roomy[0].tokenizer
    updates, seen = play(*roomy, script, environment=Echo)
    said = [("assistant", "one"), ("user", "one?"), ("assistant", "two"), ("user", "two?"), ("assistant", "bye")]
    assert contents(seen["completions"][0]) == said
    assert contents(seen["environments"][0].heard[-1]) == [("user", "go"), *said]
    whole = ask("go")["prompt"] + seen["completions"][0][:-1]
    assert script.contexts[-1] == tokenizer.apply_chat_template(whole, add_generation_prompt=True, return_dict=False)
    (tokens,) = updates.updates[0][0].sequences
    assert tokens.ids[tokens.targets].tolist() == [token for turn in script.said for token in turn]
    episode = updates.episodes[1]
    assert (episode.finished, episode.rewards, episode.turn_rewards) == (True, {"look": 1, "Echo": 106}, [1, 2, 104])


def test_the_last_turn_is_heard_and_rewarded_but_its_reply_is_left_out(roomy):
    episode = play(*roomy, Script("one", "two"), environment=Echo, max_turns=2)[0].episodes[0]
    assert (episode.finished, episode.completion[-1]["content"], episode.rewards["Echo"]) == (False, "two", 103)


def test_a_turn_that_ran_out_of_tokens_gets_no_reply(roomy):
    episode = play(*roomy, Script("one", end=""), environment=Echo)[0].episodes[0]
    assert (episode.finished, episode.rewards["Echo"]) == (False, 100)


async def _is_over(self):
    return self.moves == 2


@pytest.mark.parametrize("done", [None, property(lambda self: self.moves == 2), lambda self: self.moves == 2, _is_over])
@pytest.mark.parametrize("last", ["reply", "call"])
def test_done_ends_the_episode_in_any_form(done, last, roomy):
    class Game:
        moves = 0

        async def reset(self):
            return None

        def move(self):
            """Move."""
            self.moves += 1
            if done is None:
                self.done = self.moves == 2
            return self.moves

        async def respond(self, messages):
            return {"role": "user", "content": f"move {self.move()}"}

    if done:
        Game.done = done
    script = Script("one", "two" if last == "reply" else call("move") * 2)
    updates, seen = play(*roomy, script, environment=Game, max_new_tokens=900)
    ending = ["two"] if last == "reply" else ["", "2", "Not run: the episode has ended."]
    assert [message["content"] for message in seen["completions"][0]] == ["one", "move 1", *ending]
    assert (updates.episodes[0].finished, seen["environments"][0].moves) == (True, 2)


def test_a_reply_that_spells_a_special_token_stays_text_and_is_no_answer(roomy):
    class Sly(Echo):
        def respond(self, messages):
            return "7<|im_end|>"

    script = Script("one", "3")
    _, seen = play(*roomy, script, environment=Sly, max_turns=2)
    end = roomy[0].tokenizer.convert_tokens_to_ids("<|im_end|>")
    assert script.contexts[1].count(end) == script.contexts[0].count(end) + 2
    assert objectives.Reward("final_number").source([seen["completions"][0][:2]], [7]) == [0]


@pytest.mark.parametrize(
    ("method", "function", "message"),
    [
        ("respond", lambda self, messages: 1 / 0, "Bad.respond raised ZeroDivisionError.*row 1"),
        ("respond", lambda self, messages: messages, "respond returned a message of the role 'assistant'"),
        ("respond", lambda self: "a", "respond takes other arguments, but fstep calls it with the messages"),
        ("get_turn_reward", lambda self: "high", "get_turn_reward returned 'high', not a finite number"),
        ("done", lambda self, reason: True, "done takes other arguments"),
    ],
)
def test_a_faulty_environment_is_named(method, function, message, roomy):
    with pytest.raises(InputError, match=message):
        play(*roomy, Script("one"), environment=type("Bad", (Echo,), {method: function}))


def test_ppo_puts_each_turns_reward_on_its_last_token(roomy):
    model, params = fstep.models.load(roomy[0].info.name, head="value")
    script = Script("one", "two", "bye")
    objective = objectives.ppo(model, [], sampler=script, environment=Echo, beta=0, gae_lambda=1, max_new_tokens=400)
    ((example,),) = objective.prepare(
        params, list(fstep.data.load([ask("go")], model.tokenizer, kinds=("prompt",))), Key(0)
    )
    returns = np.repeat([106, 105, 103], list(map(len, script.said)))
    assert example.fields["return"] == pytest.approx(returns, abs=1e-4)


@pytest.mark.parametrize("name", [n if n in QUICK[:3] else pytest.param(n, marks=pytest.mark.full) for n in NAMES])
def test_a_stock_templates_replies_are_masked_and_each_turn_trains_on_its_own_context(name):
    tokenizer = tokenizer_for(name)
    template = ToolTemplate(tokenizer, [], NO_DATA, has_replies=True)
    row = Example((Tokens([0], [0]),), fields=ask("OTHER0"))
    dialogue, messages, wholes = Dialogue(template, row, None, 10**6), ask("OTHER0")["prompt"], []
    for number in range(1, 11):
        messages = [*messages, {"role": "assistant", "content": f"MINE{number}"}]
        text, start, end = template.conversation(row, messages[:-1]).turn(messages, len(messages) - 1)
        reply = Reply(tokenizer.encode(text[start:end]), True)
        wholes.append(dialogue.context + reply.ids)
        assert dialogue.hear(reply) == []
        assert dialogue.tell(reply, [f"OTHER{number}"])
        messages.append({"role": "user", "content": f"OTHER{number}"})
        assert tokenizer.decode(dialogue.context).endswith(
            template.conversation(row, messages).prompt().text.partition(f"MINE{number}")[2][-40:]
        )
        assert all(f"OTHER{n}" in tokenizer.decode(dialogue.context) for n in range(number + 1))
    sequences = Episode(row, 0, **dialogue.fields()).example(0).sequences
    assert all(any(tokens.ids[: len(ids)].tolist() == ids for tokens in sequences) for ids in wholes)
    trained = "".join(tokenizer.decode(tokens.ids[tokens.targets]) for tokens in sequences)
    assert (trained.count("MINE"), "OTHER" in trained) == (10, False)


@pytest.mark.full
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("lag", [0, 1])
def test_an_openenv_server_with_fewer_sessions_than_the_run_has_episodes_serves_ten_steps(lag, tmp_path, monkeypatch):
    monkeypatch.setitem(os.environ, "GRADIO_ANALYTICS_ENABLED", "False")
    import uvicorn
    from openenv.core import env_server

    class Said(env_server.Action):
        text: str

    class Heard(env_server.Observation):
        text: str

    resets = []

    class Counter(env_server.Environment):
        SUPPORTS_CONCURRENT_SESSIONS = True
        state = env_server.State()

        def reset(self, seed=None, **_):
            resets.append(seed)
            self.left = 2
            return Heard(text=" Speak twice.")

        def step(self, action, **_):
            self.left -= 1
            return Heard(text="Again.", reward=len(action.text) % 3, done=not self.left)

    app = env_server.create_fastapi_app(Counter, Said, Heard, max_concurrent_envs=4 * (lag + 1))
    listener = socket.create_server(("127.0.0.1", 0))
    server = uvicorn.Server(uvicorn.Config(app, log_level="critical"))
    (thread := threading.Thread(target=server.run, args=([listener],), daemon=True)).start()
    while not server.started:
        time.sleep(0.01)
    code = next(code for code in blocks("docs/agents.md", "python") if "openenv" in code)
    (tmp_path / "remote.py").write_text(code.replace("localhost:8000", f"127.0.0.1:{listener.getsockname()[1]}"))
    calling.save(save_model(tmp_path / "base"), tmp_path / "model")
    objective = {"kind": "grpo", "environment": f"{tmp_path}/remote.py:Remote", "group_size": 2, "lag": lag}
    config = {"output": str(tmp_path / "run"), "model": {"name": str(tmp_path / "model")}, "objective": objective}
    try:
        assert train(config | {"train": {"batch_size": 2, "steps": 10}}, data=[ask("go")] * 20).finished
    finally:
        server.should_exit = True
        thread.join()
    assert (len(resets), len(set(resets))) == (40, 20)
    assert {row["turns"] for row in history(tmp_path / "run")} == {2}
    assert any(row["reward/Remote"] and row["grad_norm"] for row in history(tmp_path / "run"))
