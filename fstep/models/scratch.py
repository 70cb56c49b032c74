"""The folder in which a run writes weights for its engine. What a killed run has left, the next one removes.

A run holds a lock in its folder, which ends with its process. So a folder whose lock is free is nobody's.
"""

import shutil
import tempfile
import uuid
from contextlib import suppress
from pathlib import Path

import filelock

from fstep import settings

_PREFIX = "fstep-engine-"
_LOCK = ".lock"


class Scratch:
    """A new folder in `parent`. Unlike mkdtemp's, a server that runs as another user can read it."""

    def __init__(self, parent: str | None) -> None:
        self.path = parent_folder(parent) / f"{_PREFIX}{uuid.uuid4().hex}"
        _sweep(self.path.parent)
        hidden = self.path.with_name(f".{self.path.name}")  # until it is locked, another run would take it for dead
        self._lock = _lock_in(hidden)
        with settings.using_path(str(self.path.parent), "objective.engine_folder"):
            hidden.mkdir()
            with suppress(OSError):  # some cluster file systems have no locks, and there nothing is swept
                self._lock.acquire()
            hidden.rename(self.path)

    def was_swept(self, weights: Path) -> bool:
        """Whether these weights lay in another run's folder beside this one, which is gone."""
        folder = weights.parent
        return folder.parent == self.path.parent and folder.name.startswith(_PREFIX) and not folder.exists()

    def remove(self) -> None:
        self._lock.release()
        shutil.rmtree(self.path, ignore_errors=True)


def parent_folder(name: str | None) -> Path:
    """Make the folder that `objective.engine_folder` names, and refuse one that cannot be written."""
    name = name or tempfile.gettempdir()
    with settings.using_path(name, "objective.engine_folder"):
        parent = Path(name).expanduser().resolve()
        parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=parent).close()
    return parent


def _sweep(parent: Path) -> None:
    for folder in parent.glob(_PREFIX + "[0-9a-f]" * 32):
        with suppress(OSError):  # its run is alive, or it is another user's
            if not folder.is_symlink():
                with _lock_in(folder):
                    pass
                shutil.rmtree(folder)


def _lock_in(folder: Path) -> filelock.BaseFileLock:
    return filelock.FileLock(folder / _LOCK, blocking=False, thread_local=False, fallback_to_soft=False)
