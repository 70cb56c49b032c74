"""`fstep replay`: train one step of a run again, and list its examples by their share of the loss and the gradient."""

import functools
import json
import math
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import torch
from tqdm import tqdm

from fstep.data.example import Example
from fstep.errors import one_line
from fstep.parallel import Mesh
from fstep.run import preflight, setup
from fstep.run.console import note, number, shorten
from fstep.run.diagnosis import Contribution, PendingUpdate
from fstep.run.folder import RunFolder
from fstep.run.request import Request
from fstep.run.restoring import say_corrections
from fstep.run.run import Run
from fstep.storage import checkpoint

Logged = Mapping[int, Mapping[str, Any]]
"""The run's metrics, by step."""
_WORST_TOKENS = 3  # shown of each example
_CONTEXT_TOKENS = 8  # shown before each of those
_TEXT_TOKENS = 60
_LOSS_TOLERANCES = {"fp32": 1e-4, "bf16": 1e-2, "fp16": 2e-3, "fp8": 5e-2}
"""How far a loss may lie from the logged one. A replay keeps the run's settings, so `SPLIT_TOLERANCES` are too wide."""


class Token(msgspec.Struct, frozen=True):
    text: str
    before: str
    loss: float
    """-log p, in nats."""


class ExampleShare(msgspec.Struct, frozen=True):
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


class Report(msgspec.Struct, frozen=True):
    step: int
    from_step: int
    loss: float | None
    logged_loss: float | None
    first_difference: int | None
    """The first step whose loss is not the logged one, beyond rounding. In an exact run, any bit counts."""
    equal_bits: bool
    """Whether every step that was replayed has the logged loss and gradient norm, to the bit."""
    skipped: str | None
    examples: list[ExampleShare]
    """Those that raise the loss most come first."""


class _Seen(NamedTuple):
    update: int
    example: Example
    part: Contribution
    non_finite: bool
    worst_tokens: list[Token]


def replay(request: Request, step: int, logged: Logged, as_json: bool) -> None:
    """Replay `step`, and print the report. Nothing is written to the run."""
    mesh = setup.make_mesh(request.config.execution)
    with mesh.process_settings, setup.determinism(request.config.execution):
        report = _train_again(request, step, logged, mesh)
    if report.first_difference:
        other = "another processor or version of a library" if mesh.exact else "another layout"
        note(
            "warning",
            f"from step {report.first_difference} on, the replay differs from the log, so this is not quite the step "
            f"that the run took. It may have had {other} then, or another [execution] in the steps before this one. "
            "Any functions of your own may also have changed, or may not be deterministic.",
        )
    if mesh.rank == 0:
        # msgspec writes what is not finite as null, and json escapes every character that a terminal could obey.
        print(json.dumps(json.loads(msgspec.json.encode(report)), indent=2) if as_json else "\n".join(_table(report)))
    mesh.close()


def _train_again(request: Request, step: int, logged: Logged, mesh: Mesh) -> Report:
    start, path = _checkpoint_before(request.folder, step, mesh)
    run = Run(preflight.to_replay(request, mesh, start, path))
    if record := request.folder.record:
        say_corrections(record, run.model)
    note("replay", f"step {step}, from {f'the checkpoint of step {start}' if path else 'the start'}")
    seen: list[_Seen] = []

    def watch(update: PendingUpdate) -> None:
        faulty = set(update.at_fault())
        parts = _progress(update.parts(), len(update.examples), "example")
        new = [
            _Seen(update.index, example, part, index in faulty, _worst_tokens(update, example))
            for index, (part, example) in enumerate(zip(parts, update.examples, strict=True))
        ]
        seen.extend(new)  # all at once, since running out of memory begins this again

    first_difference = None
    equal_bits = True
    with run.loop() as loop:
        for current in _progress(range(start + 1, step + 1), step - start, "step"):
            row = loop.step(watch if current == step else None).metrics
            loss = row.get("loss")
            then = logged.get(current, row)
            equal_bits &= all(row.get(key) == then.get(key) for key in ("loss", "grad_norm"))
            if not (equal_bits if mesh.exact else _agrees(loss, then.get("loss"), run.model.execution.precision)):
                first_difference = first_difference or current
    shares = _shares(seen, run.model.tokenizer)
    return Report(step, start, loss, logged[step].get("loss"), first_difference, equal_bits, row.get("skipped"), shares)


