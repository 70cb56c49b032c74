import gzip
import json
import re
import tracemalloc

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from fstep.data import Corpus, DataConfig, load
from fstep.data.config import check_paths
from fstep.data.read import files, json_rows
from fstep.data.read.rows import Bookmark, Reading
from fstep.errors import InputError
from tests.data.examples import TOKENIZER, call, chat, shown, write_jsonl

ROWS = [
    {"prompt": 'say "é", twice', "completion": "007"},
    {"prompt": "one\ntwo", "completion": "1.50"},
    {"prompt": "null", "completion": "NA"},
]
EXPECTED = [f"{row['prompt']}«{row['completion']}<|im_end|>»" for row in ROWS]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def read(path):
    return map(json_rows.parsed, files.read_file(path, Reading(), Bookmark()))


def table(separator=",", header=("prompt", "completion"), end=""):
    cells = [header, ('"say ""é"", twice"', "007"), ('"one\ntwo"', "1.50"), ("null", "NA")]
    return "".join(separator.join(row) + end + "\n" for row in cells)


TEXTS = {
    "lines.jsonl": JSONL,
    "lines.json": JSONL,
    "blank_lines.jsonl": "\n" + JSONL.replace("}\n", "}\n  \n\n"),
    "no_last_newline.jsonl": JSONL.rstrip(),
    "joined.jsonl": JSONL.replace("\n{", "\n\ufeff{"),
    "array.json": json.dumps(ROWS, indent=2),
    "array.jsonl": json.dumps(ROWS),
    "indented.jsonl": "\n".join(json.dumps(row, indent=1) for row in ROWS),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}, indent=1),
    "keys.JSONL": JSONL.replace('"prompt"', '"Prompt "'),
    "commas.csv": table(),
    "tabs.tsv": table("\t"),
    "tabs.csv": table("\t"),
    "semicolons.csv": table(";"),
    "bars.csv": table("|"),
    "spaced.csv": table(", "),
    "case.csv": table(header=(" Question", "ANSWER ")),
    "title.csv": "Prompt and completion export\n\n" + table(),
    "padded_title.csv": "Export,\nMade on,Monday\n,\n" + table(),
    "hint.csv": "sep=;\n" + table(";"),
    "trailing_separator.csv": table(end=",") + ",,\n",
    "repeated_header.csv": table().replace("null,", "prompt,completion\nnull,"),
}
SAVINGS = {
    "utf-8": str.encode,
    "marked": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16-be": lambda text: ("\ufeff" + text).encode("utf-16-be"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "gzip": lambda text: gzip.compress(text.encode("utf-16")),
}


@pytest.mark.parametrize("name", TEXTS)
def test_a_file_gives_the_same_examples_however_it_was_saved(name, tmp_path):
    for saving, encode in SAVINGS.items():
        path = tmp_path / (name + ".gz" * (saving == "gzip"))
        path.write_bytes(encode(TEXTS[name]))
        assert shown(path) == EXPECTED, saving


def test_lines_above_a_header_are_reported(tmp_path):
    (tmp_path / "a.csv").write_text(TEXTS["title.csv"])
    changes = load(tmp_path / "a.csv", TOKENIZER).changes()
    assert list(changes) == [(f"{tmp_path}/a.csv:1", "note", "a line above the header is not a row")]


def test_a_header_of_unusual_names_is_found_under_a_title(tmp_path):
    (tmp_path / "a.csv").write_text("Export\n" + table(";", ("Ask", "Say")))
    assert shown(tmp_path / "a.csv", columns={"prompt": "ask", "completion": "say"}) == EXPECTED


def test_a_one_column_table_keeps_its_punctuation(tmp_path):
    (tmp_path / "a.csv").write_text('text\na; two\nb; four\n"c, six"\n')
    assert shown(tmp_path / "a.csv") == ["a«; two<|im_end|>»", "b«; four<|im_end|>»", "c«, six<|im_end|>»"]


