"""A whole model's safetensors files: the base's own tensors, under their own names, with the trained ones replaced."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from huggingface_hub.serialization._base import parse_size_to_int
from safetensors.torch import save_file
from torch import Tensor

from fstep.core.rng import Key
from fstep.models import quantized
from fstep.models.exporting.rounding import rounded
from fstep.models.loading import weights
from fstep.models.loading.conversions import conversions
from fstep.models.loading.pretrained import Pretrained
from fstep.models.loading.supported import INDEX, SINGLE


def replaced(
    source: Pretrained, hollow: Any, trained: Mapping[str, Tensor], dtype: torch.dtype | None, key: Key | None
) -> Iterator[tuple[str, Tensor]]:
    """`trained` has weights by their place in `hollow`, where tied ones are one object. The rest are the base's.

    Without a `dtype` each tensor has its own. A 16-bit one leaves those that the base keeps wider than its usual one.
    """
    stored, usual, written = dict(weights.stored_weights(source, hollow)), weights.usual_dtype(source), set[int]()

    def target(weight: Tensor) -> torch.dtype:
        if dtype is None or not weight.is_floating_point():
            return weight.dtype
        return dtype if weight.dtype == usual or dtype == torch.float32 else weight.dtype

    for conversion in conversions(hollow, stored):
        own = {name: quantized.restored(stored.pop(name), usual) for name in conversion.keys}
        new = conversion.reverse(own, trained) if conversion.place in trained else {}
        written.update(id(trained[place]) for place in conversion.places(own) if place in trained)
        for name, weight in own.items():
            yield name, rounded(name, new.get(name, weight).cpu(), target(weight), key, weight)
    for name, other in stored.items():
        # A language model's head has no place in the reward model that was made of it.
        if not (hasattr(hollow, "score") and "lm_head" in name.split(".")):
            yield name, rounded(name, dense := quantized.restored(other, usual), target(dense), None)
    for place, weight in trained.items():  # such as a new head, or one that an adapter has untied
        if id(weight) not in written:
            written.add(id(weight))
            yield place, rounded(place, weight.cpu(), dtype or usual, key)


def write(tensors: Iterator[tuple[str, Tensor]], folder: Path, shard_size: str) -> None:
    """One shard is held at a time."""
    limit, shards, held, total = parse_size_to_int(shard_size), list[list[str]](), dict[str, Tensor](), 0
    size = 0

    def flush() -> None:
        save_file(held, folder / f"{len(shards)}.part", metadata={"format": "pt"})
        shards.append(list(held))
        held.clear()

    for name, tensor in tensors:
        if held and size + tensor.nbytes > limit:
            flush()
            size = 0
        held[name], size, total = tensor, size + tensor.nbytes, total + tensor.nbytes
    flush()
    files = [f"model-{n + 1:05}-of-{len(shards):05}.safetensors" for n in range(len(shards))]
    for number, file in enumerate(files if len(shards) > 1 else [SINGLE]):
        (folder / f"{number}.part").rename(folder / file)
    if len(shards) > 1:
        places = {name: file for file, names in zip(files, shards, strict=True) for name in names}
        index = {"metadata": {"total_size": total}, "weight_map": dict(sorted(places.items()))}
        (folder / INDEX).write_text(json.dumps(index, indent=2) + "\n")
