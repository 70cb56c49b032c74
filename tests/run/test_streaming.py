from pathlib import Path

import datasets
import pytest
from transformers import AutoTokenizer

from fstep.data import loader
from tests.data.examples import call as tool_call
from tests.data.examples import chat
from tests.runs import (
    TIMINGS,
    assert_same_run,
    call,
    exported,
    fstep,
    history,
    make_config,
    make_rows,
    on_policy,
    settings,
    stop_at,
    train,
    write_rows,
)

STREAM = ("data.stream=true", "data.shuffle_buffer=6", "train.steps=9")


@pytest.fixture(autouse=True)
def _few_first_rows(monkeypatch):
    monkeypatch.setattr(loader, "FIRST_ROWS", (2,))


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    """22 rows in three files, so that an epoch has six steps. The model has dropout."""
    folder = tmp_path_factory.mktemp("stream")
    config, rows = make_config(folder, attention_dropout=0.1), make_rows(count=22)
    for number in range(3):
        write_rows(folder / f"part-{number}.jsonl", rows[number::3])
    arguments = config, *STREAM, f"data.path={folder}/part-*.jsonl"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(loader, "FIRST_ROWS", (2,))
        train(*arguments)
    return arguments, folder / "run"


def test_a_shuffled_stream_that_is_stopped_twice_ends_on_the_same_bits(unbroken, tmp_path, capsys):
    arguments, expected = unbroken
    for stop in (2, 7, 9):
        train(*arguments, f"output={tmp_path}", f"--stop-after={stop}")
    assert_same_run(tmp_path, expected)
    assert [(row["epoch"], row["examples"]) for row in history(tmp_path)][4:7] == [(0, 4), (1, 2), (1, 4)]
    said = capsys.readouterr().err
    assert "so far, part: 34 rows read" in said and "since the run last ran" not in said


def test_a_stream_resumed_on_two_ranks_and_then_on_one_agrees(unbroken, tmp_path, groups, monkeypatch):
    monkeypatch.undo()  # the other processes have the usual number of first rows
    arguments = *unbroken[0], f"output={tmp_path}"
    train(*arguments, "--stop-after=2")
    groups(2).train(*arguments, "--stop-after=7")
    train(*arguments)
    for found, expected in zip(history(tmp_path), history(unbroken[1]), strict=True):
        assert found["total_tokens"] == expected["total_tokens"]
        assert (found["loss"], found["grad_norm"]) == pytest.approx((expected["loss"], expected["grad_norm"]), abs=1e-4)


def test_a_bad_row_on_one_rank_saves_and_stops_both(tmp_path, groups):
    from tests.parallel.group import command

    config = make_config(tmp_path, rows=[*make_rows(count=1001), {"prompt": 7, "completion": "no"}])
    keys = "data.stream=true", "data.shuffle_buffer=1001", "train.batch_size=1001", "train.steps=2"
    (status, said), (other, _) = groups(2).call(command, "train", config, *keys)
    assert (status, other) == (2, 2) and "rows.jsonl:1002: prompt is not text" in said
    assert (tmp_path / "run/checkpoints/step-000001").is_dir()


FULL = pytest.mark.full


@pytest.mark.parametrize(
    "kind", ["sft", "dpo", "grpo", *(pytest.param(kind, marks=FULL) for kind in ("kto", "reward", "distill", "ppo"))]
)
def test_without_shuffling_an_objective_trains_as_on_stored_data(kind, tmp_path, capsys):
    if kind in ("grpo", "ppo"):
        arguments = [key for key in on_policy(tmp_path, kind) if not key.startswith("eval.")]
    else:
        arguments = [make_config(tmp_path, kind=kind, attention_dropout=0.1)]
    arguments += ["data.shuffle=false", "train.steps=4", f"eval.path={tmp_path}/rows.jsonl"]
    train(*arguments)
    for stop in (1, 4):
        train(*arguments, "data.stream=true", f"output={tmp_path}/streamed", f"--stop-after={stop}")
    assert history(tmp_path / "streamed", (*TIMINGS, "epoch")) == history(tmp_path / "run", (*TIMINGS, "epoch"))
    found, expected = exported(tmp_path / "streamed"), exported(tmp_path / "run")
    assert all(found[name].equal(expected[name]) for name in expected)
    assert "rows.jsonl is in data.path too" in capsys.readouterr().err


