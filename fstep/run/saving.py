"""When a run saves, what it keeps, and which checkpoint it goes on from. The ranks agree on each of these."""

import functools
import math
import os
import threading
import time
from collections.abc import Container, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, nullcontext
from pathlib import Path
from typing import Any, Self

import torch

from fstep.core.state import TrainState, tensors_in
from fstep.errors import InputError, suggest
from fstep.parallel import Mesh
from fstep.parallel.mesh import side_group
from fstep.run.callbacks import StepInfo
from fstep.run.config.sections import CheckpointConfig
from fstep.run.console import note
from fstep.run.folder import RunFolder
from fstep.run.metrics import free_host_memory
from fstep.run.record import Record
from fstep.storage import checkpoint, files

_GO_ON, _SAVE, _FAIL = range(3)


def latest(folder: RunFolder, mesh: Mesh) -> tuple[int, Path | None]:
    """The step and the checkpoint to go on from: the newest that is whole. Damaged ones after it are set aside."""
    damaged: dict[Path, str] = {}
    for replaced in folder.path.glob("checkpoints/.step-*.old") if mesh.rank == 0 else ():
        files.recover(replaced.with_name(replaced.stem[1:]))
    for name in mesh.group.from_first_rank(lambda: [path.name for path in folder.checkpoints().values()])[::-1]:
        step = int(name.removeprefix("step-"))
        path = folder.path / "checkpoints" / name
        try:
            checkpoint.verify(path, mesh, step)
        except checkpoint.DamageError as error:
            damaged[path] = error.reason
            continue
        mesh.group.on_first_rank(functools.partial(_set_aside, damaged, folder, name))
        return step, path
    if damaged:
        listed = "".join(f"\n  {folder.shown(path)}: {reason}" for path, reason in damaged.items())
        if not ((record := folder.record) and record.exported and folder.export.is_dir()):
            raise InputError(
                f"Every checkpoint of {folder.shown()} is damaged, and nothing has been changed:{listed}\n"
                "Restore one from a copy, or choose a new output folder to start afresh."
            )
        note("warning", f"every checkpoint is damaged, so the run cannot go beyond its export:{listed}")
    return 0, None


def _set_aside(damaged: Mapping[Path, str], folder: RunFolder, instead: str) -> None:
    for path, reason in damaged.items():
        with files.writing(path.parent):
            aside = folder.set_aside(path)
        note("warning", f"{folder.shown(path)} is damaged ({reason}). It is now {aside.name}; using {instead}.")


def still_kept(config: CheckpointConfig, past: Record | None, folder: RunFolder) -> list[int]:
    """The steps whose checkpoints an earlier command was asked to keep, and that `config` alone would prune."""
    if past is None:
        return []
    earlier = past.plan.config.checkpoint
    steps = list(folder.checkpoints())
    added = set(steps[-earlier.keep :] if config.keep < earlier.keep else ())
    if (config.lowest, config.highest) != (earlier.lowest, earlier.highest):
        added.update(filter(None, [earlier.best(folder.evaluations())]))
    if new := sorted(added - set(past.kept)):
        names = ", ".join(map(str, new))
        note("note", f"the checkpoints that were kept so far stay (steps {names}). Remove any that you do not need.")
    return [step for step in steps if step in added or step in past.kept]


