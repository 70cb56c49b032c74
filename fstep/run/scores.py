"""`eval.scores`: the model answers the held-out prompts greedily, and functions that serve as rewards judge that."""

import itertools
import math
import statistics
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import attrs
from msgspec.structs import replace

from fstep.chat.answers import Answers
from fstep.core.rng import Key
from fstep.core.state import Params, TrainState
from fstep.data.config import DataConfig, corpora
from fstep.data.dataset import Dataset
from fstep.data.encode.content import Chat, Strings, is_trained
from fstep.data.encode.row_forms import Forms
from fstep.data.example import Example
from fstep.data.read.columns import Unfit
from fstep.data.read.rows import RowError
from fstep.errors import InputError
from fstep.models.model import Model
from fstep.models.sampler import sample
from fstep.objectives.config import PolicyOptions
from fstep.objectives.interface import Objective, PrepareContext, Updates, updates_of, with_fields
from fstep.objectives.rl import needs
from fstep.objectives.rl.calling import Caller
from fstep.objectives.rl.episode import Episode
from fstep.objectives.rl.rewards import Reward, Scorer, function_of
from fstep.objectives.rl.rollout import Actor
from fstep.run.config.sections import RunConfig
from fstep.run.evaluation import new_tokens
from fstep.run.metrics import MetricsRow


@attrs.frozen(eq=False)
class Exam:
    """The held-out rows as prompts, and what scores the answers to them."""

    rewards: list[Reward]
    sets: dict[str, list[Example]]
    """The prompts of each corpus."""
    data: DataConfig
    max_new_tokens: int
    stop: tuple[str, ...]
    best_by: str | None
    """The metric that chooses the best checkpoint."""

    def scores(self, model: Model, objective: Objective, state: TrainState) -> MetricsRow:
        """Answer every prompt greedily, and return each function's mean score, over all and for each set."""
        options = PolicyOptions(kind="actor", max_new_tokens=self.max_new_tokens, temperature=0, stop=self.stop)
        actor = Actor(model, options, {}, sample, self.data)
        scorer = Scorer(model, self.rewards)

        def prepare(params: Params, window: Sequence[Example], key: Key | None) -> Updates:
            return Updates([], episodes=scorer(actor.play(params, window, 1, None)))

        # As a `prepare`, so that the functions are seeded, and are told the step.
        prompts = list(itertools.chain(*self.sets.values()))
        playing = attrs.evolve(objective, prepare=prepare)
        episodes = updates_of(playing, state.params, prompts, None, PrepareContext(state.step)).episodes
        row = self._summary(episodes)
        for name in (reward.label for reward in self.rewards if row[f"score/{reward.label}"] is None):
            problem = f"eval.scores: {name} has returned None for every answer. See what it needs of the rows."
            if self.best_by == f"eval/score/{name}":
                raise InputError(f"{problem} It cannot choose the best checkpoint.")
            warnings.warn(problem, stacklevel=1)
        rest = iter(episodes)
        for name, of_set in self.sets.items() if len(self.sets) > 1 else ():
            summary = self._summary(list(itertools.islice(rest, len(of_set))))
            row |= {f"{name}/{key}": value for key, value in summary.items()}
        return {f"eval/{name}": value for name, value in row.items()}

    def _summary(self, episodes: Sequence[Episode]) -> MetricsRow:
        row: MetricsRow = {}
        for name in (reward.label for reward in self.rewards):
            known = [score for episode in episodes if (score := episode.rewards[name]) is not None]
            row[f"score/{name}"] = statistics.fmean(known) if known else None
            row[f"stderr/{name}"] = statistics.stdev(known) / math.sqrt(len(known)) if len(known) > 1 else None
        row["answers_cut_off"] = statistics.fmean(not episode.finished for episode in episodes) if episodes else None
        return row


def exam(
    config: RunConfig,
    functions: Mapping[str, Callable[..., Any]],
    tokenizer: Any,
    context: int | None,
    held_out: Dataset,
    as_prompts: Callable[[DataConfig, int | None], Dataset],
    data: DataConfig,
) -> Exam:
    """Make the exam of the `held_out` rows, and refuse a function that they do not suit.

    `as_prompts(data, context)` reads the files that those rows came from again, as prompts.
    """
    assert config.eval is not None
    limit = new_tokens(config.eval, context)
    for_prompts = replace(data, max_length=None, truncation=None, targets="assistant")
    try:
        prompts = as_prompts(for_prompts, context and context - limit)
    except InputError as error:
        raise InputError(f"eval.scores needs rows that have a prompt to answer. {error}") from None

    reader = Answers(tokenizer)
    origins = {(name, example.origin) for name, example in _by_corpus(held_out)}
    forms = {
        name: Forms([held_out.kind], data.columns if corpus.columns is None else corpus.columns, data.chat)
        for name, corpus in zip(prompts.corpora, corpora(data), strict=True)
    }
    sets: dict[str, list[Example]] = {name: [] for name in held_out.corpora}
    for name, prompt in _by_corpus(prompts):
        if (name, prompt.origin) in origins:
            answer = _reference_answer(prompt, forms[name], reader)
            sets[name].append(prompt if answer is None else with_fields(prompt, {"answer": answer}))

    # With no weight, a score that stays constant is not warned of as a reward that teaches nothing.
    rewards = [
        Reward(function_of(entry, functions), 0, entry.metric_name, entry.options, entry.split)
        for entry in config.eval.entries
    ]
    columns = {name for of_set in sets.values() for prompt in of_set for name in prompt.fields} - {"prompt"}
    for reward in rewards:
        assert callable(reward.source)
        needs.check_callable(f"eval.scores: {reward.label}", Caller(reward.source, reward.options), columns)
    stop = (*tokenizer.convert_ids_to_tokens(sorted(held_out.terminators)), *config.objective.stop_tokens)
    return Exam(rewards, sets, data, limit, stop, config.checkpoint.metric)


def _reference_answer(prompt: Example, forms: Forms, reader: Answers) -> Any:
    """The row's field `answer`, or else what follows its prompt, if that is an answer to learn from."""
    if (answer := prompt.fields.get("answer")) is not None:
        return answer
    # A row that had no field `prompt` has been given one, as its last.
    *others, (last_name, _) = prompt.fields.items()
    for row in [dict(others), dict(prompt.fields)] if last_name == "prompt" else [dict(prompt.fields)]:
        with suppress(RowError, Unfit):
            parsed = forms.parse(row)
            content = parsed.content
            if forms.kinds == ["labelled"] and not parsed.fields["label"]:
                return None
            if isinstance(content, Strings) and content.prompt == prompt.fields["prompt"] and content.completions:
                return content.completions[0]
            if isinstance(content, Chat) and content.completions and content.completions[0]:
                last = content.completions[0][-1]
                is_answer = last["role"] == "assistant" and is_trained(last)
                return reader.split(last["content"])[1] if is_answer else None
    return None


def _by_corpus(dataset: Dataset) -> Iterator[tuple[str, Example]]:
    names = itertools.chain.from_iterable(map(itertools.repeat, dataset.corpora, dataset.sizes))
    return zip(names, dataset, strict=True)
