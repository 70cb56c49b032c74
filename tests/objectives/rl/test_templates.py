"""Episodes in the installed TRL's chat templates. `python -m tests.objectives.rl.test_templates` prints the counts."""

import copy
from collections import Counter

import pytest
from transformers.utils import get_json_schema
from trl import chat_template_utils

from fstep import InputError
from fstep.chat import call_formats
from fstep.chat.call_formats import FORMATS, Call
from fstep.chat.template import ToolTemplate, tool_call
from fstep.data import Example, Tokens
from fstep.data.encode.content import REASONING, Chat
from fstep.data.encode.turns import Conversation
from fstep.data.read.rows import RowError
from fstep.models.sampler import Reply
from fstep.objectives.rl.dialogue import Dialogue
from fstep.objectives.rl.episode import Episode, Turn
from fstep.objectives.rl.rollout import NO_DATA
from tests.data.stock import NAMES, tokenizer_for
from tests.objectives.rl.agents import ask
from tests.tokenizer import CHATML, small_tokenizer

# One of each way to write a call.
QUICK = ["deepseekv3", "deepseekv4_1_flash", "gemma4", "glm4moe", "gptoss", "inkling", "lfm2_v2", "llama3_1"]
QUICK += ["mistral_medium_3_5", "muse_spark", "olmo3_instruct", "qwen3", "qwen3_5_think", "smollm2"]


def search(words: str, code: str, most: int, sites: list[str], exact: bool):
    """Search.

    Args:
        words: What for.
        code: A code.
        most: How many.
        sites: Where.
        exact: Whether.
    """


TOOLS = [get_json_schema(search)]
ARGUMENTS = {"words": "MINE1, né: {a}", "code": "007", "most": 3, "sites": ["x", "y"], "exact": True}


def episode(tokenizer, reasoning=None, length=3):
    """A model writes calls and an answer as its template does. Each context must be the template's."""
    template, row = ToolTemplate(tokenizer, TOOLS, NO_DATA), Example((Tokens([0], [0]),), fields=ask("OTHER0"))
    dialogue, messages, turns = Dialogue(template, row, None, 10**6), ask("OTHER0")["prompt"], []
    thought = {"reasoning_content": reasoning, REASONING: False} if reasoning else {}
    for number in range(length):
        calls = [Call("search", ARGUMENTS | {"most": number})] if number < length - 1 else []
        message = {"role": "assistant", "content": "" if calls else "MINE2", **thought}
        messages.append(message | ({"tool_calls": [tool_call(calls[0], number)]} if calls else {}))
        conversation = Conversation(template.template, Chat(messages, (), TOOLS), True, set())
        assert tokenizer.decode(dialogue.context) == conversation.render(conversation.chat.prompt[:-1], prompt=True)
        try:
            text, start, end = conversation.turn(conversation.chat.prompt, len(messages) - 1)
        except RowError:  # DeepSeek's has no header for a turn that follows a result
            text, start, end = conversation.turn([messages[0], conversation.chat.prompt[-1]], 1)
        reply = Reply(tokenizer.encode(text[start:end]), True)
        turns.append(Turn(dialogue.context, reply.ids))
        assert dialogue.hear(reply) == calls
        assert dialogue.messages[-1]["content"].strip() == message["content"]
        if calls:
            assert dialogue.answer(reply, [f"OTHER{number + 1}"])
            messages.append(dialogue.messages[-1])
    return dialogue, turns, Episode(row, 0, None, None, turns, True).example(0)


def judge(name):
    """How it went: "refused", "one sequence" or "branches". A wrong result raises AssertionError."""
    tokenizer = tokenizer_for(name)
    try:
        _, turns, example = episode(tokenizer)
    except InputError:
        return "refused"
    trained = [token for tokens in example.sequences for token in tokens.ids[tokens.targets].tolist()]
    assert trained == [token for turn in turns for token in turn.tokens]
    assert "OTHER" not in tokenizer.decode(trained)
    assert all(f"OTHER{n}" in tokenizer.decode(turns[2].context) for n in range(3))
    for ids in (turn.context + turn.tokens for turn in turns):
        assert any(tokens.ids[: len(ids)].tolist() == ids for tokens in example.sequences)
    return "one sequence" if len(example.sequences) == 1 else "branches"


@pytest.mark.parametrize("name", [n if n in QUICK else pytest.param(n, marks=pytest.mark.full) for n in NAMES])
def test_a_stock_templates_calls_are_parsed_and_its_results_masked(name):
    assert judge(name) != "refused"


