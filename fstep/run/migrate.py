"""Upgrading what earlier releases stored. No other code knows of a past.

Everything is upgraded in memory, as it is read. Only `fstep train` writes, and it replaces `run.json` in one rename,
so a migration that is killed loses nothing. Old checkpoints are never rewritten.

Formats 1 and 2 stored a run's questions, and a number, `conventions`, for the rules that answered them. A run of format
1 that was resumed has format 2 and still conventions 1. Here those rules become the answers of a plan where they can,
and give way to the corrected rule where they were wrong.
"""

import bisect
import copy
import functools
import json
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import huggingface_hub
import msgspec
from safetensors import SafetensorError, safe_open

from fstep.data.read.folders import FoundFile, choose, find_files, format_of, hub_name
from fstep.errors import InputError
from fstep.run.config.parsing import dotted, to_config
from fstep.run.config.sections import RunConfig
from fstep.run.record import FORMAT, Machine, Record
from fstep.storage import manifest
from fstep.storage.files import digest as file_digest

if TYPE_CHECKING:
    from fstep.data.dataset import Dataset, Members
    from fstep.data.records import Store
    from fstep.models.model import Model

_NOT_DATA = re.compile(r"[._].*|(readme|licen[sc]e)(\..*)?|dataset_infos?\.json", re.IGNORECASE)
_LATER_COMPRESSIONS = (".zst", ".bz2", ".xz")
_DAMAGE = (OSError, ValueError, LookupError, TypeError, RecursionError, SafetensorError)


class _Format2(msgspec.Struct, kw_only=True, forbid_unknown_fields=True):
    """`run.json` in formats 1 and 2."""

    format: int = 1
    config: dict[str, Any]
    fingerprints: dict[str, str]
    sources: dict[str, str]
    layout: dict[str, Any]
    base: str
    dtype: str
    conventions: int = 1
    commits: dict[str, str] = {}
    exported: dict[str, Any] | None = None


class OldRecord(Record, frozen=True, kw_only=True):
    """A record of format 1 or 2. It answers by its rules what it did not store, until `train` writes a new one."""

    conventions: int
    lost: list[str]
    """What its checkpoint holds that no longer trains, or has another name."""
    edited: str | None
    """A file that the examples come from, and that was written after the run last ran."""

    def held_out_members(self, dataset: "Dataset") -> "Members | None":
        config = self.plan.config
        if not (config.eval and config.eval.fraction):
            return None
        # They trained on an answer that left no room for its prompt, so it had a place in their draw.
        unit: Literal["example", "row"] = "example" if self.conventions == 1 else "row"
        return draw_with_dropped(dataset, config.eval.fraction, config.seed, unit)

    def is_read_differently(self, name: str, origins: Mapping[str, str], config: RunConfig) -> bool:
        """Whether fstep has changed, and not the rows. With no hash of those, their paths and times must tell."""
        if _data_paths(config) != _data_paths(self.plan.config):
            return False
        if self.edited:
            raise InputError(
                f"The examples are not those that the run began with, and {self.edited} was written after it last "
                "ran. Restore that file. If it was only copied, then this fstep reads it better: touch the run's "
                "run.json, and the run goes on."
            )
        return True

    def has_code(self, name: str, digest: str) -> bool:
        """Whether a function is unchanged. Only its own file was hashed, with which today's digest ends."""
        return super().has_code(name, digest.rpartition("+")[2])

    def stop_tokens(self, stored: list[int], plausible: Callable[[], Collection[int]]) -> list[int]:
        """The stop tokens that can end a turn. Any added token that ended a block of token ids was taken for one."""
        return sorted(set(stored).intersection(plausible()))

    def corrections(self, model: "Model") -> str:
        config = self.plan.config
        objective = config.objective
        keys = set(objective.functions().values())
        has_regex = any(entry.source == "regex" for entry in getattr(objective, "entries", ()))
        rules = {
            "A tool's result that is not text is shown as JSON, and a failure that is not the model's stops the run.": (
                keys & {"objective.tools", "objective.environment"}
            ),
            "regex sees the reasoning too.": has_regex,
            "An entropy in your loss has a gradient, and draws in your prepare follow the seed.": (
                keys & {"objective.kind", "objective.loss"}
            ),
            "Transparent pictures lie on white, and deep greys are scaled.": config.model.pictures,
        }
        lines = [*self._of_conventions_1(model), *(rule for rule, applies in rules.items() if applies)]
        head = "an earlier fstep began this run, and some of its rules are corrected:"
        return "\n".join([head, *lines]) if lines else ""

    def _of_conventions_1(self, model: "Model") -> list[str]:
        if self.conventions > 1:
            return []
        config = self.plan.config
        has_experts = any(hasattr(module, "has_gate") for module in model.meta_model.module.modules())
        rules = {
            "Only linear maps and experts are in 4 bits, and each gets its own scales on every CPU.": (
                config.model.quantize
            ),
            "Stacked experts multiply in bf16, and no longer in fp32.": (
                has_experts and model.execution.precision != "fp32"
            ),
            "Sampling from a conversation also stops where the template ends a turn.": config.objective.room,
            "A reward gets the answer with its first space and without reasoning. final_number also reads fractions "
            "and LaTeX.": config.objective.kind in ("grpo", "ppo"),
            "Random draws in the function that makes your objective follow the seed.": ":" in config.objective.kind,
        }
        return [*self.lost, *(rule for rule, applies in rules.items() if applies)]


