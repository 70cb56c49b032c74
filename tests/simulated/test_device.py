"""The simulated device refuses what CUDA refuses. Otherwise the tests on it could not fail."""

import pytest
import torch

from fstep.core import offload
from fstep.core.rng import Key
from fstep.kernels.cuda import elementwise
from fstep.kernels.elementwise import Mask
from fstep.models.execution import find_precision
from tests.simulator.trace import tracing


def test_mixing_devices_raises():
    with pytest.raises(RuntimeError, match="same device"):
        torch.ones(2, device="cuda") + torch.ones(2)
    with pytest.raises(ValueError, match="cpu tensor"):
        elementwise.drop(torch.ones(2, 4, device="cuda"), Mask(0.5, Key(0), torch.arange(2)))


def test_waits_bytes_and_memory_are_counted():
    x = torch.ones(100, device="cuda")
    with tracing() as trace:
        (x + x).tolist()
        x[[1, 2]]
        x.nonzero()
    assert (trace.syncs.total(), trace.launches[0].bytes, trace.peak) == (3, 1200, 800)


def test_a_graph_replays_with_the_numbers_that_it_captured_and_cannot_wait():
    x, graph, step = torch.zeros(1, device="cuda"), torch.cuda.CUDAGraph(), 1
    graph.capture_begin()
    doubled = 2 * x.add_(step)
    with pytest.raises(RuntimeError, match="capturing"):
        x.item()
    graph.capture_end()
    for step in (10, 100):  # noqa: B007
        graph.replay()
    assert (x.item(), doubled.item()) == (2, 4)


def test_a_card_without_bf16_gets_fp16(monkeypatch):
    assert find_precision("auto", torch.device("cuda")) == "bf16"
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation=True: including_emulation)
    assert find_precision("auto", torch.device("cuda")) == "fp16"
    with pytest.warns(match="has no bf16"):
        assert find_precision("bf16", torch.device("cuda")) == "fp16"


def test_a_copy_on_a_side_stream_arrives_only_when_it_is_waited_for():
    far = torch.empty(3, pin_memory=True)
    with tracing() as trace:
        leaving = offload.to_host(torch.arange(3.0, device="cuda"), far)
        assert far.isnan().all()
        back = offload.to_device(leaving.wait(), torch.device("cuda")).wait()
    assert (back.tolist(), trace.syncs.total()) == ([0, 1, 2], 0)
    assert offload.to_host(back).wait(host=True).is_pinned()
