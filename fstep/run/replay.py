"""Training one step of a run again, to see which of its examples did what. Nothing is written to the run."""

import math
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import torch

from fstep.data.example import Example
from fstep.parallel import Mesh
from fstep.run import preflight
from fstep.run.console import note
from fstep.run.diagnosis import Contribution, PendingUpdate
from fstep.run.folder import RunFolder
from fstep.run.request import Request
from fstep.run.run import Run
from fstep.storage import checkpoint

Progress = Callable[[Iterable[Any], int, str], Iterable[Any]]
_TOKENS, _CONTEXT, _TEXT = 3, 8, 60
_ROUNDING = {"fp32": 1e-4, "bf16": 1e-2, "fp16": 2e-3, "fp8": 5e-2}


class Token(msgspec.Struct, frozen=True):
    text: str
    before: str
    loss: float
    """-log p, in nats."""


class Share(msgspec.Struct, frozen=True):
    origin: str
    update: int
    loss: float
    """These add up to the step's loss."""
    weight: float
    """Its share of the step's count, such as of the target tokens."""
    gradient: float
    """These add up to 1 in each update."""
    non_finite: bool
    text: str
    """How its targets begin."""
    worst_tokens: list[Token]


class Replay(msgspec.Struct, frozen=True):
    step: int
    from_step: int
    loss: float | None
    logged_loss: float | None
    first_difference: int | None
    """The first step whose loss is not the logged one, beyond rounding."""
    skipped: str | None
    examples: list[Share]
    """Those that raise the loss most come first."""


class _Seen(NamedTuple):
    update: int
    example: Example
    part: Contribution
    non_finite: bool
    worst: list[Token]


def replay(request: Request, step: int, losses: Mapping[int, float | None], mesh: Mesh, progress: Progress) -> Replay:
    """`losses` are the logged ones, by step."""
    start, path = _nearest(request.folder, step, mesh)
    run = Run(preflight.to_replay(request, mesh, start, path))
    note("replay", f"step {step}, from {f'the checkpoint of step {start}' if path else 'the start'}")
    seen, differing = list[_Seen](), []

    def watch(update: PendingUpdate) -> None:
        faulty = set(update.at_fault())
        parts = progress(update.parts(), len(update.examples), "example")
        pairs = enumerate(zip(parts, update.examples, strict=True))
        # All at once, since running out of memory begins this again.
        seen.extend([_Seen(update.index, e, part, at in faulty, _worst(update, e)) for at, (part, e) in pairs])

    with run.loop() as loop:
        for number in progress(range(start + 1, step + 1), step - start, "step"):
            info = loop.step(watch if number == step else None)
            loss = info.metrics.get("loss")
            if number in losses and not _agree(loss, losses[number], run.model.execution.precision):
                differing.append(number)
    shares = _shares(seen, run.model.tokenizer)
    return Replay(step, start, loss, losses[step], min(differing, default=None), info.metrics.get("skipped"), shares)


def _nearest(folder: RunFolder, step: int, mesh: Mesh) -> tuple[int, Path | None]:
    """The last whole checkpoint before `step`."""
    for earlier in mesh.group.from_first_rank(lambda: [each for each in folder.checkpoints() if each < step])[::-1]:
        with suppress(checkpoint.DamageError):
            checkpoint.verify(path := folder.checkpoint(earlier), mesh, earlier)
            return earlier, path
    return 0, None


def _agree(found: float | None, expected: float | None, precision: str) -> bool:
    if found is None or expected is None:
        return found is expected
    return math.isclose(found, expected, rel_tol=_ROUNDING[precision], abs_tol=_ROUNDING[precision] / 10)


@torch.no_grad()
def _worst(update: PendingUpdate, example: Example) -> list[Token]:
    """The targets that the model found least likely, without dropout."""
    model, decode = update.model, update.model.tokenizer.decode
    places = [(tokens.ids, at) for tokens in example.sequences for at in tokens.targets.tolist()]
    if model.info.head == "reward" or not places:
        return []
    losses = -model(update.state.params, model.batch([example])).logprobs()
    worst = losses.topk(min(_TOKENS, len(places)))
    return [
        Token(decode(ids[at : at + 1].tolist()), decode(ids[max(0, at - _CONTEXT) : at].tolist()), loss)
        for loss, (ids, at) in zip(worst.values.tolist(), (places[n] for n in worst.indices.tolist()), strict=True)
    ]


def _shares(seen: list[_Seen], tokenizer: Any) -> list[Share]:
    """Ordered by what each adds to the loss, beyond what an average example of its size would."""
    names = list(seen[0].part.terms) if seen else []
    counts = {name: sum(float(each.part.terms[name].count) for each in seen) or 1.0 for name in names}
    shares = []
    for update, example, part, non_finite, worst in seen:
        loss = sum(float(term.total) / counts[name] for name, term in part.terms.items())
        weight, first = float(part.terms[names[0]].count) / counts[names[0]], example.sequences[0]
        text = tokenizer.decode(first.ids[first.targets[0] if len(first.targets) else 0 :][:_TEXT].tolist())
        shares.append(Share(example.origin, update, loss, weight, part.gradient, non_finite, text, worst))
    total = sum(share.loss for share in shares if math.isfinite(share.loss))
    excess = [share.loss - share.weight * total if math.isfinite(share.loss) else math.inf for share in shares]
    return [shares[at] for at in sorted(range(len(shares)), key=lambda at: (not shares[at].non_finite, -excess[at]))]
