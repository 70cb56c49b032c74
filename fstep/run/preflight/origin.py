"""The model that a run starts from.

A checkpoint of another run is first exported to `start/`. From then on the run reads only that, so the other run may
prune it.
"""

from pathlib import Path

import attrs
import torch

from fstep.conventions import CONVENTIONS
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
        # The branch is a new run, with pins of its own.
        base = attrs.evolve(restoring.base_of(parent), trained_tokens=(), conventions=CONVENTIONS, commits={})
        return customize(base, config.model)
    return customize(open_named(config), config.model)


def open_named(config: RunConfig) -> Pretrained:
    """`model.name`, as the run in the config's output folder began on it."""
    model, pins = config.model, RunFolder.of(config).pins()
    return open_pretrained(model.name, trust=model.trust_remote_code, revision=model.revision, pins=pins)


def materialize(config: RunConfig, source: Pretrained, mesh: Mesh) -> Pretrained:
    """`source`, with weights that can be read."""
    if (parent := _parent(config)) is None:
        return source
    model, params = restoring.restore(parent, mesh.device, mesh)[:2]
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
    folder, trust = RunFolder.of(config), config.model.trust_remote_code
    source = customize(open_pretrained(str(folder.start), trust=trust, pins=folder.pins()), config.model)
    return attrs.evolve(source, dtype=getattr(torch, record.dtype)) if record else source


def _parent(config: RunConfig) -> saved_run.SavedRun | None:
    return saved_run.find(config.model.name, trust=config.model.trust_remote_code) if branch_point(config) else None
