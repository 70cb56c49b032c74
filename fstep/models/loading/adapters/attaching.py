"""Putting the adapter that trains on a model: a new one, or the one that the source comes with."""

from typing import Any

import peft
from peft.tuners.lora import LoraLayer
from torch import nn
from transformers.pytorch_utils import Conv1D

from fstep.core.rng import Key, seeded
from fstep.models.config import LoraConfig
from fstep.models.forward import expert_lora
from fstep.models.loading import vision
from fstep.models.loading.adapters import saving, stored, targets, tokens
from fstep.models.loading.adapters.merging import Keep, merge
from fstep.models.loading.adapters.summary import describe
from fstep.models.loading.pretrained import Pretrained
from fstep.models.loading.towers import towers
from fstep.models.loading.weights import hollow_model
from fstep.validation.errors import InputError


def attach(model: Any, source: Pretrained, lora: LoraConfig | None, key: Key, reward: bool, keep: Keep) -> Any:
    """`model` with the adapter that trains: a new one, or the source's own. With no `lora`, that one is merged."""
    if source.adapter:
        saving.check_base(source)
    if lora is None:
        if not source.adapter:
            return model
        return merge(stored.load(model, source, *stored.read(model, source, reward)), keep).requires_grad_()
    seeing = vision.trained_parts(model, source.train_vision)
    on_towers, new_rows = towers(model), tokens.new_rows(model, source).items()
    rewritten = {weight: rows for name, rows in new_rows for weight in model.get_submodule(name).parameters()}
    if source.adapter:
        config, weights = stored.read(model, source, reward)
        adapted = stored.load(model, source, config, weights)
    else:
        with seeded(key):
            adapted, weights = _new(model, source, lora, reward), {}
        _widen_magnitudes(adapted)
    saving.note_changes(adapted, rewritten, weights)
    _add_dropout(adapted, lora.dropout)
    adapted.summary = describe(adapted, seeing)  # while the towers still have their weights
    if source.conventions > 1:
        expert_lora.install(adapted)
        for name, parameter in model.named_parameters():
            # A stored adapter may lie there, and weight decay would wear it down.
            if targets.inside(name, on_towers) and not seeing.hold(name):
                parameter.requires_grad = False
    return adapted


def check(source: Pretrained, lora: LoraConfig | None, hollow: Any) -> None:
    """Refuse settings that cannot apply, before weights load. `hollow` is the model without them."""
    if lora is None:
        return
    if source.adapter:
        stored.check(source, lora, hollow)
        return
    targets.for_peft(hollow, lora, source.conventions)
    tokens.check_tie(hollow, source, lora)


def preview(source: Pretrained, lora: LoraConfig, reward: bool) -> str:
    """The summary of the adapter that a run would have. None of the base's weights is read."""
    base = hollow_model(source, reward)
    seeing = vision.trained_parts(base, source.train_vision)
    return describe(on_hollow(base, source, lora, reward), seeing)


def on_hollow(hollow: Any, source: Pretrained, lora: LoraConfig, reward: bool) -> Any:
    """The adapter that a run would have, on a model without weights."""
    check(source, lora, hollow)
    if source.adapter:
        return stored.hollow_adapter(hollow, source, reward)
    if source.new_tokens and len(source.tokenizer) > len(hollow.get_input_embeddings().weight):
        hollow.resize_token_embeddings(len(source.tokenizer), mean_resizing=False)
    return _new(hollow, source, lora, reward)


def _new(model: Any, source: Pretrained, lora: LoraConfig, reward: bool) -> Any:
    rank, matched = lora.rank or 8, targets.for_peft(model, lora, source.conventions, source.train_vision)
    config = peft.LoraConfig(
        task_type="SEQ_CLS" if reward else "CAUSAL_LM",
        r=rank,
        lora_alpha=lora.alpha or 2 * rank,
        use_dora=bool(lora.dora),
        use_rslora=bool(lora.rslora),
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in model.modules()),
        trainable_token_indices=tokens.trained_rows(model, source, lora),
        **matched,
    )
    try:
        return stored.inject(model, config)
    except (ValueError, TypeError) as error:
        raise InputError(f"lora: peft refuses these settings for this model. Change lora.targets. ({error})") from error


def _widen_magnitudes(adapted: Any) -> None:
    """peft takes DoRA's magnitudes in the base's stored dtype, which would move the model before it trains."""
    for layer in adapted.modules():
        if isinstance(layer, LoraLayer) and layer.use_dora.get("default"):
            base = layer.get_base_layer()
            magnitudes = base.weight.detach().float().norm(dim=1 if isinstance(base, nn.Linear) else 0)
            layer.lora_magnitude_vector["default"].weight.data = magnitudes


def _add_dropout(adapted: Any, rate: float) -> None:
    """peft has no dropout for experts, and would refuse to load their adapter from a config that asks for it."""
    config = adapted.peft_config["default"]
    config.lora_dropout = 0.0 if config.target_parameters else rate
    for layer in adapted.modules():
        if isinstance(layer, LoraLayer) and rate:
            layer.lora_dropout["default"] = nn.Dropout(rate)
