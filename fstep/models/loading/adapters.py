"""LoRA and DoRA, through peft."""

import warnings
from collections.abc import Callable
from typing import Any

import peft
import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from fstep.core.rng import Key, seeded
from fstep.models import meta_model
from fstep.models.config import LoraConfig
from fstep.models.loading.pretrained import Pretrained
from fstep.models.meta_model import LINEAR
from fstep.validation.errors import InputError, suggest

Keep = Callable[[Tensor], Tensor]
"""Where a merged weight goes, in place of memory."""


def attach(model: Any, source: Pretrained, lora: LoraConfig | None, key: Key, reward: bool, keep: Keep) -> Any:
    """`model` with the adapter that trains: a new one, or the source's own. With no `lora`, that one is merged."""
    if source.adapter:
        return _resume(model, source, lora, reward, keep)
    if lora is None:
        return model
    rank = lora.rank or 8
    config = peft.LoraConfig(
        task_type="SEQ_CLS" if reward else "CAUSAL_LM",
        r=rank,
        lora_alpha=lora.alpha or 2 * rank,
        lora_dropout=lora.dropout,
        target_modules=_targets(model, lora),
        modules_to_save=list(lora.train) if lora.train else None,
        use_dora=bool(lora.dora),
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in model.modules()),
        trainable_token_indices=_token_rows(model, source, lora),
    )
    with seeded(key):
        try:
            adapted = peft.get_peft_model(model, config)
        except (ValueError, TypeError) as error:
            raise InputError(
                f"lora: peft refuses these settings for this model. Change lora.targets. ({error})"
            ) from error
    for layer in adapted.modules():
        # peft takes DoRA's magnitudes in the base's stored dtype, which would move the model before it trains.
        if isinstance(layer, LoraLayer) and lora.dora:
            base = layer.get_base_layer()
            magnitudes = base.weight.detach().float().norm(dim=1 if isinstance(base, nn.Linear) else 0)
            layer.lora_magnitude_vector["default"].weight.data = magnitudes
    return adapted


def check(source: Pretrained, lora: LoraConfig | None, hollow: Any) -> None:
    """Refuse settings that cannot apply, before weights load. `hollow` is the model without them."""
    if lora is None:
        return
    if not source.adapter:
        _targets(hollow, lora)
        _match(lora.train or (), [n for n, m in hollow.named_modules() if n and list(m.parameters())], "lora.train")
        tables = {name: bool(name.endswith(lora.train or ())) for name in _tables(hollow)}
        if (
            source.trained_tokens
            and getattr(hollow.config, "tie_word_embeddings", False)
            and len({*tables.values()}) > 1
        ):
            raise InputError(f"lora.train: with new tokens, list both or neither of the tied {' and '.join(tables)}.")
        return
    saved = peft.LoraConfig.from_pretrained(str(source.adapter_folder))
    theirs = {"rank": saved.r, "alpha": saved.lora_alpha, "dora": saved.use_dora}
    differing = [name for name, value in theirs.items() if getattr(lora, name) not in (None, value)]
    for name, modules in (("targets", saved.target_modules), ("train", saved.modules_to_save)):
        theirs[name] = sorted(modules or ())
        if getattr(lora, name) is not None and sorted(getattr(lora, name)) != theirs[name]:
            differing.append(name)
    merge = "To start a new adapter, train from a merged export (export.merge = true)."
    if differing:
        name = differing[0]
        raise InputError(
            f"lora.{name}: model.name is an adapter with {name} = {theirs[name]}, which goes on training. Leave "
            f"lora.{name} out. {merge}"
        )
    rows = saved.trainable_token_indices or []
    if not set(source.trained_tokens) <= set(next(iter(rows.values())) if isinstance(rows, dict) else rows):
        raise InputError(f"model.add_tokens: model.name is an adapter that has no rows for these tokens. {merge}")


def _resume(model: Any, source: Pretrained, lora: LoraConfig | None, reward: bool, keep: Keep) -> Any:
    config = peft.LoraConfig.from_pretrained(str(source.adapter_folder))
    config.lora_dropout = lora.dropout if lora else 0.0
    if (config.task_type == "SEQ_CLS") > reward:
        raise InputError(f"{source.key}: {source.adapter} is a reward model's adapter. Give a language model's.")
    if reward and config.task_type != "SEQ_CLS":
        config.task_type = None  # the new head is not among the adapter's weights
    adapted = peft.PeftModel.from_pretrained(model, source.adapter_folder, config=config, is_trainable=True)
    stored = peft.load_peft_weights(str(source.adapter_folder), device="cpu")
    if missing := peft.get_peft_model_state_dict(adapted, save_embedding_layers=False).keys() - stored.keys():
        raise InputError(
            f"{source.key}: the adapter {source.adapter} has no weight {min(missing)}. It was made for another model, "
            "or its keys were renamed."
        )
    for parameter in adapted.parameters():  # peft read some of them in the base's stored dtype
        if parameter.requires_grad:
            parameter.data = parameter.data.float()
    peft.set_peft_model_state_dict(adapted, stored)
    if lora is None:
        return merge(adapted, keep).requires_grad_()
    if config.task_type is None and reward:
        weights = peft.get_peft_model_state_dict(adapted, save_embedding_layers=False)
        config.task_type, config.inference_mode = "SEQ_CLS", False
        adapted = peft.get_peft_model(adapted.unload(), config)
        head = {k: v for k, v in peft.get_peft_model_state_dict(adapted).items() if ".score." in k}
        peft.set_peft_model_state_dict(adapted, weights | head)
    return adapted


def merge(adapted: Any, keep: Keep) -> Any:
    """The transformers model with the adapter added in. If the head and the embedding have come apart, it says so."""
    model = meta_model.inner(adapted)
    was_tied = getattr(model.config, "tie_word_embeddings", False)
    tied = list(model.get_input_embeddings().parameters())
    head = model.get_output_embeddings()
    for table in filter(None, (model.get_input_embeddings(), head)):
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


def _targets(model: Any, lora: LoraConfig) -> list[str]:
    if lora.targets:
        names = [name for name, module in model.named_modules() if isinstance(module, LINEAR | nn.Embedding)]
        _match(lora.targets, names, "lora.targets")
        return list(lora.targets)
    head = meta_model.head_of(model)
    names = [name for name, module in model.named_modules() if isinstance(module, LINEAR) and module is not head]
    # peft matches the ends of names, so the last part will do unless it is a bare index.
    ends = {name if name.rpartition(".")[2].isdigit() else name.rpartition(".")[2] for name in names}
    return sorted(ends - set(lora.train or ()))


def _match(wanted: tuple[str, ...], names: list[str], key: str) -> None:
    for end in wanted:
        if not any(name == end or name.endswith(f".{end}") for name in names):
            ends = {name.rpartition(".")[2] for name in names}
            raise InputError(f"{key}: {end!r} matches no module. {suggest(end, [e for e in ends if not e.isdigit()])}")


def _tables(model: Any) -> list[str]:
    """The names of the embedding, and of the head if it gives logits."""
    tables = model.get_input_embeddings(), model.get_output_embeddings()
    return [name for table in tables for name, module in model.named_modules() if module is table]


def _token_rows(model: Any, source: Pretrained, lora: LoraConfig) -> dict[str, list[int]] | None:
    """The rows of new tokens, in the embedding and in a head that is not tied to it, unless those train whole."""
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    names = _tables(model)[: 1 if head is not None and head.weight is embedding.weight else 2]
    rows = {name: list(source.trained_tokens) for name in names if not name.endswith(lora.train or ())}
    return rows if rows and source.trained_tokens else None
