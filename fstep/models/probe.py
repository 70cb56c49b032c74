"""The probe, which compares each fast way to run a model with its own forward, on a short batch.

Packing, pictures in a pack and tensor parallelism are checked on loading. Splitting an example into chunks, or among
ranks, is checked the first time that it matters.
"""

import functools
import math
import sys
import warnings
from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING, Any, NamedTuple

import attrs
import torch
from torch import Tensor, nn

from fstep.core.rank_group import SINGLE
from fstep.core.rng import Key, global_generators, seeded
from fstep.core.state import Params
from fstep.data.batch import Forest, forest
from fstep.data.example import Example, Tokens
from fstep.data.split import SMALLEST, Split, split, unsplit
from fstep.errors import InputError
from fstep.hf import meta_model, patch
from fstep.hf.quantized import Weights
from fstep.kernels.backends import true_fp32
from fstep.kernels.choice import HALF
from fstep.models import mixers, padded
from fstep.models.capabilities import Capabilities, LogitTransform
from fstep.models.execution import Execution
from fstep.models.forward_pass import ForwardPass
from fstep.models.routing import Recorder
from fstep.models.runner import OwnCache, Runner
from fstep.models.vision import Vision
from fstep.models.weights import Placement

if TYPE_CHECKING:
    from fstep.models.model import Model

_TOLERANCE = 2e-4  # of the largest value; rounding in real models stays ten times below
_GRADIENT_TOLERANCE = 5e-3  # of each one's norm


@torch.no_grad()
@true_fp32()
def find_capabilities(
    model: Any, weights: Weights, placement: Placement, device: torch.device, reward: bool, packed: bool
) -> Capabilities:
    """The fastest way to run `model`, a meta model, that gives what its own forward gives on `weights`."""
    config = model.config.get_text_config()
    batch = _probe_batch(model, device)
    # Only eager attention shows its dropout, and SDPA has no soft cap.
    plain = Runner(model, "eager", placement)
    call = ForwardPass(plain.supply(weights, whole=placement.splits_blocks), key=Key(0))
    recorder = Recorder()
    try:
        with seeded(Key(0)):
            before = [generator.get_state() for generator in global_generators()]
            expected = _one_by_one(plain, attrs.evolve(call, routing=recorder), batch, to_head=reward)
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
    dropout = bool(call.dropped)
    if not reward:
        _check_causal(model, placement, call, batch, expected)
    transform = LogitTransform() if reward else _find_logit_transform(plain, call, batch)
    capabilities = Capabilities(plain, width=width, dropout=dropout, layerdrop=draws, logit_transform=transform)
    capabilities = attrs.evolve(capabilities, picks=recorder.picks(len(batch.spans), batch.spans[-1].length))
    trials = _Trials(capabilities, weights, placement, batch)
    if transform and not reward and not _head_gives(expected, trials, packed):
        trials = _Trials(attrs.evolve(capabilities, logit_transform=None), weights, placement, batch)
    if not packed:
        return attrs.evolve(trials.capabilities, why_plain="packing is turned off")
    return find_path(trials, model)


def _probe_batch(model: Any, device: torch.device) -> Forest:
    """Three sequences: two with one prefix, and a stranger between them."""
    vocabulary = model.get_input_embeddings().weight.shape[0]
    prefix, first, last, stranger = torch.randint(vocabulary, (4, 5), generator=Key(0).generator()).tolist()
    sequences = [prefix + first, stranger, prefix + last[:3]]
    return forest([Example(tuple(Tokens(ids, [0] * len(ids)) for ids in sequences))]).to(device)


def _by_sequence(rows: Tensor, batch: Forest) -> list[Tensor]:
    return list(rows.split([span.length for span in batch.spans]))


def _one_by_one(runner: Runner, call: ForwardPass, batch: Forest, to_head: bool) -> Tensor:
    """Run a sequence at a time. The result has a row for each token of each."""
    paths = _by_sequence(batch.paths, batch)
    return torch.cat([runner.run(call, batch.tokens[path], batch.ids[path], None, to_head)[0] for path in paths])


def _close(actual: Tensor, expected: Tensor, tolerance: float = _TOLERANCE) -> bool:
    return actual.shape == expected.shape and bool((actual - expected).abs().max() <= tolerance * expected.abs().max())


