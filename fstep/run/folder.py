"""A run's folder: its record, metrics, checkpoints and export."""

import fcntl
import json
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import attrs
import msgspec

from fstep import atomic
from fstep.errors import InputError, check_format
from fstep.run.config import RunConfig
from fstep.secrets import scrub

FORMAT = 1


class Record(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """run.json: what a resume is checked against."""

    format: int = FORMAT
    config: dict[str, Any]
    """With every automatic value filled in."""
    fingerprints: dict[str, str]
    """Of what the config only names: weights and encoded data."""
    sources: dict[str, str]
    """Of the files that hold the user's functions."""
    layout: dict[str, Any]
    base: str
    """The absolute folder, or hub name, of the model that the run started from."""
    dtype: str
    """The dtype that model was published in."""
    exported: dict[str, Any] | None = None
    """The step and settings of the export, once it is whole."""


@attrs.frozen
class RunFolder:
    path: Path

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
        if self.path.exists() and not (self.path / "run.json").is_file():
            ours = re.compile(r"\..*|start")
            if not self.path.is_dir() or any(not ours.fullmatch(entry.name) for entry in self.path.iterdir()):
                raise InputError(f"output: {self.path} holds files that are not an fstep run. Choose a new folder.")

    @contextmanager
    def locked(self) -> Iterator[None]:
        """The kernel drops the lock with the process. A folder that was made only to be locked is removed again."""
        fresh = not self.path.exists()
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock = (self.path / ".lock").open("a")
        except OSError as error:
            raise InputError(
                f"output: cannot write to {self.path} ({error.strerror}). Choose another folder."
            ) from None
        with lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise InputError(
                    f"output: another run is using {self.path}. Wait for it, or choose a new folder."
                ) from None
            except OSError:
                pass  # some cluster file systems have no locks
            try:
                yield
            finally:
                if fresh and [entry.name for entry in self.path.iterdir()] == [".lock"]:
                    (self.path / ".lock").unlink()
                    self.path.rmdir()

    def record(self) -> Record | None:
        path = self.path / "run.json"
        if not path.is_file():
            return None
        try:
            check_format(json.loads(path.read_bytes()), FORMAT, path)
            return msgspec.json.decode(path.read_bytes(), type=Record)
        except InputError:
            raise
        except ValueError as error:
            raise InputError(f"{path} is damaged ({error}). Restore it, or choose a new output folder.") from None

    def past(self) -> Record | None:
        """The record, if the folder holds work that a new start would lose."""
        return self.record() if self.checkpoints() or self.export.is_dir() else None

    def branched_from(self, name: str) -> Record | None:
        """The record, if this run has begun and `start/` holds the checkpoint `name`."""
        record = self.past() if self.start.is_dir() else None
        return record if record and record.config["model"]["name"] == name else None

    def write_record(self, record: Record) -> None:
        record = msgspec.structs.replace(record, config=scrub(record.config))
        for name, content in (("run.json", record), ("config.json", record.config)):
            atomic.write_file(self.path / name, msgspec.json.format(msgspec.json.encode(content)) + b"\n")

    def checkpoint(self, step: int) -> Path:
        return self.path / "checkpoints" / f"step-{step:06d}"

    def checkpoints(self) -> dict[int, Path]:
        """By step, oldest first."""
        found = ((re.fullmatch(r"step-(\d+)", path.name), path) for path in self.path.glob("checkpoints/step-*"))
        return dict(sorted((int(match[1]), path) for match, path in found if match))

    def best(self) -> Path | None:
        """The checkpoint that `checkpoint.lowest` or `checkpoint.highest` chose, if the run has one."""
        chosen = record.config.get("checkpoint", {}) if (record := self.record()) else {}
        values = self.values(chosen.get("lowest") or chosen.get("highest") or "")
        step = (min if chosen.get("lowest") else max)(values, key=values.__getitem__, default=None)
        return None if step is None else self.checkpoints()[step]

    def values(self, metric: str) -> dict[int, float]:
        """By step, the metric's value in each checkpoint that was saved with one."""
        found = {}
        for step, path in self.checkpoints().items():
            with suppress(OSError, ValueError, LookupError):
                found[step] = float(json.loads((path / "manifest.json").read_bytes())["metrics"][metric])
        return found

    def prune(self, keep: int) -> None:
        for path in list(self.checkpoints().values())[:-keep]:
            atomic.remove_folder(path)
        atomic.sweep(self.path / "checkpoints")

    def rewind(self, step: int) -> None:
        """Drop the rows after `step`, which will be trained again, and a line that a crash cut short."""
        for path in filter(Path.exists, (self.path / "metrics.jsonl", self.path / "samples.jsonl")):
            matches = (re.match(rb'\{"step": ?(\d+).*\}\n', line) for line in path.read_bytes().splitlines(True))
            atomic.write_file(path, b"".join(match[0] for match in matches if match and int(match[1]) <= step))

    def log(self, name: str, row: Mapping[str, Any]) -> None:
        with (self.path / f"{name}.jsonl").open("a") as stream:
            stream.write(json.dumps(row, default=str) + "\n")
