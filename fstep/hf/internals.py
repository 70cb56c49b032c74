"""Looking up what transformers and peft do not export from their top level.

Any release may move such a name. So each is looked up when it is used, and one that has gone costs only its feature.
This module imports neither library until then.
"""

import functools
import importlib
from importlib.metadata import version
from typing import Any

from fstep.errors import InputError


class MissingInternalError(InputError):
    """The installed transformers or peft lacks a name that a feature needs."""


def optional(path: str) -> Any:
    """Find "module:name", or return None if the installed library no longer has it."""
    module, _, name = path.partition(":")
    try:
        return functools.reduce(getattr, name.split("."), importlib.import_module(module))
    except (ImportError, AttributeError):
        return None


def required(path: str, feature: str) -> Any:
    """Find "module:name", or say that `feature` does not work with the installed library."""
    if (value := optional(path)) is None:
        library = path.partition(":")[0].partition(".")[0]
        raise MissingInternalError(
            f"{feature} needs {path.replace(':', '.')}, which {library} {version(library)} does not have. Install the "
            f"version of {library} in fstep's constraints.txt, or upgrade fstep."
        )
    return value
