"""Playing episodes with a user's agent, which calls the model through the OpenAI protocol.

Each rank runs some of the agents, and a server for them. The ranks sample each round of calls together.
"""

import functools
import itertools
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from fstep import waiting
from fstep.core.rng import Key
from fstep.core.tasks import aside
from fstep.data.config import DataConfig
from fstep.data.encode.template import GIVE_ONE
from fstep.data.example import Example
from fstep.data.read.rows import RowError
from fstep.errors import InputError
from fstep.models.model import Model
from fstep.models.sampler import Generate, Reply, Request
from fstep.objectives.config import PolicyOptions
from fstep.objectives.rl import failures
from fstep.objectives.rl.agent_calls import Transcript
from fstep.objectives.rl.agent_runs import Agent, Run, Stage
from fstep.objectives.rl.episode import Episode
from fstep.objectives.rl.player import episode_of, from_owners, seeds_of
from fstep.objectives.rl.results import as_number
from fstep.serving.choices import Call
from fstep.serving.listening import require_web_server
from fstep.serving.prompts import Prompter
from fstep.serving.protocol import ApiError

_SPARE_ROUNDS = 10  # beyond max_turns, for an agent that keeps making calls that are refused
_FEWEST_TO_JUDGE = 4  # where so many episodes fail and none works, the run stops at once


def check(function: Callable[..., Any], tokenizer: Any) -> Agent:
    require_web_server("objective.agent")
    if not tokenizer.chat_template:
        raise InputError(f"objective.agent needs a chat template, and the model has none: {GIVE_ONE}.")
    return Agent(function)


