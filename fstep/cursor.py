"""Released programs import `Cursor` from here."""

from fstep.core.state import Cursor

__all__ = ["Cursor"]
