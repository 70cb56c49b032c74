"""Tiny vision-language models, and rows whose pictures lie in files."""

import functools
import json
import tempfile
from pathlib import Path

import torch

from tests.runs import write_rows
from tests.sweeps import seeing

FAMILIES = ("idefics3", "qwen3_5", "qwen2_5_vl", "gemma3", "gemma4", "llava")
"""The first is SmolVLM's."""
OPTIONS = {"device": "cpu", "dropout": False, "pictures": True}


@functools.cache
def _saved(family, reward):
    folder = tempfile.TemporaryDirectory(prefix="fstep-seeing-")
    with torch.random.fork_rng():
        seeing.save(family, folder.name, reward=reward)
    return folder


def saved(family="llava", reward=False):
    """For reading only."""
    return _saved(family, reward).name


def write_pictured(folder, rows):
    """Each picture goes to a file, which its row names by a relative path."""
    Path(folder, "pictures").mkdir(parents=True, exist_ok=True)
    names = {}
    for image in (image for row in rows for image in row["images"]):
        image.save(Path(folder, names.setdefault(image.tobytes(), f"pictures/{len(names)}.png")))
    return write_rows(
        Path(folder, "rows.jsonl"), [r | {"images": [names[i.tobytes()] for i in r["images"]]} for r in rows]
    )


def rows_for(kind):
    if kind in ("dpo", "reward"):
        return seeing.pairs()
    if kind == "kto":
        return [
            {"prompt": row["prompt"], "completion": row["chosen"], "images": row["images"], "label": number % 2 == 0}
            for number, row in enumerate(seeing.pairs())
        ]
    return seeing.chats()


def make_config(folder, family="llava", kind="sft"):
    config = {
        "output": str(folder / "run"),
        "model": {"name": saved(family)},
        "data": {"path": write_pictured(folder, rows_for(kind))},
        "objective": {"kind": kind} | ({"teacher": saved(family)} if kind == "distill" else {}),
        "optimizer": {"lr": 0.01},
        "train": {"batch_size": 3, "steps": 3},
    }
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder / "config.json")
