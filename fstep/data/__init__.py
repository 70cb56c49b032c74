"""Files to examples, and examples to each step's window."""

from typing import TYPE_CHECKING

from fstep.lazy import exports

if TYPE_CHECKING:
    from fstep.data.batch import Forest
    from fstep.data.config import Corpus, DataConfig
    from fstep.data.dataset import Dataset
    from fstep.data.example import Example, Tokens
    from fstep.data.loader import load
    from fstep.data.windows import Order

__all__ = ["Corpus", "DataConfig", "Dataset", "Example", "Forest", "Order", "Tokens", "load"]

__getattr__ = exports(
    __name__,
    {
        "Corpus": "config",
        "DataConfig": "config",
        "Dataset": "dataset",
        "Example": "example",
        "Forest": "batch",
        "Order": "windows",
        "Tokens": "example",
        "load": "loader",
    },
)
