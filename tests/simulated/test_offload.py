"""What a layer saves waits on the host, and comes back as it left."""

import attrs
import pytest
import torch

from fstep.data import Example, Tokens
from fstep.models import offload
from tests.simulator.trace import tracing

EXAMPLE = Example((Tokens([3 + n % 7 for n in range(25)], [1] * 25),))


@pytest.mark.parametrize(
    ("budget", "options"),
    [(99, {}), (99, {"recompute": True}), (12, {})],
    ids=["kept", "recomputed", "in chunks"],
)
def test_offload_changes_no_bit_frees_the_device_and_makes_the_host_wait_for_nothing(
    budget, options, load, monkeypatch
):
    monkeypatch.setattr(offload, "_PIECE", 1024)
    model, params = load("dense", precision="fp32", offload=True, **options)
    (batch,) = model.microbatches([EXAMPLE], budget)

    def step(model):
        leaves, before = {n: p.detach().requires_grad_() for n, p in params.items()}, torch.cuda.memory_allocated()
        with tracing() as trace:
            total = model(leaves, batch).hidden()[:, 0].sum()
            held = torch.cuda.memory_allocated() - before
            total.backward()
        return {name: leaf.grad.cpu() for name, leaf in leaves.items() if leaf.grad is not None}, held, trace.syncs

    kept = attrs.evolve(model, execution=attrs.evolve(model.execution, offload=False))
    _, (wanted, all_held, _), (found, held, syncs) = step(kept), step(kept), step(model)
    torch.testing.assert_close(found, wanted, rtol=0, atol=0)
    assert all_held - held >= 2 * 24 * model.config.hidden_size * 4  # the two layers' inputs
    assert not syncs
