"""The ways in which models write a tool call. The text is only ever parsed: nothing in it is executed."""

import ast
import re
import warnings
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import attrs
import msgspec

from fstep.data.read.rows import RowError, check_depth

Definitions = list[dict[str, Any]]

# The parsers of JSON and Python fail in all these ways.
_TOO_DEEP = RecursionError, MemoryError, RowError
_UNREADABLE = ValueError, SyntaxError, TypeError, LookupError, OverflowError, *_TOO_DEEP
# Each may cost a search to the turn's end, and a model that loops can begin thousands.
_MOST_MALFORMED = 8
_BAR = "\uff5c"
_HARMONY = r"(?:<\|start\|>assistant)?(?:<\|channel\|>\w+)? ?to="


class Call(NamedTuple):
    name: str
    arguments: dict[str, Any]
    problem: str | None = None
    """Why it could not be read. `arguments` then holds its text."""


Parse = Callable[[str, Definitions], tuple[str, list[Call]]]
"""From a turn's text, with its stop token, to what stands before the calls and the calls."""


def _malformed(text: str, error: BaseException) -> Call:
    problem = error.msg if isinstance(error, SyntaxError) else str(error).partition("\n")[0]
    return Call("invalid_call", {"text": text}, "it is nested too deeply" if isinstance(error, _TOO_DEEP) else problem)


def _checked(name: object, arguments: object) -> Call:
    """The call, if it has a name and its arguments are an object that JSON can hold."""
    arguments = msgspec.json.decode(arguments if isinstance(arguments, str) else msgspec.json.encode(arguments))
    if not (name and isinstance(name, str) and isinstance(arguments, dict)):
        raise ValueError("it needs a name, and an object of arguments")
    check_depth(arguments)
    return Call(name, arguments)


@attrs.frozen
class CallFormat:
    """A `Parse` made of two patterns, and a function that reads the calls in what they match."""

    opening: str
    """A pattern for what begins a call. Wherever it is found, the model has tried to make one."""
    rest: str
    """A pattern for what follows, with the group `body` and perhaps `name`."""
    read: Callable[[Mapping[str, str], Definitions], list[Call]]

    def __call__(self, text: str, tools: Definitions) -> tuple[str, list[Call]]:
        calls: list[Call] = []
        end = faults = 0
        rest = re.compile(self.rest, re.DOTALL)
        openings = list(re.finditer(self.opening, text))
        for opening in openings:
            if opening.start() < end:  # it is quoted in the call before
                continue
            try:
                if not (match := rest.match(text, opening.end())):
                    raise ValueError("it is not complete")
                calls += self.read(match.groupdict(), tools)
                end = match.end()
            except _UNREADABLE as error:
                calls.append(_malformed(match["body"] if match else text[opening.end() :], error))
                faults += 1
                if faults == _MOST_MALFORMED:
                    break
        return text[: openings[0].start()] if openings else text, calls


def _objects(parts: Mapping[str, str], _: Definitions) -> list[Call]:
    """JSON that holds the name too, of one call or of a list of them."""
    body = msgspec.json.decode(parts["body"])
    calls = []
    for call in body if isinstance(body, list) and body else [body]:
        call = call if isinstance(call, dict) else {}
        arguments: Any = next((call[key] for key in ("arguments", "parameters", "args") if key in call), {})
        calls.append(_checked(call.get("name"), arguments))
    return calls


def _arguments(parts: Mapping[str, str], _: Definitions) -> list[Call]:
    return [_checked(parts["name"], parts["body"])]


def _gemma(parts: Mapping[str, str], _: Definitions) -> list[Call]:
    """JSON with bare keys, and with strings between two special tokens."""
    pieces = parts["body"].split('<|"|>')
    pieces[1::2] = (msgspec.json.encode(text).decode() for text in pieces[1::2])
    pieces[::2] = (
        re.sub(r"([{,])\s*([\w.-]+)\s*:", r'\1"\2":', text).replace(":None", ":null") for text in pieces[::2]
    )
    return [_checked(parts["name"], "".join(pieces))]


