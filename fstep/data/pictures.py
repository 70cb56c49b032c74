"""A picture as an example holds it: a reference and a digest. Its pixels are decoded only when they are needed."""

import base64
import contextlib
import hashlib
import io
import os
import re
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

import msgspec

from fstep import extras
from fstep.data.pixels import as_viewed
from fstep.data.read.rows import RowError, check_text
from fstep.errors import InputError, brief, printable

MAX_PIXELS = 250_000_000
"""The largest phone cameras make 200 million."""
SEVERAL_FRAMES = "a picture has several frames or pages, and the model sees only the first"
_INSIDE = "the one inside the row"
# Pillow would hand some of its other formats to an outside program.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM")
_ADDRESS = re.compile(r"[a-z][a-z0-9+.-]+://", re.IGNORECASE)
_BARE_BASE64 = re.compile(r"(/9j/|iVBORw0KGgo|R0lGOD|UklGR)[A-Za-z0-9+/=\s]{32,}")
_OPENING = threading.Lock()
if hasattr(os, "register_at_fork"):  # a worker must not inherit it locked
    os.register_at_fork(before=_OPENING.acquire, after_in_parent=_OPENING.release, after_in_child=_OPENING.release)


class Picture(msgspec.Struct, frozen=True, array_like=True):
    digest: bytes
    """Of the file's bytes, and of the size if its row asked for one."""
    width: int
    height: int
    source: Any
    """A file's path as the row has it, or the file's bytes where it lay inside the row."""
    folder: str = ""
    """Where that path starts. It is not stored, so a data set may move."""

    @property
    def file(self) -> Path | bytes:
        return self.source if isinstance(self.source, bytes) else path_of(self.source, Path(self.folder))

    @property
    def name(self) -> str:
        return printable(self.source) if isinstance(self.source, str) else "a picture inside the row"

    def under(self, folder: Path) -> "Picture":
        return msgspec.structs.replace(self, folder=str(folder))

    def resized(self, width: int, height: int) -> "Picture":
        """The same file at another size. It gets another digest, so nothing is shared with the other sizes."""
        if (width, height) == (self.width, self.height):
            return self
        _check_size(width, height, f"{self.name}, as its row sizes it,")
        return msgspec.structs.replace(self, digest=_at_size(self.digest, width, height), width=width, height=height)

    def open(self) -> Any:
        """Decode it to a PIL image in RGB, as a viewer shows it."""
        try:
            content = _read(self.file)
            digest = _digest(content)
            if self.digest not in (digest, _at_size(digest, self.width, self.height)):
                raise RowError("the picture has changed since the rows were read")
            image, _ = _decoded(content, self.name)
            return image if self.digest == digest else image.resize((self.width, self.height))
        except RowError as error:
            path = path_of(self.name, Path(self.folder))
            raise InputError(f"{path} cannot be used: {error.reason}. Put it back.") from None


class Media(NamedTuple):
    """A picture in a sequence, and the tokens that stand for it."""

    start: int
    end: int
    picture: Picture


class Measured(NamedTuple):
    picture: Picture
    notes: list[str]
    """What it takes to show it as a viewer does."""


def read_picture(source: Any, folder: Path | None = None) -> Measured:
    """Measure and hash what `source_of` gave. It is decoded once here, so that a damaged one is found before training.

    `folder` is where a corpus's paths start. Without one, a path starts at the working folder.
    """
    if isinstance(source, Picture):
        return Measured(source, [])
    if is_image(source):
        with _reading_pixels(source, _INSIDE):
            image, notes = as_viewed(source)
        image.save(encoded := io.BytesIO(), "PNG", compress_level=1)
        content = source = encoded.getvalue()
    elif isinstance(source, bytes):
        content = source
        image, notes = _decoded(content, _INSIDE)
    else:
        file = path_of(source, folder or Path.cwd())
        is_relative = folder and not path_of(source, Path()).is_absolute()
        content = _read(file, f"; if paths do not start at {folder}, set data.picture_root" if is_relative else "")
        image, notes = _decoded(content, str(file))
    return Measured(Picture(_digest(content), image.width, image.height, source, str(folder or Path.cwd())), notes)


