"""Playing episodes: the model's turns, and the tools' results between them. Without tools an episode has one turn."""

import itertools
import math
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import attrs

from fstep.core.ranks import Ranks
from fstep.core.rng import Key
from fstep.data.config import DataConfig
from fstep.data.encode.messages import REASONING, Chat, Message, structured
from fstep.data.encode.template import GIVE_ONE, Template
from fstep.data.encode.tokenizer import Tokenizer
from fstep.data.encode.turns import Conversation
from fstep.data.example import Example, Tokens
from fstep.data.read.rows import RowError
from fstep.errors import InputError
from fstep.models.sampler import Generate, Reply, Request, from_first_rank
from fstep.objectives.config import PolicyOptions
from fstep.objectives.rl import call_formats
from fstep.objectives.rl.answers import Answers
from fstep.objectives.rl.call_formats import Call, Definitions
from fstep.objectives.rl.tools import Workspace

# An episode in the model's chat template: its first context, the calls in a turn, and the context after their results.
#
# Where the template only adds to its text, the next context is the last one, the sampled tokens as they are, and the
# tokens of what it adds. Where it rewrites an earlier turn, the context is the new text, as it would be at inference.


_BREAK, _RESULT = "Zq7Break", "Zq7Result"
_TYPES = {"city": {"type": "string", "description": "A city."}, "days": {"type": "integer", "description": "Days."}}
_TOOL = {"name": "forecast", "description": "A forecast.", "parameters": {"type": "object", "properties": _TYPES}}
_CALL = Call("forecast", {"city": "Oslo", "days": 3})
_ASK: Message = {"role": "user", "content": "Zq7Ask"}


def tool_call(call: Call, number: int) -> dict[str, Any]:
    """Mistral's templates want an id of nine characters."""
    return {"id": f"call{number:05d}", "type": "function", "function": {"name": call.name, "arguments": call.arguments}}


class ToolTemplate:
    """A chat template, with the format of its calls. That is found by having it write one, and reading it back."""

    def __init__(self, tokenizer: Any, tools: Definitions, data: DataConfig) -> None:
        self.tokenizer, self.answers, self.tools, self._data = Tokenizer(tokenizer), Answers(tokenizer), tools, data
        if not tokenizer.chat_template:
            raise InputError(f"Tools need a chat template, and the model has none: {GIVE_ONE}.")
        self.template = Template(self.tokenizer, data.template_options)
        probe = [{"type": "function", "function": _TOOL}]
        calling = {"role": "assistant", "content": "", "tool_calls": [tool_call(_CALL, 0)]}
        try:
            text, start, end = self._conversation([_ASK], probe, {}).turn([_ASK, calling], 1)
            self.shortest = len(self.encode(self._conversation([_ASK], tools, {}).prompt().text))
        except RowError as error:
            raise InputError(f"objective.tools cannot be used with this model: {error}.") from None
        written = text[start:end]
        self.closing = max((token for token in self.tokenizer.added if written.endswith(token)), key=len, default="")
        """The token that ends a turn with calls."""
        own = [call_formats.of_tokenizer(tokenizer)] if getattr(tokenizer, "response_template", None) else []
        ids = self.tokenizer.ids([text[:start]])[0], self.tokenizer.ids([written], continuing=True)[0]
        body = self.answers.parts([_ASK], ids[0], Reply(ids[1], finished=True))[1] + self.closing
        parse = next((p for p in (*own, *call_formats.FORMATS.values()) if p(body, probe)[1] == [_CALL]), None)
        if not (parse and self.closing):
            remedy = "give the tokenizer a response_template" if self.closing else "make its end a special token"
            raise InputError(
                f"objective.tools: fstep cannot read a call as this chat template writes it, {written!r:.200}. "
                f"Either {remedy}, or {GIVE_ONE}."
            )
        self.parse = parse
        markers = {t.content for t in tokenizer.added_tokens_decoder.values() if t.special}
        markers |= {token for token in self.tokenizer.added if token in self.template.for_tools.text}
        self._marker = re.compile(
            f"(?=(?:{'|'.join(re.escape(m) for m in (_BREAK, *markers) if m[1:])}))(.)", re.DOTALL
        )

    def conversation(self, example: Example, prompt: list[Message]) -> Conversation:
        column = self._data.columns.get("chat_template_kwargs", "chat_template_kwargs")
        return self._conversation(prompt, self.tools, structured(example.fields.get(column), column) or {})

    def _conversation(self, prompt: list[Message], tools: Definitions, options: dict[str, Any]) -> Conversation:
        prompt = [message | {REASONING: False} if "reasoning_content" in message else message for message in prompt]
        begun = prompt[-1] if prompt[-1]["role"] == "assistant" else None
        chat = Chat(prompt[:-1] if begun else prompt, (), tools, options, begun)
        return Conversation(self.template, chat, self._data.tool_format == "auto", set())

    def shielded(self, value: Any) -> Any:
        """With a break inside whatever spells a special token, so that `encode` leaves it as text."""
        if isinstance(value, str):
            return self._marker.sub(rf"\1{_BREAK}", value)
        if isinstance(value, dict):
            return {self.shielded(key): self.shielded(item) for key, item in value.items()}
        return [self.shielded(item) for item in value] if isinstance(value, list) else value

    def encode(self, text: str, continuing: bool = False) -> list[int]:
        first, *rest = text.split(_BREAK)
        pieces = self.tokenizer.ids([first], continuing) + self.tokenizer.ids(rest, continuing=True)
        return [token for piece in pieces for token in piece]

    def cut(self, result: str, limit: int) -> str:
        """A tool's result, as at most `limit` tokens and a line that says so."""
        head = result[: 64 * limit].encode(errors="replace").decode()  # a lone surrogate is no text
        ids = self.encode(self.shielded(head), continuing=True)
        if len(ids) <= limit and len(head) == len(result):
            return head
        return f"{self.answers.decode(ids[:limit])}\n[cut after {limit} tokens]"


