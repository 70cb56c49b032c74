"""An H100's time and memory for Qwen3-8B's shape, estimated from the operations of a real step on the simulated device.

Every length is cut 32-fold, so bytes are scaled back by 32^2 and FLOPs by 32^3. One and two layers are traced, and the
difference stands for each of the others. An operation costs its bytes at 3 TB/s or its FLOPs at 750 TFLOP/s, whichever
is longer. Attention's own FLOPs and the gaps between launches are left out.
"""

import random
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch

import fstep
from fstep.data import Example, Tokens
from fstep.gpu_check import models
from fstep.gpu_check.check import Result, verdict
from fstep.models import LoraConfig, heads
from tests.simulator.trace import NOW, Trace, tracing

_CUT, _BANDWIDTH, _RATE = 32, 3e12, 750e12
_SHAPE = models.SHAPES["qwen3-8b"]
_SMALL = {key: _SHAPE[key] // _CUT for key in ("hidden_size", "intermediate_size", "vocab_size")}
_SMALL |= {"num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 16}
_LORA = LoraConfig(rank=1)  # which stands for 32


def traced(name: str) -> Iterator[Result]:
    torch.ops.simulated.set_fill(0)  # only one program of each kernel runs, and the rest of its output must be finite
    draw = random.Random(0)
    rows = [Example((Tokens(draw.choices(range(3, 300), k=65), [1] * 65),), index) for index in range(8)]
    if name == "shared prompt":
        stem = draw.choices(range(3, 300), k=2048 // _CUT)
        rows = [Example((Tokens([*stem, 300 + n, 5, 6], [0] * len(stem) + [1] * 3),), n) for n in range(200)]
        # Unshared, the rows do not fit at once: the default budget holds eight of them.
        apart = [Example((Tokens([300 + n, *stem, 5, 6], [0] * len(stem) + [1] * 3),), n) for n in range(8)]
        shared, unshared = (_step(each, lora=_LORA)[0]["gb"] for each in (rows, apart))
        ratio = shared / (len(stem) + 2 * len(rows)) / (unshared / (8 * (len(stem) + 2)))
        found = {"gb_shared": shared, "gb_for_8_unshared": unshared, "for_each_budgeted_token": ratio}
        yield {"name": "200 rows after a prompt of 2,048 tokens", "status": verdict(ratio < 1.05), **found}
        return
    gradient, update = _step(rows, lora=_LORA if name == "LoRA" else None)
    whole, times = gradient + update, ("matmuls", "thin_matmuls", "casts", "rest")
    total = sum(gradient[key] for key in times)
    yield {
        "name": f"{name}, 16,384 tokens",
        **{f"{key}_ms": gradient[key] for key in times},
        "update_ms": sum(update[key] for key in times),
        "matmuls": (gradient["matmuls"] + gradient["thin_matmuls"]) / total,
        "without_the_thin_ones": gradient["matmuls"] / total,
        "with_the_update": (whole["matmuls"] + whole["thin_matmuls"]) / sum(whole[key] for key in times),
        "launches": round(whole["launches"]),
        "gb_beyond_the_state": gradient["gb"],
        "profile": [
            {"kernel": key[1:], "share": ms / total, "launches": round(gradient[f"#{key[1:]}"])}
            for key, ms in gradient.most_common()
            if key.startswith("@")
        ][:30],
    }
    if name == "LoRA":
        dropped = _step(rows, lora=LoraConfig(rank=1, dropout=0.05))[0]
        yield {"name": "LoRA's dropout", "added_time": sum(dropped[key] for key in times) / total - 1}


def _step(examples: list[Example], **options: Any) -> list[Any]:
    """The costs of the gradient and of the update, for all the layers."""
    found = []
    for layers in (1, 2):
        with tempfile.TemporaryDirectory() as folder:
            base = models.save(_SHAPE | _SMALL | {"num_hidden_layers": layers}, Path(folder))
            model, params = fstep.models.load(base, device="cuda", microbatch_tokens=10**6, **options)
        state, batches = fstep.init(params, fstep.optim.AdamW(1e-5), clip_norm=1e-9), model.microbatches(examples)
        with (
            mock.patch.dict(heads.CHUNK_LOGITS, cuda=heads.CHUNK_LOGITS["cuda"] // _CUT**2),
            mock.patch.object(NOW, "counts_only", True),
        ):
            with tracing() as first:
                gradient = fstep.accumulate(fstep.objectives.sft(model)).gradient(state, batches)
            with tracing() as second:
                assert fstep.apply(state, gradient, donate=True).updates == 1
        found.append((_cost(first), _cost(second)))
    more = _SHAPE["num_hidden_layers"] - 1
    return [Counter({key: a[key] + more * (b[key] - a[key]) for key in b}) for a, b in zip(*found, strict=True)]


def _cost(trace: Trace) -> Any:
    """Milliseconds by kind and, after an "@", by operation. After a "#" are each operation's launches."""
    cost: Any = Counter({"launches": len(trace.launches), "gb": trace.peak * _CUT**2 / 1e9})
    for launch in trace.launches:
        moving, computing = 1e3 * launch.bytes * _CUT**2 / _BANDWIDTH, 1e3 * launch.flops * _CUT**3 / _RATE
        kind = "casts" if launch.name == "cast" else "rest"
        if computing:  # an adapter's are thin, and wait on memory
            kind = "matmuls" if computing > moving else "thin_matmuls"
        cost.update({kind: max(moving, computing), f"@{launch.name}": max(moving, computing), f"#{launch.name}": 1})
    return cost
