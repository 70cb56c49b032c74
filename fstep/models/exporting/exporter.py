"""Writing trained weights as a folder that plain transformers, or peft, loads."""

import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import attrs
import torch
from torch import Tensor

from fstep.core.state import Params
from fstep.models import quantized
from fstep.models.config import Dtype
from fstep.models.model import Model
from fstep.models.placement import spill
from fstep.models.quantized import Quantized
from fstep.storage import owned
from fstep.validation.errors import InputError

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
) -> None:
    """Write a transformers folder, or for an unmerged adapter a peft one, with the tokenizer, whole or not at all.

    On a mesh every rank calls it. The first one writes, and takes the weights a tensor at a time by way of the disk.

    Args:
        model: From `fstep.models.load`.
        params: The trained weights.
        path: A new or empty folder, or an earlier export. Files that you added to it or changed are kept.
        dtype: "source" is that of the checkpoint that was loaded, and fp32 for an adapter.
        merge: Add an adapter into its base. A 4-bit base is merged as it was trained on: dequantized.
        stop_tokens: Ids at which generation stops, beside the tokenizer's EOS.
        shard_size: The largest file of a whole model's weights.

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
    adapted = bool(model.meta_model.prefix)
    adapter_only = adapted and not merge
    stored = _DTYPES.get(dtype) or (
        torch.float32 if adapter_only else model.pretrained.dtype or model.pretrained.dtypes()[0]
    )
    ranks, split = model.ranks, model.placement.sharded or model.placement.splits_blocks
    with owned.write_folder(path, ranks.rank == 0, ranks.all_gather_json) as folder:

        def keep(weight: Tensor) -> Tensor:
            return spill(weight, folder) if split else weight

        weights, refused = {}, None
        for name, weight in model.weights(params).items():
            if adapter_only and name not in params and not _is_adapters(name):
                weights[name] = torch.empty(weight.shape, device="meta")
                continue
            whole, *scales = (ranks.whole(part.detach()) for part in quantized.stored(weight))
            if ranks.rank == 0 and not refused:
                if isinstance(weight, Quantized):
                    whole = attrs.evolve(weight, codes=whole, scales=scales[0]).restore(torch.float32)
                try:
                    weights[name] = keep(whole.to("cpu", torch.float32 if adapted and merge else stored))
                except OSError as error:  # the other ranks are still gathering
                    refused = error
        if refused:
            raise refused
        if ranks.rank == 0:
            module = model.meta_model.filled(weights).eval()
            del weights
            if adapted and merge:
                module = _merged(module, stored, keep)
            _write(model, module, folder, stored, adapter_only, stop_tokens, shard_size)


def _is_adapters(name: str) -> bool:
    """Such a weight is exported even if model.freeze held it."""
    return any(part in name for part in (".lora_", ".modules_to_save.", ".trainable_tokens_"))


def _merged(module: Any, dtype: torch.dtype, keep: Callable[[Tensor], Tensor]) -> Any:
    from fstep.models.loading import adapters  # peft takes seconds to import

    module = adapters.merge(module, keep)
    for parameter in module.parameters():
        parameter.data = parameter.data if parameter.dtype == dtype else keep(parameter.data.to(dtype))
    return module


def _write(
    model: Model, module: Any, folder: Path, dtype: torch.dtype, adapter: bool, stops: Iterable[int], shard_size: str
) -> None:
    if model.info.head != "reward":
        _stop_at(module.generation_config, [model.tokenizer.eos_token_id, *stops])
        module.generation_config.save_pretrained(folder)
    if adapter:
        module.peft_config["default"].revision = model.pretrained.files.commit
        module.save_pretrained(folder, save_embedding_layers=False)
        (folder / "README.md").unlink(missing_ok=True)  # peft's model card is a blank form
    else:
        module.config.dtype = dtype
        module.save_pretrained(folder, max_shard_size=shard_size)
    model.tokenizer.save_pretrained(folder)


def _stop_at(generation: Any, tokens: list[int | None]) -> None:
    known = generation.eos_token_id
    stops = [t for t in dict.fromkeys([*tokens, *(known if isinstance(known, list) else [known])]) if t is not None]
    generation.eos_token_id = stops[0] if len(stops) == 1 else stops or None
    try:
        generation.validate(strict=True)
    except ValueError:  # published configs often set a temperature without sampling, which transformers will not save
        generation.do_sample = True
