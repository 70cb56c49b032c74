"""What a batch of samples takes of the device's memory, and how much of that sampling may use."""

import math

import torch

from fstep.core.ranks import device_memory
from fstep.models.model import Model

CPU_SHARE = 1 / 8
"""The most of a host's memory that sampling takes unasked, since other programs need it too."""
_PREFILL_WIDTHS = 24  # one layer's activations for a token, as a multiple of the model's width
_LOGIT_COPIES = 6  # in fp32, while a token is drawn


def allowed(model: Model) -> float:
    """The bytes that sampling may hold. A run has them in its settings, and otherwise they follow what is free."""
    if gigabytes := model.execution.sampling_gb:
        return gigabytes * 1e9
    memory = device_memory(model.device)
    if model.device.type != "cuda":
        return CPU_SHARE * memory
    free = max(memory - torch.cuda.memory_allocated(model.device), 2**20)
    return float(2 ** math.floor(math.log2(0.75 * free)))  # coarse, so that one call batches as the last did


def of_prompt(model: Model, length: int, unseen: int, samples: int, steps: int) -> int:
    """The bytes for `samples` of `steps` tokens, after a prompt of which `unseen` tokens are in no cache yet."""
    can, itemsize = model.capabilities, model.execution.dtype.itemsize
    cache = itemsize * can.cached_per_token * (length + samples * steps)
    states = 4 * can.cached_per_sequence * (1 + 3 * samples)  # a step holds the old ones and makes new ones
    prefill = itemsize * _PREFILL_WIDTHS * model.width * unseen
    logits = 4 * _LOGIT_COPIES * can.width * samples
    return cache + states + max(prefill, logits)
