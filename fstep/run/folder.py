"""A run's folder: its record, metrics, checkpoints and export, and finding the weights that it has saved."""

import itertools
import json
import os
import re
import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

import attrs
import filelock
import msgspec
from msgspec.structs import replace

from fstep.errors import InputError, check_format
from fstep.hf.config import HELD, check_name
from fstep.hf.hub import UNPINNED, Pins
from fstep.run import migrate, uploads
from fstep.run.config.parsing import to_config
from fstep.run.config.sections import RunConfig
from fstep.run.mirror import RECORD, Mirror, local
from fstep.run.record import FORMAT, Record
from fstep.secrets import scrub
from fstep.settings import shown, using_path
from fstep.storage import files, manifest, owned

T = TypeVar("T")
ADAPTER_CONFIG = "adapter_config.json"
_UNREAD = object()
_LOGS = ("metrics.jsonl", "samples.jsonl")
# What a run leaves before it has a run.json, and what file systems add to an empty folder.
_HARMLESS = re.compile(
    rf"\.(lock|[0-9a-f]{{32}}|run\.json\.partial|{HELD}\.(partial|old|replaced)|nfs\w+|DS_Store)"
    rf"|kept-(\d+-)?{HELD}|lost\+found"
)
_ROW = re.compile(rb'\{"step": ?(\d+).*\}\r?\n')


