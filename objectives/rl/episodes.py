"""Playing episodes: the model's turns, and the tools' results between them. Without tools an episode has one turn."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import attrs

from fstep.core.ranks import Ranks
from fstep.core.rng import Key
from fstep.data.example import Example, Tokens
from fstep.models.sampling.engine import Generate, Reply, Request, from_first_rank
from fstep.objectives.config import PolicyOptions
from fstep.objectives.rl.dialogue import Dialogue, ToolTemplate
from fstep.objectives.rl.tools import Workspace
from fstep.validation.errors import InputError


class Turn(NamedTuple):
    context: list[int]
    reply: Reply


@attrs.frozen(eq=False)
class Episode:
    row: Example
    prompt: Any
    """The text or the messages that it began from."""
    completion: Any
    """What followed, as a reward reads it."""
    turns: Sequence[Turn]
    """There is none where the prompt alone fills the context."""
    finished: bool
    """Whether the model ended it, and not a limit."""
    calls: int = 0
    failed_calls: int = 0

    @property
    def sampled(self) -> list[int]:
        return [token for turn in self.turns for token in turn.reply.ids]

    def example(self, number: int) -> Example:
        """Its targets are the sampled tokens, in order. A turn whose context was rewritten begins a new sequence."""
        sequences: list[tuple[list[int], list[int]]] = []
        for context, reply in self.turns:
            ids, weights = sequences[-1] if sequences else ([], [])
            if not ids or context[: len(ids)] != ids:
                sequences.append((ids := [], weights := []))
            weights += [0] * (len(context) - len(ids)) + [1] * len(reply.ids)
            ids[:] = context + reply.ids
        (prompt, *_) = self.row.sequences
        tokens = tuple(Tokens(*sequence, prompt.media) for sequence in sequences) or (Tokens(prompt.ids[:1], [0]),)
        return attrs.evolve(self.row, sequences=tokens, id=number)


@attrs.frozen(eq=False)
class Player:
    """Every rank plays every episode, with the same replies and the same results."""

    template: ToolTemplate
    config: PolicyOptions
    ranks: Ranks
    context_length: float
    prompt_length: float

    def __call__(
        self, generate: Generate, workspace: Workspace, rows: Sequence[Example], samples: int, key: Key
    ) -> list[Episode]:
        """`rows` has each prompt `samples` times."""
        if shown := next((row for row in rows if row.sequences[0].media), None):
            raise InputError(f"{shown.origin} has a picture, and tools and environments do not work with pictures.")
        config, places = self.config, [divmod(episode, samples) for episode in range(len(rows))]
        seeds = [(_seed(key, prompt, sample), _seed(key, prompt)) for prompt, sample in places]
        observations = from_first_rank(self.ranks, lambda: workspace.reset(seeds))
        dialogues = [
            Dialogue(self.template, *each, self.prompt_length) for each in zip(rows, observations, strict=True)
        ]
        ends = [int(min(len(d.context) + config.max_new_tokens, self.context_length)) for d in dialogues]
        turns, failures, finished = [list[Turn]() for _ in rows], [list[bool]() for _ in rows], set[int]()
        running: Sequence[int] = range(len(rows))
        for turn in itertools.count():
            contexts = {e: dialogues[e].context for e in running if len(dialogues[e].context) < ends[e]}
            if not contexts:
                break
            requests = [Request(*places[e], ids, ends[e] - len(ids)) for e, ids in contexts.items()]
            replies = dict(zip(contexts, generate(requests, key.fold("turn", turn) if turn else key), strict=True))
            asked = {}
            for episode, reply in replies.items():
                turns[episode].append(Turn(contexts[episode], reply))
                if not (calls := dialogues[episode].hear(reply)) and reply.finished:
                    finished.add(episode)
                elif calls and turn + 1 < (config.max_turns or math.inf):
                    asked[episode] = calls
            running = []
            for episode, results in zip(asked, self._results(workspace, asked), strict=True):
                failures[episode] += [failed for _, failed in results]
                if dialogues[episode].answer(replies[episode], [text for text, _ in results]):
                    running.append(episode)
        return [
            Episode(
                row, d.prompt, d.messages or [{"role": "assistant", "content": ""}], own, e in finished, len(f), sum(f)
            )
            for e, (row, d, own, f) in enumerate(zip(rows, dialogues, turns, failures, strict=True))
        ]

    def _results(self, workspace: Workspace, asked: dict[int, Any]) -> list[list[tuple[str, bool]]]:
        limit = self.config.max_result_tokens or max(1, self.config.max_new_tokens // 2)
        return from_first_rank(
            self.ranks,
            lambda: [
                [(self.template.cut(text, limit), failed) for text, failed in own] for own in workspace.run(asked)
            ],
        )


def _seed(key: Key, *place: int) -> int:
    return key.fold("environment", *place).seed % 2**32  # numpy's global generator takes no more
