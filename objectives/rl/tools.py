"""The user's tools and environment, in TRL's convention. The first rank runs them, with a thread for each episode."""

import copy
import functools
import inspect
import typing
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from typing import Any, NamedTuple

import msgspec

from fstep import user_code as waiting
from fstep.data.example import Example
from fstep.errors import InputError
from fstep.hf import internals
from fstep.objectives.rl.call_formats import Call, Definitions

# Calling a user's function with only the keywords that it takes.


def accepted(function: Callable[..., Any], arguments: Mapping[str, Any]) -> dict[str, Any]:
    parameters = inspect.signature(function).parameters
    takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    return {name: value for name, value in arguments.items() if takes_all or name in parameters}


SEEDS = ("seed", "group_seed")
_NOT_TOOLS = ("reset", "get_reward")


class ToolResult(NamedTuple):
    text: str
    failed: bool


class Toolbox:
    """What every episode is offered."""

    def __init__(self, functions: Sequence[Callable[..., Any]], environment: Callable[..., Any] | None) -> None:
        self.environment, members = environment, list[Callable[..., Any]]()
        self.kind: Any = getattr(environment, "func", environment)  # it may be a partial
        if environment is not None:
            if not inspect.isclass(self.kind) or not callable(getattr(self.kind, "reset", None)):
                raise InputError(f"objective.environment: {_name(self.kind)} must be a class with a reset method.")
            public = inspect.getmembers(self.kind, inspect.isfunction)
            members = [member for name, member in public if not name.startswith("_") and name not in _NOT_TOOLS]
        self.functions = {_name(function): function for function in functions}
        self.names = [_name(tool) for tool in (*functions, *members)]
        if len(set(self.names)) < len(self.names):
            raise InputError(
                f"objective.tools: two tools are called {max(self.names, key=self.names.count)}. Rename one."
            )
        if not self.names:
            raise InputError(f"objective.environment: {_name(self.kind)} has no public method to offer as a tool.")
        self.definitions: Definitions = [_definition(tool) for tool in (*functions, *members)]

    @property
    def reward_name(self) -> str | None:
        return _name(self.kind) if hasattr(self.kind, "get_reward") else None

    def check_columns(self, columns: set[str]) -> None:
        if self.environment is not None:
            try:
                inspect.signature(self.kind.reset).bind(
                    None, **_for_reset(self.kind.reset, dict.fromkeys(columns), (0, 0))
                )
                inspect.signature(self.environment).bind()
            except TypeError as error:
                raise InputError(
                    f"objective.environment: {_name(self.kind)} cannot be started ({error}). It is made with no "
                    f"arguments, and reset is given seed, group_seed and these fields: {', '.join(sorted(columns))}."
                ) from None