class Dialogue:
    """One episode. `context` is what its next turn is sampled from, and `messages` is what rewards read."""

    def __init__(self, template: ToolTemplate, example: Example, observation: str | None, limit: float) -> None:
        """A prompt that is longer than `limit` tokens loses its oldest exchanges, as the rows do."""
        self._template, self._example, self.messages = template, example, list[Message]()
        self.prompt: list[Message] = list(example.fields["prompt"])
        self._history = list(self.prompt)
        """The prompt and the messages as the template is given them."""
        if observation:
            asked = max((n for n, message in enumerate(self.prompt) if message["role"] != "assistant"), default=0)
            for messages, text in (self.prompt, observation), (self._history, template.shielded(observation)):
                messages[asked] = {**messages[asked], "content": messages[asked]["content"] + text}
        while True:
            try:
                self._text = template.conversation(example, self._history).prompt().text
            except RowError as error:
                raise InputError(f"{example.origin} cannot be used with tools: {error}.") from None
            self.context = template.encode(self._text)
            asks = [n for n, message in enumerate(self._history) if message["role"] == "user"]
            if len(self.context) <= limit or len(asks) < 2:
                break
            del self._history[asks[0] : asks[1]]

    def hear(self, reply: Reply) -> list[Call]:
        """Add the model's turn, and give its calls. A turn that was cut off makes none."""
        template, answers = self._template, self._template.answers
        reasoning, text = answers.parts(self._history, self.context, reply)
        before, calls = template.parse(text + template.closing, template.tools) if reply.finished else (text, [])
        message = answers.message(reasoning, before if calls else text)
        if calls:
            message["content"] = message["content"].rstrip()
            made = sum(len(earlier.get("tool_calls", ())) for earlier in self.messages)
            message["tool_calls"] = [tool_call(call, made + n) for n, call in enumerate(calls)]
        if self._history[-1]["role"] == "assistant":  # the words that it was given are now part of its message
            self._history.pop()
        self.messages.append(message)
        self._history.append(template.shielded(message))
        return calls

    def answer(self, reply: Reply, results: Sequence[str]) -> bool:
        """Add the results of the last turn's calls. It is False if the template cannot write that turn."""
        template, turn = self._template, self._history[-1]
        messages = [
            {"role": "tool", "tool_call_id": call["id"], "name": call["function"]["name"], "content": result}
            for call, result in zip(self.messages[-1]["tool_calls"], results, strict=True)
        ]
        self.messages += messages
        given = template.shielded(messages)
        bare = {"role": "assistant", "content": "", "tool_calls": turn["tool_calls"]}
        for written in turn, bare:  # some templates take no text beside a call
            self._history[-1] = written
            try:
                text = self._render(given)
                marked = self._render([message | {"content": _RESULT} for message in given])
            except RowError:
                continue
            end = marked.rfind(template.closing, len(self._text), marked.find(_RESULT, len(self._text)))
            kept = template.answers.keeps_reasoning(text[len(self._text) : end], turn, reply)
            if end >= 0 and text.startswith(self._text) and kept:
                added = template.encode(text[end + len(template.closing) :], continuing=True)
                self.context = [*self.context, *reply.ids, *added]
            else:
                self.context = template.encode(text)
            self._text, self._history = text, [*self._history, *given]
            return True
        return False

    def _render(self, results: list[Message]) -> str:
        conversation = self._template.conversation(self._example, [*self._history, *results])
        return conversation.render(conversation.chat.prompt, prompt=True)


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
        limit = self.config.max_result_tokens
        assert limit is not None
        return from_first_rank(
            self.ranks,
            lambda: [
                [(self.template.cut(text, limit), failed) for text, failed in own] for own in workspace.run(asked)
            ],
        )


def _seed(key: Key, *place: int) -> int:
    return key.fold("environment", *place).seed % 2**32  # numpy's global generator takes no more