def _check_causal(model: Any, placement: Placement, call: ForwardPass, batch: Forest, logits: Tensor) -> None:
    """Refuse a model whose logits are not finite, or differ on the prefix that two sequences share."""

    def looks_ahead(logits: Tensor) -> bool:
        first, _, last = _by_sequence(logits, batch)
        shared = batch.spans[-1].shared
        return not _close(first[:shared], last[:shared], 5e-3)  # this one refuses, so it leaves more room

    if not logits.isfinite().all():
        raise InputError("model.name: the model's output is not finite. Check its weights.")
    if looks_ahead(logits):  # or it has dropout, so look again without
        runner = Runner(meta_model.clone(model).eval(), "eager", placement)
        with seeded(Key(0)):
            logits = _one_by_one(runner, attrs.evolve(call, key=None), batch, to_head=False)
        if looks_ahead(logits):
            raise InputError(
                f"model.name: this {model.config.get_text_config().model_type} model's predictions depend on the "
                "tokens that follow, so it cannot learn to predict them. Give a causal language model."
            )


def _find_logit_transform(runner: Runner, call: ForwardPass, batch: Forest) -> LogitTransform | None:
    """Measure what follows the head by feeding it known values: a soft cap rarely bites on a short probe."""
    values = torch.tensor([2.0**-20, 2.0**60, -300, -20, -1, 0, 3, 50], device=batch.tokens.device)

    def substitute(_: object, __: object, output: Tensor) -> Tensor:
        return values[: output.shape[-2], None].expand_as(output).clone()

    try:
        with runner.modules.head.register_forward_hook(substitute):
            (seen,) = runner.run(call, batch.tokens[: len(values)], batch.ids[: len(values)], None, to_head=False)
        scale = (seen[0, 0] / values[0]).item()
        cap = seen[1, 0].item()
        transform = LogitTransform(1.0 if math.isclose(scale, 1, rel_tol=1e-6) else scale, cap if cap < 2**30 else None)
    except Exception:
        return None
    elementwise = _close(transform(values[2:, None]).expand_as(seen[2:]), seen[2:], 1e-5)
    return transform if elementwise else None


def _head_gives(logits: Tensor, trials: "_Trials", with_gradients: bool) -> bool:
    """Whether the head and the measured transform, run apart from the model, give its own `logits`."""
    capabilities = trials.capabilities
    try:
        features = trials.features(with_gradients)
        return _close(capabilities.logits(torch.float32, capabilities.head_weights(trials.call()), features), logits)
    except Exception:
        return False


def find_path(trials: "_Trials", model: Any) -> Capabilities:
    """The trials' capabilities, with the first path that gives the output and the gradients of `model`'s forward."""
    config = model.config.get_text_config()
    base, placement, batch = trials.capabilities, trials.placement, trials.batch
    # These follow the index in the pack, and only beyond the probe's length.
    indexed = [name for name in ("attention_chunk_size", "attn_temperature_tuning") if getattr(config, name, None)]
    for defers in (True, False) if batch.tokens.is_cuda else (False,):
        runner = Runner(model, mixers.IMPLEMENTATION, placement, defers=defers)
        why, call = (f"it has {indexed[0]}", None) if indexed else trials.fault(runner)
        if call:
            break
    if call and call.mixers:
        longest, why = _max_packed_length(config, call.windows)
        per_token = sum(count for (_, unit), count in call.cached.items() if unit == "token")
        per_sequence = sum(count for (_, unit), count in call.cached.items() if unit == "sequence")
        capabilities = attrs.evolve(base, cached_per_token=per_token, cached_per_sequence=per_sequence)
        return attrs.evolve(capabilities, packed=runner, max_packed_length=longest, why_plain=why)

    longest, why_short = _max_packed_length(config, {})
    own_cache = base.width > 1 and _own_cache_is_right(base, trials.call(), batch)
    why = why or "its layers are of no kind that packs"
    capabilities = attrs.evolve(base, why_plain=why, max_packed_length=longest, own_cache=own_cache)
    if tokenwise := _tokenwise_modules(base, trials.call(), batch):
        runner = Runner(model, base.plain.template.config._attn_implementation, placement, tokenwise)
        if trials.fault(runner)[1]:
            return attrs.evolve(capabilities, packed=runner, why_plain="; ".join(filter(None, (why_short, why))))
    return capabilities


class _Outcome(NamedTuple):
    output: Tensor
    gradients: list[Tensor]
    call: ForwardPass
    leaks: bool = False
    """Whether a token reached a sequence that it is not part of."""