def test_a_table_may_hold_messages_as_json(tmp_path):
    messages = chat("user", "one", "assistant", "two")
    (tmp_path / "a.csv").write_text('messages\n"' + json.dumps(messages).replace('"', '""') + '"\n')
    assert shown(tmp_path / "a.csv") == shown([{"messages": messages}])


def test_a_text_file_is_one_document(tmp_path):
    (tmp_path / "a.txt").write_bytes("a two\r\n\r\n  three\r\n".encode("utf-8-sig"))
    assert shown(tmp_path / "a.txt") == ["a« two\n\n  three\n<|im_end|>»"]


def test_a_very_long_text_file_is_parted_at_line_ends(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "DOCUMENT_CHARACTERS", 10)
    (tmp_path / "a.txt").write_text("one two\nthree four\nfive\n")
    rows = [(place, row["text"]) for place, row in read(tmp_path / "a.txt")]
    assert rows == [(":1", "one two\nthree four\n"), (":3", "five\n")]


@pytest.mark.parametrize("chunk", [1, 2, 7, 64])
def test_an_array_reads_the_same_in_chunks_of_any_size(chunk, tmp_path, monkeypatch):
    rows = [{"text": "é\\" * n, "more": [True, None, -1.5e-7, {"a": "]"}]} for n in range(20)]
    (tmp_path / "a.json").write_text(json.dumps(rows, indent=1))
    monkeypatch.setattr(json_rows, "_CHUNK", chunk)
    result = list(read(tmp_path / "a.json"))
    assert [row.value for row in result] == rows
    assert [row.place for row in result] == [f":{2 + 11 * n} (row {n + 1})" for n in range(20)]


@pytest.mark.parametrize("mark", ["", "\ufeff"])
def test_ragged_rows_keep_exactly_their_own_keys(mark, tmp_path):
    rows = [
        {"messages": [*chat("user", "one"), call("f", {"a": 1, "on_purpose": None})], "x": None},
        {"messages": [*chat("user", "two"), call("g", {"b": 2})], "y": {"z": [2**70]}},
    ]
    (tmp_path / "a.jsonl").write_text(mark + "\n".join(map(json.dumps, rows)))
    first, second = shown(tmp_path / "a.jsonl")
    assert '{"a": 1, "on_purpose": null}' in first
    assert '{"b": 2}' in second
    assert [example.fields for example in load(tmp_path / "a.jsonl", TOKENIZER)] == [{"x": None}, {"y": rows[1]["y"]}]


def test_arrow_sources_do_not_give_a_call_the_arguments_of_others(tmp_path):
    rows = [{"messages": [*chat("user", "one"), call("f", arguments)]} for arguments in ({"a": 1}, {"b": "x"})]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "a.parquet")
    assert shown(tmp_path / "a.parquet") == shown(datasets.Dataset(pa.Table.from_pylist(rows))) == shown(rows)


def test_parquet_is_read_in_small_batches(tmp_path):
    rows = [{"messages": chat("user", f"{n} " + "x" * 2000, "assistant", "yes")} for n in range(8000)]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "a.parquet", use_dictionary=False)
    before = pa.total_allocated_bytes()
    tracemalloc.start()
    reader = read(tmp_path / "a.parquet")
    first = next(reader)
    held = tracemalloc.get_traced_memory()[0] + pa.total_allocated_bytes() - before
    tracemalloc.stop()
    assert first.value == rows[0]
    assert held < 8000 * 2000 / 2


def test_folders_and_globs_are_read_in_name_order(tmp_path):
    (tmp_path / "deep").mkdir()
    write_jsonl(tmp_path / "deep/c.jsonl", ROWS[2:])
    write_jsonl(tmp_path / "b.jsonl", ROWS[1:2])
    write_jsonl(tmp_path / "a[1].jsonl", ROWS[:1])
    (tmp_path / "README.md").write_text("not data")
    (tmp_path / ".hidden.json").write_text("not data")
    assert shown(tmp_path) == shown(f"{tmp_path}/**/*.jsonl") == EXPECTED
    assert shown(tmp_path / "a[1].jsonl") == EXPECTED[:1]


