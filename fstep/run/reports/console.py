"""What a run shows. It goes to stderr, with a bar on a terminal and plain lines elsewhere."""

import sys
import time
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from tqdm import tqdm

from fstep.data.read.rows import printable

# What matters most comes first, since a narrow terminal cuts the end.
_BAR = "step {n_fmt}/{total_fmt} |{bar}| {remaining} left{postfix}"


def say(text: str) -> None:
    tqdm.write(text, file=sys.stderr)


def note(label: str, text: str) -> None:
    say(f"{label:<10}" + text.replace("\n", "\n" + " " * 10))


def quieten_libraries() -> None:
    """fstep reports what matters of their loading itself."""
    from transformers.utils import logging

    logging.set_verbosity_error()
    logging.disable_progress_bar()
    warnings.filterwarnings("ignore", module=r"peft\.")
    warnings.showwarning = lambda message, *_, **__: note("warning", str(message))


class ProgressBar:
    """The time left comes from this command's own steps, so it is right after a resume."""

    def __init__(self, done: int, total: int) -> None:
        self._first, self._total, self._started = done, total, time.monotonic()
        hidden = None if done < total else True  # None: unless on a terminal
        self._bar = tqdm(
            initial=done, total=total, disable=hidden, mininterval=0, smoothing=0, dynamic_ncols=True, bar_format=_BAR
        )

    def close(self) -> None:
        self._bar.close()

    def tick(self, row: Mapping[str, Any]) -> None:
        self._bar.update()
        if "skipped" in row:
            say(f"step {row['step']}/{self._total}: skipped, {row['skipped']}")

    def show(self, row: Mapping[str, Any]) -> None:
        step, speed = row["step"], f"{row['tokens_per_second']:,.0f} tokens/s"
        shown = [f"{key} {number(row[key])}" for key in ("reward", "loss") if key in row]
        status = ", ".join([*shown, f"lr {row['lr']:.3g}", speed])
        status += f", mfu {row['mfu']:.0%}" if "mfu" in row else ""
        status += f", peak {row['peak_memory_bytes'] / 1e9:.1f} GB" if "peak_memory_bytes" in row else ""
        if self._bar.disable:
            left = (time.monotonic() - self._started) / (step - self._first) * (self._total - step)
            say(f"step {step}/{self._total}: {status}, {tqdm.format_interval(left)} left")
        self._bar.set_postfix_str(status)
        found = {key[5:]: value for key, value in row.items() if key.startswith("eval/") and "_seconds" not in key}
        if found:
            note("eval", f"step {step}: " + ", ".join(f"{key} {number(value)}" for key, value in found.items()))


def show_answers(samples: Sequence[Mapping[str, Any]]) -> None:
    for sample in samples:
        prompt, completion = (" ".join(printable(sample[key]).split()) for key in ("prompt", "completion"))
        note("prompt", prompt if len(prompt) <= 140 else "..." + prompt[-137:])
        note("answer", completion if len(completion) <= 280 else completion[:277] + "...")


def number(value: object) -> str:
    return "undefined" if value is None else f"{value:.4f}" if isinstance(value, float) else str(value)
