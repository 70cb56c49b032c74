"""Read another trainer's config, or the script that starts it, and tell whose it is."""

import itertools
import json
import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from fstep.convert import shell
from fstep.errors import InputError, brief
from fstep.run.config import parsing
from fstep.run.config.equivalents import marked_trainer

NAMES = {
    "axolotl": "Axolotl",
    "llamafactory": "LLaMA-Factory",
    "trl": "TRL",
    "swift": "ms-swift",
    "torchtune": "torchtune",
}
"""Each trainer's name, by what `--from` calls it."""
_CONFIGS = (".yaml", ".yml", ".json", ".toml")
_PROGRAMS = [
    ("ms-swift", r"(?:swift |swift/cli/)(?P<method>sft|pt|rlhf)(?:\.py)?"),
    ("ms-swift", r"(?P<method>megatron (?:sft|pt|rlhf))"),
    ("LLaMA-Factory", r"(?:llamafactory-cli|lmf) train"),
    ("Axolotl", r"axolotl train|axolotl\.cli\.train"),
    ("torchtune", r"tune run"),
    ("TRL", r"trl (?P<method>(?!vllm-serve|env|skills)\w+)"),
    ("", r"(?P<method>[\w-]+)\.py(?= (?:.* )?--(?:model|model_name_or_path|dataset_name)[ =])"),
]
"""The words that start each trainer. A script of the user's own is known by its options."""
_SETTINGS = r"USE_HF|ROOT_IMAGE_DIR|[A-Z_]+_(PIXELS|TOKEN_NUM|FRAMES)"
"""The environment variables that ms-swift takes as settings."""
_PROCESSES = ("nproc_per_node", "num_processes", "num_gpus")
_MAX_SCRIPT_BYTES = 2**15
_MAX_VALUES = 10_000


class Source(NamedTuple):
    """Another trainer's settings."""

    path: Path
    trainer: str
    tree: dict[str, Any]
    method: str = ""
    """The subcommand or the script that the settings were given to, if the file says."""
    gpus: int | None = None
    """The number of processes, if the file says."""


def read(path: Path, trainer: str | None) -> Source:
    """Read a config or a shell script. `trainer` is a key of `NAMES`, or None to find it from the file."""
    if path.suffix.lower() in _CONFIGS:
        source = Source(path, "", read_tree(path))
    elif path.suffix.lower() == ".py":
        raise InputError(f"{path} is a program, and fstep runs none. Give a config, or a file with the shell command.")
    else:
        source = _from_script(path)
    _check_size(source)
    parsing.check_plain(source.tree)
    name = NAMES[trainer] if trainer else source.trainer or _recognise(source.tree)
    if not name:
        raise InputError(f"{path} has none of the keys that tell whose training config it is. Say it with --from.")
    return source._replace(trainer=name)


def read_tree(path: Path) -> dict[str, Any]:
    """Read a YAML, JSON or TOML file, within the limits of fstep's own configs."""
    try:
        return parsing.read_settings(str(path))
    except InputError as error:  # what fstep's own config needs is beside the point
        raise InputError(str(error).partition(" A config needs")[0]) from None


def find_near(name: str, config: Path) -> Path | None:
    """Find a file that a config names: from the working folder, or else from a folder above the config."""
    folders = [Path(), *config.absolute().parents]
    return next((folder / name for folder in folders if (folder / name).is_file()), None)


def _check_size(source: Source) -> None:
    """Refuse settings that stand for far more than their file holds, through aliases or a long key over many values."""
    nodes: list[tuple[int, Any]] = [(0, source.tree)]  # each with the length of its dotted key
    characters = 0
    for key_length, value in nodes:
        characters += key_length + (len(value) if isinstance(value, str) else 0)
        if isinstance(value, dict):
            nodes += [(key_length + len(str(name)), item) for name, item in value.items()]
        elif isinstance(value, list):
            nodes += [(key_length, item) for item in value]
        if len(nodes) > _MAX_VALUES or characters > parsing.MAX_BYTES:
            limit = f"{_MAX_VALUES:,} values or {parsing.MAX_BYTES:,} characters"
            raise InputError(f"{source.path} holds over {limit}, with its keys and aliases written out. Shorten it.")


