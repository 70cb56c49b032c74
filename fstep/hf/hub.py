"""A model's files, in a folder or at one commit on the hub. What is cached still loads when the hub will not answer."""

import re
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from http import HTTPStatus
from pathlib import Path
from typing import Any

import attrs
import huggingface_hub
from huggingface_hub import constants, errors

from fstep.errors import InputError

_COMMIT = re.compile(r"[0-9a-f]{40}")
_MARKERS = ("config.json", "adapter_config.json", "tokenizer_config.json")
"""A cached copy has at least one of these."""


@attrs.frozen
class Pins:
    """What a run fixes when it begins, so that a name gives the same model for as long as the run goes on."""

    commits: Mapping[str, str] = attrs.field(factory=dict)
    """Of each model on the hub, by "name@revision": a run may use two revisions, as its student and its teacher."""
    token_rows: Mapping[str, int] | None = None
    """How many rows of each table train beside the adapter, by the last part of the table's name."""


UNPINNED = Pins()


@attrs.frozen
class Repository:
    """The files of one model or adapter."""

    name: str
    key: str
    """The config key that named it, for messages."""
    commit: str | None = None
    """None for a folder."""
    refusal: str | None = None
    """Why only the cache can be read, and what to do about it."""

    @property
    def options(self) -> dict[str, Any]:
        """What `from_pretrained(name, ...)` needs to read these very files."""
        return {"revision": self.commit, "local_files_only": bool(self.refusal)} if self.commit else {}

    def find(self, file: str) -> Path | None:
        """The file, downloaded if need be."""
        if self.commit is None:
            return Path(self.name, file) if Path(self.name, file).is_file() else None
        cached = huggingface_hub.try_to_load_from_cache(self.name, file, revision=self.commit)
        if cached is not None or self.refusal:  # the cache also knows which files a commit lacks
            return Path(cached) if isinstance(cached, str) else None
        with self.reading():
            try:
                return Path(huggingface_hub.hf_hub_download(self.name, file, revision=self.commit))
            except errors.EntryNotFoundError as error:
                if not _is_missing(error):
                    raise
        return None

    def names(self) -> list[str]:
        """The relative path of every file. Where the hub does not list them, of those that are cached."""
        if self.commit and not self.refusal:
            try:
                return sorted(huggingface_hub.list_repo_files(self.name, revision=self.commit))
            except Exception as error:
                warnings.warn(f"Only the cached files of {self.name} are used. {_explain(error)}", stacklevel=1)
        folder = _cached(self.name, self.commit) if self.commit else Path(self.name)
        if folder is None:
            return []
        return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())

    def require(self, file: str, advice: str) -> Path:
        if (path := self.find(file)) is None:
            raise self.lacks(file, advice)
        return path

    def lacks(self, what: str, advice: str) -> InputError:
        if self.refusal:
            return InputError(f"{self.key}: the cached copy of {self.name} has no {what}. {self.refusal}")
        return InputError(f"{self.key}: {self.name} has no {what}. {advice}")

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Turn whatever goes wrong in this block into an InputError that names the cause."""
        try:
            yield
        except InputError:
            raise
        except Exception as error:  # a file of the wrong shape raises whatever the code that reads it runs into
            if "trust_remote_code" in str(error):
                raise InputError(
                    f"{self.key}: {self.name} needs Python code that comes with it, and none of that has been run. If "
                    "you have read the code and trust it, set model.trust_remote_code=true; export and generate take "
                    "--trust-remote-code."
                ) from None
            if self.commit and (reason := _refusal(error)):
                raise InputError(f"{self.key}: cannot download {self.name}. {reason}") from error
            advice = f"Its cached copy may be incomplete. {self.refusal}" if self.refusal else "Check its files."
            raise InputError(f"{self.key}: cannot read {self.name}. {advice} ({first_line(error)})") from error


def open_repository(name: str, key: str, revision: str | None = None) -> Repository:
    """Open a folder, or a model on the hub at `revision`, which is a commit, a branch or a tag."""
    if Path(name).is_dir():
        return Repository(name, key)
    cached = _cached(name, revision)
    try:
        return Repository(name, key, _commit(name, revision, patient=cached is None))
    except Exception as error:
        reason = _explain(error, revision)
        if cached is None:
            raise InputError(f"{key}: cannot download {name}, and it is not in the cache. {reason}") from error
        if not isinstance(error, errors.OfflineModeIsEnabled) and revision != cached.name:
            warnings.warn(f"The cached copy of {name} is used, at commit {cached.name[:8]}. {reason}", stacklevel=1)
        return Repository(name, key, cached.name, reason)


def _commit(name: str, revision: str | None, patient: bool) -> str:
    """Find a revision's commit by asking for a file. The model's own page answers even to those who may not read it."""

    def ask(marker: str, retry: bool) -> str | None:
        url = huggingface_hub.hf_hub_url(name, marker, revision=revision)
        timeout = constants.HF_HUB_ETAG_TIMEOUT
        try:
            return huggingface_hub.get_hf_file_metadata(url, timeout=timeout, retry_on_errors=retry).commit_hash
        except errors.HfHubHTTPError as error:
            status = error.response.status_code
            if patient and not retry and (status == 429 or status >= 500):  # these pass
                return ask(marker, retry=True)
            if not _is_missing(error):
                raise
            if marker != _MARKERS[-1]:
                return None
            # The hub names the commit even for a file that it lacks.
            if commit := error.response.headers.get(constants.HUGGINGFACE_HEADER_X_REPO_COMMIT):
                return str(commit)
            raise

    for marker in _MARKERS:
        if commit := ask(marker, retry=False):
            break
    if not commit or not _COMMIT.fullmatch(commit):
        raise errors.FileMetadataError("its answer names no commit")
    if revision != commit and ((cached := _cached(name, revision)) is None or cached.name != commit):
        with suppress(errors.RemoteEntryNotFoundError):  # this notes in the cache where the branch is, for offline use
            huggingface_hub.hf_hub_download(name, marker, revision=revision)
    return commit


def _is_missing(error: BaseException) -> bool:
    """Whether a file does not exist. A mirror's bare 404 may be wrapped as a lost connection is."""
    answer = getattr(error, "response", None) or getattr(error.__cause__, "response", None)
    other = isinstance(error, (errors.RevisionNotFoundError, errors.RepositoryNotFoundError))
    return answer is not None and answer.status_code == HTTPStatus.NOT_FOUND and not other