@attrs.define(eq=False)
class _Trials:
    """Runs of the probe's batch, with the gradients of the embeddings and of every weight that is no matrix.

    Those are the weights that the mixers use themselves. The matrices' gradients would take the model's memory again.
    """

    capabilities: Capabilities
    weights: Weights
    placement: Placement
    batch: Forest
    split: Split | None = None

    def call(self, weights: Weights | None = None, key: Key | None = None) -> ForwardPass:
        supply = self.capabilities.plain.supply(weights or self.weights, whole=self.placement.splits_blocks)
        # Backward would keep the fp32 copy of every 16-bit weight.
        has_16_bits = any(isinstance(weight, Tensor) and weight.dtype in HALF for weight in self.weights.values())
        return ForwardPass(supply, key, Execution(recompute=has_16_bits), self.capabilities.dropout)

    def features(self, with_gradients: bool) -> Tensor:
        """The plain path's output. `with_gradients`, it comes from the run that `fault` will need anyway."""
        if with_gradients:
            with suppress(Exception):  # `fault` reports it
                return self._expected.output
        with seeded(Key(0)):
            return _one_by_one(self.capabilities.plain, self.call(key=Key(0)), self.batch, self.capabilities.to_head)

    def fault(self, runner: Runner) -> tuple[str, ForwardPass | None]:
        """What is wrong with this way to run the model, or else the call that it made."""
        try:
            actual, expected = self._run(runner), self._expected
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            return str(error) if isinstance(error, mixers.UnsupportedError) else f"it raised {error!r:.100}", None
        if actual.leaks:
            return "one of its layers would mix the sequences of a pack", None
        if not _close(actual.output, expected.output):
            return "its packed output differs from its own forward's", None
        floor = 0.01 * sum(gradient.norm() for gradient in expected.gradients) / max(len(expected.gradients), 1)
        pairs = zip(actual.gradients, expected.gradients, strict=True)
        if not all((a - b).norm() <= _GRADIENT_TOLERANCE * (b.norm() + floor) for a, b in pairs):
            return "its packed gradient differs from its own forward's", None
        return "", actual.call

    @functools.cached_property
    def _expected(self) -> _Outcome:
        return self._run(self.capabilities.plain)

    def _run(self, runner: Runner) -> _Outcome:
        batch = self.batch
        embedding = runner.modules.model.get_input_embeddings()
        small = {
            name: weight.detach().float().requires_grad_()
            for name, weight in self.weights.items()
            if type(weight) is Tensor and weight.is_floating_point() and (weight.ndim < 2 or 1 in weight.shape)
        }
        detached = {name: weight.detach() for name, weight in self.weights.items() if isinstance(weight, Tensor)}
        call = self.call({**self.weights, **detached, **small}, Key(0))
        scale = torch.ones(embedding.weight.shape[1], device=batch.tokens.device, requires_grad=True)
        gate = torch.ones_like(batch.tokens, dtype=scale.dtype).requires_grad_()

        def watch(_: Any, __: Any, x: Tensor) -> Tensor:
            by_node = not runner.shared and x.shape[:-1] == (1, len(gate))
            return x * scale * gate[:, None] if by_node else x * scale

        with torch.enable_grad(), seeded(Key(0)), embedding.register_forward_hook(watch):
            if runner is self.capabilities.plain:
                output = _one_by_one(runner, call, batch, self.capabilities.to_head)
            else:
                call = attrs.evolve(call, split=self.split)
                output = runner.run(call, batch.tokens, batch.ids, batch, self.capabilities.to_head)[0][batch.paths]
            if not output.requires_grad:  # in inference mode
                return _Outcome(output, [], call)
            upstream = torch.randn(output.shape, generator=Key(1).generator()).to(output)
            # Only this output may depend on the first sequence's last token. Without it, that token's gradient is
            # exactly zero, so a leak shows even where it is below the tolerances.
            leaf = batch.spans[0].length - 1
            upstream[leaf] = 0
            inputs = [gate, scale, *small.values()]
            by_node, *gradients = torch.autograd.grad(output, inputs, upstream, materialize_grads=True)
        return _Outcome(output.detach(), gradients, call, leaks=bool(by_node[leaf]))


