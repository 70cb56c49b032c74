"""transformers models as pure functions."""

from typing import TYPE_CHECKING

from fstep import lazy

if TYPE_CHECKING:
    from fstep.models.config import LoraConfig
    from fstep.models.exporting.exporter import export
    from fstep.models.forward.prediction import Prediction
    from fstep.models.info import ModelInfo
    from fstep.models.loading.loader import load
    from fstep.models.model import Model
    from fstep.models.sampling.decoding import Decoding
    from fstep.models.sampling.sampler import Sampler, sample
else:
    __getattr__ = lazy.exports(
        __name__,
        {
            **dict.fromkeys(("Sampler", "sample"), "sampling.sampler"),
            "Decoding": "sampling.decoding",
            "ModelInfo": "info",
            "LoraConfig": "config",
            "Model": "model",
            "Prediction": "forward.prediction",
            "export": "exporting.exporter",
            "load": "loading.loader",
        },
    )

__all__ = ["Decoding", "LoraConfig", "Model", "ModelInfo", "Prediction", "Sampler", "export", "load", "sample"]
