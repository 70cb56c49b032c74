"""Reading sampled tokens as the text or the messages that a client or a reward is given."""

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
# A byte-level vocabulary spells the printable bytes as themselves, and the others as the letters from 256 on.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTE_LEVEL = {chr(byte): byte for byte in _PRINTABLE}
_BYTE_LEVEL |= {chr(256 + n): byte for n, byte in enumerate(sorted(set(range(256)).difference(_PRINTABLE)))}
TAIL = 8  # tokens of the context, enough to hold an opening mark and to decide a first space


class Answers:
    """Turns sampled tokens into text for a client or a reward: no special token, and the reasoning set apart."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._letter = tokenizer.encode("a", add_special_tokens=False)
        template = str(tokenizer.chat_template)
        added = tokenizer.get_added_vocab()
        known = (pair for pair in _REASONING_MARKS if all(mark in template or mark in added for mark in pair))
        self.marks = next(known, None)
        """The tags that open and close the model's reasoning, if it has any."""
        specials = {token.content for token in tokenizer.added_tokens_decoder.values() if token.special}
        specials |= set(tokenizer.all_special_tokens)
        self.has_headers = "<|message|>" in specials or "<|turn>" in specials
        """Whether the model may write the header of a turn or of its parts."""
        self._special = re.compile("|".join(map(re.escape, sorted(specials, key=len, reverse=True))))

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._tokenizer.decode(ids, clean_up_tokenization_spaces=False))

    def token(self, id: int) -> str:
        """One token's text, with the space that SentencePiece would drop from the first."""
        return self.decode([*self._letter, id])[len(self.decode(self._letter)) :]

    def bytes_of(self, id: int) -> bytes:
        """One token's bytes, which may be a part of a character."""
        text = self.token(id)
        spelling = str(self._tokenizer.convert_ids_to_tokens(id))
        if "\ufffd" in text and (byte := re.fullmatch("<0x([0-9A-F]{2})>", spelling)):  # SentencePiece's
            return bytes.fromhex(byte[1])
        if "\ufffd" in text and _BYTE_LEVEL.keys() >= set(spelling):
            return bytes(_BYTE_LEVEL[letter] for letter in spelling)
        return text.encode()

    def completion(self, prompt: Any, context: Sequence[int], reply: Reply) -> str | list[Message]:
        """The reply as text, or as messages if the prompt is, as TRL has it."""
        if isinstance(prompt, list):
            return [self.message(*self.parts(prompt, context, reply))]
        return self.plain(self._continuation(context, reply))

    def plain(self, text: str) -> str:
        """Remove the special tokens. The reasoning's tags stay, since a text has no other place for it."""
        return self._special.sub(lambda token: token[0] if token[0] in (self.marks or ()) else "", text)

    def written(self, prompt: Any, context: Sequence[int], reply: Reply) -> str:
        """A turn's whole text but for its stop token. It begins with any words or opening tag that it was given."""
        if not isinstance(prompt, list):
            return self._continuation(context, reply)
        if prompt and prompt[-1]["role"] == "assistant" and prompt[-1]["content"]:
            return str(prompt[-1]["content"]) + self._continuation(context, reply)
        return self.reopened(context, self.decode(_without_stop(reply)), reply.finished)

    def reopened(self, context: Sequence[int], text: str, finished: bool) -> str:
        """A turn's text, after the opening tag of its reasoning if the template has written that."""
        if not self.marks:
            return text
        # A model that ends its turn without closing the block has answered at once.
        opening, closing = self.marks
        _, opened, space = self.decode(context[-TAIL:]).rpartition(opening)
        is_inside = opened and not space.strip() and (closing in text or not finished)
        return opening + space + text if is_inside else text

    def parts(self, messages: list[Message], context: Sequence[int], reply: Reply) -> tuple[str, str]:
        """A turn's reasoning, and the rest with its special tokens."""
        return self.split(self.written(messages, context, reply))

    def split(self, text: str) -> tuple[str, str]:
        """Split a turn's whole text into its reasoning and the rest."""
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
        tail = list(context[-TAIL:])
        return self.decode([*tail, *_without_stop(reply)]).removeprefix(self.decode(tail))


def _without_stop(reply: Reply) -> list[int]:
    return reply.ids[:-1] if reply.finished else reply.ids


def joined(prompt: list[Message], completion: list[Message]) -> list[Message]:
    """The whole conversation. The completion already has any words of the assistant that the prompt ends in."""
    return (prompt[:-1] if prompt[-1]["role"] == "assistant" else prompt) + completion
