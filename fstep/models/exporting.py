"""Writing trained weights as a folder that plain transformers, or peft, loads, and measuring what that keeps.

Training moves the log-probabilities of a few sequences from `start` to `trained`. The share that an export keeps is its
own move, projected on that one. This runs in fp32, since the noise of bf16 arithmetic would hide a small change.
"""

import functools
import json
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import attrs
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fstep.core.ranks import device_memory
from fstep.core.rng import Key
from fstep.core.state import Params
from fstep.data.example import Example, Tokens
from fstep.data.pictures import drawn
from fstep.data.processor import model_inputs, open_processor, sample_text
from fstep.errors import InputError
from fstep.hf import export as files
from fstep.hf import internals, meta_model, overrides, pretrained, quantized, weights
from fstep.hf.config import Dtype, Rounding
from fstep.hf.pretrained import Pretrained
from fstep.kernels import matmul
from fstep.kernels.backends import true_fp32
from fstep.models.model import Model
from fstep.models.weights import spill
from fstep.storage import owned

Ids = Sequence[Sequence[int]]
_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_IN_NF4 = {"quantization_config": {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}}
_NOISE = 1e-5
"""What fp32 arithmetic alone moves an output by, in nats."""


def export(
    model: Model,
    params: Params,
    path: str | os.PathLike[str],
    *,
    dtype: Dtype = "source",
    merge: bool = False,
    stop_tokens: Iterable[int] = (),
    shard_size: str = "5GB",
    rounding: Rounding = "stochastic",
    seed: int = 0,
) -> None:
    """Write a transformers folder, or for an unmerged adapter a peft one, with the tokenizer, whole or not at all.

    A whole model is its base with the trained tensors replaced, so the base's files must still be there.
    On a mesh every rank calls it. The first one writes, and takes the weights a tensor at a time by way of the disk.

    Args:
        model: From `fstep.models.load`.
        params: The trained weights. Your own, such as a head's, go to `own_params.safetensors`.
        path: A new or empty folder, or an earlier export. Files that you added to it or changed are kept.
        dtype: "source" is that of the checkpoint that was loaded, and fp32 for an adapter.
        merge: Add an adapter into its base. A 4-bit base is merged as it was trained on: dequantized.
        stop_tokens: Ids at which generation stops, beside the tokenizer's EOS.
        shard_size: The largest file of a whole model's weights.
        rounding: How trained weights are rounded to 16 bits. "nearest" loses an update that is under half a step.
        seed: For the stochastic rounding, which gives the same bytes each time.

    Example:
        >>> model, params = fstep.testing.tiny_model()
        >>> fstep.models.export(model, params, "tuned", dtype="bf16")
        >>> from transformers import AutoModelForCausalLM
        >>> AutoModelForCausalLM.from_pretrained("tuned").dtype
        torch.bfloat16
    """
    path = Path(path)
    if path.exists() and any(path.iterdir()) and not (path / owned.LIST).is_file():
        raise InputError(f"{path} holds files that fstep did not export. Export to a new or empty folder.")
    if dtype not in ("source", *_DTYPES) or rounding not in ("stochastic", "nearest"):
        raise InputError("fstep.models.export: dtype is source, fp32, bf16 or fp16. rounding is stochastic or nearest.")
    source = model.pretrained
    reward = model.info.head == "reward"
    key = Key(seed).fold("export") if rounding == "stochastic" else None
    has_adapter = bool(model.meta_model.prefix)
    adapter_only = has_adapter and not merge
    if has_adapter:
        from fstep.hf import adapter_files, adapters  # peft takes seconds to import
    with owned.write_folder(path, model.ranks.group) as folder:
        keep = _keeper(model, params, folder)
        needed = adapter_files.saved_names(model.meta_model.module) if adapter_only else None
        module = _gather(model, params, keep, needed)
        if model.ranks.rank:
            return
        if not Path(source.base).is_dir() and source.files.commit is None and not adapter_only:
            raise InputError(f"The export starts from the files of {source.base}, which are gone. Put them back.")
        published_tokenizer = files.write_tokenizer(source, folder)
        trained_stops = [model.tokenizer.eos_token_id, *stop_tokens]
        stops = [] if reward else files.write_generation(source, module.generation_config, trained_stops, folder)
        attributes = _changed_attributes(source, module.config, stops)
        if adapter_only:
            rounded = functools.partial(files.rounded, dtype=_DTYPES.get(dtype, torch.float32), key=key)
            adapter_files.save(module, folder, source, rounded)
            options = adapter_files.loading_options(module, source) | (_IN_NF4 if loads_in_4_bits(model) else {})
            owned.describe(folder, options=options, attributes=attributes, qlora=is_quantized_by_us(model))
        else:
            module = adapters.merge(module, keep) if has_adapter else module
            meta = weights.build_on_meta(source, hasattr(module, "score"))
            target = _DTYPES.get(dtype) or (None if source.dtype == weights.usual_dtype(source) else source.dtype)
            trained = dict(module.named_parameters(remove_duplicate=False))
            files.write_weights(files.replaced(source, meta, trained, target, key), folder, shard_size)
            eos = source.tokenizer.eos_token_id
            new_eos = eos if published_tokenizer and published_tokenizer.eos_token_id != eos else None
            files.write_config(source, meta, module, target, new_eos, folder)
        files.drop_paths(folder)
        files.write_own_params(model.own_params(params), folder)
        changes = _changes(source, published_tokenizer, attributes)
        owned.describe(folder, loader=weights.auto_class(source, reward), own_code=source.trust, changes=changes)


