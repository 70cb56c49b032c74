"""TRL's side of each work, through the benchmark's own peer."""

import importlib.util
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import peer
import torch
from torch import Tensor
from transformers import AttentionInterface

from proving.jobs import Result
from proving.speed import TIMED, WARM, summary


def _torch_flash(
    module: Any, q: Tensor, k: Tensor, v: Tensor, mask: None, scaling: float, **packing: Any
) -> tuple[Tensor, None]:
    """Run the FlashAttention that torch ships, on packed rows or on rows that are padded at their ends.

    transformers reaches FlashAttention only through the flash-attn package, which many images lack.
    """
    rows, _, length, _ = q.shape
    starts = packing.get("cu_seq_lens_q")
    if starts is None:
        starts = torch.arange(0, rows * length + 1, length, dtype=torch.int32, device=q.device)
    longest = packing.get("max_length_q", length)
    q, k, v = (x.bfloat16().transpose(1, 2).flatten(0, 1) for x in (q, k, v))
    flash = torch.ops.aten._flash_attention_forward
    output = flash(q, k, v, starts, starts, longest, longest, 0.0, True, False, scale=scaling)[0]
    return output.unflatten(0, (rows, length)), None


def _flash_attention() -> str:
    """The name of the newest FlashAttention that transformers can use here."""
    for module, name in (("flash_attn_interface", "flash_attention_3"), ("flash_attn", "flash_attention_2")):
        if importlib.util.find_spec(module):
            return name
    AttentionInterface.register("torch_varlen", _torch_flash)
    return "torch_varlen"


def timed(folder: Path, name: str, settings: dict[str, Any]) -> Iterator[Result]:
    job = json.loads((folder / name / "work.json").read_text())
    (output := folder / name / f"trl-{len(list((folder / name).iterdir()))}").mkdir()
    job["config"] |= {"output": str(output), "train": job["config"]["train"] | {"steps": WARM + TIMED}}
    job["rows"] = job["rows"][: (WARM + TIMED) * job["config"]["train"]["batch_size"]]
    if settings.pop("flash", False):
        settings["attn_implementation"] = _flash_attention()
    peer.train(job | {"settings": settings | {"disable_tqdm": True}, "samples": str(folder / name / "samples.jsonl")})
    yield {"work": name, **summary([json.loads(line) for line in (output / "metrics.jsonl").read_text().splitlines()])}
