"""Building a transformers model, reading its weights from a checkpoint, and adding rows for new tokens.

transformers reads an ordinary checkpoint. A quantized one is read here. So is a mixture's, whose experts transformers
would stack all at once: here each stack is deferred.
"""

import copy
import threading
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import attrs
import torch
import transformers
from safetensors.torch import load_file
from torch import Tensor, nn

from fstep.core.rng import Key
from fstep.errors import InputError
from fstep.hf import deferred, hub, internals, meta_model, pretrained, quantized
from fstep.hf.conversion import Conversion, conversions
from fstep.hf.pretrained import Pretrained
from fstep.hf.quantized import FourBit, Quantized, StandIn, Weights

Keep = Callable[[Tensor], Tensor]
"""Stores a weight that was merged or gathered, in memory or on disk, and returns it as stored."""
_CANNOT_GROW = "model.add_tokens: this model's vocabulary cannot grow, since {}. Use tokens that it already has."


def build_on_meta(source: Pretrained, reward: bool) -> Any:
    """Build the model with real fp32 buffers, and its weights on the meta device."""
    thread = threading.get_ident()

    def to_meta(_: nn.Module, __: str, parameter: nn.Parameter) -> nn.Parameter | None:
        if parameter.is_meta or threading.get_ident() != thread:  # the hook sees every thread's modules
            return None
        on_meta = nn.Parameter(parameter.to("meta"), parameter.requires_grad)
        vars(on_meta)["_is_hf_initialized"] = True  # or transformers draws its values, which is slow even for none
        return on_meta

    with meta_model.BUILDING, nn.modules.module.register_module_parameter_registration_hook(to_meta):  # type: ignore[arg-type]
        try:
            auto = getattr(transformers, auto_class(source, reward))
            model = auto.from_config(_config(source, reward), dtype=torch.float32, trust_remote_code=source.trust)
        except Exception as error:
            wanted = "a sequence classifier" if reward else "a causal language model"
            cause = hub.first_line(error)
            wanted += " with this model.config" if source.overrides else ""
            raise InputError(f"{source.key}: transformers cannot build {source.base} as {wanted}. ({cause})") from error
    if reward and not hasattr(model, "score"):
        raise InputError(f"{source.key}: a {source.config.model_type} classifier has no score head. Use another model.")
    return model


def auto_class(source: Pretrained, reward: bool) -> str:
    """The name of transformers' Auto class that builds the model."""
    return "AutoModelForSequenceClassification" if reward else pretrained.auto_class(source.config, source.trust)


def _config(source: Pretrained, reward: bool) -> Any:
    config = copy.deepcopy(source.config)
    for part in (config, config.get_text_config()):
        vars(part).pop("quantization_config", None)
    if reward:
        config.num_labels = 1
    return config


def read_model(
    source: Pretrained, meta: Any, reward: bool, key: Key, keep_quantized: bool = False, defer: bool = False
) -> Any:
    """Read the model in its stored dtype, so that its weights stay mapped from their files until each is converted.

    `meta` is the model without weights. With `keep_quantized`, the layers' quantized weights are `StandIn`s. With
    `defer`, the stacks of experts that have to be put together or restored are `Deferred`.
    """
    stacks = _stack_names(meta) if defer else set()
    if pretrained.quantization(source.config):
        reading = _read_quantized(source, meta, stacks, keep_quantized)
    else:
        with meta_model.BUILDING:
            reading = _read_mixture(source, meta, reward, stacks) or _read_whole(source, meta, reward)
    model, missing, unexpected = reading
    new_head = {name for name in missing if reward and name.startswith("score.")}
    if missing := missing - new_head:
        raise InputError(
            f"{source.key}: {source.base} lacks {len(missing)} of the model's weights, such as {min(missing)}. "
            f"It is incomplete, or not a causal language model.{_blame_overrides(source)}"
        )
    if unexpected and getattr(source.config, "auto_map", None) and not (source.trust or reward):
        warnings.warn(
            f"{source.base} comes with code of its own, which was not run, and transformers' {model.config.model_type} "
            f"has no use for its weight {min(unexpected)}. It may need model.trust_remote_code=true.",
            stacklevel=2,
        )
    for name in new_head:
        shape = model.get_parameter(name).shape
        fresh = torch.randn(shape, generator=key.fold(name).generator()) * (shape[-1] + 1) ** -0.5
        meta_model.assign(model, name, nn.Parameter(fresh))
    # Buffers that are computed, not stored, were rounded to the stored dtype as the model was built.
    stored = model.state_dict(keep_vars=True)
    for name, buffer in meta.named_buffers(remove_duplicate=False):
        if name not in stored:
            meta_model.assign(model, name, buffer)
    return model


