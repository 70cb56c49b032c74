"""`fstep generate`: answers from a run, a checkpoint or any model, prompted as it was trained."""

import sys
from argparse import Namespace
from collections.abc import Iterator

from fstep.cli.answering import Answerer
from fstep.core.rng import Key
from fstep.data.encode.encoder import Encoder, encode_row
from fstep.data.encode.picture_spellings import MARKER, PLACEHOLDER
from fstep.data.encode.tokenizer import Tokenizer
from fstep.data.example import Tokens
from fstep.data.read.rows import RowError
from fstep.errors import InputError, printable
from fstep.models.sampler import Decoding, sample
from fstep.run.console import note
from fstep.run.folder import SavedRun


def generate(arguments: Namespace, saved: SavedRun | None) -> None:
    """Print each prompt's completion. Every prompt stands alone."""
    answerer = Answerer(arguments, saved)
    source = answerer.source
    chat = answerer.chat
    if arguments.system is not None and not chat:
        raise InputError("--system is a turn of a conversation, and these prompts are plain text. Add --chat.")
    encoder = Encoder(Tokenizer(source.tokenizer), answerer.data, "prompt")
    given = [_encode(encoder, prompt, chat, arguments) for prompt in arguments.prompts]
    model, params = answerer.load()

    for index, prompt in enumerate(given or (_encode(encoder, line, chat, arguments) for line in typed_lines())):
        room = min(arguments.max_new_tokens, (source.context_length or sys.maxsize) - len(prompt))
        if room < 1:
            raise InputError(f"A prompt of {len(prompt):,} tokens fills the model's context. Shorten it.")
        stop = model.info.stop_ids | answerer.stop | encoder.terminators
        decoding = Decoding(room, arguments.temperature, stop=stop)
        ((tokens,),) = sample(model, params, [prompt], 1, decoding, Key(arguments.seed or 0).fold(index))
        finished = tokens[-1] in decoding.stop
        text = model.tokenizer.decode(tokens[:-1] if finished else tokens)
        if given and index:
            print()
        print(printable(text) if sys.stdout.isatty() else text, flush=True)
        if not finished:
            advice = "; --max-new-tokens allows more" if room == arguments.max_new_tokens else ""
            note("note", f"cut off after {room} tokens{advice}")


def _encode(encoder: Encoder, prompt: str, chat: bool, arguments: Namespace) -> Tokens:
    """Tokenize a prompt, with the system turn and the pictures. Pictures open it, unless it has markers for them."""
    markers = "" if PLACEHOLDER.search(prompt) else MARKER * len(arguments.image)
    turns = [{"role": "user", "content": markers + prompt}]
    if arguments.system is not None:
        turns.insert(0, {"role": "system", "content": arguments.system})
    try:
        return encode_row(encoder, {"prompt": turns if chat else prompt, "images": arguments.image})
    except RowError as error:
        raise InputError(f"The prompt {prompt!r:.60} cannot be used: {error}.") from None


def typed_lines() -> Iterator[str]:
    while True:
        if sys.stdin.isatty():
            print("> ", end="", file=sys.stderr, flush=True)
        if not (line := sys.stdin.readline()):
            return
        if line.strip():
            yield line.rstrip("\r\n")