def _tokenwise_modules(capabilities: Capabilities, call: ForwardPass, batch: Forest) -> list[str]:
    """The names of the modules that are seen to treat each token alone."""
    model, head, *_ = capabilities.plain.modules
    try:
        with padded.watching(model, meta_model.layers(model), head) as names, seeded(Key(0)):
            _one_by_one(capabilities.plain, call, batch, capabilities.to_head)
    except Exception:
        return []
    return names


def _own_cache_is_right(capabilities: Capabilities, call: ForwardPass, batch: Forest) -> bool:
    """Try the model's own cache: two sequences fork from their common prefix, and one of them ends."""
    first, _, last = _by_sequence(batch.tokens[batch.paths], batch)
    shared = batch.spans[-1].shared
    try:
        with seeded(Key(0)):
            cache = OwnCache(capabilities.plain, call, capabilities.to_head)
            cache.feed(last[None, :shared])
            cache.select([0, 0], last.device)
            cache.feed(torch.stack([first[shared], last[shared]])[:, None])
            cache.select([1], last.device)
            actual = torch.cat([cache.feed(last[None, index, None]) for index in range(shared + 1, len(last))])
            return _close(actual, capabilities.plain.run(call, last, last, None, to_head=False)[0][shared + 1 :])
    except Exception:
        return False


def _max_packed_length(config: Any, windows: dict[int | None, int | None]) -> tuple[float, str]:
    """The longest sequence that packs, and why. What shows only at length cannot be probed, so the config is read."""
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


