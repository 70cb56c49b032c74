"""Read the commands of a shell script, without running any of it.

It knows quotes, comments, continued lines, variables and whole-number arithmetic. Anything else stays as it is written.
"""

import ast
import json
import operator
import re
from collections import ChainMap
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from fstep.errors import InputError, brief

MAX_CHARACTERS = 100_000
"""In all the words of a script, with its variables filled in."""
_SUBSTITUTION = r"\$\((?:[^()]|\([^()]*\))*+\)|`[^`]*`"
_SINGLE = r"'[^']*'"
_DOUBLE = r'"(?:\\.|[^"\\])*+"'
_TOKEN = re.compile(
    rf"\\[ \t]*\n|#[^\n]*|(?P<end>[\n;&|])|(?P<word>(?:{_SINGLE}|{_DOUBLE}|{_SUBSTITUTION}|\\\S|\\ (?! *\n)"
    r"""|[^\s;&|'"\\])++)|(?P<unclosed>['"])""",
    re.DOTALL,
)
_EXPANSION = (
    rf"(?P<command>{_SUBSTITUTION})|\$(?P<name>\w+)|\$\{{(?P<braced>\w+)(?::?-(?P<default>[^}}]{{0,999}}+))?\}}"
)
_IN_QUOTES = re.compile(rf"""\\\n|\\(?P<escaped>[$`"\\])|{_EXPANSION}""")
_IN_WORD = re.compile(rf"(?P<single>{_SINGLE})|(?P<double>{_DOUBLE})|\\(?P<escaped>.)|{_EXPANSION}", re.DOTALL)
_ARITHMETIC = re.compile(r"\$\(\((.*)\)\)|\$\(\s*expr (.*)\)|`expr (.*)`")
_OPERATORS = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.floordiv}


class Command(NamedTuple):
    words: list[str]
    variables: Mapping[str, str]
    """The variables that the script has set by then, or sets for this command. The next command may change them."""


def commands(script: str) -> Iterator[Command]:
    """Yield each command, with its quotes removed and its variables filled in."""
    variables: dict[str, str] = {}
    size = 0

    def expanded(word: str, in_force: Mapping[str, str]) -> str:
        nonlocal size
        text = _expand(word, in_force)
        size += len(text)
        _check_size(size)
        return text

    for written in _split(script):
        assigned: dict[str, str] = {}
        in_force = ChainMap(assigned, variables)
        if written[0] == "export":
            del written[0]
        while written and (assignment := re.fullmatch(r"([A-Za-z_]\w*)=(.*)", written[0], re.DOTALL)):
            assigned[assignment[1]] = expanded(assignment[2], in_force)
            del written[0]
        if written:
            yield Command([expanded(word, variables) for word in written], in_force)
        else:
            variables |= assigned


def options(words: list[str]) -> dict[str, Any]:
    """Read `--key value` as argparse does. A key with no value is true, and one with several has a list."""
    values: dict[str, list[str]] = {}
    current: list[str] = []
    for word in words:
        if flag := re.fullmatch(r"--([\w.-]+)(?:=(.*))?", word, re.DOTALL):
            current = [] if flag[2] is None else [flag[2]]
            values[flag[1].replace("-", "_")] = current
        else:
            current.append(word)
    return {key: _value(given) for key, given in values.items()}


def _value(words: list[str]) -> Any:
    if len(words) != 1:
        return words or True
    with suppress(ValueError, RecursionError):
        if words[0].startswith("{"):
            return json.loads(words[0])
    return words[0]


def _split(script: str) -> Iterator[list[str]]:
    """Yield each command's words as they are written, up to any redirection."""
    words: list[str] = []
    is_redirected = False
    for token in _TOKEN.finditer(script + "\n\n"):
        if token["unclosed"]:
            line = script.count("\n", 0, token.start()) + 1
            raise InputError(f"the quote on line {line} is never closed.")
        if token["word"]:
            is_redirected = is_redirected or bool(re.match(r"\d?>", token["word"]))
            if not is_redirected:
                words.append(token["word"])
        elif token["end"]:
            if words and words[0].startswith("--"):
                raise InputError(f"{brief(words[0])} belongs to no command. End the line above it with a backslash.")
            if words:
                yield words
            words = []
            is_redirected = False


def _check_size(characters: int) -> None:
    if characters > MAX_CHARACTERS:
        raise InputError(f"with its variables filled in, it stands for over {MAX_CHARACTERS:,} characters. Shorten it.")


def _expand(word: str, variables: Mapping[str, str], pattern: re.Pattern[str] = _IN_WORD) -> str:
    """Remove a word's quotes, and fill in its variables."""

    def value(match: re.Match[str]) -> str:
        parts = match.groupdict()
        if parts.get("single"):
            return match[0][1:-1]
        if parts.get("double"):
            return _expand(match[0][1:-1], variables, _IN_QUOTES)
        if parts["command"]:
            return _calculate(match[0], variables)
        if name := parts["name"] or parts["braced"]:
            return variables.get(name, match[0] if parts["default"] is None else parts["default"])
        return parts["escaped"] or ""

    pieces = []
    done = size = 0
    for match in pattern.finditer(word):
        pieces += [word[done : match.start()], value(match)]
        done = match.end()
        size += len(pieces[-1])
        _check_size(size)
    return "".join([*pieces, word[done:]])


def _calculate(substitution: str, variables: Mapping[str, str]) -> str:
    """Return the result of `$((...))` or of `$(expr ...)`. Any other substitution is returned as it is."""
    match = _ARITHMETIC.fullmatch(substitution)
    if not match or len(substitution) > 200:
        return substitution
    formula = re.sub(r"""[${}\\'"]""", "", "".join(match.groups("")))
    try:
        return str(_evaluate(ast.parse(formula.strip(), mode="eval").body, variables))
    except (SyntaxError, ValueError, KeyError, ZeroDivisionError):
        return substitution


def _evaluate(node: ast.expr, variables: Mapping[str, str]) -> int:
    if isinstance(node, ast.BinOp):
        operands = _evaluate(node.left, variables), _evaluate(node.right, variables)
        number = int(_OPERATORS[type(node.op)](*operands))
    else:
        number = int(variables[node.id] if isinstance(node, ast.Name) else ast.unparse(node))
    if abs(number) >= 2**63:
        raise ValueError("a shell's numbers have 64 bits")
    return number
