"""What a run does only for a stream: check its files on a resume, and follow what its later rows bring."""

from pathlib import Path
from typing import Any

from fstep.core.state import TrainState
from fstep.data.buffers import CHANGED, KEY, Position, from_stored
from fstep.data.read.rows import damaged_position
from fstep.data.stream import Stream
from fstep.data.windows import Windows
from fstep.errors import InputError
from fstep.run import migrate, recipe, restoring
from fstep.run.callbacks import StepInfo
from fstep.run.config.sections import IN_MEMORY
from fstep.run.console import note
from fstep.run.folder import RunFolder
from fstep.run.record import Record
from fstep.storage import checkpoint

_STAMP = "data.path"


def stamp(windows: Windows, past: Record | None, latest: Path | None, folder: RunFolder) -> dict[str, str]:
    """Check a stream's files, and return their stamp as an entry for `Record.sources`.

    What the run has read of them may not change. The rest may, so that a file that was cut short can be fetched again.
    """
    if not isinstance(windows, Stream):
        return {}
    stamp = windows.stamp()
    if past and latest and not (stamp and stamp == past.sources.get(_STAMP)):
        if not windows.is_unchanged(_position(latest)):
            recipe.refuse([f"data.path: {CHANGED}"], folder)
        if stamp:
            note(
                "warning",
                "the files of data.path were written, or copied, since the run last ran. What it has read of them "
                "looks the same, so it goes on, and reads the rest as it is now.",
            )
    return {_STAMP: stamp} if stamp else {}


def check_replay(windows: Windows, past: Record, folder: RunFolder) -> None:
    """Refuse to replay a stream whose rows have changed. The last checkpoint answers for those after the first."""
    if not isinstance(windows, Stream) or windows.stamp() == past.sources.get(_STAMP):
        return
    refusal = f"{folder.shown()} cannot be replayed"
    if past.plan.config.data.path == IN_MEMORY:
        raise InputError(f"{refusal}, because it streamed rows from Python and not from a file.")
    if (saved := folder.checkpoints()) and not windows.is_unchanged(_position(saved[max(saved)])):
        raise InputError(f"{refusal}. data.path: {CHANGED}. Restore them first.")
    note("warning", "the files of data.path were written, or copied, since the run last ran, so its rows may differ.")


def _position(path: Path) -> Any:
    progress = checkpoint.load_progress(path, migrate.checkpoint(path))
    if KEY not in progress:
        raise damaged_position("it is missing")
    return progress[KEY]


class Follower:
    """The callback that reports each new way in which rows are cut or dropped, and stores the template and stop tokens.

    Only the first rank has a `folder`.
    """

    def __init__(self, windows: Windows, state: TrainState, tokenizer: Any, folder: RunFolder | None) -> None:
        self._stream = windows if isinstance(windows, Stream) else None
        self._tokenizer = tokenizer
        self._folder = folder
        self._told: set[tuple[int, str]] = set()
        self._kept: object = None
        if self._stream and state.step:
            position = from_stored(state.progress[KEY])
            self._told = {(corpus, name) for corpus, report in enumerate(position.reports) for name in report.tallies}
            self._keep(position)

    def __call__(self, info: StepInfo) -> None:
        if not (stream := self._stream):
            return
        position = from_stored(info.state.progress[KEY])
        self._keep(position)
        for corpus, report in enumerate(position.reports):
            if info.stop:
                note("data", f"so far, {stream.describe(corpus, report)}")
                continue
            for name, tally in report.tallies.items():
                if (corpus, name) not in self._told:
                    self._told.add((corpus, name))
                    if tally.first[0].reason not in stream.first.summary():
                        note("data", stream.describe_change(corpus, tally.first[0]))

    def _keep(self, position: Position) -> None:
        trained = position.terminators, position.chat_template
        if self._kept != trained:
            self._kept = trained
            if position.chat_template:
                self._tokenizer.chat_template = position.chat_template
            if self._folder:
                restoring.extend_prompting(self._folder, *trained)
