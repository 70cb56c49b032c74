"""From a run's saved weights to a model and its params, with none of the run's data or code."""

from pathlib import Path

import attrs
import torch
from msgspec.structs import replace

from fstep.core.state import Params
from fstep.models.config import HeadKind, LoraConfig, ModelConfig
from fstep.models.execution import Execution
from fstep.models.exporting import own_params
from fstep.models.loading import loader
from fstep.models.loading.pins import UNPINNED, Pins
from fstep.models.loading.pretrained import Pretrained, customize, open_pretrained
from fstep.models.model import Model
from fstep.parallel import Mesh
from fstep.run.recipe import changed_inputs
from fstep.run.results import prompting
from fstep.run.results.saved_run import SavedRun
from fstep.storage import checkpoint
from fstep.validation.errors import InputError


def base_of(result: SavedRun) -> Pretrained:
    """The model that the run started from, with the tokens and the template that it trained with."""
    settings, template = result.config.model, prompting.read(result.folder).chat_template
    if Path(result.base).is_absolute() and not Path(result.base).exists():
        raise InputError(
            f"{result.folder.path} started from {result.base}, which is not there. Put it back; or for export and "
            "generate, give its new place as --base."
        )
    revision = settings.revision if result.base == settings.name else None
    base = open_pretrained(result.base, trust=result.trust, revision=revision, pins=result.record.pins)
    own = template if settings.chat_template and isinstance(template, str) else None  # the processor gets it too
    source = customize(base, replace(settings, chat_template=own) if template else settings)
    if template:
        source.tokenizer.chat_template = template
    return attrs.evolve(source, dtype=getattr(torch, result.record.dtype))


def check_base(result: SavedRun, base: Pretrained) -> None:
    if changes := changed_inputs(result.config, result.record.fingerprints, {"model": base.fingerprint()}):
        raise InputError(
            f"{result.checkpoint} cannot be used, because in its run: {changes[0]}. Restore that model, {result.base}."
        )


def restore(
    result: SavedRun,
    device: torch.device,
    mesh: Mesh | None = None,
    *,
    quantized: bool = True,
    how: Execution | None = None,
    pictures: bool | None = None,
) -> tuple[Model, Params, Params | None]:
    """The model, its params, and those that the run began with, unless it has only its export left.

    Without `quantized`, an adapter that trained on a 4-bit base is put on that base's original weights.
    """
    config = result.config
    settings = config.model if quantized else replace(config.model, quantize=None)
    settings = settings if pictures is None else replace(settings, pictures=pictures)
    if result.checkpoint is None:
        export = str(result.folder.export)
        return *published(
            export, device, settings.quantize, result.trust, how, result.record.pins, settings.pictures
        ), None
    # On one rank the checkpoint is read first, since a run that is going on may soon prune it.
    params = None if mesh and mesh.size > 1 else checkpoint.load_params(result.checkpoint, "cpu")
    check_base(result, base := base_of(result))
    head = config.objective.head
    model, like = loader.build(
        base, settings, config.lora, head=head, seed=config.seed, device=device, execution=how, mesh=mesh
    )
    if params is None:
        assert mesh is not None
        params = checkpoint.load_params(result.checkpoint, device, mesh, like)
    own = model.own_params(params)
    if differing := {(n, p.shape) for n, p in params.items() if n not in own} ^ {(n, p.shape) for n, p in like.items()}:
        raise InputError(
            f"{result.checkpoint} and the model disagree on the weight {min(differing)[0]}. Use the versions of "
            "transformers and peft that wrote it."
        )
    return model, {name: param.to(device) for name, param in params.items()}, like


def published(
    name: str,
    device: torch.device,
    quantize: str | None = None,
    trust: bool = False,
    how: Execution | None = None,
    pins: Pins = UNPINNED,
    pictures: bool | None = None,
) -> tuple[Model, Params]:
    """A model or an adapter as transformers or peft has it."""
    source = open_pretrained(name, "the model", trust=trust, pins=pins)
    head: HeadKind = "reward" if source.scores else "lm"
    settings = ModelConfig(
        name=name,
        quantize="nf4" if quantize and source.adapter else None,
        router_balance=0.0,
        dropout=False,
        pictures=pictures,
    )
    model, params = loader.build(
        source, settings, LoraConfig() if source.adapter else None, head=head, device=device, execution=how
    )
    return model, {**params, **model.own_params(own_params.read(source))}
