"""Tiny checkpoints of any family, and plain peft as the peer of an adapter."""

import peft
import torch
import transformers
from transformers.models.auto import modeling_auto

import fstep
from tests.families import assert_same_tensors, gradients, plain_sft_loss, ragged, save_noisy
from tests.objectives.variants import gradient
from tests.sweeps.tiny_configs import tiny_config


def save_published(folder, family, **changes):
    """A multimodal family is saved whole, as its makers publish it."""
    names = {
        **modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
        **modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    }
    return save_noisy(folder, tiny_config(family), getattr(transformers, names[family]), **changes)


def named_class(folder):
    """The checkpoint, in the class that its config names."""
    (name,) = transformers.AutoConfig.from_pretrained(folder).architectures
    return getattr(transformers, name).from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")


def made_by_peft(base, folder, **settings):
    """An adapter on the module `base` that has trained, saved in `folder`."""
    with torch.random.fork_rng():
        torch.manual_seed(1)
        adapted = peft.get_peft_model(base, peft.LoraConfig(**{"r": 2, "task_type": "CAUSAL_LM"} | settings))
        for parameter in adapted.parameters():
            parameter.data += 0.05 * torch.randn_like(parameter) * parameter.requires_grad
    adapted.save_pretrained(folder)
    return adapted.eval()


def assert_peft_agrees(model, params, base, folder, tolerance=1e-4):
    """Plain peft puts the export on the module `base`, and gives the same loss and gradients."""
    fstep.models.export(model, params, folder)
    peer = peft.PeftModel.from_pretrained(base, folder, is_trainable=True).eval()
    (loss := plain_sft_loss(peer, ragged())).backward()
    found = gradient(model, params, fstep.objectives.sft(model), ragged())
    assert abs(found.metrics["loss"] - loss.item()) < 0.1 * tolerance * loss.item()
    assert_same_tensors(found.grads, gradients(peer.get_base_model()), tolerance)
    return peer


def adapted_names(params):
    """The last two parts of the name of each module that has an adapter."""
    owners = {name.partition(".lora_")[0].replace(".base_layer", "") for name in params if ".lora_" in name}
    return {".".join(owner.split(".")[-2:]) for owner in owners}
