"""Released scripts import the command's `main` from here."""

from fstep.cli.main import main

__all__ = ["main"]
