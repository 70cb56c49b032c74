"""A run's place in its data."""

from typing import NamedTuple


class Cursor(NamedTuple):
    """The next window to train on: the epoch, and the window within it, both from 0."""

    epoch: int = 0
    window: int = 0
