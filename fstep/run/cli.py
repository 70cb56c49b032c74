"""The command line. torch is imported only once the config has been checked."""

import argparse
import io
import os
import sys
import time
from collections.abc import Sequence
from contextlib import ExitStack, redirect_stderr
from importlib.metadata import version
from pathlib import Path

from fstep.errors import InputError


def main(argv: Sequence[str] | None = None) -> int:
    argv = list(sys.argv[1:] if argv is None else argv)
    parser, commands = _parsers()
    if not argv or argv[0] not in commands:
        parser.parse_args(argv)  # prints the help, the version or the mistake, and exits
    arguments = commands[argv[0]].parse_intermixed_args(argv[1:])
    try:
        status: int = arguments.command(arguments)
    except InputError as error:
        if not _first_rank():
            time.sleep(2)  # if the first rank has the same error, it says so, and torchrun ends this one
        print(f"error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("\nInterrupted. The same command goes on from the last checkpoint.", file=sys.stderr)
        return 130
    return status


def _parsers() -> tuple[argparse.ArgumentParser, dict[str, argparse.ArgumentParser]]:
    parser = argparse.ArgumentParser(prog="fstep", description="Fine-tune a language model: one recipe, one result.")
    parser.add_argument("--version", action="version", version=f"fstep {version('fstep')}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, command, purpose in (
        ("train", _train, "Train, or go on with the run in the config's output folder."),
        (
            "verify",
            _verify,
            "Check that a few steps give one result in several splits and layouts, and across a resume.",
        ),
        ("preview", _preview, "Show exactly what would be trained, without loading weights."),
    ):
        sub = commands.add_parser(name, help=purpose, description=purpose)
        sub.add_argument(
            "config", metavar="CONFIG", help="a TOML, YAML or JSON file with output, model.name and data.path"
        )
        sub.add_argument(
            "overrides", nargs="*", default=[], metavar="section.key=value", help="replaces the file's value"
        )
        sub.set_defaults(command=command)
    commands.choices["train"].add_argument(
        "--stop-after", type=_count, metavar="STEP", help="save and stop at this step"
    )
    commands.choices["preview"].add_argument("--examples", type=_count, default=3, metavar="N", help="how many to show")
    verify = commands.choices["verify"]
    verify.add_argument("--steps", type=_count, default=3, metavar="N", help="the steps to compare (default: 3)")
    verify.add_argument(
        "--ranks", type=_count, metavar="N", help="the processes to use (default: 2, where there is room)"
    )
    return parser, commands.choices


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def _train(arguments: argparse.Namespace) -> int:
    from fstep.run import tracking
    from fstep.run.folder import RunFolder
    from fstep.run.parsing import read_config

    config = read_config(arguments.config, arguments.overrides)
    tracking.check(config.log)
    folder = RunFolder.of(config)
    with ExitStack() as stack:
        if _first_rank():
            folder.check()
            stack.enter_context(folder.locked())
        else:
            stack.enter_context(redirect_stderr(stack.enter_context(Path(os.devnull).open("w"))))
        from fstep.run import console, process
        from fstep.run.train import train

        console.quieten_libraries()
        process.keep_freed_memory()
        return train(config, folder, arguments.stop_after)


def _first_rank() -> bool:
    return os.environ.get("RANK", "0") == "0"


def _verify(arguments: argparse.Namespace) -> int:
    from fstep.run.parsing import read_config

    config = read_config(arguments.config, arguments.overrides)
    if "RANK" in os.environ:
        raise InputError("fstep verify launches its own processes. Run it without torchrun, and give --ranks.")
    from fstep.run.verify import verify

    return verify(config, arguments.steps, arguments.ranks)


def _preview(arguments: argparse.Namespace) -> int:
    from fstep.run.parsing import read_config

    config = read_config(arguments.config, arguments.overrides)
    from fstep.data.preview import preview
    from fstep.run import console, origin

    console.quieten_libraries()
    source = origin.open_model(config)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    colour = sys.stdout.isatty() and not os.environ.get("NO_COLOR")
    kinds, context = config.objective.kinds, source.context_length and source.context_length - config.objective.room
    print(
        preview(
            config.data,
            source.tokenizer,
            kinds=kinds,
            context_length=context,
            examples=arguments.examples,
            colour=colour,
        )
    )
    return 0
