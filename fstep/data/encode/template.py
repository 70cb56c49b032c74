"""A chat template, and what trying it on small conversations shows about how it writes a turn.

Jinja preambles let a template take what it cannot write itself, such as tools. They are part of the template, not of
the encoder, so that the exported model is prompted as it was trained. They must also run in llama.cpp's Jinja, which
has no `dict`, and in which a namespace is a message like any other.
"""

import contextlib
import itertools
import json
import re
from collections.abc import Mapping
from datetime import date
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import jinja2
from msgspec.structs import replace

from fstep.data.config import DataConfig
from fstep.data.encode.content import REASONING_KEYS, RESPONSE, Message
from fstep.data.encode.tokenizer import Tokenizer, shared_length
from fstep.data.processor import Processor
from fstep.data.read.rows import RowError
from fstep.errors import InputError, brief
from fstep.hf import internals

FIRST_PREAMBLE = """\
  {%- if dict is defined -%}{%- set fstep.first = dict(messages[0], content=fstep.text) -%}
  {%- else -%}{%- set fstep.first = {"role": messages[0].role, "content": fstep.text} -%}{%- endif -%}
  {%- set messages = [fstep.first] + messages[1:] -%}
"""

PARTS_PREAMBLE = """\
  {%- if dict is defined -%}{%- set copy = dict(message, content=parts) -%}{%- else -%}
    {%- set copy = namespace(role=message.role, content=parts) -%}
    {%- if message.name -%}{%- set copy.name = message.name -%}{%- endif -%}
    {%- if message.tool_calls -%}{%- set copy.tool_calls = message.tool_calls -%}{%- endif -%}
    {%- if message.tool_call_id -%}{%- set copy.tool_call_id = message.tool_call_id -%}{%- endif -%}
    {%- if message.reasoning_content -%}{%- set copy.reasoning_content = message.reasoning_content -%}{%- endif -%}
  {%- endif -%}
  {%- set fstep.messages = fstep.messages + [copy] -%}
"""

_DEFINITIONS = """
{%- if tools -%}
  {%- set fstep = namespace(text="You may call these tools:\\n<tools>\\n") -%}
  {%- for tool in tools -%}{%- set fstep.text = fstep.text ~ (tool | tojson) ~ "\\n" -%}{%- endfor -%}
  {%- set fstep.text = fstep.text ~ "</tools>" -%}
  {%- if messages[0].role == "system" -%}
    {%- set fstep.text = messages[0].content ~ "\\n\\n" ~ fstep.text -%}
  {%- else -%}
    {%- set fstep.text = fstep.text ~ "\\n\\n" ~ messages[0].content -%}
  {%- endif -%}
<first>
  {%- set tools = none -%}
{%- endif -%}
""".replace("<first>\n", FIRST_PREAMBLE)

_CALLS = """
{%- set fstep = namespace(messages=[], text="") -%}
{%- for message in messages -%}
  {%- if message.tool_calls -%}
    {%- set fstep.text = message.content or "" -%}
    {%- for call in message.tool_calls -%}
      {%- set body = {"name": call.function.name, "arguments": call.function.arguments} | tojson -%}
      {%- set fstep.text = fstep.text ~ ("\\n" if fstep.text else "") ~ "<tool_call>" ~ body ~ "</tool_call>" -%}
    {%- endfor -%}
    {%- set fstep.messages = fstep.messages + [{"role": "assistant", "content": fstep.text}] -%}
  {%- elif message.role == "tool" -%}
    {%- set fstep.text = "<tool_response>" ~ message.content ~ "</tool_response>" -%}
    {%- if not loop.first and loop.previtem.role == "tool" -%}
      {%- set fstep.text = fstep.messages[-1].content ~ "\\n" ~ fstep.text -%}
      {%- set fstep.messages = fstep.messages[:-1] -%}
    {%- endif -%}
    {%- set fstep.messages = fstep.messages + [{"role": "user", "content": fstep.text}] -%}
  {%- else -%}
    {%- set fstep.messages = fstep.messages + [message] -%}
  {%- endif -%}
{%- endfor -%}
{%- set messages = fstep.messages -%}
"""