def draw_with_dropped(dataset: "Dataset", fraction: float, seed: int, unit: Literal["example", "row"]) -> "Members":
    """Choose what to hold out of a whole set, as if the answers that leave no room for their prompts were in it."""
    import numpy as np

    padded = list(map(_with_dropped, dataset.stores))
    if dataset.kind != "sequence" or all(is_stored.all() for _, is_stored in padded):
        return dataset.draw(fraction, seed, unit)
    units = [rows if unit == "row" else np.arange(len(rows)) for rows, _ in padded]
    chosen = zip(dataset.draw_among(units, fraction, seed), padded, strict=True)
    return [np.flatnonzero(is_member[is_stored]).tolist() for is_member, (_, is_stored) in chosen]


def _with_dropped(store: "Store") -> tuple[Any, Any]:
    """`store.rows` with an example for each answer that was dropped for lack of room, and which ones are stored."""
    import numpy as np  # a command that only opens a run starts sooner without these

    from fstep.data.encode.truncation import NO_ROOM

    def place(name: str) -> list[int]:
        return list(map(int, re.findall(r"\d+", name)))

    def place_of(index: int) -> list[int]:
        return place(store.row_name(index))

    dropped = [place(f"{each.source}/{each.place}") for each in store.changes() if each.reason.endswith(NO_ROOM)]
    indices = np.arange(len(store))
    gaps = [bisect.bisect_right(range(len(store)), row, key=place_of) for row in dropped]
    # A row function may have made the example before it of the same row.
    opens_row = [
        row != previous and not (gap and row == place_of(gap - 1))
        for previous, row, gap in zip([None, *dropped], dropped, gaps, strict=False)
    ]
    is_first = np.insert(store.rows == indices, gaps, opens_row)
    return np.maximum.accumulate(np.arange(len(is_first)) * is_first), np.insert(indices >= 0, gaps, False)


def _data_paths(config: RunConfig) -> object:
    return config.data.path, config.eval and config.eval.path


