"""transformers models as pure functions."""

from typing import TYPE_CHECKING

from fstep import lazy

if TYPE_CHECKING:
    from fstep.hf.config import LoraConfig
    from fstep.models.exporting import export
    from fstep.models.heads import Prediction
    from fstep.models.loading import load
    from fstep.models.model import Model, ModelInfo
    from fstep.models.sampler import Decoding, Sampler, sample
else:
    __getattr__ = lazy.exports(
        __name__,
        {
            "Decoding": "sampler",
            "LoraConfig": ".hf.config",
            "Model": "model",
            "ModelInfo": "model",
            "Prediction": "heads",
            "Sampler": "sampler",
            "export": "exporting",
            "load": "loading",
            "sample": "sampler",
        },
    )

__all__ = ["Decoding", "LoraConfig", "Model", "ModelInfo", "Prediction", "Sampler", "export", "load", "sample"]