# For a template that takes content only as a list of typed parts.
_PARTS = """
{%- set fstep = namespace(messages=[]) -%}
{%- for message in messages -%}
  {%- set parts = [{"type": "text", "text": message.content}] if message.content is string else message.content -%}
<with parts>
{%- endfor -%}
{%- set messages = fstep.messages -%}
""".replace("<with parts>\n", PARTS_PREAMBLE)

DATE = "strftime_now"
"""The function by which a template writes today's date. As a template option, it is the date to write instead."""
STAND_IN = "Zq7Reply"
GIVE_ONE = "give one with model.chat_template (a Jinja file, the template's text, or another model's name)"
# Markers are kept whole, so that "<think>" and "</think>" do not seem to share a "<".
MARKER = re.compile(r"<[^<>\n]{1,40}>|\[/?[A-Z_]{1,40}\]")
THINK_BLOCKS = ("<think>\n", "\n</think>\n\n"), ("[THINK]", "[/THINK]")

Tools = list[dict[str, Any]] | None

_ASK: Message = {"role": "user", "content": "Zq7Ask"}
REPLY: Message = {"role": "assistant", "content": STAND_IN}
_FUNCTION = {"name": "zq7_tool", "arguments": {"key": "Zq7Value"}}
_TOOL_CALLS = [{"id": "a1b2c3d4e", "type": "function", "function": _FUNCTION}]
_CALL: Message = {"role": "assistant", "content": "", "tool_calls": _TOOL_CALLS}
_RESULT: Message = {"role": "tool", "tool_call_id": "a1b2c3d4e", "name": "zq7_tool", "content": "Zq7Result"}
_PROPERTIES = {"key": {"type": "string", "description": "A key."}}
_SCHEMA = {"type": "object", "properties": _PROPERTIES, "required": ["key"]}
_TOOLS = [{"type": "function", "function": {"name": "zq7_tool", "description": "Zq7Purpose", "parameters": _SCHEMA}}]
EXCHANGES = [_ASK, REPLY], [_ASK, _CALL]
"""The two ways in which a turn can end."""
_DIRECTIVE = re.compile(r"(?<!\{)%-?[a-zA-Z]")
_RESERVED = {"messages", "conversation", "tools", "chat_template", "tokenize", "add_generation_prompt"}


class Dialect(NamedTuple):
    """A template's text, and how it wants to be given a tool call."""

    text: str
    json_arguments: bool = False
    null_content: bool = False
    as_text: bool = False
    """Whether a preamble writes some part of the tools."""


class Shape(NamedTuple):
    """The text around a reply."""

    prefill: str
    """The end of the generation prompt, where a finished turn does not have it."""
    opening: str
    """What a finished turn has between the generation prompt and the reply."""
    closing: str
    """From the reply to the end of its terminator. Empty where the template has no terminator."""
    trailer: str
    """What follows the last turn's terminator, and is never generated."""


