"""Reading what the user's functions return or raise: as text that the model is shown, or as a number."""

import dataclasses
import enum
import json
import math
import re
from collections.abc import Mapping, Sequence, Set
from contextlib import suppress
from decimal import Decimal
from typing import Any

import attrs
import msgspec

_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]{6,}")  # it differs from run to run
_MEDIA = ("image", "image_url", "input_image", "audio", "input_audio", "video")
_MEDIA_KEYS = {*_MEDIA, "url", "path", "data", "source"}
_LARGEST = 1e30  # with its weight, it still fits fp32


class NotTextError(Exception):
    """A value has no form as text. The message says what it is, such as "a picture"."""


def as_text(result: object) -> str:
    """Text as it is, text parts joined, data as JSON, and any other object as it describes itself."""
    try:
        plain = _plain(result)
        if type(plain) is int:
            plain = f"{Decimal(plain):f}"  # str refuses thousands of digits
        elif isinstance(plain, list) and plain and all(map(_is_text_part, plain)):
            plain = "".join(str(part["text"]) for part in plain)
        text = plain if isinstance(plain, str) else json.dumps(plain, ensure_ascii=False)
    except NotTextError:
        raise
    except Exception as error:  # the value's own methods may fail, and it may hold itself
        raise NotTextError(f"a {type(result).__name__} ({error_text(error):.100})") from None
    return text.encode(errors="replace").decode()  # a lone surrogate is no text


def as_number(value: Any) -> float:
    """Read a reward or an advantage, or raise a ValueError whose message follows a function's name."""
    number = math.nan
    with suppress(TypeError, ValueError, OverflowError, RuntimeError):
        number = float(value) if hasattr(value, "__float__") else number
    if not abs(number) <= _LARGEST:
        wanted = (
            f"which is beyond {_LARGEST:g}. Give a smaller number" if math.isfinite(number) else "not a finite number"
        )
        raise ValueError(f"returned {value!r:.80}, {wanted}")
    return number


def is_list(value: Any) -> bool:
    """Whether it is a list, or something that serves as one, such as an array."""
    is_sized = hasattr(value, "__len__") and getattr(value, "ndim", 1) != 0
    return is_sized and not isinstance(value, Mapping | Set | str | bytes)


def error_text(error: BaseException) -> str:
    return _ADDRESS.sub("", f"{type(error).__name__}: {error}")


def _is_text_part(part: object) -> bool:
    return isinstance(part, dict) and part.get("type") == "text" and "text" in part


def _plain(value: Any) -> Any:
    """`value` in the types of JSON."""
    if isinstance(value, enum.Enum):
        return _plain(value.value)
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, bytes | bytearray):
        return value.decode()
    if (fields := _fields(value)) is not None:
        if isinstance(kind := fields.get("type"), str) and kind in _MEDIA and _MEDIA_KEYS & fields.keys():
            raise NotTextError(f'a part of the type "{kind}"')
        return {as_text(name): _plain(field) for name, field in fields.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, Set):  # its own order differs from run to run
        return sorted(map(_plain, value), key=json.dumps)
    if hasattr(value, "tolist"):
        return _plain(value.tolist())
    if not _ADDRESS.search(text := str(value)):  # Python's default description has one too
        return text
    if isinstance(value, Sequence):
        return _plain(list(value))
    raise NotTextError(f"a {type(value).__name__}")


def _writes_itself(value: object) -> bool:
    return any("__str__" in vars(kind) for kind in type(value).__mro__[:-1])


def _fields(value: Any) -> Mapping[Any, Any] | None:
    """The entries of a mapping, or the fields of a record."""
    if isinstance(value, Mapping):
        return value
    if hasattr(value, "model_dump"):  # pydantic
        return dict(value.model_dump())
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return dict(zip(value._fields, value, strict=True))
    if isinstance(value, Sequence) and hasattr(value, "keys") and len(set(value.keys())) == len(value):  # a row of SQL
        return dict(zip(value.keys(), value, strict=True))
    if _writes_itself(value):
        return None
    if dataclasses.is_dataclass(type(value)):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if attrs.has(type(value)):
        return attrs.asdict(value, recurse=False)
    return msgspec.structs.asdict(value) if isinstance(value, msgspec.Struct) else None
