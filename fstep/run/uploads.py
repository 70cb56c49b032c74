"""Writing a run to its object store: take the lease, pull all of the run, and push the mirror in the background.

The files go up in an order that leaves a run which can resume, wherever the job is killed: the copies of models, the
records and the logs, the checkpoints from the oldest on, and the export. Only then does `run.json` say that the run is
exported, and only then do pruned checkpoints go. Nothing else is ever removed for being absent from the mirror.
"""

import json
import re
import shutil
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from fstep.errors import InputError
from fstep.hf.config import HELD
from fstep.run.console import note
from fstep.run.mirror import RECORD, SPARE, Contents, Mirror, files_in, seal_of, step_of
from fstep.storage import files, lease, owned
from fstep.storage.store import MissingError, StoreError

RETRY_SECONDS = 5.0
PATIENCE_SECONDS = 600.0
"""How long a run that has stopped waits for a store that is down."""
_QUIET_SECONDS = 3.0
_EXPORT = "export"
_PENDING = ".pending"
"""It lists the files that a job is writing or removing. No other file of a folder without its seal is ever removed."""
_IN_OUR_FOLDER = re.compile(rf"(checkpoints/step-\d+|{_EXPORT}|{HELD})/.*")


@contextmanager
def writing(mirror: Mirror, on_failure: Callable[[InputError], None]) -> Iterator["Uploader"]:
    """Be the one job that writes this run. The caller holds the mirror's lock.

    `on_failure` is called, on another thread, if the job must stop: a store that is merely down is no such failure.
    """
    uploader = Uploader(mirror, on_failure)
    try:
        uploader.begin()
        yield uploader
    except Exception:
        with suppress(InputError):  # the error that led here is the one to raise
            uploader.end(after_error=True)
        raise
    else:
        uploader.end()
    finally:
        uploader.stop_threads()


