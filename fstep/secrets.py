"""Keeping passwords, keys and access tokens out of whatever is stored or shown."""

import re
from collections.abc import Mapping
from typing import Any

HIDDEN = "<hidden>"

_SERVICES = "api|access|auth|bearer|refresh|session|private|client|secret|hf|hub|huggingface|github|openai|wandb"
_SURE_NAME = re.compile(
    rf"(.*_)?(password|passwd|passphrase|secret|credentials?|auth|authorization|cookie|({_SERVICES})_?(key|token)s?)"
    "|token"
)
# `eos_token` and `answer_key` are no secrets, and `judge_token` is one: here the value decides.
_UNSURE_NAME = re.compile(r"(.*_)?(key|token|sig|signature)")
_OPAQUE = re.compile(r"(?![a-z]+(_[a-z]+\d*)+$)(?=.*(\d|[a-z].*[A-Z]))[\w.+/=%~-]{16,}")

_ISSUED = re.compile(
    r"\b(hf_[A-Za-z0-9]{30,}|sk-(?=[\w-]{0,99}[^\W_]{12})(?=[\w-]{0,99}\d)[\w-]{20,}"
    r"|gh[opsu]_\w{30,}|AKIA[A-Z0-9]{16})"
)
_BEARER = re.compile(r"(?<=\bBearer )[\w.+/=~-]{8,}")
_URL_USER = re.compile(r"(?<=://)[^\s/]{1,999}(?=@)")
_URL_QUERY = re.compile(r"(?P<lead>[?&](?P<name>[\w-]{1,99})=)(?P<value>[^\s&#'\"]+)")
_QUOTED = r"\"[^\"\n]*\"?|'[^'\n]*'?"
_SETTING = re.compile(r"(?<![\w-])(?P<name>[\w-]{1,99})(?P<sign>['\"]? ?[=:] ?| cannot be )")
_VALUE = re.compile(rf"{_QUOTED}|\[[^\]\n]*\]?|\{{[^}}\n]*\}}?|[^\s,}}&]*[^\s,}}&:.]")


def scrub(value: Any) -> Any:
    """A tree of settings, or the text of a message, with `HIDDEN` in place of each secret.

    A secret is known by its name, such as `api_key`, or by its look, such as the password in a URL.
    """
    return _scrub_message(value) if isinstance(value, str) else _scrub_tree(value)


def _is_secret(name: object, value: object) -> bool:
    if value is None or isinstance(value, bool) or value == "":
        return False
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|[- ]", "_", re.split("[./]", str(name))[-1]).lower()
    opaque = isinstance(value, str) and _OPAQUE.fullmatch(value[:200])
    return bool(_SURE_NAME.fullmatch(words) or (opaque and _UNSURE_NAME.fullmatch(words)))


def _scrub_tree(tree: Any) -> Any:
    match tree:
        case Mapping():
            return {key: HIDDEN if _is_secret(key, value) else _scrub_tree(value) for key, value in tree.items()}
        case list():
            return [_scrub_tree(value) for value in tree]
        case tuple():
            return tuple(_scrub_tree(value) for value in tree)
        case str():
            return _scrub_unmistakable(tree)
    return tree


def _scrub_unmistakable(text: str) -> str:
    """Hide only what is a secret by its look, since a setting may be free text such as a template."""
    for pattern in (_URL_USER, _BEARER, _ISSUED):
        text = pattern.sub(HIDDEN, text)
    return _URL_QUERY.sub(lambda m: m["lead"] + HIDDEN if _is_secret(m["name"], m["value"]) else m[0], text)


def _scrub_message(text: str) -> str:
    """Hide the secrets in a message, which may quote an override, a table or a line of a config."""
    text = _scrub_unmistakable(text)
    parts = []
    done = 0
    for setting in _SETTING.finditer(text):
        if setting.start() < done or not (value := _VALUE.match(text, setting.end())):
            continue
        unquoted = value[0].strip("'\"")
        prose = setting["name"] == "token" and setting["sign"] == ": " and not _OPAQUE.fullmatch(unquoted)
        if not prose and _is_secret(setting["name"], unquoted):
            parts += [text[done : value.start()], HIDDEN]
            done = value.end()
    return "".join([*parts, text[done:]])
