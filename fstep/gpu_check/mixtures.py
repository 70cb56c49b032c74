"""What one device can check of a mixture at scale: the exchange of tokens, and the routing that RL holds still."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor

import fstep
from fstep.data import Example, Tokens
from fstep.gpu_check import models
from fstep.gpu_check.check import Result, verdict
from fstep.models import LoraConfig
from fstep.parallel import experts


def exchange(simulated: bool) -> Iterator[Result]:
    """Each way to send tokens, in a group of one rank, gives the gradient that no sending gives."""
    with tempfile.TemporaryDirectory() as folder, _one_rank(folder, simulated):
        saved = models.save(models.small("mixture", simulated), Path(folder, "model"))
        for lora in (None, LoraConfig(dropout=0.1)):
            model, params = fstep.models.load(saved, lora=lora, device="cuda", router_balance=0.0)
            wanted = _gradient(model, params, simulated)
            for send in (experts.by_token, experts.by_choice):

                def dispatch(bank: Any, routed: Any, send: Any = send) -> Any:
                    return send(dist.group.WORLD, bank, routed, slice(0, bank.size))

                with mock.patch.object(model.placement, "dispatch", dispatch):
                    error = float((_gradient(model, params, simulated) - wanted).norm() / wanted.norm())
                name = f"experts, {send.__name__.replace('_', ' ')}{', with LoRA' if lora else ''}"
                # A rounding in bf16 may send a token of the next layer to another expert.
                yield {"name": name, "status": verdict(error < 0.1), "error": error}


@contextmanager
def _one_rank(folder: str, simulated: bool) -> Iterator[None]:
    """A process group. The simulated device has no NCCL, so there a copy stands in for the exchange."""
    dist.init_process_group("gloo" if simulated else "nccl", f"file://{folder}/store", rank=0, world_size=1)

    def copy(arrived: Tensor, leaving: Tensor, *_: Any, **__: Any) -> Any:
        arrived.copy_(leaving)
        return mock.Mock()

    try:
        with mock.patch.object(dist, "all_to_all_single", copy if simulated else dist.all_to_all_single):
            yield
    finally:
        dist.destroy_process_group()


def _gradient(model: Any, params: dict[str, Tensor], simulated: bool) -> Tensor:
    ids = list(range(3, 15 if simulated else 300))
    state = fstep.init(params, fstep.optim.SGD(0.1))
    batches = model.microbatches([Example((Tokens(ids, [1] * len(ids)),))])
    grads = fstep.accumulate(fstep.objectives.sft(model)).gradient(state, batches).grads
    return torch.cat([grad.flatten() for grad in grads.values()])


@torch.no_grad()
def routing(simulated: bool) -> Iterator[Result]:
    """The routes that a captured graph records are those that a whole pass picks, but for near ties."""
    with tempfile.TemporaryDirectory() as folder:
        model, params = fstep.models.load(models.save(models.small("mixture", simulated), Path(folder)), device="cuda")
        prompts = [Example((Tokens([5, 6, 7 + n], [0] * 3),), id=n) for n in range(2)]
        actor = fstep.objectives.actor(model, max_new_tokens=7 if simulated else 80)
        episodes = actor.play(params, prompts, 1 if simulated else 4, fstep.Key(0))
        batch = model.batch([episode.example(index) for index, episode in enumerate(episodes)])
        rerouted = model(params, batch, replay=True).rerouted
        assert rerouted is not None
        share = float(rerouted.mean())
        yield {"status": verdict(share < 0.25), "routing_changed": share}
