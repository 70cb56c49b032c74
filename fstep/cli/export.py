"""`fstep export`: write a run's weights as a transformers or peft folder."""

import os
import re
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path

from msgspec.structs import asdict

from fstep import settings
from fstep.errors import InputError
from fstep.hf.config import HELD
from fstep.run.config.sections import ExportConfig
from fstep.run.folder import SavedRun


def checked(arguments: Namespace, saved: SavedRun | None) -> Callable[[], None]:
    """Check the arguments without importing torch, and return the work."""
    if saved is None:
        raise InputError(f"{arguments.run} is not a run or a checkpoint. Give the folder that a config's output names.")
    if not saved.step:
        raise InputError(f"Step 0 is the model that the run started from, {saved.base}. Export a later step.")
    config = saved.config
    given = {key: value for key in ExportConfig.__struct_fields__ if (value := getattr(arguments, key)) is not None}
    options = settings.convert(asdict(config.export) | given, ExportConfig, "export.")
    adapter = config.lora is not None and (saved.checkpoint or (saved.folder.export / "adapter_config.json").is_file())
    if "merge" in given and not adapter:
        raise InputError(f"--merge and --no-merge are for an adapter, and {arguments.run} holds none. Leave it out.")
    if "shard_size" in given and adapter and not options.merge:
        raise InputError("--shard-size is for a whole model, and an adapter is one file. Add --merge, or leave it out.")
    if arguments.original_base and not (config.model.quantize and adapter and options.merge):
        raise InputError("--original-base is for a run with model.quantize, and needs --merge. Leave it out.")
    settings.check_destination(arguments.output, "OUTPUT")
    with settings.using_path(str(arguments.output), "OUTPUT"):
        path = arguments.output.expanduser()
        _check_destination(path)

    def export() -> None:
        from fstep.run.publishing import export_run

        export_run(saved, path, options, arguments.original_base)

    return export


def _check_destination(path: Path) -> None:
    resolved = path.resolve()
    for folder in (resolved, *resolved.parents):
        if re.fullmatch(f"export|checkpoints|{HELD}", folder.name) and (folder.parent / "run.json").is_file():
            raise InputError(f"{folder} is written by its run. Export to another folder.")
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise InputError(f"{path} already exists. Export to a new or empty folder.")
    if resolved == Path.cwd() or path.is_mount():  # the export is renamed into place
        raise InputError(f"{path} is the working directory or a mount point. Export to a new folder inside it.")
    nearest = next(folder for folder in resolved.parents if folder.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise InputError(f"Cannot write in {nearest}. Export to another folder.")
