"""Each kernel against its reference, gradients too, on the shapes of published models."""

import inspect
import warnings
from collections.abc import Iterator
from typing import Any

import torch

from fstep.kernels import (
    attention,
    choice,
    chunk_attention,
    decoding,
    delta_rule,
    dropout,
    elementwise,
    grouped,
    head,
    linear,
)
from proving.jobs import Result, verdict

_HEADS = {
    "Qwen3": attention.Sizes(16, 8, 128, 128),
    "gpt-oss": attention.Sizes(64, 8, 64, 64, windowed=True, sinks=True),
    "Gemma 2": attention.Sizes(8, 4, 256, 256, windowed=True, capped=True),
    "latent heads": attention.Sizes(4, 4, 192, 128),
    "Phi-3": attention.Sizes(4, 4, 96, 96),
}


def cases(part: str, simulated: bool) -> Iterator[tuple[str, choice.Op, Any]]:
    """`part` is a name in `_HEADS`, "head" or "layer"."""
    if part in _HEADS:
        sizes = _HEADS[part]
        sizes = sizes._replace(heads=min(2, sizes.heads // sizes.key_heads), key_heads=1) if simulated else sizes
        yield from (
            (part, op, sizes) for op in (attention.ATTENTION, chunk_attention.CHUNK_ATTENTION, decoding.DECODING)
        )
    elif part == "head":
        for name, op in (("SFT", head.CROSS_ENTROPY), ("DPO", head.LOGPROBS), ("GRPO", head.POLICY)):
            yield name, op, head.Sizes(False, False, False)
            yield f"{name}, with a bias, a scale and a cap", op, head.Sizes(True, True, True)
    else:
        yield from ((f"width {width}", elementwise.NORM, width) for width in (128, 2048))
        yield "whole heads", elementwise.ROTARY, elementwise.RotarySizes(16, 8, 128, 128)
        yield "a quarter of each head", elementwise.ROTARY, elementwise.RotarySizes(8, 2, 256, 64)
        yield from ((name, elementwise.GATE, elementwise.GateSizes(name, 6144)) for name in elementwise.ACTIVATIONS)
        yield from ((name, linear.LINEAR, name == "LoRA") for name in ("plain", "LoRA"))
        yield "adapted", grouped.GROUPED, True
        yield "keyed", dropout.DROPOUT, None
        from transformers.models.qwen3_next.modeling_qwen3_next import torch_chunk_gated_delta_rule as own

        sizes = delta_rule.Sizes(inspect.unwrap(own), 2, 32, 32, True, False)  # type: ignore[assignment]
        yield "gated", delta_rule.DELTA_RULE, sizes


def check(part: str, simulated: bool) -> Iterator[Result]:
    """A library that is absent, or that refuses this GPU, is no failure. An unused kernel of fstep's own is one."""
    for name, op, sizes in cases(part, simulated):
        shapes = choice.Shapes(torch.device("cuda", 0), torch.bfloat16, sizes)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            choice.choose(op, shapes)
        chosen, said = choice.CHOICES[op, shapes], [str(w.message) for w in caught if w.filename == choice.__file__]
        first = next(candidate.name for candidate in op.candidates if candidate.applies(shapes))
        wrong = any("off the reference" in line for line in said) or (
            first != chosen.name and first not in ("liger", "fla")
        )
        status = "skipped" if chosen.name == choice.REFERENCE and not wrong else verdict(not wrong)
        found = {"name": f"{op.name}, {name}", "status": status, "kernel": chosen.name, "error": chosen.error}
        yield found | ({"why": " ".join(said)} if said else {})
