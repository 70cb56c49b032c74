"""Keeping passwords, keys and access tokens out of a run's files and messages, and noticing when one changes.

It can only guess what a secret is. So what leaves the machine does not rely on it: run/public.py lists that.
"""

import hashlib
import json
import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

HIDDEN = "<hidden>"

_SERVICES = "api|access|auth|bearer|refresh|session|private|client|secret|hf|hub|huggingface|github|openai|wandb"
_SURE_NAME = re.compile(
    rf"(.*_)?(password|passwd|passphrase|secret|credentials?|auth|authorization|cookie|({_SERVICES})_?(key|token)s?)"
    "|token"
)
# `eos_token` and `answer_key` are no secrets, and `judge_token` is one: here the value decides.
_UNSURE_NAME = re.compile(r"(.*_)?(key|token|sig|signature)")
# A bare `token` may also be one of the vocabulary: a tag, some punctuation, a short word or an id.
_VOCABULARY = re.compile(r"\s*(<[^\s<>]{1,40}>|\[/?[A-Z_]{1,20}\]|\W+|[^\W\d_]{1,5}|\d{1,6})\s*")
_OPAQUE = re.compile(r"(?![a-z]+(_[a-z]+\d*)+$)(?=.*(\d|[a-z].*[A-Z]))[\w.+/=%~-]{16,}")

_ISSUED = re.compile(
    r"\b(hf_[A-Za-z0-9]{30,}|sk-(?=[\w-]{0,99}[^\W_]{12})(?=[\w-]{0,99}\d)[\w-]{20,}"
    r"|gh[opsu]_\w{30,}|AKIA[A-Z0-9]{16})"
)
_BEARER = re.compile(r"(?<=\bBearer )[\w.+/=~-]{8,}")
_URL_USER = re.compile(r"(?<=://)[^\s/]{1,999}(?=@)")
_URL_QUERY = re.compile(r"[?&](?P<name>[\w-]{1,99})=(?P<value>[^\s&#'\"]+)")
_QUOTED = r"\"[^\"\n]*\"?|'[^'\n]*'?"
_PRIVATE_KEY = re.compile(r"(?<=PRIVATE KEY-----)[^-]+")
# How a setting is written inside an option's text. Prose, such as a rubric that speaks of a password, fits none.
_EMBEDDED = (
    re.compile(r"""(?<![\w-])(?P<name>[\w-]{1,99})=(?P<value>"[^"]+"|'[^']+'|[^\s;&"'\\(\[{][^\s;&]*)"""),  # a DSN
    re.compile(r"""["'](?P<name>[\w-]{1,99})["']\s*:\s*(["'])(?P<value>(\\.|(?!\2)[^\\])+)"""),  # JSON
    re.compile(r"^(?P<name>[\w-]{1,99}): *(?P<value>(\w+ )?\S+)\s*$", re.MULTILINE),  # a header
    re.compile(r"(?<!\S)--(?P<name>[\w-]{1,99}) +(?P<value>[^\s-]\S*)"),  # a command line
)
_SETTING = re.compile(r"(?<![\w-])(?P<name>[\w-]{1,99})(?P<sign>['\"]? ?[=:] ?| cannot be )")
_VALUE = re.compile(rf"{_QUOTED}|\[[^\]\n]*\]?|\{{[^}}\n]*\}}?|[^\s,}}&]*[^\s,}}&:.]")


def scrub(value: Any) -> Any:
    """Put `HIDDEN` in place of each secret, in a tree of settings or in the text of a message.

    A secret is known by its name, such as `api_key`, or by its look, such as the password in a URL.
    """
    return _scrub_message(value) if isinstance(value, str) else _scrub_tree(value)


def digests(tree: Any) -> dict[str, str]:
    """Hash each value that `scrub` changes, by its dotted key, so that `changed` can tell another from it."""
    return {key: _digest(value, os.urandom(8)) for key, value, _ in _differences(tree, scrub(tree))}


def changed(tree: Any, stored: Any, stored_digests: Mapping[str, str]) -> list[str]:
    """The keys that are hidden in `stored`, and whose values in `tree` are not those that `digests` saw."""
    known = [(key, value, stored_digests[key]) for key, value, _ in _differences(tree, stored) if key in stored_digests]
    return [key for key, value, digest in known if _digest(value, bytes.fromhex(digest[:16])) != digest]


def fits(value: Any, stored: Any) -> bool:
    """Whether `value` equals `stored` in all that is not hidden there."""
    return all(theirs == HIDDEN and ours is not None for _, ours, theirs in _differences(value, stored))


def _digest(value: Any, salt: bytes) -> str:
    """A salt and a hash, which is slow and short: it shows a change, and is of little use to guess a password with."""
    content = json.dumps(value, sort_keys=True, default=str).encode()
    return (salt + hashlib.pbkdf2_hmac("sha256", content, salt, 100_000, dklen=3)).hex()


def _differences(ours: Any, theirs: Any, key: str = "") -> Iterator[tuple[str, Any, Any]]:
    """Each dotted key at which two trees differ, with both values."""
    if isinstance(ours, Mapping) and isinstance(theirs, Mapping):
        for name in {**ours, **theirs}:
            yield from _differences(ours.get(name), theirs.get(name), f"{key}.{name}" if key else name)
    elif isinstance(ours, list | tuple) and isinstance(theirs, list | tuple) and len(ours) == len(theirs):
        for index, pair in enumerate(zip(ours, theirs, strict=True)):
            yield from _differences(*pair, f"{key}[{index}]")
    elif ours != theirs:
        yield key, ours, theirs


def _is_secret(name: object, value: object) -> bool:
    if value is None or isinstance(value, bool) or value == "":
        return False
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|[- ]", "_", re.split("[./]", str(name))[-1]).lower().lstrip("_")
    if words == "token" and _VOCABULARY.fullmatch(str(value)):
        return False
    opaque = isinstance(value, str) and _OPAQUE.fullmatch(value[:200])
    return bool(_SURE_NAME.fullmatch(words) or (opaque and _UNSURE_NAME.fullmatch(words)))


def _scrub_tree(tree: Any, key: str = "") -> Any:
    match tree:
        case Mapping():
            return {
                name: HIDDEN if _is_secret(name, value) else _scrub_tree(value, f"{key}.{name}")
                for name, value in tree.items()
            }
        case list() | tuple():
            return type(tree)(_scrub_tree(value, key) for value in tree)
        case str():
            text = _scrub_unmistakable(tree)
            for pattern in _EMBEDDED if ".options." in key else ():  # those of the user's functions
                text = pattern.sub(_hide_value, text)
            return text
    return tree


def _hide_value(setting: re.Match[str]) -> str:
    """The text of a match with a `name` and a `value`, without the value if that is a secret."""
    if not _is_secret(setting["name"], setting["value"]):
        return setting[0]
    start, end = setting.span("value")
    return setting.string[setting.start() : start] + HIDDEN + setting.string[end : setting.end()]


def _scrub_unmistakable(text: str) -> str:
    """Hide only what is a secret by its look, since a setting may be free text such as a template."""
    for pattern in (_URL_USER, _BEARER, _ISSUED, _PRIVATE_KEY):
        text = pattern.sub(HIDDEN, text)
    return _URL_QUERY.sub(_hide_value, text)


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