@pytest.mark.parametrize(
    "name", ["qwen3", "gptoss", "gemma4", "glm4moe", "inkling", "mistral_medium_3_5", "muse_spark"]
)
def test_reasoning_is_set_apart_and_a_call_in_it_is_not_made(name):
    dialogue, _, _ = episode(tokenizer_for(name), "MINE5 <tool_call> perhaps")
    assert dialogue.messages[0]["reasoning_content"] == "MINE5 <tool_call> perhaps"


@pytest.mark.parametrize("name", [n if n in QUICK[:3] else pytest.param(n, marks=pytest.mark.full) for n in NAMES])
def test_a_long_episodes_contexts_are_the_templates_text_and_its_example_is_that_of_the_whole_contexts(name):
    dialogue, turns, expected = episode(tokenizer_for(name), length=12)
    assert len(turns) == 12
    for tokens, wanted in zip(
        Episode(expected, 0, **dialogue.fields()).example(0).sequences, expected.sequences, strict=True
    ):
        assert (tokens.ids.tolist(), tokens.targets.tolist()) == (wanted.ids.tolist(), wanted.targets.tolist())


def test_a_template_that_numbers_its_results_is_given_all_of_a_long_episode():
    numbered = "{{ m.content }}{% if 'OTHER' in m.content %} #{{ loop.index }}{% endif %}"
    tokenizer = small_tokenizer(CHATML.replace("{{ m.content }}", numbered))
    dialogue, _, _ = episode(tokenizer, length=12)
    assert tokenizer.decode(dialogue.context).count(" #23") == 1


def test_where_the_template_strips_thinking_each_turn_trains_on_the_context_that_it_saw():
    tokenizer = tokenizer_for("deepseek_r1_distill")
    template, row = ToolTemplate(tokenizer, TOOLS, NO_DATA), Example((Tokens([0], [0]),), fields=ask("go"))
    dialogue, turns = Dialogue(template, row, None, 10**6), []
    # How this template spells a call depends on the version of transformers.
    calling = {"role": "assistant", "content": "", "tool_calls": [tool_call(Call("search", {}), 0)]}
    whole, start, end = template.conversation(row, dialogue.prompt).turn([*dialogue.prompt, calling], 1)
    for text in (f"MINE1</think>{whole[start:end]}", f"MINE2</think>done{tokenizer.eos_token}"):
        reply = Reply(tokenizer.encode(text), True)
        turns.append(Turn(dialogue.context, reply.ids))
        if dialogue.hear(reply):
            dialogue.answer(reply, ["OTHER1"])
    first, second = Episode(row, 0, None, None, turns, True).example(0).sequences
    assert [tokens.ids[tokens.targets].tolist() for tokens in (first, second)] == [turn.tokens for turn in turns]
    assert [word in tokenizer.decode(second.ids) for word in ("MINE1", "OTHER1", "MINE2")] == [False, True, True]


def test_a_tokenizers_own_response_template_comes_first():
    tokenizer = copy.deepcopy(tokenizer_for("qwen3_5_nothink"))
    tokenizer.response_template = chat_template_utils.qwen3_5_template
    dialogue, _, _ = episode(tokenizer)
    assert dialogue._template.parse not in FORMATS.values()
    tokenizer.response_template = chat_template_utils.qwen3_template
    (call,) = call_formats.of_tokenizer(tokenizer)("<tool_call>\n{oops}\n</tool_call><|im_end|>", TOOLS)[1]
    assert call.problem


def test_a_template_whose_calls_cannot_be_read_is_refused():
    calls = "{% for c in m.tool_calls or [] %}RUN {{ c.function.name }} {{ c.function.arguments | tojson }}{% endfor %}"
    tokenizer = small_tokenizer("{{ tools | tojson }}" + CHATML.replace("{{ m.content }}", "{{ m.content }}" + calls))
    with pytest.raises(InputError, match="cannot read a call as its chat template writes it, 'RUN forecast"):
        ToolTemplate(tokenizer, TOOLS, NO_DATA)


@pytest.mark.parametrize(
    "body", ["f(x=open('made', 'w'))", "open('made', 'w')", "f(x=1", "", "import os", "f(x={1})" * 2]
)
def test_a_call_in_pythons_form_is_parsed_and_never_run(body, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (call,) = FORMATS["Python"](f"<function_calls>{body}</function_calls>", TOOLS)[1]
    assert call.problem
    assert ("0x" not in call.problem, list(tmp_path.iterdir())) == (True, [])


if __name__ == "__main__":
    print(len(NAMES), "templates:", dict(Counter(map(judge, NAMES))))
