"""The fast path proves itself: on loading, it is compared with the model's own forward."""

import functools
import math
from contextlib import ExitStack
from typing import Any

import attrs
import torch
from torch import Tensor

from fstep.core.rng import Key, global_generators, seeded
from fstep.data.batch.forest import Forest
from fstep.kernels.backends import true_fp32
from fstep.models import meta_model
from fstep.models.forward.capabilities import Capabilities, LogitTransform
from fstep.models.forward.forward_pass import ForwardPass
from fstep.models.forward.runner import Runner
from fstep.models.loading.probing.paths import find_path
from fstep.models.loading.probing.probe_batch import alone, close, each, probe_batch
from fstep.models.placement import Placement
from fstep.models.quantized import Weights
from fstep.validation.errors import InputError


@torch.no_grad()
@true_fp32()
def find_capabilities(
    model: Any, weights: Weights, placement: Placement, device: torch.device, reward: bool, packed: bool
) -> Capabilities:
    """The fastest way to run `model`, a meta model, that gives what its own forward gives on `weights`."""
    config = model.config.get_text_config()
    batch = probe_batch(model.get_input_embeddings().weight.shape[0], device)
    # Only eager attention shows its dropout, and SDPA has no soft cap.
    plain = Runner(model, "eager", placement)
    call = ForwardPass(plain.supply(weights, whole=placement.splits_blocks), key=Key(0))
    try:
        with seeded(Key(0)):
            before = [generator.get_state() for generator in global_generators()]
            expected = each(plain, call, batch, to_head=reward)
            draws = not all(map(torch.equal, before, [generator.get_state() for generator in global_generators()]))
    except Exception as error:
        raise InputError(f"model.name: this {config.model_type} model's own forward fails: {error!r}") from error
    # LayerDrop draws a number even at a rate of 0.
    if draws and getattr(config, "layerdrop", getattr(config, "decoder_layerdrop", None)) != 0:
        raise InputError(
            f"model.name: this {config.model_type} model draws random numbers other than dropout's, which would depend "
            f"on the split into microbatches. {'Set model.dropout = false' if model.training else 'Use another model'}."
        )
    if not call.dropped and not getattr(config, "attn_logit_softcapping", None):
        plain = Runner(model, None, placement)
    width = 1 if reward else expected.shape[-1]
    can = Capabilities(
        plain,
        width=width,
        dropout=bool(call.dropped),
        layerdrop=draws,
        logit_transform=LogitTransform() if reward else None,
    )
    if not reward:
        if not expected.isfinite().all():
            raise InputError("model.name: the model's output is not finite. Check its weights.")
        if _looks_ahead(expected, batch):  # or it has dropout, so look again without
            calm = Runner(meta_model.clone(model).eval(), "eager", placement)
            if _looks_ahead(alone(calm, attrs.evolve(call, key=None), batch, to_head=False), batch):
                raise InputError(
                    f"model.name: this {config.model_type} model's predictions depend on the tokens that follow, so "
                    "it cannot learn to predict them. Give a causal language model."
                )
        can = attrs.evolve(can, logit_transform=_find_logit_transform(plain, call, batch, expected))
    if not packed:
        return attrs.evolve(can, why_plain="packing is turned off")
    return find_path(can, model, weights, placement, batch)


@torch.no_grad()
@true_fp32()
def check_split_blocks(can: Capabilities, weights: Weights, device: torch.device) -> None:
    """Compare the tensor-parallel model with the unsplit one, a layer at a time."""
    runner = can.packed or can.plain
    batch = probe_batch(runner.modules.model.get_input_embeddings().weight.shape[0], device)
    tokens, ids = (x if can.packed else x[: batch.spans[0].length] for x in (batch.tokens, batch.ids))
    layers, advice = meta_model.layers(runner.modules.model), "Use shard = true in place of tensor parallelism."
    whole: dict[str, Tensor] = {}

    def compare(name: str, _: object, __: object, output: Any) -> None:
        found = output[0] if isinstance(output, tuple) else output
        if not close(found, whole.setdefault(name, found)):
            raise InputError(
                f"execution.tensor_parallel: split by the model's plan, {name} gives another result. {advice}"
            )

    with ExitStack() as stack, seeded(Key(0)):
        for name, layer in layers.items():
            stack.enter_context(layer.register_forward_hook(functools.partial(compare, name)))
        for unsplit in (True, False):
            call = ForwardPass(runner.supply(weights, whole=unsplit), key=Key(0))
            try:
                runner.run(call, tokens, ids, batch if can.packed else None, can.to_head)
            except RuntimeError as error:
                raise InputError(
                    f"execution.tensor_parallel: this model fails when split ({error}). {advice}"
                ) from error


def _looks_ahead(logits: Tensor, batch: Forest) -> bool:
    first, _, last = logits.split([span.length for span in batch.spans])
    shared = batch.spans[-1].shared
    return not close(first[:shared], last[:shared], 5e-3)  # this one refuses, so it leaves more room


def _find_logit_transform(runner: Runner, call: ForwardPass, batch: Forest, expected: Tensor) -> LogitTransform | None:
    """Measure what follows the head by feeding it known values: a soft cap rarely bites on a short probe."""
    values = torch.tensor([2.0**-20, 2.0**60, -300, -20, -1, 0, 3, 50], device=expected.device)

    def substitute(_: object, __: object, output: Tensor) -> Tensor:
        return values[: output.shape[-2], None].expand_as(output).clone()

    try:
        with runner.modules.head.register_forward_hook(substitute):
            (seen,) = runner.run(call, batch.tokens[: len(values)], batch.ids[: len(values)], None, to_head=False)
        scale, top = (seen[0, 0] / values[0]).item(), seen[1, 0].item()
        logit_transform = LogitTransform(
            1.0 if math.isclose(scale, 1, rel_tol=1e-6) else scale, top if top < 2.0**30 else None
        )
        features = alone(runner, call, batch, to_head=True)
        logits = logit_transform(runner.apply_head(torch.float32, runner.head_weights(call), features))
    except Exception:
        return None
    elementwise = close(logit_transform(values[2:, None]).expand_as(seen[2:]), seen[2:], 1e-5)
    return logit_transform if elementwise and close(logits, expected) else None