def test_train_takes_an_iterable_dataset(unbroken, tmp_path):
    rows = datasets.Dataset.from_list(make_rows(count=22)).to_iterable_dataset(num_shards=3)
    sections = {"data": {"stream": True, "shuffle_buffer": 6}, "train": {"batch_size": 4, "steps": 4}}
    whole, broken = (settings(unbroken[0][0], tmp_path / name, **sections) for name in ("whole", "broken"))
    assert call(whole, data=rows).state.progress["stream"]["format"] == 1
    call(broken, data=rows, callbacks=[stop_at(2)])
    with pytest.raises(ValueError, match="changed where the run has read them"):
        call(broken, data=rows.map(lambda row, n: {"prompt": "no"} if n > 1 else row, with_indices=True))
    call(broken, data=rows)
    assert_same_run(tmp_path / "broken", tmp_path / "whole")


def test_a_bad_row_saves_first_and_the_run_goes_on_once_it_is_dropped(tmp_path, capsys):
    rows = make_rows(count=22)
    config = make_config(tmp_path, rows=[*rows[:14], {"prompt": 7, "completion": "no"}, *rows[14:]])
    assert fstep("train", config, *STREAM) == 2
    assert "rows.jsonl:15: prompt is not text" in capsys.readouterr().err
    assert [path.name for path in (tmp_path / "run/checkpoints").iterdir()] == ["step-000003"]
    train(config, *STREAM, "data.bad_rows=drop")
    assert "rows.jsonl:15: dropped: prompt is not text" in capsys.readouterr().err
    train(config, *STREAM, "data.bad_rows=drop", f"output={tmp_path}/unbroken")
    assert_same_run(tmp_path / "run", tmp_path / "unbroken")


def test_a_resume_refuses_a_change_in_what_was_read_and_warns_of_one_in_the_rest(tmp_path, capsys):
    rows = make_rows(count=22)
    config, path = make_config(tmp_path, rows=rows), tmp_path / "rows.jsonl"
    train(config, *STREAM, "--stop-after=2")
    write_rows(path, [*rows[:7], rows[8], rows[7], *rows[9:]])
    assert fstep("train", config, *STREAM) == 2
    assert "data.path: its files have changed where the run has read them" in capsys.readouterr().err
    write_rows(path, rows * 2)
    train(config, *STREAM, "--stop-after=3")
    assert "the files of data.path were written, or copied, since the run last ran" in capsys.readouterr().err


def test_tools_that_first_come_late_in_a_stream_reach_the_exported_template(tmp_path, capsys):
    rows = [{"messages": chat("user", "one", "assistant", "yes")}] * 9
    rows.append({"messages": [*chat("user", "one"), tool_call("sum", {"a": 1})]})
    config = make_config(tmp_path, rows=rows)
    (tmp_path / "plain.jinja").write_text(
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )
    arguments = config, *STREAM, "train.steps=4", f"model.chat_template={tmp_path}/plain.jinja"
    for stop in (3, 4):
        train(*arguments, f"--stop-after={stop}")
    assert fstep("export", tmp_path / "run", tmp_path / "again") == 0
    for folder in ("run/export", "again"):
        text = AutoTokenizer.from_pretrained(tmp_path / folder).apply_chat_template(
            rows[-1]["messages"], tokenize=False
        )
        assert "<tool_call>" in text
    assert not list(tmp_path.glob("run/kept-*"))


def test_eval_reads_the_first_rows_or_the_held_out_ones(unbroken, capsys):
    (config, *_), run = unbroken
    assert fstep("eval", run) == 0
    assert "2 rows read" in capsys.readouterr().err
    assert fstep("eval", run, f"eval.path={Path(config).parent}/rows.jsonl") == 0
    assert "10 rows read" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("key", "message"),
    [
        ("train.epochs=2", "data.stream needs train.steps"),
        ("eval.fraction=0.1", "Give eval.path"),
        ("train.max_steps_per_epoch=2", "is not for a stream"),
        ("data.stream=false", "data.shuffle_buffer is only for a shuffled stream"),
    ],
)
def test_keys_that_a_stream_cannot_honour_are_refused(key, message, unbroken, capsys):
    assert fstep("train", *unbroken[0], key) == 2
    assert message in capsys.readouterr().err
