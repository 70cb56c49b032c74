"""4-bit weights are the same on every CPU."""

from unittest import mock

import pytest
import torch

from fstep.hf import quantized
from tests import nf4


@pytest.mark.parametrize("avx512", [False, True])
@pytest.mark.parametrize("shape", [(8, 16), (64, 96), (3, 48), (4, 128), (7, 9), (3, 8, 32)], ids=str)
def test_a_weight_of_any_width_is_restored_with_its_own_scales(shape, avx512, monkeypatch):
    from bitsandbytes.functional import quantize_4bit

    if avx512:
        nf4.as_with_avx512(monkeypatch)
    weight = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    expected = nf4.by_formula(*quantize_4bit(weight, blocksize=64, quant_type="nf4"))
    torch.testing.assert_close(quantized.quantize(weight).restore(torch.float32), expected)


def test_a_stack_beyond_what_bitsandbytes_can_count_is_taken_in_pieces(monkeypatch):
    from bitsandbytes import functional

    weight = torch.randn(3, 10, 32, generator=torch.Generator().manual_seed(0))
    expected = nf4.by_formula(*functional.quantize_4bit(weight, blocksize=64, quant_type="nf4"))
    monkeypatch.setattr(quantized, "_MOST_ELEMENTS", 256)
    with (
        mock.patch.object(functional, "quantize_4bit", wraps=functional.quantize_4bit) as packing,
        mock.patch.object(functional, "dequantize_4bit", wraps=functional.dequantize_4bit) as unpacking,
    ):
        torch.testing.assert_close(quantized.quantize(weight).restore(torch.float32), expected)
    assert [call.args[0].numel() for call in packing.mock_calls] == [256, 256, 256, 192]
    assert [2 * call.args[0].numel() for call in unpacking.mock_calls] == [256, 256, 256, 192]


def test_mxfp4_is_decoded_as_transformers_does():
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    codes = torch.arange(2 * 4 * 3 * 16).to(torch.uint8).view(2, 4, 3, 16)
    scales = torch.arange(115, 139, dtype=torch.uint8).view(2, 4, 3)
    found = quantized.Mxfp4().decode(codes, scales, torch.Size([2, 96, 4]), torch.bfloat16)
    assert found.equal(convert_moe_packed_tensors(codes, scales, dtype=torch.bfloat16))
