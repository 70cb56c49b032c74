"""The model that a run starts from.

A checkpoint of another run is first exported to `start/`. From then on the run reads only that, so the other run may
prune it.
"""

from pathlib import Path

import attrs
import torch

from fstep import checkpoint
from fstep.errors import InputError
from fstep.models import exporting, loading
from fstep.models.source import Source, customize, open_source
from fstep.parallel import Mesh
from fstep.run.config import RunConfig
from fstep.run.folder import Record, RunFolder
from fstep.run.parsing import to_config
from fstep.run.recipe import changed_inputs


def open_model(config: RunConfig) -> Source:
    """The tokenizer and config that the run will have. No weights are read."""
    if record := RunFolder.of(config).branched_from(config.model.name):
        return _start(config, record)
    if branch := branch_point(config):
        return customize(attrs.evolve(_parent(branch)[2], trained_tokens=()), config.model)
    return customize(open_source(config.model.name), config.model)


def materialize(config: RunConfig, source: Source, mesh: Mesh) -> Source:
    """`source`, with weights that can be read."""
    if (branch := branch_point(config)) is None:
        return source
    record, parent, base = _parent(branch)
    if changes := changed_inputs(record.fingerprints, {"model": base.fingerprint()}):
        raise InputError(f"{branch} cannot be used, because in its run: {changes[0]}. Restore that model.")
    head, device = parent.objective.head, mesh.device
    model, like = loading.build(base, parent.model, parent.lora, head=head, seed=parent.seed, device=device, mesh=mesh)
    params = checkpoint.load_params(branch, device, mesh, like)
    exporting.export(model, params, RunFolder.of(config).start, dtype="fp32")
    return _start(config, record)


def branch_point(config: RunConfig) -> Path | None:
    """The checkpoint that `model.name` gives, if it has yet to be exported."""
    path = Path(config.model.name).expanduser()
    is_checkpoint = (path / checkpoint.MANIFEST).is_file() and not (path / "config.json").exists()
    return path if is_checkpoint and not RunFolder.of(config).branched_from(config.model.name) else None


def _start(config: RunConfig, record: Record) -> Source:
    source = customize(open_source(str(RunFolder.of(config).start)), config.model)
    return attrs.evolve(source, dtype=getattr(torch, record.dtype))


def _parent(branch: Path) -> tuple[Record, RunConfig, Source]:
    record = RunFolder(branch.resolve().parent.parent).record()
    if record is None:
        raise InputError(
            f"model.name: the checkpoint {branch} is not in its run's folder, which says what model it is."
        )
    parent = to_config(record.config)
    return record, parent, customize(open_source(record.base), parent.model)
