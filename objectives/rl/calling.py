"""Calling a user's function on episodes, in TRL's convention: it gets a list for each column that it names."""

import asyncio
import copy
import inspect
import warnings
from collections.abc import Callable, Mapping, Sequence, Set
from concurrent.futures import Future
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import attrs

from fstep import waiting
from fstep.core.rng import Key, seeded
from fstep.data.example import Example
from fstep.errors import InputError
from fstep.objectives.rl import failures
from fstep.objectives.rl.episode import Episode
from fstep.objectives.rl.results import is_list

Columns = dict[str, list[Any]]
_FAILURES = Exception, SystemExit, asyncio.CancelledError
ALWAYS_GIVEN = ("prompts", "completions", "completion_ids", "step")
SEEDS = ("seed", "group_seed")


def accepted(function: Callable[..., Any], arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Keep the `arguments` that a user's function takes."""
    parameters = inspect.signature(function).parameters
    takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    return {name: value for name, value in arguments.items() if takes_all or name in parameters}


def row_arguments(function: Callable[..., Any], fields: Mapping[str, Any], seeds: tuple[int, int]) -> dict[str, Any]:
    """The fields that an agent or a `reset` takes, and the seeds that it names. A field goes before a seed."""
    parameters = inspect.signature(function).parameters
    named = {name: seed for name, seed in zip(SEEDS, seeds, strict=True) if name in parameters}
    return named | accepted(function, fields)


def columns_of(episodes: Sequence[Episode]) -> Columns:
    """A list for each of the rows' fields, and for the episodes' prompts and completions."""
    rows = [episode.row for episode in episodes]
    names = dict.fromkeys(name for row in rows for name in row.fields if name != "prompt")
    return {name: [row.fields.get(name) for row in rows] for name in names} | {
        "prompts": [episode.prompt for episode in episodes],
        "completions": [episode.completion for episode in episodes],
        "completion_ids": [episode.tokens for episode in episodes],
    }


def picked(columns: Columns, indices: Sequence[int]) -> Columns:
    return {name: [values[index] for index in indices] for name, values in columns.items()}


@attrs.frozen(eq=False)
class Caller:
    """A function, its keyword `options`, and the columns that it is `given` beside a reward's."""

    function: Callable[..., Any]
    options: Mapping[str, Any] = attrs.field(factory=dict)
    given: Sequence[str] = ()

    @property
    def is_async(self) -> bool:
        return any(map(inspect.iscoroutinefunction, (self.function, type(self.function).__call__)))

    def required_columns(self) -> set[str]:
        """The rows' fields that it cannot be called without."""
        parameters = inspect.signature(self.function).parameters.values()
        named = (p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY))
        required = {p.name for p in named if p.default is p.empty}
        return required.difference(ALWAYS_GIVEN, ["environments"], self.given, self.options)

    def why_not_callable(self, fields: Set[str]) -> str | None:
        try:
            arguments = accepted(self.function, dict.fromkeys((*ALWAYS_GIVEN, *self.given, *fields)))
            inspect.signature(self.function).bind(**arguments | dict(self.options))
        except TypeError as error:
            return str(error)
        return None

    def __call__(self, columns: Columns, step: int) -> Any:
        # It may change what it is given, which a second try and the other functions must not see.
        arguments = {
            name: [copy.deepcopy(value) if name in ("prompts", "completions") else value for value in values]
            for name, values in accepted(self.function, columns).items()
        }
        asked = {"step": step} if "step" in inspect.signature(self.function).parameters else {}
        return self.function(**asked | arguments | dict(self.options))  # a field of that name goes before the step


@attrs.frozen(eq=False)
class Request:
    """A function with the episodes that it is to be called on. Its errors begin with its `title`."""

    title: str
    caller: Caller
    rows: Sequence[Example]
    columns: Columns
    step: int
    key: Key
    seconds: float

    def values(self, first_try: Future[Any] | None = None) -> Sequence[Any]:
        """Call the function, and return its value for each episode. An error names the row that fails alone."""
        try:
            result = self._call_patiently(first_try)
        except waiting.StoppedError:
            raise
        except waiting.OverdueError as error:
            raise self.fault(f"{error} (objective.reward_timeout)") from None
        except _FAILURES as error:
            index = None if failures.is_from_server(error) else self._first_to_fail()
            raise self.fault(failures.summary(error), index, failures.advice(error)) from error
        if not is_list(result):
            raise self.fault(f"returned a {type(result).__name__}, not a list of {len(self.rows)} numbers")
        if len(result) != len(self.rows):
            raise self.fault(f"returned {len(result)} values for {len(self.rows)} completions")
        return list(result)

    def fault(self, what: str, index: int | None = None, advice: str = failures.MEND) -> InputError:
        origin = self.rows[index or 0].origin
        if index is None and any(row.origin != origin for row in self.rows):
            origin = f"the window that begins with {origin}"
        return InputError(f"{self.title} {what}, on {origin}. {advice}")

    def call(self, columns: Columns) -> Any:
        with self.seeding():
            return waiting.call_with_limit(lambda: self.caller(columns, self.step), self.seconds)

    def seeding(self) -> AbstractContextManager[None]:
        """Seed the global generators, unless this thread runs beside training, which uses them too."""
        return nullcontext() if waiting.is_beside_training() else seeded(self.key, exclusive=False)

    def _call_patiently(self, first_try: Future[Any] | None) -> Any:
        """Call it, and try again for as long as its server fails in a way that may pass."""
        pauses = failures.pauses(self.seconds)
        while True:
            try:
                return first_try.result() if first_try else self.call(self.columns)
            except Exception as error:
                if not (failures.is_transient(error) and (seconds := next(pauses, None))):
                    raise
                waiting.raise_if_stopped()
                warnings.warn(f"{self.title} {failures.summary(error)}. Trying again.", stacklevel=1)
            first_try = None
            waiting.pause(seconds)

    def _first_to_fail(self) -> int | None:
        """Find a completion on which it fails alone, by halving."""

        def fails(start: int, end: int) -> bool:
            waiting.raise_if_stopped()
            try:
                self.call(picked(self.columns, range(start, end)))
            except _FAILURES:
                return True
            return False

        start, end = 0, len(self.rows)
        while end - start > 1:
            middle = (start + end) // 2
            start, end = (start, middle) if fails(start, middle) else (middle, end)
        return start if fails(start, end) else None


def first_tries(requests: Sequence[Request]) -> list[Future[Any]]:
    """Await these asynchronous functions together, and return the outcome of each."""
    outcomes = [Future[Any]() for _ in requests]

    async def settle(request: Request, outcome: Future[Any]) -> None:
        try:
            outcome.set_result(await request.caller(request.columns, request.step))
        except _FAILURES as error:
            outcome.set_exception(error)

    async def settle_all() -> None:
        await asyncio.gather(*map(settle, requests, outcomes))

    try:
        if requests:
            with requests[0].seeding():
                waiting.call_with_limit(settle_all, requests[0].seconds)
    except waiting.OverdueError as error:
        overdue = Future[Any]()
        overdue.set_exception(error)
        ended = (o.done() and not isinstance(o.exception(), asyncio.CancelledError) for o in outcomes)
        return [outcome if has_ended else overdue for outcome, has_ended in zip(outcomes, ended, strict=True)]
    return outcomes
