"""A run's export, with its model card: at the run's end, and for `fstep export`."""

import json
import shlex
from pathlib import Path

import torch
from msgspec.structs import asdict

from fstep.core.state import Params
from fstep.models.exporting import check, exporter
from fstep.models.model import Model
from fstep.run.config.sections import ExportConfig
from fstep.run.folder import RunFolder
from fstep.run.reports.notes import note
from fstep.run.results import card, checking, prompting, restoring
from fstep.run.results.saved_run import SavedRun
from fstep.storage import owned


def publish(
    model: Model,
    params: Params,
    folder: RunFolder,
    step: int,
    path: Path,
    options: ExportConfig,
    evidence: checking.Evidence,
    original_base: bool = False,
) -> None:
    """On a mesh every rank calls it. With `original_base`, `model` has the weights that the run quantized."""
    record, stops = folder.record(), prompting.read(folder).stop_tokens
    exporter.export(
        model, params, path, stop_tokens=stops, seed=record.config["seed"] if record else 0, **asdict(options)
    )
    if model.ranks.rank:
        return
    base, quantized, remark = model.pretrained.base, checking.quantized_by_us(model), None
    if original_base:
        remark = f"The adapter is merged into the original weights of {base}, not the 4-bit ones that it trained on."
    elif quantized and options.merge:
        remark = f"The adapter is merged into the 4-bit weights of {base} that it trained on, dequantized."
    elif quantized:
        remark = f"The adapter trained on {base} in 4 bits (NF4). On the original weights its outputs differ."
    verdict = checking.verdict(model, evidence, path, options, original_base or (quantized and not options.merge))
    remarks = {
        label: text for label, text in zip(("qlora", "check", "warning"), (remark, *verdict), strict=True) if text
    }
    for label, text in remarks.items():
        note(label, text)
    text = card.card(folder, step, path, base, model.info.head == "reward", remarks.values())
    owned.write_file(path, "README.md", text.encode())


def export(result: SavedRun, path: Path, options: ExportConfig, original_base: bool) -> None:
    """On the CPU, so that a run which is going on keeps its device."""
    device, stored = torch.device("cpu"), checking.stored(result.folder).sequences
    model, params, start = restoring.restore(result, device)
    sequences = checking.or_paragraph(stored, model)
    before = check.outputs(model, start, sequences) if start else None
    del start
    evidence = checking.Evidence(sequences, before, check.outputs(model, params, sequences))
    if original_base:
        del model, params
        model, params = restoring.restore(result, device, quantized=False)[:2]
    publish(model, params, result.folder, result.step, path, options, evidence, original_base)
    note("exported", f"step {result.step} of {result.folder.path} to {path}")
    say_how_to_load(path, model.info.head == "reward", path)


def say_how_to_load(path: Path, reward: bool, to_try: Path) -> None:
    note("load", card.loader(path, reward).format(json.dumps(str(path), ensure_ascii=False)))
    if not reward:
        note("try", f'fstep generate {shlex.quote(str(to_try))} "a prompt"')
