"""The user's tools and environment, in TRL's convention, and running them for one rank's episodes."""

import copy
import functools
import inspect
import typing
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, closing, suppress
from typing import Any, NamedTuple, TypeVar

import msgspec

from fstep import waiting
from fstep.chat.call_formats import Call, Definitions
from fstep.data.encode.content import Message
from fstep.data.example import Example
from fstep.errors import InputError
from fstep.hf import internals
from fstep.objectives.config import PolicyOptions
from fstep.objectives.rl import failures
from fstep.objectives.rl.calling import row_arguments
from fstep.objectives.rl.options import Functions
from fstep.objectives.rl.results import NotTextError, as_number, as_text, error_text
from fstep.objectives.rl.workers import Job, Slots, Workers

T = TypeVar("T")
_HOOKS = {"respond": "the messages", "done": None, "get_turn_reward": None, "close": None}
"""The environment's methods that fstep calls beside `reset` and `get_reward`, with their one argument."""
_NOT_TOOLS = ("reset", "get_reward", *_HOOKS)


class ToolResult(NamedTuple):
    text: str
    failed: bool


_TOO_LATE = ToolResult("Not run: the episode has ended.", False)


class Move(NamedTuple):
    """A turn that the model has finished."""

    calls: Sequence[Call]
    conversation: list[Message]


class Response(NamedTuple):
    """What answers a move: the results of its calls, or else the user's words."""

    results: Sequence[ToolResult] = ()
    words: Sequence[str] = ()
    done: bool = False
    reward: float | None = None


class Toolbox:
    """The tools that every episode is offered: the functions, and the environment's public methods."""

    def __init__(self, functions: Sequence[Callable[..., Any]], environment: Callable[..., Any] | None) -> None:
        self.functions = {_name(function): function for function in functions}
        self.environment = environment
        self._class: Any = getattr(environment, "func", environment)  # it may be a partial
        self.class_name = _name(self._class)
        gives_rewards = any(hasattr(self._class, name) for name in ("get_reward", "get_turn_reward"))
        self.reward_name = self.class_name if gives_rewards else None
        self.responds = hasattr(self._class, "respond")
        tools = list(functions)
        if environment is not None:
            if not inspect.isclass(self._class) or not callable(getattr(self._class, "reset", None)):
                raise InputError(f"objective.environment: {self.class_name} must be a class with a reset method.")
            self._check_hooks()
            methods = inspect.getmembers(self._class, inspect.isfunction)
            tools += [method for name, method in methods if not name.startswith("_") and name not in _NOT_TOOLS]
        self.names = [_name(tool) for tool in tools]
        if len(set(self.names)) < len(self.names):
            repeated = max(self.names, key=self.names.count)
            raise InputError(f"objective.tools: two tools are called {repeated}. Rename one.")
        if not (tools or self.responds):
            raise InputError(
                f"objective.environment: {self.class_name} has no public method to offer as a tool, and no respond."
            )
        self.definitions: Definitions = [_definition(tool) for tool in tools]

    def _check_hooks(self) -> None:
        for name, argument in _HOOKS.items():
            if inspect.isfunction(hook := inspect.getattr_static(self._class, name, None)):
                try:
                    inspect.signature(hook).bind(None, *filter(None, [argument]))
                except TypeError:
                    raise InputError(
                        f"objective.environment: {self.class_name}.{name} takes other arguments, but fstep calls it "
                        f"with {argument or 'none'}. If it is a tool, give it another name."
                    ) from None

    def check_columns(self, columns: set[str]) -> None:
        """Refuse an environment that cannot be started from rows with these fields."""
        if self.environment is not None:
            try:
                arguments = row_arguments(self._class.reset, dict.fromkeys(columns), (0, 0))
                inspect.signature(self._class.reset).bind(None, **arguments)
                inspect.signature(self.environment).bind()
            except TypeError as error:
                raise InputError(
                    f"objective.environment: {self.class_name} cannot be started ({error}). It is made with no "
                    f"arguments, and reset is given seed, group_seed and these fields: {', '.join(sorted(columns))}."
                ) from None


def toolbox(config: PolicyOptions, functions: Functions) -> Toolbox | None:
    environment = functions[config.environment] if config.environment else None
    return Toolbox([functions[name] for name in config.tools], environment) if config.tools or environment else None


def check_chats(examples: Iterable[Example]) -> None:
    for example in examples:
        if not isinstance(example.fields.get("prompt"), list):
            raise InputError(
                f"Tools and environments need a conversation, and the prompt of {example.origin} is plain text. Set "
                "data.chat = true."
            )


