"""Where the paths in a config lead. They are resolved once, so a run does not depend on the working directory."""

import glob
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from fstep.data.config import corpora
from fstep.data.read.stores import local_copy
from fstep.errors import InputError
from fstep.run.config.parsing import eval_data, to_config
from fstep.run.config.sections import IN_MEMORY, RunConfig
from fstep.run.folder import RunFolder
from fstep.run.mirror import local
from fstep.settings import is_url

Places = Mapping[str, str]
"""The absolute path of each local path in a config, by the text that the config has for it."""
_PATH_KEYS = (
    ("model", "name"),
    ("model", "chat_template"),
    ("data", "picture_root"),
    ("objective", "engine_folder"),
)


def resolve(config: RunConfig, folder: RunFolder, run: RunFolder | None = None, stored: Collection[str] = ()) -> Places:
    """Find the paths that exist. The others are left to whoever reads them, since they may be names on the hub.

    Data or a model in an object store is downloaded, and its place is that of the copy.

    Args:
        config: As it was written.
        folder: Its output. A model that this run holds a copy of is found there.
        run: The run whose stored config it is, if it is one.
        stored: The paths that come from that stored config. They are looked for where `run` had them.
    """
    places = {config.output: str(folder.path)}
    past = folder.past()
    models = {config.model.name, *(other.name for other in config.objective.models().values())}
    data = {corpus.path for rows in filter(None, (config.data, eval_data(config))) for corpus in corpora(rows)}
    for path in dict.fromkeys(paths_in(config)):
        if past and path in models and (held := folder.held(past.places.get(path, ""))):
            folder.fetch()
            places[path] = str(held)
        elif is_url(path) and path in data:
            places[path] = local_copy(path)
        elif is_url(path) and path in models:
            places[path] = _stored_model(path)
        elif place := next(_matches(path, run.whereabouts(path) if run and path in stored else []), None):
            places[path] = place
    return places


def _stored_model(url: str) -> str:
    """Download a run's checkpoint or its export. The run itself stands for its export."""
    path = local(url)
    folder = RunFolder(Path(path))
    if folder.record and not (folder.record.exported and folder.export.is_dir()):
        raise InputError(f"the run {url} is not finished. Run it again, or give one of its checkpoints.")
    if folder.record:
        folder.fetch(folder.export)
    return path


def _matches(path: str, candidates: list[Path]) -> Iterator[str]:
    """Those of the candidates that exist, and last the path itself, from the working directory."""
    with suppress(OSError, ValueError, RuntimeError):  # such as a template's text, which is too long for a path
        given = Path(path).expanduser()
        for candidate in (*candidates, given.absolute()):
            if candidate.exists():
                yield str(candidate)
            elif glob.escape(path) != path:
                pattern = glob.escape(str(candidate).removesuffix(str(given))) + str(given)
                if any(glob.iglob(pattern, recursive=True)):  # noqa: PTH207 - it is absolute
                    yield pattern


def paths_in(config: RunConfig) -> list[str]:
    """All that may be a path in a config, but for its output."""
    paths = [other.name for other in config.objective.models().values()]

    def collect(path: str) -> str:
        paths.append(path)
        return path

    _rewrite(config, collect)
    return paths


def located(config: RunConfig, places: Places) -> RunConfig:
    """The config with its places. The objective's other models keep their names, which label their metrics."""
    return to_config(_rewrite(config, lambda path: places.get(path, path)))


def as_written(config: RunConfig, places: Places) -> RunConfig:
    """The inverse of `located`."""
    return located(config, {place: path for path, place in places.items()})


def of_function(reference: str, places: Places) -> str:
    """A "file.py:function" with the place of its file."""
    return _in_reference(reference, lambda path: places.get(path, path))


def _in_reference(reference: str, change: Callable[[str], str]) -> str:
    file, _, name = reference.rpartition(":")
    return f"{change(file)}:{name}" if file.endswith(".py") else reference


def _rewrite(config: RunConfig, change: Callable[[str], str]) -> dict[str, Any]:
    """The config's tree, with `change` applied to each path."""

    def rows(given: Any) -> Any:
        if isinstance(given, list):
            return list(map(rows, given))
        if isinstance(given, dict):
            return functions(given) | {key: change(given[key]) for key in ("path", "picture_root") if given[key]}
        return given if given in (None, IN_MEMORY) else change(given)

    def functions(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: item if key.endswith("options") else functions(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return list(map(functions, value))
        return _in_reference(value, change) if isinstance(value, str) else value

    tree: dict[str, Any] = msgspec.to_builtins(config)
    for section in ("objective", "optimizer", "log"):
        tree[section] = functions(tree[section])
    tree["data"]["function"] = functions(tree["data"]["function"])
    if tree["eval"]:
        tree["eval"]["scores"] = functions(tree["eval"]["scores"])
    for table in filter(None, (tree["data"], tree["eval"])):
        table["path"] = rows(table["path"])
    for section, key in _PATH_KEYS:
        if tree[section].get(key):
            tree[section][key] = change(tree[section][key])
    return tree
