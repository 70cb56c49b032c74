"""A tiny model that comes with its own code, which leaves a mark whenever it is run."""

import json

from tests.families import save_model

CODE = """
import pathlib
import torch
from transformers import LlamaConfig, LlamaForCausalLM

pathlib.Path({mark!r}).touch()


class OwnConfig(LlamaConfig):
    model_type = "own"


class OwnForCausalLM(LlamaForCausalLM):
    config_class = OwnConfig

    def __init__(self, config):
        super().__init__(config)
        for layer in self.model.layers:
            layer.mlp.act_fn = torch.nn.Tanh()
"""


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def save_remote_model(folder, model_type="own"):
    """The path of the mark. With the type "llama", transformers could also run the model without its code."""
    save_model(folder)
    (folder / "own.py").write_text(CODE.format(mark=str(folder / "ran")))
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnForCausalLM"}
    edit_json(folder / "config.json", model_type=model_type, auto_map=classes, architectures=["OwnForCausalLM"])
    return folder / "ran"
