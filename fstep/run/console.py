"""Showing a run on stderr: its notes, and a bar on a terminal or in a notebook, or else a line for each report.

Notes go to the logger "fstep", which `showing` puts on the screen.
"""

import logging
import sys
import threading
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any, TextIO, cast

from tqdm import tqdm

from fstep.errors import one_line, printable

LOGGER = logging.getLogger("fstep")
LOGGER.addHandler(logging.NullHandler())
if not LOGGER.level:
    LOGGER.setLevel(logging.INFO)

# What matters most comes first, since a narrow terminal cuts the end.
_BAR = "step {n_fmt}/{total_fmt} |{bar}| {remaining} left{postfix}"


def note(label: str, text: str) -> None:
    LOGGER.log(logging.WARNING if label == "warning" else logging.INFO, "%s", labelled(label, text))


def labelled(label: str, text: str) -> str:
    return f"{label:<10}" + printable(text).replace("\n", "\n" + " " * 10)


def say(text: str) -> None:
    """Write a line to stderr, above the bar if there is one. A terminal obeys nothing in it."""
    tqdm.write(printable(text), file=sys.stderr)


def show_answers(samples: Sequence[Mapping[str, Any]]) -> None:
    for sample in samples:
        prompt, completion = (" ".join(printable(sample[key]).split()) for key in ("prompt", "completion"))
        note("prompt", prompt if len(prompt) <= 140 else "..." + prompt[-137:])
        note("answer", shorten(completion, 280))


def shorten(text: str, width: int) -> str:
    return text if len(text) <= width else text[: width - 3] + "..."


def number(value: object) -> str:
    if value is None:
        return "undefined"
    return f"{value:.4f}" if isinstance(value, float) else str(value)


class _Screen(logging.Handler):
    """Puts the notes on stderr. There is one for the process, however many runs are being shown."""

    def __init__(self) -> None:
        super().__init__()
        self._users = 0
        self._propagated = True
        self._counting = threading.Lock()

    def emit(self, record: logging.LogRecord) -> None:
        say(record.getMessage())

    @contextmanager
    def showing(self) -> Iterator[None]:
        with self._counting:
            if not self._users:
                self._propagated = LOGGER.propagate
                LOGGER.propagate = False  # the program's own handlers would show each note again
                LOGGER.addHandler(self)
            self._users += 1
        try:
            yield
        finally:
            with self._counting:
                self._users -= 1
                if not self._users:
                    LOGGER.removeHandler(self)
                    LOGGER.propagate = self._propagated


showing = _Screen().showing


class ProgressBar:
    """Shows the steps as they pass. The time left comes from this command's own, so it is right after a resume."""

    def __init__(self, done: int, total: int) -> None:
        self._first = done
        self._total = total
        self._started = time.monotonic()
        can_draw = sys.stderr.isatty() or _in_notebook()
        hidden = not (can_draw and done < total and LOGGER.isEnabledFor(logging.INFO))
        self._bar = tqdm(
            initial=done, total=total, disable=hidden, mininterval=0, smoothing=0, dynamic_ncols=True, bar_format=_BAR
        )

    def close(self) -> None:
        self._bar.close()

    def tick(self, row: Mapping[str, Any]) -> None:
        self._bar.update()
        if "skipped" in row:
            LOGGER.info("step %d/%d: skipped, %s", row["step"], self._total, row["skipped"])

    def show(self, row: Mapping[str, Any]) -> None:
        """Show a report: of some steps, of an evaluation, or of both."""
        if "lr" in row:
            self._show_training(row)
        if keys := [key for key in row if key.startswith("eval/") and "_seconds" not in key]:
            figures = ", ".join(f"{one_line(key.removeprefix('eval/'))} {number(row[key])}" for key in keys)
            note("eval", f"step {row['step']}: {figures}")

    def _show_training(self, row: Mapping[str, Any]) -> None:
        step = row["step"]
        figures = [f"{key} {number(row[key])}" for key in ("reward", "loss") if key in row]
        if row.get("failed_episodes"):
            figures.append(f"{row['failed_episodes']:.0%} of the episodes failed")
        status = ", ".join([*figures, f"lr {row['lr']:.3g}", f"{row['tokens_per_second']:,.0f} tokens/s"])
        status += f", mfu {row['mfu']:.0%}" if "mfu" in row else ""
        status += f", peak {row['peak_memory_bytes'] / 1e9:.1f} GB" if "peak_memory_bytes" in row else ""
        if self._bar.disable:
            left = (time.monotonic() - self._started) / (step - self._first) * (self._total - step)
            LOGGER.info("step %d/%d: %s, %s left", step, self._total, status, tqdm.format_interval(left))
        self._bar.set_postfix_str(status)


def _in_notebook() -> bool:
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    return getattr(shell, "kernel", None) is not None


def lossy(stream: TextIO | None) -> TextIO:
    """Wrap a stream so that it drops what cannot be written: to a closed pipe, a lost terminal or a full disk."""
    return cast(TextIO, stream if isinstance(stream, _Lossy) else _Lossy(stream))


class _Lossy:
    def __init__(self, stream: Any) -> None:
        self._stream = stream

    def write(self, text: Any) -> int:
        with suppress(OSError):  # each write is tried, so output returns once there is room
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
        """Equal the wrapped stream, or tqdm would neither clear its bar for a line nor fit it to the terminal."""
        return bool(self._stream == (other._stream if isinstance(other, _Lossy) else other))

    def __hash__(self) -> int:
        return hash(self._stream)

    def _is_open(self) -> bool:
        return self._stream is not None and not getattr(self._stream, "closed", False)
