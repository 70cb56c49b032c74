"""A whole run at its model's real size on the simulated device, for the memory that it takes.

A model of one of the `SHAPES` has weights that are all zero and a tokenizer of bytes, and any other is downloaded.
`traced` needs `simulated.install()` first.
"""

import json
import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from msgspec.structs import replace
from transformers import AutoConfig, AutoModelForCausalLM

import fstep
from fstep.gpu_check import models
from fstep.hf import quantized
from fstep.hf.pretrained import Pretrained
from fstep.kernels import choice
from fstep.models import mixers as attention
from fstep.models import probe, sampler
from fstep.models.capabilities import Capabilities, LogitTransform
from fstep.models.runner import Runner
from fstep.run import memory, setup
from fstep.run.config.sections import RunConfig
from fstep.run.folder import RunFolder
from fstep.run.preflight import preflight
from fstep.run.request import Request
from fstep.run.run import Run
from tests.simulator.trace import NOW


def _llama(layers: int, width: int, inner: int, heads: int, keys: int, vocabulary: int, tied: bool) -> dict[str, Any]:
    sizes = {"num_hidden_layers": layers, "hidden_size": width, "intermediate_size": inner, "vocab_size": vocabulary}
    attention = {"num_attention_heads": heads, "num_key_value_heads": keys}
    return {"model_type": "llama", "tie_word_embeddings": tied, **sizes, **attention}


SHAPES = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": _llama(30, 576, 1536, 9, 3, 49152, True),
    "HuggingFaceTB/SmolLM2-360M-Instruct": _llama(32, 960, 2560, 15, 5, 49152, True),
    "Qwen/Qwen3-8B": models.SHAPES["qwen3-8b"],
    "meta-llama/Llama-3.1-8B": _llama(32, 4096, 14336, 32, 8, 128256, False),
}


def zeros(name: str, folder: Path) -> str:
    """A model in bf16 whose weights are a hole in their file, so they take no disk. One of another shape is itself."""
    if name not in SHAPES:
        return name
    if (folder := folder / name.replace("/", "--")).exists():
        return str(folder)
    tokenizer = fstep.testing.tiny_model()[0].tokenizer
    ids = {"bos_token_id": None, "eos_token_id": tokenizer.eos_token_id}
    config = AutoConfig.for_model(**SHAPES[name], **ids, max_position_embeddings=2**18, dtype=torch.bfloat16)
    with torch.device("meta"):
        shapes = {place: weight.shape for place, weight in AutoModelForCausalLM.from_config(config).named_parameters()}
    config.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    header, end = {}, 0
    for place, shape in shapes.items():
        header[place] = {"dtype": "BF16", "shape": shape, "data_offsets": [end, end := end + 2 * shape.numel()]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with (folder / "model.safetensors").open("wb") as file:
        file.truncate(file.write(len(text).to_bytes(8, "little") + text) + end)
    return str(folder)


def stood_in(config: RunConfig, folder: Path) -> RunConfig:
    """`config`, with `zeros` for its models, on the simulated device."""
    objective = config.objective
    if getattr(objective, "drop_equal_groups", False):  # every reward is equal here
        objective = replace(objective, drop_equal_groups=False)
    if teacher := getattr(objective, "teacher", None):
        objective = replace(objective, teacher=zeros(teacher, folder))
    model, execution = (
        replace(config.model, name=zeros(config.model.name, folder)),
        replace(config.execution, device="cuda"),
    )
    return replace(config, output=str(folder / "run"), model=model, objective=objective, execution=execution)


def traced(config: RunConfig, card: float, steps: int = 2) -> tuple[RunConfig, int]:
    """The config with its automatic values filled in, and the most bytes that the device held, loading included."""
    heap, properties = torch.ops.simulated, torch.cuda.get_device_properties(0)
    start = heap.used()
    heap.reset_peak()
    with _dry(), mock.patch.object(properties, "total_memory", card):
        with preflight(
            Request(config, {}, RunFolder(Path(config.output)), {}), setup.make_mesh(config.execution)
        ) as ready:
            run = Run(ready)
            with run.loop() as loop:
                for _ in range(steps):
                    loop.step()
        return run.plan.config, heap.peak() - start


@contextmanager
def _dry() -> Iterator[None]:
    """What compares values passes. bitsandbytes' kernels, which the device lacks, allocate only their results."""

    def quantize(weight: torch.Tensor) -> quantized.Quantized:
        wide, count = weight.float(), weight.numel()
        codes = wide.new_empty(math.ceil(count / 2), 1, dtype=torch.uint8)
        return quantized.Quantized(codes, wide.new_empty(math.ceil(count / 64)), weight.shape, quantized.FourBit())

    def draw(logits: torch.Tensor, _: Any, __: Any, slots: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return 3 + slots % 200, logits.new_zeros(len(slots))  # or all samples would share their tokens

    def capabilities(model: Any, _: Any, placement: Any, __: Any, reward: bool, ___: bool) -> Capabilities:
        plain, packed = (Runner(model, kind, placement) for kind in (None, attention.IMPLEMENTATION))
        width = 1 if reward else model.config.get_text_config().vocab_size
        return Capabilities(plain, packed, logit_transform=LogitTransform(), width=width, dropout=False)

    torch.ops.simulated.set_fill(0)
    with ExitStack() as stack:
        for owner, name, value in (
            (NOW, "dry", True),
            (choice, "difference", lambda *_: 0.0),
            (probe, "find_capabilities", capabilities),
            (probe, "obstacle", lambda *_: ""),
            (memory, "check_host", lambda *_: None),  # its pinned memory is never touched
            (sampler, "draw", draw),
            (Pretrained, "fingerprint", lambda _: "zeros"),
            (quantized, "quantize", quantize),
            (quantized.FourBit, "decode", lambda _, codes, __, shape, dtype: codes.new_empty(shape, dtype=dtype)),
        ):
            stack.enter_context(mock.patch.object(owner, name, value))
        yield
