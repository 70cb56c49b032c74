"""Choosing a model's path: the first that gives the output and the gradients of its own forward."""

import functools
import math
from typing import Any, NamedTuple

import attrs
import torch
from torch import Tensor

from fstep.core.rng import Key, seeded
from fstep.data.batch.forest import Forest
from fstep.data.batch.split import Split
from fstep.kernels.choice import HALF
from fstep.models import meta_model
from fstep.models.execution import Execution
from fstep.models.forward.capabilities import Capabilities
from fstep.models.forward.forward_pass import ForwardPass
from fstep.models.forward.own_cache import OwnCache
from fstep.models.forward.runner import Runner
from fstep.models.loading.probing.probe_batch import alone, close, each
from fstep.models.mixers import attention, general
from fstep.models.placement import Placement
from fstep.models.quantized import Weights

_GRADIENT_TOLERANCE = 5e-3  # of each one's norm


class _Outcome(NamedTuple):
    output: Tensor
    gradients: list[Tensor]
    call: ForwardPass
    leaks: bool = False
    """Whether a token reached a sequence that it is not part of."""


class Trials:
    """Runs of the probe's batch, with the gradients of the embeddings and of every weight that is no matrix.

    Those are the weights that the mixers use themselves. The matrices' gradients would take the model's memory again.
    """

    def __init__(
        self, can: Capabilities, weights: Weights, placement: Placement, batch: Forest, split: Split | None = None
    ) -> None:
        self._can, self._weights, self._placement, self._batch, self._split = can, weights, placement, batch, split

    def call(self, weights: Weights | None = None, key: Key | None = None) -> ForwardPass:
        supply = self._can.plain.supply(weights or self._weights, whole=self._placement.splits_blocks)
        # Backward would keep the widened copy of every 16-bit weight.
        narrow = any(isinstance(weight, Tensor) and weight.dtype in HALF for weight in self._weights.values())
        return ForwardPass(supply, key, Execution(recompute=narrow), self._can.dropout)

    def fault(self, runner: Runner) -> tuple[str, ForwardPass | None]:
        """What is wrong with this way to run the model, or else the call that it made."""
        try:
            found, expected = self._run(runner), self._expected
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            return str(error) if isinstance(error, attention.UnsupportedError) else f"it raised {error!r:.100}", None
        if found.leaks:
            return "one of its layers would mix the sequences of a pack", None
        if not close(found.output, expected.output):
            return "its packed output differs from its own forward's", None
        floor = 0.01 * sum(gradient.norm() for gradient in expected.gradients) / max(len(expected.gradients), 1)
        pairs = zip(found.gradients, expected.gradients, strict=True)
        if not all((a - b).norm() <= _GRADIENT_TOLERANCE * (b.norm() + floor) for a, b in pairs):
            return "its packed gradient differs from its own forward's", None
        return "", found.call

    @functools.cached_property
    def _expected(self) -> _Outcome:
        return self._run(self._can.plain)

    def _run(self, runner: Runner) -> _Outcome:
        batch, to_head, embedding = self._batch, self._can.to_head, runner.modules.model.get_input_embeddings()
        small = {
            place: weight.detach().float().requires_grad_()
            for place, weight in self._weights.items()
            if type(weight) is Tensor and weight.is_floating_point() and (weight.ndim < 2 or 1 in weight.shape)
        }
        fixed = {
            place: weight.detach() if isinstance(weight, Tensor) else weight for place, weight in self._weights.items()
        }
        call = self.call(fixed | small, Key(0))
        scale = torch.ones(embedding.weight.shape[1], device=batch.tokens.device, requires_grad=True)
        gate, leaf = torch.ones_like(batch.tokens, dtype=scale.dtype).requires_grad_(), batch.spans[0].length - 1

        def watch(_: Any, __: Any, x: Tensor) -> Tensor:
            by_node = not runner.shared and x.shape[:-1] == (1, len(gate))
            return x * scale * gate[:, None] if by_node else x * scale

        with torch.enable_grad(), seeded(Key(0)), embedding.register_forward_hook(watch):
            if runner is self._can.plain:
                output = each(runner, call, batch, to_head)
            else:
                call = attrs.evolve(call, split=self._split)
                output = runner.run(call, batch.tokens, batch.ids, batch, to_head)[0][batch.paths]
            if not output.requires_grad:  # in inference mode
                return _Outcome(output, [], call)
            upstream = torch.randn(output.shape, generator=Key(1).generator()).to(output)
            # Only this output may depend on the first sequence's last token. Without it, that token's gradient is
            # exactly zero, so a leak shows even where it is below the tolerances.
            upstream[leaf] = 0
            inputs = [gate, scale, *small.values()]
            by_node, *gradients = torch.autograd.grad(output, inputs, upstream, materialize_grads=True)
        return _Outcome(output.detach(), gradients, call, leaks=bool(by_node[leaf]))


