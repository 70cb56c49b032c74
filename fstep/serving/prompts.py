"""Turning a request into the tokens that the model is prompted with, as they were in training."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from msgspec.structs import replace

from fstep.chat.answers import Answers
from fstep.chat.call_formats import Definitions
from fstep.chat.template import LONGEST_TOKEN, ToolTemplate
from fstep.data.config import DataConfig
from fstep.data.encode.content import Message
from fstep.data.encode.encoder import Encoder, encode_row
from fstep.data.encode.tokenizer import Tokenizer
from fstep.data.read.rows import RowError
from fstep.errors import brief
from fstep.models.model import Model
from fstep.models.sampler import Reply
from fstep.serving.protocol import ApiError, ChatRequest, Request, TextRequest

_NO_CONTEXT = 8192  # the most tokens of a sequence, for a model that states no context


class Prompt(NamedTuple):
    ids: list[int]
    text: str
    stop: frozenset[int]
    """The tokens that end its answer."""
    messages: list[Message] | None = None
    """None if it did not go through the chat template."""
    tools: Definitions = []  # noqa: RUF012


class Exchange(NamedTuple):
    """A prompt with an answer, whose very tokens a later prompt may continue."""

    prompt: Prompt
    reply: Reply
    answer: Message


class Prompter:
    """Prompts one model.

    Args:
        model: The model.
        data: The settings of its chat template.
        stop: The tokens that end an answer, beside those of the model and its template.
        chat: False for a model that takes a user's message as plain text.
    """

    def __init__(self, model: Model, data: DataConfig, stop: Iterable[int], chat: bool = True) -> None:
        self.answers = Answers(model.tokenizer)
        self.context = model.info.context_length or _NO_CONTEXT
        self._tokenizer = model.tokenizer
        self._vocab_size = model.info.vocab_size
        self._data = data = replace(data, max_length=None, truncation=None)  # a request is never cut
        self._chat = chat and bool(model.tokenizer.chat_template)
        self._encoder = Encoder(Tokenizer(model.tokenizer), data, "prompt")
        if self._chat:
            encode_row(self._encoder, {"prompt": [{"role": "user", "content": "?"}]})  # it then knows the terminator
        self.stop = model.info.stop_ids | {*stop, *self._encoder.terminators}

    @cached_property
    def template(self) -> ToolTemplate:
        return ToolTemplate(self._tokenizer, [], self._data)

    def __call__(self, request: Request, earlier: Sequence[Exchange] = ()) -> list[Prompt]:
        """The request's prompts. One that goes on from an `earlier` answer has that answer's tokens."""
        param = "messages" if isinstance(request, ChatRequest) else "prompt"
        try:
            if isinstance(request, TextRequest):
                prompts = [self._of_text(prompt, earlier) for prompt in request.prompts]
            else:
                assert isinstance(request, ChatRequest)
                prompts = [self._of_chat(request, earlier) if self._chat else self._of_lone_message(request)]
        except RowError as error:
            raise ApiError(f"This model cannot be prompted so: {error}.", param) from None
        if (longest := max(len(prompt.ids) for prompt in prompts)) >= self.context:
            raise self.too_long(f"The prompt has {longest:,} tokens", param)
        return prompts

    def too_long(self, what: str, param: str) -> ApiError:
        message = f"{what}, and this model's maximum context length is {self.context:,} tokens."
        return ApiError(message, param, code="context_length_exceeded")

    def _of_text(self, prompt: str | list[int], earlier: Sequence[Exchange]) -> Prompt:
        if isinstance(prompt, list):
            if not prompt or not 0 <= min(prompt) <= max(prompt) < self._vocab_size:
                raise ApiError(f"A prompt needs token ids from 0 to {self._vocab_size - 1}.", "prompt")
            return Prompt(prompt, self.answers.decode(prompt[: self.context]), self.stop)
        self._check_size(prompt, "prompt")
        for before, reply, answer in reversed(earlier):
            whole = before.text + answer["content"]
            if before.messages is None and prompt.startswith(whole):
                (rest,) = self._encoder.tokenizer.ids([prompt[len(whole) :]], continuing=True)
                return Prompt(
                    [*before.ids, *(reply.ids[:-1] if reply.finished else reply.ids), *rest], prompt, self.stop
                )
        return Prompt(encode_row(self._encoder, {"prompt": prompt}).ids.tolist(), prompt, self.stop)

    def _of_lone_message(self, request: ChatRequest) -> Prompt:
        first, *others = request.conversation()
        if others or first["role"] != "user" or request.definitions or request.template_options:
            remedy = " To use its chat template, start it with --chat." if self._tokenizer.chat_template else ""
            raise ApiError(
                f"This model continues plain text, so it takes one user's message alone.{remedy}", "messages"
            )
        return self._of_text(first["content"], ())

    def _of_chat(self, request: ChatRequest, earlier: Sequence[Exchange]) -> Prompt:
        template = self.template
        messages = request.conversation()
        tools = request.definitions
        options = request.template_options
        for name in options:
            if not template.template.mentions(name):
                param = name if name == "reasoning_effort" else "chat_template_kwargs"
                raise ApiError(f"This model's chat template has no {brief(name)}. Leave it out.", param)
        closing = {template.tokenizer.added[template.closing]} if tools else set()
        # As in training, a tool's result can spell no tag. Others may speak of tags, or hold their reasoning in them.
        shielded = [template.shielded(message, only_specials=message["role"] != "tool") for message in messages]
        shown, options = template.shielded([tools, options], only_specials=True)

        def prompt_of(ids: list[int]) -> Prompt:
            return Prompt(ids, text, self.stop | closing, messages, tools)

        def render(some: list[Message]) -> str:
            conversation = template.written(some, shown, options)
            return conversation.render(conversation.chat.prompt, prompt=True)

        text = template.written(shielded, shown, options).prompt().text
        self._check_size(text, "messages")
        if continued := _last_continued(messages, earlier):
            before, reply, answer = continued
            end = len(before.messages or ()) + 1
            history, later = shielded[:end], shielded[end:]
            _, addition = template.addition(lambda rest: render(history + rest), before.text, answer, reply, later)
            if addition:
                return prompt_of([*before.ids, *reply.ids, *template.encode(addition.after_reply, continuing=True)])
        return prompt_of(template.encode(text))

    def _check_size(self, text: str, param: str) -> None:
        """Refuse a text that cannot fit the context, before it is tokenized."""
        if len(text) > LONGEST_TOKEN * self.context:
            raise self.too_long(f"The prompt has {len(text):,} characters", param)


def _last_continued(messages: list[Message], earlier: Sequence[Exchange]) -> Exchange | None:
    """The longest exchange that `messages` begin with, and go on from."""
    gists = list(map(gist, messages))
    begun = [
        exchange
        for exchange in reversed(earlier)
        if (before := exchange.prompt.messages)
        and gists[len(before) : -1][:1] == [gist(exchange.answer)]
        and messages[: len(before)] == before
    ]
    return max(begun, key=lambda exchange: len(exchange.prompt.ids), default=None)


def gist(message: Message) -> tuple[Any, ...]:
    """What of a message stays the same when a client sends it back."""
    return message["role"], message["content"].strip(), [call["function"] for call in message.get("tool_calls", ())]
