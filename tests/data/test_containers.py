"""One row, one result, whatever holds it."""

import csv
import json
import random

import datasets
import pandas
import pyarrow
import pytest
from pyarrow import feather, parquet

from fstep.data import load
from tests.data.examples import TOKENIZER, write_jsonl
from tests.data.stock import tokenizer_for

WORDS = ["one", "two", " yes", "it's", '"no"', "a,b", "é\n", "[1]", "{x}", "\\", "007", "None"]
ARGUMENTS = {"city": "Oslo", "days": 3, "exact": True, "where": {"x": 1, "y": 2}, "stops": [{"at": "a", "by": "b"}]}


class Maker:
    """Makes rows in which each optional key, at every depth, is there by chance. With `always` it has them all."""

    def __init__(self, seed, typed, always=False):
        self.random, self.typed, self.always = random.Random(seed), typed, always

    def maybe(self):
        return self.always or self.random.random() < 0.5

    def some(self, **keys):
        return {key: value for key, value in keys.items() if self.maybe()}

    def thinned(self, value):
        if isinstance(value, dict):
            return {key: self.thinned(item) for key, item in self.some(**value).items()}
        return [self.thinned(item) for item in value] if isinstance(value, list) else value

    def text(self):
        return "a " + " ".join(self.random.choices(WORDS, k=2))

    def content(self, answer=False):
        """An Arrow column has one type. Only JSON lets text and parts stand side by side."""
        if self.typed == "text" or (self.typed is None and self.maybe()):
            return self.text()
        thought = [{"type": "reasoning", "value": self.text()}] * (answer and self.maybe())
        masked = [{"type": "text", "text": self.text(), **self.some(train=False)}] * answer
        return [*thought, *masked, {"type": "text", "text": self.text()}]

    def answer(self):
        return {"role": "assistant", "content": self.content(True), **self.some(loss_weight=0.5, name="n")}

    def exchange(self):
        turns = [{"role": "user", "content": self.content(), **self.some(masked=True)}]
        calls = [{**self.some(id="c"), "function": {"name": "f", "arguments": self.thinned(ARGUMENTS)}}]
        if self.maybe():
            turns += [{"role": "assistant", "tool_calls": calls, **self.some(reasoning_content=self.text())}]
            turns += [{"role": "tool", "content": self.content(), **self.some(tool_call_id="c")}]
        if self.maybe():
            responses = [{"name": "f", "response": self.thinned(ARGUMENTS)}]
            turns += [{"role": "assistant", "tool_calls": calls, "tool_responses": responses}]
        return turns

    def setting(self):
        properties = {name: {"type": "string", **self.some(description="d")} for name in self.some(**ARGUMENTS)}
        function = {"name": "f", **self.some(description="d"), "parameters": {"properties": properties}}
        options = self.some(enable_thinking=False, other=1)
        return self.some(system=self.text(), tools=[function], chat_template_kwargs=options, id="7")

    def row(self, kind, form=None):
        asked = self.exchange()
        forms = {
            "sequence": [
                {"messages": [*self.exchange(), self.answer(), *asked, self.answer()], **self.setting()},
                {"prompt": asked, "completion": [self.answer()], **self.setting()},
                {"instruction": self.text(), **self.some(input=self.text(), history=[["a", "b"]]), "output": "no"},
                {"text": self.text()},
                {"input_ids": [5, 6, self.random.randint(7, 99)], "labels": [-100, 6, -100]},
            ],
            "pair": [{"prompt": asked[:1], "chosen": [self.answer()], "rejected": [self.answer()], **self.setting()}],
            "labelled": [{"messages": [*asked[:1], self.answer()], "label": self.maybe(), **self.setting()}],
            "prompt": [{"prompt": asked[:1] + [self.answer()] * self.maybe(), **self.setting()}],
        }[kind]
        return self.random.choice(forms) if form is None else forms[form % len(forms)]


def rows_of(kind, seed, typed):
    """Arrow keeps one order of keys for a column, that in which it first meets them. So the first rows have all."""
    full, maker = Maker(seed, typed, always=True), Maker(seed, typed)
    return [full.row(kind, form) for form in range(5)] + [maker.row(kind) for _ in range(15)]


def columns(rows):
    return {name: [row.get(name) for row in rows] for row in rows for name in row}


def text_files(rows, folder):
    yield write_jsonl(folder / "a.jsonl", rows)
    (folder / "a.json").write_text(json.dumps(rows, indent=1))
    yield folder / "a.json"
    with (folder / "a.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, list(columns(rows)))
        writer.writeheader()
        writer.writerows({k: v if isinstance(v, str) else json.dumps(v) for k, v in row.items()} for row in rows)
    yield folder / "a.csv"
    pandas.DataFrame(rows).to_csv(folder / "b.csv", index=False)
    yield folder / "b.csv"
    yield pandas.DataFrame(rows).to_dict("records")


def struct_columns(rows, folder):
    whole = pyarrow.array(rows)  # as one struct, so that the rows' own keys are padded too
    table = pyarrow.Table.from_struct_array(whole)
    parquet.write_table(table, folder / "a.parquet")
    feather.write_feather(table, folder / "a.arrow")
    yield from (folder / "a.parquet", folder / "a.arrow", datasets.Dataset(table))


def json_columns(rows, folder):
    nested = {name for row in rows for name, value in row.items() if isinstance(value, (list, dict))}
    plain = datasets.Dataset.from_dict({name: cells for name, cells in columns(rows).items() if name not in nested})
    features = datasets.Features({**plain.features, **dict.fromkeys(nested, datasets.Json())})
    for own in features, None:
        dataset = datasets.Dataset.from_dict(columns(rows), own, on_mixed_types="use_json")
        dataset.to_parquet(folder / "b.parquet")
        yield from (dataset, folder / "b.parquet")


def tokens(source, tokenizer, kind):
    dataset = load(source, tokenizer, kinds=[kind])
    return [[(s.ids.tolist(), s.weights.tolist()) for s in example.sequences] for example in dataset]


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.full) for seed in range(1, 9))])
@pytest.mark.parametrize("kind", ["sequence", "pair", "labelled", "prompt"])
def test_a_row_gives_the_same_tokens_whatever_holds_it(kind, seed, tmp_path):
    tokenizer = tokenizer_for("qwen3") if (seed + len(kind)) % 2 == 0 else TOKENIZER
    for typed, holders in (None, [text_files, json_columns]), ("text", [struct_columns]), ("parts", [struct_columns]):
        rows = rows_of(kind, seed, typed)
        expected = tokens(rows, tokenizer, kind)
        assert len(expected) == len(rows)
        for source in (source for holder in holders for source in holder(rows, tmp_path)):
            assert tokens(source, tokenizer, kind) == expected, source


def test_a_null_inside_a_json_column_was_meant(tmp_path):
    calls = [{"name": "f", "arguments": {"a": None}}]
    rows = [{"messages": [{"role": "user", "content": "a"}, {"role": "assistant", "tool_calls": calls}], "id": 1}]
    expected = tokens(rows, TOKENIZER, "sequence")
    assert '{"a": null}' in TOKENIZER.decode(expected[0][0][0])
    for source in json_columns(rows, tmp_path):
        assert tokens(source, TOKENIZER, "sequence") == expected
