"""Whatever a client sends, it is answered or refused, and the server goes on."""

import contextlib
import json
import random

import pytest

from fstep.chat.call_formats import Call
from fstep.chat.template import tool_call
from fstep.serving import protocol
from tests.cases import full
from tests.data.stock import NAMES, tokenizer_for
from tests.families import save_model
from tests.fuzzing import ODD_VALUES, damaged_bytes, damaged_value, within_caps
from tests.objectives.rl.test_templates import ARGUMENTS, TOOLS
from tests.serving.served import scheduler_of, serving
from tests.serving.test_choices import answered, has_calls, prompter_for, written
from tests.serving.test_server import ASK, post

SEEDS = [0, *map(full, range(1, 4))]
CALL = {"id": "abcde1234", "type": "function", "function": {"name": "search", "arguments": '{"a": [1]}'}}
MESSAGES = [
    {"role": "system", "content": [{"type": "text", "text": "yes"}]},
    {"role": "user", "content": "one", "name": "me"},
    {"role": "assistant", "content": "", "reasoning_content": "two", "tool_calls": [CALL]},
    {"role": "tool", "content": "three", "tool_call_id": CALL["id"]},
]
SAMPLING = {"max_tokens": 2, "temperature": 0.5, "top_p": 0.9, "top_k": 3, "n": 2, "seed": 1, "stop": ["no"]}
REQUESTS = [
    ("/chat/completions", SAMPLING | {"messages": ASK, "logprobs": True, "top_logprobs": 2, "model": "tiny"}),
    ("/chat/completions", {"messages": MESSAGES, "max_tokens": 2, "stream": True, "stream_options": {}}),
    ("/completions", SAMPLING | {"prompt": ["one", [3, 4]], "logprobs": 1, "return_token_ids": True}),
]
KEYS = [*protocol.ChatRequest.__struct_fields__, *protocol._Message.__struct_fields__, "type", "items", "enum", "$ref"]
ODD = [*ODD_VALUES, "user", "assistant", "tool", "object", "array", "</think>", "Zq7Break", 1e-5, 2**63 - 1, 319]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serving(scheduler_of(save_model(tmp_path_factory.mktemp("model")))) as served:
        yield served


def assert_answered_or_refused(server, body, path="/chat/completions", **headers):
    with within_caps(body):
        status, answer = post(server, body, path, **headers)
        assert status == 200 or (400 <= status < 500 and answer["message"]), answer
    return status


@pytest.mark.parametrize("seed", SEEDS)
def test_a_damaged_request_is_answered_or_refused(seed, server):
    generator = random.Random(seed)
    for attempt in range(500 if seed else 40):
        path, request = generator.choice(REQUESTS)
        if attempt % 4:
            body = json.dumps(damaged_value(request, generator, KEYS, ODD)).encode()
        else:
            body = damaged_bytes(json.dumps(request).encode(), generator)
        assert_answered_or_refused(server, body, path)
    assert [post(server, request, path)[0] for path, request in REQUESTS] == [200] * len(REQUESTS)


@pytest.mark.parametrize("path", ["/chat/completions", "/%00%ff", "/models/["])
@pytest.mark.parametrize("host", ["", "[", "[]", "[a]", "a:b", "a@", "é", "localhost:99999"])
def test_any_name_of_the_host_is_answered_or_refused(host, path, server):
    assert_answered_or_refused(server, {"messages": ASK, "max_tokens": 1}, path, Host=host)


MOST = protocol.MOST_BYTES - 1000
LARGE = {
    "messages": lambda: {"messages": [{"role": "user", "content": "<" * 900}] * 4096},
    "parts": lambda: {"messages": [{"role": "user", "content": [{"type": "text", "text": ""}] * (MOST // 30)}]},
    "calls": lambda: {"messages": [*ASK, {"role": "assistant", "tool_calls": [CALL] * (MOST // 110)}, *ASK]},
    "tools": lambda: {"messages": ASK, "tools": [{"type": "function", "function": {"name": "a"}}] * (MOST // 50)},
    "schema": lambda: {
        "messages": ASK,
        "tools": [{"type": "function", "function": {"name": "a", "parameters": {"a": [[]] * (MOST // 4)}}}],
    },
    "options": lambda: {"messages": ASK, "chat_template_kwargs": {f"a{n}": 1 for n in range(MOST // 14)}},
    "fields": lambda: {f"a{n}": 1 for n in range(MOST // 14)},
    "ids": lambda: {"prompt": [3] * (MOST // 3)},
    "prompts": lambda: {"prompt": ["x" * (MOST // 130)] * 128},
}


@pytest.mark.full
@pytest.mark.parametrize("name", LARGE)
def test_a_request_that_is_full_of_any_part_is_answered_or_refused(name, server):
    request = LARGE[name]() | {"max_tokens": 1}
    path = "/completions" if "prompt" in request else "/chat/completions"
    assert assert_answered_or_refused(server, json.dumps(request).encode(), path) != 413


@pytest.mark.parametrize("name", [name if name == "qwen3_5_think" else full(name) for name in NAMES])
def test_any_messages_and_tools_go_through_a_template_or_are_refused(name):
    """The answer is a call, since that is read by the client's definition of its tool."""
    generator = random.Random(name)
    prompter = prompter_for(tokenizer_for(name))
    calling = {"role": "assistant", "content": "", "tool_calls": [tool_call(Call("search", ARGUMENTS), 0)]}
    tokens = written(prompter, calling, TOOLS) if has_calls(name) else [3]
    options = {"chat_template_kwargs": {"enable_thinking": True}}
    parts = [{"tools": TOOLS}, {"tools": TOOLS}, {"messages": MESSAGES}, options]
    for _ in range(100):
        ((key, value),) = generator.choice(parts).items()
        fields = {"messages": ASK, "tools": TOOLS, key: damaged_value(value, generator, KEYS, ODD)}
        with within_caps(fields), contextlib.suppress(protocol.ApiError):
            protocol.parse(json.dumps(fields).encode(), protocol.ChatRequest)
            answered(prompter, tokens, **fields)


@pytest.mark.parametrize("properties", [True, {"query": True}, ["query"]])
def test_a_call_is_read_whatever_the_schema_of_its_tool(properties):
    prompter = prompter_for(tokenizer_for("glm4moe"))
    tools = [{"type": "function", "function": {"name": "search", "parameters": {"properties": properties}}}]
    calling = {"role": "assistant", "content": "", "tool_calls": [tool_call(Call("search", {"query": "a"}), 0)]}
    _, (delta,) = answered(prompter, written(prompter, calling, TOOLS), tools=tools)
    assert [call["function"] for call in delta.tool_calls] == [{"name": "search", "arguments": {"query": "a"}}]
