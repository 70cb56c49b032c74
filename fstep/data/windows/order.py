"""Which examples each step sees: a pure function of the data, the seed and the cursor."""

import itertools
from collections.abc import Sequence
from fractions import Fraction

import numpy as np
from numpy.typing import NDArray

from fstep.core.cursor import Cursor
from fstep.data.example import Example
from fstep.data.store.dataset import Dataset
from fstep.data.windows.shuffle import key_of, permute
from fstep.validation.errors import InputError


class Order:
    """Which examples each step sees. An epoch is as long as the dataset, and its short last window is kept.

    Without weights an epoch holds every example once. With weights, each corpus fills its share of the epoch,
    evenly spread, and goes through all its examples before it repeats one.

    Args:
        dataset: A `Dataset`, or any sequence.
        batch_size: The examples in a window.
        seed: What each epoch's permutation is derived from.
        shuffle: False keeps the dataset's order.
        max_steps_per_epoch: The rest of each epoch is left out.

    Example:
        >>> order = fstep.data.Order(range(5), batch_size=2, shuffle=False)
        >>> order.steps_per_epoch, order.window(fstep.Cursor())
        (3, ([0, 1], Cursor(epoch=0, window=1)))
    """

    def __init__(
        self,
        dataset: Sequence[Example],
        batch_size: int,
        *,
        seed: int = 0,
        shuffle: bool = True,
        max_steps_per_epoch: int | None = None,
    ) -> None:
        if not len(dataset):
            raise InputError("The dataset has no examples.")
        for name, value in (("batch_size", batch_size), ("max_steps_per_epoch", max_steps_per_epoch)):
            if value is not None and value < 1:
                raise InputError(f"{name} must be at least 1, not {value}.")
        self.dataset, self.batch_size, self.seed, self.shuffle = dataset, batch_size, seed, shuffle
        steps = -(-len(dataset) // batch_size)
        self.steps_per_epoch = min(steps, max_steps_per_epoch or steps)
        sizes = quotas = [len(dataset)]
        if isinstance(dataset, Dataset) and dataset.weights:
            sizes, quotas = list(dataset.sizes), _quotas(dataset.weights, len(dataset))
        self._corpora = list(zip(itertools.accumulate(sizes, initial=0), sizes, quotas, strict=False))

    def window(self, cursor: Cursor) -> tuple[list[Example], Cursor]:
        """The examples at `cursor`, and the cursor after it."""
        indices, following = self.indices(cursor)
        return [self.dataset[index] for index in indices.tolist()], following

    def indices(self, cursor: Cursor) -> tuple[NDArray[np.int64], Cursor]:
        """As `window`, with the examples' places in the dataset."""
        epoch, window = cursor
        if epoch < 0 or not 0 <= window < self.steps_per_epoch:
            raise InputError(f"{cursor} is outside this data, whose epochs have {self.steps_per_epoch} windows.")
        free = len(self.dataset)
        start, stop = window * self.batch_size, min((window + 1) * self.batch_size, free)
        found, unfilled = np.empty(stop - start, np.int64), np.arange(stop - start)
        for corpus, (first, size, quota) in enumerate(self._corpora):
            # Each corpus takes evenly spaced places from those that the ones before it left. Its draw number n has
            # the place ((n + 1) free - 1) // quota, so the draws in this window are consecutive.
            before, end = start * quota // free, (start + len(unfilled)) * quota // free
            places = (((draw + 1) * free - 1) // quota - start for draw in range(before, end))
            taken = np.arange(end - before) if quota == free else np.fromiter(places, np.int64)
            found[unfilled[taken]] = first + self._draws(corpus, size, epoch * quota + before, end - before)
            unfilled, start, free = np.delete(unfilled, taken), start - before, free - quota
        return found, Cursor(epoch, window + 1) if window + 1 < self.steps_per_epoch else Cursor(epoch + 1, 0)

    def _draws(self, corpus: int, size: int, first: int, count: int) -> NDArray[np.int64]:
        """Consecutive draws from a corpus, which has a new order for each lap through it."""
        lap, start = divmod(first, size)
        laps, indices = np.divmod(start + np.arange(count), size)
        for later in np.unique(laps).tolist() if self.shuffle else ():
            own = laps == later
            indices[own] = permute(indices[own], size, key_of("order", self.seed, corpus, lap + later))
        return indices


def _quotas(weights: Sequence[float], total: int) -> list[int]:
    """`total` shared out by weight, by largest remainder. No corpus gets nothing."""
    exact = [Fraction(weight) * total / sum(map(Fraction, weights)) for weight in weights]
    quotas = [max(int(share), 1) for share in exact]
    while excess := sum(quotas) - total:
        step = -1 if excess > 0 else 1
        movable = [i for i, quota in enumerate(quotas) if quota + step > 0]
        quotas[max(movable, key=lambda i: step * (exact[i] - quotas[i]))] += step
    return quotas