def is_quantized_by_us(model: Model) -> bool:
    """Whether `model.quantize` made the base 4-bit, and not its makers."""
    formats = (weight.format for weight in model.frozen.values() if isinstance(weight, quantized.Quantized))
    return any(isinstance(format, quantized.FourBit) and not format.dtype for format in formats)


def loads_in_4_bits(model: Model) -> bool:
    """Whether transformers can quantize its base as fstep has. It takes no stack of experts, and only whole blocks."""
    shapes = (weight.shape for weight in model.frozen.values() if isinstance(weight, quantized.Quantized))
    block = quantized.FourBit().block
    return is_quantized_by_us(model) and all(len(shape) == 2 and shape[1] % block == 0 for shape in shapes)


def _changed_attributes(source: Pretrained, config: Any, stops: list[int]) -> dict[str, Any]:
    """What was set on the model once it was built, by dotted name. `config` is the model's."""
    attributes: dict[str, Any] = {"generation_config.eos_token_id": stops} if stops else {}
    pad = getattr(config.get_text_config(), "pad_token_id", None)
    if pad != getattr(source.config.get_text_config(), "pad_token_id", None):
        attributes["config.pad_token_id"] = pad
        if text_key := overrides.text_key(config):
            attributes[f"config.{text_key}.pad_token_id"] = pad
    return attributes


def _changes(source: Pretrained, published_tokenizer: Any, attributes: dict[str, Any]) -> list[str]:
    """Name all but the weights in which the export differs from its base."""
    changes = [f"{name} in the config" for name in dict.fromkeys(key for keys in source.overrides for key in keys)]
    if "config.pad_token_id" in attributes:
        changes.append(f"the pad token, {attributes['config.pad_token_id']}, which a score skips at the end of a text")
    if stops := attributes.get("generation_config.eos_token_id"):
        changes.append(f"the stop tokens, {stops}")
    if source.new_tokens:
        changes.append(f"{len(source.new_tokens)} new token(s)")
    if published_tokenizer and published_tokenizer.chat_template != source.tokenizer.chat_template:
        changes.append("the chat template")
    if published_tokenizer and published_tokenizer.eos_token != source.tokenizer.eos_token:
        changes.append("the tokenizer's EOS")
    return changes


def wider_dtypes(model: Model, dtype: Dtype, merge: bool) -> list[Dtype]:
    """The dtypes that round a weight less than `dtype` does for this model, the narrowest first."""
    source = model.pretrained
    if dtype == "source" and model.meta_model.prefix and not merge:
        return []
    current = _DTYPES.get(dtype) or source.dtype or weights.usual_dtype(source)
    by_precision: list[Dtype] = ["bf16", "fp16", "fp32"]
    return [name for name in by_precision if torch.finfo(_DTYPES[name]).eps < torch.finfo(current).eps]


