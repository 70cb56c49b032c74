"""Answering calls as they come. Every step draws a token for all the choices under way, and then admits new ones."""

import itertools
import queue
import secrets
import threading
from collections import defaultdict
from collections.abc import Sequence

import attrs
import torch
from torch import Tensor

from fstep.core import rng
from fstep.core.ranks import to_device
from fstep.core.state import Params
from fstep.data.example import Tokens
from fstep.models.decoding import Passes, Way
from fstep.models.model import Model
from fstep.models.sampler import Decoding, draw
from fstep.models.slots import Slot, Slots
from fstep.serving.choices import Call, Choice, Draw
from fstep.serving.prompts import Prompter
from fstep.serving.protocol import ApiError, Request, TextRequest

MOST_WAITING = 1024
"""Choices, under way or in the queue."""
_MOST_UNPACKED = 4  # off the packed path each choice has a cache of its own, and they take turns
_COMPLETION_TOKENS = 16  # OpenAI's default
_GREEDY_BELOW = 1e-5


@attrs.define(eq=False)
class _Job:
    """A choice, and where it is being computed: in a slot, in a way of its own, or not yet."""

    call: Call
    choice: Choice
    decoding: Decoding
    is_packed: bool
    counts_cache: bool
    """Whether the usage is yet to count the cached tokens of its prompt."""
    slot: Slot | None = None
    way: Way | None = None

    @property
    def drawn(self) -> list[int]:
        return [draw.token for draw in self.choice.draws]

    @property
    def length(self) -> int:
        return len(self.choice.prompt.ids) + len(self.choice.draws)


