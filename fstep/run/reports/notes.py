"""What a run has to say. It goes to the logger "fstep", which `console.showing` puts on the screen."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

from fstep.validation.quoting import printable

LOGGER = logging.getLogger("fstep")
LOGGER.addHandler(logging.NullHandler())
if not LOGGER.level:
    LOGGER.setLevel(logging.INFO)


def note(label: str, text: str) -> None:
    LOGGER.log(logging.WARNING if label == "warning" else logging.INFO, "%s", labelled(label, text))


def labelled(label: str, text: str) -> str:
    return f"{label:<10}" + text.replace("\n", "\n" + " " * 10)


def show_answers(samples: Sequence[Mapping[str, Any]]) -> None:
    for sample in samples:
        prompt, completion = (" ".join(printable(sample[key]).split()) for key in ("prompt", "completion"))
        note("prompt", prompt if len(prompt) <= 140 else "..." + prompt[-137:])
        note("answer", completion if len(completion) <= 280 else completion[:277] + "...")


def number(value: object) -> str:
    return "undefined" if value is None else f"{value:.4f}" if isinstance(value, float) else str(value)
