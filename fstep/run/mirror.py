"""The local copy of a run that lies in an object store, and pulling it from there. `uploads.py` pushes.

The store has the files of a run's folder under their usual names. A checkpoint, the export and a copy of a model are
*sealed* folders: one counts only once its seal, the file that has the checksums of the others, has arrived.

The store is the truth, with one exception. A job that writes leaves its id both in the lease and beside the mirror. As
long as the two agree, no other job has written since, so the mirror is the truth, and may be ahead of the store.
"""

import functools
import os
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock

from fstep.errors import InputError
from fstep.hf.config import HELD
from fstep.run.console import note
from fstep.settings import is_url
from fstep.storage import files, lease, manifest, owned
from fstep.storage.store import COPIES, Listing, MissingError, Store, local_path

RECORD = "run.json"
SPARE = ".spare"
"""While a sealed folder is replaced, its new content also lies below this one, so that one of the two is whole."""
_PURPOSE = "runs"
_SEALED = re.compile(rf"(checkpoints/[^/]+|export|{HELD})/(.+)")
_RECORDS = re.compile(r"[^/]+\.jsonl?")
_PART_OF_A_RUN = re.compile(r"(.+://.+)/(export|checkpoints/step-\d+|config\.json)")


class Sealed(NamedTuple):
    """A sealed folder in the store."""

    place: str
    """Its name, or that of its spare."""
    sizes: dict[str, int]
    """Of its files."""


class Contents(NamedTuple):
    """What a store holds of a run."""

    sealed: dict[str, Sealed]
    loose: list[str]
    """The files that lie in no sealed folder."""
    unfinished: list[str]
    """The files that a job left when it was killed in the middle of an upload or a removal."""

    @classmethod
    def of(cls, listing: Listing) -> "Contents":
        folders: dict[str, dict[str, int]] = {}
        loose = []
        for key, entry in listing.items():
            name = key.removeprefix(f"{SPARE}/")
            if is_hidden(name):
                continue
            if match := _SEALED.fullmatch(name):
                folders.setdefault(key.removesuffix(f"/{match[2]}"), {})[match[2]] = entry["size"]
            else:
                loose.append(key)
        sealed: dict[str, Sealed] = {}
        unfinished = []
        for place in sorted(folders, key=is_hidden):  # a folder goes before its spare
            name = place.removeprefix(f"{SPARE}/")
            if name not in sealed and seal_of(name) in folders[place]:
                sealed[name] = Sealed(place, folders[place])
            else:
                unfinished += [f"{place}/{file}" for file in folders[place]]
        return cls(sealed, loose, unfinished)


def seal_of(folder: str) -> str:
    return "SHA256SUMS" if folder.startswith("checkpoints/") else owned.LIST


def is_hidden(name: str) -> bool:
    return "/." in f"/{name}"


def step_of(folder: str) -> int:
    """A checkpoint's step, and -1 for any other folder."""
    match = re.fullmatch(r"checkpoints/step-(\d+)", folder)
    return int(match[1]) if match else -1


def files_in(folder: Path) -> list[str]:
    """Name the plain files below a folder, but for the hidden ones. A save may rename folders meanwhile."""

    def raise_unless_gone(error: OSError) -> None:
        if not isinstance(error, FileNotFoundError):
            raise error

    paths = (Path(parent, name) for parent, _, names in os.walk(folder, onerror=raise_unless_gone) for name in names)
    plain = (path.relative_to(folder).as_posix() for path in paths if path.is_file() and not path.is_symlink())
    return sorted(name for name in plain if not is_hidden(name))


