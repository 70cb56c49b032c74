"""The keys of a user's own objective."""

from typing import Any

from msgspec import field

from fstep.data.config import Kind
from fstep.objectives.config.base import ObjectiveConfig


class CustomConfig(ObjectiveConfig, frozen=True, kw_only=True):
    data: Kind | None = None
    """The kind of example that your objective takes. Default: whatever the rows are."""
    options: dict[str, Any] = field(default_factory=dict)
    """Keyword arguments for your function."""

    @property
    def method(self) -> str:
        return "custom"

    @property
    def kinds(self) -> tuple[Kind, ...]:
        return (self.data,) if self.data else ("sequence", "pair", "labelled", "prompt")

    def functions(self) -> dict[str, str]:
        return {self.kind: "objective.kind"}
