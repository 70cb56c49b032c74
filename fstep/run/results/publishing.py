"""A run's export, with its model card: at the run's end, and for `fstep export`."""

import json
import shlex
from pathlib import Path

import torch
from msgspec.structs import asdict
from torch import Tensor

from fstep.core.state import Params
from fstep.models.exporting import drift, exporter
from fstep.models.model import Model
from fstep.models.quantized import FourBit, Quantized
from fstep.run.config.sections import ExportConfig
from fstep.run.folder import RunFolder
from fstep.run.reports.notes import note
from fstep.run.results import card, prompting, restoring
from fstep.run.results.saved_run import SavedRun
from fstep.storage import owned


def publish(
    model: Model,
    params: Params,
    folder: RunFolder,
    step: int,
    path: Path,
    options: ExportConfig,
    four_bit: Tensor | None = None,
) -> None:
    """On a mesh every rank calls it. `four_bit` is `drift.outputs` as trained, if `model` is no longer quantized."""
    own = (
        isinstance(w, Quantized) and isinstance(w.format, FourBit) and not w.format.dtype for w in model.frozen.values()
    )
    quantized, base = any(own), model.pretrained.base  # by model.quantize, and not by the base's makers
    trained = drift.outputs(model, params) if quantized and options.merge else four_bit
    record, stops = folder.record(), prompting.read(folder).stop_tokens
    exporter.export(
        model, params, path, stop_tokens=stops, seed=record.config["seed"] if record else 0, **asdict(options)
    )
    if model.ranks.rank:
        return
    remark = None
    if trained is not None:
        used = f"the 4-bit weights of {base} that it trained on, dequantized"
        used = used if quantized else f"the original weights of {base}, not the 4-bit ones that it trained on"
        remark = f"The adapter is merged into {used}.\n{drift.describe(model, trained, path)}"
    elif quantized:
        remark = f"The adapter trained on {base} in 4 bits (NF4). On the original weights its outputs differ."
    if remark:
        note("qlora", remark)
    owned.write_file(
        path, "README.md", card.card(folder, step, path, base, model.info.head == "reward", remark).encode()
    )


def export(result: SavedRun, path: Path, options: ExportConfig, original_base: bool) -> None:
    """On the CPU, so that a run which is going on keeps its device."""
    device, four_bit = torch.device("cpu"), None
    model, params = restoring.restore(result, device)
    if original_base:
        four_bit = drift.outputs(model, params)
        del model, params
        model, params = restoring.restore(result, device, quantized=False)
    publish(model, params, result.folder, result.step, path, options, four_bit)
    note("exported", f"step {result.step} of {result.folder.path} to {path}")
    say_how_to_load(path, model.info.head == "reward", path)


def say_how_to_load(path: Path, reward: bool, to_try: Path) -> None:
    note("load", card.loader(path, reward).format(json.dumps(str(path), ensure_ascii=False)))
    if not reward:
        note("try", f'fstep generate {shlex.quote(str(to_try))} "a prompt"')
