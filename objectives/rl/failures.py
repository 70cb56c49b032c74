"""Whose fault a failure in a rollout is. The model's trains, one that may pass is tried again, and others stop the run.

An exception does not say whose it is, so this goes by its class, by where it was raised, and by what it quotes.
"""

import dis
import inspect
import itertools
import json
import re
import traceback
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from fstep import waiting
from fstep.errors import InputError, printable
from fstep.secrets import scrub

Blame = Literal["model", "tool", "server", "unknown"]

MEND = "Mend it, and run the same command to go on."
FAILED_ROLLOUTS = 3  # after so many in a row, a tool that has only failed, or an agent that mostly has, stops the run
_FIRST_PAUSE_SECONDS = 0.25
_MOST_PAUSED_SECONDS = 128
_BUSY = (429, 503, 529)
_TRANSIENT = (408, 500, 502, 504)
_UNAUTHORIZED = (401, 403)
_SAYS_BUSY = re.compile(r"too many requests|RateLimit|(?:HTTP|status|code|error)\W{0,3}429\b", re.IGNORECASE)
# Clients such as httpx and openai have classes of their own for these.
_NETWORK_CLASS = re.compile("Connect|Disconnected|Timeout(?!Expired)|ReadError|RemoteProtocol")
# What a function raises for a bad value. Parsers and databases have classes of their own, so they go by their words.
_OF_A_VALUE = (ValueError, ArithmeticError, LookupError, SyntaxError, AssertionError, SystemExit, re.error)
_SAYS_BAD_VALUE = re.compile(
    r"^\w*(?:Parse|Scanner|Token|Validation|Integrity)\w*\(|incomplete input|one statement at a time|already exists"
    r"|\d+ values|no column named"
)
_QUOTE = re.compile(r"""'([^']+)'|"([^"]+)"|: ([\w.]+)(?:\(\))?$""")
_OWN_FILES = {str(Path(__file__).with_name(name)) for name in ("tools.py", "workers.py", "calling.py")} | {
    waiting.__file__
}


def pauses(limit: float) -> Iterator[float]:
    """The seconds to wait before each further try. They double, and add up to no more than `limit` or two minutes."""
    seconds = total = _FIRST_PAUSE_SECONDS
    while total <= min(limit, _MOST_PAUSED_SECONDS):
        yield seconds
        seconds *= 2
        total += seconds


def is_transient(error: BaseException) -> bool:
    """Whether a server or the network has failed in a way that may pass."""
    return _was_turned_away(error) or any(
        _status(cause) in _TRANSIENT or any(_NETWORK_CLASS.search(kind.__name__) for kind in type(cause).__mro__)
        for cause in _causes(error)
    )


def is_from_server(error: BaseException) -> bool:
    """Whether a server or the network has failed in a way that no one row can cause."""
    return is_transient(error) or any(_status(cause) in _UNAUTHORIZED for cause in _causes(error))


def is_refusal(error: BaseException) -> bool:
    """Whether it is a server's error 400, or was raised from one. One from a handler of that is not."""
    wrapped = [*filter(None, [error.__cause__]), *(error.exceptions if isinstance(error, ExceptionGroup) else ())]
    return _status(error) == 400 or any(map(is_refusal, wrapped))


def _was_turned_away(error: BaseException) -> bool:
    """Whether a server did not take the request at all."""
    return any(
        _status(cause) in _BUSY or isinstance(cause, ConnectionRefusedError) or _SAYS_BUSY.search(repr(cause))
        for cause in _causes(error)
    )


def _status(error: BaseException) -> object:
    """The HTTP status, wherever urllib, requests, httpx, aiohttp and the clients built on them keep it."""
    holders = error, getattr(error, "response", None)
    statuses = (getattr(holder, name, None) for holder in holders for name in ("status_code", "status"))
    return next((status for status in statuses if isinstance(status, int)), None)


def _causes(error: BaseException) -> list[BaseException]:
    """`error`, and all that it wraps."""
    causes = [error]
    for cause in causes:
        wrapped = [
            cause.__cause__ or cause.__context__,
            *(cause.exceptions if isinstance(cause, ExceptionGroup) else ()),
        ]
        causes += [inner for inner in wrapped if inner and inner not in causes]
    return causes


def blame(error: BaseException, tool: Callable[..., Any], arguments: Mapping[str, Any]) -> Blame:
    """Say whose fault a tool's exception is."""
    own_file = getattr(getattr(inspect.unwrap(tool), "__code__", None), "co_filename", None)
    files = {frame.f_code.co_filename for frame, _ in traceback.walk_tb(error.__traceback__)} - {own_file}
    if any(file.startswith("<") and not file.startswith("<frozen") for file in files):
        return "model"  # it came from code that the tool compiled, as `eval` does
    texts = [value if isinstance(value, str) else json.dumps(value) for value in arguments.values()]
    if _was_turned_away(error):
        is_chosen = any("://" in text or _SAYS_BUSY.search(text) for text in texts)  # the model named the server
        return "unknown" if is_chosen else "server"
    if isinstance(error, waiting.OverdueError):
        return "unknown"
    if _quotes(error, texts):
        return "model"
    if type(error) is NameError or isinstance(error, ImportError):
        return "tool"
    if is_from_server(error) and not isinstance(error, TimeoutError):
        return "unknown"
    if _is_raised_beside(error, own_file):
        return "model"
    lacks_a_name = isinstance(error, KeyError) and any(isinstance(key, str) for key in error.args)
    is_of_a_value = isinstance(error, _OF_A_VALUE) and not isinstance(error, OSError) and not lacks_a_name
    return "model" if is_of_a_value or _SAYS_BAD_VALUE.search(repr(error)) else "unknown"