class RunFolder:
    """A run's folder. It reads `run.json` once, so a command opens it once and passes it on.

    For a run in an object store it is the local mirror.
    """

    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        self.mirror = Mirror.at(self.path)
        self.failures: list[InputError] = []
        """The errors of `log` and of uploads. Only the first rank has any, so they wait until all can stop together."""
        self._uploader: uploads.Uploader | None = None
        self._record: Record | None = None
        self._read_at: object = _UNREAD
        """What the file system said of `run.json` when it was read."""

    @property
    def start(self) -> Path:
        return self.path / "start"

    @property
    def export(self) -> Path:
        return self.path / "export"

    def shown(self, path: Path | None = None) -> str:
        """Name the run, or a path in it, for a message. A run in an object store goes by its URL."""
        path = path or self.path
        return str(path).replace(str(self.path), self.mirror.url, 1) if self.mirror else shown(path)

    def fetch(self, *folders: Path) -> None:
        """Download these checkpoints or this export, and the run's own copies of models, if they lie in a store."""
        if self.mirror:
            self.mirror.fetch(folder.relative_to(self.path).as_posix() for folder in folders)

    @contextmanager
    def uploading(self) -> Iterator[None]:
        """Hold the lease of a run in an object store, and upload all as the block ends. Use it within `locked`."""
        with ExitStack() as stack:
            if self.mirror:
                self._uploader = stack.enter_context(uploads.writing(self.mirror, self.failures.append))
            yield

    def start_upload(self) -> None:
        if self._uploader:
            self._uploader.push()

    def finish_upload(self) -> None:
        """Return once the store has all that the folder holds. It comes before any word that the run is saved."""
        if self._uploader:
            self._uploader.wait()

    def dropped(self, checkpoint: Path) -> None:
        """Note that a checkpoint is gone from under its name, so that it goes from the store too."""
        if self._uploader:
            self._uploader.drop(checkpoint.relative_to(self.path).as_posix())

    def check(self) -> None:
        """Refuse to write among a stranger's files."""
        try:
            names = os.listdir(self.path)  # noqa: PTH208
        except FileNotFoundError:
            return
        except OSError as error:
            raise InputError(f"output: cannot use {self.path} ({error.strerror}). Choose another folder.") from None
        ours = {name for name in names if re.fullmatch(HELD, name) and (self.path / name / owned.LIST).is_file()}
        if not self.record and (others := sorted(n for n in set(names) - ours if not _HARMLESS.fullmatch(n))):
            raise InputError(
                f"output: {self.path} holds files that are not an fstep run, such as {others[0]}. Choose a new folder."
            )

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Hold the folder's lock, which ends with the process. A folder that was made only for it is removed again."""
        is_new = not self.path.exists()
        lock = self.path / ".lock"
        with ExitStack() as stack:
            try:
                self.path.mkdir(parents=True, exist_ok=True)
                lock.open("a").close()  # so that a folder which cannot be written is not taken for one without locks
            except OSError as error:
                raise InputError(
                    f"output: cannot write to {self.path} ({error.strerror}). Choose another folder."
                ) from None
            try:
                # A soft lock would outlive a host that crashed, and keep its run from resuming.
                stack.enter_context(filelock.FileLock(lock, blocking=False, fallback_to_soft=False))
            except (filelock.Timeout, FileNotFoundError):
                raise InputError(
                    f"output: another run is using {self.shown()}. Wait for it, or choose a new folder."
                ) from None
            except OSError as error:  # some cluster file systems have no locks
                why = error.strerror
                warnings.warn(f"{self.path} cannot be locked ({why}). Start no second run in it.", stacklevel=1)
            try:
                yield
            finally:
                with suppress(OSError):
                    if is_new and list(self.path.iterdir()) == [lock]:
                        lock.unlink()
                        self.path.rmdir()

    @property
    def record(self) -> Record | None:
        """The content of `run.json`, in today's format. None if this is not a run."""
        if self._read_at is _UNREAD:
            status = self._record_status()
            self._record = self._read_record() if status else None
            self._read_at = status
        return self._record

    def refresh(self) -> None:
        """Forget the record if another run has replaced it since, as one may have before the lock was taken."""
        if self._read_at != self._record_status():
            self._read_at = _UNREAD

    def _record_status(self) -> object:
        path = self.path / RECORD
        status = path.stat() if path.is_file() else None
        return status and (status.st_ino, status.st_mtime_ns, status.st_size)

    def _read_record(self) -> Record:
        path = self.path / RECORD
        name = self.shown(path)

        def damaged(error: Exception) -> InputError:
            cause = str(error).rstrip(".")
            return InputError(
                f"{name} is damaged, or not fstep's ({cause}). Restore it, or choose a new output folder."
            )

        try:
            stored = msgspec.json.decode(path.read_bytes())
        except (ValueError, RecursionError, OSError) as error:
            raise damaged(error) from None
        check_format(stored, FORMAT, name)
        try:
            kind, stored = migrate.record(stored, path, self.checkpoints)
            stored["plan"]["config"] = to_config(stored["plan"]["config"])
            record = msgspec.convert(stored, kind)
            to_config(record.config)
        except (ValueError, LookupError, TypeError, RecursionError) as error:
            raise damaged(error) from None
        return record

    def past(self) -> Record | None:
        """The record, if the folder holds work that a new start would lose."""
        return self.record if self.checkpoints() or self.export.is_dir() else None

    def pins(self) -> Pins:
        """The pins that a run in this folder goes on with."""
        return past.plan.pins if (past := self.past()) else UNPINNED

    def held(self, place: str) -> Path | None:
        """Where a model that the record has at `place` now lies, if it is the run's own copy, which moves with it."""
        path = self.path / Path(place).name
        return path if re.fullmatch(HELD, Path(place).name) and path.is_dir() else None

    def whereabouts(self, path: str) -> list[Path]:
        """Where a relative path of the stored config may lead, the likeliest first.

        That is where it led before, unless the run has moved with the folder that it was started in.
        """
        record = self.record
        assert record is not None
        before = [Path(record.places[path])] if path in record.places else []
        output = record.config["output"]
        depth = len(Path(output).parts)
        if record.places.get(output) == str(self.path) or self.path.parts[-depth:] != Path(output).parts:
            return before
        return [Path(*self.path.parts[:-depth], path), *before]

    def write_record(self, record: Record) -> None:
        """Write `run.json`, and `config.json` as a copy of its config. One that the user has edited is kept aside."""
        stored = msgspec.to_builtins(record)
        stored["config"] = scrub(stored["config"])
        stored["written"] = scrub(stored["written"])
        stored["plan"]["config"] = scrub(stored["plan"]["config"])
        known = [to_config(config) for config in (stored["config"], self.record and self.record.config) if config]

        def is_known(content: bytes) -> bool:
            with suppress(ValueError, TypeError, RecursionError):
                return to_config(msgspec.json.decode(content)) in known
            return False

        # A kill may come between the writes. A new folder is then ours only by its run.json, and in a begun run
        # config.json must be one that the old record or the same command knows.
        is_new = self.record is None
        if is_new:
            files.write_file(self.path / RECORD, formatted(stored))
        owned.replace_file(self.path / "config.json", formatted(stored["config"]), is_known)
        if not is_new:
            files.write_file(self.path / RECORD, formatted(stored))
        self._record = replace(record, config=stored["config"])
        self._read_at = self._record_status()

    def read_json(self, name: str, kind: type[T], known_format: int, advice: str) -> T | None:
        """Read one of the run's files into a struct. None if it is missing. `advice` says what to do about damage."""
        path = self.path / name
        if not path.is_file():
            return None
        content = path.read_bytes()
        try:
            check_format(msgspec.json.decode(content), known_format, self.shown(path))
            return msgspec.json.decode(content, type=kind)
        except msgspec.DecodeError as error:
            raise InputError(f"{self.shown(path)} is damaged ({error}). {advice}") from None

    def has_whole_export(self) -> bool:
        """Whether `export/` is there with all its weights. Of a run in an object store, fetch it first."""
        return self.export.is_dir() and all((self.export / name).is_file() for name in owned.weight_files(self.export))

    def checkpoint(self, step: int) -> Path:
        return self.path / "checkpoints" / f"step-{step:06d}"

    def checkpoints(self) -> dict[int, Path]:
        """List the checkpoints by step, oldest first."""
        paths = (path for path in self.path.glob("checkpoints/*") if re.fullmatch(r"step-[0-9]+", path.name))
        return dict(sorted((int(path.name.removeprefix("step-")), path) for path in paths))

    def best(self) -> Path | None:
        """The checkpoint that `checkpoint.lowest` or `checkpoint.highest` chose, if the run has one."""
        step = self.record.plan.config.checkpoint.best(self.evaluations()) if self.record else None
        return None if step is None else self.checkpoints()[step]

    def result_step(self) -> int | None:
        """The step whose weights the run stands for, if it has saved any.

        A finished run stands for its export, and any other for what it would export if it ended now.
        """
        if self.record and self.record.exported and self.export.is_dir():
            return int(self.record.exported["step"])
        return self.chosen_step() or max(self.checkpoints(), default=None)

    def chosen_step(self) -> int | None:
        """The best checkpoint's step in a run that may stop early, since its later steps are those that overfit."""
        config = self.record.plan.config if self.record else None
        return config.checkpoint.best(self.evaluations()) if config and config.eval and config.eval.patience else None

    def evaluations(self) -> dict[int, dict[str, float | None]]:
        """By step, the metrics of each checkpoint whose step evaluated."""
        evaluations = {}
        for step, path in self.checkpoints().items():
            with suppress(OSError, ValueError, RecursionError):
                evaluations[step] = manifest.outline(path).metrics
        return {step: metrics for step, metrics in evaluations.items() if metrics}

    def set_aside(self, checkpoint: Path) -> Path:
        """Give a damaged checkpoint a name that is neither resumed nor pruned."""
        names = (f"damaged-{checkpoint.name}{f'-{n}' if n > 1 else ''}" for n in itertools.count(1))
        aside = checkpoint.rename(next(path for path in map(checkpoint.with_name, names) if not os.path.lexists(path)))
        self.dropped(checkpoint)
        return aside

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
            with files.writing(path), path.open("a") as stream:
                stream.write(json.dumps(row, default=str) + "\n")
        except InputError as error:
            self.failures.append(error)

    def amend(self, row: Mapping[str, Any]) -> None:
        """Add these metrics to their step's row, which is the last. The log must have been rewound to it."""
        path = self.path / "metrics.jsonl"
        lines = path.read_bytes().splitlines(True) if path.is_file() else []
        match = _ROW.match(lines[-1]) if lines else None
        earlier = json.loads(lines.pop()) if match and int(match[1]) == row["step"] else {}
        files.write_file(path, b"".join(lines) + json.dumps({**earlier, **row}, default=str).encode() + b"\n")

    def flush_logs(self) -> None:
        if self.failures:
            raise self.failures[0]
        for path in self._logs():
            with files.writing(path):
                files.flush(path)

    def _logs(self) -> list[Path]:
        return [self.path / name for name in _LOGS if (self.path / name).is_file()]