def test_saved_sets_are_read_by_split(tmp_path):
    splits = {"train": datasets.Dataset.from_list(ROWS), "test": datasets.Dataset.from_list(ROWS[1:])}
    datasets.DatasetDict(splits).save_to_disk(tmp_path)
    assert shown(tmp_path) == shown(tmp_path / "train") == EXPECTED
    assert shown(Corpus(path=str(tmp_path), split="test")) == EXPECTED[1:]
    assert shown(splits["train"].select([2, 0])) == [EXPECTED[2], EXPECTED[0]]
    with pytest.raises(InputError, match=r"no split tset. Did you mean test"):
        load(Corpus(path=str(tmp_path), split="tset"), TOKENIZER)


def test_a_hub_name_goes_to_load_dataset(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "repository").mkdir()  # load_dataset reads a folder as it would a hub repository
    write_jsonl(tmp_path / "repository/train.jsonl", ROWS)
    write_jsonl(tmp_path / "repository/test.jsonl", ROWS[:1])
    assert shown("hf:repository") == EXPECTED
    assert shown(Corpus(path="hf:repository", split="test")) == EXPECTED[:1]
    with pytest.raises(InputError, match=r"could not load it.*other"):
        load(Corpus(path="hf:repository", subset="other"), TOKENIZER)
    check_paths(DataConfig(path="owner/name"))


GOOD = b'{"text": "one two"}\n'
BROKEN_ROWS = {
    "comma.jsonl": (GOOD + b'\n{"text": "x",}\n' + GOOD, ":3: the row is not valid JSON"),
    "twice.jsonl": (GOOD + b'{"text": "a", "text": "b"}\n' + GOOD, ":2: a key appears twice: 'text'"),
    "twice.json": (b"[" + GOOD + b',{"text": "a", "text": "b"},' + GOOD + b"]", ":2 (row 2): a key appears twice"),
    "latin.jsonl": (GOOD + b'{"text": "caf\xe9"}\n' + GOOD, ":2: the text is not UTF-8: it has the byte 0xE9"),
    "latin.csv": (b"text\none two\ncaf\xe9\none two", ":3: the text is not UTF-8"),
    "surrogate.jsonl": (GOOD + b'{"text": "\\ud800"}\n' + GOOD, ":2: the text is not Unicode"),
    "string.jsonl": (GOOD + b'"text"\n' + GOOD, ":2: the row is not an object"),
    "number.jsonl": (GOOD + b'{"text": 7}\n' + GOOD, ":2: text is not text: it is 7"),
    "null.jsonl": (GOOD + b'{"text": null}\n' + GOOD, ":2: text is null"),
    "deep.jsonl": (GOOD + b'{"text": "a", "b": ' + b"[" * 101 + b"]" * 101 + b"}\n" + GOOD, ":2: the row is nested"),
    "deeper.jsonl": (GOOD + b'{"b": ' + b"[" * 10**5 + b"\n" + GOOD, ":2: the row is nested more than 100 deep"),
    "cells.csv": (b'prompt,answer\n"a\nb",c\nd,e,f\ng,h\n', ":4: the row has the wrong number of cells: it has 3"),
}


