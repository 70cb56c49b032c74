"""A run's folder: its record, metrics, checkpoints and export."""

import fcntl
import itertools
import json
import os
import re
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Annotated, Any

import attrs
import msgspec

from fstep.conventions import CONVENTIONS
from fstep.errors import InputError, check_format
from fstep.hf.hub import UNPINNED, Pins
from fstep.run.config.sections import RunConfig
from fstep.secrets import scrub
from fstep.storage import files as atomic
from fstep.storage import files as checksums
from fstep.storage import owned

FORMAT = 3
"""A record of format 1 lacks the keys that have defaults here. It is written as format 2 once its run goes on."""
_LOGS = ("metrics.jsonl", "samples.jsonl")
# What a run leaves before it has a run.json, and what file systems add to an empty folder.
_HARMLESS = re.compile(
    r"\.(lock|[0-9a-f]{32}|run\.json\.partial|start\.(partial|old|replaced)|nfs\w+|DS_Store)"
    r"|kept-(\d+-)?start|lost\+found"
)
_ROW = re.compile(rb'\{"step": ?(\d+).*\}\r?\n')


class Record(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """run.json: what a resume is checked against."""

    format: Annotated[int, msgspec.Meta(ge=1)] = FORMAT
    config: dict[str, Any]
    """With every automatic value filled in."""
    fingerprints: dict[str, str]
    """Of what the config only names: weights and encoded data."""
    sources: dict[str, str]
    """Of the files that hold the user's functions."""
    layout: dict[str, Any]
    base: str
    """The absolute folder, or hub name, of the model that the run started from."""
    dtype: Annotated[str, msgspec.Meta(pattern="^(float32|float16|bfloat16)$")]
    """The dtype that model was published in."""
    conventions: Annotated[int, msgspec.Meta(ge=1)] = 1
    """The rules by which its models were loaded. A run of format 1 has the first."""
    commits: dict[str, Annotated[str, msgspec.Meta(pattern="^[0-9a-f]{40}$")]] = {}
    """Of its models on the hub, as `Pins` has them."""
    exported: dict[str, Any] | None = None
    """The step and settings of the export, once it is whole."""

    @property
    def pins(self) -> Pins:
        return Pins(self.conventions, self.commits)


class _Model(msgspec.Struct):
    name: str


class _Choice(msgspec.Struct, frozen=True):
    lowest: str | None = None
    highest: str | None = None


class _Outline(msgspec.Struct):
    """What the folder itself reads of a stored config."""

    model: _Model
    checkpoint: _Choice = _Choice()


class _Evaluation(msgspec.Struct):
    """What it reads of a checkpoint's manifest."""

    metrics: dict[str, float | None]


@attrs.frozen
class RunFolder:
    path: Path
    failures: list[InputError] = attrs.field(factory=list, init=False, eq=False, repr=False)
    """Of `log`. Only the first rank logs, so they wait here until the ranks can stop together."""

    @classmethod
    def of(cls, config: RunConfig) -> "RunFolder":
        return cls(Path(config.output).expanduser())

    @property
    def start(self) -> Path:
        return self.path / "start"

    @property
    def export(self) -> Path:
        return self.path / "export"

    def check(self) -> None:
        """Refuse to write among a stranger's files."""
        try:
            names = os.listdir(self.path)  # noqa: PTH208
        except FileNotFoundError:
            return
        except OSError as error:
            raise InputError(f"output: cannot use {self.path} ({error.strerror}). Choose another folder.") from None
        ours = {"start"} if (self.start / owned.LIST).is_file() else set()
        if not self.record() and (others := sorted(n for n in set(names) - ours if not _HARMLESS.fullmatch(n))):
            raise InputError(
                f"output: {self.path} holds files that are not an fstep run, such as {others[0]}. Choose a new folder."
            )

    @contextmanager
    def locked(self) -> Iterator[None]:
        """The kernel drops the lock with the process. A folder that was made only to be locked is removed again."""
        fresh = not self.path.exists()
        with self._lock() as lock:
            os.register_at_fork(after_in_child=lock.close)  # or an orphan would keep it
            try:
                yield
            finally:
                with suppress(OSError):
                    if fresh and [entry.name for entry in self.path.iterdir()] == [".lock"]:
                        (self.path / ".lock").unlink()
                        self.path.rmdir()

    def _lock(self) -> IO[bytes]:
        path = self.path / ".lock"
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock = path.open("ab", buffering=0)
        except OSError as error:
            raise InputError(
                f"output: cannot write to {self.path} ({error.strerror}). Choose another folder."
            ) from None
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            ours = os.path.samestat(os.fstat(lock.fileno()), path.stat())  # its last holder may have removed it
        except (BlockingIOError, FileNotFoundError):
            ours = False
        except OSError as error:  # some cluster file systems have no locks
            warnings.warn(f"{self.path} cannot be locked ({error.strerror}). Start no second run in it.", stacklevel=1)
            ours = True
        if not ours:
            lock.close()
            raise InputError(f"output: another run is using {self.path}. Wait for it, or choose a new folder.")
        return lock

    def record(self) -> Record | None:
        path = self.path / "run.json"
        if not path.is_file():
            return None
        try:
            content = path.read_bytes()
            check_format(msgspec.json.decode(content), FORMAT, path)
            record = msgspec.json.decode(content, type=Record)
            msgspec.convert(record.config, _Outline)
        except InputError:
            raise
        except (ValueError, RecursionError, OSError) as error:
            raise InputError(
                f"{path} is damaged, or not fstep's ({error}). Restore it, or choose a new output folder."
            ) from None
        if record.conventions > CONVENTIONS:
            raise InputError(f"{path} is of a later fstep, which loads models by other conventions. Upgrade fstep.")
        return record

    def past(self) -> Record | None:
        """The record, if the folder holds work that a new start would lose."""
        return self.record() if self.checkpoints() or self.export.is_dir() else None

    def pins(self) -> Pins:
        """Those that a run in this folder goes on with."""
        return past.pins if (past := self.past()) else UNPINNED

    def branched_from(self, name: str) -> Record | None:
        """The record, if this run has begun and `start/` holds the checkpoint `name`."""
        record = self.past() if self.start.is_dir() else None
        return record if record and record.config["model"]["name"] == name else None

    def holds_base(self, record: Record) -> bool:
        """Whether the run has the weights that it started from in `start/`, and so may have moved with them."""
        return Path(record.base).name == self.start.name and self.start.is_dir()

    def write_record(self, record: Record) -> None:
        """config.json is a copy of its config, which the user may have edited."""
        earlier, record = self.record(), msgspec.structs.replace(record, format=FORMAT, config=scrub(record.config))
        known = [msgspec.json.decode(_formatted(each.config)) for each in (earlier, record) if each]

        def is_known(content: bytes) -> bool:
            with suppress(ValueError, RecursionError):
                return msgspec.json.decode(content) in known
            return False

        atomic.write_file(self.path / "run.json", _formatted(record))
        owned.replace_file(self.path / "config.json", _formatted(record.config), is_known)

    def checkpoint(self, step: int) -> Path:
        return self.path / "checkpoints" / f"step-{step:06d}"

    def checkpoints(self) -> dict[int, Path]:
        """By step, oldest first."""
        found = ((re.fullmatch(r"step-([0-9]+)", path.name), path) for path in self.path.glob("checkpoints/step-*"))
        return dict(sorted((int(match[1]), path) for match, path in found if match))

    def best(self) -> Path | None:
        """The checkpoint that `checkpoint.lowest` or `checkpoint.highest` chose, if the run has one."""
        choice = msgspec.convert(record.config, _Outline).checkpoint if (record := self.record()) else _Choice()
        metric, sign = choice.lowest or choice.highest or "", -1 if choice.highest else 1
        values = {step: metrics.get(metric) for step, metrics in self.evaluations().items()}
        ranked = sorted((sign * value, step) for step, value in values.items() if value is not None)
        return self.checkpoints()[ranked[0][1]] if ranked else None

    def evaluations(self) -> dict[int, dict[str, float | None]]:
        """By step, the metrics of each checkpoint whose step evaluated."""
        found = {}
        for step, path in self.checkpoints().items():
            with suppress(OSError, ValueError, RecursionError):
                content = checksums.plain_file(path / "manifest.json").read_bytes()
                found[step] = msgspec.json.decode(content, type=_Evaluation).metrics
        return {step: metrics for step, metrics in found.items() if metrics}

    def set_aside(self, checkpoint: Path) -> Path:
        """Give a damaged checkpoint a name that is neither resumed nor pruned."""
        names = (f"damaged-{checkpoint.name}{f'-{n}' if n > 1 else ''}" for n in itertools.count(1))
        return checkpoint.rename(next(path for path in map(checkpoint.with_name, names) if not os.path.lexists(path)))

    def rewind(self, step: int) -> None:
        """Drop the rows after `step`, which will be made again, and a line that a crash cut short."""
        for path in self._logs():
            matches = map(_ROW.match, path.read_bytes().splitlines(True))
            rows = b"".join(match[0] for match in matches if match and int(match[1]) <= step)
            owned.replace_file(path, rows, _holds_only_rows)

    def log(self, name: str, row: Mapping[str, Any]) -> None:
        """Add a row to NAME.jsonl. As with a buffered file, a failure shows when it is flushed."""
        path = self.path / f"{name}.jsonl"
        try:
            with atomic.writing(path), path.open("a") as stream:
                stream.write(json.dumps(row, default=str) + "\n")
        except InputError as error:
            self.failures.append(error)

    def amend(self, row: Mapping[str, Any]) -> None:
        """Add these metrics to their step's row, which is the last. The log must have been rewound to it."""
        path = self.path / "metrics.jsonl"
        lines = path.read_bytes().splitlines(True) if path.is_file() else []
        match = _ROW.match(lines[-1]) if lines else None
        earlier = json.loads(lines.pop()) if match and int(match[1]) == row["step"] else {}
        atomic.write_file(path, b"".join(lines) + json.dumps({**earlier, **row}, default=str).encode() + b"\n")

    def flush_logs(self) -> None:
        if self.failures:
            raise self.failures[0]
        for path in self._logs():
            atomic.flush(path)

    def _logs(self) -> list[Path]:
        return [self.path / name for name in _LOGS if (self.path / name).is_file()]


def _formatted(content: object) -> bytes:
    return msgspec.json.format(msgspec.json.encode(content)) + b"\n"


def _holds_only_rows(log: bytes) -> bool:
    """A crash may have cut the last one short, or left zeros in its place."""
    *whole, last = log.rstrip(b"\0").split(b"\n")
    return b'{"step":'.startswith(last[:8]) and all(_ROW.match(line + b"\n") for line in whole if line.strip())
