"""Loading a user's function, which a config names as "file.py:function", and telling when it has changed."""

import functools
import hashlib
import inspect
import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from fstep.errors import InputError, suggest
from fstep.settings import shown, using_path
from fstep.user_code import importing, neighbours

IN_PYTHON = "<python>:"
"""How a config names a function that was passed to `fstep.train` itself."""


def load_function(reference: str, key: str) -> Callable[..., Any]:
    """Run the file and return the function."""
    return load_functions({reference: key})[reference]


def load_functions(keys: Mapping[str, str]) -> dict[str, Callable[..., Any]]:
    """Load each reference, given with its config key, from its file and the file's neighbours as they now are.

    Each of them runs once in a call, so a tool and a reward share their globals.
    """
    files = [locate(reference, key)[0].resolve() for reference, key in keys.items()]
    section = min(keys.values(), default="").partition(".")[0]
    with importing.afresh(section, files):
        return {reference: _load(reference, key, section) for reference, key in keys.items()}


def _load(reference: str, key: str, section: str) -> Callable[..., Any]:
    file, name = locate(reference, key)
    try:
        module = importing.run(section, file.resolve())
    except Exception as error:
        raise InputError(f"{key}: {shown(file)} failed to load: {type(error).__name__}: {error}") from error
    function: Callable[..., Any] | None = getattr(module, name, None)
    if not callable(function):
        defined = [other for other, value in vars(module).items() if inspect.isfunction(value)]
        hint = suggest(name, defined) if defined else "It defines none."
        raise InputError(f"{key}: {shown(file)} has no function {name}. {hint}")
    return function


def locate(reference: str, key: str) -> tuple[Path, str]:
    """Split `reference` into its file and its name, and run nothing. `key` is the config key, for messages."""
    file, _, name = reference.rpartition(":")
    if reference.startswith(IN_PYTHON):
        raise InputError(f"{key}: {name} was passed to fstep.train as a function. Pass it there again.")
    if not file.endswith(".py") or not name.isidentifier():
        raise InputError(f'{key}: {reference!r} does not name a function. Write it as "file.py:function".')
    with using_path(file, key):
        if not Path(file).is_file():
            raise InputError(f"{key}: there is no file {file}. Paths are relative to the working directory.")
    return Path(file), name


def name_of(function: Callable[..., Any]) -> str:
    """A reference to a function that was passed in Python. It is the same in every process, so a resume knows it."""
    named = getattr(function, "func", function)  # a partial
    return IN_PYTHON + getattr(named, "__name__", type(named).__name__)


def source_digest(reference: str, key: str) -> str:
    """A hash of the file that holds the function, and of the neighbours that it imports."""
    file = locate(reference, key)[0].resolve()
    return _digest(file.read_bytes(), neighbours.imported_by([file], file.parent) - {file})


def code_digest(function: Callable[..., Any]) -> str:
    """A hash of the function's own source, where Python still has that, and of the neighbours that its file imports.

    The plain values among a partial's arguments count too.
    """
    bound = [*enumerate(function.args), *function.keywords.items()] if isinstance(function, functools.partial) else []
    settings = [repr(pair).encode() for pair in bound if isinstance(pair[1], str | int | float | None)]
    function = inspect.unwrap(getattr(function, "func", function))
    try:
        source = inspect.getsource(function)
        file = Path(inspect.getfile(function)).resolve()
    except (OSError, TypeError):
        return _digest(b"", (), settings)
    if neighbours.is_installed(file):
        imported = set()
    elif file.is_file():
        imported = neighbours.imported_by([file], file.parent) - {file}
    else:  # in a notebook, the names that it uses lead to their modules
        used = map(getattr(function, "__globals__", {}).get, re.findall(r"\w+", source))
        modules = {module.__name__ for module in map(inspect.getmodule, used) if module}
        folder = Path.cwd()
        imported = neighbours.imported_by([f for name in modules for f in neighbours.files_of(folder, name)], folder)
    return _digest(source.encode(errors="replace"), imported, settings)


def _digest(source: bytes, imported: Iterable[Path], settings: Iterable[bytes] = ()) -> str:
    """The SHA-256 of the source. With neighbours or settings, a hash of them all comes before it. No path counts."""
    alone = hashlib.sha256(source).hexdigest()
    contents = [*(file.name.encode(errors="replace") + file.read_bytes() for file in imported), *settings]
    others = sorted(hashlib.sha256(content).digest() for content in contents)
    return f"{hashlib.sha256(b''.join([source, *others])).hexdigest()}+{alone}" if others else alone
