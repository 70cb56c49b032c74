"""Building a transformers model, reading its weights from a checkpoint, and adding rows for new tokens.

transformers reads an ordinary checkpoint. A quantized one is read here, by transformers' rules for renaming, stacking
and splitting tensors. So is a mixture's, whose experts transformers would stack all at once: here each stack is
deferred. An export follows those rules backwards.
"""

import copy
import functools
import threading
import warnings
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import attrs
import torch
import transformers
from safetensors.torch import load_file
from torch import Tensor, nn

from fstep.core.rng import Key
from fstep.errors import InputError
from fstep.hf import deferred, hub, internals, meta_model, pretrained, quantized
from fstep.hf.deferred import Deferred
from fstep.hf.pretrained import Pretrained
from fstep.hf.quantized import FourBit, Quantized, StandIn, Weights

Keep = Callable[[Tensor], Tensor]
"""Stores a weight that was merged or gathered, in memory or on disk, and returns it as stored."""
_CONVERTING = "Reading a quantized checkpoint, or exporting a whole model,"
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
        model, missing = _read_quantized(source, meta, stacks, keep_quantized)
        unexpected = set[str]()
    else:
        with meta_model.BUILDING:
            model, missing, unexpected = _read_mixture(source, meta, reward, stacks) or _read_whole(
                source, meta, reward
            )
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