def record(stored: Any, path: Path, checkpoints: Callable[[], Mapping[int, Path]]) -> tuple[type[Record], Any]:
    """Upgrade the content of the `run.json` at `path`. Returns the class to read it as, and the new content."""
    if not isinstance(stored, dict) or stored.get("format", 1) not in (1, 2):
        return Record, stored
    old = msgspec.convert(stored, _Format2)
    config = msgspec.to_builtins(to_config(old.config))
    planned = json.loads(json.dumps(config))
    planned["execution"] |= {
        "chunked": old.layout.get("chunked", False),
        "matmul": old.layout.get("matmul", "torch"),
    }
    if (lora := planned["lora"]) and _read_json(old.base, "config.json"):  # an adapter has its own settings
        lora["rank"] = lora["rank"] or 8
        lora |= {"alpha": lora["alpha"] or 2 * lora["rank"], "dora": bool(lora["dora"]), "rslora": bool(lora["rslora"])}
    planned["data"]["max_length"] = planned["data"]["max_length"] or _unscaled_length(old.base, to_config(planned))
    lost: list[str] = []
    token_rows = None
    data_files = _keep_files(planned if old.conventions == 1 else copy.deepcopy(planned))
    edited = _last_edited(planned, old.base, data_files, path)
    if old.conventions == 1:
        for checkpoint in list(checkpoints().values())[::-1]:
            with suppress(*_DAMAGE):  # the run itself sets a damaged checkpoint aside
                planned, lost, token_rows = _keep_weights(planned, old.base, checkpoint)
                break
    plan = {
        "config": planned,
        "machine": {key: old.layout.get(key) for key in Machine.__struct_fields__ if key != "processor"},
        "base": old.base,
        "dtype": old.dtype,
        "commits": old.commits,
        "token_rows": token_rows,
    }
    return OldRecord, {
        "format": FORMAT,
        "config": config,
        "written": _written(config, old.exported),
        "plan": plan,
        "fingerprints": old.fingerprints,
        "sources": old.sources,
        # Runs of these formats that started from its export hold no copy, so it must be possible to make that again.
        "kept": [old.exported["step"]] if old.exported else [],
        "places": {config["model"]["name"]: old.base} if Path(old.base).is_absolute() else {},
        # An export from before there was a choice of rounding is not written again on that account.
        "exported": old.exported and {"rounding": "stochastic", **old.exported},
        "conventions": old.conventions,
        "lost": lost,
        "edited": edited,
    }


def _written(config: dict[str, Any], exported: dict[str, Any] | None) -> dict[str, Any]:
    """Guess the keys that the user wrote. The rest, which is most of the recipe, is inherited where it is left out."""
    may_change: tuple[str, ...] = ("execution.", "checkpoint.", "export.", "log.", "train.", "eval.", "data.bad_rows")
    # A decay that was left to the run is as long as the run first was.
    length = config["train"]["steps"] or (exported and "ends" not in exported and exported["step"])
    if length and length < (config["optimizer"]["decay_steps"] or 0):
        may_change += ("optimizer.decay_steps",)
    return {
        key: value
        for key, value in dotted(config).items()
        if value is not None and key != "train.batch_size"
        if key.startswith(may_change) or key in ("lora", "objective.kind")
    }


def _unscaled_length(base: str, config: RunConfig) -> int | None:
    """The most tokens that a row had, where today's context is longer, since it follows the model's RoPE scaling."""
    teachers = [other.name for other in config.objective.models().values() if other.head == "lm"]
    texts = [_text_config(name) for name in (base, *teachers)]
    limits = [text["max_position_embeddings"] for text in texts if text.get("max_position_embeddings")]
    ropes = [text.get("rope_parameters") or text.get("rope_scaling") or {} for text in texts]
    is_scaled = any(isinstance(rope, dict) and rope.get("factor") for rope in ropes)
    return int(min(limits)) - config.objective.room if limits and is_scaled else None


def _text_config(model: str) -> dict[str, Any]:
    model = _read_json(model, "adapter_config.json").get("base_model_name_or_path") or model
    settings = _read_json(model, "config.json")
    return dict(settings.get("text_config") or settings)


def _keep_files(config: dict[str, Any]) -> list[Path]:
    """Make each corpus name the files that conventions 1 read, where today's rules would not. Returns them all.

    Those rules took every split and a project's files too, and let quotes join the rows of any table.
    """
    read: list[Path] = []

    def corpus_of(given: Any) -> Any:
        corpus = {"path": given} if isinstance(given, str) else given
        path = corpus["path"]
        added: dict[str, Any] = {}
        with suppress(OSError, ValueError, RuntimeError):  # reading the data will say what is wrong
            listed = [] if hub_name(path) else find_files(path, "data.path")
            files = list(dict.fromkeys(each.file for each in listed if _was_read(each, Path(config["output"]))))
            read.extend(files)
            if any(format_of(file) in ("csv", "tsv") for file in files):
                added["quotes"] = True
            if files and files != [Path(path).expanduser()]:
                added["files"] = list(map(str, files))
                if choose(listed, path, None, "data.path", Path(config["output"]))[0] == files:
                    del added["files"]
        return corpus | added if added else given

    for section in (config["data"], config["eval"]):
        if section and (given := section["path"]):
            section["path"] = list(map(corpus_of, given)) if isinstance(given, list) else corpus_of(given)
    return read


