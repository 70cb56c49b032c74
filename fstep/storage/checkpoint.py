"""A state on disk: safetensors, and a versioned JSON manifest. docs/formats.md describes both."""

import errno
import os
import re
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Annotated, Any, get_args

import attrs
import msgspec
import torch
from safetensors import SafetensorError
from torch import Tensor

from fstep.core.loss_scale import LossScale
from fstep.core.offload import StateOffload
from fstep.core.rank_group import RankGroup
from fstep.core.ranks import ALONE, Ranks, Sharding
from fstep.core.state import Cursor, LocalState, Params, TrainState
from fstep.errors import InputError
from fstep.optim import SGD, AdamW, Constant, Cosine, Group, Linear, Muon, Optimizer, Schedule, WarmupStableDecay
from fstep.optim.optimizers import is_elementwise
from fstep.optim.rule import Rule
from fstep.storage import files as atomic
from fstep.storage import files as checksums
from fstep.storage import manifest as manifests
from fstep.storage import owned
from fstep.storage import tensors as shards
from fstep.storage import tensors as trees
from fstep.storage.manifest import FILE as MANIFEST
from fstep.storage.manifest import FORMAT

Upgrade = Callable[[dict[str, Any]], dict[str, Any]]
"""Rewrites a manifest as it is read."""

_Count = Annotated[int, msgspec.Meta(ge=0)]


class DamageError(InputError):
    def __init__(self, path: Path, reason: str) -> None:
        super().__init__(f"The checkpoint {path} is damaged ({reason}). Restore it from a copy, or use an earlier one.")
        self.reason = reason


