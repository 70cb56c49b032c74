"""The fast path proves itself: on loading, it is compared with the model's own forward."""

import functools
import math
import warnings
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any, NamedTuple

import attrs
import torch
from torch import Tensor, nn

from fstep.core.rank_group import SINGLE
from fstep.core.rng import Key, global_generators, seeded
from fstep.core.state import Params
from fstep.data.batch import Forest, forest
from fstep.data.example import Example, Tokens
from fstep.data.split import SMALLEST, Split, split
from fstep.errors import InputError
from fstep.hf import meta_model
from fstep.hf.quantized import Weights
from fstep.kernels.backends import true_fp32
from fstep.kernels.choice import HALF
from fstep.models import mixers as attention
from fstep.models import padded as general
from fstep.models.capabilities import Capabilities, LogitTransform
from fstep.models.execution import Execution
from fstep.models.forward_pass import ForwardPass
from fstep.models.own_cache import OwnCache
from fstep.models.runner import Runner
from fstep.models.vision import Vision
from fstep.models.weights import Placement

if TYPE_CHECKING:
    from fstep.models.model import Model


# The short input on which a model is probed, and what counts as the same result.


_TOLERANCE = 2e-4  # of the largest value; rounding in real models stays ten times below


def probe_batch(vocabulary: int, device: torch.device) -> Forest:
    """Three sequences: two with one prefix, and a stranger between them."""
    a, b, c, d = torch.randint(vocabulary, (4, 5), generator=Key(0).generator()).tolist()
    sequences = [a + b, d, a + c[:3]]
    return forest([Example(tuple(Tokens(ids, [0] * len(ids)) for ids in sequences))]).to(device)


def alone(runner: Runner, call: ForwardPass, batch: Forest, to_head: bool) -> Tensor:
    with seeded(Key(0)):
        return each(runner, call, batch, to_head)


def each(runner: Runner, call: ForwardPass, batch: Forest, to_head: bool) -> Tensor:
    """A sequence at a time. The result has a row for each token of each."""
    paths = batch.paths.split([span.length for span in batch.spans])
    return torch.cat([runner.run(call, batch.tokens[path], batch.ids[path], None, to_head)[0] for path in paths])


def close(found: Tensor, expected: Tensor, tolerance: float = _TOLERANCE) -> bool:
    return found.shape == expected.shape and bool((found - expected).abs().max() <= tolerance * expected.abs().max())


# Choosing a model's path: the first that gives the output and the gradients of its own forward.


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


# Pictures in a forest prove themselves: on loading, they are compared with the model's own forward.


@torch.no_grad()
@true_fp32()
def probed(vision: Vision, can: Capabilities, call: ForwardPass, device: torch.device) -> Vision:
    """`vision`, with the path that its pictures take and what they cost."""
    tokens = vision.processor.sample
    stranger = Tokens([tokens.ids[0], vision.text, vision.text], [0] * 3)
    batch = forest([Example((stranger, tokens))]).to(device)
    path, work = batch.paths[len(stranger) :], list[int]()

    def count(module: Any, _: Any, output: Tensor) -> None:
        work.append(output.numel() * module.in_features)

    try:
        with ExitStack() as stack:
            for name, module in can.plain.modules.model.named_modules():
                if isinstance(module, nn.Linear) and f"{name}.weight" in (*vision.frozen, *vision.trained):
                    stack.enter_context(module.register_forward_hook(count))
            own, ids = vision.alone(call, tokens, batch.tokens[path])
            expected = can.plain.run(own, ids, batch.ids[path], None, can.to_head)[0]
            del own  # it holds the towers in fp32
    except (InputError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        raise InputError(f"model.name: this model's own forward fails on a picture: {error!r:.300}") from error
    # Frozen towers have no backward, which is two thirds of a token's work.
    each = sum(work) / sum(end - start for start, end, _ in tokens.media) / (1 if vision.trained else 3)
    layers = sum(call.weights.weights[p].shape.numel() for places in can.plain.layer_places.values() for p in places)
    vision = attrs.evolve(vision, cost=each / max(layers, 1))
    if not can.packed or can.pads:
        return attrs.evolve(vision, why_plain="only the packed path takes them")
    try:
        if not vision.trained and _uses_model(vision, call):
            vision = attrs.evolve(vision, uses_model=True)
        shown = vision.in_forest(call, batch)
        found = can.packed.run(shown, batch.tokens, batch.ids, batch, can.to_head)[0][path]
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        return attrs.evolve(vision, why_plain=f"it raised {error!r:.100}")
    why = "" if close(found, expected) else "their packed output differs from its own"
    return attrs.evolve(vision, why_plain=why, looks_ahead=bool(shown.media and shown.media.blocks))


def _uses_model(vision: Vision, call: ForwardPass) -> bool:
    """Every module outside the towers is made to give NaN, to see whether any of it reaches a picture's embeddings.

    It does where a picture becomes rows of the embedding table, and in Gemma 3n, whose projector also serves text.
    """

    def spoil(_: Any, __: Any, output: Any) -> Any:
        return output * torch.nan if isinstance(output, Tensor) and output.is_floating_point() else output

    with ExitStack() as stack:
        for name, module in vision.runner.modules.model.named_modules():
            if any(place not in vision.frozen for place, _ in module.named_parameters(name, recurse=False)):
                stack.enter_context(module.register_forward_hook(spoil))
        seen = vision.see(call, vision.processor.sample.media[0].picture)
    return any(x.isnan().any() for x in (seen.features, *seen.deeper))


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


# Whether a model's forests can be split into chunks, and among ranks. It is proved the first time that it matters.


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
            trials = Trials(can, weights, model.placement, batch, split(batch, SMALLEST, SINGLE))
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
