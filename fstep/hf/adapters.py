"""Putting the adapter that trains on a model: a new one, or the one that the source comes with."""

import warnings
from collections import Counter
from collections.abc import Callable
from typing import Any

import peft
import torch
from msgspec.structs import replace
from peft.tuners.lora import LoraLayer, ParamWrapper
from peft.tuners.trainable_tokens import TrainableTokensLayer
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from fstep.core.rng import Key, seeded
from fstep.errors import InputError
from fstep.hf import adapter_files as saving
from fstep.hf import adapter_files as stored
from fstep.hf import experts as expert_lora
from fstep.hf import lora_targets as targets
from fstep.hf import lora_targets as tokens
from fstep.hf import meta_model, vision
from fstep.hf.config import DEFAULT_RANK, LoraConfig, ResolvedAdapter
from fstep.hf.pretrained import Pretrained
from fstep.hf.vision import Parts, towers
from fstep.hf.weights import hollow_model

# Adding an adapter into its base.


Keep = Callable[[Tensor], Tensor]
"""Where a merged weight goes, in place of memory."""


def merge(adapted: Any, keep: Keep) -> Any:
    """The transformers model with the adapter added in. If the head and the embedding have come apart, it says so."""
    model = meta_model.inner(adapted)
    was_tied = getattr(model.config, "tie_word_embeddings", False)
    tied = list(model.get_input_embeddings().parameters())
    head = model.get_output_embeddings()
    with_rows = [module for module in model.modules() if isinstance(module, TrainableTokensLayer)]
    for table in filter(None, (model.get_input_embeddings(), head, *with_rows)):
        for parameter in table.parameters():
            parameter.data = parameter.data.to(torch.float32, copy=True)
    for module in head.modules() if head is not None else ():
        # Merging writes in place, and through a tie it would change the embedding too.
        if isinstance(module, nn.Linear) and any(module.weight is p for p in tied):
            module.weight = nn.Parameter(module.weight.detach().clone(), requires_grad=False)
    for layer in [module for module in model.modules() if isinstance(module, LoraLayer)]:
        # A layer at a time, in fp32, and on a copy: the weight may be mapped from its file, or be the model's own.
        weight = getattr(layer.get_base_layer(), getattr(layer, "parameter_name", "weight"))
        weight.data = weight.data.to(torch.float32, copy=True)
        layer.merge()
        weight.data = keep(weight.data)
    with warnings.catch_warnings(action="ignore"):  # peft says that the layers are merged already
        model = adapted.merge_and_unload()
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    if head is not None and was_tied:
        model.config.tie_word_embeddings = head.weight.equal(embedding.weight)
        if model.config.tie_word_embeddings:
            head.weight = embedding.weight
        else:
            model.all_tied_weights_keys = {}
    vars(model).pop("peft_config", None)
    return model


# What an adapter covers, in words.


def describe(adapted: Any, seeing: Parts) -> str:
    """A line on what the peft model `adapted` adapts, and one on the share of its base's weights that it does not.

    `seeing` are the parts of its towers that train.
    """
    model, config = meta_model.inner(adapted), adapted.peft_config["default"]
    layers, on_towers = stored.adapted_places(model), towers(model)
    stacks = [name for name, layer in layers.items() if isinstance(layer, ParamWrapper)]
    stacks += map(stored.unwrapped, targets.expert_stacks(model))
    whole = [name.partition(".modules_to_save.")[0] for name, _ in model.named_parameters() if "_to_save." in name]
    total, left = 0, Counter[str]()
    for place, weight in model.named_parameters():
        if saving.is_own(place):
            continue
        name, total = stored.unwrapped(place), total + weight.numel()
        tower = next((tower for tower in on_towers if targets.inside(name, [tower])), None)
        if tower and not seeing.hold(name):
            left[targets.label(tower)] += weight.numel()
        elif name not in layers and name.removesuffix(".weight") not in layers and not targets.inside(name, whole):
            left[targets.label(name, stacks) if weight.ndim > 1 else "norms and biases"] += weight.numel()
    live = [name for name in layers if seeing.hold(name) or not targets.inside(name, on_towers)]
    method = "rank-stabilized " * config.use_rslora + ("DoRA" if config.use_dora else "LoRA")
    lines = [f"{method} of rank {config.r} on {_listed(live, stacks)}"]
    if whole := [name for name in whole if seeing.hold(name) or not targets.inside(name, on_towers)]:
        lines[0] += f"; {_listed(whole, [])} in full"
    largest = [f"{name} {size / total:.0%}" for name, size in left.most_common(4) if size >= 0.005 * total]
    lines.append(
        f"{left.total() / total:.1%} of the weights are not adapted" + f": {', '.join(largest)}" * bool(largest)
    )
    if len(live) < len(layers):
        lines.append(f"{len(layers) - len(live)} adapted matrices lie on a tower, and text does not train them")
    if config.use_dora and stacks:
        lines.append("peft has no DoRA for stacked experts. To adapt them, leave lora.dora out.")
    return "\n".join(lines)


def _listed(names: list[str], stacks: list[str]) -> str:
    return ", ".join(dict.fromkeys(targets.label(name, stacks) for name in names)) or "nothing"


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
    targets.choose(hollow, lora)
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
    """Add a new adapter. The result's `resolved` says what it took for all that `lora` leaves open."""
    chosen = targets.choose(model, lora)
    rank = lora.rank or DEFAULT_RANK
    lora = replace(lora, rank=rank, alpha=lora.alpha or 2 * rank, targets=chosen.ends)
    rows = tokens.trained_rows(model, source, lora)
    assert lora.alpha is not None
    config = peft.LoraConfig(
        task_type="SEQ_CLS" if reward else "CAUSAL_LM",
        r=rank,
        lora_alpha=int(lora.alpha) if lora.alpha % 1 == 0 else lora.alpha,
        use_dora=bool(lora.dora),
        use_rslora=bool(lora.rslora),
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in model.modules()),
        trainable_token_indices=rows,
        **targets.for_peft(model, lora, chosen, source.train_vision),
    )
    try:
        adapted = stored.inject(model, config)
    except (ValueError, TypeError) as error:
        raise InputError(f"lora: peft refuses these settings for this model. Change lora.targets. ({error})") from error
    adapted.resolved = ResolvedAdapter(lora, {name.rpartition(".")[2]: len(ids) for name, ids in (rows or {}).items()})
    return adapted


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
