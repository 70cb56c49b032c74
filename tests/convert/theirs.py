"""Configs in the other trainers' forms, written for these tests, and a way to convert them."""

import json
import tomllib
from pathlib import Path

from fstep.run.config.parsing import dotted
from tests.runs import fstep

AXOLOTL = "base_model: ./model\ndatasets: [{path: chats.jsonl, type: chat_template}]\nlearning_rate: 1e-3\n"
LLAMA_FACTORY = "model_name_or_path: ./model\ndo_train: true\ndataset: menus\ntemplate: default\n"
TORCHTUNE = """\
home: ./model
checkpointer: {_component_: torchtune.training.FullModelHFCheckpointer, checkpoint_dir: '${home}'}
optimizer: {_component_: torch.optim.AdamW, lr: 3e-4}
batch_size: 2
epochs: 1
"""
CHATS = "dataset: {_component_: torchtune.datasets.chat_dataset, source: json, data_files: chats.jsonl}\n"
TRL = "--model_name_or_path ./model --dataset_name chats.jsonl"
SWIFT = "--model ./model --dataset chats.jsonl"
DATASET_INFO = {
    "menus": {"file_name": "menus.jsonl", "columns": {"prompt": "dish", "response": "blurb"}},
    "votes": {
        "file_name": "votes.jsonl",
        "formatting": "sharegpt",
        "ranking": True,
        "columns": {"messages": "talk", "chosen": "good", "rejected": "bad"},
    },
    "web": {"hf_hub_url": "someone/web", "subset": "en", "num_samples": 7, "columns": {"prompt": "page"}},
    "clips": {"file_name": "clips.json", "columns": {"videos": "videos"}},
}


def write_dataset_info():
    Path("data").mkdir(exist_ok=True)
    Path("data/dataset_info.json").write_text(json.dumps(DATASET_INFO))


def save(text):
    """Save a config or a command in the working folder, under a name that suits it."""
    is_script = "--" in text or "llamafactory-cli" in text
    path = Path("theirs.sh" if is_script else "theirs.yaml")
    path.write_text(text)
    write_dataset_info()
    return path


def convert(text, *options):
    """Return the written config's keys, dotted, and its comments on one line."""
    assert fstep("convert", save(text), "ours.toml", *options) == 0
    written = Path("ours.toml").read_text()
    comments = " ".join(line.lstrip("# ") for line in written.splitlines() if line.startswith("#"))
    return dotted(tomllib.loads(written)), comments