class Template:
    """Renders messages with a tokenizer's chat template, and knows what that writes around a reply."""

    def __init__(self, tokenizer: Tokenizer, options: Mapping[str, Any]) -> None:
        if not tokenizer.source.chat_template:
            raise InputError(f"The rows are conversations, and the model has no chat template: {GIVE_ONE}.")
        if reserved := _RESERVED.intersection(options):
            raise InputError(f"data.template_options cannot set {min(reserved)}: fstep sets it. Remove it.")
        self.tokenizer = tokenizer
        self.options = template_variables(options)
        self.day = _day(options[DATE]) if DATE in options else None
        self.written: set[tuple[str, bool, bool]] = set()
        """The messages that it has been seen to write, by role, by whether they lead, and by dialect."""
        self._direct_for: Dialect | None = None
        self._words = set(re.findall(r"\w+", str(tokenizer.source.chat_template)))
        text = tokenizer.source.get_chat_template()
        for name in options:
            if name != DATE and not self.mentions(name):  # a model's template for pictures may write no date
                raise _unused_option(name)
        self._needs_parts = not self._writes(Dialect(text), [_ASK, REPLY], None, _ASK["content"], STAND_IN)
        self.plain = Dialect(with_preamble(text, parts=self._needs_parts))
        try:
            if self._needs_parts and not self._writes(self.plain, [_ASK, REPLY], None, _ASK["content"], STAND_IN):
                self.render(Dialect(text), [_ASK, REPLY])
                raise RowError("it leaves out their text")
            self.shape = self._shape()
            self.dated = bool(self.day and str(self.day.year) in self.render(self.plain, [_ASK]))
            self._try_direct()
        except RowError as error:
            message = f"The chat template cannot write a question and its answer ({error}): {GIVE_ONE}."
            raise InputError(message) from None

    def render(
        self,
        dialect: Dialect,
        messages: list[Message],
        tools: Tools = None,
        options: Mapping[str, Any] = {},
        prompt: bool = False,
    ) -> str:
        if dialect.json_arguments or dialect.null_content:
            messages = [_in_dialect(message, dialect) if "tool_calls" in message else message for message in messages]
        if dialect is not self._direct_for and not dialect.as_text and "tool_responses" in self._words:
            messages = _with_responses(messages)
        try:
            if dialect is self._direct_for and not (tools or options) and max(map(len, messages)) == 2:
                return self._direct(messages, prompt)
            text: str = self.tokenizer.source.apply_chat_template(
                messages,
                tools=tools,
                chat_template=_on_day(dialect.text, self.day),
                add_generation_prompt=prompt,
                tokenize=False,
                **{**self.options, **options},
            )
        except jinja2.TemplateSyntaxError as error:
            raise InputError(f"The chat template is not valid Jinja, at its line {error.lineno}: {error}") from None
        except Exception as error:  # a template is a program, and can fail in any way
            raise RowError("the chat template rejects the row", brief(str(error), 300)) from None
        return text

    def mentions(self, name: object) -> bool:
        """Whether it might read a variable or a key of this name."""
        return self._words.issuperset(re.findall(r"\w+", str(name)))

    def _try_direct(self) -> None:
        """Set up rendering without `apply_chat_template`, for messages that are just a role and a text.

        Most of its time goes to copying its input, which those do not need. The shortcut rests on a private function,
        so it is taken only where that exists and gives the same text.
        """
        with contextlib.suppress(Exception):
            compile_template = internals.optional("transformers.utils.chat_template_utils:_compile_jinja_template")
            text = _on_day(self.plain.text, self.day)
            compiled = _caching_sandbox(compile_template(text).environment).from_string(text)
            specials = {name: str(token) for name, token in self.tokenizer.source.special_tokens_map.items()}
            fixed = {**compiled.globals, "tools": None, "documents": None, **specials, **self.options}
            compiled.globals = {}  # they are in `fixed`, and every render would list them again

            def direct(messages: list[Message], prompt: bool) -> str:
                variables = {**fixed, "messages": messages, "add_generation_prompt": prompt}
                return "".join(compiled.root_render_func(compiled.new_context(variables, shared=True)))

            trials = ([_ASK], True), ([_ASK, REPLY], False)
            if all(direct(turns, prompt) == self.render(self.plain, turns, prompt=prompt) for turns, prompt in trials):
                self._direct = direct
                self._direct_for = self.plain

    def _writes(self, dialect: Dialect, messages: list[Message], tools: Tools, *parts: str) -> bool:
        """Whether the text of these messages has all of `parts`."""
        try:
            text = self.render(dialect, messages, tools)
        except RowError:
            return False
        # Python's own spelling of a dict, or escaped quotes, mean that the arguments were wanted in the other form.
        return all(part in text for part in parts) and "{'key': 'Zq7" not in text and '\\"Zq7Value' not in text

    def shared(self, first: str, second: str) -> int:
        """The length of the start that two texts share, short of a marker that only begins alike."""
        end = shared_length(first, second)
        markers = (marker for text in (first, second) for marker in MARKER.finditer(text, max(end - 42, 0), end + 42))
        return min((marker.start() for marker in markers if marker.start() < end < marker.end()), default=end)

    def _shape(self) -> Shape:
        prompt = self.render(self.plain, [_ASK], prompt=True)
        whole = self.render(self.plain, [_ASK, REPLY])
        before, _, tail = whole.rpartition(STAND_IN)
        header, written = (text.rpartition(_ASK["content"])[2] for text in (prompt, before))
        start = self.shared(header, written)
        closing = tail
        if header.strip() and tail.endswith(header) and (marker := MARKER.search(tail)):
            closing = tail[: marker.end()]  # the template opens a next turn even when it is not asked to
        elif (between_turns := tail[: self.shared(tail, self._between([_ASK, REPLY, _ASK]))]).strip():
            closing = between_turns  # the rest ends the document, not the turn
        closing = closing.rstrip()
        return Shape(header[start:], written[start:], closing, tail[len(closing) :])

    def _between(self, messages: list[Message], dialect: Dialect | None = None) -> str:
        """What the template writes after the last turn but one, once the last is there."""
        dialect = dialect or self.plain
        try:
            ended = self.render(dialect, messages[:-1])
            continued = self.render(dialect, messages)
        except RowError:
            return ""
        if messages[-2] is REPLY:
            return continued.rpartition(STAND_IN)[2]
        return continued[len(ended.rstrip()) :] if continued.startswith(ended.rstrip()) else ""

    @cached_property
    def stops(self) -> tuple[str, str]:
        """For a template with no terminator, what ends a reply and what ends a call: the next role's token, or EOS."""
        stops = []
        for following in self._between([_ASK, REPLY, _ASK]), self._between([_ASK, _CALL, _RESULT], self.for_tools):
            marker = MARKER.match(following)
            if marker and marker[0] in self.tokenizer.added and marker[0] != self.tokenizer.source.bos_token:
                stops.append(marker[0])
            else:
                stops.append(self.tokenizer.source.convert_ids_to_tokens(self.tokenizer.eos))
        return stops[0], stops[1]

    @cached_property
    def reasoning_key(self) -> str | None:
        """The key of a message from which it writes reasoning, at least beside a tool call."""
        for key in filter(self.mentions, REASONING_KEYS):
            for dialect, turn, tools in (self.plain, REPLY, None), (self.for_tools, _CALL, _TOOLS):
                if self._writes(dialect, [_ASK, {**turn, key: "Zq7Thought"}], tools, "Zq7Thought"):
                    return key
        return None

    @cached_property
    def think_block(self) -> tuple[str, str] | None:
        """What goes around reasoning inside a reply, where the template knows of such a block."""
        return next((block for block in THINK_BLOCKS if block[1].strip() in self.plain.text), None)

    @cached_property
    def for_tools(self) -> Dialect:
        """The way to give this template tools, with a preamble for whatever it would leave out."""
        text = self.tokenizer.source.get_chat_template(tools=_TOOLS)
        for calls, definitions, null_content, json_arguments in itertools.product((False, True), repeat=4):
            extended = with_preamble(text, definitions=definitions, calls=calls, parts=self._needs_parts)
            dialect = Dialect(extended, json_arguments, null_content, as_text=calls or definitions)
            if not self._writes(dialect, [_ASK, _CALL], _TOOLS, "Zq7Purpose", "Zq7Value"):
                continue
            if self._writes(dialect, [_ASK, _CALL, _RESULT, REPLY], _TOOLS, "Zq7Value", "Zq7Result", STAND_IN):
                return dialect
        return Dialect(with_preamble(text, definitions=True, calls=True, parts=self._needs_parts), as_text=True)


