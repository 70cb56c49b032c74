"""When a run saves, what it keeps, and which checkpoint it goes on from."""

from pathlib import Path
from typing import Any, Self

from fstep import atomic, checkpoint
from fstep.parallel import Mesh
from fstep.run.config import CheckpointConfig
from fstep.run.folder import RunFolder
from fstep.state import TrainState


def latest(folder: RunFolder, mesh: Mesh) -> tuple[int, Path | None]:
    """The step and the checkpoint to go on from."""
    return max(folder.checkpoints().items(), default=(0, None))


class Saver:
    """Every save that was asked for is on the disk once its context is left."""

    def __init__(self, config: CheckpointConfig, folder: RunFolder, mesh: Mesh) -> None:
        self._config, self._folder, self._mesh = config, folder, mesh

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        pass

    def after_step(self, state: TrainState, row: dict[str, Any], stopping: bool) -> None:
        """`row` is the step's metrics, already logged."""
        if stopping or state.step % self._config.every == 0:
            self.save(state)

    def save(self, state: TrainState) -> None:
        if self._mesh.rank == 0:
            atomic.flush(self._folder.path / "metrics.jsonl")
        checkpoint.save(state, self._folder.checkpoint(state.step))
        if self._mesh.rank == 0:
            self._folder.prune(self._config.keep)
