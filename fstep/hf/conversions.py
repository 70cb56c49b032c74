"""Which tensors of a checkpoint become which weights of a model. transformers renames, stacks and splits them."""

import copy
from collections.abc import Iterable, Mapping
from typing import Any

import attrs
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key


@attrs.frozen(eq=False)
class Conversion:
    """Tensors that are converted together, such as a layer's experts. Most are one tensor, at most renamed."""

    keys: dict[str, str | None]
    """Each with the converter's pattern that it matches."""
    place: str
    """The first of the weights that they become."""
    converter: Any
    model: Any

    def __call__(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """From the checkpoint's keys to the model's places."""
        if self.converter is None:
            return {self.place: tensors[next(iter(self.keys))]}
        converter = copy.deepcopy(self.converter)
        for key, pattern in self.keys.items():
            converter.add_tensor(self.place, key, pattern, tensors[key])
        found = converter.convert(self.place, model=self.model, config=self.model.config)
        return {place: tensor[0] if isinstance(tensor, list) else tensor for place, tensor in found.items()}

    def places(self, tensors: Mapping[str, Tensor]) -> list[str]:
        """All the weights that these tensors become."""
        return list(self({key: tensor.to("meta") for key, tensor in tensors.items()}))

    def reverse(self, tensors: Mapping[str, Tensor], weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """From the model's places back to the checkpoint's keys. `tensors` are the checkpoint's own."""
        if self.converter is None:
            return {next(iter(self.keys)): weights[self.place]}
        back = copy.deepcopy(self.converter).reverse_transform()
        first, _ = back.rename_source_key(self.place)
        for place in self.places(tensors):
            back.add_tensor(first, place, back.rename_source_key(place)[1], weights[place].cpu())
        found = back.convert(first, model=self.model, config=self.model.config)
        # These lack the renamings that came before the conversion, so they are matched by pattern and order.
        patterns = {name: self.converter.rename_source_key(name)[1] for name in found}
        pairs = zip(
            *(sorted(t, key=lambda k, t=t: (t[k], dot_natural_key(k))) for t in (self.keys, patterns)), strict=True
        )
        return {key: found[name][0] if isinstance(found[name], list) else found[name] for key, name in pairs}


def conversions(model: Any, keys: Iterable[str]) -> list[Conversion]:
    """As `from_pretrained` groups these keys for `model`, which needs no weights. Those with no place are left out."""
    transforms, places = get_model_conversion_mapping(model), model.state_dict()
    renamings = [transform for transform in transforms if isinstance(transform, WeightRenaming)]
    converters = [transform for transform in transforms if isinstance(transform, WeightConverter)]
    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    found: dict[str, Conversion] = {}
    for key in sorted(keys, key=dot_natural_key):
        place, pattern = rename_source_key(key, renamings, converters, model.base_model_prefix, places)
        if place not in places and key in places:
            place, pattern = key, None
        if place in places:
            converter = by_pattern[pattern] if pattern else None
            found.setdefault(place, Conversion({}, place, converter, model)).keys[key] = pattern
    return list(found.values())
