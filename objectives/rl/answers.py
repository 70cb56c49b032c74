"""From sampled tokens to the text that a reward reads."""

import re
from collections.abc import Sequence
from typing import Any

from fstep.data.encode.messages import Message
from fstep.models.sampler import Reply

_REASONING = (
    ("<think>", "</think>"),
    ("[THINK]", "[/THINK]"),
    ("<seed:think>", "</seed:think>"),
    ("<|START_THINKING|>", "<|END_THINKING|>"),
    ("<|channel>thought", "<channel|>"),
    ("<|channel|>analysis<|message|>", "<|end|>"),
    ("to=self<|message|>", "<|eom|>"),
    ("<|content_thinking|>", "<|end_message|>"),
)
# Where a turn has several parts, such as "<|channel|>final<|message|>", the model writes their headers too.
_HEADER = re.compile(r"(?:^|<\|start\|>)(?:(?!<\|start\|>).)*?<\|message\|>|<\|turn>model\n")
_TAIL = 8  # tokens of the context, enough to hold an opening mark and to decide a first space


class Answers:
    """An answer has no stop token and no special token. Reasoning in the model's own marks is set apart."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer, template = tokenizer, str(tokenizer.chat_template)
        added = tokenizer.get_added_vocab()
        self._marks = next((pair for pair in _REASONING if all(m in template or m in added for m in pair)), None)
        specials = {t.content for t in tokenizer.added_tokens_decoder.values() if t.special}
        specials |= set(tokenizer.all_special_tokens)
        self._special = re.compile("|".join(map(re.escape, sorted(specials, key=len, reverse=True))))

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._tokenizer.decode(ids, clean_up_tokenization_spaces=False))

    def completion(self, prompt: Any, context: Sequence[int], reply: Reply) -> str | list[Message]:
        """Messages where the prompt is, as TRL has it."""
        if not isinstance(prompt, list):
            return self._special.sub("", self._continuation(context, reply))
        return [self.message(*self.parts(prompt, context, reply))]

    def parts(self, messages: list[Message], context: Sequence[int], reply: Reply) -> tuple[str, str]:
        """A turn's reasoning, and the rest with its special tokens. It begins with any words that it was given."""
        begun = messages[-1]["content"] if messages and messages[-1]["role"] == "assistant" else ""
        text = begun + self._continuation(context, reply) if begun else self.decode(_said(reply))
        if not self._marks:
            return "", text
        opening, closing = self._marks
        # The template may have opened the block. A model that ends its turn without closing it has answered at once.
        opened = not begun and self.decode(context[-_TAIL:]).rstrip().endswith(opening)
        if opened and (closing in text or not reply.finished):
            text = opening + text
        before, found, after = text.partition(opening)
        reasoning, _, rest = after.partition(closing)
        return (reasoning.strip(), (before + rest).strip()) if found else ("", text)

    def keeps_reasoning(self, written: str, message: Message, reply: Reply) -> bool:
        """Whether a template's text for a turn still has its block of reasoning, even an empty one."""
        closed = self._marks and self._marks[1] in self.decode(reply.ids) and self._marks[1]
        return all(part in written for part in (message.get("reasoning_content", ""), closed or ""))

    def message(self, reasoning: str, text: str) -> Message:
        content = self._special.sub("", _HEADER.sub("", text))
        return {"role": "assistant", "content": content, **({"reasoning_content": reasoning} if reasoning else {})}

    def _continuation(self, context: Sequence[int], reply: Reply) -> str:
        """Decoded alone, it would lose its first space to SentencePiece."""
        tail = list(context[-_TAIL:])
        return self.decode([*tail, *_said(reply)]).removeprefix(self.decode(tail))


def _said(reply: Reply) -> list[int]:
    return reply.ids[:-1] if reply.finished else reply.ids
