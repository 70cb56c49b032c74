import csv
import gzip
import io
import json
import random

import datasets
import pyarrow.parquet
import pytest

from fstep.data import load
from fstep.data.config import COLUMNS, DataConfig
from fstep.data.preview import preview
from fstep.errors import InputError
from tests.data.examples import TOKENIZER, call, chat, write_jsonl
from tests.fuzzing import NOT_JSON, ODD_VALUES, damaged_bytes, damaged_value, read_or_refused

ASK, YES, NO = chat("user", "one two"), chat("assistant", "yes"), chat("assistant", "no")
TOOL = {
    "type": "function",
    "function": {"name": "sum", "parameters": {"type": "object", "properties": {"a": {"type": "integer"}}}},
}
PARTS = {"role": "assistant", "content": [{"type": "text", "text": "no"}], "weight": 0.5, "reasoning_content": "so"}
SHAREGPT = [
    ("system", "please"),
    ("human", "one"),
    ("function_call", '{"name": "sum"}'),
    ("observation", "2"),
    ("gpt", "no"),
]
FORMS = [
    ("sequence", {"text": "one two three four five and the sum of the answer is no"}),
    ("sequence", {"prompt": "one", "completion": " yes", "other": {"a": [1]}}),
    ("sequence", {"messages": [*chat("system", "please"), *ASK, *YES, *ASK, PARTS], "chat_template_kwargs": {"a": 1}}),
    ("sequence", {"messages": [*ASK, call("sum", {"a": 1}), *chat("tool", "1"), *YES], "tools": [TOOL]}),
    ("sequence", {"conversations": [{"from": role, "value": text} for role, text in SHAREGPT]}),
    ("sequence", {"instruction": "one", "input": "two", "output": "no", "system": "please", "history": [["a", "b"]]}),
    ("sequence", {"input_ids": [5, 6, 7], "labels": [-100, 6, 7], "loss_mask": [0, 1, 1], "attention_mask": [1, 1, 0]}),
    ("pair", {"prompt": "one", "chosen": " yes", "rejected": " no"}),
    ("pair", {"chosen": "one yes", "rejected": "one no"}),
    ("pair", {"chosen": ASK + YES, "rejected": ASK + NO, "system": "please"}),
    ("pair", {"input": {"messages": ASK, "tools": [TOOL]}, "preferred_output": YES, "non_preferred_output": NO}),
    ("labelled", {"prompt": ASK, "completion": YES, "label": True}),
    ("labelled", {"messages": ASK + YES, "label": "no", "system": "please"}),
    ("prompt", {"prompt": ASK + YES, "answer": "3"}),
    ("prompt", {"question": "one", "answer": 3}),
]
NAMES = [*COLUMNS, "role", "content", "from", "value", "tool_calls", "function_call", "function", "weight", "data"]
SEEDS = [0, *(pytest.param(seed, marks=pytest.mark.full) for seed in range(1, 10))]


def options(generator):
    return {
        "max_length": generator.choice([2, 9, 30, 400]),
        "truncation": generator.choice([None, "left", "right", "drop"]),
        "targets": generator.choice(["assistant", "last", "all"]),
        "chat": generator.random() < 0.2,
    }


def read_all(source, **keys):
    """Each example's ids and weights."""
    examples = []
    for example in load(source, TOKENIZER, bad_rows="drop", **keys):
        for tokens in example.sequences:
            assert 0 <= tokens.ids.min() <= tokens.ids.max() < len(TOKENIZER)
            assert 0 <= tokens.weights.min() <= tokens.weights.max() < float("inf")
        examples.append([(tokens.ids.tolist(), tokens.weights.tolist()) for tokens in example.sequences])
    return examples


@pytest.mark.parametrize("seed", SEEDS)
def test_a_damaged_row_of_any_form_is_read_or_refused_and_costs_no_good_row(seed, tmp_path):
    generator = random.Random(seed)
    for kind, row in FORMS:
        rows = [damaged_value(row, generator, NAMES, ODD_VALUES + NOT_JSON) for _ in range(100 if seed == 0 else 400)]
        keys = options(generator)
        file = write_jsonl(tmp_path / "a.jsonl", [row, *(damaged_value(row, generator, NAMES) for _ in range(30))])
        config = DataConfig(path=str(file), bad_rows="drop", **keys)
        with read_or_refused((row, keys)):
            read_all([row, *rows], kinds=(kind,), **keys)
        with read_or_refused((row, keys)):
            preview(config, TOKENIZER, kinds=(kind,), examples=30)
        (good,), (first, *_, last) = (read_all(source, kinds=(kind,)) for source in ([row], [row, *rows, row]))
        assert first == good == last
        assert "a.jsonl:1" in preview(DataConfig(path=str(file), bad_rows="drop"), TOKENIZER, kinds=(kind,))