def formatted(content: object) -> bytes:
    """Encode it as indented JSON."""
    return msgspec.json.format(msgspec.json.encode(content)) + b"\n"


def _holds_only_rows(log: bytes) -> bool:
    """Whether a log has nothing but rows. A crash may have cut the last one short, or left zeros in its place."""
    *whole, last = log.rstrip(b"\0").split(b"\n")
    return b'{"step":'.startswith(last[:8]) and all(_ROW.match(line + b"\n") for line in whole if line.strip())


@attrs.frozen
class SavedRun:
    """A run's weights at one step."""

    folder: RunFolder
    record: Record
    step: int
    checkpoint: Path | None
    """None at step 0, and where the weights are those of the export."""
    trust: bool = False
    """Whether the user lets its model's own code run. The run's stored config has no say."""

    @property
    def config(self) -> RunConfig:
        return self.record.plan.config

    def describe(self) -> str:
        """Say which weights these are."""
        which = ", its export" if self.is_export else ""
        if not which and self.step == self.folder.chosen_step():
            which = f", the best by {self.config.checkpoint.metric}"
        return f"{self.folder.shown()} at step {self.step}{which}"

    @property
    def is_export(self) -> bool:
        return self.step > 0 and self.checkpoint is None

    @property
    def base(self) -> str:
        """The model that the run started from."""
        base = self.record.plan.base
        if held := self.folder.held(base):
            return str(held)
        if not Path(base).is_absolute() or Path(base).exists():
            return base
        return str(next(filter(Path.is_dir, self.folder.whereabouts(self.record.config["model"]["name"])), base))