def _checkpoint_before(folder: RunFolder, step: int, mesh: Mesh) -> tuple[int, Path | None]:
    """Find the last undamaged checkpoint before `step`, and return its step and its path."""
    earlier_steps = mesh.group.from_first_rank(lambda: [saved for saved in folder.checkpoints() if saved < step])
    for earlier in reversed(earlier_steps):
        mesh.group.on_first_rank(functools.partial(folder.fetch, folder.checkpoint(earlier)))
        with suppress(checkpoint.DamageError):
            checkpoint.verify(folder.checkpoint(earlier), mesh, earlier)
            return earlier, folder.checkpoint(earlier)
    return 0, None


def _progress(items: Iterable[Any], total: int, unit: str) -> Iterable[Any]:
    pace = 0.1 if sys.stderr.isatty() else 30  # a log gets a line now and then
    return tqdm(items, total=total, unit=unit, desc=f"Replaying {unit}s", delay=pace, mininterval=pace, leave=False)


def _agrees(loss: float | None, logged: float | None, precision: str) -> bool:
    if loss is None or logged is None:
        return loss is logged
    return math.isclose(loss, logged, rel_tol=_LOSS_TOLERANCES[precision], abs_tol=_LOSS_TOLERANCES[precision] / 10)


@torch.no_grad()
def _worst_tokens(update: PendingUpdate, example: Example) -> list[Token]:
    """List the targets that the model finds least likely, without dropout."""
    model = update.model
    targets = [(tokens.ids, position) for tokens in example.sequences for position in tokens.targets.tolist()]
    if model.info.head == "reward" or not targets:
        return []
    losses = -model(update.state.params, model.batch([example])).logprobs()
    worst = []
    for index in losses.topk(min(_WORST_TOKENS, len(targets))).indices.tolist():
        ids, position = targets[index]
        before = model.tokenizer.decode(ids[max(0, position - _CONTEXT_TOKENS) : position].tolist())
        worst.append(Token(model.tokenizer.decode([int(ids[position])]), before, losses[index].item()))
    return worst


def _shares(seen: list[_Seen], tokenizer: Any) -> list[ExampleShare]:
    """Work out each example's share, and order them by what each adds to the loss beyond an average one of its size."""
    names = list(seen[0].part.terms) if seen else []
    counts = {name: sum(float(entry.part.terms[name].count) for entry in seen) or 1.0 for name in names}
    shares = []
    for update, example, part, non_finite, worst in seen:
        loss = sum(float(term.total) / counts[name] for name, term in part.terms.items())
        weight = float(part.terms[names[0]].count) / counts[names[0]]
        tokens = example.sequences[0]
        start = tokens.targets[0] if len(tokens.targets) else 0
        text = tokenizer.decode(tokens.ids[start : start + _TEXT_TOKENS].tolist())
        shares.append(ExampleShare(example.origin, update, loss, weight, part.gradient, non_finite, text, worst))
    total = sum(share.loss for share in shares if math.isfinite(share.loss))

    def excess(share: ExampleShare) -> float:
        return share.loss - share.weight * total if math.isfinite(share.loss) else math.inf

    return sorted(shares, key=lambda share: (not share.non_finite, -excess(share)))


def _table(report: Report) -> Iterator[str]:
    skipped = f" It was skipped: {report.skipped}." if report.skipped else ""
    losses = f"the loss is {number(report.loss)}, and the log has {number(report.logged_loss)}"
    yield f"Step {report.step}: {losses}.{skipped}"
    if report.equal_bits:
        yield "The loss and the gradient's norm are the logged ones, to the bit."
    yield f"\n{'loss':>9}{'weight':>9}{'gradient':>10}  example"
    has_several_updates = any(share.update for share in report.examples)
    for share in report.examples:
        remarks = f", in update {share.update + 1}" if has_several_updates else ""
        remarks += ": NOT FINITE" if share.non_finite else ""
        gradient = f"{share.gradient:.1%}" if math.isfinite(share.gradient) else "-"
        yield f"{share.loss:9.4f}{share.weight:9.1%}{gradient:>10}  {_cell(share.origin, 4096)}{remarks}"
        yield f"{'':30}{_cell(share.text, 90)}"
        for token in share.worst_tokens:
            yield f"{'':30}{token.loss:5.1f} nats: ...{_cell(token.before[-40:], 80)}[{_cell(token.text, 40)}]"


def _cell(text: str, width: int) -> str:
    return shorten(one_line(text), width)
