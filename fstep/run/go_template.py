"""Translating a chat template into Go's template language, which is what Ollama reads.

No Jinja is parsed. The template writes some conversations of stand-ins, and the text between two neighbours is noted
under their kinds, such as "user" and "assistant". If every conversation gives the same text for a pair, those texts are
all that the template does, and the translation looks them up.
"""

import itertools
import json
import re
from contextlib import suppress
from typing import NamedTuple

from fstep.chat.call_formats import Call
from fstep.chat.template import tool_call
from fstep.data.encode.content import Message
from fstep.data.encode.template import Template
from fstep.data.read.rows import RowError

Joints = dict[tuple[str, str], str]
"""The text between two parts of a conversation, by their kinds.

A kind is a message's role, "call" for the name in a tool call, "arguments", "start" or "end".
"""

_CHATS = ("user", "user assistant user assistant user")
_WITH_SYSTEM = ("system user", "system user assistant user assistant user")
_WITH_CALLS = (
    "user call tool",
    "system user call call tool tool assistant user assistant call tool call tool",
)
_UNUSUAL = (
    "assistant user",
    "system assistant user",
    "user system user",
    "user assistant system user",
)
"""Orders that many templates refuse. The translation has those that fit the rest."""
_UNUSUAL_WITH_CALLS = ("user call user", "user call tool user")
_STAND_IN = 'Zq7 "{}"\n<é>.'  # a template that escapes its messages does not write this as it is
_DEFINITIONS = "\0"
"""Stands in a joint for the tools' definitions."""
_CHANGED_TEXTS = {
    "white space around a message": f" {_STAND_IN}\n",
    "reasoning in an earlier answer": f"<think>\nZq7\n</think>\n\n{_STAND_IN}",
}

# Ollama's own `json` writes no spaces and escapes "<". These write what Jinja's `tojson` does in transformers.
_JSON_WRITERS = r"""
{{- define "json" }}
  {{- $type := printf "%T" . }}
  {{- $comma := "" }}
  {{- if eq $type "string" }}{{ printf "%q" . }}
  {{- else if eq $type "[]interface {}" "[]string" }}[
    {{- range . }}{{ $comma }}{{ template "json" . }}{{ $comma = ", " }}{{ end }}]
  {{- else if eq $type "map[string]interface {}" "template.templateArgs" }}{{ "{" }}
    {{- range $key, $value := . }}{{ $comma }}{{ printf "%q" $key }}: {{ template "json" $value }}{{ $comma = ", " }}
    {{- end }}}
  {{- else }}{{ json . }}
  {{- end }}
{{- end }}
{{- define "property" }}{{ "{" }}
  {{- $comma := "" }}
  {{- with .Type }}"type": {{ if eq (len .) 1 }}{{ json . }}{{ else }}[
    {{- range $i, $type := . }}{{ if $i }}, {{ end }}{{ json $type }}{{ end }}]{{ end }}{{ $comma = ", " }}{{ end }}
  {{- with .AnyOf }}{{ $comma }}"anyOf": [
    {{- range $i, $one := . }}{{ if $i }}, {{ end }}{{ template "property" $one }}{{ end }}]{{ $comma = ", " }}{{ end }}
  {{- with .Items }}{{ $comma }}"items": {{ template "json" . }}{{ $comma = ", " }}{{ end }}
  {{- with .Enum }}{{ $comma }}"enum": {{ template "json" . }}{{ $comma = ", " }}{{ end }}
  {{- with .Properties }}{{ $comma }}"properties": {{ template "properties" .ToMap }}{{ $comma = ", " }}{{ end }}
  {{- with .Required }}{{ $comma }}"required": {{ template "json" . }}{{ $comma = ", " }}{{ end }}
  {{- with .Description }}{{ $comma }}"description": {{ printf "%q" . }}{{ end }}}
{{- end }}
{{- define "properties" }}{{ "{" }}
  {{- $comma := "" }}
  {{- range $name, $value := . }}{{ $comma }}{{ printf "%q" $name }}: {{ template "property" $value }}
    {{- $comma = ", " }}
  {{- end }}}
{{- end }}
{{- define "tool" }}
  {{- with .Function }}{"type": "function", "function": {"name": {{ printf "%q" .Name }}
    {{- with .Description }}, "description": {{ printf "%q" . }}{{ end }}
    {{- with .Parameters }}, "parameters": {"type": "object", "properties": {{ template "properties" .Properties }}
      {{- with .Required }}, "required": {{ template "json" . }}{{ end }}}
    {{- end }}}}
  {{- end }}
{{- end }}"""


class UntranslatableError(Exception):
    """Says why no template of Ollama's prompts as this one does."""


class Translation(NamedTuple):
    text: str
    differences: list[str]
    """Sentences on where it does not prompt as the chat template does."""