def _read_quantized(source: Pretrained, meta: Any, stacks: set[str], keep: bool) -> tuple[Any, set[str]]:
    """Returns the model, and the names of the weights that the files lack.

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
    return model.eval(), missing


def _converted(
    groups: Iterable["Conversion"], stored: Weights, stacks: set[str], dtype: torch.dtype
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


@attrs.frozen(eq=False)
class Conversion:
    """A checkpoint's tensors that are converted together, such as a layer's experts. Most are one tensor, renamed."""

    keys: dict[str, str | None]
    """Each with the converter's pattern that it matches."""
    name: str
    """The first of the model's weights that they become."""
    converter: Any
    model: Any

    def __call__(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """From the checkpoint's keys to the model's names."""
        if self.converter is None:
            return {self.name: tensors[next(iter(self.keys))]}
        converter = copy.deepcopy(self.converter)
        for key, pattern in self.keys.items():
            converter.add_tensor(self.name, key, pattern, tensors[key])
        return self._run(converter, self.name)

    def keeping_codes(self, weights: Weights, dtype: torch.dtype) -> Weights:
        """Convert weights. They stay quantized where converting the codes and the scales gives the same values."""
        if self.converter is None:
            return {self.name: weights[next(iter(self.keys))]}
        dense = self({key: quantized.restored(weights[key], dtype) for key in self.keys})
        packed = {key: weight for key in self.keys if isinstance(weight := weights[key], Quantized)}
        formats = {weight.format for weight in packed.values()}
        if len(packed) == len(self.keys) and len(formats) == 1:
            with suppress(RuntimeError, ValueError, IndexError, AssertionError):
                codes = self({key: weight.codes for key, weight in packed.items()})
                scales = self({key: weight.scales for key, weight in packed.items()})
                converted = {
                    name: Quantized(codes[name].contiguous(), scales[name].contiguous(), weight.shape, *formats)
                    for name, weight in dense.items()
                }
                if all(converted[name].restore(dtype).equal(weight.to(dtype)) for name, weight in dense.items()):
                    return converted
        return dense

    def defer(self, weights: Weights, dtype: torch.dtype) -> Weights:
        """`keeping_codes`, put off until each result is read. A quantized one has deferred codes and scales."""
        if self.converter is None:
            return self.keeping_codes(weights, dtype)
        by_expert = self._stacks_experts(weights)
        dense = self._defer(weights, dtype, by_expert)
        packed = {key: weight for key in self.keys if isinstance(weight := weights[key], Quantized)}
        if len(packed) < len(self.keys):
            return dense
        # The format and the shapes decide whether the codes can be kept, so two experts show it for all.
        sample = self._of_experts(slice(2)) if by_expert else self
        formats = {weight.format for weight in packed.values()}
        if len(formats) > 1 or any(isinstance(kept, Tensor) for kept in sample.keeping_codes(weights, dtype).values()):
            return dense
        codes = self._defer({key: weight.codes for key, weight in packed.items()}, dtype, by_expert)
        scales = self._defer({key: weight.scales for key, weight in packed.items()}, dtype, by_expert)
        return {name: Quantized(codes[name], scales[name], weight.shape, *formats) for name, weight in dense.items()}

    def _defer(self, weights: Weights, dtype: torch.dtype, by_expert: bool) -> dict[str, Deferred]:
        weights = {key: weights[key] for key in self.keys}  # the others would keep their files mapped
        results = self.on_meta(weights, dtype)

        def read(name: str, rows: slice) -> Tensor:
            part = self._of_experts(rows) if by_expert else self
            if not part.keys:
                return torch.empty_like(results[name][rows], device="cpu")
            result = part({key: quantized.restored(weights[key], dtype) for key in part.keys})[name]
            return (result if by_expert else result[rows]).to(results[name].dtype).contiguous()

        return {name: Deferred(like.shape, like.dtype, functools.partial(read, name)) for name, like in results.items()}

    def _stacks_experts(self, weights: Weights) -> bool:
        """Whether it makes one stack, of which each expert has one key of each pattern."""
        shape = self.model.get_parameter(self.name).shape
        if any(len(keys) != shape[0] for keys in self._by_pattern.values()):
            return False
        first = self._of_experts(slice(1)).on_meta(weights)
        return [result.shape for result in first.values()] == [(1, *shape[1:])]

    def _of_experts(self, experts: slice) -> "Conversion":
        keys = {key: pattern for pattern, keys in self._by_pattern.items() for key in keys[experts]}
        return attrs.evolve(self, keys=keys)

    @property
    def _by_pattern(self) -> dict[str | None, list[str]]:
        patterns = dict.fromkeys(self.keys.values())
        return {pattern: [key for key in self.keys if self.keys[key] == pattern] for pattern in patterns}

    def on_meta(self, weights: Weights, dtype: torch.dtype = torch.float32) -> dict[str, Tensor]:
        """The names, shapes and dtypes of all that the checkpoint's `weights` become."""
        return self({key: quantized.on_meta(weights[key], dtype) for key in self.keys})

    def reverse(self, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """From the model's names back to the checkpoint's keys. `weights` are all that it gives, in that order."""
        if self.converter is None:
            return {next(iter(self.keys)): weights[self.name]}
        back = copy.deepcopy(self.converter).reverse_transform()
        first, _ = back.rename_source_key(self.name)
        for name, weight in weights.items():
            back.add_tensor(first, name, back.rename_source_key(name)[1], weight)
        results = self._run(back, first)
        # These lack the renamings that came before the conversion, so they are matched by pattern and order.
        natural = conversion_rules().natural_order
        keys = sorted(self.keys, key=lambda key: (self.keys[key], natural(key)))
        names = sorted(results, key=lambda name: (self.converter.rename_source_key(name)[1], natural(name)))
        return {key: results[name] for key, name in zip(keys, names, strict=True)}

    def _run(self, converter: Any, first: str) -> dict[str, Tensor]:
        results = converter.convert(first, model=self.model, config=self.model.config)
        return {name: tensor[0] if isinstance(tensor, list) else tensor for name, tensor in results.items()}


class ConversionRules(NamedTuple):
    """transformers' own means to rename, stack and split a checkpoint's tensors."""

    transforms_of: Any
    renaming_class: Any
    rename: Any
    natural_order: Any


def conversion_rules() -> ConversionRules:
    return ConversionRules(
        internals.required("transformers.conversion_mapping:get_model_conversion_mapping", _CONVERTING),
        internals.required("transformers.core_model_loading:WeightRenaming", _CONVERTING),
        internals.required("transformers.core_model_loading:rename_source_key", _CONVERTING),
        internals.required("transformers.core_model_loading:dot_natural_key", _CONVERTING),
    )


def conversions(meta: Any, keys: Iterable[str]) -> list[Conversion]:
    """Group a checkpoint's keys as `from_pretrained` does. Those that the model has no use for are left out."""
    rules = conversion_rules()
    transforms = rules.transforms_of(meta)
    renamings = [transform for transform in transforms if isinstance(transform, rules.renaming_class)]
    converters = [transform for transform in transforms if isinstance(transform, transformers.WeightConverter)]
    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    state = meta.state_dict()
    by_name: dict[str, Conversion] = {}
    for key in sorted(keys, key=rules.natural_order):
        name, pattern = rules.rename(key, renamings, converters, meta.base_model_prefix, state)
        if name not in state and key in state:
            name, pattern = key, None
        if name in state:
            converter = by_pattern[pattern] if pattern else None
            by_name.setdefault(name, Conversion({}, name, converter, meta)).keys[key] = pattern
    return list(by_name.values())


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
