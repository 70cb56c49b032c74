"""Showing a run on stderr: its notes, and a bar on a terminal or in a notebook, or else a line for each report."""

import logging
import sys
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from tqdm import tqdm

from fstep.run.reports.notes import LOGGER, note, number

# What matters most comes first, since a narrow terminal cuts the end.
_BAR = "step {n_fmt}/{total_fmt} |{bar}| {remaining} left{postfix}"


def say(text: str) -> None:
    tqdm.write(text, file=sys.stderr)


class _Screen(logging.Handler):
    """One for the process, however many runs are being shown."""

    def __init__(self) -> None:
        super().__init__()
        self._users, self._propagated, self._counting = 0, True, threading.Lock()

    def emit(self, record: logging.LogRecord) -> None:
        say(record.getMessage())

    @contextmanager
    def showing(self) -> Iterator[None]:
        with self._counting:
            if not self._users:  # the program's own handlers would show each note again
                self._propagated, LOGGER.propagate = LOGGER.propagate, False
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


def _in_notebook() -> bool:
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    return getattr(shell, "kernel", None) is not None


class ProgressBar:
    """The time left comes from this command's own steps, so it is right after a resume."""

    def __init__(self, done: int, total: int) -> None:
        self._first, self._total, self._started = done, total, time.monotonic()
        drawn = sys.stderr.isatty() or _in_notebook()
        hidden = not (drawn and done < total and LOGGER.isEnabledFor(logging.INFO))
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
        """A row may hold an evaluation alone."""
        if "lr" in row:
            self._show_training(row)
        found = {key[5:]: value for key, value in row.items() if key.startswith("eval/") and "_seconds" not in key}
        if found:
            note("eval", f"step {row['step']}: " + ", ".join(f"{key} {number(value)}" for key, value in found.items()))

    def _show_training(self, row: Mapping[str, Any]) -> None:
        step, speed = row["step"], f"{row['tokens_per_second']:,.0f} tokens/s"
        shown = [f"{key} {number(row[key])}" for key in ("reward", "loss") if key in row]
        status = ", ".join([*shown, f"lr {row['lr']:.3g}", speed])
        status += f", mfu {row['mfu']:.0%}" if "mfu" in row else ""
        status += f", peak {row['peak_memory_bytes'] / 1e9:.1f} GB" if "peak_memory_bytes" in row else ""
        if self._bar.disable:
            left = (time.monotonic() - self._started) / (step - self._first) * (self._total - step)
            LOGGER.info("step %d/%d: %s, %s left", step, self._total, status, tqdm.format_interval(left))
        self._bar.set_postfix_str(status)
