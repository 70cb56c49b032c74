"""Finding the weights that a run has saved. It takes no lock, writes nothing, and runs no code that the run names."""

from pathlib import Path

import attrs
from msgspec.structs import replace

from fstep.errors import InputError
from fstep.hf.config import check_name
from fstep.run.config.sections import RunConfig
from fstep.run.folder import RunFolder
from fstep.run.record import Record
from fstep.settings import using_path
from fstep.storage import manifest


@attrs.frozen
class SavedRun:
    """A run's weights at one step."""

    folder: RunFolder
    record: Record
    step: int
    checkpoint: Path | None
    """None where a finished run has only its export left."""
    trust: bool = False
    """Whether the user lets its model's own code run. The run's stored config has no say."""

    @property
    def config(self) -> RunConfig:
        return self.record.plan.config

    @property
    def branched(self) -> bool:
        return self.folder.holds_base(self.record)

    @property
    def base(self) -> str:
        """The model that the run started from."""
        return str(self.folder.start) if self.branched else self.record.plan.base


def is_checkpoint(path: Path) -> bool:
    return (path / manifest.FILE).is_file() and not (path / "config.json").exists()


def rebased(run: SavedRun | None, base: str | None) -> SavedRun | None:
    """Point a run at another location of the model that it started from. Its fingerprint is checked on loading."""
    if base is None:
        return run
    if run is None or run.checkpoint is None or run.branched:
        raise InputError("--base is for a run whose checkpoints need the model that it started from. Leave it out.")
    check_name(base, "--base")
    return attrs.evolve(run, record=replace(run.record, plan=replace(run.record.plan, base=base)))


def find(name: str, step: int | str | None = None, trust: bool = False) -> SavedRun | None:
    """Find the weights in a run or one of its checkpoints. `step` is a number, "best", or None for the latest.

    Returns None if `name` is something else, such as a model.
    """
    with using_path(name, "the run"):
        path = Path(name).expanduser()
        alone = is_checkpoint(path)
    if alone:
        folder = RunFolder(path.resolve().parent.parent)
        if (record := folder.record) is None:
            raise InputError(f"The checkpoint {name} is not in its run's folder, which says what model it is.")
        if step is not None:
            raise InputError(f"{name} is already one checkpoint. Leave out --step, or give the run's folder.")
        return SavedRun(folder, record, _step(path), path, trust)
    folder = RunFolder(path)
    if (record := folder.record) is None:
        if step is not None:
            raise InputError(f"--step chooses among a run's checkpoints, and {name} is not a run. Leave it out.")
        return None
    kept = folder.checkpoints()
    if step == "best":
        if (best := folder.best()) is None:
            raise InputError(
                f"{name} has no best checkpoint. It needs checkpoint.lowest or highest, and an evaluation."
            )
        return SavedRun(folder, record, _step(best), best, trust)
    if not kept and record.exported and folder.export.is_dir() and step in (None, record.exported["step"]):
        return SavedRun(folder, record, record.exported["step"], None, trust)
    if not kept:
        raise InputError(f"{name} has no checkpoint yet. Wait for one, or lower checkpoint.every.")
    if (step := int(step or max(kept))) not in kept:
        raise InputError(f"{name} has no checkpoint of step {step}. It has {', '.join(map(str, kept))}.")
    return SavedRun(folder, record, step, kept[step], trust)


def _step(checkpoint: Path) -> int:
    try:
        return manifest.outline(checkpoint).step
    except InputError:
        raise
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"The checkpoint {checkpoint} is damaged ({error}). Use another.") from None
