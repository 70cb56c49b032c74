"""4-bit weights are the same on every CPU."""

import pytest
import torch

from fstep.models import quantized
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