def with_date(config: DataConfig, tokenizer: Any) -> DataConfig:
    """The config with today's date among its template options, if the template writes a date and none is given."""
    template = tokenizer.chat_template
    if not template and (processor := Processor.of(tokenizer)):
        with contextlib.suppress(InputError):
            template = processor.source.chat_template
    if DATE in str(template):
        return replace(config, template_options={DATE: date.today().isoformat(), **config.template_options})
    if DATE in config.template_options:
        raise _unused_option(DATE)
    return config


def template_variables(options: Mapping[str, Any]) -> dict[str, Any]:
    """`data.template_options` as `apply_chat_template` takes them."""
    return {name: value for name, value in options.items() if name != DATE}


def _day(given: object) -> date:
    try:
        return date.fromisoformat(str(given))
    except ValueError:
        advice = 'Give a date such as "2026-05-01".'
        raise InputError(f"data.template_options.{DATE} cannot be {brief(given)}. {advice}") from None


@lru_cache(32)
def _on_day(template: str, day: date | None) -> str:
    """`template` with its clock stopped on `day`. That takes a macro, since transformers passes no function on."""
    if day is None:
        return template
    directives = sorted(set(_DIRECTIVE.findall(template)))
    filters = "".join(f' | replace("{directive}", {json.dumps(day.strftime(directive))})' for directive in directives)
    return f"{{% macro {DATE}(format) %}}{{{{ format{filters} }}}}{{% endmacro %}}\n{template}"


