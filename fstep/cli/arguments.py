"""The commands and their options."""

import argparse
import math
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from fstep import __version__
from fstep.cli.init import KINDS
from fstep.gpu_check.check import SECTIONS
from fstep.gpu_check.works import WORKS

AddArgument = Callable[..., argparse.Action]
_CONFIG = "a TOML, YAML or JSON file with output, model.name and data.path"
_KEYS = "docs/config.md has every key, and so has the schema that `fstep init` writes."
_SHAPES = ("qwen3-0.6b", "qwen3-1.7b", "qwen3-8b")


def parsers() -> tuple[argparse.ArgumentParser, dict[str, argparse.ArgumentParser]]:
    """Return the main parser, and each command's own parser by its name."""
    parser = argparse.ArgumentParser(prog="fstep", description="Fine-tune a language model: one recipe, one result.")
    parser.add_argument("--version", action="version", version=f"fstep {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, purpose: str, config: str = "", config_help: str = _CONFIG) -> AddArgument:
        """Add a command. With `config`, the name of its first argument, it also takes overrides."""
        add = commands.add_parser(name, help=purpose, description=purpose, epilog=config and _KEYS).add_argument
        if config:
            add("config", metavar=config, help=config_help)
            add("overrides", nargs="*", default=[], metavar="section.key=value", help="replaces a value")
        return add

    add = command("init", "Write a short config to begin from.")
    add("kind", choices=KINDS, metavar="KIND", help=", ".join(KINDS))
    add("file", nargs="?", type=Path, metavar="FILE", help="default: KIND.toml")

    purpose = "Show exactly what would be trained and the memory and disk that it needs, without loading weights."
    add = command("preview", purpose, "CONFIG")
    add("--examples", type=_count, default=3, metavar="N", help="how many to show (default: 3)")
    add("--card", type=_gigabytes, metavar="GB", help="plan for a GPU with so much memory (default: this machine)")
    meaning = "plan for so many processes (default: the fewest that the layout has)"
    add("--ranks", type=_count, metavar="N", help=meaning)

    add = command("convert", "Write an fstep config from one of Axolotl, LLaMA-Factory, TRL, ms-swift or torchtune.")
    add("theirs", type=Path, metavar="THEIRS", help="the other trainer's config, or a shell script with its command")
    add("ours", type=Path, metavar="OURS", help="a new TOML file")
    meaning = "whose config it is (default: found from its keys)"
    add("--from", dest="trainer", choices=("axolotl", "llamafactory", "trl", "swift", "torchtune"), help=meaning)
    meaning = "how many it ran on, which multiplies its batch (default: what its script says, or else the fewest)"
    add("--gpus", type=_count, metavar="N", help=meaning)

    add = command("train", "Train, or go on with the run in the config's output folder.", "CONFIG")
    add("--stop-after", type=_count, metavar="STEP", help="save and stop at this step")

    add = command("plot", "Draw the curves of one run, or of several together.")
    add("runs", nargs="+", metavar="RUN", help="a run's folder or URL")
    add("-o", "--output", type=Path, default=Path("plot.png"), metavar="FILE", help="PNG or SVG (default: plot.png)")
    add("--keys", type=lambda text: text.split(","), default=[], metavar="A,B", help="the metrics to draw")
    add("--x", choices=("step", "epoch", "total_tokens"), default="step", help="the horizontal axis (default: step)")

    add = command("compare", "Print the settings that differ among runs, and each one's best and last figures.")
    add("runs", nargs="+", metavar="RUN", help="a run's folder or URL")
    add("--json", action="store_true", help="print it as JSON, with every metric")

    meaning = "a run or a checkpoint; a config, for the model that it starts from; or a model, with eval.path=FILE"
    add = command("eval", "Evaluate a run, or any model, and print the metrics as JSON.", "WHAT", meaning)
    _add_step(add)

    meaning = "run these tasks of lm-evaluation-harness instead, by their names or their YAML files"
    add("--tasks", type=lambda text: text.split(","), metavar="A,B", help=meaning)
    add("--shots", type=_whole, metavar="N", help="the examples before each question (default: the task's own)")
    add("--limit", type=_count, metavar="N", help="the first so many questions of each task")
    add("--chat", action="store_true", help="put the tasks' prompts through the chat template")

    purpose = "Train one step of a run again, and list its examples by their share of the loss and the gradient."
    add = command("replay", purpose, "RUN", "a run's folder or URL")
    add("--step", type=_count, required=True, metavar="N", help="the step, as metrics.jsonl numbers it")
    add("--json", action="store_true", help="print it as JSON")

    def answering(name: str, purpose: str) -> AddArgument:
        """Add a command that has a model answer."""
        add = command(name, purpose)
        commands.choices[name].set_defaults(image=[])
        add("model", metavar="MODEL", help="a run, a checkpoint, a model's folder or a hub name")
        _add_step(add)
        _add_base(add)
        add("--chat", action=argparse.BooleanOptionalAction, help="use the chat template (default: as the run trained)")
        add("--device", type=_device, default="auto", help="auto, cpu, cuda or cuda:N")
        add("--precision", choices=("auto", "fp32", "bf16"), default="auto", help="default: as a run would choose")
        return add

    add = answering("generate", "Answer prompts with a run, or any model.")
    add("prompts", nargs="*", default=[], metavar="PROMPT", help="default: each line of the standard input")
    add("--image", action="append", default=[], metavar="FILE", help="a picture for each prompt; it may be repeated")
    _add_sampling(add, 256)

    _add_sampling(answering("chat", "Talk with a run, or any model, in the terminal."), 1024)

    add = answering("serve", "Serve a run, or any model, through OpenAI's API.")
    add("--port", type=_port, default=8000, metavar="N", help="0 takes any that is free (default: 8000)")
    add("--host", default="127.0.0.1", help="any but loopback needs a key in FSTEP_API_KEY (default: 127.0.0.1)")
    add("--name", help="what requests call the model (default: MODEL)")

    add = command("export", "Write a checkpoint as a transformers or peft folder. The defaults are the run's [export].")
    meaning = "a run, finished or not; a checkpoint; an adapter, to merge; or an export, to upload"
    add("run", metavar="RUN", help=meaning)
    add("output", nargs="?", type=Path, metavar="OUTPUT", help="a new or empty folder; none to upload an export")
    _add_step(add)
    _add_base(add)
    add("--merge", action=argparse.BooleanOptionalAction, help="write the whole model with the adapter added in")
    add("--dtype", choices=("auto", "source", "fp32", "bf16", "fp16"))
    add("--rounding", choices=("stochastic", "nearest"), help="of trained weights to 16 bits")
    add("--shard-size", metavar="SIZE", help="the largest file of a whole model's weights, such as 500MB")
    add("--original-base", action="store_true", help="merge QLoRA into the original weights, not the 4-bit ones")
    meaning = "add a file for llama.cpp and Ollama, such as Q8_0 or Q4_K_M; it merges adapters"
    add("--gguf", metavar="TYPE", help=meaning)
    add("--llama-cpp", type=Path, metavar="FOLDER", help="for --gguf: a clone of llama.cpp, which has its converter")
    add("--hub", metavar="NAME", help="upload the export to this private repository on the Hugging Face hub")
    add("--public", action="store_true", help="for --hub: let everyone read the repository")

    purpose = "Check that a few steps give one result in several splits and layouts, and across a resume."
    add = command("verify", purpose, "CONFIG")
    add("--steps", type=_count, default=3, metavar="N", help="the steps to compare (default: 3)")
    add("--ranks", type=_count, metavar="N", help="the processes to use (default: 2, where there is room)")

    add = command("check-gpu", "Check and time fstep on this machine's GPU, without a network.")
    add("--json", type=Path, metavar="FILE", help="write the results there as they come, with any tracebacks")
    add("--only", nargs="+", choices=SECTIONS, default=SECTIONS, help="the parts to run, which docs/gpu.md describes")
    meaning = "what to time (default: all but even, which is SFT on rows of one length)"
    add("--works", nargs="+", choices=WORKS, default=[*WORKS][:5], help=meaning)
    add("--shape", choices=_SHAPES, default="qwen3-1.7b", help="of the timed model (default: qwen3-1.7b)")
    add("--minutes", type=_count, metavar="N", help="what has not ended by then has failed (default: 15)")
    return parser, commands.choices


def _add_step(add: AddArgument) -> None:
    meaning = "which weights of a run; 0 is the model that it started from (default: those that it exports)"
    add("--step", type=_step, metavar="N|best|last", help=meaning)


def _add_base(add: AddArgument) -> None:
    add("--base", metavar="MODEL", help="the model that the run started from, if it has moved")
    add("--trust-remote-code", action="store_true", help="run the code that comes with the model")


def _add_sampling(add: AddArgument, tokens: int) -> None:
    add("--system", metavar="TEXT", help="a system turn to begin with")
    add("--max-new-tokens", type=_count, default=tokens, metavar="N", help=f"in an answer (default: {tokens})")
    add("--temperature", type=_temperature, default=0.0, metavar="T", help="default: 0, which is greedy")
    add("--seed", type=_seed, metavar="N", help="for a temperature above 0 (default: 0)")


def _port(text: str) -> int:
    if not text.isdecimal() or int(text) > 65535:
        raise argparse.ArgumentTypeError(f"{text!r} is not a port, from 0 to 65535")
    return int(text)


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def _whole(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number")
    return int(text)


def _step(text: str) -> int | str:
    if not (text.isdecimal() or text in ("best", "last")):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number, best or last")
    return int(text) if text.isdecimal() else text


def _seed(text: str) -> int:
    if not text.isdecimal() or int(text) >= 2**62:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 0 to 2^62")
    return int(text)


def _temperature(text: str) -> float:
    with suppress(ValueError):
        if 0 <= float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a number from 0 up")


def _gigabytes(text: str) -> float:
    size = text.upper().removesuffix("GB")
    if not re.fullmatch(r"\d{1,6}(\.\d+)?", size) or not float(size):
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of gigabytes, such as 24")
    return float(size)


def _device(text: str) -> str:
    if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not auto, cpu, cuda or cuda:N")
    return text