class Workspace(ExitStack):
    """One rollout's episodes. They run at the same time, and each one's calls run in order."""

    def __init__(self, toolbox: Toolbox, examples: Sequence[Example], seconds: float, at_once: int) -> None:
        super().__init__()
        self._toolbox, self._examples, self._seconds, self._at_once = toolbox, examples, seconds, at_once
        self._workers = [self.enter_context(closing(waiting.Worker())) for _ in examples]
        self.environments: list[Any] = [None] * len(examples) if toolbox.environment else []

    def reset(self, seeds: Sequence[tuple[int, int]]) -> list[str | None]:
        """Make each episode's environment, and give what it adds to the prompt."""
        make = self._toolbox.environment

        def start(episode: int) -> str | None:
            assert make is not None
            self.environments[episode] = environment = self._must(episode, "__init__", make)
            row = _for_reset(environment.reset, copy.deepcopy(dict(self._examples[episode].fields)), seeds[episode])
            found = self._must(episode, "reset", lambda: environment.reset(**row))
            return None if found is None else _as_text(found).encode(errors="replace").decode()

        return self._each(start, range(len(seeds))) if make else [None] * len(seeds)

    def run(self, calls: Mapping[int, Sequence[Call]]) -> list[list[ToolResult]]:
        """The results of each of these episodes' calls."""
        return self._each(lambda episode: [self._result(episode, call) for call in calls[episode]], list(calls))

    def rewards(self) -> list[Any]:
        return self._each(
            lambda episode: self._must(episode, "get_reward", self.environments[episode].get_reward),
            range(len(self.environments)),
        )

    def _each(self, work: Callable[[int], Any], episodes: Sequence[int]) -> list[Any]:
        return waiting.each([functools.partial(work, episode) for episode in episodes], self._at_once)

    def _must(self, episode: int, method: str, function: Callable[[], Any]) -> Any:
        """A fault here is the environment's own, and not the model's."""
        try:
            return self._workers[episode].call(function, self._seconds)
        except waiting.StoppedError:
            raise
        except BaseException as error:
            what = (
                f"{error} (objective.tool_timeout)" if isinstance(error, waiting.OverdueError) else f"raised {error!r}"
            )
            raise InputError(
                f"{_name(self._toolbox.kind)}.{method} {what}, on {self._examples[episode].origin}. Mend it, and run "
                "the same command to go on."
            ) from error

    def _result(self, episode: int, call: Call) -> ToolResult:
        toolbox = self._toolbox
        if call.problem:
            return ToolResult(f"Error: the call could not be read: {call.problem}", True)
        if call.name not in toolbox.names:
            return ToolResult(f"Error: there is no tool {call.name}. The tools are: {', '.join(toolbox.names)}.", True)
        tool = toolbox.functions.get(call.name) or getattr(self.environments[episode], call.name)
        try:
            arguments = _arguments(tool, copy.deepcopy(call.arguments))
        except TypeError as error:
            return ToolResult(f"Error: wrong arguments for {call.name}: {error}", True)
        try:
            return ToolResult(_as_text(self._workers[episode].call(lambda: tool(**arguments), self._seconds)), False)
        except waiting.StoppedError:
            raise
        except waiting.OverdueError as error:
            return ToolResult(f"Error: {call.name} {error}", True)
        except BaseException as error:  # sys.exit in a tool ends that call alone
            return ToolResult(f"Error: {type(error).__name__}: {error}", True)


def _name(function: Any) -> str:
    return str(getattr(function, "__name__", type(function).__name__))


def _definition(tool: Callable[..., Any]) -> dict[str, Any]:
    get_json_schema = internals.required("transformers.utils:get_json_schema", "objective.tools")
    try:
        definition: dict[str, Any] = get_json_schema(tool)
    except Exception as error:  # transformers has several classes for these
        raise InputError(
            f"objective.tools: {_name(tool)} cannot be described to the model: {str(error).rstrip('.')}. A tool is a "
            "function with a type for each argument, and a docstring that describes each under Args:."
        ) from None
    return definition


def _for_reset(reset: Callable[..., Any], row: dict[str, Any], seeds: tuple[int, int]) -> dict[str, Any]:
    """The fields that it takes, and the seeds that it names. A field of the same name goes before a seed."""
    parameters = inspect.signature(reset).parameters
    named = {name: seed for name, seed in zip(SEEDS, seeds, strict=True) if name in parameters}
    return named | accepted(reset, row)


def _arguments(tool: Callable[..., Any], given: dict[str, Any]) -> dict[str, Any]:
    """Checked against the tool's types. A value that has its type is passed as it is, and "3" becomes 3 for an int."""
    inspect.signature(tool).bind(**given)
    for name, kind in typing.get_type_hints(tool).items():
        if name in given:
            try:
                with suppress(TypeError):  # a type that msgspec does not know
                    converted = msgspec.convert(given[name], kind, strict=False)
                    given[name] = given[name] if converted == given[name] else converted
            except msgspec.ValidationError as error:
                raise TypeError(f"{name}: {error}") from None
    return given


def _as_text(result: Any) -> str:
    parts = result if isinstance(result, list) else ()
    if parts and all(isinstance(part, dict) and part.get("type") == "text" and "text" in part for part in parts):
        return "".join(str(part["text"]) for part in parts)
    return str(result)