class _Record(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    pass


class _Custom(_Record, frozen=True, tag_field="kind", tag="custom"):
    name: str


_Optimizer = AdamW | SGD | Muon | _Custom
_Schedule = Constant | Linear | Cosine | WarmupStableDecay | _Custom


class _Group(_Record, frozen=True):
    pattern: str
    lr: float | None = None
    weight_decay: float | None = None
    frozen: bool = False
    optimizer: _Optimizer | msgspec.UnsetType = msgspec.UNSET


class _Manifest(_Record, frozen=True):
    format: Annotated[int, msgspec.Meta(ge=1)]
    seed: int
    step: _Count
    updates: _Count
    cursor: Cursor
    optimizer: _Optimizer
    schedule: _Schedule
    groups: tuple[_Group, ...]
    clip_norm: float
    metrics: dict[str, float | None]
    params: Any
    opt_state: Any
    extra: Any
    tensors: dict[str, shards.Stored]
    loss_scale: LossScale | None = None
    progress: Any = None


@attrs.frozen(eq=False)
class Snapshot:
    """One rank's part of a checkpoint, ready to be written once."""

    _manifest: _Manifest
    _writer: shards.ShardWriter

    def write(self, path: Path, group: RankGroup) -> None:
        """Write the checkpoint. Every rank calls it, and they meet only through `group`."""
        with atomic.writing(path, group):
            if group.rank == 0 and path.exists() and not replaceable(path):
                raise InputError(f"{path} holds something that is not a checkpoint. Save to a new or empty folder.")
        with atomic.write_folder(path, group, _discard) as folder:
            with atomic.writing(path, group):
                own = self._writer.write(folder)
            digests = {name: digest for written in group.all_gather(own) for name, digest in written.items()}
            if group.rank == 0:
                (folder / MANIFEST).write_bytes(msgspec.json.encode(self._manifest))
                checksums.write(folder, digests | {MANIFEST: checksums.digest(folder / MANIFEST)})


def save(state: TrainState, path: str | os.PathLike[str]) -> None:
    """Write a checkpoint, whole or not at all. On a mesh every rank calls it, and `extra` is the first rank's.

    Args:
        state: What to save.
        path: A new or empty folder, or a checkpoint to replace. One whose files you changed is kept beside it.

    Example:
        >>> fstep.save(fstep.init({"w": torch.ones(2)}, fstep.optim.SGD(lr=0.1)), "checkpoint")
        >>> sorted(os.listdir("checkpoint"))
        ['SHA256SUMS', 'manifest.json', 'tensors-0.safetensors']
    """
    snapshot(state, {}, copy=False).write(Path(path), state.local().ranks.group)


def snapshot(state: TrainState, metrics: dict[str, float | None], *, copy: bool) -> Snapshot:
    """With `copy` it shares no memory with `state`, which may then be donated."""
    ranks = state.local().ranks
    writer = shards.ShardWriter(ranks, copy)
    rule, pieces = state.rule, state.slot_shardings()
    manifest = _Manifest(
        FORMAT,
        state.seed,
        state.step,
        state.updates,
        state.cursor,
        _tagged(rule.optimizer, _Optimizer),
        _tagged(rule.schedule, _Schedule),
        tuple(map(_stored_group, rule.groups)),
        rule.clip_norm,
        metrics,
        trees.encode(state.params, "params", writer.add),
        # As they lie: joining the pieces would bring offloaded ones to the device.
        trees.encode(state.local().slots, "opt_state", lambda name, slot: writer.add(name, slot, pieces.get(id(slot)))),
        trees.encode(state.extra, "extra", writer.add_first),
        writer.stored,
        state.loss_scale,
        trees.encode(state.progress, "progress", writer.add_first),
    )
    return Snapshot(manifest, writer)


def verify(path: Path, ranks: Ranks = ALONE, step: int | None = None) -> None:
    """Check each file against its checksum. The ranks share the files among them, and all raise or none does."""
    found = None
    try:
        with _reading(path):
            manifest, digests = _manifest(path), checksums.read(path)
            for name in [*shards.files(manifest.tensors), MANIFEST][ranks.rank :: ranks.size]:
                checksums.check(path / name, digests)
            if step not in (None, manifest.step):
                raise ValueError(f"it holds step {manifest.step}")
    except InputError as error:
        found = {"damage": error.reason} if isinstance(error, DamageError) else {"refusal": str(error)}
    problems = {kind: text for problem in ranks.all_gather_json(found)[::-1] for kind, text in (problem or {}).items()}
    if problems:
        raise InputError(problems["refusal"]) if "refusal" in problems else DamageError(path, problems["damage"])


def load(
    path: str | os.PathLike[str],
    *,
    optimizer: Optimizer | None = None,
    schedule: Schedule | None = None,
    groups: Iterable[Group] | None = None,
    device: torch.device | str | None = None,
    mesh: Ranks = ALONE,
    like: Params | None = None,
    check: bool = True,
    extra_type: Any = None,
    offload: bool = False,
) -> TrainState:
    """Read a state back, whatever layout wrote it.

    Args:
        path: A folder that `fstep.save` or a run wrote.
        optimizer: Your own optimizer is code, so pass it again. Default: the built-in one that was saved.
        schedule: The same for a schedule.
        groups: The same, if a group has your own optimizer.
        device: Where the params and the optimizer's state go. Default: the kind of device that they were saved from.
        mesh: The ranks that share the state. Every one of them calls `load`.
        like: On a mesh, params that are split as the loaded ones should be. Default: every rank reads them whole.
        check: Whether to verify the checksums, which takes one more pass over the files.
        extra_type: The type of an `extra` that holds attrs classes. Without it they come back as dicts.
        offload: As for `fstep.init`.

    Example:
        >>> fstep.save(fstep.init({"w": torch.ones(2)}, fstep.optim.SGD(lr=0.1)), "checkpoint")
        >>> fstep.load("checkpoint").params
        {'w': tensor([1., 1.])}
    """
    state = restore(
        Path(path),
        optimizer=optimizer,
        schedule=schedule,
        groups=groups,
        device=device,
        mesh=mesh,
        like=like,
        check=check,
        offload=offload,
    )
    if extra_type is None:
        return state
    try:
        return attrs.evolve(state, extra=trees.structure(state.extra, extra_type))
    except InputError as error:
        raise InputError(
            f"The extra of {path} does not fit extra_type: {error}. Give the type that was saved."
        ) from None


def restore(
    path: Path,
    *,
    optimizer: Optimizer | None,
    schedule: Schedule | None = None,
    groups: Iterable[Group] | None,
    device: torch.device | str | None,
    mesh: Ranks,
    like: Params | None,
    check: bool = True,
    offload: bool = False,
    upgrade: Upgrade = dict,
) -> TrainState:
    """`load`, for a run, which may also `upgrade` the manifest."""
    with _opened(path, mesh, check, upgrade) as (manifest, reader):
        if optimizer is None:
            optimizer = _built_in(manifest.optimizer, path, "optimizer")
        if schedule is None:
            schedule = _built_in(manifest.schedule, path, "schedule")
        if groups is None:
            groups = [_loaded_group(group, path) for group in manifest.groups]
        rule, stored = Rule(optimizer, schedule, tuple(groups), manifest.clip_norm), _names(manifest.params)
        shardings = {name: Sharding(tuple(manifest.tensors[key].shape)) for name, key in stored.items()}
        if like is not None:
            shardings = _fitted(shardings, {name: mesh.split(param)[1] for name, param in like.items()}, path)

        # An offloaded slot was saved from the host, and belongs with its parameter.
        on_gpu = (name for name, key in stored.items() if manifest.tensors[key].device == "cuda")
        homes = dict.fromkeys(on_gpu if torch.cuda.is_available() else (), "cuda")

        def read(name: str, key: str) -> Tensor:
            follows = tuple(manifest.tensors[key].shape) == shardings[name].shape
            return reader.read(key, mesh.region(shardings[name]) if follows else None, device or homes.get(name))

        params = {name: read(name, key) for name, key in stored.items()}
        local = LocalState(params, {}, shardings, mesh, offload=StateOffload() if offload else None)
        for name, tree in manifest.opt_state["dict"]:
            if name not in stored or not (isinstance(tree, dict) and "dict" in tree):
                raise ValueError("its optimizer's state does not fit its parameters")
            if is_elementwise(rule.optimizer_of(name, len(shardings[name].shape))):
                local.keep(name, trees.decode(tree, partial(read, name)))
            else:
                local.keep(name, local.cut(name, trees.decode(tree, partial(reader.read, device=device))))
        extra = trees.decode(manifest.extra, reader.read)
        progress = trees.decode(manifest.progress, reader.read) or {}
    counters = manifest.step, manifest.updates, manifest.cursor
    return TrainState(local, rule, manifest.seed, *counters, extra, manifest.loss_scale, progress)


def load_params(
    path: Path, device: torch.device | str, mesh: Ranks = ALONE, like: Params | None = None, upgrade: Upgrade = dict
) -> Params:
    """Read the parameters alone, split as those in `like` are. The others are whole."""
    with _opened(path, mesh, upgrade=upgrade) as (manifest, reader):
        params = {}
        for name, key in _names(manifest.params).items():
            sharding = Sharding(tuple(manifest.tensors[key].shape))
            sharding = mesh.split(like[name])[1] if like and name in like else sharding
            params[name] = mesh.join(reader.read(key, mesh.region(sharding), device), sharding)
        return params


def load_progress(path: Path, upgrade: Upgrade = dict) -> dict[str, Any]:
    """Read the state's `progress` alone, without verifying the checksums."""
    with _opened(path, ALONE, False, upgrade) as (manifest, reader):
        return trees.decode(manifest.progress, reader.read) or {}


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
def _opened(
    path: Path, ranks: Ranks, check: bool = True, upgrade: Upgrade = dict
) -> Iterator[tuple[_Manifest, shards.ShardReader]]:
    atomic.recover(path)
    if not any((path / name).exists() for name in (MANIFEST, checksums.FILE)):
        raise InputError(f"{path} is not a checkpoint: it has no {MANIFEST}. Give a folder that fstep.save wrote.")
    if check:
        verify(path, ranks)
    with _reading(path):
        manifest = _manifest(path, upgrade)
        with shards.ShardReader(path, manifest.tensors) as reader:
            yield manifest, reader


def _manifest(path: Path, upgrade: Upgrade = dict) -> _Manifest:
    try:
        return msgspec.convert(upgrade(manifests.read(path)), _Manifest)
    except msgspec.ValidationError as error:
        raise ValueError(f"{MANIFEST}: {error}") from None


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except OSError as error:
        if error.errno in (errno.EIO, errno.ENOENT, errno.ENOTDIR):
            raise DamageError(path, str(error)) from error
        raise InputError(f"The checkpoint {path} cannot be read ({error}). Mend that, and run again.") from error
    except (ValueError, LookupError, TypeError, RecursionError, SafetensorError) as error:
        raise DamageError(path, str(error)) from error


def replaceable(path: Path) -> bool:
    """Whether the folder is empty, or holds a checkpoint and nothing else."""
    if not path.is_dir():
        return False
    names = {entry.name for entry in path.iterdir()}
    ours = {name for name in names if name in (MANIFEST, checksums.FILE) or re.match(shards.FILE, name)}
    return not names or (names == ours and {MANIFEST, checksums.FILE} <= names)


def unchanged(path: Path) -> bool:
    """Whether it is as it was written. Only a file that was touched after its checksum is read, as they are large."""
    with suppress(OSError, ValueError):
        digests, written = checksums.read(path), (path / checksums.FILE).lstat().st_mtime_ns
        for file in path.iterdir():
            if file.name != checksums.FILE and (file.name not in digests or file.lstat().st_ctime_ns >= written):
                checksums.check(file, digests)
        return True
    return False


def _discard(old: Path, path: Path) -> None:
    if not any(old.iterdir()) or unchanged(old):
        atomic.remove_folder(old)
    else:
        kept = owned.set_aside(old, path)
        warnings.warn(f"The earlier {path} was not as fstep wrote it, and is kept as {kept}.", stacklevel=1)


def _tagged(value: object, union: Any) -> Any:
    named = getattr(value, "cls", value)
    name = getattr(named, "__qualname__", type(named).__qualname__)
    return value if type(value) in get_args(union) else _Custom(name)


def _stored_group(group: Group) -> _Group:
    optimizer = msgspec.UNSET if group.optimizer is None else _tagged(group.optimizer, _Optimizer)
    return _Group(group.pattern, group.lr, group.weight_decay, group.frozen, optimizer)


def _loaded_group(group: _Group, path: object) -> Group:
    optimizer = None if group.optimizer is msgspec.UNSET else _built_in(group.optimizer, path, "optimizer", "groups")
    return Group(group.pattern, group.lr, group.weight_decay, group.frozen, optimizer)


def _built_in(value: Any, path: object, kind: str, argument: str | None = None) -> Any:
    if isinstance(value, _Custom):
        raise InputError(
            f"{path} was saved with the custom {kind} {value.name}. Pass it: load(path, {argument or kind}=...)."
        )
    return value
