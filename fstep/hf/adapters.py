"""Putting the adapter that trains on a model, describing it, and merging it into its base.

It is a new one, or the one that the source comes with. Beside it train the rows of the tokens that were added.
"""

import json
import warnings
from collections import Counter
from typing import Any

import peft
import torch
from msgspec.structs import replace
from torch import Tensor, nn
from transformers import Conv1D

from fstep.core.rng import Key, seeded
from fstep.errors import InputError
from fstep.hf import adapter_files, deferred, experts, lora_targets, meta_model, vision
from fstep.hf.config import DEFAULT_RANK, LoraConfig, ResolvedAdapter
from fstep.hf.deferred import Deferred
from fstep.hf.lora_targets import label
from fstep.hf.meta_model import inside
from fstep.hf.pretrained import Pretrained
from fstep.hf.weights import Keep, build_on_meta


def attach(model: Any, source: Pretrained, lora: LoraConfig | None, key: Key, reward: bool, keep: Keep) -> Any:
    """`model` with the adapter that trains: a new one, or the source's own. With no `lora`, that one is merged."""
    if source.adapter:
        adapter_files.check_base(source)
    if lora is None:
        adapted, _ = adapter_files.load(model, source, reward)
        return merge(adapted, keep).requires_grad_()
    trained_parts = vision.trained_parts(model, source.train_vision)
    towers = vision.towers(model)
    new_rows = _new_rows(model, source)
    rewritten = {weight: rows for name, rows in new_rows.items() for weight in model.get_submodule(name).parameters()}
    if source.adapter:
        adapted, loaded_keys = adapter_files.load(model, source, reward)
    else:
        with seeded(key):
            adapted = _new(model, source, lora, reward)
        loaded_keys = set()
        _magnitudes_in_fp32(adapted)
    adapter_files.note_changes(adapted, rewritten, loaded_keys)
    _add_dropout(adapted, lora.dropout)
    adapted.summary = _describe(adapted, trained_parts)  # while the towers still have their weights
    experts.install(adapter_files.lora_layers(adapted).values())
    for name, parameter in model.named_parameters():
        # A stored adapter may lie there, and weight decay would wear it down.
        if inside(name, towers) and not trained_parts.include(name):
            parameter.requires_grad = False
    return adapted


def check(source: Pretrained, lora: LoraConfig, meta: Any) -> None:
    """Refuse settings that cannot apply, before weights load. `meta` is the model without them."""
    if source.adapter:
        adapter_files.check(source, lora, meta)
        return
    lora_targets.choose(meta, lora)
    whole = {name: name.endswith(lora.train or ()) for name in _tables(meta)}
    if source.trained_tokens and getattr(meta.config, "tie_word_embeddings", False) and len({*whole.values()}) > 1:
        raise InputError(f"lora.train: with new tokens, list both or neither of the tied {' and '.join(whole)}.")


def preview(source: Pretrained, lora: LoraConfig, reward: bool) -> str:
    """The summary of the adapter that a run would have. None of the base's weights is read."""
    meta = build_on_meta(source, reward)
    trained_parts = vision.trained_parts(meta, source.train_vision)
    return _describe(attach_on_meta(meta, source, lora, reward), trained_parts)


def attach_on_meta(meta: Any, source: Pretrained, lora: LoraConfig, reward: bool) -> Any:
    """The adapter that a run would have, on a model without weights."""
    check(source, lora, meta)
    if source.adapter:
        return adapter_files.load_on_meta(meta, source, reward)
    if source.new_tokens and len(source.tokenizer) > len(meta.get_input_embeddings().weight):
        meta.resize_token_embeddings(len(source.tokenizer), mean_resizing=False)
    return _new(meta, source, lora, reward)


