"""Commands that read a run from an object store."""

import io
import json
import re
import sys
import urllib.request

import pytest

from tests.cli.test_tasks import write_task
from tests.run.stores.jobs import output_of, until
from tests.runs import fstep

full = pytest.mark.full


@pytest.mark.parametrize(
    "command",
    [
        ("eval", "{}", "--step", "best"),
        ("compare", "{}", "--json"),
        *(
            pytest.param(command, marks=full)
            for command in (
                ("eval", "{}"),
                ("eval", "{}", "--step", 0),
                ("eval", "{}/export"),
                ("eval", "{}/checkpoints/step-000002"),
                ("generate", "{}", "what is", "--max-new-tokens", 4),
                ("generate", "{}/export", "what is", "--max-new-tokens", 4),
                ("generate", "{}/checkpoints/step-000002", "what is", "--max-new-tokens", 4),
                ("replay", "{}", "--step", 4, "--json"),
            )
        ),
    ],
)
def test_a_command_prints_for_a_url_what_it_does_for_a_folder(command, stored, unbroken, capsys):
    of_url, of_folder = (output_of(capsys, *(str(word).format(run) for word in command)) for run in (stored, unbroken))
    assert of_url == of_folder


@full
def test_chat_answers_from_a_url_as_from_a_folder(stored, unbroken, monkeypatch, capsys):
    answers = []
    for run in (stored, unbroken):
        monkeypatch.setattr(sys, "stdin", io.StringIO("what is one?\n"))
        answers.append(output_of(capsys, "chat", run, "--chat", "--max-new-tokens", 4))
    assert answers[0] == answers[1] != ""


@full
def test_a_server_starts_from_a_url(stored, forks):
    serving = forks.Python("-m", "fstep", "serve", stored, "--port", 0)
    try:
        until(lambda: "/v1" in serving.output("stderr"))
        address = re.search(r"http://127\.0\.0\.1:\d+/v1", serving.output("stderr"))[0]
        with urllib.request.urlopen(f"{address}/models") as answer:
            assert json.load(answer)["data"][0]["id"] == stored
    finally:
        serving.wait(0)


@full
def test_tasks_score_a_url_as_they_do_a_folder(stored, unbroken, tmp_path, capsys):
    options = "--tasks", write_task(tmp_path, "choose"), "--limit", 4
    assert output_of(capsys, "eval", stored, *options) == output_of(capsys, "eval", unbroken, *options)


def test_a_command_downloads_only_the_weights_that_it_uses(stored, unbroken, tmp_path):
    assert fstep("export", stored, tmp_path / "out") == 0
    assert [path.parent.name for path in tmp_path.glob("cache/**/*.safetensors")] == ["step-000006"]
    assert (tmp_path / "out/model.safetensors").read_bytes() == (unbroken / "export/model.safetensors").read_bytes()


@full
def test_a_plot_needs_no_weights(stored, tmp_path):
    assert fstep("plot", stored, "-o", tmp_path / "plot.svg") == 0
    assert "eval/loss" in (tmp_path / "plot.svg").read_text()
    assert not list(tmp_path.glob("cache/**/*.safetensors"))
