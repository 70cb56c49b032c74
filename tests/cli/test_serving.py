"""`fstep serve` and `fstep chat`."""

import io
import json
import re
import socket
import time

import openai

from fstep.serving import listening
from tests.families import plain_model, save_model
from tests.runs import fstep, make_config, train
from tests.serving.served import greedy
from tests.tokenizer import CHATML, small_tokenizer

TOKENIZER = small_tokenizer()


def answer_of(peer, messages, limit):
    prompt = TOKENIZER.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    return TOKENIZER.decode(greedy(peer, prompt, limit), skip_special_tokens=True)


def test_a_chat_remembers_its_turns_until_it_is_cleared(tmp_path, monkeypatch, capsys):
    peer = plain_model(folder := save_model(tmp_path))
    monkeypatch.setattr("sys.stdin", io.StringIO("one\n\ntwo\n/clear\ntwo\n"))
    assert fstep("chat", folder, "--system", "yes", "--max-new-tokens", 5) == 0
    system, one, two = {"role": "system", "content": "yes"}, *({"role": "user", "content": n} for n in ("one", "two"))
    first = answer_of(peer, [system, one], 5)
    second = answer_of(peer, [system, one, {"role": "assistant", "content": first}, two], 5)
    assert second != (anew := answer_of(peer, [system, two], 5))
    assert capsys.readouterr().out == f"{first}\n{second}\n{anew}\n"


def test_a_run_with_an_adapter_is_served_as_it_was_trained_until_a_signal_comes(tmp_path, forks):
    (template := tmp_path / "mine.jinja").write_text("{{ greeting }}" + CHATML)
    options = f"model.chat_template={template}", 'data.template_options={greeting = "thanks "}', "data.chat=true"
    train(make_config(tmp_path), "lora.rank=2", "train.steps=2", *options)
    assert fstep("export", tmp_path / "run", tmp_path / "merged", "--merge") == 0
    arguments = "-m", "fstep", "serve", tmp_path / "run", "--port", 0, "--name", "mine"
    server = forks.Python(*arguments, env={"FSTEP_API_KEY": "made-up-key"})
    try:
        while not (url := re.search(r"http://127\.0\.0\.1:\d+/v1", server.output("stderr"))):
            assert server.process.is_alive(), server.output("stderr")
            time.sleep(0.05)
        messages = [{"role": "user", "content": "one"}]
        with openai.OpenAI(base_url=url[0], api_key="made-up-key") as client:
            asked = {"temperature": 0, "max_tokens": 4, "extra_body": {"return_token_ids": True}}
            answer = client.chat.completions.create(model="mine", messages=messages, **asked)
    finally:
        server.process.terminate()
        server.process.join(30)
    prompt = TOKENIZER.encode("thanks <|im_start|>user\none<|im_end|>\n<|im_start|>assistant\n")
    assert answer.prompt_token_ids == prompt
    assert answer.choices[0].token_ids == greedy(plain_model(tmp_path / "merged"), prompt, 4)
    assert server.process.exitcode == 0
    assert "made-up-key" not in server.output("stderr")


def test_a_run_on_plain_text_has_no_turns(tmp_path, capsys):
    train(make_config(tmp_path), "train.steps=1")
    assert not json.loads((tmp_path / "run/prompting.json").read_text())["chat"]
    assert fstep("chat", tmp_path / "run") == 2
    assert "add --chat" in capsys.readouterr().err


def test_the_server_is_refused_before_anything_loads(tmp_path, monkeypatch, capsys):
    def refusal(*arguments):
        assert fstep("serve", tmp_path, *arguments) == 2
        return capsys.readouterr().err

    monkeypatch.delenv("FSTEP_API_KEY", raising=False)
    assert "Set FSTEP_API_KEY" in refusal("--host", "0.0.0.0")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "Give another --port" in refusal("--port", taken.getsockname()[1])
    monkeypatch.setattr(listening, "find_spec", lambda name: None)
    assert "pip install starlette uvicorn" in refusal()
