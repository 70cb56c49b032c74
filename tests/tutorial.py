"""Follows docs/tutorial.md, as its reader does."""

import re
import shlex
from pathlib import Path

from tests.runs import ROOT


def sections(text):
    return {part.partition("\n")[0]: part for part in re.split(r"^(?=\[)", text, flags=re.MULTILINE)}


def follow(run, changes=()):
    """`run` takes a command's arguments. `changes` are replacements in each config that `fstep init` writes."""
    for language, code in re.findall(r"```(\w+)\n(.*?)```", (ROOT / "docs/tutorial.md").read_text(), re.DOTALL):
        if language == "python":
            exec(code, {})
        for command, *arguments in map(shlex.split, code.splitlines() if language == "sh" else ()):
            if command == "fstep":
                assert run(*arguments) == 0, arguments
            if arguments[0] == "init":
                config = Path(arguments[-1])
        if language == "toml":  # these sections take the place of the file's own
            text = "".join((sections(config.read_text()) | sections(code + "\n")).values())
            for old, new in changes:
                text = text.replace(old, new)
            config.write_text(text)
