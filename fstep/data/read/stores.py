"""Data in an object store. It is copied to the cache, and then read as local files are."""

import glob
import hashlib
import itertools
import json
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from filelock import FileLock

from fstep.errors import InputError
from fstep.storage import files
from fstep.storage.store import Listing, Store, local_path

_AT_ONCE = 8  # downloads


def local_copy(url: str) -> str:
    """Bring the copy of a file, a folder or a glob up to date, and return the same path or glob for that copy."""
    parts = url.rstrip("/").split("/")
    fixed = list(itertools.takewhile(lambda part: not re.search(r"[*?\[]", part), parts))
    pattern = "/".join(parts[len(fixed) :])
    store = Store("/".join(fixed))
    root = local_path(url, "data").with_name(fixed[-1])
    listing = _listing(store, pattern)
    if not listing:
        raise InputError(f"There is no file at {url}.")
    with files.writing(root):
        root.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(root.with_name(".lock")):  # of the ranks that ask at once, one downloads
            _update(root, store, listing)
    return f"{glob.escape(str(root))}/{pattern}" if pattern else str(root)


def _listing(store: Store, pattern: str) -> Listing:
    """The files that the URL stands for. If it is one file, that has an empty name."""
    if not pattern:
        entry = store.describe("")
        return {"": entry} if entry else store.list()
    from fsspec.utils import glob_translate  # type: ignore[import-untyped]

    matches = re.compile(f"{glob_translate(pattern)}|{glob_translate(f'{pattern}/**')}").match
    return {name: entry for name, entry in store.list().items() if matches(name)}


def _update(root: Path, store: Store, listing: Listing) -> None:
    """Download what is new or has changed, and remove what has gone. An empty file marks each version that is here."""
    marks = root.with_name(".versions")
    marks.mkdir(exist_ok=True)
    wanted = {root / name for name in listing}
    for path in (root, *root.rglob("*")):
        if path.is_file() and path not in wanted:
            path.unlink()

    def mark_of(name: str) -> Path:
        return marks / hashlib.sha256(json.dumps(listing[name], default=str, sort_keys=True).encode()).hexdigest()

    for mark in set(marks.iterdir()) - set(map(mark_of, listing)):
        mark.unlink()

    def download(name: str) -> None:
        if not (mark_of(name).exists() and (root / name).is_file()):
            store.download(name, root / name)
            mark_of(name).touch()

    with ThreadPoolExecutor(_AT_ONCE, "fstep-download") as threads:
        list(threads.map(download, listing))