def _unused_option(name: str) -> InputError:
    return InputError(f"data.template_options.{name} does not appear in the chat template. Remove it.")


def with_preamble(template: str, *, definitions: bool = False, calls: bool = False, parts: bool = False) -> str:
    """`template`, made to write tool definitions or calls and results as text, or to take strings as parts."""
    steps = itertools.compress((_DEFINITIONS, _CALLS, _PARTS), (definitions, calls, parts))
    preamble = "".join(map(str.strip, steps))
    # The last tag must not swallow white space that the template begins with.
    return preamble.removesuffix("-%}") + "%}\n" + template if preamble else template


def _caching_sandbox(sandbox: Any) -> Any:
    """A copy of a Jinja sandbox, which judges an attribute of a type once and not at every use."""
    verdicts: dict[tuple[type, str], bool] = {}

    def is_safe_attribute(owner: object, name: str, value: object) -> bool:
        if (case := (type(owner), name)) not in verdicts:
            verdicts[case] = sandbox.is_safe_attribute(owner, name, value)
        return verdicts[case]

    copy = sandbox.overlay()
    copy.is_safe_attribute = is_safe_attribute
    return copy


def _with_responses(messages: list[Message]) -> list[Message]:
    """Put results that came in `tool_responses` back there, for a template that writes those in its own way."""
    joined: list[Message] = []
    for message in messages:
        if RESPONSE not in message or not joined or "tool_calls" not in joined[-1]:
            joined.append(message)
            continue
        response = {key: value for key, value in message.items() if key not in ("role", "content")}
        response["response"] = message["content"]
        if message[RESPONSE] and message["content"] != STAND_IN:
            response["response"] = json.loads(message["content"] or "[]")  # an empty list has no text
        joined[-1] = {**joined[-1], "tool_responses": [*joined[-1].get("tool_responses", ()), response]}
    return joined


def _in_dialect(message: Message, dialect: Dialect) -> Message:
    calls = []
    for call in message["tool_calls"]:
        if dialect.json_arguments:
            arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False, default=str)
            call = {**call, "function": {**call["function"], "arguments": arguments}}
        calls.append(call)
    return {**message, "tool_calls": calls, "content": message["content"] or (None if dialect.null_content else "")}
