"""The bodies of OpenAI's responses, whole or as the chunks of a stream."""

import itertools
import time
import uuid
from collections import Counter
from collections.abc import Sequence
from typing import Any

import msgspec

from fstep.chat.answers import Answers
from fstep.serving.choices import Call, Delta, Draw
from fstep.serving.protocol import ChatRequest

Body = dict[str, Any]
_IMPOSSIBLE = -9999.0  # OpenAI's log-probability for it, since JSON has no infinity


class Response:
    """The response to one call."""

    def __init__(self, call: Call, model: str, answers: Answers) -> None:
        self._call = call
        self._request = call.request
        self._answers = answers
        self._is_chat = isinstance(call.request, ChatRequest)
        chat = "chat.completion.chunk" if call.request.stream else "chat.completion"
        self._head = {
            "id": f"{'chatcmpl' if self._is_chat else 'cmpl'}-{uuid.uuid4().hex}",
            "object": chat if self._is_chat else "text_completion",
            "created": int(time.time()),
            "model": model,
        }
        self._tokens = Counter[int]()
        self._characters = Counter[int]()
        self._finished = 0

    @property
    def is_complete(self) -> bool:
        return self._finished == len(self._call.prompts) * self._request.n

    def choice(self, delta: Delta) -> Body:
        """Take the next delta, and return it as an entry of `choices`."""
        is_first = delta.choice not in self._tokens
        self._tokens[delta.choice] += len(delta.draws)
        self._finished += bool(delta.finish_reason)
        body: Body = {"index": delta.choice, "logprobs": None, "finish_reason": delta.finish_reason}
        if self._is_chat:
            body["delta" if self._request.stream else "message"] = self._message(delta, is_first)
        else:
            body["text"] = delta.content
        if self._request.alternatives is not None:
            body["logprobs"] = self._of_chat(delta.draws) if self._is_chat else self._of_text(delta)
        if self._request.return_token_ids:
            body["token_ids"] = [draw.token for draw in delta.draws]
            if is_first and not self._is_chat:
                body["prompt_token_ids"] = self._call.prompts[delta.choice // self._request.n].ids
        return body

    def body(self, choices: Sequence[Body], is_first: bool = True, has_usage: bool = True) -> Body:
        body = self._head | {"choices": sorted(choices, key=lambda choice: choice["index"])}
        if is_first and self._is_chat and self._request.return_token_ids:
            body["prompt_token_ids"] = self._call.prompts[0].ids
        if has_usage:
            prompt_tokens = sum(len(prompt.ids) for prompt in self._call.prompts)
            body["usage"] = {
                "prompt_tokens": prompt_tokens,
                "completion_tokens": self._tokens.total(),
                "total_tokens": prompt_tokens + self._tokens.total(),
                "prompt_tokens_details": {"cached_tokens": self._call.cached_tokens},
            }
        return body

    def _message(self, delta: Delta, is_first: bool) -> Body:
        message: Body = {"role": "assistant"} if is_first else {}
        message["content"] = delta.content or (None if delta.tool_calls else "")
        if delta.reasoning:
            message["reasoning_content"] = delta.reasoning
        if delta.tool_calls:
            message["tool_calls"] = list(itertools.starmap(self._tool_call, enumerate(delta.tool_calls)))
        return message

    def _tool_call(self, index: int, call: Body) -> Body:
        arguments = msgspec.json.format(msgspec.json.encode(call["function"]["arguments"]), indent=0).decode()
        place = {"index": index} if self._request.stream else {}
        return place | call | {"function": call["function"] | {"arguments": arguments}}

    def _of_chat(self, draws: Sequence[Draw]) -> Body:
        def entry(token: int, logprob: float) -> Body:
            raw = self._answers.bytes_of(token)
            return {"token": self._answers.token(token), "logprob": max(logprob, _IMPOSSIBLE), "bytes": list(raw)}

        return {
            "content": [
                entry(draw.token, draw.logprob) | {"top_logprobs": list(itertools.starmap(entry, draw.alternatives))}
                for draw in draws
            ]
        }

    def _of_text(self, delta: Delta) -> Body:
        texts = [self._answers.token(draw.token) for draw in delta.draws]
        *offsets, self._characters[delta.choice] = itertools.accumulate(
            map(len, texts), initial=self._characters[delta.choice]
        )
        return {
            "tokens": texts,
            "token_logprobs": [max(draw.logprob, _IMPOSSIBLE) for draw in delta.draws],
            "top_logprobs": [
                {self._answers.token(token): max(logprob, _IMPOSSIBLE) for token, logprob in draw.alternatives}
                for draw in delta.draws
            ],
            "text_offset": offsets,
        }
