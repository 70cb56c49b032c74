"""The model that a run starts from.

A run must be able to read that model again, to resume and to export. So it keeps a copy in `start/` where no other
files can be relied on: of another run's checkpoint, which that run may prune, and of a model that a program has
loaded, unless the files that it came from hold that very model.
"""

import copy
import glob
import json
import os
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import attrs
import torch
from msgspec.structs import replace

from fstep.core.rng import Key, seeded
from fstep.errors import InputError
from fstep.hf import loaded, weights
from fstep.hf.hub import Repository
from fstep.hf.pretrained import ADAPTER_CONFIG, Pretrained, customize, described, open_pretrained
from fstep.models import exporting
from fstep.parallel import Mesh
from fstep.run import recipe, restoring
from fstep.run.config.sections import IN_MEMORY, RunConfig
from fstep.run.console import note
from fstep.run.folder import RunFolder, SavedRun, find, is_checkpoint, run_of_export
from fstep.run.mirror import RECORD
from fstep.run.record import Record
from fstep.run.request import Request
from fstep.storage import owned


def open_model(config: RunConfig, folder: RunFolder) -> Pretrained:
    """Open the tokenizer and the config that the run will have. No weights are read."""
    if config.model.name == str(folder.start):
        return open_start(config, folder, folder.past())
    if parent := _parent(config):
        # The branch is a new run, with pins of its own.
        base = attrs.evolve(restoring.base_of(parent), trained_tokens=(), token_rows=None, commits={})
        return customize(base, config.model)
    return customize(open_named(config, folder), config.model)


def open_named(config: RunConfig, folder: RunFolder) -> Pretrained:
    """Open `model.name`, at the commit that the run in `folder` began on."""
    model = config.model
    return open_pretrained(model.name, trust=model.trust_remote_code, revision=model.revision, pins=folder.pins())


def materialize(config: RunConfig, folder: RunFolder, source: Pretrained, mesh: Mesh) -> Pretrained:
    """Make the weights of `source` readable, by exporting a checkpoint that the run branches from to `start/`."""
    if (parent := _parent(config)) is None:
        return source
    model, params = restoring.restore(parent, mesh.device, mesh)[:2]
    stops = restoring.stop_tokens(parent.folder, model.tokenizer)
    exporting.export(model, params, folder.start, dtype="fp32", stop_tokens=stops)
    return open_start(config, folder, parent.record)


def is_branch_point(config: RunConfig) -> bool:
    """Whether `model.name` is a checkpoint, which has yet to be exported."""
    return is_checkpoint(Path(config.model.name))


def hold(source: Pretrained, folder: RunFolder, mesh: Mesh, is_trained: bool = False) -> Pretrained:
    """Give the run its own copy of a model that lies in another run, which may be trained on, moved or removed."""

    def copied(name: str, target: Callable[[], Path]) -> str:
        owner = Path(name).parent
        if not (owner.is_absolute() and (owner / RECORD).is_file()) or owner == folder.path.resolve():
            return name
        path = target()
        with owned.write_folder(path, mesh.group) as draft:
            if mesh.rank == 0:
                ignored = shutil.ignore_patterns(".*", "*.gguf")
                shutil.copytree(name, draft, ignore=ignored, copy_function=_link_or_copy, dirs_exist_ok=True)
        return str(path.resolve())

    def by_content(model: Pretrained) -> Callable[[], Path]:
        return lambda: folder.path / f"start-{model.fingerprint()[:8]}"

    target = (lambda: folder.start) if is_trained else by_content(source)
    if source.adapter is None:
        return attrs.evolve(source, base=copied(source.base, target))
    base = copied(source.base, by_content(attrs.evolve(source, adapter=None)))
    adapter = copied(source.adapter, target)
    if base != source.base and Path(adapter).parent == folder.path.resolve():
        mesh.group.on_first_rank(lambda: name_base(Path(adapter), base))
    return attrs.evolve(source, base=base, adapter=adapter)


def name_base(adapter: Path, base: str) -> None:
    """Rewrite the config of an adapter that fstep has written, so that it names `base`."""
    settings = json.loads((adapter / ADAPTER_CONFIG).read_bytes()) | {"base_model_name_or_path": base}
    owned.write_file(adapter, ADAPTER_CONFIG, json.dumps(settings, indent=2).encode())


