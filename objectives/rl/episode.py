"""An episode: what a rollout makes of one sample of one prompt, and the example that trains on it."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import attrs

from fstep.data.example import Example, Tokens
from fstep.models import routing


class Turn(NamedTuple):
    """One turn of the model.

    Args:
        context: The tokens that it was sampled from. If it `continues`, only those after the last turn's.
        tokens: What was sampled, with the stop token if it reached one.
        logprobs: Those that the tokens were sampled with, at the temperature. A sampler of your own gives None.
        continues: Whether its whole context begins with the last turn's context and tokens.
        reward: What the environment gave for this turn alone.

    Example:
        >>> fstep.objectives.Turn([4, 5], [6, 2], [-0.5, -0.1]).tokens
        [6, 2]
    """

    context: list[int]
    tokens: list[int]
    logprobs: list[float] | None = None
    continues: bool = False
    reward: float | None = None


@attrs.frozen(eq=False)
class Episode:
    """One sample of one prompt. An `Actor` plays it, and a `Scorer` adds its rewards.

    Attributes:
        row: The prompt's example, with the row's `fields` and its `origin`.
        group: The prompt's index in the window.
        prompt: The text or the messages that it began from.
        completion: What followed, as a reward reads it.
        turns: The model's `Turn`s. There is none where the prompt alone fills the context.
            An agent has one for each answer.
        tokens: The sampled tokens of all turns.
        logprobs: Those that they were sampled with. It is empty with a sampler of your own.
        finished: Whether the model or the environment ended it, and not a limit.
        failed: Whether its agent raised an error or ran out of time. It then has no turns and no reward.
        step: How many steps the weights that sampled it had taken.
        rewards: Each reward by its name. One that does not apply is None.
        reward: Their weighted sum, or None if none applies.
        turn_rewards: That sum by turn: each has its own reward, and the last also has all the others.

    Example:
        >>> model, params = fstep.testing.tiny_model()
        >>> actor = fstep.objectives.actor(model, max_new_tokens=3)
        >>> (episode,) = actor.play(params, fstep.testing.ragged_examples("prompt", 1), 1, fstep.Key(0))
        >>> len(episode.turns), len(episode.tokens), len(episode.logprobs)
        (1, 3, 3)
    """

    row: Example = attrs.field(repr=False)
    group: int
    prompt: Any
    completion: Any
    turns: Sequence[Turn] = attrs.field(repr=False)
    finished: bool
    written: str = attrs.field(default="", repr=False)
    """Its last turn as the model wrote it, with the reasoning and its tags, and without the stop token."""
    calls: int = 0
    failed_calls: int = 0
    failed: bool = False
    step: int = 0
    rewards: Mapping[str, float | None] = attrs.field(factory=dict)
    reward: float | None = None
    passages: Sequence[routing.Passage] = attrs.field(default=(), repr=False)
    """The routing with which a mixture of experts sampled each turn."""

    @property
    def tokens(self) -> list[int]:
        return [token for turn in self.turns for token in turn.tokens]

    @property
    def logprobs(self) -> list[float]:
        return [logprob for turn in self.turns for logprob in turn.logprobs or ()]

    @property
    def turn_rewards(self) -> list[float]:
        earlier = [turn.reward or 0.0 for turn in self.turns[:-1]]
        return [*earlier, (self.reward or 0.0) - sum(earlier)] if self.turns else []

    def example(self, id: int, **fields: Any) -> Example:
        """The example whose targets are the sampled tokens. A turn whose context was rewritten begins a sequence.

        Its `id` must be its own in the update. It has these `fields`, and "sampled", the log-probabilities.
        """
        sequences: list[tuple[list[int], list[int]]] = []
        for turn in self.turns:
            ids, weights = sequences[-1] if sequences else ([], [])
            if not turn.continues and (not ids or turn.context[: len(ids)] != ids):
                ids, weights = [], []
                sequences.append((ids, weights))
            added = turn.context if turn.continues else turn.context[len(ids) :]
            weights += [0] * len(added) + [1] * len(turn.tokens)
            ids += added + turn.tokens
        prompt = self.row.sequences[0]
        tokens = [
            Tokens(ids, weights, prompt.media, routes=routing.along(ids, self.passages)) for ids, weights in sequences
        ]
        fields = {"sampled": self.logprobs, **fields}
        return attrs.evolve(self.row, sequences=tuple(tokens) or (Tokens(prompt.ids[:1], [0]),), id=id, fields=fields)
