"""Three-turn episodes that are the same for fstep and for TRL, though the model has not learned to call a tool.

`episodes.py ...` is `fstep ...`, with every draw forced to the script's token after the model has given its logits.
"""

import itertools
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from unittest import mock

GROUP = 8
TURNS = 3


def tables_free(day: int, guests: int) -> str:
    """Look up the tables that are free.

    Args:
        day: The day of the month.
        guests: How many people will come.
    """
    return f"{(day + guests) % 7} tables for {guests} are free on day {day}."


def last_number(completions: list[list[dict[str, Any]]], **_: Any) -> list[float]:
    """A reward that differs within every group."""
    return [float(messages[-1]["content"].split()[-1]) % 5 for messages in completions]


def script(tokenizer: Any, episode: int, turn: int) -> list[int]:
    """The episodes of a group differ from their first token on, so they share only their prompt."""
    day = 10 * (1 + episode % GROUP) + turn
    call = f'<tool_call>\n{{"name": "tables_free", "arguments": {{"day": {day}, "guests": 4}}}}\n</tool_call>'
    text = f"{day} is next.\n{call}" if turn + 1 < TURNS else f"I have booked you a table on day {day + episode % 5}"
    return [*tokenizer.encode(text, add_special_tokens=False), tokenizer.eos_token_id]


@contextmanager
def scripted() -> Iterator[None]:
    """In this block, fstep's sampler follows the script."""
    import torch

    from fstep.core import rng
    from fstep.models import sampler

    decode = sampler._decode  # noqa: SLF001
    scripts: dict[int, list[int]] = {}

    class Scripted(sampler.Session):
        def __init__(self, model: Any, *arguments: Any, **options: Any) -> None:
            super().__init__(model, *arguments, **options)
            self._turns = itertools.count()

        def __call__(self, requests: Sequence[Any], key: Any) -> Any:
            turn = next(self._turns)
            for prompt, sample, *_ in requests:
                slot = int(rng.combine(prompt, torch.tensor(sample)))
                scripts[slot] = script(self._model.tokenizer, prompt * GROUP + sample, turn)
            return super().__call__(requests, key)

    def forced(way: Any, slots: torch.Tensor, *rest: Any) -> Any:
        by_slot = [scripts[slot] for slot in slots.tolist()]
        positions = itertools.count()

        def advance(running: list[int], *given: Any) -> Any:
            logits = way.advance(running, *given)
            at = next(positions)
            tokens = [by_slot[slot][min(at, len(by_slot[slot]) - 1)] for slot in running]
            return logits.scatter(1, torch.tensor(tokens, device=logits.device)[:, None], 1e4)

        return decode(way._replace(advance=advance), slots, *rest)

    with mock.patch.object(sampler, "Session", Scripted), mock.patch.object(sampler, "_decode", forced):
        yield


def main() -> int:
    from fstep.cli import main as cli
    from fstep.cli import process

    process.keep_freed_memory()  # as the command does, before torch is imported
    with scripted():
        return cli.main(sys.argv[1:])


if __name__ == "__main__":
    sys.exit(main())
