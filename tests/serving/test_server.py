"""The server, through the `openai` package and plain HTTP."""

import json
import socket
import time
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fstep.serving import protocol
from tests.families import plain_model, save_model
from tests.serving.served import greedy, scheduler_of, serving
from tests.test_docs import blocks
from tests.tokenizer import small_tokenizer

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the package says so of completions
TOKENIZER = small_tokenizer()
ASK = [{"role": "user", "content": "one and two"}]
IDS = {"extra_body": {"return_token_ids": True}}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def server(folder):
    with serving(scheduler_of(folder)) as served:
        yield served


def post(server, body, path="/chat/completions", **headers):
    data = body if isinstance(body, bytes) else json.dumps(body).encode()
    request = urllib.request.Request(server.url + path, data, {"Content-Type": "application/json"} | headers)
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=60) as response:
            return response.status, response.read()
    except urllib.error.HTTPError as error:
        return error.code, json.load(error)["error"]


def test_greedy_chats_equal_transformers_streamed_or_not_alone_or_together(server, folder):
    peer = plain_model(folder)

    def check(n):
        messages = [
            {"role": "system", "content": "the answer is yes " * 9},
            {"role": "user", "content": "one " * (1 + n)},
        ]
        prompt = TOKENIZER.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        tokens = greedy(peer, prompt, 6 + n)
        asked = {"model": "tiny", "messages": messages, "temperature": 0, "max_tokens": 6 + n} | IDS
        whole = server.client.chat.completions.create(**asked)
        *chunks, last = server.client.chat.completions.create(
            **asked, stream=True, stream_options={"include_usage": True}
        )
        (choice,) = whole.choices
        assert whole.prompt_token_ids == chunks[0].prompt_token_ids == prompt
        assert choice.token_ids == [token for chunk in chunks for token in chunk.choices[0].token_ids] == tokens
        text = TOKENIZER.decode(tokens, skip_special_tokens=True)
        assert choice.message.content == "".join(chunk.choices[0].delta.content for chunk in chunks) == text
        assert choice.finish_reason == chunks[-1].choices[0].finish_reason == ("stop" if tokens[-1] == 2 else "length")
        assert (last.usage.prompt_tokens, last.usage.completion_tokens) == (len(prompt), len(tokens))
        assert last.usage.prompt_tokens_details.cached_tokens == len(prompt) - 1

    check(0)
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(check, range(1, 7)))


def test_completions_take_texts_or_ids_and_give_the_models_log_probabilities(server, folder):
    texts, peer = ["one two", "the sum"], plain_model(folder)
    asked = {"model": "tiny", "max_tokens": 3, "n": 2, "seed": 1, "temperature": 0.7, "logprobs": 2} | IDS
    choices = server.client.completions.create(prompt=texts, **asked).choices
    of_ids = server.client.completions.create(prompt=list(map(TOKENIZER.encode, texts)), **asked).choices
    assert [choice.token_ids for choice in of_ids] == [choice.token_ids for choice in choices]
    assert [choice.index for choice in choices] == [0, 1, 2, 3]
    assert choices[0].token_ids != choices[1].token_ids
    for choice in choices:
        prompt = TOKENIZER.encode(texts[choice.index // 2])
        logprobs = (
            peer(torch.tensor([prompt + choice.token_ids])).logits[0, len(prompt) - 1 : -1].div(0.7).log_softmax(-1)
        )
        assert choice.prompt_token_ids == prompt
        assert choice.logprobs.token_logprobs == pytest.approx(logprobs[range(3), choice.token_ids].tolist(), abs=1e-4)
        assert next(iter(choice.logprobs.top_logprobs[0].values())) in (
            pytest.approx(value, abs=1e-4) for value in logprobs[0].topk(2).values.tolist()
        )


def test_a_chats_log_probabilities_list_the_likeliest_tokens(server, folder):
    asked = {"model": "tiny", "messages": ASK, "max_completion_tokens": 1, "logprobs": True, "top_logprobs": 3} | IDS
    answer = server.client.chat.completions.create(**asked)
    (entry,) = answer.choices[0].logprobs.content
    logprobs = plain_model(folder)(torch.tensor([answer.prompt_token_ids])).logits[0, -1].log_softmax(-1)
    assert entry.logprob == pytest.approx(logprobs[answer.choices[0].token_ids[0]].item(), abs=1e-4)
    assert [top.logprob for top in entry.top_logprobs] == pytest.approx(logprobs.topk(3).values.tolist(), abs=1e-4)
    assert [top.token for top in entry.top_logprobs] == [TOKENIZER.decode(t) for t in logprobs.topk(3).indices.tolist()]


def test_the_model_is_listed_and_an_answer_can_be_sent_back_as_it_came(server):
    assert [model.id for model in server.client.models.list()] == [server.client.models.retrieve("tiny").id] == ["tiny"]
    asked = {"model": "tiny", "max_tokens": 2, "frequency_penalty": 0, "stop": None}
    message = server.client.chat.completions.create(messages=ASK, **asked).choices[0].message
    parts = {"role": "developer", "content": [{"type": "text", "text": "yes"}]}
    assert server.client.chat.completions.create(messages=[parts, *ASK, message.model_dump(), *ASK], **asked).choices


PICTURE = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "picture.png"}}]}
REFUSED = [
    ({"model": "other"}, 404, "model", "has 'tiny'"),
    ({"messages": []}, 400, "messages", "length >= 1"),
    ({"messages": [PICTURE]}, 400, "messages", "only text"),
    ({"messages": [{"role": "tool", "content": "1", "tool_call_id": "a"}]}, 400, "messages", "an earlier call"),
    ({"messages": [{"role": "user", "content": "x" * 600}]}, 400, "messages", "context length is 512"),
    ({"messages": [{"role": "user", "content": "x" * 10**6}]}, 400, "messages", "characters"),
    ({"messages": [{"role": "user", "content": "x" * protocol.MOST_BYTES}]}, 413, None, "bytes at most"),
    ({"max_tokens": 510}, 400, "max_tokens", "context length is 512"),
    ({"temperature": -1}, 400, "temperature", ">= 0"),
    ({"n": 129}, 400, "n", "<= 128"),
    ({"stop": [""]}, 400, "stop", "length >= 1"),
    ({"top_logprobs": 2}, 400, "top_logprobs", "needs logprobs"),
    ({"stream_options": {"include_usage": True}}, 400, "stream_options", "only for a stream"),
    ({"presence_penalty": 1}, 400, "presence_penalty", "Leave it out"),
    ({"response_format": {"type": "json_object"}}, 400, "response_format", "Leave it out"),
    ({"tool_choice": "required"}, 400, "tool_choice", "cannot force"),
    ({"reasoning_effort": "low"}, 400, "reasoning_effort", "template has no"),
    ({"chat_template_kwargs": {"chat_template": "x"}}, 400, "chat_template_kwargs", "template has no"),
    ({"chat_template_kwargs": {"add_generation_prompt": False}}, 400, "messages", "cannot be prompted"),
    ({"audio": {}, "stream": True}, 400, "audio", "does not support"),
]


