"""Each kernel against its reference, gradients too, on the shapes of published models."""

import inspect
import warnings
from collections.abc import Iterator
from typing import Any

import torch

from fstep.gpu_check.check import Result, verdict
from fstep.hf import internals
from fstep.kernels import attention, choice, decoding, elementwise, fp8, grouped, head, linear, recurrence, rounding
from fstep.kernels.chunk_attention import CHUNK_ATTENTION
from fstep.kernels.decoding import RESUMED_ATTENTION
from fstep.kernels.draw import DRAW
from fstep.models.execution import Execution, find_precision

_OPTIONAL = {"liger", "fla", "flash 3", "flash 4"}
_HEADS = {
    "Qwen3": attention.Sizes(16, 8, 128, 128),
    "gpt-oss": attention.Sizes(64, 8, 64, 64, windowed=True, sinks=True),
    "Gemma 2": attention.Sizes(8, 4, 256, 256, windowed=True, capped=True),
    "latent heads": attention.Sizes(4, 4, 192, 128),
    "Phi-3": attention.Sizes(4, 4, 96, 96),
}


def cases(part: str, simulated: bool) -> Iterator[tuple[str, choice.Op, Any]]:
    """Each case's name, operation and sizes. `part` is a name in `_HEADS`, "head" or "layer"."""
    if part in _HEADS:
        sizes = _HEADS[part]
        sizes = sizes._replace(heads=min(2, sizes.heads // sizes.key_heads), key_heads=1) if simulated else sizes
        for op in (attention.ATTENTION, CHUNK_ATTENTION, RESUMED_ATTENTION, decoding.DECODING):
            yield part, op, sizes
    elif part == "head":
        for name, op in (("SFT", head.CROSS_ENTROPY), ("DPO", head.LOGPROBS), ("GRPO", head.POLICY)):
            yield name, op, head.Sizes(False, False, False)
            yield f"{name}, with a bias, a scale and a cap", op, head.Sizes(True, True, True)
    else:
        yield from ((f"width {width}", elementwise.NORM, width) for width in (128, 2048))
        yield "after an addition", elementwise.ADD_NORM, 2560
        if fp8.has_fp8(torch.device("cuda")):
            yield from (("by row", op, None) for op in (fp8.CAST, fp8.MATMUL))
        yield "whole heads", elementwise.ROTARY, elementwise.RotarySizes(16, 8, 128, 128)
        yield "a quarter of each head", elementwise.ROTARY, elementwise.RotarySizes(8, 2, 256, 64)
        yield from ((name, elementwise.GATE, elementwise.GateSizes(name, 6144)) for name in elementwise.ACTIVATIONS)
        yield from ((name, linear.LINEAR, name == "LoRA") for name in ("plain", "LoRA"))
        yield "adapted", grouped.GROUPED, True
        yield "of weights", rounding.ROUNDING, None
        yield from (("keyed", op, None) for op in (elementwise.DROPOUT, DRAW))
        name = "transformers.models.qwen3_next.modeling_qwen3_next:torch_chunk_gated_delta_rule"
        reference = inspect.unwrap(internals.required(name, "The check of the delta rule"))
        yield "gated", recurrence.DELTA_RULE, recurrence.Sizes(reference, 2, 32, 32, True, False)


def check(part: str, simulated: bool) -> Iterator[Result]:
    """Prove every candidate that applies, and say which one is chosen. The precision is the card's default.

    A library that is absent, or that refuses this GPU, is no failure. An unusable kernel of fstep's or torch's is one.
    """
    device = torch.device("cuda", 0)
    dtype = Execution(find_precision("auto", device)).dtype
    for name, op, sizes in cases(part, simulated):
        shapes = choice.Shapes(device, dtype, sizes)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            errors = {proof.name: proof.error for proof in choice.proven(op, shapes)}
            choice.choose(op, shapes)
        problems = [str(warning.message) for warning in caught if warning.filename == choice.__file__]
        needed = {candidate.name for candidate in op.candidates if candidate.applies(shapes)} - _OPTIONAL
        good = needed <= errors.keys() and not any("off the reference" in line for line in problems)
        chosen = choice.CHOICES[op, shapes].name
        result: Result = {"name": f"{op.name}, {name}", "kernel": chosen, "error": max(errors.values(), default=0.0)}
        result["status"] = "skipped" if good and not errors else verdict(good)
        if others := [other for other in errors if other != chosen]:
            result["passed_over"] = others
        yield result | ({"why": " ".join(problems)} if problems else {})
