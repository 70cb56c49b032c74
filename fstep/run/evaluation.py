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
from fstep.objectives.interface import Objective, updates_of
from fstep.objectives.rl import rollout
from fstep.run.config.sections import EvalConfig
from fstep.run.metrics import MetricsRow, with_perplexity


def evaluate(model: Model, objective: Objective, state: TrainState, examples: Dataset) -> MetricsRow:
    """The metrics of all the examples, and where they are of several sets, those of each.

    A set is a window of its own, since an objective may take statistics over its window.
    """
    everything = np.arange(len(examples))
    row = _of_window(model, objective, state, Window(examples, everything))
    parts = zip(examples.corpora, np.split(everything, np.cumsum(examples.sizes)[:-1]), strict=True)
    for name, indices in parts if len(examples.corpora) > 1 else ():
        own = _of_window(model, objective, state, Window(examples, indices)) if len(indices) else {}
        row |= {f"{name}/{key}": value for key, value in own.items() if f"{name}/{key}" not in row}
    return {f"eval/{name}": value for name, value in row.items()}


def _of_window(model: Model, objective: Objective, state: TrainState, window: Window) -> MetricsRow:
    """An objective that prepares no update from it has no loss."""
    prepared = updates_of(objective, state.params, window, None)
    rows = prepared.updates[0] if len(prepared.updates) == 1 else [example for update in prepared for example in update]
    means = with_perplexity(accumulate(objective).evaluate(state, model.microbatches(rows))) if rows else {}
    return {**means, **prepared.metrics}


def new_tokens(config: EvalConfig, context: int | None) -> int:
    if context and config.max_new_tokens and config.max_new_tokens >= context:
        raise InputError(f"eval.max_new_tokens leaves no room for a prompt in a context of {context:,}. Lower it.")
    return config.max_new_tokens or min(64, (context or 128) // 2)


def answers(
    model: Model, params: Params, examples: Sequence[Example], config: EvalConfig, terminators: Iterable[int]
) -> list[dict[str, Any]]:
    """Greedy completions of the first examples' prompts, beside the rows' own."""
    if not config.samples:
        return []
    context = model.info.context_length
    how = rollout.decoding(
        model, new_tokens(config, context), model.tokenizer.convert_ids_to_tokens(list(terminators)), temperature=0
    )
    parted = (_parted(e.sequences[0], context and context - how.max_new_tokens) for e in examples[: config.samples])
    parts = [part for part in parted if part]
    prompts = [prompt for prompt, _ in parts]
    decode = model.tokenizer.decode
    return [
        {
            "held_out": True,
            "prompt": _shown(prompt, decode),
            "completion": decode(tokens),
            "reference": decode(reference),
        }
        for prompt, (tokens,), (_, reference) in zip(
            prompts, sample(model, params, prompts, 1, how, Key(0)), parts, strict=True
        )
    ]


def _parted(tokens: Tokens, room: int | None) -> tuple[Tokens, list[int]] | None:
    """The last `room` tokens before the last answer, and that answer. Text that is all targets is parted in the middle.

    A prompt with pictures is not cut, so there may be none.
    """
    targets, ids = tokens.targets, tokens.ids.tolist()
    start = end = len(ids)
    if len(targets):
        start, end = int(targets[np.flatnonzero(np.diff(targets, prepend=-1) > 1)[-1]]), targets[-1] + 1
        start = len(ids) // 2 if start == 1 and len(targets) == len(ids) - 1 else start
    prompt, media = ids[:start][-(room or start) :], tuple(m for m in tokens.media if m.end <= start)
    return None if media and len(prompt) < start else (Tokens(prompt, [0] * len(prompt), media), ids[start:end])


def _shown(prompt: Tokens, decode: Callable[[list[int]], str]) -> str:
    """With each picture's name in place of its tokens."""
    ids, ends = prompt.ids.tolist(), [0, *(media.end for media in prompt.media)]
    before = (f"{decode(ids[end : m.start])}[{m.picture.name}]" for end, m in zip(ends, prompt.media, strict=False))
    return "".join(before) + decode(ids[ends[-1] :])
