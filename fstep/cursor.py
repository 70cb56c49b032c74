"""Released programs import `Cursor` from here."""

from fstep.core.cursor import Cursor

__all__ = ["Cursor"]
