"""Playing episodes of several turns on the ranks.

Each prompt belongs to one rank, which writes its dialogues and runs their tools and environments. The ranks sample
together, so after each turn they swap what every context has gained, and at the end they swap the episodes.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import attrs

from fstep.chat.template import ToolTemplate
from fstep.core.rank_group import RankGroup
from fstep.core.rng import Key
from fstep.core.tasks import aside
from fstep.data.config import DataConfig
from fstep.data.example import Example
from fstep.errors import InputError
from fstep.models.model import Model
from fstep.models.sampler import Generate, Reply, Request
from fstep.objectives.config import PolicyOptions
from fstep.objectives.rl.dialogue import Dialogue, Gain
from fstep.objectives.rl.episode import Episode, Turn
from fstep.objectives.rl.failures import ToolRecord
from fstep.objectives.rl.tools import Move, Response, Toolbox, Workspace, check_chats
from fstep.objectives.rl.workers import Slots


class Player:
    """Plays episodes with tools or an environment. Unless it `spreads` them, the first rank has all the prompts."""

    def __init__(self, model: Model, config: PolicyOptions, toolbox: Toolbox, data: DataConfig, spreads: bool) -> None:
        self.template = ToolTemplate(model.tokenizer, toolbox.definitions, data, toolbox.responds)
        self._toolbox = toolbox
        self._config = config
        self._group = model.ranks.group
        self._owners = min(model.ranks.size, config.tool_concurrency) if spreads else 1
        self._slots = Slots(config.tool_concurrency // self._owners)
        self._record = ToolRecord()
        self._context_length = limit = model.info.context_length or math.inf
        self._prompt_length = data.max_length or limit - config.max_new_tokens
        if self.template.shortest_prompt >= limit:
            raise InputError(
                f"objective.tools: their definitions alone fill the context of {limit:,} tokens. Shorten them."
            )
        if toolbox.definitions:
            self.template.keep_for_export()
        self.stops = self.template.stops
        """The tokens that end a turn, beside the model's own."""

    @contextmanager
    def playing(
        self, generate: Generate, rows: Sequence[Example], samples: int, key: Key
    ) -> Iterator[tuple[list[Episode], list[Any]]]:
        """Play an episode for each of `rows`, which has each prompt `samples` times.

        Yield them with their environments, which are closed after the block. Another rank's is None.
        """
        check_chats(rows)
        for row in rows:
            if row.sequences[0].media:
                raise InputError(f"{row.origin} has a picture, and tools and environments do not work with pictures.")
        of_rank = {i: row for i, row in enumerate(rows) if i // samples % self._owners == self._group.rank}
        seconds = self._config.tool_timeout
        with Workspace(self._toolbox, of_rank, self._slots, self._record, seconds) as workspace:
            episodes = self._play(generate, workspace, rows, samples, key)
            yield episodes, [workspace.environments.get(i) for i in range(len(rows)) if self._toolbox.environment]
            aside(workspace.close)

    def _play(
        self, generate: Generate, workspace: Workspace, rows: Sequence[Example], samples: int, key: Key
    ) -> list[Episode]:
        dialogues: dict[int, Dialogue] = {}

        def begin() -> dict[int, Gain]:
            seeds = {i: seeds_of(key, i, samples) for i in workspace.rows}
            for i, observation in aside(lambda: workspace.reset(seeds)).items():
                dialogues[i] = Dialogue(self.template, rows[i], observation, self._prompt_length)
            return {i: dialogue.gain for i, dialogue in dialogues.items()}

        contexts = {i: tokens for i, (tokens, _) in from_owners(self._group, begin).items()}
        ends = {
            i: int(min(len(ids) + self._config.max_new_tokens, self._context_length)) for i, ids in contexts.items()
        }
        for turn in itertools.count():
            contexts = {i: ids for i, ids in contexts.items() if len(ids) < ends[i]}
            if not contexts:
                break
            requests = [Request(*divmod(i, samples), ids, ends[i] - len(ids)) for i, ids in contexts.items()]
            replies = dict(zip(contexts, generate(requests, key.fold("turn", turn) if turn else key), strict=True))
            is_last = turn + 1 == self._config.max_turns
            gains = from_owners(self._group, functools.partial(self._answer, workspace, dialogues, replies, is_last))
            contexts = {
                i: [*contexts[i], *replies[i].ids, *tokens] if continues else tokens
                for i, (tokens, continues) in gains.items()
            }

        by_rank = self._group.all_gather(workspace.tally.summary())
        self._group.on_first_rank(lambda: self._record.end_rollout(by_rank))
        ended = from_owners(self._group, lambda: self._ended(workspace, dialogues))
        return [episode_of(rows[i], i // samples, fields) for i, fields in ended.items()]

    def _answer(
        self, workspace: Workspace, dialogues: Mapping[int, Dialogue], replies: Mapping[int, Reply], is_last: bool
    ) -> dict[int, Gain]:
        """Add the model's turns, and what answers them. Return the gains of the episodes that go on."""
        moves = {}
        for i in sorted(replies.keys() & dialogues.keys()):
            calls = dialogues[i].hear(replies[i])
            if replies[i].finished and not (calls and is_last):
                moves[i] = Move(calls, dialogues[i].conversation)
        responses = aside(lambda: workspace.respond(moves))
        going_on = [i for i, response in responses.items() if self._add(dialogues[i], replies[i], response, is_last)]
        return {i: dialogues[i].gain for i in going_on}

    def _add(self, dialogue: Dialogue, reply: Reply, response: Response, is_last: bool) -> bool:
        """Add the response to a turn. Returns whether the episode goes on."""
        assert self._config.max_result_tokens is not None
        cut = functools.partial(self.template.cut, limit=self._config.max_result_tokens)
        dialogue.judge(response.reward, response.done, [result.failed for result in response.results])
        if response.results:
            is_written = dialogue.answer(reply, [cut(result.text) for result in response.results])
            return is_written and not response.done
        return not (response.done or is_last) and dialogue.tell(reply, list(map(cut, response.words)))

    def _ended(self, workspace: Workspace, dialogues: Mapping[int, Dialogue]) -> dict[int, dict[str, Any]]:
        """This rank's episodes, with the environment's reward, as the fields that another rank lacks."""
        ended = {i: dialogue.fields() for i, dialogue in dialogues.items()}
        if name := self._toolbox.reward_name:
            for i, final in aside(workspace.rewards).items():
                of_turns = [turn.reward for turn in ended[i]["turns"]]
                given = [reward for reward in (*of_turns, final) if reward is not None]
                total = sum(given) if given else None
                ended[i] |= {"rewards": {name: total}, "reward": total}
        return ended


def episode_of(row: Example, group: int, fields: Mapping[str, Any]) -> Episode:
    episode = Episode(row, group, **fields)
    return attrs.evolve(episode, turns=[Turn(*turn) for turn in episode.turns])  # JSON has made lists of them


def seeds_of(key: Key, index: int, samples: int) -> tuple[int, int]:
    """An episode's own seed, and its group's. numpy's global generator takes no more than 32 bits."""
    group, sample = divmod(index, samples)
    return key.fold("environment", group, sample).seed % 2**32, key.fold("environment", group).seed % 2**32


def from_owners(group: RankGroup, work: Callable[[], Mapping[int, Any]]) -> dict[int, Any]:
    """Have each rank work on its own episodes. Return the values of all, in the episodes' order."""
    by_rank = group.from_each_rank(lambda: list(work().items()))
    return dict(sorted(itertools.chain(*by_rank), key=lambda pair: pair[0]))
