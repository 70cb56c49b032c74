"""`fstep chat`: a conversation in the terminal with a run, a checkpoint or any model."""

import contextlib
import sys
from argparse import Namespace

from fstep.cli.answering import Answerer
from fstep.cli.generate import typed_lines
from fstep.core.rng import Key
from fstep.data.encode.content import Message
from fstep.errors import InputError, printable
from fstep.run.console import note
from fstep.run.folder import SavedRun
from fstep.serving import protocol
from fstep.serving.choices import Call, Delta
from fstep.serving.protocol import ApiError, ChatRequest
from fstep.serving.scheduler import Scheduler

_CLEAR = "/clear"


def chat(arguments: Namespace, saved: SavedRun | None) -> None:
    """Answer each line of the standard input, after all the turns before it."""
    answerer = Answerer(arguments, saved)
    if not answerer.chat:
        has_template = answerer.source.tokenizer.chat_template
        remedy = ", or add --chat to use its chat template" if has_template else ""
        raise InputError(f"{arguments.model} continues plain text, and has no turns. Use fstep generate{remedy}.")
    scheduler = answerer.scheduler()
    if sys.stdin.isatty():
        note("chat", f"{_CLEAR} forgets the turns so far, Ctrl-C stops an answer, and Ctrl-D ends the conversation.")
    opening = [] if arguments.system is None else [{"role": "system", "content": arguments.system}]
    messages: list[Message] = opening
    for turn, line in enumerate(typed_lines()):
        if line.strip() == _CLEAR:
            messages = opening
            continue
        asked = [*messages, {"role": "user", "content": line}]
        fields = {"messages": asked, "stream": True, "temperature": arguments.temperature}
        try:
            request = protocol.from_fields(fields | {"seed": Key(arguments.seed or 0).fold(turn).seed}, ChatRequest)
            messages = [*asked, _answer(scheduler, request, arguments.max_new_tokens)]
        except ApiError as error:
            if not sys.stdin.isatty():
                raise InputError(str(error)) from None
            advice = f" {_CLEAR} begins anew." if error.code == "context_length_exceeded" else ""
            note("error", f"{error}{advice}")


def _answer(scheduler: Scheduler, request: ChatRequest, max_new_tokens: int) -> Message:
    """Print an answer as it is sampled, with its reasoning on the standard error, and return it."""
    deltas: list[Delta] = []

    def show(delta: Delta | ApiError) -> None:
        if isinstance(delta, ApiError):
            return
        if delta.reasoning:
            print(printable(delta.reasoning), end="", file=sys.stderr, flush=True)
        if delta.content and any(d.reasoning for d in (*deltas, delta)) and not any(d.content for d in deltas):
            print("\n", file=sys.stderr, flush=True)
        print(printable(delta.content) if sys.stdout.isatty() else delta.content, end="", flush=True)
        deltas.append(delta)

    (prompt,) = scheduler.prompter(request)
    request.max_tokens = limit = min(max_new_tokens, scheduler.prompter.context - len(prompt.ids))
    scheduler.submit(Call(request, show))
    with contextlib.suppress(KeyboardInterrupt) if sys.stdin.isatty() else contextlib.nullcontext():
        while not scheduler.is_idle:
            scheduler.step()
    print(flush=True)
    if not scheduler.is_idle:
        scheduler.give_up(ApiError("It was interrupted."))
    elif deltas[-1].finish_reason == "length":
        note(
            "note", f"cut off after {limit} tokens{'; --max-new-tokens allows more' if limit == max_new_tokens else ''}"
        )
    content, reasoning = ("".join(parts) for parts in ([d.content for d in deltas], [d.reasoning for d in deltas]))
    return {"role": "assistant", "content": content, "reasoning_content": reasoning}
