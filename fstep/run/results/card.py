"""The model card of an export."""

import json
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from fstep import __version__
from fstep.models.exporting import check, own_params
from fstep.run.folder import RunFolder
from fstep.run.reports import history
from fstep.run.reports.notes import number
from fstep.storage import owned
from fstep.validation.errors import InputError


def loader(path: Path, reward: bool) -> str:
    """Python that loads an export."""
    library, name, options = check.loader(path, reward)
    if any(path.glob("*.py")) and owned.description(path).get("own_code", True):
        options |= {"trust_remote_code": True}
    keywords = "".join(f", {key}={value}" for key, value in options.items())
    return f"from {library} import {name}\nmodel = {name}.from_pretrained({{}}{keywords})"


def card(folder: RunFolder, step: int, path: Path, base: str, reward: bool, remarks: Iterable[str]) -> str:
    """The recipe is run.json's, which holds no secret."""
    record, adapter = folder.record(), (path / "adapter_config.json").is_file()
    assert record is not None
    kind, on_hub = record.config["objective"]["kind"], not Path(base).is_absolute()
    task = "image-text-to-text" if record.config["model"].get("pictures") else "text-generation"
    header = {
        **({"base_model": base} if on_hub else {}),
        "library_name": "peft" if adapter else "transformers",
        "pipeline_tag": "text-classification" if reward else task,
        "tags": ["fstep", *([] if ":" in kind else [kind])],
    }
    row = {}
    with suppress(InputError):  # a damaged log is no reason to withhold the weights
        row = next((row for row in history.read(folder) if row["step"] == step), {})
    shown = [key for key in row if key in ("epoch", "total_tokens", "loss", "reward") or key.startswith("eval/")]
    figures = [f"| `{key}` | {number(row[key])} |" for key in shown if not key.endswith("_seconds")]
    what = "A LoRA adapter for" if adapter else "A fine-tune of"
    parts = [
        "\n".join(["---", *(f"{key}: {json.dumps(value)}" for key, value in header.items()), "---"]),
        f"# {folder.path.resolve().name}",
        f"{what} `{base}`: step {step:,} of a `{kind}` run, exported by fstep {__version__}.",
        *remarks,
        "```python\n" + loader(path, reward).format('"path/to/this/folder"') + "\n```",
        (path / own_params.FILE).is_file()
        and f"The objective's own weights, such as a head, are in `{own_params.FILE}`. That call does not load them.",
        figures and "\n".join(["| the run's own figures, before the export | |", "|---|---|", *figures]),
        "## Recipe\n\n`fstep train` takes this config as a JSON file.",
        f"```json\n{json.dumps(record.config, indent=2, ensure_ascii=False)}\n```",
    ]
    return "\n\n".join(part for part in parts if part) + "\n"
