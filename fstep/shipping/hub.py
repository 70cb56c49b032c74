"""Uploading an export to the Hugging Face hub. No torch is imported, so a refusal comes at once."""

import hashlib
import json
import re
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from http import HTTPStatus
from pathlib import Path

import huggingface_hub
from huggingface_hub import CommitOperation, CommitOperationAdd, CommitOperationDelete, HfApi, RepoUrl, errors

from fstep import __version__
from fstep.errors import InputError
from fstep.hf.hub import first_line
from fstep.run.console import note
from fstep.run.folder import ADAPTER_CONFIG
from fstep.storage import owned

_HUB_NAME = re.compile(r"\w[\w.-]*(/[\w.-]+)?")
_LOG_IN = "Log in with `hf auth login`, or set HF_TOKEN, with a token that may write."
_LOADED = re.compile(r"(adapter_)?config\.json|(adapter_)?model[-\w]*\.safetensors(\.index\.json)?")
"""An earlier model's files of these names would load in place of the export's."""


def open_repository(name: str, public: bool) -> RepoUrl:
    """Make the repository unless it is there, and see that it can be written and is as private as was asked."""
    with _explained(f"--hub: cannot write to {name}."):
        if not huggingface_hub.get_token():
            raise InputError(f"--hub needs a token. {_LOG_IN}")
        api = HfApi()
        repository = api.create_repo(name, private=not public, exist_ok=True)
        api.auth_check(repository.repo_id, write=True)
        is_private = api.model_info(repository.repo_id).private
    if not is_private and not public:
        raise InputError(f"--hub: {name} exists, and everyone can read it. Add --public, or give another name.")
    if is_private and public:
        raise InputError(f"--public: {name} exists, and is private. Change that on its page, or leave out --public.")
    return repository


def contents(path: Path) -> dict[str, Path | bytes]:
    """List what is uploaded of an export, by name: the files that fstep wrote, with no path of this machine."""
    description = owned.description(path)
    if not isinstance(description.get("files"), dict):
        raise InputError(f"{path} is not an export of fstep's: it has no {owned.LIST} that lists its files.")
    if "README.md" in description["files"] and "chat" not in description:
        raise InputError(f"An earlier fstep wrote {path}, and its card may hold your paths. Export it again.")
    files: dict[str, Path | bytes] = {}
    for name in [*description["files"], owned.LIST]:
        file = path.resolve() / name
        if not file.is_file() or file.resolve() != file or not file.is_relative_to(path.resolve()):
            raise InputError(f"{path} lists {name}, which is not a plain file inside it. Export it again.")
        files[name] = file
    if ADAPTER_CONFIG in files and (adapter := _without_local_base(path / ADAPTER_CONFIG)):
        description["files"][ADAPTER_CONFIG] = hashlib.sha256(adapter).hexdigest()
        files |= {ADAPTER_CONFIG: adapter, owned.LIST: _json(description)}
    return files


def _without_local_base(file: Path) -> bytes | None:
    """An adapter's config without its base, if that is a folder."""
    try:
        config = dict(json.loads(file.read_bytes()))
    except (ValueError, TypeError) as error:
        raise InputError(f"{file} is damaged ({error}). Export it again.") from None
    base = str(config.get("base_model_name_or_path") or "")
    if not base or (_HUB_NAME.fullmatch(base) and not Path(base).is_dir()):
        return None
    return _json(config | {"base_model_name_or_path": None})


def _json(value: object) -> bytes:
    return json.dumps(value, indent=2).encode() + b"\n"


def upload(path: Path, repository: RepoUrl, public: bool) -> None:
    """Upload an export in one commit."""
    name = repository.repo_id
    files = contents(path)
    again = shlex.join(["fstep", "export", str(path), "--hub", name, *(["--public"] if public else [])])
    with _explained(f"The upload to {name} failed.", f"\nThe export is whole. To upload it, run: {again}"):
        api = HfApi()
        stale = [file for file in api.list_repo_files(name) if _LOADED.fullmatch(file) and file not in files]
        additions = [CommitOperationAdd(file, content) for file, content in files.items()]
        operations: list[CommitOperation] = [*map(CommitOperationDelete, stale), *additions]
        api.create_commit(name, operations, commit_message=f"Upload an export of fstep {__version__}")
    note("uploaded", f"{len(files)} files to {repository.url}, which is {'public' if public else 'private'}")
    if stale:
        note("removed", f"the earlier model's {', '.join(stale)}. The repository's history has them.")
    if isinstance(files.get(ADAPTER_CONFIG), bytes):
        note(
            "warning",
            "The adapter's base is a folder on this machine, so the uploaded adapter names no base. Whoever loads it "
            "needs that model too, for peft.PeftModel.from_pretrained(base, name). With --merge it needs none.",
        )


@contextmanager
def _explained(failure: str, advice: str = "") -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # the hub's client passes on the errors of its HTTP library and of Xet's
        raise InputError(f"{failure} {_cause(error)}{advice}") from None


def _cause(error: BaseException) -> str:
    if isinstance(error, errors.OfflineModeIsEnabled):
        return "The hub is not asked in offline mode. Unset HF_HUB_OFFLINE."
    if not isinstance(error, errors.HfHubHTTPError):
        return _cause(error.__cause__) if isinstance(error.__cause__, errors.HfHubHTTPError) else first_line(error)
    status = error.response.status_code
    said = f"The hub answered HTTP {status}" + (f": {error.server_message}" if error.server_message else "")
    is_refused = status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN, HTTPStatus.NOT_FOUND)
    return f"{said.rstrip('.')}." + (f" Check the name's owner. {_LOG_IN}" if is_refused else "")
