"""`fstep generate`: answers from a run, a checkpoint or any model, prompted as it was trained."""

import sys
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path

from fstep.core.ranks import find_device
from fstep.core.rng import Key
from fstep.data.config import DataConfig
from fstep.data.encode.encoder import Encoder, encode_row
from fstep.data.encode.picture_spellings import MARKER, PLACEHOLDER
from fstep.data.encode.tokenizer import Tokenizer
from fstep.data.example import Tokens
from fstep.data.processor import Processor
from fstep.data.read.rows import RowError
from fstep.errors import InputError, printable
from fstep.hf.hub import UNPINNED
from fstep.hf.pretrained import Pretrained, open_pretrained
from fstep.models.execution import Execution, find_precision
from fstep.models.sampler import sample
from fstep.objectives.rl import rollout
from fstep.run import restoring
from fstep.run.console import note
from fstep.run.folder import RunFolder, SavedRun, run_of_export
from fstep.storage import owned


def generate(arguments: Namespace, saved: SavedRun | None) -> None:
    """Print each prompt's completion. Every prompt stands alone."""
    name = arguments.model
    trust = arguments.trust_remote_code
    path = Path(name).expanduser()
    folder = saved.folder if saved else run_of_export(name) or RunFolder(path)
    record = folder.record
    trained = restoring.read_prompting(folder)
    config = record.plan.config if record else None
    if saved and not saved.is_export:
        source = restoring.base_of(saved)
    else:
        source = open_pretrained(name, "the model", trust=trust, pins=record.plan.pins if record else UNPINNED)
    if config.objective.head == "reward" if config else source.scores:
        raise InputError(f"{name} is a reward model, which scores text and writes none.")
    described = owned.description(path)  # an export that lies outside its run
    chat = _uses_chat(arguments, source, trained.chat if config else described.get("chat"))
    options = config.data.template_options if config else described.get("template_options", {})
    settings = DataConfig(path="-", template_options=options if chat else {})
    encoder = Encoder(Tokenizer(source.tokenizer), settings, "prompt")
    trained_stops = restoring.stop_tokens(folder, source.tokenizer)
    given = [_encode(encoder, prompt, chat, arguments) for prompt in arguments.prompts]

    device = find_device(arguments.device)
    execution = Execution(find_precision("auto", device, source.width))
    quantize = config.model.quantize if config else None
    pictures = bool(arguments.image)
    if saved:
        model, params = restoring.restore(saved, device, execution=execution, pictures=pictures)[:2]
    else:
        model, params = restoring.published(
            name,
            device,
            quantize,
            trust=trust,
            execution=execution,
            pins=source.pins,
            pictures=pictures,
        )
    manner = "go through the chat template" if chat else "are continued as plain text"
    note("model", f"{saved.describe() if saved else name}; prompts {manner}")

    for index, prompt in enumerate(given or (_encode(encoder, line, chat, arguments) for line in _typed_lines())):
        room = min(arguments.max_new_tokens, (source.context_length or sys.maxsize) - len(prompt))
        if room < 1:
            raise InputError(f"A prompt of {len(prompt):,} tokens fills the model's context. Shorten it.")
        stops = model.tokenizer.convert_ids_to_tokens([*trained_stops, *encoder.terminators])
        stops += config.objective.stop_tokens if config else ()
        decoding = rollout.decoding(model, room, stops, temperature=arguments.temperature)
        ((tokens,),) = sample(model, params, [prompt], 1, decoding, Key(arguments.seed or 0).fold(index))
        finished = tokens[-1] in decoding.stop
        text = model.tokenizer.decode(tokens[:-1] if finished else tokens)
        if given and index:
            print()
        print(printable(text) if sys.stdout.isatty() else text, flush=True)
        if not finished:
            advice = "; --max-new-tokens allows more" if room == arguments.max_new_tokens else ""
            note("note", f"cut off after {room} tokens{advice}")


def _uses_chat(arguments: Namespace, source: Pretrained, trained_on_chat: bool | None) -> bool:
    """Whether prompts go through the chat template: as asked, or else as trained, or else if the model has one."""
    chat: bool | None = arguments.chat
    if arguments.image:
        if chat is False:
            raise InputError("--image needs the chat template. Leave out --no-chat.")
        if not Processor.of(source.tokenizer):
            raise InputError(f"--image is of no use to {arguments.model}, which takes no pictures.")
        return True
    if chat is None:
        chat = bool(source.tokenizer.chat_template) if trained_on_chat is None else trained_on_chat
    if chat and not source.tokenizer.chat_template:
        raise InputError(f"{arguments.model} has no chat template. Leave out --chat.")
    if arguments.system is not None and not chat:
        raise InputError("--system is a turn of a conversation, and these prompts are plain text. Add --chat.")
    return chat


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


def _typed_lines() -> Iterator[str]:
    while True:
        if sys.stdin.isatty():
            print("> ", end="", file=sys.stderr, flush=True)
        if not (line := sys.stdin.readline()):
            return
        if line.strip():
            yield line.rstrip("\r\n")
