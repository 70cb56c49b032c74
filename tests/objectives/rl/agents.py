"""Tools, a model that has learned to call one, and a sampler that says what it is told to."""

import json

import torch
from transformers.utils import get_json_schema

import fstep
from fstep import Key, objectives
from tests.families import save_model


def double(n: int):
    """Double.

    Args:
        n: It.
    """
    return 2 * n


def varied(completion_ids):
    return [sum(ids) % 5 / 4 for ids in completion_ids]


def call(name="double", **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


def ask(text, **fields):
    return {"prompt": [{"role": "user", "content": text}], **fields}


def save_caller(folder):
    """It calls `double` on 1, 2 or 3 up to twice, and then says a word or two."""
    model, params = fstep.models.load(save_model(folder / "base", max_position_embeddings=1024, initializer_range=0.05))
    rows = []
    for numbers, word in zip([(), (1,), (2,), (3, 1), (1, 2)], ["yes", "no", "yes no", "one", "no"], strict=True):
        messages = ask("go")["prompt"]
        for n in numbers:
            messages += [{"role": "assistant", "tool_calls": [{"name": "double", "arguments": {"n": n}}]}]
            messages += [{"role": "tool", "content": str(2 * n)}]
        rows.append(
            {"messages": [*messages, {"role": "assistant", "content": word}], "tools": [get_json_schema(double)]}
        )
    batches = model.microbatches(fstep.data.load(rows, model.tokenizer))
    state, step = fstep.init(params, fstep.optim.AdamW(lr=0.02), clip_norm=1.0), fstep.accumulate(objectives.sft(model))
    for _ in range(90):
        state, _ = step(state, batches)
    fstep.models.export(model, state.params, folder / "caller")
    return str(folder / "caller")


class Script:
    """In each turn, every episode says the next text and `end`. `contexts` has what the first one was given."""

    def __init__(self, *turns, end="<|im_end|>"):
        self.turns, self.end, self.contexts, self.said = list(turns), end, [], []

    def __call__(self, model, params, prompts, samples, decoding, key):
        turn = self.turns.pop(0)
        ids = model.tokenizer.encode(turn + self.end, add_special_tokens=False) if isinstance(turn, str) else turn
        self.contexts.append(list(prompts[0]))
        self.said.append(ids)
        return [[ids] * samples for _ in prompts]


def play(model, params, sampler, rows=None, key=Key(0), **options):  # noqa: B008
    """One GRPO rollout: what `prepare` gave, and what a reward was given."""
    seen = {}

    def look(**given):
        seen.update(given)
        return list(range(len(given["completions"])))

    options = {"group_size": 2, "max_new_tokens": 400} | options
    objective = objectives.grpo(model, [look], sampler=sampler, **options)
    examples = list(fstep.data.load(rows or [ask("go")], model.tokenizer, kinds=("prompt",)))
    return objective.prepare(params, examples, key), seen


def plain_logprobs(peer, example):
    """Of an example's targets, a sequence at a time."""
    logprobs = []
    for tokens in example.sequences:
        ids = torch.tensor(tokens.ids)
        logprobs.append(
            peer(ids[None]).logits[0, tokens.targets - 1].log_softmax(-1).gather(1, ids[tokens.targets, None])
        )
    return torch.cat(logprobs)[:, 0]
