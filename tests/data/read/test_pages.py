import gzip
import re
import tomllib
from pathlib import Path

import torch

from fstep.data import load
from fstep.run.config.parsing import eval_data, to_config
from tests.data.examples import TOKENIZER, shown, write_jsonl
from tests.families import save_model
from tests.runs import ROOT, history, train


def blocks(page, language):
    return re.findall(rf"(?s)```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(encoding="utf-8"))


def test_the_configs_of_the_page_on_files_read_what_it_says(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("menus.csv").write_bytes("café:hot, black\n".encode("cp1252"))
    Path("corpus").mkdir()
    for split, count in ("train", 3), ("test", 2):
        write_jsonl(Path(f"corpus/{split}.jsonl"), [{"text": "one two"}] * count)
    rest = {"output": "run", "model": {"name": "model"}}
    splits, table = (to_config(tomllib.loads(block) | rest) for block in blocks("files.md", "toml")[:-1])
    assert shown(table.data) == ["café«hot, black<|im_end|>»"]
    assert [len(load(config, TOKENIZER)) for config in (splits.data, eval_data(splits))] == [3, 2]


def test_the_examples_of_streaming_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("web").mkdir()
    Path("web/a.jsonl.gz").write_bytes(gzip.compress(b'{"text": "one two"}\n' * 40))
    Path("web.toml").write_text(blocks("files.md", "toml")[-1])
    train("web.toml", f"model.name={save_model(tmp_path / 'model')}", "data.max_length=32", "--stop-after=2")
    assert [row["examples"] for row in history(Path("runs/web"))] == [32, 8]
    with torch.random.fork_rng():
        exec(*blocks("files.md", "python"), {})
