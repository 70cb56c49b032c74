"""A state on disk: safetensors, and a versioned JSON manifest. docs/formats.md describes both."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import torch
from safetensors import SafetensorError
from torch import Tensor

from fstep import atomic, slices, trees
from fstep.cursor import Cursor
from fstep.errors import InputError, check_format
from fstep.optim import SGD, AdamW, Constant, Cosine, Group, Linear, Optimizer, Schedule
from fstep.optim.rule import Rule
from fstep.ranks import ALONE, Ranks, Sharding
from fstep.state import Buffers, Params, TrainState

FORMAT = 1
MANIFEST = "manifest.json"


class _Record(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    pass


class _Custom(_Record, frozen=True, tag_field="kind", tag="custom"):
    name: str


class _Manifest(_Record, frozen=True):
    format: int
    seed: int
    step: int
    updates: int
    cursor: Cursor
    optimizer: AdamW | SGD | _Custom
    schedule: Constant | Linear | Cosine | _Custom
    groups: tuple[Group, ...]
    clip_norm: float
    params: Any
    opt_state: Any
    extra: Any
    tensors: dict[str, slices.Stored]


def save(state: TrainState, path: str | os.PathLike[str]) -> None:
    """Write `state` to the folder `path`, whole or not at all. A checkpoint already there is replaced.

    On a mesh, every rank calls it and writes its part. `extra` is the first rank's.
    """
    path, ranks = Path(path), state._live().ranks
    if path.exists() and not _replaceable(path):
        raise InputError(f"{path} holds something that is not a checkpoint. Save to a new or empty folder.")
    writer = slices.Writer(ranks)
    rule = state._rule
    manifest = _Manifest(
        FORMAT,
        state.seed,
        state.step,
        state.updates,
        state.cursor,
        _tagged(rule.optimizer, AdamW, SGD),
        _tagged(rule.schedule, Constant, Linear, Cosine),
        rule.groups,
        rule.clip_norm,
        trees.encode(state.params, "params", writer.add),
        trees.encode(state.opt_state, "opt_state", writer.add),
        trees.encode(state.extra, "extra", writer.add_first),
        writer.stored,
    )
    with atomic.write_folder(path, ranks.rank == 0, ranks.barrier) as folder:
        writer.write(folder)
        if ranks.rank == 0:
            (folder / MANIFEST).write_bytes(msgspec.json.encode(manifest))


def load(
    path: str | os.PathLike[str],
    *,
    optimizer: Optimizer | None = None,
    schedule: Schedule | None = None,
    device: torch.device | str | None = None,
    mesh: Ranks = ALONE,
    like: Params | None = None,
) -> TrainState:
    """Read a state back, whatever layout wrote it. An optimizer or schedule of your own is code: pass it again.

    Tensors return to the kind of device they were saved from, where there is one. `device` moves the parameters and
    the optimizer's state elsewhere. On a `mesh`, each rank reads the pieces that it holds of the params in `like`, or
    else all of them.
    """
    with _opened(Path(path)) as (manifest, reader):
        if optimizer is None:
            optimizer = _built_in(manifest.optimizer, path, "optimizer")
        if schedule is None:
            schedule = _built_in(manifest.schedule, path, "schedule")
        stored = _names(manifest.params)
        shardings = {name: Sharding(tuple(manifest.tensors[key].shape)) for name, key in stored.items()}
        if like is not None:
            shardings = _fitted(shardings, {name: mesh.split(param)[1] for name, param in like.items()}, path)

        def read(name: str, key: str) -> Tensor:
            follows = tuple(manifest.tensors[key].shape) == shardings[name].shape
            return reader.read(key, mesh.region(shardings[name]) if follows else None, device)

        params = {name: read(name, key) for name, key in stored.items()}
        slots = {name: trees.decode(tree, partial(read, name)) for name, tree in manifest.opt_state["dict"]}
        extra = trees.decode(manifest.extra, reader.read)
    rule = Rule(optimizer, schedule, manifest.groups, manifest.clip_norm)
    buffers = Buffers(params, slots, shardings, mesh)
    return TrainState(buffers, rule, manifest.seed, manifest.step, manifest.updates, manifest.cursor, extra)


def load_params(path: Path, device: torch.device | str, mesh: Ranks = ALONE, like: Params | None = None) -> Params:
    """The parameters alone, split as those in `like` are."""
    with _opened(path) as (manifest, reader):
        params = {}
        for name, key in _names(manifest.params).items():
            sharding = mesh.split(like[name])[1] if like else Sharding(tuple(manifest.tensors[key].shape))
            params[name] = mesh.join(reader.read(key, mesh.region(sharding), device), sharding)
        return params


def _names(params: Any) -> dict[str, str]:
    """The name of each parameter's tensor."""
    return {name: entry["tensor"] for name, entry in params["dict"]}


def _fitted(stored: dict[str, Sharding], wanted: dict[str, Sharding], path: object) -> dict[str, Sharding]:
    ours, theirs = ({(name, sharding.shape) for name, sharding in side.items()} for side in (stored, wanted))
    if ours != theirs:
        raise InputError(
            f"{path} and the model disagree on the weight {min(ours ^ theirs)[0]}. Load it with the model, and the "
            "versions of transformers and peft, that wrote it."
        )
    return wanted


@contextmanager
def _opened(path: Path) -> Iterator[tuple[_Manifest, slices.Reader]]:
    atomic.recover(path)
    if not (path / MANIFEST).is_file():
        raise InputError(f"{path} is not a checkpoint: it has no {MANIFEST}. Give a folder that fstep.save wrote.")
    try:
        content = (path / MANIFEST).read_bytes()
        check_format(msgspec.json.decode(content), FORMAT, path)
        manifest = msgspec.json.decode(content, type=_Manifest)
        with slices.Reader(path, manifest.tensors) as reader:
            yield manifest, reader
    except InputError:
        raise
    except (ValueError, LookupError, TypeError, OSError, SafetensorError) as error:
        raise InputError(f"The checkpoint {path} is damaged ({error}). Move it away to use an earlier one.") from error


def _replaceable(path: Path) -> bool:
    if not path.is_dir():
        return False
    names = {entry.name for entry in path.iterdir()}
    return not names or (MANIFEST in names and all(n == MANIFEST or n.startswith("tensors-") for n in names))


def _tagged(value: object, *built_in: type) -> Any:
    named = getattr(value, "cls", value)
    return value if type(value) in built_in else _Custom(getattr(named, "__qualname__", type(named).__qualname__))


def _built_in(value: Any, path: object, argument: str) -> Any:
    if isinstance(value, _Custom):
        raise InputError(
            f"{path} was saved with the custom {argument} {value.name}. Pass it: load(path, {argument}=...)."
        )
    return value
