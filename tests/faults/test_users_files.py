"""A user's own code and data files: what trains is what they now hold."""

import gzip
import json
import os
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import fstep
from tests import runs
from tests.tokenizer import small_tokenizer

TOKENIZER = small_tokenizer()
FULL = pytest.mark.full
CHATS = [
    [{"role": "user", "content": f"one {n}"}, {"role": "assistant", "content": f"two {n}"}] for n in ("a", "b", "c")
]


@pytest.fixture(autouse=True)
def _own_path(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def texts(source, **options):
    dataset = fstep.data.load(source, TOKENIZER, **options)
    return [TOKENIZER.decode(example.sequences[0].ids).removesuffix("<|im_end|>") for example in dataset]


BUILD = "def build(row):\n    return {'text': 'say ' + WORD}\n"
READ = "from pathlib import Path\nWORD = (Path(__file__).parent / 'word.txt').read_text()\n"
PROJECTS = {
    "a text file": ({"rows.py": READ + BUILD}, "word.txt", "{}"),
    "a module": ({"rows.py": "from wording import WORD\n" + BUILD}, "wording.py", "WORD = '{}'"),
    "a package": ({"rows.py": "from phrases.a import WORD\n" + BUILD}, "phrases/a.py", "WORD = '{}'"),
    "a module's text file": ({"rows.py": "from reader import WORD\n" + BUILD, "reader.py": READ}, "word.txt", "{}"),
    "a module that is imported in the call": (
        {"rows.py": "def build(row):\n    import late\n    return {'text': 'say ' + late.WORD}\n"},
        "late.py",
        "WORD = '{}'",
    ),
}


@pytest.mark.parametrize("edited", PROJECTS)
def test_an_edit_to_what_a_row_function_reads_gives_the_new_rows(edited, tmp_path):
    files, name, content = PROJECTS[edited]
    write(tmp_path, files)
    for word in ("one", "two"):
        write(tmp_path, {name: content.format(word)})
        assert texts([{"of": edited}], function=f"{tmp_path}/rows.py:build") == [f"say {word}"]


def test_two_folders_each_have_their_own_utils(tmp_path):
    for word in ("one", "two"):
        write(tmp_path / word, {"rows.py": "from utils import WORD\n" + BUILD, "utils.py": f"WORD = '{word}'"})
        assert texts([{}], function=f"{tmp_path}/{word}/rows.py:build") == [f"say {word}"]


def test_a_neighbour_comes_before_an_installed_package_of_its_name(tmp_path):
    write(tmp_path, {"rows.py": "from yaml import WORD\n" + BUILD, "yaml.py": "WORD = 'one'"})
    assert texts([{}], function=f"{tmp_path}/rows.py:build") == ["say one"]
    import yaml

    assert yaml.safe_load("a: 1") == {"a": 1}


def test_a_resume_keeps_the_rows_that_a_service_gave_and_a_new_run_asks_again(tmp_path):
    calls = tmp_path / "calls"
    service = f"import os\ndef ask(row):\n    open({str(calls)!r}, 'a').write('x')\n"
    write(tmp_path, {"rows.py": service + "    return row | {'completion': ' ' + os.urandom(4).hex()}\n"})
    arguments = runs.make_config(tmp_path), f"data.function={tmp_path}/rows.py:ask"
    runs.train(*arguments, "--stop-after=1")
    runs.train(*arguments, "--stop-after=2")
    assert calls.read_text() == "x" * 10
    runs.train(*arguments, "--stop-after=1", f"output={tmp_path}/other")
    assert calls.read_text() == "x" * 20


def test_an_edit_to_a_module_that_a_reward_imports_is_a_warning_on_a_resume(tmp_path, capsys):
    arguments = *runs.on_policy(tmp_path, "grpo"), "train.steps=3"
    reward = "def low(completions, **columns):\n    import scoring\n    return list(map(scoring.score, completions))\n"
    write(tmp_path, {"rewards.py": reward, "scoring.py": "score = len"})
    runs.train(*arguments, "--stop-after=1")
    write(tmp_path, {"unrelated.py": "score = 0"})
    runs.train(*arguments, "--stop-after=2")
    assert "has changed since" not in capsys.readouterr().err
    write(tmp_path, {"scoring.py": "score = lambda text: -len(text)"})
    runs.train(*arguments)
    assert "rewards.py:low has changed since the run last ran" in capsys.readouterr().err
    assert [row["reward/low"] > 0 for row in runs.history(tmp_path / "run") if "reward/low" in row] == [1, 1, 0]


def lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def parquet(rows):
    pq.write_table(pa.Table.from_pylist(rows), sink := pa.BufferOutputStream(), row_group_size=8)
    return sink.getvalue().to_pybytes()


FORMATS = {
    "jsonl": lines,
    "json": lambda rows: json.dumps(rows, indent=1).encode(),
    "csv": lambda rows: "".join(f"{row['text']}\n" for row in [{"text": "text"}, *rows]).encode(),
    "jsonl.gz": lambda rows: gzip.compress(lines(rows)),
    "parquet": parquet,
}


def rewrite_in_secret(path, new):
    before = path.stat()
    path.write_bytes(new)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def replace(path, new):
    path.with_name("draft").write_bytes(new)
    path.with_name("draft").replace(path)


CHANGES = {
    "rewritten": lambda path, new: path.write_bytes(new),
    "rewritten with its old time": rewrite_in_secret,
    "replaced": replace,
    "truncated": lambda path, _: os.truncate(path, path.stat().st_size // 2),
    "appended to": lambda path, new: path.write_bytes(path.read_bytes() + new),
    "deleted": lambda path, _: path.unlink(),
}


def streamed(folder, ending):
    """The config of a stream of 48 rows, and its file."""
    (path := folder / f"stream.{ending}").write_bytes(FORMATS[ending]([{"text": f"one {n}"} for n in range(48)]))
    data = {"path": str(path), "stream": True, "shuffle_buffer": 4}
    return runs.settings(
        runs.make_config(folder), folder / "run", data=data, train={"batch_size": 4, "steps": 14}
    ), path


@pytest.mark.parametrize(
    ("ending", "change"),
    [
        pytest.param(ending, change, marks=() if (ending, change) == ("jsonl", "rewritten") else FULL)
        for ending in FORMATS
        for change in CHANGES
        if ending == "jsonl" or change in ("rewritten", "truncated")
    ],
)
def test_a_stream_whose_file_changes_saves_and_stops_and_goes_on_once_it_is_restored(ending, change, tmp_path):
    config, path = streamed(tmp_path, ending)
    original = path.read_bytes()

    def edit(info):
        if info.step == 1:
            CHANGES[change](path, FORMATS[ending]([{"text": f"two {n}"} for n in range(48)]))

    with pytest.raises(fstep.InputError, match=r"has changed while the run reads it\. Restore it"):
        runs.call(config, callbacks=[edit])
    (saved,) = (tmp_path / "run/checkpoints").iterdir()
    assert int(saved.name.removeprefix("step-")) == len(runs.history(tmp_path / "run"))
    path.write_bytes(original)
    runs.call(config)
    runs.call(config | {"output": str(tmp_path / "unbroken")})
    runs.assert_same_run(tmp_path / "run", tmp_path / "unbroken")


def test_a_file_that_changes_while_it_is_prepared_is_refused_and_leaves_nothing_in_the_cache(tmp_path, monkeypatch):
    path = tmp_path / "rows.jsonl"
    old, new = (lines([{"text": word, "padding": "x" * 9000}] * 4) for word in ("say one", "say two"))
    path.write_bytes(old)
    (tmp_path / "new").write_bytes(new)
    edit = f"os.environ.pop('EDIT', '') and open({str(path)!r}, 'wb').write(open('{tmp_path}/new', 'rb').read())"
    write(tmp_path, {"rows.py": f"import os\ndef build(row):\n    {edit}\n    return row\n"})
    monkeypatch.setenv("EDIT", "1")
    with pytest.raises(fstep.InputError, match=r"rows\.jsonl changed while it was read\. Start again"):
        texts(path, function=f"{tmp_path}/rows.py:build")
    path.write_bytes(old)
    assert texts(path, function=f"{tmp_path}/rows.py:build") == ["say one"] * 4


CONTAINERS = {
    "lines": lambda chats: lines(chats).decode(),
    "lines after an object": lambda chats: lines([{"messages": chats[0]}, *chats[1:]]).decode(),
    "an array": json.dumps,
    "an indented array": lambda chats: json.dumps(chats, indent=1),
    "indented lists": lambda chats: "\n".join(json.dumps(chat, indent=1) for chat in chats),
    "an object around them": lambda chats: json.dumps({"data": chats}),
}


@pytest.mark.parametrize("container", [*CONTAINERS, "Python"])
def test_a_bare_list_of_messages_is_a_conversation(container, tmp_path):
    for chats in CHATS, CHATS[:1]:
        source = chats
        if container != "Python":
            (source := tmp_path / "chats.json").write_text(CONTAINERS[container](chats))
        assert texts(source) == texts([{"messages": chat} for chat in chats])


def test_a_row_function_gets_a_bare_list_as_it_is_and_may_return_one(tmp_path):
    write(tmp_path, {"rows.py": "def build(row):\n    return row * 2\n", "chats.jsonl": lines(CHATS).decode()})
    expected = texts([{"messages": chat * 2} for chat in CHATS])
    assert texts(tmp_path / "chats.jsonl", function=f"{tmp_path}/rows.py:build") == expected


@pytest.mark.parametrize("marked", ["utf-8-sig", "utf-16"])
def test_a_byte_order_mark_goes_before_a_named_encoding(marked, tmp_path):
    for encoding in ("cp1252", marked):
        (tmp_path / "rows.csv").write_text("text\ncafé for £3\n", encoding=encoding)
        (example,) = fstep.data.load(str(tmp_path / "rows.csv"), TOKENIZER, encoding="cp1252")
        assert "café for £3" in TOKENIZER.decode(example.sequences[0].ids)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize(("between", "is_table"), [("\t", True), (" ", False), ("\n\t", False)])
def test_a_spreadsheet_that_was_saved_as_text_gets_a_warning(between, is_table, encoding, tmp_path):
    (tmp_path / "rows.txt").write_text(f"question{between}answer\r\nOne?{between}Two.\r\n", encoding=encoding)
    assert ("name it .tsv" in fstep.data.load(str(tmp_path / "rows.txt"), TOKENIZER).summary()) == is_table


@pytest.mark.parametrize("chat", [False, True])
def test_data_chat_is_not_ignored_in_silence_for_plain_text(chat):
    assert ("data.chat does nothing" in fstep.data.load([{"text": "One."}], TOKENIZER, chat=chat).summary()) == chat


@pytest.mark.parametrize("question", ["", " ", "One?"])
def test_a_blank_question_gets_a_warning(question, tmp_path):
    (tmp_path / "rows.csv").write_text(f"question,answer\nThree?,Four.\n{question},Two.\n")
    summary = fstep.data.load(str(tmp_path / "rows.csv"), TOKENIZER, chat=True).summary()
    assert ("a user's message is empty" in summary) == (question != "One?")


@pytest.mark.full
def test_a_branch_on_more_rows_holds_out_what_its_parent_did(tmp_path):
    rows = [{"prompt": f"{n} + 1 =", "completion": f" {n + 1}"} for n in range(27)]
    arguments = runs.make_config(tmp_path, rows=rows[2:]), "eval.fraction=0.15", "train.steps=1"
    runs.train(*arguments)
    runs.write_rows(tmp_path / "rows.jsonl", rows)
    runs.train(*arguments, f"model.name={tmp_path / 'run'}", f"output={tmp_path / 'branch'}")
    records = (json.loads((tmp_path / run / "run.json").read_text()) for run in ("run", "branch"))
    before, after = (list(map(int, record["plan"]["held_out"]["examples"][0].split())) for record in records)
    assert after == [index + 2 for index in before]
