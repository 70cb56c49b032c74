"""What a run fixes when it begins, so that a name gives the same model for as long as the run goes on."""

from collections.abc import Mapping

import attrs

from fstep.conventions import CONVENTIONS


@attrs.frozen
class Pins:
    conventions: int = CONVENTIONS
    commits: Mapping[str, str] = attrs.field(factory=dict)
    """Of each model on the hub, by `label`."""


UNPINNED = Pins()


def label(name: str, revision: str | None) -> str:
    """A run may use one model at two revisions, as its student and its teacher."""
    return f"{name}@{revision or 'main'}"