def source_of(value: Any) -> Any:
    """A path, a file's bytes or a PIL image, from any value by which rows give a picture. A `Picture` stays one."""
    if isinstance(value, Picture):
        return value
    if isinstance(value, (bytes, bytearray, memoryview)):
        return bytes(value)
    if is_image(value):
        with _reading_pixels(value, _INSIDE):
            value.load()
        return value
    text = str(value).strip() if isinstance(value, (str, Path)) else ""
    path = unquote(text.removeprefix("file://")) if text.startswith("file://") else text
    if not path or "\0" in path:
        raise RowError("a picture is not a path, bytes, a data: URI or a PIL image", f"it is {brief(value)}")
    if text.startswith("data:") or _BARE_BASE64.fullmatch(text):
        return from_base64(text.rpartition(",")[2])
    if is_address(path):
        advice = "download it first, and give its path"
        raise RowError("a picture is a web address, which fstep does not fetch", f"{brief(text)}; {advice}")
    return check_text(path)


def pillow() -> Any:
    try:
        from PIL import Image
    except ImportError:
        raise InputError(extras.needs("Reading pictures", "pictures")) from None
    return Image


def is_image(value: object) -> bool:
    return any(kind.__module__ == "PIL.Image" for kind in type(value).__mro__)


def is_address(value: object) -> bool:
    return isinstance(value, str) and bool(_ADDRESS.match(value)) and not value.startswith("file://")


class PictureRoot(NamedTuple):
    """Where the pictures' paths of a corpus start."""

    given: Path | None = None
    directory: Path = Path()
    """The working directory when the corpus was opened, from which its sources are named."""

    def folder_of(self, source: str) -> Path:
        """The folder that was given; or else that of the source's file or saved set, or the working directory."""
        if self.given:
            return self.given
        path = self.directory / source
        if path.is_file():
            return path.parent
        return path if path.is_dir() else self.directory


def path_of(written: str, folder: Path) -> Path:
    return folder / (Path.home() / written[2:] if written.startswith("~/") else written)


def drawn() -> Picture:
    """Draw a picture to try a model on. It is wide, so that a processor cuts it into few tiles."""
    library = pillow()
    from PIL import ImageDraw

    image = library.linear_gradient("L").resize((224, 56)).convert("RGB")
    ImageDraw.Draw(image).ellipse((30, 8, 70, 48), "red")
    return read_picture(image).picture


def _digest(content: bytes) -> bytes:
    return hashlib.sha256(content).digest()[:16]


def _at_size(digest: bytes, width: int, height: int) -> bytes:
    return _digest(digest + f"{width}x{height}".encode())


def from_base64(text: str) -> bytes:
    try:
        return base64.b64decode(text)
    except ValueError:
        raise RowError("a picture is damaged", f"{brief(text)} is not base64") from None


def _read(path: Path | bytes, advice: str = "") -> bytes:
    if isinstance(path, bytes):
        return path
    try:
        if not path.is_file():
            raise RowError("a picture is missing", f"there is no file {path}{advice}")
        return path.read_bytes()
    except OSError as error:
        raise RowError("a picture cannot be read", f"{brief(str(path), 200)}: {error.strerror}") from None


def _decoded(content: bytes, name: str) -> tuple[Any, list[str]]:
    library = pillow()
    library.init()
    with _OPENING:  # Pillow's own limit is a global, and lower than ours
        limit, library.MAX_IMAGE_PIXELS = library.MAX_IMAGE_PIXELS, None
        try:
            image = library.open(io.BytesIO(content), formats=[kind for kind in _FORMATS if kind in library.OPEN])
        except Exception:  # its readers raise many kinds
            detail = f"{name} is not whole, or in none of the formats {', '.join(_FORMATS)}"
            raise RowError("a picture is damaged", detail) from None
        finally:
            library.MAX_IMAGE_PIXELS = limit
    with _reading_pixels(image, name):
        viewed, notes = as_viewed(image)
        if image.format != "MPO" and getattr(image, "is_animated", False):  # a camera's further frames are previews
            notes.append(SEVERAL_FRAMES)
    return viewed, notes


@contextlib.contextmanager
def _reading_pixels(image: Any, name: str) -> Iterator[None]:
    """Refuse an image that is too large, or whose pixels the block cannot read."""
    _check_size(image.width, image.height, name)
    try:
        yield
    except Exception as error:
        raise RowError("a picture is damaged", f"{name}: {error}") from None


def _check_size(width: int, height: int, name: str) -> None:
    if width * height > MAX_PIXELS:
        size = f"{name} is {width:,} x {height:,}; make it smaller"
        raise RowError(f"a picture is over the limit of {MAX_PIXELS:,} pixels", size)
    if not width * height:
        raise RowError("a picture is damaged", f"{name} has no pixels")