def find_path(can: Capabilities, model: Any, weights: Weights, placement: Placement, batch: Forest) -> Capabilities:
    """`can`, which holds only the plain path, with the best path that `model`, a meta model, is seen to have."""
    config, trials = model.config.get_text_config(), Trials(can, weights, placement, batch)
    # These follow the index in the pack, and only beyond the probe's length.
    indexed = [name for name in ("attention_chunk_size", "attn_temperature_tuning") if getattr(config, name, None)]
    for defers in (True, False) if batch.tokens.is_cuda else (False,):
        runner = Runner(model, attention.IMPLEMENTATION, placement, defers=defers)
        why, call = (f"it has {indexed[0]}", None) if indexed else trials.fault(runner)
        if call:
            break
    if call and call.mixers:
        longest, why = _max_packed_length(config, call.windows)
        per_token, per_sequence = (
            sum(count for (_, kind), count in call.cached.items() if kind == unit) for unit in ("token", "sequence")
        )
        can = attrs.evolve(can, cached_per_token=per_token, cached_per_sequence=per_sequence)
        return attrs.evolve(can, packed=runner, max_packed_length=longest, why_plain=why)

    longest, why_short = _max_packed_length(config, {})
    own_cache = can.width > 1 and _own_cache_is_right(can, trials.call(), batch)
    why = why or "its layers are of no kind that packs"
    can = attrs.evolve(can, why_plain=why, max_packed_length=longest, own_cache=own_cache)
    implementation = can.plain.template.config._attn_implementation
    if shared := _tokenwise(can, trials.call(), batch):
        runner = Runner(model, implementation, placement, shared)
        if trials.fault(runner)[1]:
            return attrs.evolve(can, packed=runner, why_plain="; ".join(filter(None, (why_short, why))))
    return can


def _tokenwise(can: Capabilities, call: ForwardPass, batch: Forest) -> list[str]:
    model, head, *_ = can.plain.modules
    try:
        with general.watching(model, meta_model.layers(model), head) as names:
            alone(can.plain, call, batch, can.to_head)
    except Exception:
        return []
    return names


def _own_cache_is_right(can: Capabilities, call: ForwardPass, batch: Forest) -> bool:
    """Two sequences fork from their common prefix, and one of them ends."""
    first, _, last = (batch.tokens[path] for path in batch.paths.split([span.length for span in batch.spans]))
    shared, rows = batch.spans[-1].shared, torch.stack([first[: len(last)], last])
    try:
        with seeded(Key(0)):
            cache = OwnCache(can.plain, call, can.to_head)
            cache.feed(last[None, :shared])
            cache.select([0, 0], last.device)
            cache.feed(rows[:, shared, None])
            cache.select([1], last.device)
            found = [cache.feed(last[None, at, None]) for at in range(shared + 1, len(last))]
            return close(torch.cat(found), can.plain.run(call, last, last, None, to_head=False)[0][shared + 1 :])
    except Exception:
        return False


def _max_packed_length(config: Any, windows: dict[int | None, int | None]) -> tuple[float, str]:
    """What shows only at length cannot be probed, so it is read from the config."""
    limits: list[tuple[float, str]] = [(math.inf, "")]
    rope = getattr(config, "rope_parameters", None) or {}
    for settings in (rope, *(value for value in rope.values() if isinstance(value, dict))):
        kind = settings.get("rope_type", "")
        if kind == "longrope":
            limits.append((settings["original_max_position_embeddings"], "LongRoPE rescales longer ones"))
        elif "dynamic" in kind:
            limits.append((config.max_position_embeddings, "dynamic RoPE rescales longer ones"))
    # Which of several keys with equal scores is picked depends on the length of the padded row.
    picked = [getattr(config, name, None) for name in ("index_topk", "indexer_budget", "keep_window_size")]
    picked.append(getattr(config, "index_topk_blocks", 0) * getattr(config, "index_block_size", 0))
    limits += [(count, "its attention picks some of the keys of longer ones") for count in picked if count]
    if window := getattr(config, "sliding_window", None):
        kinds = getattr(config, "layer_types", None)
        for layer, asked in windows.items():
            slides = not kinds or layer is None or kinds[layer] == "sliding_attention"
            if asked != (window if slides else None):
                limits.append((min(window, asked or window), "its sliding window is applied outside its attention"))
    return min(limits)