class Saver(ExitStack):
    """The callback that saves and prunes, one save at a time. All are on the disk once its context is left.

    It never prunes the steps in `kept`, to which the caller may add.
    """

    def __init__(self, config: CheckpointConfig, folder: RunFolder, mesh: Mesh, kept: Container[int] = ()) -> None:
        super().__init__()
        self._kept = kept
        self._config = config
        self._folder = folder
        self._mesh = mesh
        self._metric = config.metric
        self._write: Future[None] | None = None
        self._evaluated: dict[str, float | None] = {}
        self._evaluated_step = self._best_step = self._saved_step = -1
        self._best: dict[str, float | None] = {}
        self._metric_exists = False
        self._room: bool | None = None
        self._spared: set[Path] = set()
        self._starting = threading.RLock()

    def __enter__(self) -> Self:
        folder = self._folder
        steps, evaluations = self._mesh.group.from_first_rank(
            lambda: (list(folder.checkpoints()), list(folder.evaluations().items()))
        )
        self._saved_step = max(steps, default=-1)
        self._saved_at = time.monotonic()
        for step, metrics in evaluations:
            self._judge(step, metrics)
        self._check_metric()
        self._prune(self._best_step)
        self._group = self.enter_context(side_group(self._mesh))
        self._thread = self.enter_context(ThreadPoolExecutor(1, "fstep-save"))
        self.push(self._finish)
        return self

    def __call__(self, info: StepInfo) -> None:
        """Save if it is due on any rank. The step is already logged."""
        state = info.state
        metrics = _evaluation(info.metrics, self._metric) if info.evaluated else {}
        improved = bool(metrics) and self._judge(state.step, metrics)
        minutes = self._config.minutes or math.inf
        busy = self._write and not self._write.done()
        aged = not busy and time.monotonic() - self._saved_at >= 60 * minutes
        failed = self._folder.failures or (self._write and self._write.done() and self._write.exception())
        due = info.save or improved or aged or state.step % int(self._config.every) == 0
        verdict = self._mesh.all_reduce_max(_FAIL if failed else _SAVE if due else _GO_ON, everyone=True)
        if info.stop or verdict == _FAIL or self._metric_missing():
            self.save(state)
            self._check_metric()
        elif verdict == _SAVE:
            self._start(state, self._config.background and self._room_for_copy(state))

    def save(self, state: TrainState) -> None:
        """Save, and return once the checkpoint is on the disk."""
        self._start(state, background=False)

    def has_evaluation(self, step: int) -> bool:
        return step == self._evaluated_step

    def add(self, state: TrainState, row: Mapping[str, Any]) -> None:
        """Write the checkpoint that this command began with again, with the evaluation that it lacked."""
        self._judge(state.step, _evaluation(row, self._metric))
        self._saved_step = -1
        self.save(state)
        self._check_metric()

    def rescue(self, state: TrainState) -> None:
        """Save from any thread. A GPU's usual stream may be stuck behind a collective, so it copies on another."""
        stuck = self._mesh.device.type == "cuda" and self._mesh.size > 1
        with self._starting, torch.Stream(self._mesh.device) if stuck else nullcontext():
            self._start(state, background=stuck)
            self._wait()
            self._group.on_first_rank(self._folder.finish_upload)

    def _room_for_copy(self, state: TrainState) -> bool:
        """Whether the host can hold a copy of the state. It is decided once, since the allocator keeps that memory."""
        if self._room is None:
            size = sum(t.numel() * t.element_size() for _, t in tensors_in((state.params, state.opt_state)))
            size += sum(t.nbytes for _, t in tensors_in(state.past)) * self._mesh.size
            share = size * int(os.environ.get("LOCAL_WORLD_SIZE", 1)) / self._mesh.size
            self._room = share < 0.8 * free_host_memory()
            if not self._room:
                note("note", f"this host has no room for a copy of {share / 1e9:.1f} GB, so training waits for saves.")
        return self._room

    def _start(self, state: TrainState, background: bool) -> None:
        with self._starting:
            self._wait()
            if state.step == self._saved_step:
                return
            self._saved_step = state.step
            self._saved_at = time.monotonic()
            metrics = self._evaluated if state.step == self._evaluated_step else {}
            snapshot = checkpoint.snapshot(state, metrics, copy=background)
            self._write = self._thread.submit(self._commit, snapshot, state.step, self._best_step)
            if not background:
                self._wait()

    def _commit(self, snapshot: checkpoint.Snapshot, step: int, best: int) -> None:
        """Write a checkpoint, on the writing thread. The logs go first, since it must never be ahead of them."""
        self._group.on_first_rank(self._folder.flush_logs)
        snapshot.write(self._folder.checkpoint(step), self._group)
        self._prune(best)
        self._folder.start_upload()

    def _prune(self, best: int) -> None:
        if self._mesh.rank:
            return
        for step, path in list(self._folder.checkpoints().items())[: -self._config.keep]:
            if step == best or step in self._kept or path.is_symlink() or path in self._spared:
                continue
            try:
                if not checkpoint.unchanged(path):
                    raise OSError("its files are not those that fstep wrote")
                files.remove_folder(path)
                self._folder.dropped(path)
            except OSError as error:
                self._spared.add(path)
                note("warning", f"{self._folder.shown(path)} is old, but stays: {error.strerror or error}.")
        files.sweep(self._folder.path / "checkpoints", r"step-\d+")

    def _wait(self) -> None:
        write, self._write = self._write, None
        if write:
            write.result()

    def _finish(self, kind: object, raised: BaseException | None, traceback: object) -> None:
        """Wait for the last save. It uses no collective of training's, since after a failure the ranks may be apart."""
        try:
            self._wait()
        except Exception as error:
            if raised is None:
                raise
            note("warning", f"the last save failed too: {error}")

    def _judge(self, step: int, metrics: dict[str, float | None]) -> bool:
        """Record an evaluation, and return whether it is the best so far. Of equals, the first stays."""
        self._evaluated_step = step
        self._evaluated = metrics
        self._metric_exists |= self._metric in metrics
        if self._config.best({self._best_step: self._best, step: metrics}) != step:
            return False
        self._best_step = step
        self._best = metrics
        return True

    def _metric_missing(self) -> bool:
        return bool(self._metric and self._evaluated and not self._metric_exists)

    def _check_metric(self) -> None:
        if self._metric and self._metric_missing():
            raise InputError(
                f"checkpoint.{'highest' if self._config.highest else 'lowest'}: evaluation gives no {self._metric}. "
                f"{suggest(self._metric, self._evaluated)} Change it, and the run goes on from step {self._saved_step}."
            )


def _evaluation(row: Mapping[str, Any], judged: str | None) -> dict[str, float | None]:
    """A row's `eval/` metrics, without the time that they took, so that equal runs have equal checkpoints."""
    names = (name for name in row if name.startswith("eval/") and (name != "eval/sampling_seconds" or name == judged))
    return {name: _finite(row[name]) for name in names}


def _finite(value: object) -> float | None:
    return float(value) if isinstance(value, int | float) and math.isfinite(value) else None
