"""fstep's model as lm-evaluation-harness takes one. It tokenizes and cuts as the harness's own `hf` backend does."""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from lm_eval.api.model import TemplateLM
from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window
from torch import Tensor
from tqdm import tqdm

from fstep.core.rng import Key
from fstep.core.state import Params
from fstep.data.batch import Forest
from fstep.data.encode.template import template_variables
from fstep.data.example import Example, Tokens
from fstep.errors import InputError
from fstep.kernels import head
from fstep.models.model import Model
from fstep.models.sampler import Decoding, Request, Session
from fstep.objectives.rl import targets

_NO_CONTEXT = 2048  # the harness's, for a model that states none
_NEW_TOKENS = 256  # the harness's default
_AT_ONCE = 1024  # requests
Pair = tuple[list[int], list[int]]
"""The tokens of a context, and of its continuation."""


class HarnessModel(TemplateLM):  # type: ignore[misc]
    """Requests that begin alike form a forest, so a question's choices and shared examples are computed once."""

    def __init__(self, model: Model, params: Params, stop: set[int], template_options: dict[str, Any]) -> None:
        super().__init__()
        self.tokenizer = model.tokenizer
        self._model = model
        self._params = params
        self._stop = model.info.stop_ids | stop
        self._options = template_variables(template_options)
        self._context = model.info.context_length or _NO_CONTEXT

    @property
    def eot_token_id(self) -> int:
        return int(self.tokenizer.eos_token_id)

    @property
    def prefix_token_id(self) -> int:
        bos = self.tokenizer.bos_token_id
        return self.eot_token_id if bos is None else int(bos)

    @property
    def tokenizer_name(self) -> str:
        return self._model.info.name

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        if add_special_tokens is None:
            add_special_tokens = not string.startswith(self.tokenizer.decode(self.prefix_token_id))
        return list(self.tokenizer.encode(string, add_special_tokens=add_special_tokens, verbose=False))

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        ends = {"add_generation_prompt": add_generation_prompt, "continue_final_message": not add_generation_prompt}
        return str(self.tokenizer.apply_chat_template(chat_history, tokenize=False, **ends, **self._options))

    def _loglikelihood_tokens(self, requests: Sequence[tuple[Any, list[int], list[int]]], **_: Any) -> list[Any]:
        return self._scored([(context, continuation) for _, context, continuation in requests])

    def loglikelihood_rolling(self, requests: Sequence[Any], disable_tqdm: bool = False) -> list[float]:
        def windows(text: str) -> list[Pair]:
            rolling = get_rolling_token_windows(self.tok_encode(text), self.prefix_token_id, self._context, 1)
            return list(map(make_disjoint_window, rolling))

        by_text = [windows(*request.args) for request in requests]
        scores = iter(self._scored(list(itertools.chain(*by_text))))
        return [sum(next(scores)[0] for _ in of_text) for of_text in by_text]

    def generate_until(self, requests: Sequence[Any], disable_tqdm: bool = False) -> list[str]:
        alike = defaultdict[Decoding, list[Request]](list)
        for index, (context, options) in enumerate(request.args for request in requests):
            decoding, until = self._decoding(options)
            ids = self.tok_encode(context)[decoding.max_new_tokens - self._context :]
            alike[decoding].append(Request(index, 0, ids, decoding.max_new_tokens, until=until))
        texts = {}
        with _bar(len(requests), "Answering") as bar:
            for decoding, asked in alike.items():
                session = Session(self._model, self._params, decoding, remember=False)
                for start in range(0, len(asked), _AT_ONCE):
                    some = asked[start : start + _AT_ONCE]
                    for request, reply in zip(some, session(some, Key(0)), strict=True):
                        text = self.tokenizer.decode(reply.ids, skip_special_tokens=True)
                        texts[request.prompt] = postprocess_generated_text(text, list(request.until), None)
                    bar.update(len(some))
        return [texts[index] for index in range(len(requests))]

    def _decoding(self, options: dict[str, Any]) -> tuple[Decoding, list[str]]:
        given = dict(normalize_gen_kwargs(options, _NEW_TOKENS))
        until = list(filter(None, given.pop("until")))
        limit = given.pop("max_gen_toks")
        temperature = given.pop("temperature", 1.0)
        if not given.pop("do_sample"):
            temperature = 0.0
        decoding = Decoding(limit, temperature, given.pop("top_k", 0), given.pop("top_p", 1.0), self._stop)
        if given:
            raise InputError(
                f"--tasks: a task asks for {min(given)}, which fstep's sampler lacks. Leave that task out."
            )
        if limit >= self._context:
            raise InputError(f"--tasks: a task asks for {limit:,} tokens, in a context of {self._context:,}.")
        return decoding, until

    def _scored(self, pairs: Sequence[Pair]) -> list[tuple[float, bool]]:
        """Each continuation's log-probability, and whether it is the greedy one."""
        order = sorted(range(len(pairs)), key=pairs.__getitem__)
        scores = {}
        with _bar(len(pairs), "Scoring") as bar:
            for start in range(0, len(order), _AT_ONCE):
                examples = [self._example(index, *pairs[index]) for index in order[start : start + _AT_ONCE]]
                traces = targets.per_example(self._model, examples, self._trace)
                for example, rows in zip(examples, traces, strict=True):
                    is_greedy = all(is_likeliest for _, is_likeliest in rows)
                    scores[example.id] = sum(logprob for logprob, _ in rows), is_greedy
                bar.update(len(examples))
        return [scores[index] for index in range(len(pairs))]

    def _example(self, index: int, context: list[int], continuation: list[int]) -> Example:
        if len(continuation) > self._context:
            raise InputError(f"--tasks: an answer of {len(continuation):,} tokens does not fit the model's context.")
        ids = (context + continuation)[-self._context - 1 :]  # the last token is only predicted
        return Example((Tokens(ids, [0] * (len(ids) - len(continuation)) + [1] * len(continuation)),), id=index)

    def _trace(self, batch: Forest) -> Sequence[Tensor]:
        """For each example, [targets, 2]: the log-probability, and whether the token is the likeliest."""

        def of_chunk(logits: Tensor, at: slice) -> Tensor:
            tokens = batch.targets.token[at]
            return torch.stack([head.picked(logits, tokens), logits.argmax(-1) == tokens], -1)

        return targets.split(batch, self._model(self._params, batch).map(of_chunk))


def _bar(total: int, title: str) -> "tqdm[Any]":
    return tqdm(total=total, desc=title, unit="request", leave=False, disable=None)
