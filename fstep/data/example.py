"""What the encoder makes of a row, and what every objective trains on."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from attrs import field, frozen
from numpy.typing import ArrayLike, NDArray

from fstep.data.pictures import Media


def _ids(values: ArrayLike) -> NDArray[np.int64]:
    return np.asarray(values, dtype=np.int64)


def _floats(values: ArrayLike) -> NDArray[np.float32]:
    return np.asarray(values, dtype=np.float32)


@frozen(eq=False)
class Tokens:
    """One sequence.

    Args:
        ids: Its tokens.
        weights: `weights[i]` is the loss weight of predicting `ids[i]`; 0 means that it is not a target.
        media: Its pictures in order, each with the `start` and the `end` of its tokens. `fstep.data.load` makes them.
        routes: For a sequence that a mixture of experts has sampled, the experts that each token had then.

    Example:
        >>> fstep.data.Tokens([5, 6, 7], [0, 0, 1]).targets.tolist()
        [2]
    """

    ids: NDArray[np.int64] = field(converter=_ids)
    weights: NDArray[np.float32] = field(converter=_floats)
    media: tuple[Media, ...] = ()
    routes: NDArray[np.integer[Any]] | None = field(default=None, kw_only=True, repr=False)

    def __attrs_post_init__(self) -> None:
        if self.ids.ndim != 1 or self.ids.shape != self.weights.shape or not len(self.ids):
            raise ValueError(f"Tokens needs one weight an id, and an id; got {self.ids.shape} and {self.weights.shape}")
        if self.routes is not None and len(self.routes) != len(self.ids):
            raise ValueError(f"Tokens needs a row of routes for each of its {len(self)} ids; got {len(self.routes)}")

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def targets(self) -> NDArray[np.intp]:
        """The positions that carry loss. Nothing predicts position 0, so it is never one of them."""
        return np.flatnonzero(self.weights[1:]) + 1

    @property
    def keys(self) -> NDArray[np.int64]:
        """What decides which prefixes are equal: the ids, with a picture's digest in place of each of its tokens."""
        keys = self.ids.copy() if self.media else self.ids
        for start, end, picture in self.media:
            keys[start:end] = -1 - (int.from_bytes(picture.digest[:8]) >> 1)
        return keys


@frozen(eq=False)
class Example:
    """The unit that `batch_size` counts. Its sequences always stay in one microbatch.

    Args:
        sequences: Usually one. A pair has two: the chosen, then the rejected.
        id: Its place in the dataset. Dropout is keyed by it.
        fields: The row's other fields, untouched.
        corpus: The name of the corpus that it is from.
        origin: The file and line, for messages.

    Example:
        >>> chosen, rejected = fstep.data.Tokens([5, 6], [0, 1]), fstep.data.Tokens([5, 7], [0, 1])
        >>> len(fstep.data.Example((chosen, rejected), id=0).sequences)
        2
    """

    sequences: tuple[Tokens, ...]
    id: int = 0
    fields: Mapping[str, Any] = field(factory=dict)
    corpus: str = ""
    origin: str = ""