def region_of(weight: Tensor, region: tuple[slice, ...]) -> Tensor:
    """`weight[region]`. Of a deferred stack with a key for each expert, only the experts in `region[0]` are read."""
    if not region:
        return weight
    return deferred.rows_of(weight, region[0])[:, *region[1:]]


def _stack_names(model: Any) -> set[str]:
    """The names of the weights that have a matrix for each expert."""
    return {
        name
        for owner, module in model.named_modules()
        if meta_model.holds_experts(module)
        for name, weight in module.named_parameters(owner, recurse=False)
        if weight.ndim == 3
    }


def _blame_overrides(source: Pretrained) -> str:
    return " Leave out of model.config any key that adds or resizes a weight." if source.overrides else ""


class _Reading(NamedTuple):
    model: Any
    missing: set[str]
    """The names of the weights that the files lack."""
    unexpected: set[str]
    """The names of those that only the files have."""


def _read_whole(source: Pretrained, meta: Any, reward: bool) -> _Reading:
    """Have transformers read the model, and convert at once all that needs it."""
    dtype = source.dtypes()[0]
    # The few tensors of another dtype are put back afterwards, which needs their names to be the model's.
    others = {
        name: tensor
        for file in source.weight_files()
        for name, tensor in load_file(file).items()
        if tensor.is_floating_point() and tensor.dtype != dtype
    }
    if not others.keys() <= meta.state_dict().keys():
        dtype = torch.float32
        others = {}
    reading = _from_pretrained(source, reward, dtype=dtype)
    for name, weight in reading.model.state_dict(keep_vars=True).items():
        if name in others:
            weight.data = others[name]
    return reading


def _read_mixture(source: Pretrained, meta: Any, reward: bool, stacks: set[str]) -> _Reading | None:
    """Have transformers check the files and build the model on the meta device, and then give it its weights.

    Returns None if no stack has to be converted, or if only transformers can read this model.
    """
    if not stacks:
        return None
    stored = stored_weights(source, meta)
    try:
        groups = conversions(meta, stored)
    except internals.MissingInternalError:
        return None
    if not any(conversion.converter and conversion.name in stacks for conversion in groups):
        return None
    usual = usual_dtype(source)
    reading = _from_pretrained(source, reward, dtype=usual, device_map="meta")
    dtypes = {name: weight.dtype for name, weight in reading.model.state_dict().items()}
    weights = _converted(groups, stored, stacks, usual)
    for name, weight in weights.items():
        # transformers keeps some weights in fp32. One that is stored in another dtype than the rest stays in that.
        if isinstance(weight, Tensor) and (weight.dtype == usual or not weight.is_floating_point()):
            weights[name] = weight.to(dtypes[name])
    unread = _fill(reading.model, {name: quantized.restored(weight) for name, weight in weights.items()})
    return reading if unread <= reading.missing else None  # transformers initialises those that a family may lack


def _from_pretrained(source: Pretrained, reward: bool, **options: Any) -> _Reading:
    try:
        model, report = getattr(transformers, auto_class(source, reward)).from_pretrained(
            source.base,
            config=_config(source, reward),
            use_safetensors=True,
            trust_remote_code=source.trust,
            use_kernels=False,  # they are remote code, and replace the layers that the probe trusts
            output_loading_info=True,
            **source.files.options,
            **options,
        )
    except RuntimeError as error:
        fault = f"the weights of {source.base} do not fit its config.json.{_blame_overrides(source)}"
        raise InputError(f"{source.key}: {fault} ({error})") from error
    return _Reading(model, set(report["missing_keys"]), set(report["unexpected_keys"]))