def _cached(name: str, revision: str | None) -> Path | None:
    """The cache's folder for this revision, which is named for its commit."""
    with suppress(ValueError, OSError):  # not a name that the hub would take
        for marker in _MARKERS:
            if isinstance(path := huggingface_hub.try_to_load_from_cache(name, marker, revision=revision), str):
                return Path(path).parent
    return None


def _explain(error: BaseException, revision: str | None = None) -> str:
    return _refusal(error, revision) or f"Check the name, HF_ENDPOINT and the cache's folder. ({first_line(error)})"


def _refusal(error: BaseException | None, revision: str | None = None) -> str | None:
    """What the hub said, or that it said nothing. The libraries wrap that in errors of their own."""
    if error is None:
        return None
    if isinstance(error, errors.OfflineModeIsEnabled):
        return "The hub is not asked in offline mode. Unset HF_HUB_OFFLINE, or give the model's folder."
    if isinstance(error, errors.GatedRepoError):
        return "The model is gated. Accept its terms on its hub page, then log in with `hf auth login` or set HF_TOKEN."
    if isinstance(error, errors.RevisionNotFoundError):
        return f"It has no revision {revision or 'of that name'}. Give one of its commits, branches or tags."
    if isinstance(error, errors.HfHubHTTPError) and not isinstance(error, errors.EntryNotFoundError):
        status = error.response.status_code
        if status == 429:
            return "The hub's rate limit is reached (HTTP 429). Wait some minutes, or log in for a higher limit."
        if status >= 500:
            return f"The hub is unavailable (HTTP {status}). Try again later."
        return (
            f"The hub has no such model, or none that you may read (HTTP {status}). Check the name, and for a private "
            "model log in with `hf auth login` or set HF_TOKEN."
        )
    # By name, since huggingface_hub has changed its HTTP library within the supported versions.
    if any(kind.__name__ == "TransportError" for kind in type(error).__mro__):
        return f"The hub cannot be reached, so you may be offline ({first_line(error)}). Check your connection."
    return _refusal(error.__cause__, revision)


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
