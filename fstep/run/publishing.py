"""A run's export, with its model card: at the run's end, and for `fstep export`."""

import json
import shlex
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Annotated, NamedTuple

import msgspec
import torch
from msgspec.structs import asdict
from torch import Tensor

from fstep import __version__
from fstep.core.state import Params
from fstep.data.example import Example
from fstep.errors import InputError, check_format
from fstep.hf import export as own_params
from fstep.hf.quantized import FourBit, Quantized
from fstep.models import exporting as check
from fstep.models import exporting as exporter
from fstep.models.exporting import Ids
from fstep.models.model import Model
from fstep.run import history, restoring
from fstep.run import metrics as hardware
from fstep.run.config.sections import ExportConfig
from fstep.run.console import note, number
from fstep.run.folder import RunFolder
from fstep.run.saved_run import SavedRun
from fstep.storage import owned

# The model card of an export.


def loader(path: Path, reward: bool) -> str:
    """Python that loads an export."""
    library, name, options = check.loader(path, reward)
    if any(path.glob("*.py")) and owned.description(path).get("own_code", True):
        options |= {"trust_remote_code": True}
    keywords = "".join(f", {key}={value}" for key, value in options.items())
    return f"from {library} import {name}\nmodel = {name}.from_pretrained({{}}{keywords})"


def card(folder: RunFolder, step: int, path: Path, base: str, reward: bool, remarks: Iterable[str]) -> str:
    """The recipe is run.json's, which holds no secret."""
    record, adapter = folder.record, (path / "adapter_config.json").is_file()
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


# An export's check of itself: the sequences that it uses, and what it tells the user.


FORMAT = 1
SEQUENCES, TOKENS = 4, 96
_FILE = "check.json"
_ENOUGH = (0.9, 1.1)
PARAGRAPH = (
    "The ferry leaves at half past seven, so we should be at the harbour by seven. If 3 tickets cost 27 euros, then "
    "one costs 9. Question: why does ice float? Answer: because water expands as it freezes, and ice is less dense.\n"
    "def mean(values):\n    return sum(values) / len(values)\n"
)
"""For a run that stored no sequences."""


