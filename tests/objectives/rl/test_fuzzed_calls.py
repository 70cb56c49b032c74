"""Whatever a model writes, its turn is read and answered. Not even an InputError may stop the run."""

import copy
import json
import random
import re

import pytest
from trl import chat_template_utils

from fstep.chat.template import ToolTemplate
from fstep.data import Example, Tokens
from fstep.models.sampler import Reply
from fstep.objectives.rl.dialogue import Dialogue
from fstep.objectives.rl.rollout import NO_DATA
from tests.data.read.test_fuzzed_rows import SEEDS
from tests.data.stock import tokenizer_for
from tests.fuzzing import damaged_bytes, damaged_value, within_caps
from tests.objectives.rl.agents import ask
from tests.objectives.rl.test_templates import ARGUMENTS, QUICK, TOOLS, episode

ROW = Example((Tokens([0], [0]),), fields=ask("go"))
ODD_ARGUMENTS = [
    *("[" * depth + "]" * depth for depth in (150, 900, 9000)),
    *("1e999", "NaN", "9" * 5000, "0x" + "f" * 5000, "-" * 5000 + "1", "1j", "b'a'", "...", "{[]: 1}", "{1: 2}", "{1}"),
    *(r'"\ud800"', r'"\u0000"', r'"\d"', '"<|im_end|>"', '"{{ x }}"', "null", "{}", "1if 1else 1"),
]


@pytest.fixture(scope="module", params=[*QUICK, "its own parser"])
def written(request):
    """A template, and a good call as it writes one."""
    tokenizer = tokenizer_for(request.param if request.param in QUICK else "qwen3_5_nothink")
    template, (first, *_) = ToolTemplate(tokenizer, TOOLS, NO_DATA), episode(tokenizer)[1]
    if request.param not in QUICK:
        tokenizer = copy.deepcopy(tokenizer)
        tokenizer.response_template = chat_template_utils.qwen3_5_template
        template = ToolTemplate(tokenizer, TOOLS, NO_DATA)
    return template, tokenizer.decode(first.tokens[:-1])


def answered(template, text):
    """The calls in a turn, once it has been through all that an episode does with it."""
    dialogue, reply = Dialogue(template, ROW, None, 10**6), Reply(template.encode(text + template.closing), True)
    with within_caps(text):
        if calls := dialogue.hear(reply):
            dialogue.answer(reply, [call.problem or call.name for call in calls])
        json.dumps(dialogue.messages, ensure_ascii=False, allow_nan=False).encode()
    return calls


@pytest.mark.parametrize("seed", SEEDS[:3])
def test_a_damaged_call_is_made_or_reported_to_the_model(seed, written):
    (template, text), generator = written, random.Random(seed)
    cases = [damaged_bytes(text.encode(), generator).decode(errors="replace") for _ in range(60 if seed else 10)]
    calls = [call for case in cases for call in answered(template, case)]
    assert [call.arguments for call in answered(template, text)] == [ARGUMENTS | {"most": 0}]
    assert any(call.problem or call.arguments != ARGUMENTS | {"most": 0} for call in calls)


@pytest.mark.full
def test_an_argument_of_any_spelling_is_read_or_reported_to_the_model(written, recwarn):
    template, text = written
    for argument in ODD_ARGUMENTS:
        damaged, count = re.subn(r"(?<![\w-])0(?!\w)", lambda _, argument=argument: argument, text)
        assert (count, len(answered(template, damaged))) == (1, 1)
    assert not recwarn


@pytest.mark.parametrize("seed", SEEDS[:3])
def test_json_of_any_shape_is_a_call_or_reported_to_the_model(seed):
    template, generator = ToolTemplate(tokenizer_for("qwen3"), TOOLS, NO_DATA), random.Random(seed)
    for _ in range(300 if seed else 30):
        value = damaged_value({"name": "search", "arguments": ARGUMENTS}, generator, ["name", "arguments", "args"])
        assert answered(template, f"<tool_call>{json.dumps(value)}</tool_call>")


@pytest.mark.full
@pytest.mark.parametrize("written", QUICK, indirect=True)
def test_a_turn_that_repeats_any_part_of_a_call_costs_what_its_length_does(written):
    template, text = written
    edges = [match.start() for match in re.finditer(r"<[^<>]*>|\[[A-Z_]+\]|\w+|\s|$", text)]
    for first, start in enumerate(edges[:24]):  # as far as the first argument
        for end in edges[first + 1 : first + 6 : 2]:
            for rest in "", text[end:]:
                turn = text[:start] + text[start:end] * (200_000 // (end - start)) + rest + template.closing
                with within_caps((text[:start], text[start:end], rest)):
                    _, calls = template.parse(turn, TOOLS)
                assert len(repr(calls)) < 20 * len(turn)
