"""A picture as an example holds it: a reference and a digest. Its pixels are decoded only when they are needed."""

import base64
import hashlib
import io
import os
import re
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

import msgspec

from fstep.data.read.rows import RowError, check_text
from fstep.errors import InputError, brief, printable

MAX_PIXELS = 250_000_000
"""The largest phone cameras make 200 million."""
INSTALL = "pip install pillow"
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
    """Of the file's bytes."""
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

    def open(self) -> Any:
        """Decode it to a PIL image, upright and in RGB."""
        try:
            content = _read(self.file)
            if _digest(content) != self.digest:
                raise RowError("the picture has changed since the rows were read")
            return _decoded(content, self.name)
        except RowError as error:
            path = path_of(self.name, Path(self.folder))
            raise InputError(f"{path} cannot be used: {error.reason}. Put it back.") from None


class Media(NamedTuple):
    """A picture in a sequence, and the tokens that stand for it."""

    start: int
    end: int
    picture: Picture


def read_picture(source: str | bytes, folder: Path) -> Picture:
    """Measure and hash a picture. It is decoded once here, so that a damaged one is found before training."""
    file = path_of(source, folder) if isinstance(source, str) else source
    content = _read(file)
    width, height = _decoded(content, str(file) if isinstance(file, Path) else _INSIDE).size
    return Picture(_digest(content), width, height, source, str(folder))


def source_of(value: Any) -> str | bytes:
    """A path or a file's bytes, from any way in which rows give a picture."""
    if isinstance(value, Mapping):  # a column of `datasets`, OpenAI's image_url, or Anthropic's source
        if isinstance(value.get("data"), str):
            return _from_base64(value["data"])
        return source_of(next(filter(None, map(value.get, ("bytes", "url", "path"))), None))
    if isinstance(value, (bytes, bytearray, memoryview)):
        return bytes(value)
    if is_image(value):
        return _as_file(value)
    text = str(value).strip() if isinstance(value, (str, Path)) else ""
    path = unquote(text.removeprefix("file://")) if text.startswith("file://") else text
    if not path or "\0" in path:
        raise RowError("a picture is not a path, bytes, a data: URI or a PIL image", f"it is {brief(value)}")
    if text.startswith("data:") or _BARE_BASE64.fullmatch(text):
        return _from_base64(text.rpartition(",")[2])
    if _ADDRESS.match(path):
        advice = "download it first, and give its path"
        raise RowError("a picture is a web address, which fstep does not fetch", f"{brief(text)}; {advice}")
    return check_text(path)


def pillow() -> Any:
    try:
        from PIL import Image
    except ImportError:
        raise InputError(f"Pictures need Pillow: {INSTALL}") from None
    return Image


def is_image(value: object) -> bool:
    return any(kind.__module__ == "PIL.Image" for kind in type(value).__mro__)


def folder_of(source: str) -> Path:
    """Where the paths in a source's rows start: beside a file, inside a saved set, or else in the working folder."""
    path = Path(source).absolute()
    if path.is_file():
        return path.parent
    return path if path.is_dir() else Path.cwd()


def path_of(written: str, folder: Path) -> Path:
    return folder / (Path.home() / written[2:] if written.startswith("~/") else written)


def drawn() -> Picture:
    """Draw a picture to try a model on. It is wide, so that a processor cuts it into few tiles."""
    library = pillow()
    from PIL import ImageDraw

    image = library.linear_gradient("L").resize((224, 56)).convert("RGB")
    ImageDraw.Draw(image).ellipse((30, 8, 70, 48), "red")
    return read_picture(_as_file(image), Path())


def _digest(content: bytes) -> bytes:
    return hashlib.sha256(content).digest()[:16]


def _from_base64(text: str) -> bytes:
    try:
        return base64.b64decode(text)
    except ValueError:
        raise RowError("a picture is damaged", f"{brief(text)} is not base64") from None


def _read(path: Path | bytes) -> bytes:
    if isinstance(path, bytes):
        return path
    try:
        if not path.is_file():
            raise RowError("a picture is missing", f"there is no file {path}; a path starts at the data file's folder")
        return path.read_bytes()
    except OSError as error:
        raise RowError("a picture cannot be read", f"{brief(str(path), 200)}: {error.strerror}") from None


def _as_file(image: Any) -> bytes:
    """Encode a PIL image, without loss."""
    file = io.BytesIO()
    _upright(image, _INSIDE).save(file, "PNG", compress_level=1)
    return file.getvalue()


def _decoded(content: bytes, name: str) -> Any:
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
    return _upright(image, name)


def _upright(image: Any, name: str) -> Any:
    from PIL import ImageOps

    if image.width * image.height > MAX_PIXELS:
        size = f"{name} is {image.width:,} x {image.height:,}; make it smaller"
        raise RowError(f"a picture is over the limit of {MAX_PIXELS:,} pixels", size)
    try:
        return ImageOps.exif_transpose(image).convert("RGB")
    except Exception as error:
        raise RowError("a picture is damaged", f"{name}: {error}") from None
