"""Does this mixture give a plain loop's gradient with its experts on two ranks, and does its routing hold still?"""

import inspect
import multiprocessing
import os
import re
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from transformers.models.auto.configuration_auto import CONFIG_MAPPING

import fstep
from fstep.data import Example, Tokens
from tests.sweeps import published
from tests.sweeps.forking import NotBuiltError, expect


def _may_have_experts(family: str) -> bool:
    files = Path(inspect.getfile(CONFIG_MAPPING[family])).parent.glob("modeling_*.py")
    return any(re.search(r"^class \w+(Experts?|Mo[Ee])\(", file.read_text(), re.MULTILINE) for file in files)


FAMILIES = list(filter(_may_have_experts, published.EVERY))
_GEMMA = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 16}
_WITH_EXPERTS: dict[str, dict[str, Any]] = {
    "gemma4_text": _GEMMA,
    "gemma4": {"text_config": _GEMMA},
    "hunyuan_v1_moe": {"num_experts": 4, "moe_topk": 2},
    "doge": {"is_moe": True},
}


def check(family: str, folder: str) -> str | None:
    """It says why, where the routing is not held."""
    peer = published.build(family, folder, **_WITH_EXPERTS.get(family, {}))
    if family not in FAMILIES:  # the sweep first runs a dense model, for its imports
        fstep.models.load(folder)
    if not any(re.search("expert|moe|router", name) for name, _ in peer.named_parameters()):
        raise NotBuiltError("its tiny model has no experts")
    published.loss(peer).backward()
    expected = {name: weight.grad for name, weight in peer.named_parameters() if weight.grad is not None}
    other = multiprocessing.get_context("fork").Process(target=_second_rank, args=(folder,))
    other.start()
    try:
        found, unheld = _on_rank(0, folder)
    finally:
        other.kill()
        other.join()
    expect(not (wrong := published.difference(found, expected)), wrong)
    return unheld


def _second_rank(folder: str) -> None:
    try:
        _on_rank(1, folder)
    finally:
        os._exit(0)  # the first rank reports the fault


def _on_rank(rank: int, folder: str) -> tuple[dict[str, torch.Tensor], str | None]:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    mesh = fstep.parallel.Mesh(expert_parallel=2, device="cpu")
    model, params = fstep.models.load(folder, mesh=mesh, **published.OPTIONS)
    grads = published.gradient(model, params, mesh=mesh).grads
    return {name: mesh.whole(grad) for name, grad in grads.items()}, _check_routing(model, params)


@torch.no_grad()
def _check_routing(model: Any, params: Any) -> str | None:
    """With the weights that sampled, a replay must change nothing. With others, it must change something."""
    prompts = [Example((Tokens([5, 6, 7 + n], [0] * 3),), id=n) for n in range(2)]
    episodes = fstep.objectives.actor(model, max_new_tokens=5).play(params, prompts, 2, fstep.Key(0))
    batch = model.batch([episode.example(index) for index, episode in enumerate(episodes)])
    replayed = model(params, batch, replay=True)
    if replayed.rerouted is None:
        return "its routing is not held"
    free = model(params, batch).logprobs()
    expect(not replayed.rerouted.any(), "the routes that were recorded are not those of the update")
    expect((replayed.logprobs() - free).abs().max() < 1e-3, "a replay changes the log-probabilities")
    turned = {name: -weight if re.search(r"(router|gate)\.", name) else weight for name, weight in params.items()}
    held, free = (model(turned, batch, replay=replay) for replay in (True, False))
    expect(held.rerouted.any() and not held.logprobs().allclose(free.logprobs()), "a replay holds nothing")
    return None
