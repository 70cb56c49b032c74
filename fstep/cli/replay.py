"""`fstep replay`: one step's examples, by their share of its loss and its gradient."""

import json
import math
import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import msgspec
from tqdm import tqdm

from fstep.errors import printable
from fstep.run import setup
from fstep.run.console import note, number
from fstep.run.replay import Replay, Share, replay
from fstep.run.request import Request


def show(request: Request, step: int, losses: Mapping[int, float | None], as_json: bool) -> None:
    config = request.config
    mesh = setup.make_mesh(config.execution)
    with setup.determinism(config.execution):
        found = replay(request, step, losses, mesh, _progress)
    if found.first_difference:
        note(
            "warning",
            f"from step {found.first_difference} on, the loss differs from the log, so this is not quite the step that "
            "the run took. Your own functions may have changed or may not be deterministic, or the layout is another.",
        )
    if mesh.rank == 0:
        # msgspec writes what is not finite as null, and json escapes every character that a terminal could obey.
        print(json.dumps(json.loads(msgspec.json.encode(found)), indent=2) if as_json else "\n".join(_lines(found)))
    mesh.close()


def _progress(items: Iterable[Any], total: int, unit: str) -> Iterable[Any]:
    pace = 0.1 if sys.stderr.isatty() else 30  # a log gets a line now and then
    return tqdm(items, total=total, unit=unit, desc=f"Replaying {unit}s", delay=pace, mininterval=pace, leave=False)


def _lines(found: Replay) -> Iterator[str]:
    skipped = f" It was skipped: {found.skipped}." if found.skipped else ""
    yield f"Step {found.step}: the loss is {number(found.loss)}, and the log has {number(found.logged_loss)}.{skipped}"
    yield f"\n{'loss':>9}{'weight':>9}{'gradient':>10}  example"
    several = any(share.update for share in found.examples)
    for share in found.examples:
        remarks = f", in update {share.update + 1}" * several + ": NOT FINITE" * share.non_finite
        gradient = f"{share.gradient:.1%}" if math.isfinite(share.gradient) else "-"
        yield f"{share.loss:9.4f}{share.weight:9.1%}{gradient:>10}  {_text(share.origin, 4096)}{remarks}"
        yield from (f"{'':30}{line}" for line in _details(share))


def _details(share: Share) -> Iterator[str]:
    yield _text(share.text, 90)
    for token in share.worst_tokens:
        yield f"{token.loss:5.1f} nats: ...{_text(token.before[-40:], 80)}[{_text(token.text, 40)}]"


def _text(text: str, width: int) -> str:
    line = printable(text).replace("\n", "\\n")
    return line if len(line) <= width else line[: width - 3] + "..."