def _new(model: Any, source: Pretrained, lora: LoraConfig, reward: bool) -> Any:
    """Add a new adapter. The result's `resolved` says what it took for all that `lora` leaves open."""
    targets = lora_targets.choose(model, lora)
    rank = lora.rank or DEFAULT_RANK
    alpha = lora.alpha or 2 * rank
    lora = replace(lora, rank=rank, alpha=alpha, targets=targets.ends, dora=bool(lora.dora), rslora=bool(lora.rslora))
    rows = _trained_rows(model, source, lora)
    config = peft.LoraConfig(
        task_type="SEQ_CLS" if reward else "CAUSAL_LM",
        r=rank,
        lora_alpha=int(alpha) if alpha % 1 == 0 else alpha,
        use_dora=bool(lora.dora),
        use_rslora=bool(lora.rslora),
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in model.modules()),
        trainable_token_indices=rows or None,
        **lora_targets.for_peft(model, lora, targets, source.train_vision),
    )
    try:
        adapted = adapter_files.inject(model, config)
    except (ValueError, TypeError) as error:
        raise InputError(f"lora: peft refuses these settings for this model. Change lora.targets. ({error})") from error
    adapted.resolved = ResolvedAdapter(lora, {name.rpartition(".")[2]: len(ids) for name, ids in rows.items()})
    return adapted


def _magnitudes_in_fp32(adapted: Any) -> None:
    """peft takes DoRA's magnitudes in the base's stored dtype, which would move the model before it trains."""
    for layer in adapter_files.lora_layers(adapted).values():
        if layer.use_dora.get("default"):
            base = layer.get_base_layer()
            magnitudes = base.weight.detach().float().norm(dim=1 if isinstance(base, nn.Linear) else 0)
            layer.lora_magnitude_vector["default"].weight.data = magnitudes


def _add_dropout(adapted: Any, rate: float) -> None:
    """peft has no dropout for experts, and would refuse to load their adapter from a config that asks for it."""
    config = adapted.peft_config["default"]
    config.lora_dropout = 0.0 if config.target_parameters else rate
    if rate:
        for layer in adapter_files.lora_layers(adapted).values():
            layer.lora_dropout["default"] = nn.Dropout(rate)


def _tables(model: Any) -> list[str]:
    """The names of the embedding, and of the head if it gives logits. Each has a row for every token."""
    both = model.get_input_embeddings(), model.get_output_embeddings()
    return [name for table in both for name, module in model.named_modules() if module is table]


def _new_rows(model: Any, source: Pretrained) -> dict[str, set[int]]:
    """For each table, the rows that are not as the base's files have them. `model` has grown, and has no adapter."""
    text = source.config.get_text_config()
    rows = {
        name: {*source.new_tokens, *range(getattr(text, "vocab_size", 2**62), len(model.get_submodule(name).weight))}
        for name in _tables(model)
    }
    for name, module in model.named_modules():
        if name.endswith(".embed_tokens_per_layer"):  # Gemma 3n and 4 have a second embedding
            within = (token for token in source.new_tokens if token < len(module.weight))
            rows[name] = {*within, *range(text.vocab_size_per_layer_input, len(module.weight))}
    return rows if source.new_tokens else {name: set() for name in rows}


def _trained_rows(model: Any, source: Pretrained, lora: LoraConfig) -> dict[str, list[int]]:
    """peft's `trainable_token_indices`. It leaves out a head that is tied, and the tables that train whole."""
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    rows = {}
    for name, new in _new_rows(model, source).items():
        table = model.get_submodule(name)
        # The config's own tokens come first, where the run has fixed how many rows train.
        ids = [*source.trained_tokens, *sorted(new.difference(source.trained_tokens))]
        ids = [token for token in ids if token < len(table.weight)]
        if source.token_rows is not None:
            ids = ids[: source.token_rows.get(name.rpartition(".")[2], 0)]
        if not ids or name.endswith(lora.train or ()):
            continue
        # peft finds a table by the end of its name, and replaces its forward with a lookup, a scale or a product.
        is_plain = type(table).forward in (nn.Linear.forward, nn.Embedding.forward) or hasattr(table, "embed_scale")
        if not is_plain or any(other.endswith(f".{name}") for other, _ in model.named_modules()):
            raise InputError(
                f"model.add_tokens: peft cannot train single rows of this model's {name}. To train it whole, set "
                f"lora.train = {json.dumps(_tables(model))}."
            )
        if not (table is head and head.weight is embedding.weight):
            rows[name] = sorted(ids)
    return rows