class Uploader:
    """Pushes a mirror to its store, and keeps the lease alive. Each has a thread."""

    def __init__(self, mirror: Mirror, on_failure: Callable[[InputError], None]) -> None:
        self._mirror = mirror
        self._store = mirror.store
        self._on_failure = on_failure
        # It is this job's own, since the thread of one that was interrupted may still be alive.
        self._outbox = mirror.path.with_name(".outbox") / uuid.uuid4().hex
        self._lease: lease.Lease | None = None
        self._renewing = threading.Lock()
        self._is_pulled = False

        # What the store has. After `begin`, only the pushing thread writes these.
        self._seals: dict[str, bytes] = {}
        self._files: dict[str, list[str]] = {}
        self._stamps: dict[str, object] = {}
        self._pending: set[str] = set()

        # What the threads share.
        self._changed = threading.Condition()
        self._asked = 0
        self._pushed = 0
        self._dropped: set[str] = set()
        self._outage: tuple[float, StoreError] | None = None
        self._failure: InputError | None = None
        self._has_given_up = False
        self._over = threading.Event()

    def begin(self) -> None:
        """Take the lease, and make the mirror and the store equal."""
        mirror = self._mirror
        contents = Contents.of(self._store.list())
        if RECORD not in contents.loose and (others := _strangers(contents, self._stored_pending())):
            raise InputError(
                f"output: {mirror.url} holds files that are not an fstep run, such as {others[0]}. Choose a new folder."
            )
        with mirror.pulling():
            holder = mirror.holder
            if holder is None or holder != lease.latest(self._store).holder:
                holder = uuid.uuid4().hex
            try:
                self._lease = lease.Lease(self._store, holder, self._say_waiting)
            except StoreError as error:
                raise InputError(f"output: {error} Check the URL and the credentials.") from error
            threading.Thread(target=self._keep_lease, name="fstep-lease", daemon=True).start()
            is_ahead = self._lease.earlier.holder == holder
            shutil.rmtree(self._outbox.parent, ignore_errors=True)
            self._pull(is_ahead)
            files.write_file(mirror.holder_file, holder.encode())
        threading.Thread(target=self._keep_pushing, name="fstep-upload", daemon=True).start()
        self._is_pulled = True
        if is_ahead:
            self.wait()

    def push(self) -> None:
        """Ask for an upload of what the mirror now holds."""
        with self._changed:
            self._asked += 1
            self._changed.notify_all()

    def drop(self, folder: str) -> None:
        """Have the next push remove a checkpoint that was pruned or set aside, or replace it if it is saved again."""
        with self._changed:
            self._dropped.add(folder)

    def wait(self) -> None:
        """Push, and return once all has arrived. Raise InputError if it does not."""
        started = time.monotonic()
        with self._changed:
            self.push()
            asked = self._asked
            if not self._changed.wait_for(lambda: self._pushed >= asked or self._failure, _QUIET_SECONDS):
                note("store", f"waiting for the upload to {self._mirror.url}")
            while self._pushed < asked:
                if self._failure:
                    raise self._failure
                if self._outage and time.monotonic() - max(started, self._outage[0]) > PATIENCE_SECONDS:
                    self._has_given_up = True
                if self._outage and self._has_given_up:
                    raise InputError(f"{self._outage[1]}\n{self._what_is_missing()}")
                self._changed.wait(0.2)

    def end(self, after_error: bool = False) -> None:
        """Upload the rest, and give the lease back. If that fails, the mirror stays ahead for the next command."""
        if self._lease is None:
            return
        has_mirror = self._mirror.holder == self._lease.holder
        if has_mirror and not self._is_pulled:  # it may be ahead, which only the lease can tell the next command
            return
        if self._is_pulled:
            was_told = self._has_given_up or self._failure
            try:
                self.wait()
            except InputError as error:
                if after_error and not was_told:
                    note("warning", str(error))
                raise
        self.stop_threads()
        with self._renewing, suppress(StoreError):  # all has arrived, and a lease also ends by itself
            self._lease.release()
            if has_mirror:
                self._mirror.holder_file.unlink(missing_ok=True)

    def stop_threads(self) -> None:
        with self._changed:
            self._over.set()
            self._changed.notify_all()

    def _say_waiting(self, seconds: float) -> None:
        note("store", f"another job had {self._mirror.url}. Waiting up to {seconds:.0f} s to see whether it is alive.")

    def _what_is_missing(self) -> str:
        step = max(map(step_of, list(self._seals)), default=-1)
        has = f"Its last checkpoint is of step {step}" if step >= 0 else "It has no checkpoint"
        return (
            f"The run is not saved in {self._mirror.url}. {has}, and the rest is only in {self._mirror.path}. "
            "Run the same command on this machine to upload it."
        )

    def _pull(self, is_ahead: bool) -> None:
        """Download all that the mirror lacks, and note what the store has."""
        mirror = self._mirror
        contents = Contents.of(self._store.list())
        self._pending = self._stored_pending()
        if name := min(filter(_IN_OUR_FOLDER.fullmatch, set(contents.unfinished) - self._pending), default=None):
            raise InputError(
                f"{mirror.url}/{name} lies in a folder that lacks its {seal_of(name)}, and no upload of fstep's left "
                "it there. Nothing has been changed. Restore that file, or move the folder's files elsewhere."
            )
        if not is_ahead:
            mirror.adopt(contents)
        for name in contents.unfinished:
            if name in self._pending or name.startswith(f"{SPARE}/"):
                self._store.remove(name)
        if RECORD not in contents.loose:
            return
        for folder, stored in contents.sealed.items():
            seal = mirror.stored_seal(folder, stored)
            if mirror.seal(folder) in (None, seal):
                self._remove_altered(folder, seal)
                mirror.complete(folder, stored)
            if stored.place == folder:  # one that only its spare has is uploaded again, with no second spare
                self._files[folder] = list(stored.sizes)
                is_whole = stored.sizes.keys() >= set(owned.weight_files(mirror.path / folder))
                self._seals[folder] = seal if is_whole else b""  # it then differs from any, so the folder goes up again
        for name in contents.loose:
            if not (is_ahead and (mirror.path / name).exists()):
                self._store.download(name, mirror.path / name)
                self._stamps[name] = self._stamp(name)

    def _stored_pending(self) -> set[str]:
        with suppress(MissingError):
            return set(json.loads(self._store.read(_PENDING)))
        return set()

    def _declare(self, place: str, names: list[str]) -> None:
        """Say in the store that these files are about to change, so that a successor may clear them away."""
        pending = self._pending | {f"{place}/{name}" for name in names}
        if pending != self._pending:
            self._check()
            self._store.write(_PENDING, json.dumps(sorted(pending)).encode())
            self._pending = pending

    def _remove_altered(self, folder: str, seal: bytes) -> None:
        """Remove the local files that fail their checksums, or a good checkpoint would be taken for a damaged one."""
        path = self._mirror.path / folder
        for name in files_in(path):
            if name != seal_of(folder) and files.digest(path / name).encode() not in seal:
                (path / name).unlink()

    def _keep_lease(self) -> None:
        while not self._over.wait(lease.RENEW_SECONDS):
            try:
                with self._renewing, suppress(StoreError):  # the next push reports an outage
                    if self._lease and not self._over.is_set():
                        self._lease.renew()
            except lease.LostError as error:
                self._fail(error)
                return

    def _keep_pushing(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._pushed < self._asked or self._over.is_set())
                asked = self._asked
            if self._over.is_set():
                return
            try:
                self._push()
            except StoreError as error:
                self._note_outage(error)
                self._over.wait(RETRY_SECONDS)
            except Exception as error:  # whoever waits must hear of it
                cause = f"Cannot upload {self._mirror.path} ({error}).\n{self._what_is_missing()}"
                self._fail(error if isinstance(error, InputError) else InputError(cause))
                return
            else:
                if self._outage:
                    note("store", f"{self._mirror.url} answers again, and has caught up.")
                with self._changed:
                    self._outage = None
                    self._pushed = asked
                    self._changed.notify_all()

    def _note_outage(self, error: StoreError) -> None:
        if self._outage is None:
            note("warning", f"{error} Until the store answers, new checkpoints are only in {self._mirror.path}.")
        self._outage = (self._outage[0] if self._outage else time.monotonic(), error)

    def _fail(self, error: InputError) -> None:
        self._on_failure(error)
        with self._changed:
            self._failure = error
            self._changed.notify_all()

    def _push(self) -> None:
        with self._changed:
            dropped = set(self._dropped)
        try:
            folders, stamps = self._fill_outbox(dropped)
            self._upload_outbox(folders, stamps)
        finally:
            shutil.rmtree(self._outbox, ignore_errors=True)
        for folder in dropped - set(folders):
            self._remove_folder(folder, self._files.get(folder, []))
            self._files.pop(folder, None)
        if self._pending:
            self._check()
            self._pending = set()
            self._store.remove(_PENDING)
        with self._changed:
            self._dropped -= dropped

    def _fill_outbox(self, dropped: set[str]) -> tuple[list[str], dict[str, object]]:
        """Put what is new where training cannot change or prune it. Returns its sealed folders, and its files' stamps.

        The logs are copied after the checkpoints, so they are never behind those. The export is taken last, and only
        once the record says that it is whole.
        """
        mirror = self._mirror
        if mirror.holder is None:
            raise InputError(f"The local copy of {mirror.url} was removed or replaced, so this job stops.")
        if not (mirror.path / RECORD).is_file():  # the run has not begun
            return [], {}

        def is_new(folder: str) -> bool:
            seal = mirror.seal(folder)
            return seal is not None and (seal != self._seals.get(folder) or folder in dropped)

        # If one was pruned meanwhile, a later one has come, which must not be missed.
        listed: list[str] = []
        folders: list[str] = []
        while listed != mirror.sealed_folders():
            shutil.rmtree(self._outbox, ignore_errors=True)
            listed = mirror.sealed_folders()
            folders = [name for name in listed if name != _EXPORT and is_new(name) and self._link(name)]
        stamps = {}
        for name in mirror.loose_files():
            with suppress(FileNotFoundError):  # a tracker's own files come and go
                stamp = self._stamp(name)
                if stamp != self._stamps.get(name) or name == RECORD:
                    (self._outbox / name).parent.mkdir(parents=True, exist_ok=True)
                    shutil.copyfile(mirror.path / name, self._outbox / name)
                    stamps[name] = stamp
        if json.loads((self._outbox / RECORD).read_bytes()).get("exported") and is_new(_EXPORT) and self._link(_EXPORT):
            folders.append(_EXPORT)
        return folders, stamps

    def _link(self, folder: str) -> bool:
        """Link a sealed folder's files into the outbox. False if it was pruned or replaced meanwhile."""
        source = self._mirror.path / folder
        with suppress(FileNotFoundError):
            before = source.stat().st_ino
            for name in files_in(source):
                (self._outbox / folder / name).parent.mkdir(parents=True, exist_ok=True)
                (self._outbox / folder / name).hardlink_to(source / name)
            return source.stat().st_ino == before
        return False

    def _upload_outbox(self, folders: list[str], stamps: dict[str, object]) -> None:
        if not stamps:
            return
        record = (self._outbox / RECORD).read_bytes()
        is_record_new = stamps[RECORD] != self._stamps.get(RECORD)
        # A record that says "exported" must wait for the export, and for the checkpoints that it was made from.
        waits = bool(folders and json.loads(record).get("exported"))
        early = json.dumps(json.loads(record) | {"exported": None}, indent=2).encode() if waits else record
        held = [folder for folder in folders if re.fullmatch(HELD, folder)]
        for folder in held:
            self._upload_folder(folder)
        if is_record_new or waits:
            self._check()
            self._stamps.pop(RECORD, None)
            self._store.write(RECORD, early)
        for name in stamps.keys() - {RECORD}:
            self._check()
            self._store.upload(self._outbox / name, name)
            self._stamps[name] = stamps[name]
        for folder in folders:
            if folder not in held:
                self._upload_folder(folder)
        if waits:
            self._check()
            self._store.write(RECORD, record)
        self._stamps[RECORD] = stamps[RECORD]

    def _upload_folder(self, folder: str) -> None:
        names = files_in(self._outbox / folder)
        spare = f"{SPARE}/{folder}"
        if folder in self._seals:
            self._remove_folder(spare, list(self._store.list(spare)))
            self._copy_folder(folder, names, spare)
        self._remove_folder(folder, self._files.get(folder, []))
        self._files[folder] = names
        self._copy_folder(folder, names, folder)
        self._seals[folder] = (self._outbox / folder / seal_of(folder)).read_bytes()
        self._remove_folder(spare, list(self._store.list(spare)))
        shutil.rmtree(self._outbox / folder)

    def _copy_folder(self, folder: str, names: list[str], place: str) -> None:
        self._declare(place, names)
        for name in sorted(names, key=seal_of(folder).__eq__):  # the seal goes last
            self._check()
            self._store.upload(self._outbox / folder / name, f"{place}/{name}")

    def _remove_folder(self, place: str, names: list[str]) -> None:
        seal = seal_of(place.removeprefix(f"{SPARE}/"))
        self._declare(place, names)
        self._seals.pop(place, None)
        for name in sorted(names, key=seal.__ne__):  # the seal goes first
            self._check()
            self._store.remove(f"{place}/{name}")

    def _check(self) -> None:
        """Refuse the next write if this job no longer has the lease, or has left the run."""
        assert self._lease is not None
        if self._over.is_set():
            raise InputError("The upload was interrupted.")
        self._lease.check()

    def _stamp(self, name: str) -> object:
        status = (self._mirror.path / name).stat()
        return status.st_ino, status.st_size, status.st_mtime_ns


def _strangers(contents: Contents, pending: set[str]) -> list[str]:
    """What a folder without a record holds, but for the copies of models, which go up before the record."""
    whole = (name for name in contents.sealed if not re.fullmatch(HELD, name))
    names = {*contents.loose, *whole, *contents.unfinished} - pending
    return sorted(name for name in names if not name.startswith(f"{SPARE}/"))
