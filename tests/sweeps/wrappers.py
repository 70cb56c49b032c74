"""Tune every multimodal wrapper of transformers on text, at tiny size, and compare with the class that it names.

    python -m tests.sweeps wrappers [FAMILY ...] [--jobs N] [--verbose]

fstep must give that class's loss and gradients, and hold no module that text does not reach. Its adapter must give the
same loss in plain peft. An adapter that peft made, on the towers too, must go on training and come out whole.
"""

import copy
from typing import Any

import peft
import torch
from safetensors.torch import load_file
from torch import nn

import fstep
from fstep.hf.vision import towers
from tests.sweeps import published
from tests.sweeps.forking import expect

FAMILIES = published.WRAPPERS


def check(family: str, folder: str) -> None:
    peer = published.build(family, base := f"{folder}/base")
    _check_all_weights(base, peer)
    model, params = fstep.models.load(base, lora=fstep.models.LoraConfig(rank=2), **published.OPTIONS)
    params = {name: param + 0.1 * torch.randn_like(param) for name, param in params.items()}
    fstep.models.export(model, params, f"{folder}/ours")
    _same_loss(model, params, peft.PeftModel.from_pretrained(copy.deepcopy(peer), f"{folder}/ours"), "its adapter")
    _check_pefts_adapter(folder, peer, [name.partition(".lora_")[0] for name in params])


def _check_all_weights(base: str, peer: Any) -> None:
    model, params = fstep.models.load(base, **published.OPTIONS)
    _same_loss(model, params, peer, "the model")
    weights = {name: weight for name, weight in peer.named_parameters() if weight.requires_grad}
    grads = torch.autograd.grad(published.loss(peer), list(weights.values()), allow_unused=True)
    reached = {name: grad for name, grad in zip(weights, grads, strict=True) if grad is not None}
    found, floor = published.gradient(model, params).grads, 0.01 * max(grad.norm() for grad in reached.values())
    for name, grad in reached.items():
        expect(name in found or not grad.any(), f"{name} does not train")
        error = (found.get(name, grad) - grad).norm() / max(grad.norm(), floor)
        expect(error <= 1e-3, f"the gradient of {name} is off by {error:.1e}")
    encoders = [peer.get_encoder(modality=modality) for modality in ("image", "audio")]
    used = {id(weights[name]) for name in reached}
    idle = {
        id(w)
        for part in filter(None, encoders)
        for w in part.parameters()
        if used.isdisjoint(map(id, part.parameters()))
    }
    held = [name for name, weight in peer.named_parameters() if id(weight) in idle and name in model.weights(params)]
    expect(not held, f"it holds a tower's {min(held, default='')}")


def _check_pefts_adapter(folder: str, peer: Any, ours: list[str]) -> None:
    on_towers = tuple(f"{name}." for name in towers(peer))
    linear = [name for name, module in peer.named_modules() if type(module) is nn.Linear]
    targets = [name for name in linear if name in ours][:3] + [name for name in linear if name.startswith(on_towers)][
        :2
    ]
    settings = peft.LoraConfig(r=2, target_modules="|".join(targets), init_lora_weights=False)
    peft.get_peft_model(peer, settings).save_pretrained(f"{folder}/theirs", save_embedding_layers=False)
    model, params = fstep.models.load(f"{folder}/theirs", lora=fstep.models.LoraConfig(), **published.OPTIONS)
    _same_loss(model, params, peer, "peft's adapter")
    expect(not any(name.startswith(on_towers) for name in model.weights(params)), "it holds the adapter of a tower")
    fstep.models.export(model, params, f"{folder}/again")
    before, after = (load_file(f"{folder}/{name}/adapter_model.safetensors") for name in ("theirs", "again"))
    expect(before.keys() == after.keys() and all(map(torch.equal, before.values(), map(after.get, before))), "lost")  # type: ignore[arg-type]


def _same_loss(model: Any, params: Any, peer: Any, what: str) -> None:
    ours, theirs = float(published.gradient(model, params).metrics["loss"]), published.loss(peer.eval()).item()
    expect(abs(ours - theirs) <= 1e-5 * theirs, f"the loss of {what} is {ours:.6f} here, and {theirs:.6f} there")