def _describe(adapted: Any, trained_parts: vision.Parts) -> str:
    """A line on what the peft model `adapted` adapts, and one on the share of its base's weights that it does not."""
    model = meta_model.inner(adapted)
    config = adapted.peft_config["default"]
    layers = adapter_files.adapted_layers(model)
    towers = vision.towers(model)
    stacks = [name for name, layer in layers.items() if experts.wraps_stack(layer)]
    stacks += map(adapter_files.unwrapped, lora_targets.expert_stacks(model))
    whole = [name.partition(".modules_to_save.")[0] for name, _ in model.named_parameters() if "_to_save." in name]

    def trains(name: str) -> bool:
        return trained_parts.include(name) or not inside(name, towers)

    def listed(names: list[str], stacks: list[str]) -> str:
        return ", ".join(dict.fromkeys(label(name, stacks) for name in names))

    total = 0
    left = Counter[str]()
    for wrapped_name, weight in model.named_parameters():
        if adapter_files.added_by_peft(wrapped_name):
            continue
        total += weight.numel()
        name = adapter_files.unwrapped(wrapped_name)
        if not trains(name):
            left[label(next(tower for tower in towers if inside(name, [tower])))] += weight.numel()
        elif name not in layers and name.removesuffix(".weight") not in layers and not inside(name, whole):
            left[label(name, stacks) if weight.ndim > 1 else "norms and biases"] += weight.numel()

    live = list(filter(trains, layers))
    method = "DoRA" if config.use_dora else "LoRA"
    if config.use_rslora:
        method = f"rank-stabilized {method}"
    lines = [f"{method} of rank {config.r} on {listed(live, stacks) or 'nothing'}"]
    if in_full := listed(list(filter(trains, whole)), []):
        lines[-1] += f"; {in_full} in full"
    lines.append(f"{left.total() / total:.1%} of the weights are not adapted")
    if largest := [f"{name} {size / total:.0%}" for name, size in left.most_common(4) if size >= 0.005 * total]:
        lines[-1] += f": {', '.join(largest)}"
    if len(live) < len(layers):
        lines.append(f"{len(layers) - len(live)} adapted matrices lie on a tower, and text does not train them")
    if config.use_dora and stacks:
        lines.append("peft has no DoRA for stacked experts. To adapt them, leave lora.dora out.")
    return "\n".join(lines)


def merge(adapted: Any, keep: Keep) -> Any:
    """The transformers model with the adapter added in. Its config says if the head and the embedding came apart."""
    model = meta_model.inner(adapted)
    was_tied = getattr(model.config, "tie_word_embeddings", False)
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    for table in filter(None, (embedding, head, *adapter_files.token_layers(adapted))):
        for parameter in table.parameters():
            parameter.data = parameter.data.to(torch.float32, copy=True)
    tied = list(embedding.parameters())
    for module in head.modules() if head is not None else ():
        # Merging writes in place, and through a tie it would change the embedding too.
        if isinstance(module, nn.Linear) and any(module.weight is weight for weight in tied):
            module.weight = nn.Parameter(module.weight.detach().clone(), requires_grad=False)
    for layer in adapter_files.lora_layers(model).values():
        if experts.wraps_stack(layer) and layer.get_param().ndim == 3:
            _defer_merge(layer)
            continue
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


def _defer_merge(layer: Any) -> None:
    """Replace the stack under one of peft's layers with its sum with the update, in fp32, made when it is read."""
    stack = layer.get_param().detach()
    # peft gives an update the stack's dtype and device, and by then the model may have lost its weights.
    twin = meta_model.clone(layer, layer.parameters())
    setattr(twin.get_base_layer(), layer.parameter_name, nn.Parameter(torch.empty(0)))

    @torch.no_grad()
    def read(rows: slice) -> Tensor:
        merged = deferred.rows_of(stack, rows).to("cpu", torch.float32, copy=True)
        return merged.add_(twin.get_delta_weight("default")[rows])

    weight = nn.Parameter(Deferred(stack.shape, torch.float32, read), requires_grad=False)
    setattr(layer.get_base_layer(), layer.parameter_name, weight)
    layer.merged_adapters.append("default")
