"""The arithmetic that a microbatch needs, as against what its kernels do."""

from typing import NamedTuple

from fstep.core.state import Params
from fstep.data.batch import Forest
from fstep.models.model import Model


class Flops(NamedTuple):
    """The FLOPs of a node, of a target, and of a node attending to another, whatever kernels do the work."""

    node: float
    target: float
    pair: float

    def of(self, batch: Forest) -> float:
        batch = batch.computed
        pairs = sum((span.length - span.shared) * (span.length + span.shared + 1) / 2 for span in batch.spans)
        return self.node * len(batch.tokens) + self.target * len(batch.targets) + self.pair * pairs


def flops(model: Model, params: Params, backward: bool = True) -> Flops:
    """Count a model's arithmetic, without recomputation. Sliding windows are counted as full attention.

    A matrix costs 2 an element forward, 2 for its input's gradient, and 2 for its own if it trains. Only the experts
    that a token takes count.
    """
    runner, config = model.capabilities.plain, model.config
    layers = tuple(runner.layer_places)
    node = target = 0.0
    for name, weight in model.meta_model.placed(model.weights(params)).items():
        if len(weight.shape) < 2:
            continue
        matmuls = 3 if model.meta_model.names[name] in params else 2
        cost = 2.0 * weight.shape.numel() * (matmuls if backward else 1)
        if name.startswith(runner.head_prefix):
            target += 0 if model.info.head == "reward" else cost
        elif name.startswith(layers):
            experts = weight.shape[0] if len(weight.shape) == 3 and "experts" in name else 0
            if ".lora_" in name:  # an adapter on a stack holds the factors of all its experts
                experts = getattr(runner.template.get_submodule(name.partition(".lora_")[0]), "num_experts", 0)
            node += cost * min(getattr(config, "num_experts_per_tok", 1) / experts, 1) if experts else cost
    heads = getattr(config, "num_attention_heads", None) or 0
    width = heads * (getattr(config, "head_dim", None) or getattr(config, "hidden_size", 0) // max(heads, 1))
    return Flops(node, target, 4.0 * width * len(layers) * (3 if backward else 1))