def _was_read(found: FoundFile, output: Path) -> bool:
    file, folder = found
    below = file.parts[len((folder or file).parts) :]
    is_readable = file.is_file() and format_of(file) not in (None, "arrow") and file.suffix not in _LATER_COMPRESSIONS
    return is_readable and not any(map(_NOT_DATA.fullmatch, below)) and output.resolve() not in file.resolve().parents


def _last_edited(config: dict[str, Any], base: str, data_files: list[Path], record: Path) -> str | None:
    """Find a file that the examples come from, and that is newer than the `record`."""
    named = (config["model"]["chat_template"], (config["data"]["function"] or "").rpartition(":")[0])
    of_tokenizer: list[Path] = []
    with suppress(OSError):
        of_tokenizer = [*Path(base).glob("tokenizer*"), *Path(base).glob("chat_template*")]
    for file in (*data_files, *of_tokenizer, *filter(None, named)):
        with suppress(OSError, ValueError):
            if Path(file).stat().st_mtime > record.stat().st_mtime:
                return str(file)
    return None


def _keep_weights(
    config: dict[str, Any], base: str, checkpoint: Path
) -> tuple[dict[str, Any], list[str], dict[str, int] | None]:
    """Make the config choose the weights that a checkpoint of conventions 1 holds.

    Returns the config, the sentences of `OldRecord.lost`, and the plan's `token_rows`.
    """
    if file_digest(checkpoint / manifest.FILE) not in (checkpoint / "SHA256SUMS").read_text():
        raise ValueError("a damaged name would get into the plan")
    config = copy.deepcopy(config)
    lost = []
    stored = manifest.read(checkpoint)
    keys = _tensor_keys(stored)
    lora = config["lora"]
    trained = _trained_adapters(checkpoint, stored)
    if lora and trained:
        if lora["targets"]:
            ends = [end for end in lora["targets"] if any(f".{name}".endswith(f".{end}") for name in trained)]
            experts = ["experts"] if any(".experts." in f"{name}." for name in trained) else []
            lora["targets"] = lora["targets"] if experts else ends or lora["targets"]
        else:
            lora["targets"] = sorted({_end_of(name) for name in trained})
    base = _read_json(base, "adapter_config.json").get("base_model_name_or_path") or base
    base_config = _read_json(base, "config.json")
    if "vision_config" in base_config and any("language_model." in name for name in keys):
        _drop_tower_patterns(config, [name for name in keys if re.search(r"language_model\.|^(lm_head|score)\.", name)])
        lost.append("The model's towers, which text never reached, are left out. They stay as the base has them.")
    elif "vision_config" in base_config:  # only its class for text was loaded
        prefix = "language_model.model." if base_config["model_type"] == "llama4" else "model.language_model."
        _rename_patterns(config, prefix)
        lost.append(f"The weights' names begin with {prefix!r}, as in the base. Dropout's masks follow the new names.")
    token_rows = {
        name.partition(".token_adapter.")[0].rpartition(".")[2]: stored["tensors"][key]["shape"][0]
        for name, key in keys.items()
        if ".trainable_tokens_delta" in name
    }
    return config, lost, token_rows if lora else None


def _tensor_keys(stored: dict[str, Any]) -> dict[str, str]:
    """The key under which a manifest has each param's tensor. Damage raises one of `_DAMAGE`."""
    params = msgspec.convert(stored["params"]["dict"], list[tuple[str, dict[str, str]]])
    return {name: entry["tensor"] for name, entry in params}


def _trained_adapters(checkpoint: Path, stored: dict[str, Any]) -> set[str]:
    """The modules whose adapter has moved. Its `lora_B` starts at zero, and stays so where text never reaches."""
    trained = set()
    opened = functools.cache(lambda file: safe_open(checkpoint / Path(file).name, "numpy"))
    for name, key in _tensor_keys(stored).items():
        module, adapted, factor = name.partition(".lora_")
        if adapted and factor.startswith(("B", "embedding_A")):
            files = (piece["file"] for piece in stored["tensors"][key]["slices"])
            if any(opened(file).get_tensor(key).any() for file in files):
                trained.add(module.replace(".base_layer", ""))
    return trained


