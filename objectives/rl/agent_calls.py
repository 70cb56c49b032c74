"""The calls that an agent makes in one episode: what is sampled for each, and the episode that they add up to."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from fstep.core.rng import Key
from fstep.data.encode.content import Message
from fstep.data.encode.tokenizer import shared_length
from fstep.models.sampler import Reply, Request
from fstep.objectives.config import PolicyOptions
from fstep.objectives.rl.episode import Turn
from fstep.serving.choices import Call, Choice, Draw
from fstep.serving.prompts import Exchange, Prompt, Prompter, gist
from fstep.serving.protocol import ApiError

Content = tuple[str, str]
"""What keys a call's draws: its prompt's text, and its seed."""


class _Asked(NamedTuple):
    call: Call
    choice: Choice
    content: Content


class Transcript:
    """One episode's calls. Those of a round are `asked` together, and then `answered`."""

    def __init__(self, prompter: Prompter, config: PolicyOptions, group: int, sample: int) -> None:
        self.refusals: list[ApiError] = []
        self.rounds = 0
        self._prompter = prompter
        self._config = config
        self._episode = group, sample
        self._asked: list[_Asked] = []
        self._answered: list[tuple[Choice, Message]] = []
        self._continuable: list[Exchange] = []
        self._has_logprobs = True
        self._times = Counter[Content]()
        """How often each has been answered. A call that is made again gets other draws."""

    @property
    def is_over_limit(self) -> bool:
        """Whether a call has been refused for `max_turns`, or since its prompt fills the context."""
        return any(error.code in ("context_length_exceeded", "max_turns") for error in self.refusals)

    def ask(self, calls: Sequence[Call]) -> list[Request]:
        """Refuse some of these calls, and return what the others need sampled. Their order does not matter."""
        self.rounds += 1
        self._asked = []
        times = self._times.copy()
        for call in sorted(calls, key=lambda call: repr(call.request)):
            request = call.request
            try:
                call.prompts = self._prompts_of(call)
            except ApiError as error:
                self.refusals.append(error)
                call.send(error)
                continue
            for index, prompt in enumerate(prompt for prompt in call.prompts for _ in range(request.n)):
                content = prompt.text, repr(request.seed)
                key = Key(0).fold(*content, times[content])
                times[content] += 1
                room = min(self._config.max_new_tokens, self._prompter.context - len(prompt.ids))
                choice = Choice(self._prompter, request, prompt, index, min(request.max_tokens or room, room), key)
                self._asked.append(_Asked(call, choice, content))
        return [
            Request(*self._episode, choice.prompt.ids, choice.limit, (), choice.key.seed, call.request.stops)
            for call, choice, _ in self._asked
        ]

    def answer(self, replies: Sequence[Reply]) -> None:
        """Send each call its reply. One whose client has hung up is forgotten, so a second try gets the same draws."""
        waited_for = [
            (asked, reply) for asked, reply in zip(self._asked, replies, strict=True) if not asked.call.is_abandoned
        ]
        for (call, choice, content), reply in waited_for:
            choice.add_all(list(map(Draw, reply.ids, reply.logprobs or [0.0] * len(reply.ids))))
            message = choice.message()
            self._times[content] += 1
            self._answered.append((choice, message))
            self._has_logprobs = reply.logprobs is not None
            if not choice.is_cut:
                self._continuable.append(Exchange(choice.prompt, reply, message))
            if delta := choice.delta():
                call.send(delta)

    def fields(self, prompt: Any) -> dict[str, Any]:
        """The fields of its `Episode` that do not follow from the window. `prompt` serves where no call was made."""
        if not self._answered:
            asked = prompt if isinstance(prompt, list) else [{"role": "user", "content": prompt}]
            return {
                "prompt": asked,
                "completion": [{"role": "assistant", "content": ""}],
                "turns": [],
                "finished": False,
            }
        first, _ = self._answered[0]
        last, _ = self._answered[-1]
        return {
            "prompt": _messages(first.prompt),
            "completion": self._all_messages()[len(_messages(first.prompt)) :],
            "turns": self._turns(),
            "finished": last.finish_reason != "length" and not self.is_over_limit,
            "written": last.written,
            "calls": sum(len(message.get("tool_calls", ())) for _, message in self._answered),
        }

    def _prompts_of(self, call: Call) -> list[Prompt]:
        request = call.request
        limit = self._config.max_turns
        if request.alternatives:
            raise ApiError("In training, the server gives the log-probability of the sampled token alone.", "logprobs")
        prompts = self._prompter(request, self._continuable)
        if limit and len(self._answered) + len(self._asked) + len(prompts) * request.n > limit:
            raise ApiError(f"The episode has had its {limit} answers (objective.max_turns).", code="max_turns")
        return prompts

    def _turns(self) -> list[Turn]:
        turns = []
        whole: list[int] = []
        for choice, _ in self._answered:
            context = choice.prompt.ids
            tokens = [draw.token for draw in choice.draws]
            logprobs = [draw.logprob for draw in choice.draws] if self._has_logprobs else None
            continues = bool(whole) and context[: len(whole)] == whole
            turns.append(Turn(context[len(whole) :] if continues else context, tokens, logprobs, continues))
            whole = context + tokens
        return turns

    def _all_messages(self) -> list[Message]:
        """Each call's messages and its answer, without the start that it shares with an earlier call."""
        messages: list[Message] = []
        seen: list[list[object]] = []
        for choice, answer in self._answered:
            asked = _messages(choice.prompt)
            gists: list[object] = list(map(gist, asked))
            shared = max((shared_length(gists, earlier) for earlier in seen), default=0)
            messages += [*asked[shared:], answer]
            seen.append([*gists, gist(answer)])
        return messages


def _messages(prompt: Prompt) -> list[Message]:
    return prompt.messages or [{"role": "user", "content": prompt.text}]
