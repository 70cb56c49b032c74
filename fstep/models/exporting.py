"""Writing trained weights as a folder that plain transformers, or peft, loads."""

import functools
import importlib
import os
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import attrs
import torch
from torch import Tensor

from fstep.core.ranks import device_memory
from fstep.core.rng import Key
from fstep.core.state import Params
from fstep.data.example import Example, Tokens
from fstep.data.pictures import drawn
from fstep.data.processor import model_inputs, open_processor, sample_text
from fstep.errors import InputError
from fstep.hf import export as files
from fstep.hf import export as own_params
from fstep.hf import export as tensors
from fstep.hf import meta_model, quantized, weights
from fstep.hf.config import Dtype, Rounding
from fstep.hf.export import rounded
from fstep.hf.pretrained import Pretrained
from fstep.hf.quantized import Quantized
from fstep.kernels.backends import true_fp32
from fstep.models.model import Model
from fstep.models.weights import spill
from fstep.storage import owned

Keep = Callable[[Tensor], Tensor]
_HOST = torch.device("cpu")
_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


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
    source, ranks, reward = model.pretrained, model.ranks, model.info.head == "reward"
    key, adapter_only = (
        Key(seed).fold("export") if rounding == "stochastic" else None,
        model.meta_model.prefix and not merge,
    )
    with owned.write_folder(path, ranks.group) as folder:
        # What is gathered, restored or merged goes by way of the disk, unless the model is small.
        size = 4 * sum(weight.shape.numel() for weight in model.weights(params).values())
        roomy = not (model.placement.sharded or model.placement.splits_blocks) and size < device_memory(_HOST) / 8
        keep: Keep = (lambda weight: weight) if roomy else functools.partial(spill, folder=folder)
        module = _filled(model, params, keep, bool(adapter_only))
        if ranks.rank:
            return
        if not Path(source.base).is_dir() and source.files.commit is None and not adapter_only:
            raise InputError(f"The export starts from the files of {source.base}, which are gone. Put them back.")
        published = files.write_tokenizer(source, folder)
        if not reward:
            files.write_generation(
                source, module.generation_config, [model.tokenizer.eos_token_id, *stop_tokens], folder
            )
        if adapter_only:
            _adapters().save(module, folder, source, lambda n, w: rounded(n, w, _DTYPES.get(dtype, torch.float32), key))
        else:
            from fstep.hf import adapters

            module = adapters.merge(module, keep) if model.meta_model.prefix else module
            _write_whole(source, module, _DTYPES.get(dtype), key, shard_size, published, folder)
        own_params.own_params_write(model.own_params(params), folder)
        owned.describe(folder, loader=weights.auto_class(source, reward), own_code=source.trust)


def _write_whole(
    source: Pretrained,
    module: Any,
    dtype: torch.dtype | None,
    key: Key | None,
    shard_size: str,
    published: Any,
    folder: Path,
) -> None:
    """`published` is the tokenizer as the base has it."""
    hollow, usual = weights.hollow_model(source, hasattr(module, "score")), weights.usual_dtype(source)
    dtype = dtype or (None if source.dtype == usual else source.dtype)
    trained = dict(module.named_parameters(remove_duplicate=False))
    tensors.write(tensors.replaced(source, hollow, trained, dtype, key), folder, shard_size)
    eos = source.tokenizer.eos_token_id
    files.write_config(
        source, hollow, module, dtype, eos if published and published.eos_token_id != eos else None, folder
    )


def _filled(model: Model, params: Params, keep: Keep, adapter_only: bool) -> Any:
    """On the first rank, an ordinary module with the weights that the export needs. Every rank must call it."""
    meta, ranks, found, refused = model.meta_model, model.ranks, {}, None
    needed = _adapters().held(meta.module) if adapter_only else None
    for name, weight in model.weights(params).items():
        if needed is not None and name not in needed:
            found[name] = torch.empty(weight.shape, device="meta")
            continue
        whole, *scales = (ranks.whole(part.detach()) for part in quantized.stored(weight))
        if ranks.rank == 0 and not refused:
            if isinstance(weight, Quantized):
                whole = attrs.evolve(weight, codes=whole, scales=scales[0]).restore(torch.float32)
            try:  # a weight that the model holds anyway stays where it is, unless peft is to work on it
                held = type(weight) in (Tensor, torch.nn.Parameter) and (whole.is_cpu or not meta.prefix)
                found[name] = whole if held else keep(whole.cpu())
            except OSError as error:  # the other ranks are still gathering
                refused = error
    if refused:
        raise refused
    towers = {**meta.towers, **{name: param.detach().cpu() for name, param in model.tower_params(params).items()}}
    return attrs.evolve(meta, towers=towers).filled(found).eval() if ranks.rank == 0 else None


