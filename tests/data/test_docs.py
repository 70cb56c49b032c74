import json
import re
import tomllib
from pathlib import Path

import msgspec

from fstep.data import DataConfig, load
from fstep.data.config import COLUMNS
from fstep.data.encode import row_forms, spellings
from fstep.data.encode.content import REASONING_KEYS
from tests.data.examples import TOKENIZER, chat, shown, write_jsonl

PAGE = (Path(__file__).parents[2] / "docs/data.md").read_text(encoding="utf-8")


def blocks(language):
    return re.findall(rf"(?s)```{language}\n(.*?)```", PAGE)


def test_the_pages_rows_are_of_the_kinds_that_it_says():
    for block, kind in zip(blocks("jsonl"), ["sequence", "pair", "labelled", "prompt"], strict=True):
        for line in block.splitlines():
            assert load([json.loads(line)], TOKENIZER).kind == kind, line


def test_the_pages_configs_and_code_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    function, script = blocks("python")
    Path("rows.py").write_text(function)
    Path("menus.csv").write_text("dish,blurb\nsoup,hot\n")
    write_jsonl(Path("reviews.jsonl"), [{"stars": stars, "dish": "soup", "review": "hot"} for stars in (1, 4, 5)])
    write_jsonl(Path("chats.jsonl"), [{"messages": chat("user", "one", "assistant", "two")}] * 3)
    configs = [msgspec.convert(tomllib.loads(block)["data"], DataConfig) for block in blocks("toml")]
    assert [load(config, TOKENIZER).sizes for config in configs] == [(2,), (3, 1)]
    exec(script, {"tokenizer": TOKENIZER})


def test_the_page_lists_every_column():
    for column, names in COLUMNS.items():
        assert f"| `{column}` | {', '.join(f'`{name}`' for name in names)} |" in PAGE


def test_the_page_on_other_tools_lists_every_spelling_and_its_rows_train_what_it_says():
    page = (Path(__file__).parents[2] / "docs/rows.md").read_text(encoding="utf-8")
    groups = [spellings.ROLES, spellings.TEXT_KEYS, spellings.RESULT_KEYS, *spellings.TYPES.values(), REASONING_KEYS]
    groups += [spellings.WEIGHTS, spellings.DETAILS, [spellings.MASKED], *row_forms.PAIRS]
    assert [name for names in groups for name in names if f"`{name}`" not in page] == []
    first, *others = (json.loads(line) for line in page.splitlines() if line.startswith('{"'))
    assert re.search(r"(?s)```text\n(.*?)\n```", page)[1] in load([first], TOKENIZER).summary()
    texts = [shown([row])[0] for row in others]
    targets = ["|".join(re.findall("«(.*?)<.im_end", text)) for text in texts]
    assert targets == [" 4.", " 4", '<tool_call>{"name": "sky", "arguments": {}}</tool_call>|No.', ""]
    assert texts[-1].endswith("assistant\nThe sum is")
