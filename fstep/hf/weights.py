"""Reading a transformers model's weights into an ordinary module."""

import copy
import threading
import warnings
from typing import Any

import torch
import transformers
from safetensors.torch import load_file
from torch import Tensor, nn

from fstep.core.rng import Key
from fstep.errors import InputError
from fstep.hf import meta_model
from fstep.hf import pretrained as supported
from fstep.hf import quantized as prequantized
from fstep.hf.conversions import conversions
from fstep.hf.pretrained import Pretrained
from fstep.hf.quantized import Quantized, StandIn, Weights


def hollow_model(source: Pretrained, reward: bool) -> Any:
    """The model with real fp32 buffers and no weights."""
    thread = threading.get_ident()

    def to_meta(_: nn.Module, __: str, parameter: nn.Parameter) -> nn.Parameter | None:
        if parameter.is_meta or threading.get_ident() != thread:  # the hook sees every thread's modules
            return None
        hollow = nn.Parameter(parameter.to("meta"), parameter.requires_grad)
        vars(hollow)["_is_hf_initialized"] = True  # or transformers draws its values, which is slow even for none
        return hollow

    with meta_model.BUILDING, nn.modules.module.register_module_parameter_registration_hook(to_meta):  # type: ignore[arg-type]
        try:
            config = _config(source, reward)
            model = _auto(source, reward).from_config(config, dtype=torch.float32, trust_remote_code=source.trust)
        except Exception as error:
            wanted = "a sequence classifier" if reward else "a causal language model"
            cause = str(error).strip().partition("\n")[0]
            raise InputError(f"{source.key}: transformers cannot build {source.base} as {wanted}. ({cause})") from error
    if reward and not hasattr(model, "score"):
        raise InputError(f"{source.key}: a {source.config.model_type} classifier has no score head. Use another model.")
    return model


def read_model(source: Pretrained, hollow: Any, reward: bool, key: Key, keep_quantized: bool = False) -> Any:
    """The model in its stored dtype, so that its weights stay mapped from their files until each is converted.

    With `keep_quantized`, the layers' weights that were published so are `StandIn`s.
    """
    if supported.quantization(source.config):
        (model, report), odd = _from_quantized(source, hollow, keep_quantized), dict[str, Tensor]()
    else:
        with meta_model.BUILDING:
            model, report, odd = _by_transformers(source, hollow, reward)
    new = {name for name in report["missing_keys"] if reward and name.startswith("score.")}
    if missing := set(report["missing_keys"]) - new:
        raise InputError(
            f"{source.key}: {source.base} lacks {len(missing)} of the model's weights, such as {min(missing)}. "
            "It is incomplete, or not a causal language model."
        )
    if report["unexpected_keys"] and getattr(source.config, "auto_map", None) and not (source.trust or reward):
        warnings.warn(
            f"{source.base} comes with code of its own, which was not run, and transformers' {model.config.model_type} "
            f"has no use for its weight {min(report['unexpected_keys'])}. It may need model.trust_remote_code=true.",
            stacklevel=2,
        )
    for name in new:
        shape = model.get_parameter(name).shape
        fresh = torch.randn(shape, generator=key.fold(name).generator()) * (shape[-1] + 1) ** -0.5
        meta_model.assign(model, name, nn.Parameter(fresh))
    held = model.state_dict(keep_vars=True)
    for name, tensor in odd.items():
        held[name].data = tensor
    # Buffers that are computed, not stored, were rounded to the stored dtype as the model was built.
    for name, buffer in hollow.named_buffers(remove_duplicate=False):
        if name not in held:
            meta_model.assign(model, name, buffer)
    return model


def _by_transformers(source: Pretrained, hollow: Any, reward: bool) -> tuple[Any, Any, dict[str, Tensor]]:
    dtype, known = source.dtypes()[0], hollow.state_dict().keys()
    # The few tensors of another dtype are put back afterwards, which needs their names to be the model's.
    odd = {
        name: t
        for file in source.weight_files()
        for name, t in load_file(file).items()
        if t.is_floating_point() and t.dtype != dtype
    }
    if not odd.keys() <= known:
        dtype, odd = torch.float32, {}
    try:
        model, report = _auto(source, reward).from_pretrained(
            source.base,
            config=_config(source, reward),
            dtype=dtype,
            use_safetensors=True,
            trust_remote_code=source.trust,
            use_kernels=False,  # they are remote code, and replace the layers that the probe trusts
            output_loading_info=True,
            **source.files.options,
        )
    except RuntimeError as error:
        raise InputError(f"{source.key}: the weights of {source.base} do not fit its config.json. ({error})") from error
    return model, report, odd


def _from_quantized(source: Pretrained, hollow: Any, keep: bool) -> tuple[Any, Any]:
    """transformers would need each format's own kernels to keep it, or else restore the whole model at once."""
    model, stored, dtype = meta_model.clone(hollow), stored_weights(source, hollow), usual_dtype(source)
    held, layers = model.state_dict(keep_vars=True), tuple(f"{name}." for name in meta_model.layers(model))
    found: dict[int, Tensor] = {}
    with source.files.reading():
        for conversion in conversions(hollow, stored):
            for place, weight in prequantized.convert(conversion, stored, dtype).items():
                if weight.shape != held[place].shape:
                    raise InputError(f"{source.key}: the weight {place} of {source.base} does not fit its config.json.")
                if isinstance(weight, Quantized):
                    weight = StandIn(weight, dtype) if keep and place.startswith(layers) else weight.restore(dtype)
                old = held[place]
                found[id(old)] = nn.Parameter(weight, old.requires_grad) if isinstance(old, nn.Parameter) else weight
    for place in (place for place in held if id(held[place]) in found):  # tied places too
        meta_model.assign(model, place, found[id(held[place])])
    if model.can_generate() and source.files.find("generation_config.json"):
        model.generation_config = transformers.GenerationConfig.from_pretrained(source.base, **source.files.options)
    missing = [place for place, weight in model.named_parameters() if weight.is_meta]
    return model.eval(), {"missing_keys": missing, "unexpected_keys": []}


def stored_weights(source: Pretrained, hollow: Any) -> Weights:
    """The base's, by their keys in its files, from which they are mapped."""
    with source.files.reading():
        tensors = {name: tensor for file in source.weight_files() for name, tensor in load_file(file).items()}
    return prequantized.unpack(source, tensors, hollow)


def usual_dtype(source: Pretrained) -> torch.dtype:
    """That of most of the base's weights, or the one that quantized weights stand for."""
    named = supported.quantization(source.config) and source.config.dtype
    return named if isinstance(named, torch.dtype) else source.dtypes()[0]


def auto_class(source: Pretrained, reward: bool) -> str:
    """The name of transformers' Auto class that builds the model."""
    if reward:
        return supported.CLASSIFIER
    return supported.auto_class(source.config, source.trust)


def _auto(source: Pretrained, reward: bool) -> Any:
    return getattr(transformers, auto_class(source, reward))


def _config(source: Pretrained, reward: bool) -> Any:
    config = copy.deepcopy(source.config)
    for part in (config, config.get_text_config()):
        vars(part).pop("quantization_config", None)
    if reward:
        config.num_labels = 1
    return config
