"""The requests of OpenAI's API that fstep serves. Any other field, or a value that it would not honour, is refused."""

import re
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct

from fstep.data.encode.content import Message
from fstep.data.read.rows import RowError, check_depth
from fstep.errors import brief

MOST_BYTES = 4 * 2**20
MOST_CHOICES = 128
_MOST_MESSAGES = 4096
_MOST_TOOLS = 1024
_Stop = Annotated[str, Meta(min_length=1, max_length=256)]
_Count = Annotated[int, Meta(ge=1, le=2**31)]
_Alternatives = Annotated[int, Meta(ge=0, le=20)]
# Fields for what fstep lacks, each with the value that asks for nothing.
_LABELS = ("user", "metadata", "safety_identifier", "prompt_cache_key")
"""Fields that only label a request in OpenAI's records, and have no effect on its answer there either."""
_NEUTRAL: dict[str, Any] = {
    "frequency_penalty": 0,
    "presence_penalty": 0,
    "repetition_penalty": 1,
    "min_p": 0,
    "logit_bias": {},
    "response_format": {"type": "text"},
    "modalities": ["text"],
    "echo": False,
    "best_of": 1,
    "store": False,
}


class ApiError(Exception):
    """An error that reaches the client in OpenAI's form."""

    def __init__(self, message: str, param: str | None = None, status: int = 400, code: str | None = None) -> None:
        super().__init__(message)
        self.param = param
        self.status = status
        self.code = code

    @property
    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}


class _Strict(Struct, forbid_unknown_fields=True, kw_only=True):
    pass


class _Text(_Strict):
    type: Literal["text"]
    text: str


class _Arguments(_Strict):
    name: str
    arguments: str = ""


class _ToolCall(_Strict):
    id: str
    function: _Arguments
    type: Literal["function"] = "function"
    index: int = 0
    """Clients that join a stream's chunks send it back."""

    def for_template(self) -> dict[str, Any]:
        try:
            arguments = msgspec.json.decode(self.function.arguments.strip() or "{}", type=dict[str, Any])
            check_depth(arguments)
        except (msgspec.MsgspecError, RecursionError, RowError):
            raise ApiError(f"The arguments of the call {brief(self.id)} are no JSON object.", "messages") from None
        return {"id": self.id, "type": "function", "function": {"name": self.function.name, "arguments": arguments}}


class _Message(_Strict):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[_Text] = ""
    name: str | None = None
    tool_calls: list[_ToolCall] = []
    tool_call_id: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None

    def for_template(self, called: dict[str, str]) -> Message:
        """The message as chat templates take it. `called` has the function of each earlier call, by its id."""
        if (self.tool_calls or self.reasoning_content or self.reasoning) and self.role != "assistant":
            raise ApiError("Only an assistant's message has tool calls or reasoning.", "messages")
        if (self.role == "tool") != (self.tool_call_id in called):
            raise ApiError("A tool's message, and no other, has the tool_call_id of an earlier call.", "messages")
        text = self.content if isinstance(self.content, str) else "\n".join(part.text for part in self.content)
        others = {
            "reasoning_content": self.reasoning_content or self.reasoning,
            "tool_calls": [call.for_template() for call in self.tool_calls],
            "tool_call_id": self.tool_call_id,
            "name": self.name or called.get(self.tool_call_id or ""),
        }
        role = "system" if self.role == "developer" else self.role
        return {"role": role, "content": text} | {key: value for key, value in others.items() if value}


class _Function(_Strict, omit_defaults=True):
    name: Annotated[str, Meta(min_length=1)]
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class _Tool(_Strict):
    type: Literal["function"]
    function: _Function


class _StreamOptions(_Strict):
    include_usage: bool = False


