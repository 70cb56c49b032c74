"""Each objective, and sampling, against its plain twin: the model's own forward in fp32, a sequence at a time."""

import functools
import random
import tempfile
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import attrs
import torch
from torch import Tensor

import fstep
from fstep import objectives
from fstep.data import Example, Tokens
from fstep.gpu_check import models
from fstep.gpu_check.check import Result, failure, verdict
from fstep.kernels import choice
from fstep.kernels.attention import ATTENTION
from fstep.kernels.fp8 import has_fp8
from fstep.models import Decoding, LoraConfig, Model
from fstep.models.decoding import Passes
from fstep.models.sampler import Request, Session
from fstep.models.slots import Slot, Slots
from fstep.objectives.interface import Objective, updates_of

Weights = dict[str, Tensor]
Load = Callable[..., tuple[Model, Weights]]


def _odd(completion_ids: list[list[int]], **_: Any) -> list[float]:
    return [sum(token % 2 for token in ids) / len(ids) + 0.01 * ids[0] for ids in completion_ids]


_SAMPLING: dict[str, Any] = {"max_new_tokens": 3, "temperature": 0.8}
# Each has its kind of example, its kind of head, and its objective for a model and that model's starting weights.
OBJECTIVES: dict[str, tuple[str, str, Callable[[Model, Weights], Objective]]] = {
    "sft": ("sequence", "lm", lambda model, start: objectives.sft(model)),
    "dpo": ("pair", "lm", objectives.dpo),
    "kto": ("labelled", "lm", objectives.kto),
    "reward": ("pair", "reward", lambda model, start: objectives.reward(model)),
    "distill": ("sequence", "lm", lambda model, start: objectives.distill(model, model, start)),
    "grpo": ("prompt", "lm", lambda m, start: objectives.grpo(m, [_odd], start, group_size=2, beta=0.1, **_SAMPLING)),
    "ppo": ("prompt", "value", lambda m, start: objectives.ppo(m, [_odd], start, beta=0.1, clip_low=0.9, **_SAMPLING)),
}
VARIANTS: dict[str, dict[str, Any]] = {
    "LoRA with dropout": {"lora": LoraConfig(dropout=0.1)},
    "LoRA, recomputed": {"lora": LoraConfig(dropout=0.1), "recompute": True},
    "QLoRA": {"lora": LoraConfig(), "quantize": "nf4"},
    "recomputed": {"recompute": True},
    "offloaded": {"offload": True},
    "QLoRA, recomputed and offloaded": {"lora": LoraConfig(), "quantize": "nf4", "recompute": True, "offload": True},
    "in chunks": {},
    "LoRA, in chunks and offloaded": {"lora": LoraConfig(dropout=0.1), "offload": True},
    "fp16": {"precision": "fp16"},
    "fp16, QLoRA in chunks": {"precision": "fp16", "lora": LoraConfig(), "quantize": "nf4"},
    "fp8": {"precision": "fp8"},
    "fp8, LoRA, recomputed": {"precision": "fp8", "lora": LoraConfig(), "recompute": True},
}
SAMPLERS: dict[str, dict[str, Any]] = {
    "sampling": {},
    "sampling with QLoRA": {"lora": LoraConfig(), "quantize": "nf4"},
    "sampling in fp16": {"precision": "fp16"},
}


def check(family: str, cases: Sequence[str], simulated: bool) -> Iterator[Result]:
    with tempfile.TemporaryDirectory() as folder:
        for case in cases:
            shape = models.small(family, simulated)
            if case in SAMPLERS and "num_experts_per_tok" in shape:  # so that rounding cannot change a token's experts
                shape["num_experts_per_tok"] = shape.get("num_experts") or shape["num_local_experts"]
            load = functools.partial(fstep.models.load, models.save(shape, Path(folder, case)))
            try:
                result = _sampling(load, case, simulated) if case in SAMPLERS else _gradients(load, case, simulated)
            except Exception:
                result = failure()
            yield {"name": f"{family}, {case}", **result}


