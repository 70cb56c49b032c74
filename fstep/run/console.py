"""What a run shows. It goes to stderr, with a bar on a terminal and a line a step elsewhere."""

import sys
import warnings
from typing import Any, Self

from tqdm import tqdm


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


class Progress:
    def __init__(self, done: int, total: int) -> None:
        self._total = total
        self._bar = tqdm(initial=done, total=total, unit="step", disable=None, mininterval=0, dynamic_ncols=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._bar.close()

    def show(self, row: dict[str, Any]) -> None:
        status = f"loss {_number(row['loss'])}, lr {row['lr']:.3g}, {row['tokens_per_second']:,.0f} tokens/s"
        status = f"reward {_number(row['reward'])}, {status}" if "reward" in row else status
        place = f"step {row['step']}/{self._total}"
        if self._bar.disable:
            say(f"{place}: {status}")
        self._bar.set_postfix_str(status, refresh=False)
        self._bar.update()
        if "skipped" in row:
            say(f"{place}: skipped, {row['skipped']}")
        if found := [f"{key} {_number(value)}" for key, value in row.items() if key.startswith("eval/")]:
            say(f"{place}: {', '.join(found)}")


def _number(value: float | None) -> str:
    return "undefined" if value is None else f"{value:.4f}"
