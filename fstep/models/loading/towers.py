"""The parts of a multimodal model that text does not reach."""

from typing import Any


def towers(model: Any) -> tuple[str, ...]:
    """The names of the encoders for pictures and sound in `model`, a transformers model."""
    encoders = [model.get_encoder(modality=modality) for modality in ("image", "video", "audio")]
    return tuple(name for name, part in model.named_modules() if name and any(part is found for found in encoders))
