"""Merging an adapter that has no run: one of fstep's exports, or one that another tool wrote with peft."""

from pathlib import Path

import attrs
import torch
from torch import Tensor

from fstep.core.state import Params
from fstep.errors import InputError
from fstep.hf import export
from fstep.hf.config import HeadKind, LoraConfig, ModelConfig
from fstep.hf.pretrained import Pretrained, open_pretrained
from fstep.models import exporting, loading
from fstep.models.model import Model
from fstep.run import card, migrate, modelfile, publishing
from fstep.run.config.sections import ExportConfig
from fstep.run.console import note
from fstep.run.publishing import Evidence
from fstep.storage import owned


def open_adapter(adapter: Path, base: str | None, trust: bool) -> Pretrained:
    """Open an adapter, on `base` if that is given."""
    export.check_whole()
    return open_pretrained(str(adapter), "the adapter", trust=trust, base=base)


def merge(source: Pretrained, path: Path, options: ExportConfig, original_base: bool) -> Evidence:
    """Export an adapter as a whole model. It is checked on a fixed paragraph, and that evidence is returned."""
    assert source.adapter is not None
    description = migrate.adapter_description(owned.description(Path(source.adapter)))
    quantized = description["qlora"]
    if original_base and not quantized:
        raise InputError(f"--original-base is for QLoRA, and {source.adapter} does not say that it is. Leave it out.")
    model, params = _load(source, quantized)
    sequences = publishing.paragraph(model)
    trained = exporting.outputs(model, params, sequences)
    del model, params  # so that one model is in memory at a time
    evidence = Evidence(sequences, _outputs_of_base(source, quantized, sequences), trained)

    model, params = _load(source, quantized and not original_base)
    remarks = publishing.write_checked(model, params, path, options, evidence, (), 0, original_base)
    chat = description.get("chat")
    template_options = description.get("template_options", {})
    owned.describe(path, chat=chat, template_options=template_options)
    remarks["ollama"] = modelfile.add(path, model, chat, template_options, ())
    for label, text in remarks.items():
        note(label, text)
    text = card.compose_merged(path, source.base if source.files.commit else None, source.scores, remarks.values())
    owned.write_file(path, card.FILE, text.encode())
    note("exported", f"{source.adapter}, merged into {source.base}, to {path}")
    card.say_how_to_load(path, source.scores, str(path))
    return evidence


def _outputs_of_base(source: Pretrained, quantized: bool, sequences: exporting.Ids) -> Tensor | None:
    """The outputs without the adapter. A reward model has none, since its head came with the adapter."""
    if source.scores:
        return None
    return exporting.outputs(*_load(attrs.evolve(source, adapter=None), quantized), sequences)


def _load(source: Pretrained, quantized: bool) -> tuple[Model, Params]:
    settings = ModelConfig(name=source.base, quantize="nf4" if quantized else None, router_balance=0.0, dropout=False)
    # Only an adapter's base can be quantized, and a new adapter changes no output.
    lora = LoraConfig() if source.adapter or quantized else None
    head: HeadKind = "reward" if source.scores else "lm"
    model, params = loading.build(source, settings, lora, head=head, device=torch.device("cpu"))
    return model, {**params, **model.own_params(export.read(source))}