def _quotes(error: BaseException, texts: list[str]) -> bool:
    """Whether the message quotes something that the model wrote, or ends with it as "no such table: users" does."""
    quoted = ["".join(groups).rpartition("/")[2] for groups in _QUOTE.findall(str(error))]  # of a path, the name
    edge = r"(?:(?<!\w)|(?!\w))"  # not within a word
    patterns = (re.compile(edge + re.escape(part) + edge, re.IGNORECASE) for part in quoted if part)
    return any(pattern.search(text) for pattern in patterns for text in texts)


def _is_raised_beside(error: BaseException, file: str | None) -> bool:
    """Whether a `raise` statement in `file`'s folder made it, which is how a tool refuses a call."""
    last = error.__traceback__
    while last and last.tb_next:
        last = last.tb_next
    if not (last and file) or Path(last.tb_frame.f_code.co_filename).parent != Path(file).parent:
        return False
    return dis.opname[last.tb_frame.f_code.co_code[last.tb_lasti]] == "RAISE_VARARGS"


def summary(error: BaseException) -> str:
    """Say what a call did, after its name: "raised KeyError('a')"."""
    if isinstance(error, waiting.OverdueError):
        return f"{error} (objective.tool_timeout)"
    return str(scrub(f"raised {error!r:.300}"))


def advice(error: BaseException) -> str:
    """Say how a run that `error` has stopped goes on."""
    if "same thread" in str(error):
        return (
            "Tools, coroutines and rewards run on different threads. Make the object where it is used, or give "
            f"sqlite3.connect check_same_thread=False. {MEND}"
        )
    if any("main thread" in str(cause) for cause in _causes(error)):
        return (
            "Only the main thread can set an alarm or a signal's handler. Tools never run there, nor do rewards under "
            "objective.lag. Turn the library's own time limit off, as Math-Verify's parsing_timeout=None and "
            "timeout_seconds=None do, and run the same command to go on."
        )
    return "Once its server answers, run the same command to go on." if is_transient(error) else MEND


def trace(error: BaseException) -> str:
    """The traceback through the user's code, on lines of its own. It is empty where the error has none."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename not in _OWN_FILES]
    if not frames:
        return ""
    lines = "".join(traceback.format_list(frames[-20:]))
    return printable(scrub(f"\nTraceback (most recent call last):\n{lines}{type(error).__name__}: {error!s:.1000}"))


class ToolRecord:
    """How each tool's calls have gone. It shows a tool's first failures, and stops a run whose tool never works."""

    def __init__(self) -> None:
        self._shown: set[tuple[str, type]] = set()
        self._failed_rollouts = Counter[str]()

    def show(self, tool: str, error: BaseException) -> None:
        if (tool, type(error)) not in self._shown:
            self._shown.add((tool, type(error)))
            message = f"The tool {tool} {summary(error)}. The model is told so, and more of this kind are only counted."
            warnings.warn(message + trace(error), stacklevel=1)

    def end_rollout(self, summaries: Sequence[Mapping[str, Any]]) -> None:
        """Stop the run if, rollout after rollout, a tool has never worked and the model's calls do not explain it.

        It takes each rank's `Tally.summary`.
        """
        for tool in dict.fromkeys(itertools.chain(*summaries)):
            parts, complaints = zip(*(of_rank[tool] for of_rank in summaries if tool in of_rank), strict=True)
            counts = sum(map(Counter, parts), Counter[str]())
            has_failed = not counts["success"] and counts["unknown"] > counts["model"]
            self._failed_rollouts[tool] = self._failed_rollouts[tool] + 1 if has_failed else 0
            if self._failed_rollouts[tool] >= FAILED_ROLLOUTS:
                raise InputError(next(filter(None, complaints)))


class Tally:
    """One rank's calls of each tool in one rollout, by how they went."""

    def __init__(self, record: ToolRecord) -> None:
        self._record = record
        self._calls = defaultdict[str, Counter[str]](Counter)
        self._last_error: dict[str, BaseException] = {}

    def add_success(self, tool: str) -> None:
        self._calls[tool]["success"] += 1

    def add_failure(self, tool: str, error: BaseException, is_models: bool) -> None:
        self._calls[tool]["model" if is_models else "unknown"] += 1
        if not is_models:
            self._last_error[tool] = error
        self._record.show(tool, error)

    def summary(self) -> dict[str, tuple[Counter[str], str | None]]:
        """For each tool, its counts, and what to say if it never works."""
        complaints = {
            tool: f"No call of the tool {tool} has worked in {FAILED_ROLLOUTS} rollouts. It {summary(error)}. "
            f"{advice(error)} If the model's calls are at fault, have the tool raise a ValueError for them."
            f"{trace(error)}"
            for tool, error in self._last_error.items()
        }
        return {tool: (counts, complaints.get(tool)) for tool, counts in self._calls.items()}