def _gradients(load: Load, case: str, simulated: bool) -> Result:
    """The fast path may be off by twice what autocast alone costs the plain one, plus 1% of the gradient's norm.

    FP8 has four bits fewer than bf16, so it may be off by 16 times.
    """
    in_fp8 = "fp8" in case
    if in_fp8 and not has_fp8(torch.device("cuda")):
        return {"status": "skipped", "why": "it needs a card with FP8"}
    kind, head, make = OBJECTIVES.get(case, OBJECTIVES["sft"])
    load = functools.partial(load, head=head, device="cuda", **VARIANTS.get(case, {}))
    model, start = load()
    unit = 2 if simulated else 40
    if case == "the attention that was passed over" and not _pick_another_attention():
        return {"status": "skipped", "why": "only one kernel applies"}
    scale = 16.0 if model.execution.precision == "fp16" else None  # so low that no attempt is repeated
    state = fstep.init(_moved(start), fstep.optim.AdamW(1e-3), clip_norm=1.0, loss_scale=scale)
    window = updates_of(make(model, start), state.params, _examples(kind, unit), state.key).updates[0]
    routing = _Routing()

    def gradient(model: Model, budget: int = 10**6, topk: Callable[..., object] = routing.replay) -> Tensor:
        with mock.patch("torch.topk", topk):
            result = fstep.accumulate(make(model, start)).gradient(state, model.microbatches(window, budget))
        fstep.apply(state, result)
        return torch.cat([grad.flatten() for grad in result.grads.values()])

    wanted = gradient(load(precision="fp32", packed=False)[0], topk=routing.record)
    plain = load(packed=False, precision="bf16" if in_fp8 else model.execution.precision)[0]
    gradients = {"autocast_error": gradient(plain), "error": gradient(model)}
    budget = 4 * unit if "chunks" in case else 12 * unit
    if "chunks" in case:  # the first use proves the chunks and their kernel, which reads the device
        gradient(model, budget, topk=torch.topk)
    else:
        model = attrs.evolve(model, execution=attrs.evolve(model.execution, chunked=False))
    with _counting_syncs() as syncs:
        gradients["error_in_small_microbatches"] = gradient(model, budget)
    errors = {name: float((grads - wanted).norm() / wanted.norm()) for name, grads in gradients.items()}
    bound = (16 if in_fp8 else 2) * errors["autocast_error"] + 0.01
    good = all(error <= bound for error in errors.values())
    # torch's grouped matmul reads the experts' counts, except in bf16 since Hopper.
    grouped_on_device = model.execution.dtype == torch.bfloat16 and torch.cuda.get_device_capability() >= (9, 0)
    reads_once = len(syncs) == 1 or (hasattr(model.config, "num_experts_per_tok") and not grouped_on_device)
    result = {"status": verdict(good and reads_once and model.path == "packed"), "path": model.path, **errors}
    if "passed over" in case:
        result["kernel"] = _attention_in_use()[1]
    return result | {"reads": len(syncs)} | ({"lines": sorted(set(syncs))} if len(syncs) > 1 else {})


def _attention_in_use() -> tuple[choice.Shapes, str]:
    return next(
        (shapes, chosen.name)
        for (op, shapes), chosen in choice.CHOICES.items()
        if op is ATTENTION and shapes.dtype in choice.HALF
    )


def _pick_another_attention() -> bool:
    """As a resume would, whose run began on a machine where another kernel was the fastest."""
    shapes, chosen = _attention_in_use()
    others = [proof.name for proof in choice.proven(ATTENTION, shapes) if proof.name != chosen]
    if others:
        choice.adopt({contest: others[0] for contest, name in choice.PICKS.items() if name == chosen})
    return bool(others)