def _table(rows, separator):
    text = io.StringIO()
    cells = ([cell if isinstance(cell, str) else json.dumps(cell) for cell in row.values()] for row in rows)
    csv.writer(text, delimiter=separator).writerows([rows[0], *cells])
    return text.getvalue().encode()


def _parquet(rows):
    file = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(json.loads(json.dumps(rows))), file)
    return file.getvalue()


WRITERS = {
    "a.jsonl": lambda rows: "".join(json.dumps(row) + "\n" for row in rows).encode(),
    "a.json": lambda rows: json.dumps(rows, indent=1).encode(),
    "b.json": lambda rows: json.dumps({"data": rows}).encode("utf-16"),
    "a.jsonl.gz": lambda rows: gzip.compress(WRITERS["a.jsonl"](rows), mtime=0),
    "a.csv": lambda rows: _table(rows, ","),
    "a.tsv": lambda rows: _table(rows, "\t"),
    "a.parquet": _parquet,
    "a.txt": lambda rows: b"one two\nthree four\n",
}


@pytest.mark.parametrize("seed", SEEDS)
def test_a_file_of_any_format_is_read_when_whole_and_read_or_refused_when_damaged(seed, tmp_path):
    generator = random.Random(seed)
    for name, write in WRITERS.items():
        (tmp_path / name).write_bytes(write([FORMS[1][1]] * 3))
        rows = [{"text": "one two\nthree four\n"}] if name == "a.txt" else [FORMS[1][1]] * 3
        assert read_all(tmp_path / name) == read_all(rows) != []
        for _ in range(10 if seed == 0 else 50):
            kind, row = generator.choice(FORMS[:2] if name == "a.txt" else FORMS[:2] + FORMS[3:])
            (tmp_path / name).write_bytes(content := damaged_bytes(write([row] * 3), generator))
            with read_or_refused((name, content)):
                read_all(tmp_path / name, kinds=(kind,), **options(generator))


def _raw(kind, value, like):
    return pyarrow.array([value], like).view(kind)


ODD_COLUMNS = {
    "a time past the year 9999": _raw(pyarrow.timestamp("ms"), 2**60, pyarrow.int64()),
    "nanoseconds": _raw(pyarrow.timestamp("ns"), 1, pyarrow.int64()),
    "an unknown zone": _raw(pyarrow.timestamp("ms", "Nowhere/Else"), 1, pyarrow.int64()),
    "a far date": _raw(pyarrow.date32(), 2**30, pyarrow.int32()),
    "a long duration": _raw(pyarrow.duration("s"), 2**60, pyarrow.int64()),
    "text that is not UTF-8": _raw(pyarrow.string(), b"\xff", pyarrow.binary()),
    "bytes": pyarrow.array([b"\xff"]),
    "a decimal": pyarrow.array([1], pyarrow.decimal128(5, 2)),
    "a map": pyarrow.array([[(1, "a"), (1, "b")]], pyarrow.map_(pyarrow.int8(), pyarrow.string())),
    "a repeated field": pyarrow.StructArray.from_arrays([pyarrow.array([1])] * 2, ["a", "a"]),
}


CARRIED = ("bytes", "a decimal", "a map")


@pytest.mark.parametrize("name", ODD_COLUMNS)
def test_a_parquet_column_of_any_type_is_read_or_refused(name, tmp_path):
    columns = {"prompt": ["one"], "completion": [" yes"]}
    for column in ("completion", "other"):
        pyarrow.parquet.write_table(pyarrow.table(columns | {column: ODD_COLUMNS[name]}), tmp_path / "a.parquet")
        with read_or_refused((name, column)):
            read_all(tmp_path / "a.parquet")
    if name not in CARRIED:  # Python may have no value for it, and the row is good without it
        pyarrow.parquet.write_table(pyarrow.table(columns), tmp_path / "a.parquet")
    assert read_all(tmp_path / "a.parquet") == read_all([{"prompt": "one", "completion": " yes"}]) != []


def test_a_row_that_python_cannot_hold_is_named_and_the_others_are_kept(tmp_path):
    table = pyarrow.table({"text": ["one two"] * 3, "day": pyarrow.array([0, 2**30, 1], pyarrow.date32())})
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet")
    for source in (tmp_path / "a.parquet", datasets.Dataset(table)):
        with pytest.raises(InputError, match="row 2: a field has no value in Python"):
            load(source, TOKENIZER)
        assert [e.fields["day"] for e in load(source, TOKENIZER, bad_rows="drop")] == ["1970-01-01", "1970-01-02"]
