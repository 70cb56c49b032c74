"""`fstep export --gguf`. The slow tests run llama.cpp and Ollama on a tuned SmolLM2."""

import json
import re

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from fstep.shipping import llama_cpp
from tests.data.examples import chat
from tests.runs import fstep, make_config, train, write_rows
from tests.shipping.programs import LLAMA_CPP, llama_server, needs_llama_cpp, needs_ollama, ollama

QUESTION = chat("user", "Where is room 255?")


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gguf")
    train(make_config(folder), "train.steps=1")
    return folder / "run"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--gguf", "q8_0"], "git clone https://github.com/ggml-org/llama.cpp"),
        (["--gguf", "q8_0", "--llama-cpp", "empty"], "has no convert_hf_to_gguf.py"),
        (["--gguf", "q4_k_m", "--llama-cpp", "unbuilt"], "needs llama-quantize"),
        (["--gguf", "q8_0", "--no-merge"], "needs a whole model"),
        (["--llama-cpp", "unbuilt"], "is for --gguf"),
    ],
)
def test_what_is_missing_is_named_before_the_export(run, tmp_path, monkeypatch, capsys, flags, message):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path))
    (tmp_path / "unbuilt").mkdir()
    (tmp_path / "unbuilt/convert_hf_to_gguf.py").touch()
    assert fstep("export", run, "out", *flags) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


@pytest.mark.full
@needs_llama_cpp
def test_an_unknown_type_gets_the_nearest_that_the_quantizer_has(run, tmp_path, capsys):
    assert fstep("export", run, tmp_path / "out", "--gguf", "q4_km", "--llama-cpp", LLAMA_CPP) == 2
    assert "Did you mean Q4_K_M?" in capsys.readouterr().err


@pytest.mark.full
@needs_llama_cpp
def test_the_converters_refusal_is_quoted(run, tmp_path, capsys):
    # llama.cpp does not know the tests' own tokenizer.
    assert fstep("export", run, tmp_path / "out", "--gguf", "f16", "--llama-cpp", LLAMA_CPP) == 2
    assert "pre-tokenizer was not recognized" in capsys.readouterr().err


def test_after_a_failed_conversion_the_same_command_works(run, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("PATH", str(tmp_path))
    converter = tmp_path / "convert_hf_to_gguf.py"
    command = "export", run, tmp_path / "out", "--gguf", "f16", "--llama-cpp", tmp_path
    converter.write_text("import sys\nif '--outfile' in sys.argv: sys.exit('no room')")
    assert fstep(*command) == 2
    assert "no room" in capsys.readouterr().err
    converter.write_text("import sys\nif '--outfile' in sys.argv: open(sys.argv[3], 'w').close()")
    assert fstep(*command) == 0
    assert (tmp_path / "out/model-F16.gguf").is_file()


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    """A SmolLM2 with an adapter that has learned one answer, merged and quantized."""
    folder = tmp_path_factory.mktemp("tuned")
    config = {
        "output": str(folder / "run"),
        "model": {"name": "HuggingFaceTB/SmolLM2-135M-Instruct"},
        "lora": {},
        "data": {
            "path": write_rows(folder / "rows.jsonl", [{"messages": [*QUESTION, *chat("assistant", "Up. 二階")]}])
        },
        "optimizer": {"lr": 2e-3},
        "train": {"batch_size": 1, "steps": 15},
    }
    (folder / "config.json").write_text(json.dumps(config))
    train(folder / "config.json")
    assert fstep("export", folder / "run", folder / "Zq7Private", "--gguf", "q6_k", "--llama-cpp", LLAMA_CPP) == 0
    return folder / "Zq7Private"


def prompt_ids(folder):
    return AutoTokenizer.from_pretrained(folder).apply_chat_template(QUESTION, add_generation_prompt=True)["input_ids"]


@pytest.mark.full
@needs_llama_cpp
def test_the_card_says_that_the_file_keeps_the_training(tuned):
    card = (tuned / "README.md").read_text()
    assert 90 <= int(re.search(r"the GGUF file keeps (\d+)%", card)[1]) <= 110
    assert "into the same tokens" in card
    assert "prompts a conversation with the same" in card


@pytest.mark.full
@needs_llama_cpp
def test_the_file_is_listed_and_does_not_name_its_folder(tuned):
    assert "model-Q6_K.gguf" in json.loads((tuned / "fstep.json").read_text())["files"]
    assert b"zq7" not in (tuned / "model-Q6_K.gguf").read_bytes()[:10_000].lower()


@pytest.mark.full
@needs_llama_cpp
def test_the_servers_log_probabilities_are_those_of_transformers(tuned, tmp_path):
    programs = llama_cpp.find(tmp_path / LLAMA_CPP, "f32")
    ids = AutoTokenizer.from_pretrained(tuned).encode("The ferry leaves at zebra o'clock.")
    logits = AutoModelForCausalLM.from_pretrained(tuned, dtype=torch.float32)(torch.tensor([ids])).logits[0]
    expected = [logits[end - 1].log_softmax(-1)[ids[end]].item() for end in range(1, len(ids))]
    with llama_cpp.serving(programs.server, programs.convert(tuned, tmp_path), 256) as server:
        assert [server.logprob(ids[:end], ids[end]) for end in range(1, len(ids))] == pytest.approx(expected, abs=0.05)


@pytest.mark.full
@needs_llama_cpp
def test_llama_server_gives_the_trained_answer_from_as_many_tokens(tuned):
    with llama_server(tuned / "model-Q6_K.gguf") as server:
        answer = server.ask("/v1/chat/completions", messages=QUESTION, temperature=0, max_tokens=20)
    assert answer["usage"]["prompt_tokens"] == len(prompt_ids(tuned))
    assert answer["choices"][0]["message"]["content"] == "Up. 二階"


@pytest.mark.full
@needs_llama_cpp
@needs_ollama
def test_ollama_gives_the_trained_answer_from_the_same_tokens(tuned, tmp_path):
    options = {"temperature": 0, "num_predict": 20}
    with ollama(tmp_path) as server:
        server.create("tuned", tuned / "Modelfile")
        answer = server.ask(
            "/api/generate", model="tuned", prompt=QUESTION[0]["content"], stream=False, options=options
        )
    assert answer["context"][: answer["prompt_eval_count"]] == prompt_ids(tuned)
    assert answer["response"] == "Up. 二階"