def _recognise(tree: dict[str, Any]) -> str:
    if any(isinstance(value, dict) and "_component_" in value for value in tree.values()):
        return "torchtune"
    if "base_model" in tree:
        return "Axolotl"
    if isinstance(tree.get("model"), str) and tree.keys() & {"dataset", "cached_dataset"}:
        return "ms-swift"
    if tree.keys() & {"stage", "cutoff_len"} or {"model_name_or_path", "template"} <= tree.keys():
        return "LLaMA-Factory"
    return marked_trainer(tree) or ("TRL" if tree.keys() & {"model_name_or_path", "dataset_name"} else "")


def _from_script(path: Path) -> Source:
    if not path.is_file():
        raise InputError(f"There is no file {path}.")
    if path.stat().st_size > _MAX_SCRIPT_BYTES:
        raise InputError(f"{path} is over a script's limit of {_MAX_SCRIPT_BYTES // 1024} KB. Give only its command.")
    try:
        script = path.read_text(json.detect_encoding(path.read_bytes()))
        launches = (_from_command(command, path) for command in shell.commands(script))
        sources = list(itertools.islice(filter(None, launches), 2))
    except UnicodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as that.") from None
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    if not sources:
        raise InputError(f"{path} has no command that starts training. A config's name ends in .yaml or .json.")
    if len(sources) > 1:
        raise InputError(f"{path} starts training more than once. Give a file with one such command.")
    return sources[0]


def _from_command(command: shell.Command, path: Path) -> Source | None:
    """Return the settings of a command that starts training: those of its config file, and over them its own."""
    line = " ".join(word.replace(" ", "_") for word in command.words)
    for trainer, pattern in _PROGRAMS:
        if program := re.search(rf"(?<![^ /])(?:{pattern})(?= |$)", line):
            start = line.count(" ", 0, program.end()) + 1
            words = command.words[start:]
            has_overrides = trainer in ("torchtune", "LLaMA-Factory")
            overrides = [word for word in words if has_overrides and re.match(r"[\w.]+=", word)]
            given = shell.options([word for word in words if word not in overrides])
            gpus = _processes(shell.options(command.words[:start]) | given, command.variables)
            if trainer == "torchtune":  # its options are the launcher's
                given = {"config": given.get("config")}
            file = words[0] if words and words[0].endswith(_CONFIGS) else given.pop("config", None)
            tree = _named_config(str(file), path) if file else {}
            for key, _, value in (word.partition("=") for word in overrides):
                table, name = parsing.cleared(tree, key, key)
                table[name] = value
            given |= {name: value for name, value in command.variables.items() if re.fullmatch(_SETTINGS, name)}
            return Source(path, trainer, tree | given, program.groupdict().get("method", ""), gpus)
    return None


def _named_config(name: str, script: Path) -> dict[str, Any]:
    is_beside = "dirname" in name  # how a script names its own folder
    if file := find_near(str(script.with_name(Path(name).name)) if is_beside else name, script):
        return read_tree(file)
    raise InputError(f"its command names the config {brief(name)}, and there is no such file. Give that file's path.")


def _processes(options: dict[str, Any], variables: Mapping[str, str]) -> int | None:
    """Return the number of processes that a launcher's options or the variables ask for, if they say."""
    per_host = next((options[key] for key in _PROCESSES if key in options), variables.get("NPROC_PER_NODE"))
    hosts = 1 if "num_processes" in options else options.get("nnodes", variables.get("NNODES", 1))
    counts = [str(value[0] if isinstance(value, list) else value) for value in (per_host, hosts)]
    return math.prod(map(int, counts)) if all(re.fullmatch(r"[1-9][0-9]{0,5}", count) for count in counts) else None
