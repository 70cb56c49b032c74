"""The params that a user's objective added, such as a head, in a file beside the exported model."""

import json
from pathlib import Path

from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from fstep.core.state import Params
from fstep.models.loading.pretrained import Pretrained
from fstep.models.loading.supported import INDEX, SINGLE

FILE = "own_params.safetensors"


def write(params: Params, folder: Path) -> None:
    """As they trained, without rounding. Call it once the model's own files are there."""
    if not params:
        return
    tensors = {name: param.detach().cpu().contiguous().clone() for name, param in params.items()}
    save_file(tensors, folder / FILE, metadata={"format": "pt"})
    if (single := folder / SINGLE).exists():  # without an index, vLLM takes every safetensors file for the model's
        with safe_open(single, "pt") as stored:
            index = {"metadata": {}, "weight_map": dict.fromkeys(stored.keys(), SINGLE)}
        (folder / INDEX).write_text(json.dumps(index, indent=2) + "\n")


def read(source: Pretrained) -> dict[str, Tensor]:
    """Those that lie beside the source's adapter, or else beside its model."""
    files = source.adapter_files or source.files
    with files.reading():
        return load_file(file) if (file := files.find(FILE)) else {}
