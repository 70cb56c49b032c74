"""What an adapter covers, in words."""

from collections import Counter
from typing import Any

from peft.tuners.lora import ParamWrapper

from fstep.models import meta_model
from fstep.models.loading.adapters import saving, stored, targets
from fstep.models.loading.towers import towers
from fstep.models.loading.vision import Parts


def describe(adapted: Any, seeing: Parts) -> str:
    """A line on what the peft model `adapted` adapts, and one on the share of its base's weights that it does not.

    `seeing` are the parts of its towers that train.
    """
    model, config = meta_model.inner(adapted), adapted.peft_config["default"]
    layers, on_towers = stored.adapted_places(model), towers(model)
    stacks = [name for name, layer in layers.items() if isinstance(layer, ParamWrapper)]
    stacks += map(stored.unwrapped, targets.expert_stacks(model))
    whole = [name.partition(".modules_to_save.")[0] for name, _ in model.named_parameters() if "_to_save." in name]
    total, left = 0, Counter[str]()
    for place, weight in model.named_parameters():
        if saving.is_own(place):
            continue
        name, total = stored.unwrapped(place), total + weight.numel()
        tower = next((tower for tower in on_towers if targets.inside(name, [tower])), None)
        if tower and not seeing.hold(name):
            left[targets.label(tower)] += weight.numel()
        elif name not in layers and name.removesuffix(".weight") not in layers and not targets.inside(name, whole):
            left[targets.label(name, stacks) if weight.ndim > 1 else "norms and biases"] += weight.numel()
    live = [name for name in layers if seeing.hold(name) or not targets.inside(name, on_towers)]
    method = "rank-stabilized " * config.use_rslora + ("DoRA" if config.use_dora else "LoRA")
    lines = [f"{method} of rank {config.r} on {_listed(live, stacks)}"]
    if whole := [name for name in whole if seeing.hold(name) or not targets.inside(name, on_towers)]:
        lines[0] += f"; {_listed(whole, [])} in full"
    largest = [f"{name} {size / total:.0%}" for name, size in left.most_common(4) if size >= 0.005 * total]
    lines.append(
        f"{left.total() / total:.1%} of the weights are not adapted" + f": {', '.join(largest)}" * bool(largest)
    )
    if len(live) < len(layers):
        lines.append(f"{len(layers) - len(live)} adapted matrices lie on a tower, and text does not train them")
    if config.use_dora and stacks:
        lines.append("peft has no DoRA for stacked experts. To adapt them, leave lora.dora out.")
    return "\n".join(lines)


def _listed(names: list[str], stacks: list[str]) -> str:
    return ", ".join(dict.fromkeys(targets.label(name, stacks) for name in names)) or "nothing"
