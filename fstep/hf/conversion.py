"""From a checkpoint's tensors to a model's weights and back.

It follows transformers' rules for renaming, stacking and splitting tensors.
"""

import copy
import functools
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import attrs
import torch
import transformers
from torch import Tensor

from fstep.hf import internals, quantized
from fstep.hf.deferred import Deferred
from fstep.hf.quantized import Quantized, Weights

_CONVERTING = "Reading a quantized checkpoint, or exporting a whole model,"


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
