"""Checks fstep against the installed TRL's chat templates. `python -m tests.data.stock` prints the counts."""

import functools
import importlib.util
import json
import re
from collections import Counter
from pathlib import Path

from fstep.data.config import DataConfig
from fstep.data.encode.encoder import Encoder
from fstep.data.encode.row_forms import Forms
from fstep.data.encode.tokenizer import Tokenizer
from fstep.validation.errors import InputError
from tests.data.examples import chat
from tests.tokenizer import small_tokenizer

FOLDER = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
NAMES = sorted(file.stem for file in FOLDER.glob("*.jinja") if not file.stem.endswith("_training"))

# Every piece of text says whose it is: OTHERn must never be trained, and MINEn always.
CALL = {"id": "abcde1234", "type": "function", "function": {"name": "MINE7", "arguments": {"city": "MINE8"}}}
SCHEMA = {"type": "object", "properties": {"city": {"type": "string", "description": "OTHER8"}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "MINE7", "description": "OTHER9", "parameters": SCHEMA}}]


ROWS = {
    "single": {"messages": chat("user", "OTHER1 what is it?", "assistant", "MINE1 is the answer.")},
    "multi": {
        "messages": chat(
            *("user", "OTHER1", "assistant", "MINE1 yes", "user", "OTHER2", "assistant", "MINE2 no"),
            *("user", "OTHER3", "assistant", "MINE3"),
        )
    },
    "system": {
        "messages": chat(
            "system", "OTHER0", "user", "OTHER1", "assistant", "MINE1", "user", "OTHER2", "assistant", "MINE2"
        )
    },
    "thinking": {
        "messages": chat(
            *("user", "OTHER1", "assistant", "<think>\nMINE5\n</think>\n\nMINE1"),
            *("user", "OTHER2", "assistant", "<think>\nMINE6\n</think>\n\nMINE2"),
        )
    },
    "tools": {
        "messages": [
            *chat("user", "OTHER1"),
            {"role": "assistant", "content": "", "tool_calls": [CALL]},
            {"role": "tool", "tool_call_id": "abcde1234", "name": "MINE7", "content": "OTHER2"},
            *chat("assistant", "MINE1", "user", "OTHER3", "assistant", "MINE2"),
        ],
        "tools": TOOLS,
    },
}


@functools.cache
def tokenizer_for(name):
    """The real tokenizers are not at hand, so a small one is given the template's markers as special tokens."""
    template = (FOLDER / f"{name}.jinja").read_text()
    tokenizer = small_tokenizer(template)
    markers = set(re.findall(r"<[^<>\s'\"{}%~+]{1,40}>|\[/?[A-Z_]{3,}\]", template))
    markers |= {f"<|{role}|>" for role in ("user", "assistant", "system")}
    tokenizer.add_special_tokens({"bos_token": "<s>", "eos_token": "</s>"})
    tokenizer.add_tokens(sorted(markers), special_tokens=True)
    return tokenizer


def encode(tokenizer, row, **options):
    """A row's sequences as (ids, runs of target ids), its notes, and the template that was used."""
    encoder = Encoder(Tokenizer(tokenizer), DataConfig(path="rows", **options), "sequence")
    (outcome,) = encoder.encode([Forms(["sequence"], {}, False).parse(row).content])
    if outcome.error:
        raise InputError(str(outcome.error))
    dialect = encoder.template.for_tools if "tools" in row else encoder.template.plain
    return outcome.examples[0], outcome.notes, dialect


def spelt(messages, dialect):
    """The messages as a caller of this template has to give them."""
    messages = json.loads(json.dumps(messages))
    for message in messages:
        for call in message.get("tool_calls", ()):
            if dialect.json_arguments:
                call["function"]["arguments"] = json.dumps(call["function"]["arguments"])
            if dialect.null_content:
                message["content"] = None
    return messages


def judge(name, shape):
    """How fstep did: "own", "inference", "as text" or "refused". A wrong result raises AssertionError."""
    tokenizer, row = tokenizer_for(name), ROWS[shape]
    try:
        sequences, notes, dialect = encode(tokenizer, row)
    except InputError:
        return "refused"
    messages = spelt(row["messages"], dialect)

    def render(count, prompt=False):
        options = {"tools": row.get("tools"), "chat_template": dialect.text, "add_generation_prompt": prompt}
        return tokenizer.apply_chat_template(messages[:count], tokenize=False, **options)

    turns = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    spans = [(sequence.ids, start, end) for sequence in sequences for start, end, _ in sequence.spans]
    assert len(spans) == len(turns)
    verdict = "as text" if dialect.as_text else "own"
    for index in turns:
        mine = re.findall(r"MINE\d", json.dumps(messages[index]))
        ((ids, start, end),) = [span for span in spans if mine[-1] in tokenizer.decode(span[0][span[1] : span[2]])]
        context, target = tokenizer.decode(ids[:start]), tokenizer.decode(ids[start:end])
        assert set(re.findall(r"MINE\d|OTHER\d", target)) == set(mine), target
        assert set(re.findall(r"OTHER\d", json.dumps([messages[:index], row.get("tools")]))) <= set(
            re.findall(r"OTHER\d", context)
        ), context
        assert ids[end - 1] in tokenizer.added_tokens_decoder, f"no terminator in {target!r}"
        assert tokenizer.encode(tokenizer.decode(ids), add_special_tokens=False) == ids
        prompt, finished = render(index, prompt=True), render(index + 1)
        # Nothing that inference supplies is trained, but for white space that shares a token with the reply.
        assert not (context + target).startswith(prompt) or len(context) >= len(prompt.rstrip()), target
        if not finished.startswith(context + target) and finished.rstrip() != context + tokenizer.decode(
            ids[start : end - 1]
        ):
            assert prompt.startswith(context), context
            assert notes
            verdict = "inference" if verdict == "own" else verdict
    return verdict


def twin_disagreement(name, shape):
    """Text that the `_training` twin marks and fstep does not, and the reverse; None where they render differently."""
    tokenizer, twin = tokenizer_for(name), FOLDER / f"{name}_training.jinja"
    row = ROWS[shape]
    try:
        sequences, _, _ = encode(tokenizer, row)
        marked = tokenizer.apply_chat_template(
            row["messages"], tools=row.get("tools"), chat_template=twin.read_text(), return_assistant_tokens_mask=True
        )
    except Exception:
        return None
    ids = marked["input_ids"]
    if len(sequences) > 1 or sequences[0].ids[: len(ids)] != ids:
        return None
    ours = {place for start, end, _ in sequences[0].spans for place in range(start, end)}
    theirs = {place for place, flag in enumerate(marked["assistant_masks"]) if flag}
    return tuple(
        tokenizer.decode([sequences[0].ids[place] for place in sorted(only)]) for only in (theirs - ours, ours - theirs)
    )


if __name__ == "__main__":
    print(f"{len(NAMES)} templates")
    for shape in ROWS:
        verdicts = {name: judge(name, shape) for name in NAMES}
        refused = [name for name, verdict in verdicts.items() if verdict == "refused"]
        print(f"{shape}: {dict(Counter(verdicts.values()))}", *refused)
