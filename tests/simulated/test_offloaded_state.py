"""The optimizer's state in host memory."""

import pytest
import torch

import fstep
from fstep.core import update
from tests.simulator.trace import tracing

OPTIMIZERS = {
    "adamw": fstep.optim.AdamW(0.1),
    "8bit": fstep.optim.AdamW(0.1, moments="8bit"),
    "lazy": fstep.optim.Torch(torch.optim.RMSprop, lr=0.1, foreach=False),
}
STEP = fstep.accumulate(lambda params, x: fstep.Sum(sum((p * x).sin().sum() for p in params.values()), 1), donate=True)


def start(optimizer, **options):
    params = {f"w{n}": torch.linspace(-n, 1, 1000).to("cuda") for n in range(12)}
    return fstep.init(params, optimizer, **options)


def stepped(state, factors):
    for x in factors:
        state, _ = STEP(state, [x])
    return state


@pytest.fixture(autouse=True)
def _small_buckets(monkeypatch):
    monkeypatch.setitem(update._BUCKET_ELEMENTS, False, 1000)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_an_offloaded_state_trains_and_resumes_to_the_same_bits(name, tmp_path):
    optimizer = OPTIMIZERS[name]
    expected = stepped(start(optimizer), (1.0, 2.0, 3.0, 4.0)).params
    fstep.save(stepped(start(optimizer, offload=True), (1.0, 2.0)), tmp_path / "saved")
    for offload in (True, False):
        state = stepped(fstep.load(tmp_path / "saved", optimizer=optimizer, offload=offload), (3.0, 4.0))
        assert all(state.params[key].equal(weight) for key, weight in expected.items())
        large = [slot for slots in state.opt_state.values() for slot in slots.values() if getattr(slot, "ndim", 0)]
        assert {(slot.is_cpu, slot.is_cpu and slot.is_pinned()) for slot in large} == {(offload, offload)}


def test_the_device_holds_the_moments_of_three_calls_at_most():
    peaks = []
    for offload in (False, True):
        with tracing() as trace:
            stepped(start(OPTIMIZERS["adamw"], offload=offload), (1.0, 2.0))
        peaks.append(trace.peak)
    assert peaks[0] - peaks[1] >= (12 - 3) * 2 * 4000
