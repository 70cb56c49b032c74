"""Checks that every rank passes or fails together."""

import json
import uuid
from collections.abc import Callable
from typing import Any, TypeVar

from fstep.errors import InputError
from fstep.parallel import Mesh
from fstep.run.folder import RunFolder
from fstep.storage import files as atomic

T = TypeVar("T")


def on_first_rank(mesh: Mesh, work: Callable[[], T]) -> T | None:
    """If its input is bad, every rank stops."""
    done = problem = None
    try:
        done = work() if mesh.rank == 0 else None
    except InputError as error:
        problem = str(error)
    if problem := mesh.all_gather_json(problem)[0]:
        raise InputError(problem)
    return done


def check_shared(folder: RunFolder, mesh: Mesh) -> None:
    """Otherwise the first save would be the first to find out."""
    if mesh.size > 1:
        token = folder.path / f".{mesh.all_gather_json(uuid.uuid4().hex)[0]}"
        with atomic.writing(folder.path, mesh.all_gather_json):
            if mesh.rank == 0:
                token.touch()
        seen = mesh.all_gather_json(token.exists())
        if mesh.rank == 0:
            token.unlink()
        if not all(seen):
            raise InputError(
                f"output: rank {seen.index(False)} does not see the first rank's {folder.path}. Use a shared folder."
            )


def agree(mesh: Mesh, facts: dict[str, Any]) -> None:
    """Refuse to start if any rank has other facts than the first."""
    first, *others = mesh.all_gather_json(facts)
    for rank, theirs in enumerate(others, 1):
        if keys := [key for key in first | theirs if first.get(key) != theirs.get(key)]:
            raise InputError(
                f"Ranks 0 and {rank} differ in {keys[0]}: {json.dumps(first.get(keys[0]))} and "
                f"{json.dumps(theirs.get(keys[0]))}. Give every host the same command, config and files."
            )
