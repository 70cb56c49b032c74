"""NF4 by its definition, and as bitsandbytes reads it on a CPU with AVX-512."""

import torch


def by_formula(codes, state, blocks=None):
    """Each byte holds two levels, and each value has the scale of its block."""
    from bitsandbytes.functional import get_4bit_type

    count, codes = state.shape.numel(), codes.flatten().long()
    levels = get_4bit_type("nf4", device="cpu")[torch.stack([codes >> 4, codes & 15], 1).flatten()[:count]]
    blocks = torch.arange(count) // state.blocksize if blocks is None else blocks
    return (levels * state.absmax[blocks]).view(state.shape).to(state.dtype)


def as_with_avx512(monkeypatch):
    """That kernel takes widths that are multiples of 16, and assumes that each row starts a block.

    Other CPUs cannot run it, so there a formula stands in. The release wrote the four-bit fixture with the real one.
    """
    from bitsandbytes import functional

    if torch.backends.cpu.get_cpu_capability() == "AVX512":
        return
    real = functional.dequantize_4bit

    def dequantize(codes, state):
        width, at = state.shape[-1], torch.arange(state.shape.numel())
        blocks = at // width * (width // state.blocksize) + at % width // state.blocksize
        return real(codes, state) if width % 16 else by_formula(codes, state, blocks)

    monkeypatch.setattr(functional, "dequantize_4bit", dequantize)