class _ToolUse(NamedTuple):
    """How a template writes conversations that have tools."""

    joints: Joints
    separator: str
    """What lies between two definitions."""
    tag: str
    """What an answer writes before a call."""


def translate(template: Template, bos: str) -> Translation:
    """Translate a chat template. `bos` is what the tokenizer, and so Ollama, puts before every prompt."""
    probe = _Probe(template, bos)
    plain = probe.plain_joints()
    differences = [
        f"The chat template changes {what}, and Ollama leaves it as it is."
        for what, text in _CHANGED_TEXTS.items()
        if not probe.writes_as_given(text)
    ]
    tools = None
    if not template.for_tools.as_text:  # else it writes no tools, and so none were trained
        try:
            tools = probe.tool_use()
            differences.append("Ollama sorts a tool's parameters by name, and drops the keys that it does not know.")
        except UntranslatableError:
            differences.append("It takes no tools, since Ollama cannot write them as the chat template does.")
    return Translation(_program(plain, tools), differences)


class _Probe:
    """Finds a template's joints, by having it write conversations."""

    def __init__(self, template: Template, bos: str) -> None:
        self._template = template
        self._bos = bos

    def plain_joints(self) -> Joints:
        joints: Joints = {}
        try:
            for kinds in _CHATS:
                joints = self._extended(joints, kinds)
        except RowError:
            raise UntranslatableError("the chat template refuses a conversation of several turns") from None
        with suppress(RowError):  # some take no system message
            for kinds in _WITH_SYSTEM:
                joints = self._extended(joints, kinds)
        return self._with_unusual(joints, _UNUSUAL)

    def tool_use(self) -> _ToolUse:
        joints: Joints = {}
        try:
            first, second = (re.escape(_json(_tool(number))) for number in range(2))
            text = self._render(_conversation("user")[0], tools=2)
            if not (between := re.search(f"{first}(.*){second}", text, re.DOTALL)):
                raise UntranslatableError("its tools are not plain JSON")
            separator = between[1]
            for kinds, tools in itertools.product((*_CHATS, *_WITH_SYSTEM, *_WITH_CALLS), (1, 3)):
                joints = self._extended(joints, kinds, tools, separator)
        except RowError:
            raise UntranslatableError("it refuses some use of tools") from None
        joints = self._with_unusual(joints, (*_UNUSUAL, *_UNUSUAL_WITH_CALLS), 1, separator)
        prompt = joints["user", "end"]
        calling = joints["user", "call"]
        tag = calling[self._template.shared(prompt, calling) :].partition("{")[0].strip()
        if not re.fullmatch(r'[^"\x00-\x1f]*', tag):  # it is written unquoted
            raise UntranslatableError("Ollama cannot find its calls")
        return _ToolUse(joints, separator, tag)

    def writes_as_given(self, text: str) -> bool:
        """Whether messages with this text reach the model unchanged."""
        messages, parts = _conversation("user assistant user", text)
        with suppress(RowError):
            written = self._render(messages, tools=0)
            return all(stand_in in written for _, stand_in in parts)
        return False

    def _with_unusual(self, joints: Joints, orders: tuple[str, ...], tools: int = 0, separator: str = "") -> Joints:
        for kinds in orders:
            with suppress(RowError, UntranslatableError):
                joints = self._extended(joints, kinds, tools, separator)
        # Ollama cuts a long conversation from the front, wherever it fits. An empty question then opens what is left.
        for opening, kind in itertools.product(("start", "system"), ("assistant", "call", "tool")):
            way = [opening, "user", "call", "arguments", "tool"] if kind == "tool" else [opening, "user", kind]
            if all(pair in joints for pair in itertools.pairwise(way)):
                joints.setdefault((opening, kind), "".join(joints[pair] for pair in itertools.pairwise(way)))
        return joints

    def _extended(self, known: Joints, kinds: str, tools: int = 0, separator: str = "") -> Joints:
        """Add the joints of one conversation, which has so many `tools`."""
        messages, parts = _conversation(kinds)
        rest = self._render(messages, tools)
        if not rest.startswith(self._bos):
            raise UntranslatableError(f"Ollama begins a prompt with {self._bos}, and the chat template does not")
        rest = rest.removeprefix(self._bos)
        if tools:
            rest = rest.replace(separator.join(_json(_tool(number)) for number in range(tools)), _DEFINITIONS)
        texts = []
        for _, stand_in in parts:
            text, found, rest = rest.partition(stand_in)
            if not found:
                raise UntranslatableError("the chat template moves, changes or leaves out a message")
            texts.append(text)
        joints = dict(known)
        pairs = itertools.pairwise(["start", *(kind for kind, _ in parts), "end"])
        for pair, text in zip(pairs, [*texts, rest], strict=True):
            if joints.setdefault(pair, text) != text or "Zq7" in text:
                raise UntranslatableError("what the chat template writes around a message depends on its place")
        return joints

    def _render(self, messages: list[Message], tools: int) -> str:
        dialect = self._template.for_tools if tools else self._template.plain
        return self._template.render(dialect, messages, [_tool(number) for number in range(tools)] or None, prompt=True)


