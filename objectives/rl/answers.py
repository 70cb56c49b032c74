"""Reading sampled tokens as the text or the messages that a reward is given."""

import re
from collections.abc import Sequence
from typing import Any

from fstep.data.encode.content import Message
from fstep.models.sampler import Reply

_REASONING_MARKS = (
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
    """Turns sampled tokens into the text that a reward reads: no special token, and the reasoning set apart."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        template, added = str(tokenizer.chat_template), tokenizer.get_added_vocab()
        known = (pair for pair in _REASONING_MARKS if all(mark in template or mark in added for mark in pair))
        self.marks = next(known, None)
        """The tags that open and close the model's reasoning, if it has any."""
        specials = {token.content for token in tokenizer.added_tokens_decoder.values() if token.special}
        specials |= set(tokenizer.all_special_tokens)
        self._special = re.compile("|".join(map(re.escape, sorted(specials, key=len, reverse=True))))

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._tokenizer.decode(ids, clean_up_tokenization_spaces=False))

    def completion(self, prompt: Any, context: Sequence[int], reply: Reply) -> str | list[Message]:
        """The reply as text, or as messages if the prompt is, as TRL has it."""
        if isinstance(prompt, list):
            return [self.message(*self.parts(prompt, context, reply))]
        tags = self.marks or ()  # they stay, since a text has no other place for its reasoning
        return self._special.sub(lambda token: token[0] if token[0] in tags else "", self._continuation(context, reply))

    def written(self, prompt: Any, context: Sequence[int], reply: Reply) -> str:
        """A turn's whole text but for its stop token. It begins with any words or opening tag that it was given."""
        if not isinstance(prompt, list):
            return self._continuation(context, reply)
        if prompt and prompt[-1]["role"] == "assistant" and prompt[-1]["content"]:
            return str(prompt[-1]["content"]) + self._continuation(context, reply)
        text = self.decode(_without_stop(reply))
        if not self.marks:
            return text
        # The template may have opened the block. A model that ends its turn without closing it has answered at once.
        opening, closing = self.marks
        _, opened, space = self.decode(context[-_TAIL:]).rpartition(opening)
        is_inside = opened and not space.strip() and (closing in text or not reply.finished)
        return opening + space + text if is_inside else text

    def parts(self, messages: list[Message], context: Sequence[int], reply: Reply) -> tuple[str, str]:
        """A turn's reasoning, and the rest with its special tokens."""
        text = self.written(messages, context, reply)
        if not self.marks:
            return "", text
        opening, closing = self.marks
        before, has_block, after = text.partition(opening)
        reasoning, _, rest = after.partition(closing)
        return (reasoning.strip(), (before + rest).strip()) if has_block else ("", text)

    def keeps_reasoning(self, written: str, message: Message, reply: Reply) -> bool:
        """Whether a template's text for a turn still has its block of reasoning, even an empty one."""
        closing = self.marks[1] if self.marks else ""
        lost_block = closing not in written and closing in self.decode(reply.ids)
        return not lost_block and message.get("reasoning_content", "") in written

    def message(self, reasoning: str, text: str) -> Message:
        message: Message = {"role": "assistant", "content": self._special.sub("", _HEADER.sub("", text))}
        return message | {"reasoning_content": reasoning} if reasoning else message

    def _continuation(self, context: Sequence[int], reply: Reply) -> str:
        """Decode the reply after its context. Alone, it would lose its first space to SentencePiece."""
        tail = list(context[-_TAIL:])
        return self.decode([*tail, *_without_stop(reply)]).removeprefix(self.decode(tail))


def _without_stop(reply: Reply) -> list[int]:
    return reply.ids[:-1] if reply.finished else reply.ids


def joined(prompt: list[Message], completion: list[Message]) -> list[Message]:
    """The whole conversation. The completion already has any words of the assistant that the prompt ends in."""
    return (prompt[:-1] if prompt[-1]["role"] == "assistant" else prompt) + completion