@pytest.mark.parametrize("name", BROKEN_ROWS)
def test_a_broken_row_is_named_and_dropping_it_is_opt_in(name, tmp_path):
    content, message = BROKEN_ROWS[name]
    (tmp_path / name).write_bytes(content)
    advice = (
        "data.encoding" if "latin" in name else "data.bad_rows"
    )  # to drop those would lose every row with an accent
    with pytest.raises(InputError, match=f"{re.escape(name + message)}.*{advice}"):
        load(tmp_path / name, TOKENIZER)
    dataset = load(tmp_path / name, TOKENIZER, bad_rows="drop")
    assert len(dataset) == 2
    assert "3 rows read, 0 cut, 1 dropped" in dataset.summary()


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.json", b"[" + GOOD + GOOD + b"]", ":2: the array is not valid JSON: expected ','"),
        ("a.json", b"[" + GOOD + b',\n{"text": "cut', ":3: the row is not valid JSON"),
        ("a.csv", b'prompt,answer\na,b\n"c,d\ne,f\n', ":3: the quotes do not pair up"),
        ("a.csv", b"prompt,answer,answer\na,b,c\n", ":1: the header has 2 columns named 'answer'"),
        ("a.txt", b"one\ncaf\xe9\n", "a.txt:2"),
        ("a.jsonl.gz", gzip.compress(GOOD * 100, mtime=0)[:-12], "a.jsonl.gz cannot be read"),
        ("a.parquet", GOOD, "a.parquet is not a whole Parquet file"),
        ("a.jsonl", b"", "nothing is left to train on"),
        ("a.csv", b"prompt,answer\n", "It has no rows"),
        ("a.xlsx", b"PK", "is a workbook"),
        ("a.docx", b"PK", "does not say what it holds"),
    ],
)
def test_a_broken_file_is_refused_even_when_bad_rows_are_dropped(name, content, message, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=re.escape(message)):
        load(tmp_path / name, TOKENIZER, bad_rows="drop")


@pytest.mark.parametrize(
    ("name", "text"), [("a.jsonl", '{"text": "%s"}'), ("a.json", '[{"text": "%s"}]'), ("a.csv", "text\n%s")]
)
def test_a_row_over_the_size_limit_is_refused(name, text, tmp_path, monkeypatch):
    for module in (json_rows, files):
        monkeypatch.setattr(module, "MAX_CHARACTERS", 2**17)
    (tmp_path / name).write_text(text % ("x" * 2**19))
    with pytest.raises(InputError, match="over the limit of 64 MB"):
        load(tmp_path / name, TOKENIZER)


def test_missing_paths_are_named_with_the_key_and_the_nearest_file(tmp_path):
    write_jsonl(tmp_path / "train.jsonl", ROWS)
    with pytest.raises(InputError, match=r"eval.path: there is no file .*trian.jsonl. Did you mean .*train.jsonl"):
        check_paths(DataConfig(path=[str(tmp_path), f"{tmp_path}/trian.jsonl"]), "eval.path")
    with pytest.raises(InputError, match="holds no data files"):
        check_paths(DataConfig(path=f"{tmp_path}/*.csv"))
    with pytest.raises(InputError, match="Remove `split`"):
        load(Corpus(path=f"{tmp_path}/train.jsonl", split="test"), TOKENIZER)


def test_a_broken_first_line_of_bare_conversations_is_one_bad_row(tmp_path):
    line = json.dumps([{"role": "user", "content": "one"}, {"role": "assistant", "content": "two"}])
    (tmp_path / "a.jsonl").write_text("\n".join([line[:-9], line, line]))
    assert len(load(tmp_path / "a.jsonl", TOKENIZER, bad_rows="drop")) == 2


def test_an_array_of_messages_is_rows_where_the_columns_say_so(tmp_path):
    (tmp_path / "a.json").write_text(json.dumps([{"role": "nurse", "content": "one two"}] * 3))
    assert len(load(tmp_path / "a.json", TOKENIZER, columns={"text": "content"})) == 3


def test_rows_of_a_known_form_stay_rows_though_they_have_a_role_and_a_content(tmp_path):
    (tmp_path / "a.json").write_text(json.dumps([{"role": "nurse", "content": "care", "text": "one two"}] * 3))
    assert len(load(tmp_path / "a.json", TOKENIZER)) == 3
