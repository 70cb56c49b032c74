"""Whether a run takes pictures, and whether all of its parts can. It is settled before any weights load."""

from collections.abc import Iterable, Mapping

from fstep.data.pictures.processor import Processor
from fstep.data.store.dataset import Dataset, has_pictures
from fstep.models.config import ModelConfig
from fstep.models.loading.pretrained import Pretrained, customize
from fstep.run.config.sections import RunConfig
from fstep.validation.errors import InputError


def wanted(config: RunConfig, datasets: Iterable[Dataset]) -> bool:
    found = any(map(has_pictures, datasets))
    if found and config.model.pictures is False:
        raise InputError("The rows have pictures, and model.pictures is false. Remove that key.")
    if not (found or config.model.pictures or config.model.train_vision):
        if config.model.processor:
            raise InputError("model.processor is for pictures, and the rows have none. Remove it.")
        return False
    if config.model.train_vision and not (found or config.data.stream):
        raise InputError("model.train_vision needs pictures to train on, and the rows have none. Remove it.")
    config.objective.check_pictures()
    return True


def for_pictures(config: RunConfig, others: Mapping[str, Pretrained]) -> dict[str, Pretrained]:
    """The objective's other models. A teacher reads the run's own tokens, so its processor gets the same options."""
    found = dict(others)
    for label, other in config.objective.models().items():
        if Processor.of(others[label].tokenizer) is None:
            raise InputError(
                f"{other.key}: {other.name} takes no pictures, and the rows have them. Give one that does."
            )
        if other.head == "lm":
            found[label] = customize(others[label], ModelConfig(name=other.name, processor=config.model.processor))
    return found