class Scheduler:
    """Any thread may `submit`. One thread calls `step`, and does all the computing."""

    @torch.no_grad()
    def __init__(self, model: Model, params: Params, prompter: Prompter) -> None:
        self.prompter = prompter
        self._model = model
        self._passes = Passes(model, params, prompter.context)
        self._is_packed = model.capabilities.packs_without_padding
        self._slots = Slots(model, self._passes)
        self._arrived = queue.SimpleQueue[list[_Job]]()
        self._jobs: list[_Job] = []
        self._count = 0
        self._counting = threading.Lock()

    @property
    def is_idle(self) -> bool:
        return not self._count

    def submit(self, call: Call) -> None:
        """Queue a call, or raise why it cannot be answered."""
        request = call.request
        prompter = self.prompter
        call.prompts = prompter(request)
        key = rng.Key(secrets.randbits(63) if request.seed is None else request.seed % 2**63)
        jobs = []
        for index, (prompt, sample) in enumerate(itertools.product(call.prompts, range(request.n))):
            room = prompter.context - len(prompt.ids)
            usual = min(room, _COMPLETION_TOKENS) if isinstance(request, TextRequest) else room
            if (limit := request.max_tokens or usual) > room:
                raise prompter.too_long(
                    f"The prompt has {len(prompt.ids):,} tokens, max_tokens is {limit:,}", "max_tokens"
                )
            choice = Choice(prompter, request, prompt, index, limit, key.fold(index))
            is_packed = self._is_packed and len(prompt.ids) + limit <= self._model.capabilities.max_packed_length
            jobs.append(_Job(call, choice, _decoding(request), is_packed, counts_cache=not sample))
        with self._counting:
            if self._count + len(jobs) > MOST_WAITING:
                raise ApiError("Too many requests are waiting. Try again soon.", status=429, code="rate_limit_exceeded")
            self._count += len(jobs)
        self._arrived.put(jobs)

    @torch.no_grad()
    def step(self, patience: float = 0) -> None:
        """Draw a token for each choice that can run. If there is none, wait so many seconds for one."""
        try:
            self._jobs += self._arrived.get(timeout=0 if self._jobs else patience)
            while True:
                self._jobs += self._arrived.get_nowait()
        except queue.Empty:
            pass
        self._drop([job for job in self._jobs if job.call.is_abandoned])
        self._advance_slots()
        self._admit()
        for job in [job for job in self._jobs if not job.is_packed][:_MOST_UNPACKED]:
            self._advance_alone(job)

    def give_up(self, error: ApiError) -> None:
        """End every call that has been taken from the queue, and empty the cache."""
        for call in dict.fromkeys(job.call for job in self._jobs):
            call.send(error)
        self._drop(list(self._jobs))
        self._slots = Slots(self._model, self._passes)

    def _advance_slots(self) -> None:
        running = [job for job in self._jobs if job.slot]
        while not self._slots.have_room([job.length for job in running]):
            self._release(running.pop())  # the newest waits, and its tokens so far are then part of its prompt
        if running:
            newest = [job.choice.draws[-1].token for job in running]
            self._draw(running, self._slots.advance([job.slot for job in running if job.slot], newest))

    def _admit(self) -> None:
        """Start the waiting choices in their order, as far as they fit."""
        lengths = [job.length for job in self._jobs if job.slot]
        admitted = []
        for job in self._jobs:
            if job.is_packed and not job.slot:
                lengths.append(job.length)
                if not self._slots.have_room(lengths):
                    break
                admitted.append(job)
        while admitted := [job for job in admitted if not job.call.is_abandoned]:
            slots, logits = self._slots.start([job.choice.prompt.ids + job.drawn for job in admitted])
            for index, slot in slots.items():
                job = admitted[index]
                job.slot = slot
                job.call.cached_tokens += slot.cached if job.counts_cache else 0
                job.counts_cache = False
            self._draw([admitted[index] for index in slots], logits)
            admitted = [job for index, job in enumerate(admitted) if index not in slots]

    def _advance_alone(self, job: _Job) -> None:
        if job.way is None:
            prompt = Tokens(job.choice.prompt.ids, [0] * len(job.choice.prompt.ids))
            has_cache = self._model.capabilities.own_cache and not self._is_packed
            job.way = self._passes.own_cache(prompt, 1) if has_cache else self._passes.uncached([prompt], 1)
        drawn = job.drawn
        newest = to_device(torch.tensor(drawn[-1:]), self._model.device) if drawn else None
        self._draw([job], job.way.advance([0], [drawn], newest))

    def _draw(self, jobs: Sequence[_Job], logits: Tensor) -> None:
        """Draw each job's next token from its row. A draw is keyed by its choice and position, and not by the batch."""
        device = logits.device
        alike = defaultdict[Decoding, list[int]](list)
        for row, job in enumerate(jobs):
            alike[job.decoding].append(row)
        ids = rng.combine(*torch.tensor([(job.choice.key.seed, len(job.choice.draws)) for job in jobs]).T)
        tokens = torch.empty(len(jobs), dtype=torch.long, device=device)
        for decoding, rows in alike.items():
            at = to_device(torch.tensor(rows), device)
            of_rows = logits if len(alike) == 1 else logits[at]
            tokens[at] = draw(of_rows, decoding, rng.Key(0), to_device(ids[rows], device))[0]
        for row, (job, token) in enumerate(zip(jobs, tokens.tolist(), strict=True)):
            if (count := job.call.request.alternatives) is None:
                job.choice.add(Draw(token, 0.0))
            else:
                job.choice.add(_with_logprobs(token, logits[row].float() / (job.decoding.temperature or 1), count))
            if delta := job.choice.delta():
                job.call.send(delta)
        self._drop([job for job in jobs if job.choice.finish_reason])

    def _drop(self, jobs: Sequence[_Job]) -> None:
        for job in jobs:
            self._release(job)
            self._jobs.remove(job)
        with self._counting:
            self._count -= len(jobs)

    def _release(self, job: _Job) -> None:
        if job.slot:
            self._slots.release(job.slot)
        job.slot = None


def _decoding(request: Request) -> Decoding:
    temperature = 1.0 if request.temperature is None else request.temperature
    top_p = 1.0 if request.top_p is None else request.top_p
    if min(temperature, top_p) < _GREEDY_BELOW:
        return Decoding(1, temperature=0)
    return Decoding(1, temperature, max(request.top_k or 0, 0), top_p)


def _with_logprobs(token: int, logits: Tensor, alternatives: int) -> Draw:
    logprobs = logits.log_softmax(-1)
    values, tokens = logprobs.topk(min(alternatives, len(logprobs)))
    return Draw(token, float(logprobs[token]), list(zip(tokens.tolist(), values.tolist(), strict=True)))
