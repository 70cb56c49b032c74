"""Is each kind of export of a bf16 checkpoint the model that trained, with every tensor of its base?"""

import tempfile
from pathlib import Path
from typing import Any

import peft
import torch
from safetensors.torch import load_file
from torch import Tensor

import fstep
from tests.sweeps import published
from tests.sweeps.forking import expect

FAMILIES = published.EVERY
# Of the loss, for an export in fp32 and for one in bf16. transformers loads Apertus's activation in bf16 in any case.
EXACT, ROUNDED = 1e-4, 1e-2


def check(family: str, folder: str) -> None:
    published.build(family, base := f"{folder}/base")
    source = _tensors(base)
    for new in ([], [f"<new {n}>" for n in range(_room(base) + 1)]):  # enough to outgrow a padded table
        for lora in (None, fstep.models.LoraConfig(rank=2)):
            model, start = fstep.models.load(base, lora=lora, add_tokens=new, packed=False, **published.OPTIONS)
            what = f"{'with' if new else 'without'} new tokens, the {'merged' if lora else 'full'} export"
            if not new:
                with tempfile.TemporaryDirectory(dir=folder) as path:
                    fstep.models.export(model, start, path, merge=bool(lora))
                    found = _tensors(path)
                    same = found.keys() == source.keys() and all(_same(found[name], source[name]) for name in source)
                    expect(same, f"untrained, {what} is not its base")
            params = {name: param + 0.02 * torch.randn_like(param) for name, param in start.items()}
            token = len(model.tokenizer) - 1 if new else None
            trained = float(published.gradient(model, params, token).metrics["loss"])
            for dtype, bound in (("source", ROUNDED), ("fp32", EXACT)):
                with tempfile.TemporaryDirectory(dir=folder) as path:
                    fstep.models.export(model, params, path, merge=bool(lora), dtype=dtype)  # type: ignore[arg-type]
                    expect(source.keys() <= _tensors(path).keys(), f"{what} lacks a tensor")
                    _same_loss(published.load(path), token, trained, bound, f"{what} in {dtype}")
            if lora:
                with tempfile.TemporaryDirectory(dir=folder) as path:
                    fstep.models.export(model, params, path)
                    peer = published.load(base)
                    if new:  # as peft's Auto classes do
                        peer.resize_token_embeddings(len(model.tokenizer), mean_resizing=False)
                    _same_loss(peft.PeftModel.from_pretrained(peer, path), token, trained, EXACT, "the adapter")


def _room(base: str) -> int:
    return max(0, len(published.load(base).get_input_embeddings().weight) - len(published.tokenizer()))


def _tensors(folder: str) -> dict[str, Tensor]:
    return {name: tensor for file in Path(folder).glob("*.safetensors") for name, tensor in load_file(file).items()}


def _same(a: Tensor, b: Tensor) -> bool:
    return a.dtype == b.dtype and a.equal(b)


@torch.no_grad()
def _same_loss(peer: Any, token: int | None, trained: float, bound: float, what: str) -> None:
    found = published.loss(peer.eval(), token).item()
    expect(abs(found - trained) <= bound * trained, f"{what} has the loss {found:.6f}, not {trained:.6f}")