def _conversation(kinds: str, text: str = _STAND_IN) -> tuple[list[Message], list[tuple[str, str]]]:
    """Make messages of these kinds. Also returns the kind and the text of each part that a template must write."""
    messages: list[Message] = []
    parts = []
    unanswered = []
    for number, kind in enumerate(kinds.split()):
        if kind == "call":
            call = tool_call(Call(f"Zq7_call_{number}", {"a": f"Zq7 {number}", "b": [number, True]}), number)
            if messages[-1]["role"] != "assistant":
                messages.append({"role": "assistant", "content": ""})
            messages[-1].setdefault("tool_calls", []).append(call)
            unanswered.append(call)
            parts += [("call", call["function"]["name"]), ("arguments", _json(call["function"]["arguments"]))]
            continue
        messages.append({"role": kind, "content": text.format(number)})
        parts.append((kind, text.format(number)))
        if kind == "tool":
            call = unanswered.pop(0)
            messages[-1] |= {"tool_call_id": call["id"], "name": call["function"]["name"]}
    return messages, parts


def _tool(number: int) -> dict[str, object]:
    parameters = {"type": "object", "properties": {"a": {"type": "string", "description": "Zq7"}}, "required": ["a"]}
    return {"type": "function", "function": {"name": f"Zq7_{number}", "description": "Zq7", "parameters": parameters}}


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def _program(plain: Joints, tools: _ToolUse | None) -> str:
    """Write the Go template that puts these joints between the messages."""
    code = {pair: _quoted(text) for pair, text in plain.items()}
    for pair, text in (tools.joints if tools else {}).items():
        with_tools = '{{ template "tools" $.Tools }}'.join(map(_quoted, text.split(_DEFINITIONS)))
        if code.setdefault(pair, with_tools) != with_tools:
            code[pair] = "{{ if $.Tools }}" + with_tools + "{{ else }}" + code[pair] + "{{ end }}"

    def lookup(kind: str, kinds: tuple[str, ...], otherwise: str) -> list[str]:
        """The lines that write the joint between `$last` and the Go expression `kind`, which is one of `kinds`."""
        lines = ["{{- $pair := print $last " + _literal(" ") + " " + kind + " }}"]
        for index, pair in enumerate(pair for pair in code if pair[1] in kinds):
            keyword = "else if" if index else "if"
            lines.append("{{- " + f"{keyword} eq $pair {_literal(' '.join(pair))}" + " }}" + code[pair])
        return [*lines, "{{- else }}" + otherwise, "{{- end }}"]

    # Go's templates cannot raise an error. Calling a string makes one that quotes it.
    refusal = '{{ call "The chat template does not take these roles in this order." }}'
    message = [*lookup(".Role", ("system", "user", "assistant", "tool"), refusal), "{{- .Content }}{{ $last = .Role }}"]
    head = []
    if tools:
        arguments = '{{ template "json" .Function.Arguments }}{{ $last = "arguments" }}'
        call = [*lookup('"call"', ("call",), refusal), "{{- .Function.Name }}" + code["call", "arguments"] + arguments]
        message = [*_block("if or .Content (not .ToolCalls)", message), *_block("range .ToolCalls", call)]
        definition = "{{- if $i }}" + _quoted(tools.separator) + '{{ end }}{{ template "tool" $tool }}'
        head = [
            "{{- /* This is never written. Ollama reads from it how a call begins. */}}",
            "{{- if and false .ToolCalls }}" + tools.tag + "{{ end }}",
            *_JSON_WRITERS.strip().splitlines(),
            *_block('define "tools"', _block("range $i, $tool := .", [definition])),
        ]
    ending = lookup('"end"', ("end",), "")  # nothing follows an answer, which the model goes on with
    return "\n".join([*head, '{{- $last := "start" }}', *_block("range .Messages", message), *ending])


def _block(action: str, lines: list[str]) -> list[str]:
    return ["{{- " + action + " }}", *(f"  {line}" for line in lines), "{{- end }}"]


def _quoted(text: str) -> str:
    """The action that writes `text`."""
    return "{{ " + _literal(text) + " }}" if text else ""


def _literal(text: str) -> str:
    """Write a Go string, in printable ASCII: a Modelfile loses the characters that Go takes as unprintable."""
    escaped = json.dumps(text, ensure_ascii=False)
    return re.sub(r"[^ -~]", lambda match: f"\\U{ord(match[0]):08x}", escaped)
