"""Reading a transformers model's weights into an ordinary module."""

import copy
import warnings
from typing import Any

import torch
from safetensors.torch import load_file
from torch import nn
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

from fstep.core.rng import Key
from fstep.models import meta_model
from fstep.models.loading.pretrained import Pretrained
from fstep.validation.errors import InputError


def hollow_model(source: Pretrained, reward: bool) -> Any:
    """The model with real fp32 buffers and no weights."""

    def to_meta(_: nn.Module, __: str, parameter: nn.Parameter) -> nn.Parameter | None:
        return None if parameter.is_meta else nn.Parameter(parameter.to("meta"), parameter.requires_grad)

    with nn.modules.module.register_module_parameter_registration_hook(to_meta):  # type: ignore[arg-type]
        try:
            config = _config(source, reward)
            model = _auto(reward).from_config(config, dtype=torch.float32, trust_remote_code=source.trust)
        except Exception as error:
            wanted = "a sequence classifier" if reward else "a causal language model"
            cause = str(error).strip().partition("\n")[0]
            raise InputError(f"{source.key}: transformers cannot build {source.base} as {wanted}. ({cause})") from error
    if reward and not hasattr(model, "score"):
        raise InputError(f"{source.key}: a {source.config.model_type} classifier has no score head. Use another model.")
    return model


def read_model(source: Pretrained, hollow: Any, reward: bool, key: Key) -> Any:
    """The model in its stored dtype, so that its weights stay mapped from their files until each is converted."""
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
        model, report = _auto(reward).from_pretrained(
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


def _auto(reward: bool) -> Any:
    return AutoModelForSequenceClassification if reward else AutoModelForCausalLM


def _config(source: Pretrained, reward: bool) -> Any:
    config = copy.deepcopy(source.config)
    if reward:
        config.num_labels = 1
    return config
