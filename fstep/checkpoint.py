"""A state on disk: safetensors, and a versioned JSON manifest. docs/formats.md describes both."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Annotated, Any

import msgspec
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from fstep import atomic, trees
from fstep.cursor import Cursor
from fstep.errors import InputError, check_format
from fstep.optim import SGD, AdamW, Constant, Cosine, Group, Linear, Optimizer, Schedule
from fstep.optim.rule import Rule
from fstep.state import Buffers, TrainState

FORMAT = 1
MANIFEST = "manifest.json"
_TENSORS = "tensors-0.safetensors"


class _Record(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    pass


class _Slice(_Record, frozen=True):
    file: Annotated[str, msgspec.Meta(pattern=r"^[\w-]+\.safetensors$")]  # a bare name: it cannot leave the folder
    offset: list[int]


class _Stored(_Record, frozen=True):
    shape: list[int]
    dtype: str
    device: str
    slices: list[_Slice]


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
    tensors: dict[str, _Stored]


def save(state: TrainState, path: str | os.PathLike[str]) -> None:
    """Write `state` to the folder `path`, whole or not at all. A checkpoint already there is replaced."""
    path = Path(path)
    if path.exists() and not _replaceable(path):
        raise InputError(f"{path} holds something that is not a checkpoint. Save to a new or empty folder.")
    tensors: dict[str, Tensor] = {}
    stored: dict[str, _Stored] = {}
    storages: set[int] = set()

    def store(name: str, tensor: Tensor) -> str:
        while name in tensors:
            name += "'"
        local = tensor.detach().contiguous()
        # safetensors refuses tensors that share memory.
        tensors[name] = local.clone() if local.untyped_storage().data_ptr() in storages else local
        storages.add(local.untyped_storage().data_ptr())
        whole = _Slice(_TENSORS, [0] * tensor.ndim)
        stored[name] = _Stored(list(tensor.shape), _dtype_name(tensor), tensor.device.type, [whole])
        return name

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
        trees.encode(state.params, "params", store),
        trees.encode(state.opt_state, "opt_state", store),
        trees.encode(state.extra, "extra", store),
        stored,
    )
    with atomic.write_folder(path) as folder:
        save_file(tensors, folder / _TENSORS)
        (folder / MANIFEST).write_bytes(msgspec.json.encode(manifest))


def load(
    path: str | os.PathLike[str],
    *,
    optimizer: Optimizer | None = None,
    schedule: Schedule | None = None,
    device: torch.device | str | None = None,
) -> TrainState:
    """Read a state back. An optimizer or schedule that is not built in is code, so pass it again here.

    Tensors return to the kind of device they were saved from, where there is one. `device` moves the parameters and
    the optimizer's state elsewhere.
    """
    with _opened(Path(path)) as (manifest, files):
        if optimizer is None:
            optimizer = _built_in(manifest.optimizer, path, "optimizer")
        if schedule is None:
            schedule = _built_in(manifest.schedule, path, "schedule")
        params, slots, extra = (
            trees.decode(tree, lambda name, to=to: _read(name, manifest.tensors[name], files, to))  # type: ignore[misc]
            for tree, to in ((manifest.params, device), (manifest.opt_state, device), (manifest.extra, None))
        )
    rule = Rule(optimizer, schedule, manifest.groups, manifest.clip_norm)
    return TrainState(
        Buffers(params, slots), rule, manifest.seed, manifest.step, manifest.updates, manifest.cursor, extra
    )


def load_params(path: Path, device: torch.device | str) -> dict[str, Tensor]:
    """The parameters alone."""
    with _opened(path) as (manifest, files):
        return dict(trees.decode(manifest.params, lambda name: _read(name, manifest.tensors[name], files, device)))


@contextmanager
def _opened(path: Path) -> Iterator[tuple[_Manifest, dict[str, Any]]]:
    atomic.recover(path)
    if not (path / MANIFEST).is_file():
        raise InputError(f"{path} is not a checkpoint: it has no {MANIFEST}. Give a folder that fstep.save wrote.")
    try:
        content = (path / MANIFEST).read_bytes()
        check_format(msgspec.json.decode(content), FORMAT, path)
        manifest = msgspec.json.decode(content, type=_Manifest)
        names = {part.file for stored in manifest.tensors.values() for part in stored.slices}
        with ExitStack() as stack:
            yield manifest, {name: stack.enter_context(safe_open(path / name, "pt")) for name in names}
    except InputError:
        raise
    except (ValueError, KeyError, TypeError, OSError, SafetensorError) as error:
        raise InputError(f"The checkpoint {path} is damaged ({error}). Move it away to use an earlier one.") from error


def _read(name: str, stored: _Stored, files: dict[str, Any], device: torch.device | str | None) -> Tensor:
    (whole,) = stored.slices
    tensor: Tensor = files[whole.file].get_tensor(name)
    if list(tensor.shape) != stored.shape or _dtype_name(tensor) != stored.dtype:
        raise ValueError(f"{name} is not what the manifest lists")
    device = device or (stored.device if stored.device == "cuda" and torch.cuda.is_available() else "cpu")
    return tensor.to(device, copy=True)  # the file is memory-mapped, and may be pruned or replaced


def _dtype_name(tensor: Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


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
