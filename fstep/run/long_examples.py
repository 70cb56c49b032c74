"""Whether a run's long examples go in chunks, and whether the host can hold what offload would move there."""

import torch

from fstep.core.ranks import device_memory
from fstep.core.state import Params
from fstep.models.loading import splitting
from fstep.models.loading.pretrained import Pretrained
from fstep.models.model import Model
from fstep.parallel import Mesh
from fstep.run.config.sections import ExecutionConfig
from fstep.run.reports.notes import note
from fstep.validation.errors import InputError

_SAVED_WIDTHS = 8  # what a layer saves for a token without recomputation, in its input's size, at the least


def chunked(asked: ExecutionConfig, fallback: ExecutionConfig, model: Model, params: Params, longest: int) -> bool:
    """`fallback` is the run's last layout, or the automatic one. The release's layouts have no such key."""
    budget = asked.microbatch_tokens or fallback.microbatch_tokens
    assert budget is not None
    if asked.context_parallel > 1:
        splitting.require("execution.context_parallel", model, params, longest)
    on = asked.chunked if asked.chunked != "auto" else fallback.chunked is True or budget != fallback.microbatch_tokens
    if not on or longest <= budget * asked.context_parallel:
        return on
    if asked.chunked is True:
        splitting.require("execution.chunked", model, params, longest)
    elif why := splitting.obstacle(model, params, longest):
        note("note", f"an example of more than {budget:,} tokens runs whole, since {why}.")
        return False
    return True


def check_host_memory(asked: ExecutionConfig, source: Pretrained, mesh: Mesh, longest: int) -> None:
    """Before the weights load. On a CPU nothing moves."""
    if not asked.offload or mesh.device.type == "cpu":
        return
    config, tokens, budget = source.config.get_text_config(), -(-longest // mesh.context_size), asked.microbatch_tokens
    whole = asked.recompute is False and not (budget and budget < tokens and asked.chunked)
    layers, width = (getattr(config, name, None) or 0 for name in ("num_hidden_layers", "hidden_size"))
    needed = (layers * (_SAVED_WIDTHS if whole else 1) + 1) * tokens * width * 4
    if needed > (room := device_memory(torch.device("cpu"))):
        first = "Set execution.recompute = true" if whole else "Lower data.max_length"
        raise InputError(
            f"execution.offload needs {needed / 1e9:,.1f} GB of host memory on each rank for an example of "
            f"{longest:,} tokens, and a rank has {room / 1e9:,.1f} GB. {first}, or split the example over more hosts "
            "with execution.context_parallel."
        )
