"""Files to examples, and examples to each step's window."""

from typing import TYPE_CHECKING

from fstep.lazy import exports

if TYPE_CHECKING:
    from fstep.data.batch.forest import Forest
    from fstep.data.config import Corpus, DataConfig
    from fstep.data.example import Example, Tokens
    from fstep.data.loader import load
    from fstep.data.store.dataset import Dataset
    from fstep.data.windows.order import Order

__all__ = ["Corpus", "DataConfig", "Dataset", "Example", "Forest", "Order", "Tokens", "load"]

__getattr__ = exports(
    __name__,
    {
        "Corpus": "config",
        "DataConfig": "config",
        "Dataset": "store.dataset",
        "Example": "example",
        "Forest": "batch.forest",
        "Order": "windows.order",
        "Tokens": "example",
        "load": "loader",
    },
)
