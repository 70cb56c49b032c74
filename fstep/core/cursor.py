"""A run's place in its data."""

from typing import NamedTuple


class Cursor(NamedTuple):
    """The next window to train on.

    Args:
        epoch: The epoch, from 0.
        window: The window within that epoch, from 0.

    Example:
        >>> fstep.data.Order(range(4), batch_size=2, shuffle=False).window(fstep.Cursor(0, 1))
        ([2, 3], Cursor(epoch=1, window=0))
    """

    epoch: int = 0
    window: int = 0
