"""The model that a run starts from.

A checkpoint of another run is first exported to `start/`. From then on the run reads only that, so the other run may
prune it.
"""

from pathlib import Path

import attrs
import torch

from fstep.models.exporting import exporter
from fstep.models.loading.pretrained import Pretrained, customize, open_pretrained
from fstep.parallel import Mesh
from fstep.run.config.sections import RunConfig
from fstep.run.folder import Record, RunFolder
from fstep.run.results import prompting, restoring, saved_run


def open_model(config: RunConfig) -> Pretrained:
    """The tokenizer and config that the run will have. No weights are read."""
    if record := RunFolder.of(config).branched_from(config.model.name):
        return open_start(config, record)
    if parent := _parent(config):
        return customize(attrs.evolve(restoring.base_of(parent), trained_tokens=()), config.model)
    return customize(open_pretrained(config.model.name, trust=config.model.trust_remote_code), config.model)


def materialize(config: RunConfig, source: Pretrained, mesh: Mesh) -> Pretrained:
    """`source`, with weights that can be read."""
    if (parent := _parent(config)) is None:
        return source
    model, params = restoring.restore(parent, mesh.device, mesh)
    stops = prompting.read(parent.folder).stop_tokens
    exporter.export(model, params, RunFolder.of(config).start, dtype="fp32", stop_tokens=stops)
    return open_start(config, parent.record)


def branch_point(config: RunConfig) -> Path | None:
    """The checkpoint that `model.name` gives, if it has yet to be exported."""
    path = Path(config.model.name).expanduser()
    exported = RunFolder.of(config).branched_from(config.model.name)
    return path if saved_run.is_checkpoint(path) and not exported else None


def open_start(config: RunConfig, record: Record | None = None) -> Pretrained:
    """`record` has the dtype that the model was published in, where `start/` is a wider copy."""
    source = customize(
        open_pretrained(str(RunFolder.of(config).start), trust=config.model.trust_remote_code), config.model
    )
    return attrs.evolve(source, dtype=getattr(torch, record.dtype)) if record else source


def _parent(config: RunConfig) -> saved_run.SavedRun | None:
    return saved_run.find(config.model.name, trust=config.model.trust_remote_code) if branch_point(config) else None