class AgentPlayer:
    def __init__(
        self, model: Model, config: PolicyOptions, function: Callable[..., Any], data: DataConfig, stop: set[int]
    ) -> None:
        """Check the agent's `function`. `stop` has the tokens of `objective.stop`."""
        self.agent = check(function, model.tokenizer)
        self._config = config
        self._group = model.ranks.group
        self._prompter = Prompter(model, data, stop)
        template = self._prompter.template
        with suppress(RowError):  # a call with tools is then refused
            self._prompter.stop |= {template.tokenizer.added[template.closing]}
            template.keep_for_export()
        self.stops = tuple(model.tokenizer.convert_ids_to_tokens(sorted(self._prompter.stop)))
        """The tokens that end a turn."""
        self._said: set[object] = set()
        self._failed_rollouts = 0

    @contextmanager
    def playing(
        self, generate: Generate, rows: Sequence[Example], samples: int, key: Key
    ) -> Iterator[tuple[list[Episode], list[Any]]]:
        """Play an episode for each row, `tool_concurrency` at a time, and yield them as `Player.playing` does."""
        at_once = self._config.tool_concurrency
        ended: dict[int, dict[str, Any]] = {}
        for start in range(0, len(rows), at_once):
            indices = range(start, min(start + at_once, len(rows)))
            of_rank = {i: rows[i] for i in indices[self._group.rank :: self._group.size]}
            with Stage(self.agent, self._prompter.answers, self._config.tool_timeout) as stage:
                ended |= self._play(generate, stage, of_rank, samples, key)
        complaints = [complaint for fields in ended.values() if (complaint := fields.pop("complaint", None))]
        self._group.on_first_rank(lambda: self._stop_if_failing(complaints, len(rows)))
        yield [episode_of(rows[i], i // samples, fields) for i, fields in ended.items()], []

    def _play(
        self, generate: Generate, stage: Stage, rows: Mapping[int, Example], samples: int, key: Key
    ) -> dict[int, dict[str, Any]]:
        """Play this rank's `rows`. Return the fields of all ranks' episodes."""
        transcripts = {i: Transcript(self._prompter, self._config, *divmod(i, samples)) for i in rows}

        def begin() -> None:
            for i, row in rows.items():
                stage.start(i, self.agent.arguments(row.fields, seeds_of(key, i, samples)))

        def ask() -> dict[int, list[Request]]:
            calls = aside(stage.next_round)
            return {i: self._requests(stage.runs[i], transcripts[i], calls[i]) for i in calls}

        self._group.from_each_rank(begin)
        while asked := from_owners(self._group, ask):
            requests = [Request(*request) for request in itertools.chain(*asked.values())]
            replies = iter(generate(requests, key) if requests else ())
            for i, of_episode in asked.items():
                answers: list[Reply] = list(itertools.islice(replies, len(of_episode)))
                if i in transcripts:
                    stage.runs[i].is_being_sampled = False
                    transcripts[i].answer(answers)
        fields = functools.partial(self._fields, stage)
        return from_owners(self._group, lambda: {i: fields(i, row, transcripts[i]) for i, row in rows.items()})

    def _requests(self, run: Run, transcript: Transcript, calls: Sequence[Call]) -> list[Request]:
        for call in calls:
            self._mention_other_settings(call)
        if transcript.rounds > (self._config.max_turns or 0) + _SPARE_ROUNDS:
            run.abandon(ApiError("It kept making calls that were refused."))
            return transcript.ask(())
        requests = transcript.ask(calls)
        run.is_being_sampled = all(call.prompts for call in calls)  # a refused call may rightly be made again
        return requests

    def _fields(self, stage: Stage, index: int, row: Example, transcript: Transcript) -> dict[str, Any]:
        """An episode's fields, with the agent's reward. One that failed has a `complaint` too."""
        name = self.agent.name
        run = stage.runs[index]
        if run.has_late_call:
            self._say_once(
                f"The agent {name} makes calls in parallel that do not begin together. Timing then decides which "
                "share a batch, so the run repeats only up to rounding."
            )
        fields = transcript.fields(row.fields.get("prompt")) | {"rewards": {name: None}}
        refusals = [error for error in (*run.refusals, *transcript.refusals) if error.code != "max_turns"]
        if refusals:
            self._say_once(
                f"A call of the agent {name} was refused, on {row.origin}: {refusals[0]}", refusals[0].param or ApiError
            )
        if refusals and not fields["turns"]:
            return _failed(fields, f"Every call of the agent {name} was refused, on {row.origin}: {refusals[0]}")
        error = run.outcome.exception()
        if error is None and (value := run.outcome.result()) is not None:
            try:
                reward = as_number(value)
            except ValueError as problem:
                raise InputError(f"The agent {name} {problem}, on {row.origin}. {failures.MEND}") from None
            return fields | {"rewards": {name: reward}, "reward": reward}
        # An agent that raises at a limit has not failed: the model did not come to an end.
        if error is None or (transcript.is_over_limit and failures.is_refusal(error)):
            return fields
        what = f"The agent {name} {failures.summary(error)}, on {row.origin}."
        trace = failures.trace(error)
        self._say_once(f"{what} The episode is left out, and more of this kind are only counted.{trace}", type(error))
        return _failed(fields, f"{what} {_advice(error)}{trace}")

    def _stop_if_failing(self, complaints: Sequence[str], episodes: int) -> None:
        self._failed_rollouts = self._failed_rollouts + 1 if 2 * len(complaints) > episodes else 0
        if len(complaints) == episodes >= _FEWEST_TO_JUDGE:
            raise InputError(f"All {episodes} episodes have failed. {complaints[0]}")
        if self._failed_rollouts >= failures.FAILED_ROLLOUTS:
            raise InputError(
                f"Most episodes have failed, in {self._failed_rollouts} rollouts in a row. {complaints[0]}"
            )

    def _mention_other_settings(self, call: Call) -> None:
        for name in ("temperature", "top_p", "top_k", "max_tokens"):
            key = "max_new_tokens" if name == "max_tokens" else name
            asked, ours = getattr(call.request, name), getattr(self._config, key)
            if asked is not None and (asked > ours if name == "max_tokens" else max(asked, 0) != ours):
                self._say_once(f"The agent asks for {name} = {asked:g}, and gets objective.{key}, {ours:g}.", name)

    def _say_once(self, message: str, topic: object = None) -> None:
        if (topic or message) not in self._said:
            self._said.add(topic or message)
            warnings.warn(message, stacklevel=1)


def _failed(fields: dict[str, Any], complaint: str) -> dict[str, Any]:
    return fields | {"turns": [], "failed": True, "complaint": complaint}


def _advice(error: BaseException) -> str:
    if isinstance(error, waiting.OverdueError):
        return (
            "Raise that limit if it needs longer. If it waits for a lock that another episode holds during a call, "
            "lower objective.tool_concurrency to the episodes that can call at once."
        )
    return f"If a bad answer of the model causes that, catch it and return a low reward. {failures.advice(error)}"