def _read_quantized(source: Pretrained, meta: Any, stacks: set[str], keep: bool) -> _Reading:
    """Read a checkpoint that was published quantized. With `keep`, the layers' weights stay so.

    transformers would need each format's own kernels to keep it, or else restore the whole model at once.
    """
    model = meta_model.clone(meta)
    stored = stored_weights(source, meta)
    dtype = usual_dtype(source)
    state = meta.state_dict()
    layers = tuple(f"{name}." for name in meta_model.layers(model))
    tensors: dict[str, Tensor] = {}
    with source.files.reading():
        for name, weight in _converted(conversions(meta, stored), stored, stacks, dtype).items():
            if weight.shape != state[name].shape:
                raise InputError(f"{source.key}: the weight {name} of {source.base} does not fit its config.json.")
            if isinstance(weight, Tensor):
                tensors[name] = weight
            elif keep and name.startswith(layers):
                tensors[name] = StandIn(weight, dtype)
            else:
                tensors[name] = weight.defer(dtype) if name in stacks else weight.restore(dtype)
    missing = _fill(model, tensors)
    if model.can_generate() and source.files.find("generation_config.json"):
        model.generation_config = transformers.GenerationConfig.from_pretrained(source.base, **source.files.options)
    return _Reading(model.eval(), missing, set())


def _converted(
    groups: Iterable[Conversion], stored: Weights, stacks: set[str], dtype: torch.dtype
) -> dict[str, Tensor | Quantized]:
    """The `stored` weights under the model's names, with the `stacks` deferred."""
    weights: dict[str, Tensor | Quantized] = {}
    for conversion in groups:
        convert = conversion.defer if conversion.name in stacks else conversion.keeping_codes
        weights |= convert(stored, dtype)
    return weights


def _fill(model: Any, tensors: Mapping[str, Tensor]) -> set[str]:
    """Put tensors into a model on the meta device, and tie them. Returns the names of those that it still lacks."""
    state = model.state_dict(keep_vars=True)
    for name, tensor in tensors.items():
        old = state[name]
        is_parameter = isinstance(old, nn.Parameter)
        meta_model.assign(model, name, nn.Parameter(tensor, old.requires_grad) if is_parameter else tensor)
    # Two that the files store with different values stay apart.
    model.tie_weights(missing_keys=state.keys() - tensors.keys(), recompute_mapping=False)
    return {name for name, tensor in model.state_dict(keep_vars=True).items() if tensor.is_meta}


def stored_weights(source: Pretrained, meta: Any) -> Weights:
    """Map the base's weights from its files. Codes and scales become one `Quantized`, under the unquantized key."""
    with source.files.reading():
        tensors = {key: tensor for file in source.weight_files() for key, tensor in load_file(file).items()}
        if (settings := pretrained.quantization(source.config)) is None:
            return tensors
        packed = quantized.READERS[pretrained.method(settings)](tensors, settings)
    if stray := [key for key, tensor in tensors.items() if key.endswith("weight") and tensor.element_size() == 1]:
        raise InputError(f"{source.key}: {source.base} lacks the scales of its weight {stray[0]}. Get the model again.")
    for conversion in conversions(meta, packed):
        key = next(iter(conversion.keys))
        weight = packed[key]
        owner = meta.get_submodule(conversion.name.rpartition(".")[0])
        if isinstance(owner, transformers.Conv1D) and isinstance(weight.format, FourBit):
            transposed = attrs.evolve(weight.format, transposed=True)
            packed[key] = attrs.evolve(weight, shape=torch.Size(weight.shape[::-1]), format=transposed)
    return {**tensors, **packed}


def usual_dtype(source: Pretrained) -> torch.dtype:
    """The dtype of most of the base's weights, or the one that quantized weights stand for."""
    named = pretrained.quantization(source.config) and source.config.dtype
    return named if isinstance(named, torch.dtype) else source.dtypes()[0]


@torch.no_grad()
def grow_vocabulary(model: Any, source: Pretrained) -> None:
    """Give each new token the mean of the old rows, which keeps its probability below the average token's."""
    if not source.new_tokens:
        return
    if max(source.new_tokens) >= model.get_input_embeddings().weight.shape[0]:
        try:
            model.resize_token_embeddings(len(source.tokenizer), mean_resizing=False)
        except (AttributeError, NotImplementedError) as error:
            raise InputError(_CANNOT_GROW.format("transformers cannot resize its embedding")) from error
        # transformers grows the embedding and the head. Some models have another table with a row for each token.
        with torch.device("meta"):
            wanted = type(model)(copy.deepcopy(model.config)).state_dict()
        for name, tensor in model.state_dict().items():
            if wanted.get(name, tensor).shape != tensor.shape:
                raise InputError(_CANNOT_GROW.format(f"{name} would not grow with it"))
    for table in filter(None, (model.get_input_embeddings(), model.get_output_embeddings())):
        for weight in table.parameters():
            if len(weight) == len(table.weight):
                weight[list(source.new_tokens)] = weight[: min(source.new_tokens)].float().mean(0).to(weight.dtype)