class _JsonConstants(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.AST:
        constants = {"true": True, "false": False, "null": None}
        return ast.Constant(constants[node.id]) if node.id in constants else node


def _literal(node: ast.AST) -> Any:
    try:
        return ast.literal_eval(_JsonConstants().visit(node))
    except ValueError:  # its own message has the node's address, which would differ from run to run
        raise ValueError("an argument is not a literal value") from None


def _syntax(text: str, mode: str) -> Any:
    with warnings.catch_warnings(action="ignore"):  # or the process's filters would decide whether it can be read
        return ast.parse(text.strip(), mode=mode)


def _python(parts: Mapping[str, str], _: Definitions) -> list[Call]:
    """Calls with keywords, in a list or on a line each."""
    calls = []
    for line in _syntax(parts["body"], "exec").body:
        value = line.value if isinstance(line, ast.Expr) else None
        for call in value.elts if isinstance(value, ast.List) else [value]:
            if not isinstance(call, ast.Call) or call.args or not all(keyword.arg for keyword in call.keywords):
                raise ValueError("it is not a call with keyword arguments")
            calls.append(_checked(ast.unparse(call.func), {k.arg: _literal(k.value) for k in call.keywords}))
    return calls or [_checked(None, {})]


def _tagged(pattern: str) -> Callable[[Mapping[str, str], Definitions], list[Call]]:
    """Each argument between tags. Only the tool's definition tells the number 3 from the string."""
    argument = re.compile(rf"\s*{pattern}", re.DOTALL)

    def read(parts: Mapping[str, str], tools: Definitions) -> list[Call]:
        body = parts["body"].strip()
        arguments = {}
        end = 0
        while end < len(body):
            if not (match := argument.match(body, end)):
                raise ValueError("it has text outside its arguments' tags")
            key, text = match.groups()
            arguments[key] = text if _is_string(tools, parts["name"], key) else _typed(text)
            end = match.end()
        return [_checked(parts["name"], arguments)]

    return read


def _is_string(tools: Definitions, tool: str, argument: str) -> bool:
    """Whether a tool's definition says that an argument is a string. A client's schema may be any JSON."""
    schema: Any = next((each["function"] for each in tools if each["function"]["name"] == tool), None)
    for key in ("parameters", "properties", argument, "type"):
        schema = schema.get(key) if isinstance(schema, dict) else None
    return bool(schema == "string")


def _typed(text: str) -> Any:
    for read in msgspec.json.decode, lambda text: _literal(_syntax(text, "eval")):
        try:
            return read(text)
        except _UNREADABLE:
            continue
    return text


FORMATS: dict[str, Parse] = {
    "Hermes, Qwen and fstep's text": CallFormat("<tool_call>", r"(?P<body>.*?)</tool_call>", _objects),
    "Qwen3-Coder": CallFormat(
        "<tool_call>",
        r"\s*<function=(?P<name>[^>\n]+)>(?P<body>.*?)</function>\s*</tool_call>",
        _tagged(r"<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>"),
    ),
    "GLM": CallFormat(
        "<tool_call>",
        r"\s*(?P<name>[^<\s]++)(?P<body>.*?)</tool_call>",
        _tagged(r"<arg_key>([^<]*)</arg_key>\s*<arg_value>(.*?)</arg_value>"),
    ),
    "invoke tags": CallFormat(
        rf"(?:{_HARMONY}[\w.-]+<\|message\|>)?(?:<[^<>/]*(?:calls|tool_call)>\s*)?<[^<>/]*invoke ",
        r'name="(?P<name>[^"]+)">(?P<body>.*?)</[^<>]*invoke>',
        _tagged(r'<[^<>/]*parameter name="([^"]+)"[^<>]*>(.*?)</[^<>]*parameter>'),
    ),
    "DeepSeek": CallFormat(
        f"(?:<{_BAR}tool▁calls▁begin{_BAR}>)?<{_BAR}tool▁call▁begin{_BAR}>(?:function<{_BAR}tool▁sep{_BAR}>(?!\\{{))?",
        f"(?P<name>[^<\\s]+)(?:<{_BAR}tool▁sep{_BAR}>|\n```json\n)(?P<body>.*?)(?:\n```)?<{_BAR}tool▁call▁end{_BAR}>",
        _arguments,
    ),
    "Gemma": CallFormat(r"<\|tool_call>", r"call:(?P<name>[^{\s<]++)(?P<body>.*?)<tool_call\|>", _gemma),
    "Harmony": CallFormat(
        _HARMONY + r"functions\.", r"(?P<name>[\w.-]++)(?>.*?<\|message\|>)(?P<body>.*)<\|call\|>", _arguments
    ),
    "Mistral": CallFormat(
        r"\[TOOL_CALLS\]",
        r"(?P<name>[^\[\s]+)(?:\[CALL_ID\]\w+)?\[ARGS\](?P<body>.*?)(?=\[TOOL_CALLS\]|</s>)",
        _arguments,
    ),
    "Mistral's list": CallFormat(r"\[TOOL_CALLS\]", r"(?P<body>.*)</s>", _objects),
    "Python": CallFormat(
        r"<\|tool_call_start\|>|<function_calls>", r"(?P<body>.*?)(?:<\|tool_call_end\|>|</function_calls>)", _python
    ),
    "Inkling": CallFormat(
        r"(?:(?:^|<\|message_model\|>)[\w.-]+)?<\|content_invoke_tool_json\|>",
        r"(?P<body>.*?)<\|end_message\|>",
        _objects,
    ),
    "Llama 3": CallFormat(
        r'^\s*(?:<\|python_tag\|>|(?=\{\s*"(?:name|type)"))', r"(?P<body>.*)<\|eo[mt]_id\|>", _objects
    ),
}


def parsers(tokenizer: Any) -> list[Parse]:
    """The formats to try for a model. Its tokenizer's own comes first."""
    has_parser = getattr(tokenizer, "response_template", None)
    return [of_tokenizer(tokenizer), *FORMATS.values()] if has_parser else list(FORMATS.values())


def of_tokenizer(tokenizer: Any) -> Parse:
    """transformers' own parsing, by the tokenizer's `response_template`."""

    def parse(text: str, tools: Definitions) -> tuple[str, list[Call]]:
        try:
            message = tokenizer.parse_response(text, prefix="", tools=tools)
            functions = [call.get("function", call) for call in message.get("tool_calls") or ()]
            return message.get("content") or "", [_checked(f["name"], f.get("arguments", {})) for f in functions]
        except (*_UNREADABLE, AttributeError) as error:
            return "", [_malformed(text, error)]

    return parse