def _keeper(model: Model, params: Params, folder: Path) -> weights.Keep:
    """What is gathered, restored or merged goes by way of the disk, unless the model is small and not split."""
    held = model.weights(params).values()
    size = 4 * sum(weight.shape.numel() for weight in held)
    if any(map(_is_split, held)) or size >= device_memory(torch.device("cpu")) / 8:
        return functools.partial(spill, folder=folder)
    return lambda weight: weight


def _is_split(weight: Tensor | quantized.Quantized) -> bool:
    return any(type(part) not in (Tensor, torch.nn.Parameter) for part in quantized.stored(weight))


def _gather(model: Model, params: Params, keep: weights.Keep, needed: set[str] | None) -> Any:
    """On the first rank, an ordinary module with the `needed` weights, or with all. Every rank must call it."""
    meta = model.meta_model
    gathered = {}
    failure = None
    for name, weight in model.weights(params).items():
        if needed is not None and name not in needed:
            gathered[name] = torch.empty(weight.shape, device="meta")
            continue
        parts = [model.ranks.whole(part.detach()) for part in quantized.stored(weight)]
        if model.ranks.rank or failure:
            continue
        try:
            gathered[name] = _kept(weight, parts, keep, has_adapter=bool(meta.prefix))
        except OSError as error:  # the other ranks are still gathering
            failure = error
    if failure:
        raise failure
    towers = {**meta.towers, **{name: param.detach().cpu() for name, param in model.tower_params(params).items()}}
    return attrs.evolve(meta, towers=towers).filled(gathered).eval() if model.ranks.rank == 0 else None


def _kept(weight: Tensor | quantized.Quantized, parts: list[Tensor], keep: weights.Keep, has_adapter: bool) -> Tensor:
    """A weight as the export holds it until it is written. `parts` are its tensors, each of them whole."""
    if isinstance(weight, quantized.Quantized):
        if len(weight.shape) < 3:
            return keep(attrs.evolve(weight, codes=parts[0], scales=parts[1]).restore(torch.float32).cpu())
        codes, scales = (keep(part.cpu()) if _is_split(weight) or not part.is_cpu else part for part in parts)
        return attrs.evolve(weight, codes=codes, scales=scales).defer(torch.float32)
    (whole,) = parts
    # A weight that the model holds anyway stays where it is, unless peft is to work on it.
    stays = not _is_split(weight) and (whole.is_cpu or not has_adapter)
    return whole if stays else keep(whole.cpu())


class Loader(NamedTuple):
    """What loads an export: `library.name.from_pretrained(path, **options)`."""

    library: str
    name: str
    options: dict[str, Any]


def loader(path: Path, reward: bool) -> Loader:
    description = owned.description(path)
    name = description.get("loader") or f"AutoModelFor{'SequenceClassification' if reward else 'CausalLM'}"
    own_code = {"trust_remote_code": True} if any(path.glob("*.py")) and description.get("own_code", True) else {}
    if not (path / pretrained.ADAPTER_CONFIG).is_file():
        return Loader("transformers", name, own_code)
    # peft finds a multimodal class from the adapter's own config. The base's config would give a score two labels.
    name = name.replace("Auto", "AutoPeft") if name.endswith(("CausalLM", "Classification")) else "AutoPeftModel"
    labels = {"num_labels": 1} if reward else {}
    return Loader("peft", name, labels | description.get("options", {}) | own_code)


def loading_code(path: Path, reward: bool, shown_path: str) -> str:
    """The Python code that loads the export as `model`. An adapter's also repeats what the run changed in its base."""
    library, name, options = loader(path, reward)
    arguments = [json.dumps(shown_path, ensure_ascii=False), *(f"{key}={value!r}" for key, value in options.items())]
    lines = [f"from {library} import {name}", f"model = {name}.from_pretrained({', '.join(arguments)})"]
    lines += [f"model.{key} = {value!r}" for key, value in owned.description(path).get("attributes", {}).items()]
    return "\n".join(lines)


