"""DPO on pairs that share their prompts, by a plain transformers loop and by fstep."""

import numpy as np
import pytest
import torch

import fstep
from fstep.data import Example, Tokens
from tests.families import VOCABULARY, assert_same_tensors, gradients, plain_model, target_logprobs

BETA, SHRINK = 0.5, 0.9


def pairs():
    """A system prompt longer than a scan's chunk, branches shorter than a convolution, and a stranger."""
    generator = np.random.default_rng(0)
    system, a, b, c, d = (generator.integers(4, 250, n).tolist() for n in (67, 9, 3, 14, 2))
    rows = [(system + a, b, c), (system[:1], c, c[:1] + a), (system + a[:1], d, d + b), (c, a, [VOCABULARY - 80])]
    return [
        Example(tuple(Tokens(prompt + side, [0] * len(prompt) + [1] * len(side)) for side in sides), id=number)
        for number, (prompt, *sides) in enumerate(rows)
    ]


def plain_step(folder):
    """The loss and the gradient, against a reference whose weights are a little smaller."""
    peer, reference = plain_model(folder), plain_model(folder).requires_grad_(False)
    for weight in reference.parameters():
        weight *= SHRINK
    ours, theirs = (
        torch.stack([target_logprobs(model, side).sum() for pair in pairs() for side in pair.sequences])
        for model in (peer, reference)
    )
    chosen, rejected = (ours - theirs).view(-1, 2).T
    (loss := -torch.nn.functional.logsigmoid(BETA * (chosen - rejected)).mean()).backward()
    return loss.item(), gradients(peer)


def fstep_step(model, params, budget, **layout):
    objective = fstep.objectives.dpo(model, {name: SHRINK * p for name, p in params.items()}, beta=BETA)
    state = fstep.init(params, fstep.optim.SGD(lr=0.1), **layout)
    gradient = fstep.accumulate(objective).gradient(state, model.microbatches(pairs(), budget))
    return gradient.metrics["loss"], {name: model.ranks.whole(grad) for name, grad in gradient.grads.items()}


def assert_same_step(found, expected):
    (loss, grads), (plain_loss, plain_grads) = found, expected
    assert loss == pytest.approx(plain_loss, rel=1e-3)
    unreached = {name: torch.zeros_like(grad) for name, grad in plain_grads.items()}  # a tower does not train
    assert_same_tensors(unreached | grads, plain_grads, 1e-3)