@pytest.mark.parametrize(("fields", "status", "param", "words"), REFUSED, ids=[f"{r[2]} {r[3]}" for r in REFUSED])
def test_a_request_that_cannot_be_honoured_gets_openais_form_of_error(fields, status, param, words, server):
    code, error = post(server, {"messages": ASK} | fields)
    assert (code, error["param"], error["type"]) == (status, param, "invalid_request_error")
    assert words in error["message"]


@pytest.mark.parametrize(
    "body",
    [
        b"",
        b"[]",
        b'{"a',
        b"\xff",
        b'{"a":' * 10**5,
        b'{"prompt": "\\ud800"}',
        b'{"prompt": [999]}',
        b'{"prompt": ""}',
        b'{"prompt": [[]]}',
    ],
    ids=lambda body: repr(body[:20]),
)
def test_a_malformed_body_is_refused(body, server):
    assert post(server, body, "/completions")[0] == 400


def test_other_routes_hosts_and_types_are_refused(server):
    status, error = post(server, {}, "/responses")
    assert status == 404
    assert "/v1/chat/completions" in error["message"]
    assert post(server, {"messages": ASK}, Host="page.example")[0] == 403
    assert post(server, {"messages": ASK}, **{"Content-Type": "text/plain"})[0] == 415


VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-3, 2**64)
    | st.floats(allow_nan=False, allow_infinity=False)
    | st.text(max_size=4),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(st.sampled_from(["role", "content", "type", "function", "name"]), inner)
    ),
    max_leaves=5,
)
FIELDS = sorted(
    {*protocol.ChatRequest.__struct_fields__, *protocol.TextRequest.__struct_fields__} - {"max_tokens", "n"}
)


@pytest.mark.full
@given(st.dictionaries(st.sampled_from(FIELDS), VALUES, max_size=2), st.booleans())
def test_no_request_makes_the_server_fail(server, fields, is_chat):
    path, base = ("/chat/completions", {"messages": ASK}) if is_chat else ("/completions", {"prompt": "one"})
    assert post(server, base | {"max_tokens": 2} | fields, path)[0] in (200, 400, 404)


def test_with_a_key_no_other_opens_it(folder):
    with serving(scheduler_of(folder), "made-up-key") as served:
        assert served.client.models.list().data
        assert post(served, {"messages": ASK})[0] == 401
        with pytest.raises(openai.AuthenticationError):
            served.client.with_options(api_key="made-up").models.list()


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_hangs_up_frees_its_work(stream, folder):
    scheduler, drawn = scheduler_of(folder), []
    scheduler.prompter.stop = frozenset()
    draw = scheduler._draw
    scheduler._draw = lambda *arguments: (drawn.append(time.sleep(0.02)), draw(*arguments))
    with serving(scheduler) as served:
        body = json.dumps({"prompt": "one", "max_tokens": 500, "stream": stream})
        head = "POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json"
        with socket.create_connection(("127.0.0.1", served.client.base_url.port)) as connection:
            connection.sendall(f"{head}\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())
            while not drawn:
                time.sleep(0.01)
        while not scheduler.is_idle:
            time.sleep(0.01)
    assert len(drawn) < 400


def test_the_documented_client_gets_an_answer(server, capsys):
    (code,) = blocks("docs/serving.md", "python")
    exec(code.replace("http://127.0.0.1:8000/v1", server.url).replace('"mine"', '"tiny"'), names := {})
    assert capsys.readouterr().out == f"{names['answer'].choices[0].message.content}\n"
    assert 0 < names["answer"].usage.completion_tokens <= 20