class _Stored(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    format: int
    sequences: list[Annotated[list[Annotated[int, msgspec.Meta(ge=0)]], msgspec.Meta(min_length=2)]]
    start: list[float] | None = None


class Baseline(NamedTuple):
    """Some sequences, and their `check.outputs` before training."""

    sequences: Ids
    start: Tensor | None


class Evidence(NamedTuple):
    """A baseline, and the same outputs after training."""

    sequences: Ids
    start: Tensor | None
    trained: Tensor


class Verdict(NamedTuple):
    report: str
    warning: str | None = None


def baseline(model: Model, start: Params, examples: Iterable[Example], earlier: RunFolder | None) -> Baseline:
    """Only a run's first start has to compute it. A later one finds it in the folder, `earlier`."""
    held = stored(earlier) if earlier else Baseline([], None)
    if held.sequences and held.start is not None:
        return held
    sequences = or_paragraph(held.sequences or _sequences_of(examples), model)
    return Baseline(sequences, check.outputs(model, start, sequences))


def _sequences_of(examples: Iterable[Example]) -> Ids:
    """Of each, the tokens that lead up to its last target, after its pictures."""
    found = []
    for tokens in (tokens for example in examples for tokens in example.sequences if len(tokens) > 1):
        end = int(tokens.targets[-1]) + 1 if len(tokens.targets) else len(tokens)
        found.append(tokens.ids[max(0, end - TOKENS, *(m.end for m in tokens.media if m.end < end)) : end].tolist())
    return [ids for ids in found if len(ids) > 1][:SEQUENCES]


def store_baseline(found: Baseline, folder: RunFolder) -> None:
    """So that `fstep export` needs none of the run's data, and a resume no pass of the starting model."""
    start = found.start.tolist() if found.start is not None and found.start.isfinite().all() else None
    content = msgspec.json.encode(_Stored(FORMAT, [list(ids) for ids in found.sequences], start)) + b"\n"

    def is_ours(_: bytes) -> bool:
        return not folder.past() or stored(folder).sequences == found.sequences

    owned.replace_file(folder.path / _FILE, content, is_ours)


def stored(folder: RunFolder) -> Baseline:
    if not (path := folder.path / _FILE).is_file():
        return Baseline([], None)
    try:
        check_format(msgspec.json.decode(path.read_bytes()), FORMAT, path)
        held = msgspec.json.decode(path.read_bytes(), type=_Stored)
    except msgspec.DecodeError as error:
        raise InputError(f"{path} is damaged ({error}). Remove it: it only serves to check an export.") from None
    return Baseline(held.sequences, None if held.start is None else torch.tensor(held.start, dtype=torch.float64))


def or_paragraph(sequences: Ids, model: Model) -> Ids:
    return sequences or [model.tokenizer.encode(PARAGRAPH)[: model.info.context_length]]


def quantized_by_us(model: Model) -> bool:
    """By model.quantize, and not by the base's makers."""
    formats = (weight.format for weight in model.frozen.values() if isinstance(weight, Quantized))
    return any(isinstance(format, FourBit) and not format.dtype for format in formats)


def verdict(model: Model, evidence: Evidence, path: Path, options: ExportConfig, four_bit: bool) -> Verdict:
    """`four_bit` says that the export's base is not the 4-bit one that trained."""
    reward, library = model.info.head == "reward", check.loader(path, False).library
    vision = model.capabilities.vision
    needed = 1.25 * 4 * sum(p.numel() for p in model.meta_model.module.parameters())
    if needed > (free := hardware.free_host_memory()):
        sizes = f"{needed / 1e9:.1f} GB of host memory, and {free / 1e9:.1f} GB are free"
        return Verdict(f"The export's check was skipped: it needs {sizes}.")
    try:
        exported = check.outputs_of_export(
            path, reward, evidence.sequences, model.pretrained.trust, vision.processor.sample if vision else None
        )
    except Exception as error:  # the export is whole, and a run must not fail to finish over a remark on it
        failure = f"Plain {library} could not run the export here: {error!r:.200}"
        return Verdict("The export could not be checked.", f"{failure}. Load it yourself before you remove the run.")
    if not exported.isfinite().all():
        cause = "Export with a wider dtype" if evidence.trained.isfinite().all() else "Export an earlier checkpoint"
        return Verdict(
            f"In plain {library}, the export's outputs are not finite.", f"The export is of no use. {cause}."
        )
    found = check.compare(evidence.start, evidence.trained, exported)
    what = (
        f"the scores of {found.outputs} sequence(s)" if reward else f"the log-probabilities of {found.outputs} tokens"
    )
    what += " (a picture's among them)" * bool(vision)
    if found.kept is None:
        unchanged = "" if found.change is None else " Training has not changed them."
        return Verdict(f"In plain {library}, {what} lie {found.distance:.2g} from the trained ones (RMS).{unchanged}")
    report = (
        f"In plain {library}, the export keeps {found.kept:.0%} of what training changed.\n"
        f"Training moved {what} by {found.change:.2g}, and the export's lie {found.distance:.2g} from them (RMS)."
    )
    return Verdict(report, None if _ENOUGH[0] <= found.kept <= _ENOUGH[1] else _remedy(options, four_bit))


def _remedy(options: ExportConfig, four_bit: bool) -> str:
    if four_bit:
        remedy = "Merge it into the 4-bit weights that trained: export.merge=true, or fstep export --merge alone."
    elif options.dtype == "fp32":
        remedy = "Its weights are not rounded, so the two compute differently. fstep verify tests the plain path."
    else:
        key, flag = ("rounding", "stochastic") if options.rounding == "nearest" else ("dtype", "fp32")
        remedy = f"Export it again with export.{key}={flag}, or fstep export --{key} {flag}."
    return f"The export is not the model that was evaluated. {remedy}"


def publish(
    model: Model,
    params: Params,
    folder: RunFolder,
    step: int,
    seed: int,
    path: Path,
    options: ExportConfig,
    evidence: Evidence,
    original_base: bool = False,
) -> None:
    """On a mesh every rank calls it. With `original_base`, `model` has the weights that the run quantized."""
    stops = restoring.read_prompting(folder).stop_tokens
    exporter.export(model, params, path, stop_tokens=stops, seed=seed, **asdict(options))
    if model.ranks.rank:
        return
    base, quantized, remark = model.pretrained.base, quantized_by_us(model), None
    if original_base:
        remark = f"The adapter is merged into the original weights of {base}, not the 4-bit ones that it trained on."
    elif quantized and options.merge:
        remark = f"The adapter is merged into the 4-bit weights of {base} that it trained on, dequantized."
    elif quantized:
        remark = f"The adapter trained on {base} in 4 bits (NF4). On the original weights its outputs differ."
    judged = verdict(model, evidence, path, options, original_base or (quantized and not options.merge))
    remarks = {
        label: text for label, text in zip(("qlora", "check", "warning"), (remark, *judged), strict=True) if text
    }
    for label, text in remarks.items():
        note(label, text)
    text = card(folder, step, path, base, model.info.head == "reward", remarks.values())
    owned.write_file(path, "README.md", text.encode())


def export(result: SavedRun, path: Path, options: ExportConfig, original_base: bool) -> None:
    """On the CPU, so that a run which is going on keeps its device."""
    device = torch.device("cpu")
    model, params, start = restoring.restore(result, device)
    sequences = or_paragraph(stored(result.folder).sequences, model)
    before = check.outputs(model, start, sequences) if start else None
    del start
    evidence = Evidence(sequences, before, check.outputs(model, params, sequences))
    if original_base:
        del model, params
        model, params = restoring.restore(result, device, quantized=False)[:2]
    publish(model, params, result.folder, result.step, result.config.seed, path, options, evidence, original_base)
    note("exported", f"step {result.step} of {result.folder.path} to {path}")
    say_how_to_load(path, model.info.head == "reward", path)


def say_how_to_load(path: Path, reward: bool, to_try: Path) -> None:
    note("load", loader(path, reward).format(json.dumps(str(path), ensure_ascii=False)))
    if not reward:
        note("try", f'fstep generate {shlex.quote(str(to_try))} "a prompt"')
