"""`fstep generate`: answers from a run, a checkpoint or any model, prompted as it was trained."""

import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from fstep.core.ranks import find_device
from fstep.core.rng import Key
from fstep.data.config import DataConfig
from fstep.data.encode.encoder import Encoder, encode_row
from fstep.data.encode.pictures import MARKER
from fstep.data.encode.tokenizer import Tokenizer
from fstep.data.example import Tokens
from fstep.data.processor import Processor
from fstep.data.read.rows import RowError
from fstep.errors import InputError, printable
from fstep.hf.hub import UNPINNED
from fstep.hf.pretrained import open_pretrained
from fstep.models.execution import Execution, find_precision
from fstep.models.sampler import sample
from fstep.objectives.rl import rollout
from fstep.run import restoring
from fstep.run.console import note
from fstep.run.folder import RunFolder
from fstep.run.saved_run import SavedRun


def generate(
    name: str,
    result: SavedRun | None,
    prompts: Iterable[str],
    *,
    chat: bool | None,
    system: str | None,
    image: list[str],
    device: str,
    seed: int,
    trust: bool,
    max_new_tokens: int,
    **decoding: Any,
) -> None:
    """Print each prompt's completion. Every prompt stands alone."""
    path = Path(name).expanduser().resolve()
    folder = result.folder if result else RunFolder(path.parent if path.name == "export" else path)
    record, trained = folder.record, restoring.read_prompting(folder)
    config = record.plan.config if record else None
    pins = record.plan.pins if record else UNPINNED
    if result and result.checkpoint:
        source = restoring.base_of(result)
    else:
        source = open_pretrained(name, "the model", trust=trust, pins=pins)
    if config.objective.head == "reward" if config else source.scores:
        raise InputError(f"{name} is a reward model, which scores text and writes none.")
    if image and (chat is False or not Processor.of(source.tokenizer)):
        why = (
            "needs the chat template. Leave out --no-chat"
            if chat is False
            else f"is of no use to {name}, which takes no pictures"
        )
        raise InputError(f"--image {why}.")
    chat = True if image else chat
    if chat is None:
        chat = bool(source.tokenizer.chat_template) if trained.chat is None else trained.chat
    if chat and not (image or source.tokenizer.chat_template):
        raise InputError(f"{name} has no chat template. Leave out --chat.")
    if system is not None and not chat:
        raise InputError("--system is a turn of a conversation, and these prompts are plain text. Add --chat.")
    settings = DataConfig(path="-", template_options=config.data.template_options if config and chat else {})
    encoder = Encoder(Tokenizer(source.tokenizer), settings, "prompt")
    given = [_encoded(encoder, prompt, chat, system, image) for prompt in prompts]

    place = find_device(device)
    execution = Execution(find_precision("auto", place))
    if result:
        model, params = restoring.restore(result, place, how=execution, pictures=bool(image))[:2]
    else:
        model, params = restoring.published(
            name, place, trust=trust, how=execution, pins=source.pins, pictures=bool(image)
        )
    manner = "go through the chat template" if chat else "are continued as plain text"
    note("model", f"{name}{f' at step {result.step}' if result else ''}; prompts {manner}")
    for index, ids in enumerate(given or (_encoded(encoder, prompt, chat, system, image) for prompt in _typed())):
        room = min(max_new_tokens, (source.context_length or sys.maxsize) - len(ids))
        if room < 1:
            raise InputError(f"A prompt of {len(ids):,} tokens fills the model's context. Shorten it.")
        stops = model.tokenizer.convert_ids_to_tokens([*trained.stop_tokens, *encoder.terminators])
        stops += config.objective.stop_tokens if config else ()
        how = rollout.decoding(model, room, stops, **decoding)
        ((tokens,),) = sample(model, params, [ids], 1, how, Key(seed).fold(index))
        finished = tokens[-1] in how.stop
        text = model.tokenizer.decode(tokens[:-1] if finished else tokens)
        print("\n" * bool(index and given) + (printable(text) if sys.stdout.isatty() else text), flush=True)
        if not finished:
            note("note", f"cut off after {room} tokens" + "; --max-new-tokens allows more" * (room == max_new_tokens))


def _encoded(encoder: Encoder, prompt: str, chat: bool, system: str | None, images: list[str]) -> Tokens:
    """Pictures open the prompt, unless it has markers for them."""
    asked = prompt if MARKER in prompt else MARKER * len(images) + prompt
    turns = [
        {"role": role, "content": text} for role, text in (("system", system), ("user", asked)) if text is not None
    ]
    try:
        return encode_row(encoder, {"prompt": turns if chat else prompt, "images": images})
    except RowError as error:
        raise InputError(f"The prompt {prompt!r:.60} cannot be used: {error}.") from None


def _typed() -> Iterator[str]:
    while True:
        if sys.stdin.isatty():
            print("> ", end="", file=sys.stderr, flush=True)
        if not (line := sys.stdin.readline()):
            return
        if line.strip():
            yield line.rstrip("\r\n")
