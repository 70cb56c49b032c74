"""Whether a model's forests can be split into chunks, and among ranks. It is proved the first time that it matters."""

import warnings
from typing import TYPE_CHECKING

import torch

from fstep.core.state import Params
from fstep.data.batch.forest import Forest
from fstep.data.batch.split import SMALLEST, Group, Split, split
from fstep.kernels.backends import true_fp32
from fstep.models.loading.probing.paths import Trials
from fstep.models.loading.probing.probe_batch import probe_batch
from fstep.validation.errors import InputError

if TYPE_CHECKING:
    from fstep.models.model import Model

INSTEAD = "To save memory, try execution.recompute, execution.offload, execution.shard or a lower data.max_length."


def of(model: "Model", params: Params, batch: Forest) -> Split | None:
    """How `batch` is split. A forest that was cut to no budget is chunked only if it is a single example."""
    how, can = model.execution, model.capabilities
    if can.pads or not can.packs(batch.examples):
        return None
    budget = batch.budget or (how.microbatch_tokens if len(batch.examples) == 1 else None)
    found = split(batch, budget if how.chunked else None, model.placement.context)
    if found and (why := obstacle(model, params)):
        warnings.warn(f"An example that is over the budget runs whole, since {why}.", stacklevel=1)
        return None
    return found


def obstacle(model: "Model", params: Params, longest: int = 0) -> str:
    """Why sequences of up to `longest` tokens cannot be split, if so. Ranks that share weights must ask together."""
    can = model.capabilities
    if not can.packed or can.pads or longest > can.max_packed_length:
        return f"this {model.config.model_type} model's path is {can.describe()}"
    if can.vision and can.vision.looks_ahead:
        return f"this {model.config.model_type} model attends both ways within a picture"
    if not can.splitting:
        batch = probe_batch(can.packed.template.get_input_embeddings().weight.shape[0], model.device)
        weights = model.meta_model.placed(model.weights(params))
        with torch.no_grad(), true_fp32():
            trials = Trials(can, weights, model.placement, batch, split(batch, SMALLEST, Group()))
            can.splitting.append(trials.fault(can.packed)[0])
    return can.splitting[0] and f"this {model.config.model_type} model fails the check in chunks ({can.splitting[0]})"


def require(key: str, model: "Model", params: Params, longest: int = 0) -> None:
    if why := obstacle(model, params, longest):
        raise InputError(f"{key} cannot split an example, since {why}. Leave the key out. {INSTEAD}")


def check(model: "Model", params: Params) -> None:
    """On loading. The proof gathers weights, so it cannot wait for one rank to meet a long example."""
    if model.placement.context.size > 1:
        require("execution.context_parallel", model, params)
    elif model.placement.sharded or model.placement.splits_blocks:
        obstacle(model, params)
