"""Pictures, videos and sounds beside a row's text. The text must not train without them."""

import functools
import re
from collections.abc import Mapping
from typing import Any

from fstep.data.encode.spellings.cells import decoded_if_possible
from fstep.data.encode.spellings.parts import NO_MEDIA
from fstep.data.read.columns import plain
from fstep.data.read.rows import RowError
from fstep.validation.quoting import brief

_NAME = re.compile(r"(rejected_)?(image|img|video|audio)(_url|_path|_file)?s?|pixel_values|input_features")
_FILE = re.compile(
    r"^data:(image|video|audio)/|\.(jpe?g|png|gif|webp|bmp|tiff?|mp4|avi|mov|mkv|webm|wav|mp3|flac|ogg|m4a)($|\?)",
    re.IGNORECASE,
)
_PLACEHOLDER = re.compile("<(image|video|audio)>")


@functools.lru_cache(1000)
def _is_media_name(name: object) -> bool:
    return bool(_NAME.fullmatch(plain(name)))


def refuse_media(keys: Mapping[str, Any], where: str, whole: Mapping[str, Any], document: bool = False) -> None:
    """`keys` are some of `whole`, a row or a message. An `image` may be a mere name, such as a container's.

    A `document` is plain text. It asks nothing about a link beside it, such as that of an article's photo.
    """
    for name in filter(_is_media_name, keys):
        value = decoded_if_possible(keys[name])
        texts = (item if isinstance(item, str) else repr(item) for item in whole.values())
        if document and all(isinstance(item, str) for item in (value if isinstance(value, list) else [value])):
            found = bool(value) and any(map(_PLACEHOLDER.search, texts))
        elif isinstance(value, str):
            found = bool(value) and bool(_FILE.search(value) or any(map(_PLACEHOLDER.search, texts)))
        elif isinstance(value, (list, tuple, dict)):
            found = any(item is not None for item in (value.values() if isinstance(value, dict) else value))
        else:
            found = not isinstance(value, (int, float, type(None)))
        if found:
            raise RowError("the row has pictures, videos or sounds", f"{where} has the field {brief(name)}; {NO_MEDIA}")