class Workspace(ExitStack):
    """Runs the user's code for some episodes of one rollout, and closes their environments at its end.

    Episodes run at the same time, and each one's calls run in order. A failure becomes a tool's message only if it
    may be the model's. Any other stops the run.
    """

    def __init__(
        self, toolbox: Toolbox, rows: Mapping[int, Example], slots: Slots, record: failures.ToolRecord, seconds: float
    ) -> None:
        """Start the workers. `rows` has each episode's row, by its index, and `seconds` is the limit for a call."""
        super().__init__()
        self.rows = rows
        self.environments: dict[int, Any] = {}
        self.tally = failures.Tally(record)
        self._toolbox = toolbox
        self._seconds = seconds
        self._workers = self.enter_context(closing(Workers(list(rows), slots, seconds, bool(toolbox.environment))))
        self.callback(self._close_environments)

    def reset(self, seeds: Mapping[int, tuple[int, int]]) -> dict[int, str | None]:
        """Make each episode's environment, and give what it adds to the prompt."""
        if not self._toolbox.environment:
            return dict.fromkeys(seeds)
        return self._each(lambda episode: self._start(episode, seeds[episode]), seeds)

    def respond(self, moves: Mapping[int, Move]) -> dict[int, Response]:
        return self._each(lambda episode: self._response(episode, moves[episode]), moves)

    def rewards(self) -> dict[int, float | None]:
        return self._each(lambda episode: self._reward(episode, "get_reward"), self.rows)

    def _each(self, job: Callable[[int], Job[T]], episodes: Iterable[int]) -> dict[int, T]:
        with waiting.void_after_signal():
            return self._workers.run({episode: job(episode) for episode in episodes})

    def _close_environments(self) -> None:
        """Close each environment that was made. A failure is only a warning, since its episode is over."""

        def close(episode: int) -> Job[BaseException | None]:
            outcome = yield self.environments[episode].close
            return outcome.exception()

        episodes = [
            episode for episode in self.rows if callable(getattr(self.environments.get(episode), "close", None))
        ]
        errors: Iterable[BaseException | None]
        try:
            with waiting.even_if_abandoned():
                errors = self._workers.run({episode: close(episode) for episode in episodes}).values()
        except InputError as error:
            errors = [error]
        if first := next(filter(None, errors), None):
            warnings.warn(f"{self._toolbox.class_name}.close {failures.summary(first)}.", stacklevel=1)

    def _start(self, episode: int, seeds: tuple[int, int]) -> Job[str | None]:
        def make() -> None:  # it is stored at once, to be closed even if another episode stops the rollout
            assert self._toolbox.environment
            self.environments[episode] = self._toolbox.environment()

        name = self._toolbox.class_name
        yield from self._required(episode, f"{name}.__init__", make)
        reset = self.environments[episode].reset
        arguments = row_arguments(reset, self.rows[episode].fields, seeds)
        observation = yield from self._required(episode, f"{name}.reset", _with_copies(reset, arguments))
        return None if observation is None else self._text(episode, f"{name}.reset", observation)

    def _response(self, episode: int, move: Move) -> Job[Response]:
        if not (move.calls or self._toolbox.responds):
            return Response(done=True)
        results: list[ToolResult] = []
        words: list[str] = []
        done = False
        for call in move.calls:
            results.append(_TOO_LATE if done else (yield from self._result(episode, call)))
            done = done or (yield from self._is_done(episode))
        if not move.calls:
            words = yield from self._words(episode, move.conversation)
            done = not words or (yield from self._is_done(episode))
        return Response(results, words, done, (yield from self._reward(episode, "get_turn_reward")))

    def _words(self, episode: int, conversation: list[Message]) -> Job[list[str]]:
        """The user's messages that the environment replies with."""
        name = f"{self._toolbox.class_name}.respond"
        respond = self.environments[episode].respond
        # It gets no second try, since it may have changed its environment before it failed.
        reply = yield from self._required(episode, name, lambda: respond(copy.deepcopy(conversation)), lambda _: False)
        if isinstance(reply, tuple):
            raise InputError(
                f"{name} returned a tuple, on {self.rows[episode].origin}. Return the reply alone, give its reward in "
                "get_turn_reward and its end in done, and run the same command to go on."
            )
        messages = reply if isinstance(reply, list) else [] if reply is None else [reply]
        if not all(isinstance(message, Mapping) and {"role", "content"} <= message.keys() for message in messages):
            return [self._text(episode, name, reply)]
        if roles := {str(message["role"]) for message in messages} - {"user"}:
            raise InputError(
                f"{name} returned a message of the role {min(roles)!r}, on {self.rows[episode].origin}. Return only "
                "the user's new messages, or their text, and run the same command to go on."
            )
        return [self._text(episode, name, message["content"]) for message in messages]

    def _is_done(self, episode: int) -> Job[bool]:
        """Read the environment's `done`, which may be an attribute, a property or a method."""
        environment = self.environments.get(episode)
        if inspect.getattr_static(environment, "done", None) is None:
            return False

        def read() -> Any:
            return done() if callable(done := environment.done) else done  # type: ignore[union-attr]

        return bool((yield from self._required(episode, f"{self._toolbox.class_name}.done", read)))

    def _reward(self, episode: int, method: str) -> Job[float | None]:
        if not (function := getattr(self.environments.get(episode), method, None)):
            return None
        name = f"{self._toolbox.class_name}.{method}"
        value = yield from self._required(episode, name, function)
        try:
            return None if value is None else as_number(value)
        except ValueError as error:
            origin = self.rows[episode].origin
            raise InputError(f"The reward {name} {error} or None, on {origin}. {failures.MEND}") from None

    def _required(
        self,
        episode: int,
        name: str,
        function: Callable[[], Any],
        may_pass: Callable[[BaseException], bool] = failures.is_transient,
    ) -> Job[Any]:
        """Make a call whose failure cannot be the model's."""
        outcome = yield from self._patiently(function, may_pass)
        if error := outcome.exception():
            raise self._failure(episode, name, error) from error
        return outcome.result()

    def _patiently(self, function: Callable[[], Any], may_pass: Callable[[BaseException], bool]) -> Job[Future[Any]]:
        """Make a call, and try it again for as long as it fails in a way that may pass."""
        pauses = failures.pauses(self._seconds)
        while True:
            waiting.raise_if_stopped()
            outcome = yield function
            waiting.raise_if_stopped()
            error = outcome.exception()
            if not (error and may_pass(error) and (seconds := next(pauses, None))):
                return outcome
            yield functools.partial(waiting.pause, seconds)

    def _result(self, episode: int, call: Call) -> Job[ToolResult]:
        toolbox = self._toolbox
        if call.problem:
            return ToolResult(f"Error: the call could not be read: {call.problem}", True)
        if call.name not in toolbox.names:
            return ToolResult(f"Error: there is no tool {call.name}. The tools are: {', '.join(toolbox.names)}.", True)
        is_function = call.name in toolbox.functions
        tool = toolbox.functions[call.name] if is_function else getattr(self.environments[episode], call.name)
        try:
            arguments = _arguments(tool, dict(call.arguments))
        except TypeError as error:
            return ToolResult(f"Error: wrong arguments for {call.name}: {error}", True)

        def may_pass(error: BaseException) -> bool:  # a method may have changed its environment before it failed
            return is_function and failures.blame(error, tool, call.arguments) == "server"

        outcome = yield from self._patiently(_with_copies(tool, arguments), may_pass)
        if (raised := outcome.exception()) is None:
            self.tally.add_success(call.name)
            return ToolResult(self._text(episode, f"The tool {call.name}", outcome.result()), False)
        blame = failures.blame(raised, tool, call.arguments)
        if blame in ("tool", "server") or self._has_lost_its_thread(episode, raised):
            raise self._failure(episode, f"The tool {call.name}", raised) from raised
        self.tally.add_failure(call.name, raised, is_models=blame == "model")
        is_overdue = isinstance(raised, waiting.OverdueError)
        return ToolResult(f"Error: {call.name} {raised}" if is_overdue else f"Error: {error_text(raised)}", True)

    def _has_lost_its_thread(self, episode: int, error: BaseException) -> bool:
        return self._workers.was_moved(episode) and "thread" in str(error).lower()

    def _text(self, episode: int, name: str, result: object) -> str:
        try:
            return as_text(result)
        except NotTextError as error:
            raise InputError(
                f"{name} returned {error}, which cannot be shown to the model, on {self.rows[episode].origin}. "
                "Return text, or what JSON can hold, and run the same command to go on."
            ) from None

    def _failure(self, episode: int, name: str, error: BaseException) -> InputError:
        advice = failures.advice(error)
        if self._has_lost_its_thread(episode, error):
            advice = (
                "Another episode's call has kept its thread. Raise objective.tool_concurrency to "
                "the number of episodes in a step, which gives each its own, and run the same command to go on."
            )
        origin = self.rows[episode].origin
        return InputError(f"{name} {failures.summary(error)}, on {origin}. {advice}{failures.trace(error)}")


def _with_copies(function: Callable[..., Any], arguments: Mapping[str, Any]) -> Callable[[], Any]:
    """A call that cannot change the row, the episode's messages, or what a second try is given."""
    return lambda: function(**copy.deepcopy(arguments))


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


def _arguments(tool: Callable[..., Any], given: dict[str, Any]) -> dict[str, Any]:
    """Check the arguments against the tool's types. "3" becomes 3 for an int, and a right value stays as it is."""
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
