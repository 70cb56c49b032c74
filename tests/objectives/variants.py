"""Every objective and variant, as (the kind of its examples, the keys of its [objective] section)."""

import functools
import typing

import torch

import fstep
from fstep.objectives.config import DpoConfig

DPO_LOSSES = typing.get_args(typing.get_type_hints(DpoConfig)["loss"])
SMOOTHED = ("robust", "exo_pair", "simpo")
VARIANTS = {
    "sft": ("sequence", {"kind": "sft"}),
    **{
        f"dpo-{loss}": ("pair", {"kind": "dpo", "loss": loss, "beta": 0.3, "label_smoothing": 0.1 * (loss in SMOOTHED)})
        for loss in DPO_LOSSES
    },
    "dpo-sft": ("pair", {"kind": "dpo", "sft_weight": 0.7, "label_smoothing": 0.2}),
    "kto": ("labelled", {"kind": "kto", "beta": 0.3, "undesirable_weight": 1.5}),
    "reward": ("pair", {"kind": "reward", "center_weight": 0.1}),
    "distill": ("sequence", {"kind": "distill", "temperature": 2.0, "sft_weight": 0.3}),
    "distill-reverse_kl": ("sequence", {"kind": "distill", "divergence": "reverse_kl"}),
    "distill-jsd": ("sequence", {"kind": "distill", "divergence": "jsd", "jsd_weight": 0.3}),
}
MAIN = ("sft", "dpo-sft", "kto", "reward", "distill")


load = functools.cache(fstep.models.load)
"""A model is a pure function, and a step copies its params, so tests may share both."""


def build(variant, folder, teacher=None, **loading):
    """The model, its params and the objective."""
    options = VARIANTS[variant][1]
    kind = options["kind"]
    model, params = load(folder, head="reward" if kind == "reward" else "lm", **loading)
    if kind == "sft":
        return model, params, fstep.objectives.sft(model)
    arguments = []
    if kind == "distill":
        arguments = load(teacher)
    elif kind == "kto" or (kind == "dpo" and options.get("loss") not in ("simpo", "orpo")):
        arguments = [params]
    return model, params, getattr(fstep.objectives, kind)(model, *arguments, **options)


def moved(params, seed=0, scale=0.05):
    generator = torch.Generator().manual_seed(seed)
    return {name: p + scale * torch.randn(p.shape, generator=generator) for name, p in params.items()}


def gradient(model, params, objective, examples, budget=25):
    (window,) = objective.prepare(params, examples, None)
    state = fstep.init(params, fstep.optim.SGD(lr=0.1))
    return fstep.accumulate(objective).gradient(state, model.microbatches(window, budget))
