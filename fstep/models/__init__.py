"""transformers models as pure functions."""

from typing import TYPE_CHECKING

from fstep import lazy

if TYPE_CHECKING:
    from fstep.models.config import LoraConfig
    from fstep.models.exporting import export
    from fstep.models.loading import load
    from fstep.models.model import Model
    from fstep.models.prediction import Prediction
    from fstep.models.sampling import Decoding, Sampler, sample
else:
    __getattr__ = lazy.exports(
        __name__,
        {
            **dict.fromkeys(("Decoding", "Sampler", "sample"), "sampling"),
            "LoraConfig": "config",
            "Model": "model",
            "Prediction": "prediction",
            "export": "exporting",
            "load": "loading",
        },
    )

__all__ = ["Decoding", "LoraConfig", "Model", "Prediction", "Sampler", "export", "load", "sample"]
