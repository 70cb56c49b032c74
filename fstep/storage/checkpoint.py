"""A state on disk: safetensors, a versioned JSON manifest, and their checksums. docs/formats.md describes them."""

import errno
import os
import re
import warnings
from collections import ChainMap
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
from fstep.core.state import Cursor, LocalState, Params, Past, TrainState
from fstep.errors import InputError
from fstep.optim import SGD, AdamW, Group, Muon, Optimizer, Schedule
from fstep.optim.optimizers import is_elementwise
from fstep.optim.rule import BuiltIn, Rule
from fstep.storage import files, manifest, owned
from fstep.storage.tensors import FILE_PATTERN, ShardReader, ShardWriter, Stored, decode, encode, file_names, structure

Upgrade = Callable[[dict[str, Any]], dict[str, Any]]
"""Rewrites a manifest as it is read."""
_Count = Annotated[int, msgspec.Meta(ge=0)]
_CHECKSUMS = "SHA256SUMS"
"""The SHA-256 of each other file, listed as `sha256sum` lists them."""


class DamageError(InputError):
    def __init__(self, path: Path, reason: str) -> None:
        super().__init__(f"The checkpoint {path} is damaged ({reason}). Restore it from a copy, or use an earlier one.")
        self.reason = reason


class _Record(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    pass


class _Custom(_Record, frozen=True, tag_field="kind", tag="custom"):
    name: str


_Optimizer = AdamW | SGD | Muon | _Custom
_Schedule = BuiltIn | _Custom


class _Group(_Record, frozen=True):
    pattern: str
    lr: float | None = None
    weight_decay: float | None = None
    frozen: bool = False
    optimizer: _Optimizer | msgspec.UnsetType = msgspec.UNSET


class _Past(_Record, frozen=True):
    step: _Count
    params: dict[str, str]
    """The name under which each is stored."""
    extra: Any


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
    tensors: dict[str, Stored]
    loss_scale: LossScale | None = None
    progress: Any = None
    past: tuple[_Past, ...] = ()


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


def snapshot(state: TrainState, metrics: dict[str, float | None], *, copy: bool) -> "Snapshot":
    """Collect what this rank must write. With `copy` it shares no memory with `state`, which may then be donated."""
    local = state.local()
    writer = ShardWriter(local.ranks, copy)
    shardings = state.slot_shardings()
    saved = _Manifest(
        manifest.FORMAT,
        state.seed,
        state.step,
        state.updates,
        state.cursor,
        _saved_form(state.rule.optimizer, _Optimizer),
        _saved_form(state.rule.schedule, _Schedule),
        tuple(map(_saved_group, state.rule.groups)),
        state.rule.clip_norm,
        metrics,
        encode(state.params, "params", writer.add),
        # As they lie: joining the pieces would bring offloaded ones to the device.
        encode(local.slots, "opt_state", lambda name, slot: writer.add(name, slot, shardings.get(id(slot)))),
        encode(state.extra, "extra", partial(writer.add, first_rank=True)),
        writer.stored,
        state.loss_scale,
        encode(state.progress, "progress", partial(writer.add, first_rank=True)),
        tuple(_saved_past(past, local, writer) for past in state.past),
    )
    return Snapshot(saved, writer)


def _saved_past(past: Past, local: LocalState, writer: ShardWriter) -> _Past:
    path = f"past/{past.step}"
    keys = {name: writer.add(f"{path}/params/{name}", x, local.shardings[name]) for name, x in past.pieces.items()}
    return _Past(past.step, keys, encode(past.extra, f"{path}/extra", partial(writer.add, first_rank=True)))


@attrs.frozen(eq=False)
class Snapshot:
    """One rank's part of a checkpoint, ready to be written once."""

    _saved: _Manifest
    _writer: ShardWriter

    def write(self, path: Path, group: RankGroup) -> None:
        """Write the checkpoint. Every rank calls it, and they meet only through `group`."""
        with files.writing(path, group):
            if group.rank == 0 and path.exists() and not _replaceable(path):
                raise InputError(f"{path} holds something that is not a checkpoint. Save to a new or empty folder.")
        with files.write_folder(path, group, _discard) as folder:
            with files.writing(path, group):
                written = self._writer.write(folder)
            digests = dict(ChainMap(*group.all_gather(written)))
            if group.rank == 0:
                (folder / manifest.FILE).write_bytes(msgspec.json.encode(self._saved))
                digests[manifest.FILE] = files.digest(folder / manifest.FILE)
                (folder / _CHECKSUMS).write_text("".join(f"{digests[name]}  {name}\n" for name in sorted(digests)))


def _saved_form(value: object, built_in: Any) -> Any:
    """An optimizer or a schedule as it is if its type is `built_in`, and else only its name."""
    named = getattr(value, "cls", value)
    name = getattr(named, "__qualname__", type(named).__qualname__)
    return value if type(value) in get_args(built_in) else _Custom(name)


def _saved_group(group: Group) -> _Group:
    optimizer = msgspec.UNSET if group.optimizer is None else _saved_form(group.optimizer, _Optimizer)
    return _Group(group.pattern, group.lr, group.weight_decay, group.frozen, optimizer)


def _replaceable(path: Path) -> bool:
    """Whether the folder is empty, or holds a checkpoint and nothing else."""
    if not path.is_dir():
        return False
    names = {entry.name for entry in path.iterdir()}
    return not names or {name for name in names if not re.match(FILE_PATTERN, name)} == {manifest.FILE, _CHECKSUMS}


def _discard(old: Path, path: Path) -> None:
    if not any(old.iterdir()) or unchanged(old):
        files.remove_folder(old)
    else:
        kept = owned.set_aside(old, path)
        warnings.warn(f"The earlier {path} was not as fstep wrote it, and is kept as {kept}.", stacklevel=1)


def load(
    path: str | os.PathLike[str],
    *,
    optimizer: Optimizer | None = None,
    schedule: Schedule | None = None,
    groups: Iterable[Group] | None = None,
    device: torch.device | str | None = None,
    mesh: Ranks | None = ALONE,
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
    state = restore(Path(path), optimizer, schedule, groups, device, mesh or ALONE, like, check, offload)
    if extra_type is None:
        return state
    try:
        return attrs.evolve(state, extra=structure(state.extra, extra_type))
    except InputError as error:
        raise InputError(
            f"The extra of {path} does not fit extra_type: {error}. Give the type that was saved."
        ) from None


def restore(
    path: Path,
    optimizer: Optimizer | None,
    schedule: Schedule | None = None,
    groups: Iterable[Group] | None = None,
    device: torch.device | str | None = None,
    mesh: Ranks = ALONE,
    like: Params | None = None,
    check: bool = True,
    offload: bool = False,
    upgrade: Upgrade = dict,
) -> TrainState:
    """Read a state as `load` does, for a run, which may also `upgrade` the manifest."""
    with _opened(path, mesh, check, upgrade) as (saved, reader):
        if optimizer is None:
            optimizer = _built_in(saved.optimizer, path, "optimizer")
        if schedule is None:
            schedule = _built_in(saved.schedule, path, "schedule")
        if groups is None:
            groups = [_loaded_group(group, path) for group in saved.groups]
        rule = Rule(optimizer, schedule, tuple(groups), saved.clip_norm)

        keys = _tensor_keys(saved)
        shardings = {name: Sharding(tuple(saved.tensors[key].shape)) for name, key in keys.items()}
        if like is not None:
            shardings = _fitted(shardings, {name: mesh.split(param)[1] for name, param in like.items()}, path)

        def read(name: str, key: str) -> Tensor:
            """Read a parameter or one of its slots. An offloaded slot was saved from the host, yet belongs with it."""
            on_gpu = saved.tensors[keys[name]].device == "cuda" and torch.cuda.is_available()
            region = mesh.region(shardings[name]) if tuple(saved.tensors[key].shape) == shardings[name].shape else None
            return reader.read(key, region, device or ("cuda" if on_gpu else None))

        params = {name: read(name, key) for name, key in keys.items()}
        local = LocalState(params, {}, shardings, mesh, offload=StateOffload() if offload else None)
        for name, tree in saved.opt_state["dict"]:
            if name not in keys or not (isinstance(tree, dict) and "dict" in tree):
                raise ValueError("its optimizer's state does not fit its parameters")
            if is_elementwise(rule.optimizer_of(name, len(shardings[name].shape))):
                local.add_slots(name, decode(tree, partial(read, name)))
            else:
                local.add_slots(name, local.split_slots(name, decode(tree, partial(reader.read, device=device))))
        extra = decode(saved.extra, reader.read)
        progress = decode(saved.progress, reader.read) or {}
        past = tuple(
            Past(step, {name: read(name, then[name]) for name in keys}, decode(its_extra, reader.read))
            for step, then, its_extra in map(msgspec.structs.astuple, saved.past)
        )
    counters = saved.step, saved.updates, saved.cursor
    return TrainState(local, rule, saved.seed, *counters, extra, saved.loss_scale, progress, past)


def load_params(
    path: Path, device: torch.device | str, mesh: Ranks = ALONE, like: Params | None = None, upgrade: Upgrade = dict
) -> Params:
    """Read the parameters alone, split as those in `like` are. The others are whole."""
    with _opened(path, mesh, True, upgrade) as (saved, reader):
        params = {}
        for name, key in _tensor_keys(saved).items():
            sharding = Sharding(tuple(saved.tensors[key].shape))
            if like and name in like:
                if tuple(like[name].shape) != sharding.shape:
                    raise _disagreement(path, name)
                sharding = mesh.split(like[name])[1]
            params[name] = mesh.join(reader.read(key, mesh.region(sharding), device), sharding)
        return params


def load_progress(path: Path, upgrade: Upgrade = dict) -> dict[str, Any]:
    """Read the state's `progress` alone, without verifying the checksums."""
    with _opened(path, ALONE, False, upgrade) as (saved, reader):
        return decode(saved.progress, reader.read) or {}


@contextmanager
def _opened(path: Path, ranks: Ranks, check: bool, upgrade: Upgrade) -> Iterator[tuple[_Manifest, ShardReader]]:
    files.recover(path)
    if not any((path / name).exists() for name in (manifest.FILE, _CHECKSUMS)):
        raise InputError(f"{path} is not a checkpoint: it has no {manifest.FILE}. Give a folder that fstep.save wrote.")
    if check:
        verify(path, ranks)
    with _reading(path):
        saved = manifest.read_as(_Manifest, path, upgrade)
        with ShardReader(path, saved.tensors) as reader:
            yield saved, reader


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


def _tensor_keys(saved: _Manifest) -> dict[str, str]:
    """The name under which each parameter's tensor is stored."""
    return {name: entry["tensor"] for name, entry in saved.params["dict"]}


def _fitted(stored: dict[str, Sharding], wanted: dict[str, Sharding], path: Path) -> dict[str, Sharding]:
    stored_shapes, shapes = ({(name, entry.shape) for name, entry in side.items()} for side in (stored, wanted))
    if differing := stored_shapes ^ shapes:
        raise _disagreement(path, min(differing)[0])
    return wanted


def _disagreement(path: Path, weight: str) -> InputError:
    return InputError(
        f"{path} and the model disagree on the weight {weight}. Load it with the model, the objective's own params, "
        "and the versions of transformers and peft that wrote it. To change those, branch from it as model.name."
    )


def _loaded_group(group: _Group, path: Path) -> Group:
    optimizer = None if group.optimizer is msgspec.UNSET else _built_in(group.optimizer, path, "optimizer", "groups")
    return Group(group.pattern, group.lr, group.weight_decay, group.frozen, optimizer)


def _built_in(value: Any, path: Path, kind: str, argument: str | None = None) -> Any:
    if isinstance(value, _Custom):
        raise InputError(
            f"{path} was saved with the custom {kind} {value.name}. Pass it: load(path, {argument or kind}=...)."
        )
    return value


def verify(path: Path, ranks: Ranks = ALONE, step: int | None = None) -> None:
    """Check each file against its checksum. The ranks share the files among them, and all raise or none does."""
    problem = {}
    try:
        with _reading(path):
            saved = manifest.read_as(_Manifest, path)
            digests = _read_checksums(path)
            for name in [*file_names(saved.tensors), manifest.FILE][ranks.rank :: ranks.size]:
                _check_file(path / name, digests)
            if step not in (None, saved.step):
                raise ValueError(f"it holds step {saved.step}")
    except DamageError as error:
        problem["damage"] = error.reason
    except InputError as error:
        problem["refusal"] = str(error)
    problems = ChainMap(*ranks.all_gather_json(problem))  # of each kind, the lowest rank's
    if problems:
        raise InputError(problems["refusal"]) if "refusal" in problems else DamageError(path, problems["damage"])


def unchanged(path: Path) -> bool:
    """Whether it is as it was written. Only a file that was touched after its checksum is read, as they are large."""
    with suppress(OSError, ValueError):
        digests = _read_checksums(path)
        written = (path / _CHECKSUMS).lstat().st_mtime_ns
        for file in path.iterdir():
            if file.name != _CHECKSUMS and (file.name not in digests or file.lstat().st_ctime_ns >= written):
                _check_file(file, digests)
        return True
    return False


def _read_checksums(path: Path) -> dict[str, str]:
    text = files.plain_file(path / _CHECKSUMS).read_text("latin-1")
    if not re.fullmatch(r"([0-9a-f]{64}  [\w.-]+\n)+", text):
        raise ValueError(f"{_CHECKSUMS} is not a list of checksums")
    return {name: digest for digest, name in map(str.split, text.splitlines())}


def _check_file(file: Path, digests: dict[str, str]) -> None:
    if files.digest(file) != digests.get(file.name):
        raise ValueError(f"{file.name} does not match its checksum")
