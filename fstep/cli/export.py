"""`fstep export`: write a run's weights or a merged adapter as a folder, add a GGUF file, and upload it."""

import os
import re
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import asdict

from fstep import settings
from fstep.errors import InputError
from fstep.hf.config import HELD, check_name
from fstep.run.config.sections import ExportConfig
from fstep.run.folder import SavedRun, is_adapter
from fstep.run.mirror import RECORD
from fstep.shipping import llama_cpp

if TYPE_CHECKING:
    from fstep.run.publishing import Evidence

_Write = Callable[[Path], "Evidence"]
"""Writes and checks an export in the folder that it is given."""
_NO_GGUF = "--gguf is for a language model, and {} is a reward model. Leave it out."


def checked(arguments: Namespace, saved: SavedRun | None) -> Callable[[], None]:
    """Check the arguments, the programs and the repository without importing torch, and return the work."""
    if arguments.public and arguments.hub is None:
        raise InputError("--public is for --hub. Add --hub NAME, or leave it out.")
    if arguments.llama_cpp and arguments.gguf is None:
        raise InputError("--llama-cpp is for --gguf. Add --gguf TYPE, or leave it out.")
    if arguments.gguf is not None and arguments.merge is False:
        raise InputError("--gguf needs a whole model. Leave out --no-merge.")
    with settings.using_path(arguments.run, "RUN"):
        source = Path(arguments.run).expanduser()
        has_adapter = is_adapter(source)
    if arguments.output is None:
        _check_upload_alone(arguments, saved, source)
        return _upload(arguments, source)
    if saved is None and not has_adapter:
        raise InputError(
            f"{arguments.run} is not a run or a checkpoint, nor an adapter's folder. Give the folder that a config's "
            "output names."
        )
    write = _export_of_run(arguments, saved) if saved else _merge_of_adapter(arguments, source)
    settings.check_destination(arguments.output, "OUTPUT")
    with settings.using_path(str(arguments.output), "OUTPUT"):
        path = arguments.output.expanduser()
        _check_destination(path)
    programs = None if arguments.gguf is None else llama_cpp.find(arguments.llama_cpp, arguments.gguf)
    upload = None if arguments.hub is None else _upload(arguments, path)  # last, since it makes the repository

    def export() -> None:
        from fstep.shipping import gguf

        evidence = write(path)
        if programs:
            gguf.add(path, programs, evidence, arguments.trust_remote_code)
        if upload:
            upload()

    return export


def _export_of_run(arguments: Namespace, saved: SavedRun) -> _Write:
    if not saved.step:
        raise InputError(f"Step 0 is the model that the run started from, {saved.base}. Export a later step.")
    config = saved.config
    adapter = config.lora is not None and bool(saved.checkpoint or is_adapter(saved.folder.export))
    options = _options(arguments, config.export, adapter)
    if arguments.merge is not None and not adapter:
        raise InputError(f"--merge and --no-merge are for an adapter, and {arguments.run} holds none. Leave it out.")
    if arguments.shard_size and adapter and not options.merge:
        raise InputError("--shard-size is for a whole model, and an adapter is one file. Add --merge, or leave it out.")
    if arguments.original_base and not (config.model.quantize and adapter and options.merge):
        raise InputError("--original-base is for a run with model.quantize, and needs --merge. Leave it out.")
    if arguments.gguf is not None and config.objective.head == "reward":
        raise InputError(_NO_GGUF.format(arguments.run))

    def write(path: Path) -> "Evidence":
        from fstep.run.publishing import export_run

        return export_run(saved, path, options, arguments.original_base)

    return write


def _merge_of_adapter(arguments: Namespace, adapter: Path) -> _Write:
    options = _options(arguments, ExportConfig(), has_adapter=True)
    if not options.merge:
        raise InputError(f"{arguments.run} is an adapter, which can only be merged into its base. Add --merge.")
    if arguments.base is not None:
        check_name(arguments.base, "--base")

    def write(path: Path) -> "Evidence":
        from fstep.shipping import merging

        source = merging.open_adapter(adapter, arguments.base, arguments.trust_remote_code)
        if arguments.gguf is not None and source.scores:
            raise InputError(_NO_GGUF.format(arguments.run))
        return merging.merge(source, path, options, arguments.original_base)

    return write


def _options(arguments: Namespace, defaults: ExportConfig, has_adapter: bool) -> ExportConfig:
    given = {key: value for key in ExportConfig.__struct_fields__ if (value := getattr(arguments, key)) is not None}
    implied = {"merge": True} if has_adapter and arguments.gguf is not None else {}
    return settings.convert(asdict(defaults) | given | implied, ExportConfig, "export.")


def _check_upload_alone(arguments: Namespace, saved: SavedRun | None, export: Path) -> None:
    """Refuse a command without OUTPUT, unless it only uploads an export."""
    if saved or arguments.hub is None:
        raise InputError(
            "fstep export needs OUTPUT, a new or empty folder. To upload an export that is already written, give its "
            "folder as RUN, and --hub NAME."
        )
    for key in (*ExportConfig.__struct_fields__, "gguf", "base", "original_base", "trust_remote_code"):
        value = getattr(arguments, key)
        if value or (key == "merge" and value is not None):
            flag = f"--{key.replace('_', '-')}"
            raise InputError(
                f"{flag} is for writing an export. Give OUTPUT, or leave it out to upload {export} as it is."
            )
    from fstep.shipping import hub

    hub.contents(export)  # it refuses what is no export


def _upload(arguments: Namespace, export: Path) -> Callable[[], None]:
    """Open the repository now, and return the upload."""
    from fstep.shipping import hub  # the hub's client takes a moment to import

    repository = hub.open_repository(arguments.hub, arguments.public)
    return lambda: hub.upload(export, repository, arguments.public)


def _check_destination(path: Path) -> None:
    resolved = path.resolve()
    for folder in (resolved, *resolved.parents):
        if re.fullmatch(f"export|checkpoints|{HELD}", folder.name) and (folder.parent / RECORD).is_file():
            raise InputError(f"{folder} is written by its run. Export to another folder.")
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise InputError(f"{path} already exists. Export to a new or empty folder.")
    if resolved == Path.cwd() or path.is_mount():  # the export is renamed into place
        raise InputError(f"{path} is the working directory or a mount point. Export to a new folder inside it.")
    nearest = next(folder for folder in resolved.parents if folder.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise InputError(f"Cannot write in {nearest}. Export to another folder.")
