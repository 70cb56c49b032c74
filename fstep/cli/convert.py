"""`fstep convert`: write an fstep config from another trainer's."""

import shlex
import textwrap
from argparse import Namespace
from pathlib import Path

from fstep.errors import InputError
from fstep.run import console


def convert(arguments: Namespace) -> None:
    from fstep.convert import conversion  # the other commands start sooner without it

    path: Path = arguments.ours
    if path.suffix.lower() != ".toml":
        raise InputError(f"{path}: fstep convert writes TOML. Give a name that ends in .toml.")
    converted = conversion.convert(arguments.theirs, arguments.trainer, arguments.gpus)
    content = conversion.to_toml(converted, arguments.theirs).encode()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("xb") as stream:
            stream.write(content)
    except OSError as error:
        raise InputError(f"Cannot write {error.filename or path} ({error.strerror}). Give another name.") from None
    console.note("wrote", f"{path}, from {converted.trainer}'s config. Beside each key stands what it was made from.")
    for note in reversed(converted.notes):  # so that the most urgent stay in sight
        console.note(note.level, textwrap.fill(conversion.sentence(note), 110, break_on_hyphens=False))
    console.note("next", f"fstep preview {shlex.quote(str(path))}")
