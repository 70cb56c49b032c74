"""What the summary says of a row that is trained. A plain string among a row's notes is a note."""

from typing import Self

from fstep.validation.quoting import brief


class Caution(str):
    """A warning: the row probably does not train as its author meant."""


class Unused(str):
    """Names something inside a row that nothing reads."""

    key = ""

    @classmethod
    def of(cls, holder: str, key: object) -> Self:
        name = brief(key).strip("'")
        unused = cls(f"{name} in {holder}")
        unused.key = name
        return unused
