"""Running a user's agent on some episodes at once, and gathering their calls into rounds.

A round begins when every agent is waiting for the model or has ended. So timing does not decide which calls share a
batch, and a run repeats bit for bit. Nothing shows that more calls are to come in parallel, so a round also waits for
a moment of quiet.
"""

import copy
import inspect
import os
import secrets
import sys
import threading
import time
import urllib.request
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import ExitStack
from types import FrameType, TracebackType
from typing import Any, Self

from fstep import user_code, waiting
from fstep.chat.answers import Answers
from fstep.errors import InputError
from fstep.objectives.rl.calling import SEEDS, accepted, row_arguments
from fstep.objectives.rl.workers import LONGEST_TICK_SECONDS, WorkerThread, starting_a_thread
from fstep.serving.choices import Call
from fstep.serving.listening import listen
from fstep.serving.protocol import ApiError

MODEL = "policy"
_HOST = "127.0.0.1"
_GIVEN = ("base_url", "api_key", "model", "prompt")
_TICK_SECONDS = 0.01
_QUIET_TICKS = 10


class Agent:
    """A user's function that plays one episode through the OpenAI protocol."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self.name = user_code.name_of(function).removeprefix(user_code.IN_PYTHON)
        if len(accepted(function, dict.fromkeys(_GIVEN[:2]))) < 2:
            raise InputError(
                f"objective.agent: {self.name} must take base_url and api_key, and may take model, prompt and the "
                "row's fields."
            )

    def check_columns(self, columns: set[str]) -> None:
        if clashes := accepted(self.function, dict.fromkeys(sorted(columns.intersection(_GIVEN[:3])))):
            raise InputError(
                f"objective.agent: the rows have a field {next(iter(clashes))}, and {self.name} gets fstep's in its "
                "place. Rename it with data.function."
            )
        try:
            inspect.signature(self.function).bind(**self.arguments(dict.fromkeys((*_GIVEN, *columns)), (0, 0)))
        except TypeError as error:
            raise InputError(
                f"objective.agent: {self.name} cannot be called ({error}). It is given {', '.join(_GIVEN + SEEDS)} "
                f"and the row's fields: {', '.join(sorted(columns))}."
            ) from None

    def arguments(self, fields: Mapping[str, Any], seeds: tuple[int, int]) -> dict[str, Any]:
        """The arguments that come from a row. They are copies, since an agent may well append to its prompt."""
        return copy.deepcopy(row_arguments(self.function, fields, seeds))


class Run:
    """One call of the agent. `outcome` gets what it returns or raises."""

    def __init__(self, note_event: Callable[[], None]) -> None:
        self.outcome = Future[Any]()
        self.is_being_sampled = False
        self.refusals: list[ApiError] = []
        self.has_late_call = False
        """Whether a call has come while another of its calls was being sampled."""
        self._note_event = note_event
        self._lock = threading.Lock()
        self._waiting: list[Call] = []
        self._taken: list[Call] = []
        self._thread = WorkerThread()
        self._coroutine: Any = None
        self._cancel: Callable[[], object] = self._thread.interrupt

    @property
    def is_working(self) -> bool:
        """Whether it has neither ended nor is waiting for the model."""
        return not self.outcome.done() and all(call.is_abandoned for call in self._waiting)

    def start(self, function: Callable[[], Any]) -> None:
        def returned(future: Future[Any]) -> None:
            if error := future.exception():
                self._end(error=error)
            elif not inspect.isawaitable(value := future.result()):
                self._end(value)
            elif not self.outcome.done():
                self._coroutine = value
                awaited, self._cancel = waiting.EVENTS.start(value)
                awaited.add_done_callback(returned)

        self._thread.submit(function).add_done_callback(returned)
        self._thread.close()

    def submit(self, call: Call) -> None:
        with self._lock:
            if self.outcome.done():
                raise _ended()
            self.has_late_call |= self.is_being_sampled and not any(call.is_abandoned for call in self._taken)
            self._waiting.append(call)
        self._note_event()

    def take_calls(self) -> list[Call]:
        with self._lock:
            self._taken = [call for call in self._waiting if not call.is_abandoned]
            self._waiting = []
            return self._taken

    def abandon(self, error: BaseException) -> None:
        """End it with `error`, whose traceback then shows where it was."""
        trace = None
        for frame in self._frames():
            trace = TracebackType(trace, frame, frame.f_lasti, frame.f_lineno or 0)
        if self._end(error=error.with_traceback(trace)):
            self._cancel()

    def _end(self, value: Any = None, error: BaseException | None = None) -> bool:
        """Set the outcome and refuse the calls that wait. Returns False if it had ended already."""
        with self._lock:
            if self.outcome.done():
                return False
            if error:
                self.outcome.set_exception(error)
            else:
                self.outcome.set_result(value)
            unanswered = [*self._taken, *self._waiting]
            self._waiting = []
        for call in unanswered:
            call.is_abandoned = True
            call.send(_ended())
        self._note_event()
        return True

    def _frames(self) -> Iterator[FrameType]:
        """Its stack, from the innermost frame out."""
        frames = []
        awaited = self._coroutine
        while frame := getattr(awaited, "cr_frame", None):
            frames.append(frame)
            awaited = awaited.cr_await
        yield from reversed(frames)
        frame = None if self._coroutine else sys._current_frames().get(self._thread.ident)
        while frame and frame.f_code.co_filename != waiting.__file__:
            yield frame
            frame = frame.f_back


class Stage(ExitStack):
    """A server on loopback, and the agents that call it. Leaving its context ends them all."""

    def __init__(self, agent: Agent, answers: Answers, seconds: float) -> None:
        """Set up, without serving yet. An agent may work for `seconds` while no other calls or ends."""
        super().__init__()
        self.runs: dict[int, Run] = {}
        self._agent = agent
        self._answers = answers
        self._seconds = seconds
        self._events = 0

    def __enter__(self) -> Self:
        from fstep.serving import http

        _bypass_proxies()
        listener = listen(_HOST, 0)
        self._origin = f"http://{_HOST}:{listener.getsockname()[1]}"
        self._doors: dict[str, http.Door] = {}
        self._server = http.Server(listener, MODEL, self._answers, self._doors)
        self.enter_context(self._server.running())
        self.callback(self._abandon_all)
        return self

    def start(self, episode: int, arguments: Mapping[str, Any]) -> None:
        from fstep.serving import http

        with starting_a_thread():
            self.runs[episode] = run = Run(self._note_event)
        door = f"episode-{episode}"
        key = f"sk-0{secrets.token_hex(24)}"  # messages hide a key of this form
        self._doors[door] = http.Door(key, run.submit, run.refusals.append)
        given = {**arguments, "base_url": f"{self._origin}/{door}/v1", "api_key": key, "model": MODEL}
        run.start(lambda: self._agent.function(**accepted(self._agent.function, given)))

    def next_round(self) -> dict[int, list[Call]]:
        """Wait until no agent is at work, and take each one's calls. There are none once all have ended."""
        events = self._events
        quiet = 0
        idle_seconds = 0.0
        while running := [run for run in self.runs.values() if not run.outcome.done()]:
            working = [run for run in running if run.is_working]
            if not working and quiet >= _QUIET_TICKS:
                if calls := {i: taken for i, run in self.runs.items() if (taken := run.take_calls())}:
                    return calls
            elif idle_seconds > self._seconds:
                self._give_up_on(working)
            idle_seconds += self._tick()
            quiet += 1
            if events != self._events:
                events = self._events
                quiet = 0
                idle_seconds = 0.0
        waiting.raise_if_stopped()
        return {}

    def _tick(self) -> float:
        """Let a moment pass, and return how long it was. It is longer while an event loop is busy with a call."""
        waiting.raise_if_stopped()
        started = time.monotonic()
        time.sleep(_TICK_SECONDS)
        for loop in waiting.EVENTS, self._server:
            loop.ping().wait(10 * _TICK_SECONDS)
        return min(time.monotonic() - started, LONGEST_TICK_SECONDS)

    def _give_up_on(self, runs: list[Run]) -> None:
        if inspect.iscoroutinefunction(self._agent.function) and not waiting.EVENTS.ping().wait(1):
            waiting.EVENTS.leave_if_blocked()
            raise InputError(
                f"The agent {self._agent.name} is async, and blocks the event loop that all episodes share. Use an "
                "async client in it, or make it a plain function, and run the same command to go on."
            )
        for run in runs:
            run.abandon(waiting.OverdueError(f"neither called the model nor returned for {self._seconds:g} seconds"))

    def _note_event(self) -> None:
        self._events += 1

    def _abandon_all(self) -> None:
        for run in self.runs.values():
            run.abandon(waiting.StoppedError("The rollout was given up."))


def _ended() -> ApiError:
    return ApiError("The episode has ended.", status=410)


def _bypass_proxies() -> None:
    """Keep the agent's calls on this machine. HTTP clients send even those for loopback to a proxy that is set."""
    proxies = urllib.request.getproxies_environment()
    direct = [host for host in proxies.get("no", "").split(",") if host]
    if proxies.keys() & {"http", "all"} and not {_HOST, "*"} & {host.strip() for host in direct}:
        os.environ["no_proxy"] = os.environ["NO_PROXY"] = ",".join([*direct, _HOST])