class Request(_Strict, kw_only=True):
    model: str | None = None
    max_tokens: _Count | None = None
    temperature: Annotated[float, Meta(ge=0, le=2)] | None = None
    top_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    top_k: Annotated[int, Meta(ge=-1, le=2**31)] | None = None
    n: Annotated[int, Meta(ge=1, le=MOST_CHOICES)] = 1
    seed: Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)] | None = None
    stop: _Stop | Annotated[list[_Stop], Meta(max_length=16)] = []
    stream: bool = False
    stream_options: _StreamOptions | None = None
    return_token_ids: bool = False

    def __post_init__(self) -> None:
        if self.stream_options and not self.stream:
            raise ApiError("stream_options is only for a stream. Set stream, or leave it out.", "stream_options")

    @property
    def stops(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop

    @property
    def alternatives(self) -> int | None:
        """How many of the likeliest tokens to give beside each log-probability. None if none is asked for."""
        raise NotImplementedError


class ChatRequest(Request, kw_only=True):
    messages: Annotated[list[_Message], Meta(min_length=1, max_length=_MOST_MESSAGES)]
    max_completion_tokens: _Count | None = None
    tools: Annotated[list[_Tool], Meta(max_length=_MOST_TOOLS)] = []
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    logprobs: bool = False
    top_logprobs: _Alternatives = 0
    reasoning_effort: str | None = None
    chat_template_kwargs: dict[str, bool | int | float | str] = {}

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.tool_choice not in ("auto", "none"):
            raise ApiError('fstep cannot force a call, so tool_choice is "auto" or "none".', "tool_choice")
        if self.top_logprobs and not self.logprobs:
            raise ApiError("top_logprobs needs logprobs. Set that, or leave it out.", "top_logprobs")
        if self.max_tokens and self.max_completion_tokens not in (None, self.max_tokens):
            raise ApiError("Give either max_tokens or max_completion_tokens.", "max_tokens")
        self.max_tokens = self.max_tokens or self.max_completion_tokens

    @property
    def alternatives(self) -> int | None:
        return self.top_logprobs if self.logprobs else None

    @property
    def definitions(self) -> list[dict[str, Any]]:
        """The tools that the model is shown."""
        return list(msgspec.to_builtins(self.tools)) if self.tool_choice == "auto" else []

    @property
    def template_options(self) -> dict[str, Any]:
        effort = {"reasoning_effort": self.reasoning_effort} if self.reasoning_effort else {}
        return self.chat_template_kwargs | effort

    def conversation(self) -> list[Message]:
        """The messages as chat templates take them."""
        called: dict[str, str] = {}
        messages = []
        for message in self.messages:
            messages.append(message.for_template(called))
            called |= {call.id: call.function.name for call in message.tool_calls}
        return messages


class TextRequest(Request, kw_only=True):
    prompt: str | Annotated[list[str | int | list[int]], Meta(min_length=1)]
    logprobs: _Alternatives | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(self.prompts) * self.n > MOST_CHOICES:
            raise ApiError(f"A request may ask for {MOST_CHOICES} completions at most.", "prompt")

    @property
    def alternatives(self) -> int | None:
        return self.logprobs

    @property
    def prompts(self) -> list[str | list[int]]:
        if isinstance(self.prompt, str):
            return [self.prompt]
        ids = [part for part in self.prompt if isinstance(part, int)]
        others = [part for part in self.prompt if not isinstance(part, int)]
        if ids and others:
            raise ApiError("A prompt is a text or a list of token ids, and not a mixture of them.", "prompt")
        return others or [ids]


R = TypeVar("R", bound=Request)


def parse(body: bytes, kind: type[R]) -> R:
    """Read a request's body, or raise an `ApiError` that names the field at fault."""
    try:
        fields = msgspec.json.decode(body, type=dict[str, Any])
        check_depth(fields)
    except (msgspec.MsgspecError, UnicodeError, RecursionError, RowError) as error:
        raise ApiError(f"The body is no JSON object that fstep can read: {error}.") from None
    return from_fields(fields, kind)


def from_fields(fields: dict[str, Any], kind: type[R]) -> R:
    fields = {name: value for name, value in fields.items() if value is not None and name not in _LABELS}
    for name in sorted(fields.keys() & _NEUTRAL.keys()):
        if fields.pop(name) != _NEUTRAL[name]:
            neutral = msgspec.json.encode(_NEUTRAL[name]).decode()
            raise ApiError(f"fstep has no {name} but {neutral}. Leave it out.", name, code="unsupported_parameter")
    if isinstance(messages := fields.get("messages"), list):
        fields["messages"] = list(map(_tidied, messages))
    try:
        return msgspec.convert(fields, kind)
    except msgspec.ValidationError as error:
        named = re.search(r"`\$\.(\w+)", str(error)) or re.search(r"field `(\w{1,100})`", str(error))
        problem = str(error).replace("Object contains unknown field", "fstep does not support the field")
        raise ApiError(f"{problem:.300}.", named[1] if named else None) from None


def _tidied(message: Any) -> Any:
    """Drop the empty fields that a client sends back with an answer, such as `refusal` and `annotations`."""
    if not isinstance(message, dict):
        return message
    parts = message.get("content")
    if isinstance(parts, list) and any(isinstance(part, dict) and part.get("type") != "text" for part in parts):
        if any(isinstance(part, dict) and "role" in part for part in parts):
            raise ApiError(
                "A message's content is itself a list of messages. Give that list as `messages`.", "messages"
            )
        raise ApiError("The server takes only text. It reads no picture, sound or file.", "messages")
    return {key: value for key, value in message.items() if value is not None and value != []}
