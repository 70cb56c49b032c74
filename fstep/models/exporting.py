"""Writing trained weights as a folder that plain transformers, or peft, loads."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

from fstep import atomic
from fstep.errors import InputError
from fstep.models.config import Dtype
from fstep.models.model import Model
from fstep.models.quantized import Quantized
from fstep.state import Params

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def export(
    model: Model,
    params: Params,
    path: str | os.PathLike[str],
    *,
    dtype: Dtype = "source",
    merge: bool = False,
    stop_tokens: Iterable[int] = (),
) -> None:
    """Write a transformers folder, or for an unmerged adapter a peft one, with the tokenizer, whole or not at all.

    The "source" dtype is that of the checkpoint that was loaded, and fp32 for an adapter. A 4-bit base is merged as
    it was trained on: dequantized. Generation stops at the tokenizer's EOS and at `stop_tokens`.
    """
    path = Path(path)
    if path.exists() and any(path.iterdir()) and not (path / _MARK).is_file():
        raise InputError(f"{path} holds files that fstep did not export. Export to a new or empty folder.")
    adapted = bool(model._skeleton.prefix)
    adapter_only = adapted and not merge
    stored = _DTYPES.get(dtype) or (torch.float32 if adapter_only else model._source.dtype or model._source.dtypes()[0])
    weights = {}
    for name, weight in {**model._frozen, **params}.items():
        if isinstance(weight, Quantized):
            weights[name] = (
                torch.empty(weight.shape, device="meta") if adapter_only else weight.restore(torch.float32).cpu()
            )
        else:
            # Merging writes to the base in place, in fp32.
            weights[name] = weight.detach().to("cpu", torch.float32 if adapted and merge else stored, copy=merge)
    module = model._skeleton.filled(weights).eval()
    with atomic.write_folder(path) as folder:
        if adapter_only:
            module.save_pretrained(folder, save_embedding_layers=False)
            (folder / "README.md").unlink(missing_ok=True)  # peft's model card is a blank form
        else:
            if adapted:
                from fstep.models import adapters  # peft takes seconds to import

                module = adapters.merge(module).to(stored)
            module.config.dtype = stored
        if not model._reward:
            _stop_at(module.generation_config, [model.tokenizer.eos_token_id, *stop_tokens])
            if adapter_only:
                module.generation_config.save_pretrained(folder)
        if not adapter_only:
            module.save_pretrained(folder)
        model.tokenizer.save_pretrained(folder)
        (folder / _MARK).write_text('{"format": 1}\n')


_MARK = "fstep.json"


def _stop_at(generation: Any, tokens: list[int | None]) -> None:
    known = generation.eos_token_id
    stops = [t for t in dict.fromkeys([*tokens, *(known if isinstance(known, list) else [known])]) if t is not None]
    generation.eos_token_id = stops[0] if len(stops) == 1 else stops or None
    try:
        generation.validate(strict=True)
    except ValueError:  # published configs often set a temperature without sampling, which transformers will not save
        generation.do_sample = True
