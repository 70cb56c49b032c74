"""Rows in, and examples out as readable text."""

import itertools
import json

from fstep.data import load
from tests.tokenizer import small_tokenizer

TOKENIZER = small_tokenizer()


def chat(*turns):
    """Messages from alternating roles and contents."""
    return [{"role": role, "content": content} for role, content in zip(turns[::2], turns[1::2], strict=True)]


def call(name, arguments):
    calls = [{"type": "function", "function": {"name": name, "arguments": arguments}}]
    return {"role": "assistant", "tool_calls": calls}


def marked(tokens, tokenizer=TOKENIZER):
    """A sequence's text, with its targets between « and »."""
    runs = itertools.groupby(zip(tokens.ids.tolist(), tokens.weights > 0, strict=True), key=lambda pair: pair[1])
    texts = [(trained, tokenizer.decode([token for token, _ in run])) for trained, run in runs]
    return "".join(f"«{text}»" if trained else text for trained, text in texts)


def shown(source, tokenizer=TOKENIZER, **options):
    """Every sequence that `source` gives, marked."""
    dataset = load(source, tokenizer, **options)
    return [marked(tokens, tokenizer) for example in dataset for tokens in example.sequences]


def chatml(*turns):
    """What ChatML makes of alternating roles and contents. A content that starts with « is a trained turn."""
    pairs = zip(turns[::2], turns[1::2], strict=True)
    ends = {True: "<|im_end|>»\n", False: "<|im_end|>\n"}
    return "".join(f"<|im_start|>{role}\n{text}{ends[text.startswith('«')]}" for role, text in pairs)


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path