@torch.no_grad()
@true_fp32()
def find_picture_path(vision: Vision, capabilities: Capabilities, call: ForwardPass, device: torch.device) -> Vision:
    """`vision`, with the path that its pictures take and what they cost."""
    plain, packed = capabilities.plain, capabilities.packed
    tokens = vision.processor.sample
    stranger = Tokens([tokens.ids[0], vision.text, vision.text], [0] * 3)
    batch = forest([Example((stranger, tokens))]).to(device)
    path = batch.paths[len(stranger) :]
    work: list[int] = []

    def count(module: Any, _: Any, output: Tensor) -> None:
        work.append(output.numel() * module.in_features)

    try:
        with ExitStack() as stack:
            for name, module in plain.modules.model.named_modules():
                if isinstance(module, nn.Linear) and f"{name}.weight" in (*vision.frozen, *vision.trained):
                    stack.enter_context(module.register_forward_hook(count))
            plain_call, ids = vision.alone(call, tokens, batch.tokens[path])
            expected = plain.run(plain_call, ids, batch.ids[path], None, capabilities.to_head)[0]
            del plain_call  # it holds the towers in fp32
    except (InputError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        raise InputError(f"model.name: this model's own forward fails on a picture: {error!r:.300}") from error
    # Frozen towers have no backward, which is two thirds of a token's work.
    per_token = sum(work) / sum(end - start for start, end, _ in tokens.media) / (1 if vision.trained else 3)
    in_layers = sum(
        call.weights.weights[name].shape.numel() for names in plain.layer_weight_names.values() for name in names
    )
    vision = attrs.evolve(vision, cost=per_token / max(in_layers, 1))
    if not packed or capabilities.pads:
        return attrs.evolve(vision, why_plain="only the packed path takes them")
    try:
        if not vision.trained and _uses_model(vision, call):
            vision = attrs.evolve(vision, uses_model=True)
        call = vision.in_forest(call, batch)
        actual = packed.run(call, batch.tokens, batch.ids, batch, capabilities.to_head)[0][path]
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        return attrs.evolve(vision, why_plain=f"it raised {error!r:.100}")
    why = "" if _close(actual, expected) else "their packed output differs from its own"
    return attrs.evolve(vision, why_plain=why, looks_ahead=bool(call.media and call.media.blocks))


def _uses_model(vision: Vision, call: ForwardPass) -> bool:
    """Whether a module outside the towers shapes a picture's embeddings. Each is made to give NaN, to see.

    One does where a picture becomes rows of the embedding table, and in Gemma 3n, whose projector also serves text.
    """

    def spoil(_: Any, __: Any, output: Any) -> Any:
        return output * torch.nan if isinstance(output, Tensor) and output.is_floating_point() else output

    with ExitStack() as stack:
        for owner, module in vision.runner.modules.model.named_modules():
            if any(name not in vision.frozen for name, _ in module.named_parameters(owner, recurse=False)):
                stack.enter_context(module.register_forward_hook(spoil))
        seen = vision.see(call, vision.processor.sample.media[0].picture)
    return any(x.isnan().any() for x in (seen.features, *seen.deeper))


@torch.no_grad()
@true_fp32()
def check_split_blocks(capabilities: Capabilities, weights: Weights, device: torch.device) -> None:
    """Compare the tensor-parallel model with the unsplit one, a layer at a time."""
    runner = capabilities.packed or capabilities.plain
    batch = _probe_batch(runner.modules.model, device)
    tokens, ids = (x if capabilities.packed else x[: batch.spans[0].length] for x in (batch.tokens, batch.ids))
    unsplit_outputs: dict[str, Tensor] = {}

    def refusal(fault: str) -> InputError:
        return InputError(f"execution.tensor_parallel: {fault}. Use shard = true in place of tensor parallelism.")

    def compare(name: str, _: object, __: object, output: Any) -> None:
        hidden = output[0] if isinstance(output, tuple) else output
        if not _close(hidden, unsplit_outputs.setdefault(name, hidden)):
            raise refusal(f"split by the model's plan, {name} gives another result")

    with ExitStack() as stack, seeded(Key(0)):
        for name, layer in meta_model.layers(runner.modules.model).items():
            stack.enter_context(layer.register_forward_hook(functools.partial(compare, name)))
        for whole in (True, False):
            call = ForwardPass(runner.supply(weights, whole=whole), key=Key(0))
            try:
                runner.run(call, tokens, ids, batch if capabilities.packed else None, capabilities.to_head)
            except RuntimeError as error:
                raise refusal(f"this model fails when split ({error})") from error


def of(model: "Model", params: Params, batch: Forest) -> Split | None:
    """How `batch` is split. A forest that was cut to no budget is chunked only if it is a single example."""
    if not model.capabilities.packs_without_padding:
        return None
    budget = batch.budget or (model.execution.microbatch_tokens if len(batch.examples) == 1 else None)
    packs = model.capabilities.packs(batch.examples)
    chunks = split(batch, budget if model.execution.chunked else None, model.placement.context) if packs else None
    if model.placement.divided and model.execution.chunked:
        chunks = _in_lockstep(model, batch, chunks, packs)
    if chunks and (why := obstacle(model, params)):
        warnings.warn(f"An example that is over the budget runs whole, since {why}.", stacklevel=1)
        return None
    return chunks


def _in_lockstep(model: "Model", batch: Forest, chunks: Split | None, packs: bool) -> Split | None:
    """`chunks`, with repeats up to the most that any rank has, since each chunk visits every rank's experts."""
    own = len(chunks.chunks) if chunks else 1
    most = model.ranks.all_reduce_max(own if packs else sys.maxsize)
    if most == sys.maxsize:  # a rank is on the plain path, which has no chunks
        return split(batch, None, model.placement.context) if packs else None
    return attrs.evolve(chunks or unsplit(batch), repeats=most - own) if most > own else chunks


def obstacle(model: "Model", params: Params, longest: int = 0) -> str:
    """Why sequences of up to `longest` tokens cannot be split, if so. Ranks that share weights must ask together."""
    capabilities = model.capabilities
    if not capabilities.packed or capabilities.pads or longest > capabilities.max_packed_length:
        return f"this {model.config.model_type} model's path is {capabilities.describe()}"
    if capabilities.vision and capabilities.vision.looks_ahead:
        return f"this {model.config.model_type} model attends both ways within a picture"
    if model.info.router_balance and (why := patch.why_no_routers_in_chunks()):
        return why
    if not capabilities.splitting:
        batch = _probe_batch(capabilities.packed.template, model.device)
        weights = model.meta_model.placed(model.weights(params))
        with torch.no_grad(), true_fp32():
            trials = _Trials(capabilities, weights, model.placement, batch, split(batch, SMALLEST, SINGLE))
            capabilities.splitting.append(trials.fault(capabilities.packed)[0])
    fault = capabilities.splitting[0]
    return fault and f"this {model.config.model_type} model fails the check in chunks ({fault})"


def require(key: str, model: "Model", params: Params, longest: int = 0) -> None:
    """Refuse the setting `key` if examples cannot be split."""
    if why := obstacle(model, params, longest):
        raise InputError(
            f"{key} cannot split an example, since {why}. Leave the key out. To save memory, try execution.recompute, "
            "execution.offload, execution.shard or a lower data.max_length."
        )
