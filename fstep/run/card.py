"""An export's model card, and the code that loads the export."""

import json
import re
import shlex
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from fstep import __version__
from fstep.errors import InputError, one_line
from fstep.hf import export
from fstep.models import exporting
from fstep.run import history, public
from fstep.run.config.sections import RunConfig
from fstep.run.console import note, number
from fstep.run.folder import ADAPTER_CONFIG, RunFolder, is_adapter
from fstep.secrets import HIDDEN
from fstep.settings import is_url
from fstep.storage import owned

FILE = "README.md"


def compose(folder: RunFolder, step: int, path: Path, base: str, reward: bool, remarks: Iterable[str]) -> str:
    """Compose the model card, of what `public` lists. `remarks` must be fstep's own words, with no path or error."""
    record = folder.record
    assert record is not None
    recipe = public.recipe(record)
    kind = recipe["objective"]["kind"]
    hub_base = base if public.hub_commit(base, record) is not None else None
    run = "a run with its own objective" if kind == HIDDEN else f"a `{kind}` run"
    parts = [
        _heading(path, hub_base, _task(path, reward, recipe["model"]["pictures"]), [] if kind == HIDDEN else [kind]),
        f"This is step {step:,} of {run}, exported by fstep {__version__}.",
        history.skipped_steps(folder, step),
        *remarks,
        _code_block(path, reward),
        _figures(folder, step, record.plan.config),
        f"## Recipe\n\nPaths and free text are `{HIDDEN}`. The run's own `config.json` has them.",
        f"```json\n{json.dumps(recipe, indent=2)}\n```",
    ]
    return "\n\n".join(filter(None, parts)) + "\n"


def compose_merged(path: Path, hub_base: str | None, reward: bool, remarks: Iterable[str]) -> str:
    """Compose the card of an adapter that was merged without its run. `hub_base` is None if its base is a folder."""
    parts = [
        _heading(path, hub_base, _task(path, reward, has_pictures=False), []),
        f"This is a LoRA adapter, merged into its base by fstep {__version__}.",
        *remarks,
        _code_block(path, reward),
    ]
    return "\n\n".join(parts) + "\n"


def add_section(path: Path, title: str, remarks: Iterable[str]) -> None:
    """Add a section to the end of an export's card. `remarks` are as in `compose`."""
    section = "\n\n".join([f"\n## {title}", *remarks]) + "\n"
    owned.write_file(path, FILE, (path / FILE).read_bytes() + section.encode())


def _heading(path: Path, hub_base: str | None, task: str | None, tags: list[str]) -> str:
    """The hub's metadata, and the title."""
    header = {
        "base_model": hub_base,
        "library_name": "peft" if is_adapter(path) else "transformers",
        "pipeline_tag": task,
        "tags": ["fstep", *tags],
    }
    lines = [f"{key}: {json.dumps(value)}" for key, value in header.items() if value]
    what = "A LoRA adapter for" if is_adapter(path) else "A fine-tune of"
    return "\n".join(["---", *lines, "---", "", f"# {what} {_as_text(hub_base) if hub_base else 'a local model'}"])


def _code_block(path: Path, reward: bool) -> str:
    return f"```python\n{_loading_code(path, reward, 'path/to/this/folder')}\n```"


def _task(path: Path, reward: bool, has_pictures: bool) -> str | None:
    """The hub's name for what the model does. What an objective's own head does is not known."""
    if _has_own_params(path):
        return None
    if reward:
        return "text-classification"
    return "image-text-to-text" if has_pictures else "text-generation"


def _figures(folder: RunFolder, step: int, config: RunConfig) -> str | None:
    """A table of the step's main metrics."""
    row: dict[str, Any] = {}
    with suppress(InputError):  # a damaged log is no reason to withhold the weights
        row = next((row for row in history.read(folder) if row["step"] == step), {})
    lines = [
        f"| {_as_text(key)} | {number(value)} |"
        for key, value in zip(public.metric_names(row, config), row.values(), strict=True)
        if key in ("epoch", "total_tokens", "loss", "reward") or key.startswith("eval/")
        if not key.endswith("_seconds")
    ]
    return "\n".join(["| the run's own figures, before the export | |", "|---|---|", *lines]) if lines else None


def _as_text(name: str) -> str:
    """Write a name so that Markdown shows it as it is, also in a table."""
    if re.fullmatch(r"[\w./-]+", name):
        return f"`{name}`"
    return re.sub(r"[\W_]", lambda match: f"&#{ord(match[0])};", one_line(name))


def say_how_to_load(path: Path, reward: bool, to_try: str) -> None:
    """Print the code that loads an export, and the command that prompts it by the name `to_try`."""
    if is_url(_named_base(path)):
        note("load", f"fstep export {shlex.quote(to_try)} FOLDER --merge")
    else:
        note("load", _loading_code(path, reward, str(path)))
    if not reward and not _has_own_params(path):
        note("try", f'fstep generate {shlex.quote(to_try)} "a prompt"')


def _named_base(path: Path) -> str:
    """The base that an adapter's config names. Empty for a whole model."""
    with suppress(OSError, ValueError, LookupError, TypeError):
        return str(json.loads((path / ADAPTER_CONFIG).read_bytes())["base_model_name_or_path"])
    return ""


def _loading_code(path: Path, reward: bool, shown_path: str) -> str:
    lines = [exporting.loading_code(path, reward, shown_path)]
    if _has_own_params(path):
        lines = [
            "from safetensors.torch import load_file",
            *lines,
            f"head = load_file({_quoted(f'{shown_path}/{export.FILE}')})  # the objective's own params, by name",
            "def hidden(input_ids):  # what the head reads, at each token",
            "    return model(input_ids=input_ids, output_hidden_states=True).hidden_states[-1].float()",
        ]
    return "\n".join(lines)


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _has_own_params(path: Path) -> bool:
    return (path / export.FILE).is_file()
