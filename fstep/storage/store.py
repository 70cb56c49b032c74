"""A folder in an object store, through fsspec. Each failure becomes one error, which names the URL and the cause."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from fstep import extras
from fstep.errors import InputError
from fstep.secrets import scrub
from fstep.storage import files

COPIES = "stores"
"""The folder of the cache that has the local copies."""
Listing = dict[str, dict[str, Any]]
"""What the store says of each file, such as its `size`, by the file's name below the folder."""


class StoreError(InputError):
    """A request has failed, after the retries of the store's own library."""


class MissingError(StoreError):
    """The file, or its bucket, is not there."""


class Store:
    """The files below a URL. Each is written whole or not at all. The library finds the credentials by itself."""

    def __init__(self, url: str) -> None:
        check_url(url)
        self.url = url.rstrip("/")
        try:
            import fsspec  # type: ignore[import-untyped]
        except ImportError:
            raise InputError(f"{url} needs fsspec. Install it: pip install fsspec") from None
        protocol = url.partition("://")[0]
        if protocol not in fsspec.available_protocols():
            raise InputError(f"{url}: fsspec knows no store called {protocol}. Give a URL such as s3://bucket/run.")
        try:
            fsspec.get_filesystem_class(protocol)
        except ImportError as error:  # its cause names the package
            package = str(getattr(error.__cause__, "name", None) or protocol).partition(".")[0]
            if package == "s3fs":
                raise InputError(extras.needs(url, "s3")) from None
            raise InputError(f"{url} needs {package}. Install it: pip install {package}") from None
        with self._asking("open"):
            # Another machine may write here, so no listing is remembered.
            self._system, root = fsspec.url_to_fs(self.url, use_listings_cache=False, skip_instance_cache=True)
        self._root: str = root.rstrip("/")
        # fsspec's clients of object stores are asynchronous. The others, such as sftp, have real folders.
        self._has_folders = not self._system.async_impl

    def list(self, folder: str = "") -> Listing:
        """List all the files below `folder`."""
        path = self._path(folder)
        entries = {}
        with self._asking("list", folder):
            if self._has_folders:
                with suppress(FileNotFoundError):
                    entries = self._system.find(path, detail=True, on_error="raise")
            else:
                entries = self._system.find(path, detail=True)
        below = {name.removeprefix(f"{path}/"): entry for name, entry in entries.items() if name.startswith(f"{path}/")}
        # A key is any text. These would stand for a folder, or lead out of the local copy.
        return {name: entry for name, entry in below.items() if not {"", ".", ".."} & set(name.split("/"))}

    def describe(self, name: str) -> dict[str, Any] | None:
        """What the store says of one file, or None if there is no such file."""
        with self._asking("read", name), suppress(FileNotFoundError):
            entry: dict[str, Any] = self._system.info(self._path(name))
            return entry if entry["type"] == "file" else None
        return None

    def read(self, name: str) -> bytes:
        with self._asking("read", name):
            return bytes(self._system.cat_file(self._path(name)))

    def download(self, name: str, path: Path) -> None:
        partial = path.with_name(f".{path.name}.partial")
        with files.writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            try:
                with self._asking("download", name):
                    self._system.get_file(self._path(name), str(partial))
                files.flush(partial)
                partial.replace(path)
            finally:
                partial.unlink(missing_ok=True)

    def write(self, name: str, content: bytes) -> None:
        with self._replacing(name) as target:
            self._system.pipe_file(target, content)

    def upload(self, path: Path, name: str) -> None:
        with self._replacing(name) as target:
            self._system.put_file(str(path), target)

    def create(self, name: str, content: bytes) -> None:
        """Write a file, unless it exists. On S3 the check and the write are one operation."""
        with self._asking("write", name), suppress(FileExistsError):
            if self._has_folders:
                self._system.makedirs(self._path(name).rpartition("/")[0], exist_ok=True)
            self._system.pipe_file(self._path(name), content, mode="create")

    def remove(self, name: str) -> None:
        with self._asking("remove", name), suppress(FileNotFoundError):
            self._system.rm_file(self._path(name))

    @contextmanager
    def _replacing(self, name: str) -> Iterator[str]:
        """Yield where to write a file. An object appears whole, but a file in a real folder needs a rename for that."""
        path = self._path(name)
        with self._asking("write", name):
            if not self._has_folders:
                yield path
                return
            folder, _, file = path.rpartition("/")
            self._system.makedirs(folder, exist_ok=True)
            yield f"{folder}/.{file}.partial"
            self._system.mv(f"{folder}/.{file}.partial", path)

    def _path(self, name: str) -> str:
        return f"{self._root}/{name}".rstrip("/")

    @contextmanager
    def _asking(self, verb: str, name: str = "") -> Iterator[None]:
        try:
            yield
        except Exception as error:  # each store's library has its own kinds
            kind = MissingError if isinstance(error, FileNotFoundError) else StoreError
            url = f"{self.url}/{name}".rstrip("/")
            raise kind(f"Cannot {verb} {url} ({type(error).__name__}: {error}).") from error


def check_url(url: str) -> None:
    if scrub(url) != url:
        raise InputError(f"{url} holds a credential, and a run stores its URLs. Give it through the environment.")
    parts = url.partition("://")[2].strip("/").split("/")
    if {"", ".", ".."} & set(parts):
        raise InputError(f"{url} has an empty part, or a part of dots. Give a URL such as s3://bucket/folder.")


def local_path(url: str, purpose: str) -> Path:
    """Where the cache keeps a copy of `url`. It has the URL's last name, and is alone in a folder of its own."""
    check_url(url)
    url = url.rstrip("/")
    digest = hashlib.sha256(url.encode()).hexdigest()[:16]
    return files.cache_home().resolve() / COPIES / purpose / digest / url.rpartition("/")[2]