class Mirror:
    """A run's URL, and the folder in the cache that stands for it."""

    def __init__(self, url: str) -> None:
        self.url = url.rstrip("/")
        self.path = local_path(url, _PURPOSE)
        self.holder_file = self.path.with_name(".holder")
        """It has the id of the job that writes the mirror, until all is uploaded."""

    @classmethod
    def at(cls, path: Path) -> "Mirror | None":
        """The mirror that this folder is, if it is one."""
        if path.parent.parent.name != _PURPOSE or path.parent.parent.parent.name != COPIES:
            return None
        url_file = path.with_name(".url")
        mirror = cls(url_file.read_text()) if url_file.is_file() else None
        return mirror if mirror and mirror.path == path else None

    @functools.cached_property
    def store(self) -> Store:
        return Store(self.url)

    @property
    def holder(self) -> str | None:
        with suppress(FileNotFoundError):
            return self.holder_file.read_text()
        return None

    @contextmanager
    def pulling(self) -> Iterator[None]:
        """Let one process at a time bring files to the mirror."""
        with files.writing(self.path):
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(self.path.with_name(".pulling")):
                files.write_file(self.path.with_name(".url"), self.url.encode())
                yield

    def sealed_folders(self) -> list[str]:
        """Name those in the mirror, with the checkpoints last and in the order of their steps."""
        candidates = (*self.path.glob("*"), *self.path.glob("checkpoints/*"))
        names = (path.relative_to(self.path).as_posix() for path in candidates if path.is_dir())
        sealed = sorted(name for name in names if _SEALED.fullmatch(f"{name}/-") and not is_hidden(name))
        return sorted(sealed, key=step_of)

    def loose_files(self) -> list[str]:
        return [name for name in files_in(self.path) if not _SEALED.fullmatch(name)]

    def seal(self, folder: str) -> bytes | None:
        """Read the seal of a folder in the mirror."""
        with suppress(FileNotFoundError):
            return (self.path / folder / seal_of(folder)).read_bytes()
        return None

    def refresh(self) -> None:
        """Pull the run's records, its logs and the manifests. The weights come when `fetch` asks for them."""
        store = self.store
        with self.pulling():
            if self.holder is None or self.holder != lease.latest(store).holder:
                self.adopt(Contents.of(store.list()))

    def adopt(self, contents: Contents) -> None:
        """Remove from the mirror all that the store does not have, and pull the small files."""
        if self.holder:
            self._keep_work_beyond(contents)
            self.holder_file.unlink()
        if RECORD not in contents.loose:
            contents = Contents({}, [], [])
        for folder in set(self.sealed_folders()) - contents.sealed.keys():
            files.remove_folder(self.path / folder)
        for name in set(self.loose_files()) - set(contents.loose):
            (self.path / name).unlink()
        for folder, stored in contents.sealed.items():
            with suppress(MissingError):  # a running job has pruned it meanwhile
                self._outline(folder, stored)
        for name in filter(_RECORDS.fullmatch, contents.loose):
            self.store.download(name, self.path / name)
        if not contents.loose:
            for path in self.path.glob("[!.]*"):  # only empty folders are left, which a new run would refuse
                shutil.rmtree(path)

    def fetch(self, folders: Iterable[str] = ()) -> None:
        """Pull these sealed folders in full, and the run's own copies of models."""
        with self.pulling():
            wanted = [*folders, *(name for name in self.sealed_folders() if re.fullmatch(HELD, name))]
            if self.holder or not wanted:  # a job that writes has pulled all
                return
            contents = Contents.of(self.store.list())
            for folder in wanted:
                if folder not in contents.sealed:
                    raise InputError(f"{self.url} has no {folder}, or not all of it has arrived.")
                self.complete(folder, contents.sealed[folder])

    def complete(self, folder: str, stored: Sealed) -> None:
        """Download the files that a sealed folder lacks."""
        for name, size in stored.sizes.items():
            path = self.path / folder / name
            if not (path.is_file() and path.stat().st_size == size):
                self.store.download(f"{stored.place}/{name}", path)
        if self.stored_seal(folder, stored) != self.seal(folder):
            files.remove_folder(self.path / folder)
            raise InputError(f"{self.url}/{folder} was replaced while it was read. Run the command again.")

    def stored_seal(self, folder: str, stored: Sealed) -> bytes:
        return self.store.read(f"{stored.place}/{seal_of(folder)}")

    def _outline(self, folder: str, stored: Sealed) -> None:
        """Give a folder its seal and its manifest. What it holds of the same version stays."""
        path = self.path / folder
        seal = self.stored_seal(folder, stored)
        if path.exists() and self.seal(folder) != seal:
            files.remove_folder(path)
        if manifest.FILE in stored.sizes and not (path / manifest.FILE).is_file():
            self.store.download(f"{stored.place}/{manifest.FILE}", path / manifest.FILE)
        path.mkdir(parents=True, exist_ok=True)
        files.write_file(path / seal_of(folder), seal)

    def _keep_work_beyond(self, contents: Contents) -> None:
        """Set the mirror's files aside if it has steps that the store lacks, though another job has written since."""
        step = max(map(step_of, self.sealed_folders()), default=-1)
        if step <= max(map(step_of, contents.sealed), default=-1):
            return
        draft = Path(tempfile.mkdtemp(prefix=".kept-", dir=self.path.parent))
        for path in self.path.glob("[!.]*"):  # the folder itself stays, with its lock
            path.rename(draft / path.name)
        kept = owned.set_aside(draft, self.path)
        note(
            "warning",
            f"this machine has step {step} of {self.url}, which never arrived there, and the store has changed hands "
            f"since. Those files are kept as {kept}; remove that if you do not need it.",
        )


def local(name: str) -> str:
    """The local path for the URL of a run, its config.json, a checkpoint or its export. Any other name stays."""
    if not is_url(name):
        return name
    match = _PART_OF_A_RUN.fullmatch(name.rstrip("/"))
    is_part = match and Store(match[1]).describe(RECORD)
    url, part = match.groups() if match and is_part else (name, "")
    mirror = Mirror(url)
    mirror.refresh()
    if not (mirror.path / RECORD).is_file():
        raise InputError(f"{name} is not a run, a run's checkpoint or its export. Give the URL that output names.")
    if part:
        mirror.fetch([] if part == "config.json" else [part])
    return str(mirror.path / part)
