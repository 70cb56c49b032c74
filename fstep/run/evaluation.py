"""Evaluation, in a run and in `fstep eval`. It only reads the state."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from fstep.core.rng import Key
from fstep.core.state import Params, TrainState
from fstep.core.step import accumulate
from fstep.data.dataset import Dataset
from fstep.data.example import Example, Tokens
from fstep.data.windows import Window
from fstep.errors import InputError
from fstep.models.model import Model
from fstep.models.sampler import sample
from fstep.objectives.interface import Objective, PrepareContext, updates_of
from fstep.objectives.rl import rollout
from fstep.run.config.sections import EvalConfig
from fstep.run.metrics import MetricsRow, with_perplexity


def evaluate(model: Model, objective: Objective, state: TrainState, examples: Dataset) -> MetricsRow:
    """Compute the metrics of all the examples and, where they come from several sets, those of each set.

    A set is a window of its own, since an objective may take statistics over its window.
    """
    everything = np.arange(len(examples))
    row = _evaluate_window(model, objective, state, Window(examples, everything))
    if len(examples.corpora) > 1:
        for name, indices in zip(examples.corpora, np.split(everything, np.cumsum(examples.sizes)[:-1]), strict=True):
            of_set = _evaluate_window(model, objective, state, Window(examples, indices)) if len(indices) else {}
            row |= {f"{name}/{key}": value for key, value in of_set.items() if f"{name}/{key}" not in row}
    return {f"eval/{name}": value for name, value in row.items()}


def _evaluate_window(model: Model, objective: Objective, state: TrainState, window: Window) -> MetricsRow:
    prepared = updates_of(objective, state.params, window, None, PrepareContext(state.step, state.extra))
    rows = prepared.updates[0] if len(prepared.updates) == 1 else [example for update in prepared for example in update]
    # An objective that prepares no update from the window has no loss.
    means = with_perplexity(accumulate(objective).evaluate(state, model.microbatches(rows))) if rows else {}
    return {**means, **prepared.metrics}


def new_tokens(config: EvalConfig, context: int | None) -> int:
    """Return the most tokens in an answer, and refuse a limit that leaves no room for a prompt."""
    if context and config.max_new_tokens and config.max_new_tokens >= context:
        raise InputError(f"eval.max_new_tokens leaves no room for a prompt in a context of {context:,}. Lower it.")
    return config.max_new_tokens or min(256 if config.scores else 64, (context or 512) // 2)


def answers(
    model: Model, params: Params, examples: Sequence[Example], config: EvalConfig, terminators: Iterable[int]
) -> list[dict[str, Any]]:
    """Complete the first examples' prompts greedily, and return each completion beside the row's own answer."""
    if not config.samples:
        return []
    context = model.info.context_length
    stops = model.tokenizer.convert_ids_to_tokens(list(terminators))
    decoding = rollout.decoding(model, new_tokens(config, context), stops, temperature=0)
    room = context and context - decoding.max_new_tokens
    pairs = [pair for example in examples[: config.samples] if (pair := _prompt_and_answer(example.sequences[0], room))]
    completions = sample(model, params, [prompt for prompt, _ in pairs], 1, decoding, Key(0))
    decode = model.tokenizer.decode
    return [
        {"held_out": True, "prompt": _text(prompt, decode), "completion": decode(tokens), "reference": decode(answer)}
        for (prompt, answer), (tokens,) in zip(pairs, completions, strict=True)
    ]


def _prompt_and_answer(tokens: Tokens, room: int | None) -> tuple[Tokens, list[int]] | None:
    """Split a sequence into its last run of targets, and a prompt of at most `room` tokens before that."""
    ids = tokens.ids.tolist()
    targets = tokens.targets
    start = end = len(ids)
    if len(targets):
        start = int(targets[np.flatnonzero(np.diff(targets, prepend=-1) > 1)[-1]])
        end = targets[-1] + 1
        if start == 1 and len(targets) == len(ids) - 1:  # text that is all targets is split in the middle
            start = len(ids) // 2
    prompt = ids[:start][-(room or start) :]
    media = tuple(item for item in tokens.media if item.end <= start)
    if media and len(prompt) < start:  # a prompt with pictures cannot be cut
        return None
    return Tokens(prompt, [0] * len(prompt), media), ids[start:end]


def _text(prompt: Tokens, decode: Callable[[list[int]], str]) -> str:
    """Decode a prompt, with each picture's name in place of its tokens."""
    text = ""
    position = 0
    for media in prompt.media:
        text += f"{decode(prompt.ids[position : media.start].tolist())}[{media.picture.name}]"
        position = media.end
    return text + decode(prompt.ids[position:].tolist())
