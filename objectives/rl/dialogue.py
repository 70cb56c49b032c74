"""Episodes of several turns: the model's, and the results or the replies between them, in the model's chat template.

Where the template only adds to its text, the next context is the last one, the sampled tokens as they are, and the
tokens of what it adds. Where it rewrites an earlier turn, the context is the new text, as it would be at inference.

Writing all messages for every turn would cost the square of an episode's length. So a long episode writes only its
prompt and its last turns, and compares that with the whole text each time that its length has doubled.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from fstep.chat.answers import joined
from fstep.chat.call_formats import Call
from fstep.chat.template import Addition, ToolTemplate, tool_call
from fstep.data.encode.content import Message
from fstep.data.example import Example
from fstep.data.read.rows import RowError
from fstep.errors import InputError
from fstep.models.sampler import Reply
from fstep.objectives.rl.episode import Turn

_LONG_EPISODE = 8  # turns


class Gain(NamedTuple):
    """The context of an episode's next turn, as a `Turn` has it."""

    tokens: list[int]
    continues: bool


class Dialogue:
    """An episode under way. `context` is what its next turn is sampled from, and `messages` is what rewards read."""

    def __init__(self, template: ToolTemplate, example: Example, observation: str | None, limit: float) -> None:
        """Write the prompt. One that is longer than `limit` tokens loses its oldest exchanges, as the rows do."""
        self.prompt: list[Message] = list(example.fields["prompt"])
        self.messages: list[Message] = []
        self._failures: list[bool] = []
        """For each call that has run, whether it failed."""
        self._template = template
        self._example = example
        self._turns: list[Turn] = []
        self._calls = 0
        self._finished = False
        self._written = ""
        self._added: list[int] | None = None
        """The context's tokens after the last reply, if all before them are the last context and that reply."""
        self._starts: list[int] = []
        """Where each turn's message is in the history."""
        self._last_turns_suffice = False
        self._history = list(self.prompt)
        """The prompt and the messages as the template is given them."""
        if observation:
            last = max((i for i, message in enumerate(self.prompt) if message["role"] != "assistant"), default=0)
            for messages, text in (self.prompt, observation), (self._history, template.shielded(observation)):
                messages[last] = {**messages[last], "content": messages[last]["content"] + text}
        while True:
            try:
                self._text = template.conversation(example, self._history).prompt().text
            except RowError as error:
                raise InputError(f"{example.origin} cannot be used with tools: {error}.") from None
            self.context = template.encode(self._text)
            questions = [i for i, message in enumerate(self._history) if message["role"] == "user"]
            if len(self.context) <= limit or len(questions) < 2:
                break
            del self._history[questions[0] : questions[1]]

    @property
    def gain(self) -> Gain:
        return Gain(self.context, False) if self._added is None else Gain(self._added, True)

    @property
    def conversation(self) -> list[Message]:
        return joined(self.prompt, self.messages)

    def hear(self, reply: Reply) -> list[Call]:
        """Add the model's turn, and give its calls. A turn that was cut off makes none."""
        template = self._template
        reasoning, text = template.answers.parts(self._history, self.context, reply)
        may_call = reply.finished and template.tools
        before, calls = template.parse(text + template.closing, template.tools) if may_call else (text, [])
        message = template.answers.message(reasoning, before if calls else text)
        if calls:
            message["content"] = message["content"].rstrip()
            message["tool_calls"] = [tool_call(call, number) for number, call in enumerate(calls, self._calls)]
            self._calls += len(calls)
        self._written = template.answers.written(self._history, self.context, reply)
        if self._history[-1]["role"] == "assistant":  # the words that it was given are now part of its message
            self._history.pop()
        self.messages.append(message)
        self._starts.append(len(self._history))
        self._history.append(template.shielded(message))
        self._turns.append(Turn(self.gain.tokens, reply.ids, reply.logprobs, self.gain.continues))
        self._finished = reply.finished and not calls
        return calls

    def judge(self, reward: float | None, done: bool, failures: Sequence[bool]) -> None:
        """Note what came of the last turn: its reward, whether it ended the episode, and which of its calls failed."""
        self._turns[-1] = self._turns[-1]._replace(reward=reward)
        self._finished = done
        self._failures += failures

    def tell(self, reply: Reply, words: Sequence[str]) -> bool:
        """Add the user's messages that follow a turn with no call. Returns False if the template cannot write it."""
        messages = [{"role": "user", "content": text} for text in words]
        self.messages += messages
        shielded = self._template.shielded(messages)
        try:
            self._write(self._history[-1], reply, shielded)
        except RowError:
            return False
        self._history += shielded
        return True

    def answer(self, reply: Reply, results: Sequence[str]) -> bool:
        """Add the results of the last turn's calls. Returns False if the template cannot write that turn."""
        template = self._template
        turn = self._history[-1]
        messages = [
            {"role": "tool", "tool_call_id": call["id"], "name": call["function"]["name"], "content": result}
            for call, result in zip(self.messages[-1]["tool_calls"], results, strict=True)
        ]
        self.messages += messages
        shielded = template.shielded(messages)
        bare = {"role": "assistant", "content": "", "tool_calls": turn["tool_calls"]}
        for written in turn, bare:  # some templates take no text beside a call
            self._history[-1] = written
            try:
                self._write(turn, reply, shielded)
            except RowError:
                continue
            self._history += shielded
            return True
        return False

    def fields(self) -> dict[str, Any]:
        """The fields of its `Episode` that do not follow from the window."""
        return {
            "prompt": self.prompt,
            "completion": self.messages or [{"role": "assistant", "content": ""}],
            "turns": self._turns,
            "finished": self._finished,
            "written": self._written,
            "calls": len(self._failures),
            "failed_calls": sum(self._failures),
        }

    def _write(self, turn: Message, reply: Reply, results: list[Message]) -> None:
        """Have the template write the last turn and its results, and make the next context of that."""
        count = len(self._turns)
        is_check = count >= _LONG_EPISODE and count.bit_count() == 1
        may_shorten = self._last_turns_suffice or count == _LONG_EPISODE
        addition = self._addition_to_last_turns(turn, reply, results) if may_shorten else None
        if addition and not is_check:
            self._text += addition.text
        else:
            text, of_whole = self._addition(self._history, self._text, turn, reply, results)
            self._last_turns_suffice = addition is not None and addition == of_whole
            self._text = text
            addition = of_whole
        if addition:
            self._added = self._template.encode(addition.after_reply, continuing=True)
            self.context = [*self.context, *reply.ids, *self._added]
        else:
            self._added = None
            self.context = self._template.encode(self._text)

    def _addition_to_last_turns(self, turn: Message, reply: Reply, results: list[Message]) -> Addition | None:
        """What the template adds where it is given only the prompt and the last two turns."""
        history = self._history[: self._starts[0]] + self._history[self._starts[-2] :]
        return self._addition(history, self._render(history[:-1]), turn, reply, results)[1]

    def _addition(
        self, history: list[Message], before: str, turn: Message, reply: Reply, results: list[Message]
    ) -> tuple[str, Addition | None]:
        return self._template.addition(lambda later: self._render(history + later), before, turn, reply, results)

    def _render(self, messages: list[Message]) -> str:
        conversation = self._template.conversation(self._example, messages)
        return conversation.render(conversation.chat.prompt, prompt=True)