def _adapters() -> Any:
    return importlib.import_module("fstep.hf.adapter_files")  # peft takes seconds to import


# How much of what training changed an export keeps, as plain transformers or peft runs it.
#
# Training moves the log-probabilities of a few sequences from `start` to `trained`. The share kept is the export's own
# move, projected on that one. Everything runs in fp32, since the noise of bf16 arithmetic would hide a small change.


Ids = Sequence[Sequence[int]]
_NOISE = 1e-5
"""What fp32 arithmetic alone moves an output by, in nats."""


class Loader(NamedTuple):
    """What loads an export: `library.name.from_pretrained(path, **options)`."""

    library: str
    name: str
    options: dict[str, Any]


@attrs.frozen
class Comparison:
    """The distances are root mean squares."""

    outputs: int
    distance: float
    """From the trained model to the export."""
    change: float | None
    """From the starting model to the trained one, where that is known."""
    kept: float | None
    """None where there is no change to keep."""


@torch.no_grad()
@true_fp32()
def outputs(model: Model, params: Params, sequences: Ids) -> Tensor:
    """Each token's log-probability, or each sequence's score. On a mesh, every rank calls it.

    A model that was loaded for pictures also reads a conversation about one.
    """
    read = [Tokens(ids, [1] * len(ids)) for ids in sequences]
    if vision := model.capabilities.vision:
        count = _after_pictures(sample := vision.processor.sample)
        read.append(attrs.evolve(sample, weights=[0] * (len(sample) - count) + [1] * count))
    with model.execution.replaced_by(attrs.evolve(model.execution, precision="fp32", compile=False)):
        prediction = model(params, model.batch(Example((tokens,)) for tokens in read))
        return (prediction.logits().flatten() if model.info.head == "reward" else prediction.logprobs()).double().cpu()


def _after_pictures(sample: Tokens) -> int:
    return len(sample) - sample.media[-1].end


@torch.no_grad()
@true_fp32()
def outputs_of_export(path: Path, reward: bool, sequences: Ids, trust: bool, sample: Tokens | None = None) -> Tensor:
    """`sample` is that conversation. The export's own processor makes its tokens and pixels again."""
    library, name, options = loader(path, reward)
    kind = getattr(importlib.import_module(library), name)
    with meta_model.BUILDING:
        module = kind.from_pretrained(str(path), dtype=torch.float32, trust_remote_code=trust, **options).eval()
    rows = []
    given = [({"input_ids": torch.tensor([ids])}, len(ids) - 1) for ids in sequences]
    if sample:
        processor, images = open_processor(str(path), trust_remote_code=trust), [drawn().open()] * len(sample.media)
        shown = model_inputs(processor, sample_text(processor, len(images)), images)
        given.append((shown, _after_pictures(sample)))
    for inputs, count in given:
        logits, targets = module(**inputs, use_cache=False).logits[0].float(), inputs["input_ids"][0, -count:, None]
        rows.append(logits if reward else logits[-count - 1 : -1].log_softmax(-1).gather(1, targets).flatten())
    return torch.cat(rows).double()


def compare(start: Tensor | None, trained: Tensor, exported: Tensor) -> Comparison:
    distance = _size(exported - trained)
    if start is None or start.shape != trained.shape:  # a stored one may be of other sequences
        return Comparison(len(trained), distance, None, None)
    change = trained - start
    kept = float((exported - start).dot(change) / change.dot(change)) if _size(change) > _NOISE else None
    return Comparison(len(trained), distance, _size(change), kept)


def loader(path: Path, reward: bool) -> Loader:
    name: Any = owned.description(path).get("loader")
    name = name or f"AutoModelFor{'SequenceClassification' if reward else 'CausalLM'}"
    if not (path / "adapter_config.json").is_file():
        return Loader("transformers", name, {})
    # peft finds a multimodal class from the adapter's own config. The base's config would give a score two labels.
    name = name.replace("Auto", "AutoPeft") if name.endswith(("CausalLM", "Classification")) else "AutoPeftModel"
    return Loader("peft", name, {"num_labels": 1} if reward else {})


def _size(values: Tensor) -> float:
    return float(values.square().mean().sqrt())
