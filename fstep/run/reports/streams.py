"""Output that may go nowhere: a pipe whose reader has ended, a terminal that has hung up, or a log on a full disk."""

from collections.abc import Iterable
from contextlib import suppress
from typing import Any, TextIO, cast


class _Lossy:
    def __init__(self, stream: Any) -> None:
        self._stream = stream

    def write(self, text: Any) -> int:
        with suppress(OSError):
            if self._is_open():
                self._stream.write(text)
        return len(text)

    def writelines(self, lines: Iterable[Any]) -> None:
        for line in lines:
            self.write(line)

    def flush(self) -> None:
        with suppress(OSError):
            if self._is_open():
                self._stream.flush()

    def isatty(self) -> bool:
        return self._is_open() and bool(self._stream.isatty())

    @property
    def buffer(self) -> "_Lossy":
        return _Lossy(self._stream.buffer)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def __eq__(self, other: object) -> bool:
        """tqdm clears its bar for a line, and fits it to the terminal, only if they share a stream."""
        return bool(self._stream == (other._stream if isinstance(other, _Lossy) else other))

    def __hash__(self) -> int:
        return hash(self._stream)

    def _is_open(self) -> bool:
        return self._stream is not None and not getattr(self._stream, "closed", False)


def lossy(stream: TextIO | None) -> TextIO:
    """`stream`, but what cannot be written is dropped. Each write is tried, so output returns once there is room."""
    return cast(TextIO, stream if isinstance(stream, _Lossy) else _Lossy(stream))