def _load(path: Path, reward: bool, trust: bool, dtype: torch.dtype) -> Any:
    """Do what `loading_code` does, in `dtype`."""
    library, name, options = loader(path, reward)
    auto = internals.required(f"{library}:{name}", "Checking an export")
    options["trust_remote_code"] = trust and options.get("trust_remote_code", False)  # None would ask the user
    with meta_model.BUILDING:
        module = auto.from_pretrained(str(path), dtype=dtype, **options).eval()
    for key, value in owned.description(path).get("attributes", {}).items():
        *owners, attribute = key.split(".")
        setattr(functools.reduce(getattr, owners, module), attribute, value)
    return module


@torch.no_grad()
@true_fp32()
def outputs(model: Model, params: Params, sequences: Ids) -> Tensor:
    """Each token's log-probability, or each sequence's score. On a mesh, every rank calls it.

    A model that was loaded for pictures also reads a conversation about one.
    """
    rows = [Tokens(ids, [1] * len(ids)) for ids in sequences]
    if vision := model.capabilities.vision:
        sample = vision.processor.sample
        end = sample.media[-1].end
        rows.append(attrs.evolve(sample, weights=[0] * end + [1] * (len(sample) - end)))
    in_fp32 = attrs.evolve(model.execution, precision="fp32", compile=False, matmul=matmul.fastest(model.width))
    with model.execution.replaced_by(in_fp32):
        prediction = model(params, model.batch(Example((tokens,)) for tokens in rows))
        return (prediction.logits().flatten() if model.info.head == "reward" else prediction.logprobs()).double().cpu()


@torch.no_grad()
@true_fp32()
def outputs_of_export(
    path: Path, reward: bool, sequences: Ids, trust: bool, sample: Tokens | None, dtype: torch.dtype = torch.float32
) -> Tensor:
    """`outputs`, by plain transformers or peft. The export's own processor makes the conversation `sample` again."""
    module = _load(path, reward, trust, dtype)
    calls = [({"input_ids": torch.tensor([ids])}, len(ids) - 1) for ids in sequences]
    if sample:
        processor = open_processor(str(path), trust_remote_code=trust)
        images = [drawn().open()] * len(sample.media)
        inputs = model_inputs(processor, sample_text(processor, len(images)), images)
        calls.append((inputs, len(sample) - sample.media[-1].end))
    rows = []
    for inputs, count in calls:
        with _FasterLinear():
            logits = module(**inputs, use_cache=False).logits[0].float()
        targets = inputs["input_ids"][0, -count:, None]
        rows.append(logits if reward else logits[-count - 1 : -1].log_softmax(-1).gather(1, targets).flatten())
    return torch.cat(rows).double()


class _FasterLinear(TorchFunctionMode):
    """Multiplies a plain model's fp32 matrices by this CPU's faster library, which can halve the time of a check."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.nn.functional.linear and not kwargs:
            x, weight, *bias = args
            if x.dtype == torch.float32 and weight.ndim == 2 and matmul.fastest(weight.shape[1]) == "onednn":
                product = matmul.of("onednn")(x.reshape(-1, x.shape[-1]), weight.T).view(*x.shape[:-1], len(weight))
                return product + bias[0] if bias and bias[0] is not None else product
        return func(*args, **kwargs or {})


@attrs.frozen
class Comparison:
    """How an export's outputs compare with the trained model's. The distances are root mean squares."""

    outputs: int
    distance: float
    """From the trained model to the export."""
    change: float | None
    """From the starting model to the trained one, where that is known."""
    kept: float | None
    """None where there is no change to keep."""


def compare(start: Tensor | None, trained: Tensor, exported: Tensor) -> Comparison:
    distance = _rms(exported - trained)
    if start is None or start.shape != trained.shape:  # a stored one may be of other sequences
        return Comparison(len(trained), distance, None, None)
    change = trained - start
    kept = float((exported - start).dot(change) / change.dot(change)) if _rms(change) > _NOISE else None
    return Comparison(len(trained), distance, _rms(change), kept)


def _rms(values: Tensor) -> float:
    return float(values.square().mean().sqrt())