def is_checkpoint(path: Path) -> bool:
    return (path / manifest.FILE).is_file() and not (path / "config.json").exists()


def is_adapter(path: Path) -> bool:
    return (path / ADAPTER_CONFIG).is_file()


def open_run(name: str) -> tuple[RunFolder, Record]:
    """Open a run's folder or URL, and refuse anything else."""
    with using_path(name, "the run"):
        folder = RunFolder(Path(local(name)).expanduser())
        record = folder.record
    if record is None:
        raise InputError(f"{name} is not a run. Give the folder that a config's output names.")
    return folder, record


def rebased(run: SavedRun | None, base: str | None) -> SavedRun | None:
    """Point a run at another location of the model that it started from. Its fingerprint is checked on loading."""
    if base is None:
        return run
    if run is None or run.is_export or run.folder.held(run.record.plan.base):
        raise InputError("--base is for a run whose checkpoints need the model that it started from. Leave it out.")
    check_name(base, "--base")
    return attrs.evolve(run, record=replace(run.record, plan=replace(run.record.plan, base=base)))


def find(name: str, step: int | str | None = None, trust: bool = False) -> SavedRun | None:
    """Find the weights in a run or one of its checkpoints. Returns None for anything else, such as a model.

    `step` is a number, "best", "last", or None for the weights that the run stands for. Step 0 is its start.
    Of a run in an object store, only these weights are downloaded.
    """
    saved = _find(name, step, trust)
    if saved and saved.step:
        saved.folder.fetch(saved.checkpoint or saved.folder.export)
    elif saved:
        saved.folder.fetch()
    return saved


def _find(name: str, step: int | str | None, trust: bool) -> SavedRun | None:
    with using_path(name, "the run"):
        path = Path(local(name)).expanduser()
        alone = is_checkpoint(path)
    if alone:
        folder = RunFolder(path.resolve().parent.parent)
        if (record := folder.record) is None:
            raise InputError(f"The checkpoint {name} is not in its run's folder, which says what model it is.")
        if step is not None:
            raise InputError(f"{name} is already one checkpoint. Leave out --step, or give the run's folder.")
        return SavedRun(folder, record, _step(path), path, trust)
    folder = RunFolder(path)
    if (record := folder.record) is None:
        if step is not None:
            raise InputError(f"--step chooses among a run's checkpoints, and {name} is not a run. Leave it out.")
        return None
    kept = folder.checkpoints()
    if step == "best":
        if (best := folder.best()) is None:
            raise InputError(
                f"{name} has no best checkpoint. It needs checkpoint.lowest or highest, and an evaluation."
            )
        return SavedRun(folder, record, _step(best), best, trust)
    if step == 0:
        return SavedRun(folder, record, 0, None, trust)
    if (result := folder.result_step()) is None:
        raise InputError(f"{name} has no checkpoint yet. Wait for one, or lower checkpoint.every.")
    step = max(kept, default=result) if step == "last" else int(step or result)
    if step not in (*kept, result):
        raise InputError(f"{name} has no checkpoint of step {step}. It has {', '.join(map(str, kept or [result]))}.")
    return SavedRun(folder, record, step, kept.get(step), trust)


def run_of_export(name: str) -> RunFolder | None:
    """The run whose `export/` is the folder `name`."""
    with using_path(name, "the model"):
        path = Path(local(name)).expanduser().resolve()
        folder = RunFolder(path.parent)
        return folder if path == folder.export and path.is_dir() and folder.record else None


def _step(checkpoint: Path) -> int:
    try:
        return manifest.outline(checkpoint).step
    except InputError:
        raise
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"The checkpoint {checkpoint} is damaged ({error}). Use another.") from None
