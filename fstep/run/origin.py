"""The model that a run starts from. A checkpoint of another run is first exported to `start/`, where it is safe."""

from pathlib import Path

import attrs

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
    if (branch := _branch_point(config)) is None:
        return customize(open_source(config.model.name), config.model)
    source = attrs.evolve(_parent(branch)[2], trained_tokens=())
    return customize(source, config.model)


def materialize(config: RunConfig, source: Source, mesh: Mesh) -> Source:
    """`source`, with weights that can be read."""
    if (branch := _branch_point(config)) is None:
        return source
    record, parent, base = _parent(branch)
    if changes := changed_inputs(record.fingerprints, {"model": base.fingerprint()}):
        raise InputError(f"{branch} cannot be used, because in its run: {changes[0]}. Restore that model.")
    head, device = parent.objective.head, mesh.device
    model, like = loading.build(base, parent.model, parent.lora, head=head, seed=parent.seed, device=device, mesh=mesh)
    params = checkpoint.load_params(branch, device, mesh, like)
    exporting.export(model, params, start(config), dtype="fp32")
    return attrs.evolve(customize(open_source(str(start(config))), config.model), dtype=base.dtypes()[0])


def start(config: RunConfig) -> Path:
    return Path(config.output).expanduser() / "start"


def _branch_point(config: RunConfig) -> Path | None:
    path = Path(config.model.name).expanduser()
    return path if (path / checkpoint.MANIFEST).is_file() and not (path / "config.json").exists() else None


def _parent(branch: Path) -> tuple[Record, RunConfig, Source]:
    record = RunFolder(branch.resolve().parent.parent).record()
    if record is None:
        raise InputError(
            f"model.name: the checkpoint {branch} is not in its run's folder, which says what model it is."
        )
    parent = to_config(record.config)
    return record, parent, customize(open_source(record.base), parent.model)