def _end_of(module: str) -> str:
    """The end of a module's name that stands for it in every layer, and for no stack of experts beside it."""
    *parents, name = module.split(".")
    if not parents or parents[-1].isdigit() or parents[-1] == "model":
        return name
    return f"{parents[-1]}.{name}"


def _read_json(model: str, file: str) -> dict[str, Any]:
    """Read a file of a model in a folder or in the hub's cache. Empty if it is not on this machine."""
    with suppress(*_DAMAGE):
        path = Path(model, file) if Path(model).is_dir() else huggingface_hub.try_to_load_from_cache(model, file)
        return dict(json.loads(Path(str(path)).read_bytes()))
    return {}


def _drop_tower_patterns(config: dict[str, Any], of_text: list[str]) -> None:
    """Leave out the groups and the entries of `lora.train` that match none of the params `of_text`."""
    optimizer = config["optimizer"]
    lora = config["lora"]
    optimizer["groups"] = [
        group for group in optimizer["groups"] if any(fnmatchcase(name, group["pattern"]) for name in of_text)
    ]
    if lora and lora["train"]:
        lora["train"] = [end for end in lora["train"] if any(f".{end}.modules_to_save." in f".{n}" for n in of_text)]


def _rename_patterns(config: dict[str, Any], prefix: str) -> None:
    def renamed(pattern: str) -> str:
        return prefix + pattern.removeprefix("model.") if pattern.startswith("model.") else pattern

    config["model"]["freeze"] = list(map(renamed, config["model"]["freeze"]))
    for group in config["optimizer"]["groups"]:
        group["pattern"] = renamed(group["pattern"])
    for key in ("targets", "train"):
        if config["lora"] and config["lora"][key]:
            config["lora"][key] = list(map(renamed, config["lora"][key]))


def checkpoint(
    path: Path, names: Collection[str] = (), towers: Callable[[], Collection[str]] = tuple
) -> Callable[[dict[str, Any]], dict[str, Any]]:
    """The function that upgrades the manifest of a run's checkpoint, for a model whose params have these `names`."""

    def upgrade(stored: dict[str, Any]) -> dict[str, Any]:
        if stored.get("format") not in (1, 2):
            return stored
        # A run kept its own count of tokens, and a stream's position, in the user's `extra`.
        upgraded = stored | {"progress": stored["extra"], "extra": None}
        if not names:
            return upgraded
        new_names = dict(_new_names(path, stored, set(names), towers))
        for tree in ("params", "opt_state"):
            entries = stored[tree]["dict"]
            upgraded[tree] = {"dict": [[new_names[name], value] for name, value in entries if name in new_names]}
        return upgraded

    return upgrade


def _new_names(
    path: Path, stored: dict[str, Any], names: set[str], towers: Callable[[], Collection[str]]
) -> Iterator[tuple[str, str]]:
    """Each stored param that goes on, with its name in today's model. One that fits no rule keeps its name."""
    on_towers = functools.cache(lambda: tuple(f"{tower}." for tower in towers()))
    trained = functools.cache(lambda: _trained_adapters(path, stored))
    for name in _tensor_keys(stored):
        spellings = (name, name.replace("model.", "model.language_model.", 1), f"language_model.{name}")
        module, adapted, _ = name.partition(".lora_")
        if new_name := next((spelling for spelling in spellings if spelling in names), None):
            yield name, new_name
        elif not f"{name}.".startswith(on_towers()) and (not adapted or module.replace(".base_layer", "") in trained()):
            yield name, name


def adapter_description(stored: dict[str, Any]) -> dict[str, Any]:
    """Upgrade an adapter's fstep.json. An earlier one noted QLoRA only by the options with which peft loads it."""
    return {"qlora": "quantization_config" in stored.get("options", {}), **stored}


def chat_template(template: str, first: str, with_parts: str) -> str:
    """Replace two preambles of conventions 1, which llama.cpp cannot run, with today's. They write the same text."""
    return template.replace(
        "  {%- set messages = [dict(messages[0], content=fstep.text)] + messages[1:] -%}\n", first
    ).replace("  {%- set fstep.messages = fstep.messages + [dict(message, content=parts)] -%}\n", with_parts)
