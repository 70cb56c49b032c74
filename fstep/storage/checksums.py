"""The SHA-256 of each file in a folder, listed as `sha256sum` lists them."""

import hashlib
import re
import stat
from collections.abc import Mapping
from pathlib import Path

FILE = "SHA256SUMS"


def write(folder: Path, digests: Mapping[str, str]) -> None:
    (folder / FILE).write_text("".join(f"{digest}  {name}\n" for name, digest in sorted(digests.items())))


def read(folder: Path) -> dict[str, str]:
    """By file name."""
    text = plain_file(folder / FILE).read_text("latin-1")
    if not re.fullmatch(r"([0-9a-f]{64}  [\w.-]+\n)+", text):
        raise ValueError(f"{FILE} is not a list of checksums")
    return {name: digest for digest, name in map(str.split, text.splitlines())}


def digest(path: Path) -> str:
    with plain_file(path).open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def check(path: Path, digests: Mapping[str, str]) -> None:
    if digest(path) != digests.get(path.name):
        raise ValueError(f"{path.name} does not match its checksum")


def plain_file(path: Path) -> Path:
    """A link could lead out of the folder, and a pipe or a device might never end."""
    try:
        mode = path.lstat().st_mode
    except FileNotFoundError:
        raise ValueError(f"{path.name} is missing") from None
    if not stat.S_ISREG(mode):
        raise ValueError(f"{path.name} is a link, or not a plain file")
    return path