@torch.no_grad()
def _sampling(load: Load, case: str, simulated: bool) -> Result:
    """Greedy tokens must be the twin's likeliest, to rounding. Some samples end early, so that the batch shrinks.

    A second turn then goes on from the first one's cache, and two prompts are served.
    """
    load = functools.partial(load, **SAMPLERS[case])
    model, params = load(device="cuda")
    twin, _ = load(device="cuda", precision="fp32", packed=False)
    prompts = [example.sequences[0].ids.tolist() for example in _examples("prompt", 2 if simulated else 40)][:3]
    sample = functools.partial(fstep.models.sample, model, params, key=fstep.Key(0))
    steps = 21 if simulated else 80
    first = sample(prompts, 1, Decoding(2, temperature=0))
    stop = {first[0][0][1], first[1][0][1]}
    with _counting_syncs() as syncs:
        groups = sample(prompts, 1 if simulated else 4, Decoding(steps, temperature=0, stop=stop))
    pairs = [(prompt, tokens) for prompt, group in zip(prompts, groups, strict=True) for tokens in group]
    turns = pairs + _second_turn(model, params, prompts)
    if model.capabilities.packs_without_padding:
        turns += _in_slots(model, params, prompts)
    batch = twin.batch(Example((Tokens(p + t, [0] * len(p) + [1] * len(t)),)) for p, t in turns)
    logits = twin(params, batch).logits()
    behind = (logits.amax(-1) - logits.gather(-1, batch.targets.token[:, None])[:, 0]) / logits.std(-1)
    ended = all(not stop & {*tokens[:-1]} and (len(tokens) == steps or tokens[-1] in stop) for _, tokens in pairs)
    reads = -(-steps // 16) + (model.execution.precision == "fp16")  # the last looks for an overflow
    good = behind.mean() < 0.02 and behind.max() < 0.5 and ended and len(syncs) <= reads
    figures = {"behind_the_likeliest": float(behind.max()), "tokens": max(len(tokens) for _, tokens in pairs)}
    return {"status": verdict(good), **figures, "reads": len(syncs)}


def _second_turn(model: Model, params: Weights, prompts: list[list[int]]) -> list[tuple[list[int], list[int]]]:
    """Each context and its reply, where the first reply is followed by a tool's tokens."""
    session = Session(model, params, Decoding(4, temperature=0), remember=True)
    replies = session([Request(n, 0, prompt, 4) for n, prompt in enumerate(prompts)], fstep.Key(0))
    contexts = [[*p, *reply.ids, *p[::2]] for p, reply in zip(prompts, replies, strict=True)]
    replies = session([Request(n, 0, context, 4) for n, context in enumerate(contexts)], fstep.Key(0))
    return [(context, reply.ids) for context, reply in zip(contexts, replies, strict=True)]


@torch.no_grad()
def _in_slots(model: Model, params: Weights, prompts: list[list[int]]) -> list[tuple[list[int], list[int]]]:
    """Each prompt and its reply, as a server draws them: the second joins the first, and goes on from its start."""
    slots = Slots(model, Passes(model, params, 16))
    first = [prompts[0][index % len(prompts[0])] for index in range(40)]  # long enough to be worth caching
    turns: list[tuple[list[int], list[int]]] = []
    busy: list[Slot] = []
    for _ in range(2):
        prompt = [*busy[0].tokens, *prompts[0]] if busy else first
        started, logits = slots.start([prompt])
        busy.append(started[0])
        turns.append((prompt, logits.argmax(-1).tolist()))
        for _ in range(4):
            tokens = slots.advance(list(busy), [reply[-1] for _, reply in turns]).argmax(-1).tolist()
            for (_, reply), token in zip(turns, tokens, strict=True):
                reply.append(token)
    return turns


@contextmanager
def _counting_syncs() -> Iterator[list[str]]:
    """Afterwards the list has the line of each wait for the device."""
    lines: list[str] = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield lines
        finally:
            torch.cuda.set_sync_debug_mode("default")
    lines += [f"{Path(w.filename).name}:{w.lineno}" for w in caught if "called a synchronizing" in str(w.message)]


def _examples(kind: str, unit: int) -> list[Example]:
    """Prompts that share a stem, and completions of many lengths. Lengths are multiples of about `unit` tokens."""
    draw = random.Random(0)

    def tokens(most: int) -> list[int]:
        return draw.choices(range(3, 300), k=draw.randint(unit, most * unit))

    stem = tokens(4)
    examples = []
    for index in range(3 if unit < 10 else 12):
        prompt = (stem if index % 3 else []) + tokens(2)
        ends = [[] if kind == "prompt" else tokens(4) for _ in range(2 if kind == "pair" else 1)]
        sequences = tuple(Tokens(prompt + end, [0] * len(prompt) + [1] * len(end)) for end in ends)
        examples.append(Example(sequences, index, {"label": index % 2 > 0}))
    return examples


def _moved(start: Weights) -> Weights:
    """Add noise to the weights. A policy that equals its reference, or an adapter of zeros, would hide faults."""
    noise = {n: torch.randn(w.shape, generator=fstep.Key(0).fold(n).generator()).to(w) for n, w in start.items()}
    return {name: weight + 0.3 * weight.shape[-1] ** -0.5 * noise[name] for name, weight in start.items()}


class _Routing:
    """The experts that the twin chose, for every pass that is compared with it.

    Rounding breaks a near tie between two experts either way, and the gradient then jumps by several percent.
    """

    def __init__(self) -> None:
        self._topk = torch.topk
        self._seen: list[tuple[Tensor, Tensor]] = []

    def record(self, scores: Tensor, k: int, dim: int = -1) -> tuple[Tensor, Tensor]:
        values, chosen = self._topk(scores, k, dim)
        self._seen.append((scores.detach(), chosen))
        return values, chosen

    def replay(self, scores: Tensor, k: int, dim: int = -1) -> tuple[Tensor, Tensor]:
        """The paths order their tokens differently, so a token is known by its scores."""
        theirs, chosen = map(torch.cat, zip(*self._seen, strict=True))
        chosen = chosen[torch.cdist(scores.detach().float(), theirs).argmin(-1)]
        return scores.gather(dim, chosen), chosen