def _link_or_copy(source: str, target: str) -> None:
    """Link a file of weights, which takes no room. Copy any other: it is small, and people edit it in place."""
    with suppress(OSError):
        if source.endswith(".safetensors"):
            os.link(source, target)
            return
    shutil.copyfile(source, target)


def open_start(config: RunConfig, folder: RunFolder, record: Record | None = None) -> Pretrained:
    """Open `start/`. Where that is a copy in fp32, `record` has the dtype that the model was published in."""
    trust = config.model.trust_remote_code
    source = customize(open_pretrained(str(folder.start), trust=trust, pins=folder.pins()), config.model)
    return attrs.evolve(source, dtype=getattr(torch, record.plan.dtype)) if record else source


def parent_record(config: RunConfig) -> Record | None:
    """The record of the run that `model.name` names, by its folder, its export or a checkpoint."""
    path = Path(config.model.name).expanduser()
    if is_branch_point(config):
        path = path.resolve().parent.parent
    return (run_of_export(str(path)) or RunFolder(path)).record if path.is_dir() else None


def _parent(config: RunConfig) -> SavedRun | None:
    if not is_branch_point(config):
        return None
    return find(config.model.name, trust=config.model.trust_remote_code)


@attrs.frozen(eq=False)
class Unstored:
    """A model that no files hold yet."""

    model: Any
    tokenizer: Any

    def described(self, config: RunConfig) -> Pretrained:
        """Open all of it but its weights."""
        settings = copy.deepcopy(self.model.config)
        trust = config.model.trust_remote_code
        source = described(Repository("the loaded model", "model"), settings, self.tokenizer, trust)
        return customize(source, config.model)

    def store(self, config: RunConfig, folder: RunFolder, mesh: Mesh) -> Pretrained:
        """Save the first rank's model to `start/`, and open that."""
        start = folder.shown(folder.start)
        note("model", f"no files hold this model with this tokenizer, so they are saved to {start}")
        with owned.write_folder(folder.start, mesh.group) as draft:
            if mesh.rank == 0:
                loaded.save(self.model, self.tokenizer, draft)
        return open_start(config, folder)


def adopt(request: Request, mesh: Mesh) -> tuple[Request, Unstored | None]:
    """Set `model.name` to where a program's model is read from. Also returns that model, if no files hold it."""
    config = request.config
    folder = request.folder
    if request.model is None and request.tokenizer is None:
        return request, None
    trust = config.model.trust_remote_code
    if request.model is None:
        source = _named(request.located, folder)
        if loaded.same_tokenizer(loaded.stored_form(request.tokenizer, trust), source):
            return request, None
        model = _read(source)
        frozen = []
    else:
        model = request.model
        frozen = loaded.check(model, trust)
    tokenizer = loaded.tokenizer_of(model, trust) if request.tokenizer is None else request.tokenizer
    tokenizer = loaded.stored_form(tokenizer, trust)

    past = folder.past()
    name = location = past.plan.base if past else model.name_or_path
    if past and (held := folder.held(past.plan.base)):
        name = past.plan.config.model.name
        location = str(held)
    name, is_stored = mesh.group.from_first_rank(
        lambda: (name, bool(location) and loaded.is_stored_in(location, model, tokenizer, trust))
    )
    if past and not is_stored:
        recipe.refuse([f"model: it, or its tokenizer, is not the one in {location} that the run started from"], folder)
    # With an adapter the base is frozen anyway.
    freeze = (*config.model.freeze, *map(glob.escape, () if config.lora else frozen))
    settings = replace(config.model, name=name if is_stored else IN_MEMORY, freeze=tuple(dict.fromkeys(freeze)))
    written = {**request.written, "model.freeze": list(settings.freeze)} if settings.freeze else request.written
    places = {**request.places, name: str(Path(location).absolute())} if is_stored and Path(location).is_dir() else {}
    config = replace(config, model=settings)
    request = attrs.evolve(request, config=config, written=written, places=places or request.places)
    return request, None if is_stored else Unstored(model, tokenizer)


def _named(config: RunConfig, folder: RunFolder) -> Pretrained:
    source = None if is_branch_point(config) else open_named(config, folder)
    if source is None or source.adapter:
        raise InputError("tokenizer: model.name is a checkpoint or an adapter, which has its own. Leave tokenizer out.")
    return source


def _read(source: Pretrained) -> Any:
    with seeded(Key(0)):
        return weights.read_model(source, weights.build_on_meta(source, source.scores), source.scores, Key(0))
