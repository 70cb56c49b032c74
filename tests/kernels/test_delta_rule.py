"""fstep's gated delta rule, against its recurrence a step at a time."""

import pytest
import torch
from torch.nn import functional

from fstep.kernels import recurrence
from tests.tensors import drawn


def by_steps(q, k, v, g, beta, state):
    q, k = functional.normalize(q, dim=-1), functional.normalize(k, dim=-1)
    outputs = []
    for t in range(q.shape[1]):
        state = state * g[:, t, :, None, None].exp()
        missing = v[:, t] - torch.einsum("rhk,rhkv->rhv", k[:, t], state)
        state = state + torch.einsum("rhk,rhv->rhkv", k[:, t], beta[:, t, :, None] * missing)
        outputs.append(torch.einsum("rhk,rhkv->rhv", q[:, t], state) / q.shape[-1] ** 0.5)
    return torch.stack(outputs, 1), state


@pytest.mark.parametrize(("steps", "decay"), [(1, 0.1), (7, 0.1), (130, 0.1), (70, 50.0)])
@pytest.mark.parametrize("from_a_state", [False, True])
def test_chunks_give_the_recurrences_outputs_state_and_gradients(steps, decay, from_a_state):
    rows = 2, steps, 3
    *inputs, by_output, by_state = drawn(
        *[(*rows, 8)] * 2, (*rows, 5), rows, rows, (2, 3, 8, 5), (*rows, 5), (2, 3, 8, 5)
    )
    q, k, v, g, beta, state = (x.requires_grad_() for x in inputs)
    given = q, k, v, -decay * g.square(), beta.sigmoid()
    sizes = recurrence.Sizes(None, 3, 8, 5, True, False)
    results = (
        recurrence.by_chunks(sizes, given, state if from_a_state else None, True),
        by_steps(*given, state * from_a_state),
    )
    found, wanted = (
        [
            *result,
            *torch.autograd.grad(result, inputs, (by_output, by_state), retain_graph=True, materialize_grads=True),
        ]
        for result in results
    )
    torch.testing.assert_close(found, wanted, rtol=2e-3, atol=2e-3)
