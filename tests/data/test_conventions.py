"""Under conventions 1, rows give what they gave in the release, so that its stopped runs resume.

Each fingerprint was printed by this file, run as a script with the release (commit 3c66f3c) on PYTHONPATH. It covers
the tokens, the weights, the fields and the split.
"""

import json
import tempfile
from pathlib import Path

import pyarrow
import pytest
from pyarrow import parquet
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from fstep.data import loader

TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role }}{{ m.get('reasoning', '') }}{{ m.get('tool_responses', '') }}{{ m.content }}"
    "</s>{% endfor %}{% if add_generation_prompt %}<s>assistant{{ enable_thinking }}{% endif %}"
)
ASK, YES = [{"role": "user", "content": "one"}], [{"role": "assistant", "content": "yes"}]
CALL = {"name": "f", "arguments": {"a": 1}}


def said(content="no", **keys):
    return {"messages": [*ASK, {"role": "assistant", "content": content, **keys}, *ASK, *YES]}


def as_parquet(**columns):
    def write(folder):
        parquet.write_table(pyarrow.table(columns), folder / "a.parquet")
        return str(folder / "a.parquet")

    return write


MASKS = ("loss_weight", "training", "trainable", "loss_mask", "loss_scale")
RESPONSES = [said(tool_responses=[{"name": "f", "response": {key: 1}}])["messages"] for key in "ab"]
CASES = {
    "masks": ([said(masked=True), said(weight=0, loss=True), *(said(**{key: 0}) for key in MASKS)], {}),
    "parts": ([said([{"type": "reasoning", "text": "so"}, {"type": "text", "text": "no", "train": False}])], {}),
    "reasoning": ([said(reasoning_content="so"), said(thinking="so")], {}),
    "responses": ([said(tool_calls=[CALL], tool_responses=[{"name": "f", "response": "two"}])], {}),
    "tools": ([said() | {"tools": [{"name": "f", "parameters": "{}"}, {"name": "g", "input_schema": {}}]}], {}),
    "cells": ([{"prompt": json.dumps(ASK), "completion": str(YES)}, said() | {"completion": ""}], {}),
    "settings": ([{"query": "a", "response": "b", "history": [["c", "d"]]}], {"chat": True}),
    "thinking": ([{"prompt": ASK, "enable_thinking": False}], {}),
    "pairs": ([said() | {"rejected_response": "no"}], {}),
    "pictures": ([said("<image>") | {"images": ["a.png"]}], {}),
    "first words": ([{"prompt": ASK + YES}], {}),
    "per token": ([{"input_ids": list(range(10)), "gain": list(range(10))}], {"max_length": 6}),
    "order": ([{"instruction": "a", "response": "b"}, {"instruction": "a", "input": None, "response": "b"}], {}),
    "dropped": (
        [said(), said([{"type": "text", "value": "a"}]), {"messages": str(ASK + YES)}, {"segments": []}],
        {"bad_rows": "drop"},
    ),
    "padded": (as_parquet(messages=RESPONSES), {}),
    "json column": (as_parquet(text=["a b"], extra=pyarrow.array(['{"a": 1}'], pyarrow.json_())), {}),
    "split": ([{"text": f"{n} " * 30} for n in range(9)], {"max_length": 16}),
}
RELEASED = {
    "masks": "338cb417ffd2",
    "parts": "26ecb77a0b85",
    "reasoning": "ea223f8deace",
    "responses": "7af8ce6873c4",
    "tools": "3ef76ccb08e9",
    "cells": "131284a0bc0b",
    "settings": "daff6dc47135",
    "thinking": "9696f0db10aa",
    "pairs": "8814a000d92c",
    "pictures": "2c8e74eb6817",
    "first words": "a05824d0f1dc",
    "per token": "26628ca5fc5d",
    "order": "a5af7da30199",
    "dropped": "c1bacfebfd98",
    "padded": "801f97eb4c1f",
    "json column": "8074afc813ce",
    "split": "68e21e66ed7a [2, 5, 14, 20, 21, 33, 35]",
}


def fingerprint(name, folder, conventions):
    symbols = ["<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    backend = Tokenizer(models.BPE({symbol: number for number, symbol in enumerate(symbols)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=TEMPLATE
    )
    rows, options = CASES[name]
    rows = rows(folder) if callable(rows) else rows
    if conventions is None:
        dataset = loader.load(rows, tokenizer, **options)
    else:
        found = loader.resolve(rows, None, "data.path", options, conventions)
        dataset = loader.dataset_of(*found, tokenizer, loader.KINDS, "data.path")
    if name == "split":
        held_out = dataset.split(0.2, seed=3)[1]
        return f"{held_out.fingerprint[:12]} {[example.id for example in held_out]}"
    return dataset.fingerprint[:12]


@pytest.mark.parametrize("name", CASES)
def test_a_released_run_reads_its_rows_as_it_did_and_a_new_run_does_not(name, tmp_path):
    assert fingerprint(name, tmp_path, 1) == RELEASED[name]
    if name == "pictures":
        with pytest.raises(loader.InputError, match="pictures"):
            fingerprint(name, tmp_path, 2)
    else:
        assert fingerprint(name, tmp_path, 2) != RELEASED[name]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        print({name: fingerprint(name, Path(scratch), None) for name in CASES})
