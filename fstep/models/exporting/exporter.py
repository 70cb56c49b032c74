"""Writing trained weights as a folder that plain transformers, or peft, loads."""

import functools
import importlib
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import attrs
import torch
from torch import Tensor

from fstep.core.ranks import device_memory
from fstep.core.rng import Key
from fstep.core.state import Params
from fstep.models import quantized
from fstep.models.config import Dtype, Rounding
from fstep.models.exporting import files, own_params, tensors
from fstep.models.exporting.rounding import rounded
from fstep.models.loading import weights
from fstep.models.loading.pretrained import Pretrained
from fstep.models.model import Model
from fstep.models.placement import spill
from fstep.models.quantized import Quantized
from fstep.storage import owned
from fstep.validation.errors import InputError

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
    with owned.write_folder(path, ranks.rank == 0, ranks.all_gather_json) as folder:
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
            module = _adapters().merge(module, keep) if model.meta_model.prefix else module
            _write_whole(source, module, _DTYPES.get(dtype), key, shard_size, published, folder)
        own_params.write(model.own_params(params), folder)
        owned.describe(
            folder, loader=weights.auto_class(source, reward, exported=not adapter_only), own_code=source.trust
        )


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
    return importlib.import_module("fstep.models.loading.adapters")  # peft takes seconds to import
