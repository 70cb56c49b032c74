"""How much of what training changed an export keeps, as plain transformers or peft runs it.

Training moves the log-probabilities of a few sequences from `start` to `trained`. The share kept is the export's own
move, projected on that one. Everything runs in fp32, since the noise of bf16 arithmetic would hide a small change.
"""

import importlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import attrs
import torch
from torch import Tensor

from fstep.core.state import Params
from fstep.data.example import Example, Tokens
from fstep.data.pictures.picture import drawn
from fstep.data.pictures.processor import model_inputs, open_processor, sample_text
from fstep.kernels.backends import true_fp32
from fstep.models import meta_model
from fstep.models.model import Model
from fstep.storage import owned

Ids = Sequence[Sequence[int]]
_NOISE = 1e-5
"""What fp32 arithmetic alone moves an output by, in nats."""


class Loader(NamedTuple):
    """What loads an export: `library.name.from_pretrained(path, **options)`."""

    library: str
    name: str
    options: dict[str, Any]


@attrs.frozen
class Comparison:
    """The distances are root mean squares."""

    outputs: int
    distance: float
    """From the trained model to the export."""
    change: float | None
    """From the starting model to the trained one, where that is known."""
    kept: float | None
    """None where there is no change to keep."""


@torch.no_grad()
@true_fp32()
def outputs(model: Model, params: Params, sequences: Ids) -> Tensor:
    """Each token's log-probability, or each sequence's score. On a mesh, every rank calls it.

    A model that was loaded for pictures also reads a conversation about one.
    """
    read = [Tokens(ids, [1] * len(ids)) for ids in sequences]
    if vision := model.capabilities.vision:
        count = _after_pictures(sample := vision.processor.sample)
        read.append(attrs.evolve(sample, weights=[0] * (len(sample) - count) + [1] * count))
    with model.execution.replaced_by(attrs.evolve(model.execution, precision="fp32", compile=False)):
        prediction = model(params, model.batch(Example((tokens,)) for tokens in read))
        return (prediction.logits().flatten() if model.info.head == "reward" else prediction.logprobs()).double().cpu()


def _after_pictures(sample: Tokens) -> int:
    return len(sample) - sample.media[-1].end


@torch.no_grad()
@true_fp32()
def outputs_of_export(path: Path, reward: bool, sequences: Ids, trust: bool, sample: Tokens | None = None) -> Tensor:
    """`sample` is that conversation. The export's own processor makes its tokens and pixels again."""
    library, name, options = loader(path, reward)
    kind = getattr(importlib.import_module(library), name)
    with meta_model.BUILDING:
        module = kind.from_pretrained(str(path), dtype=torch.float32, trust_remote_code=trust, **options).eval()
    rows = []
    given = [({"input_ids": torch.tensor([ids])}, len(ids) - 1) for ids in sequences]
    if sample:
        processor, images = open_processor(str(path), trust_remote_code=trust), [drawn().open()] * len(sample.media)
        shown = model_inputs(processor, sample_text(processor, len(images)), images)
        given.append((shown, _after_pictures(sample)))
    for inputs, count in given:
        logits, targets = module(**inputs, use_cache=False).logits[0].float(), inputs["input_ids"][0, -count:, None]
        rows.append(logits if reward else logits[-count - 1 : -1].log_softmax(-1).gather(1, targets).flatten())
    return torch.cat(rows).double()


def compare(start: Tensor | None, trained: Tensor, exported: Tensor) -> Comparison:
    distance = _size(exported - trained)
    if start is None or start.shape != trained.shape:  # a stored one may be of other sequences
        return Comparison(len(trained), distance, None, None)
    change = trained - start
    kept = float((exported - start).dot(change) / change.dot(change)) if _size(change) > _NOISE else None
    return Comparison(len(trained), distance, _size(change), kept)


def loader(path: Path, reward: bool) -> Loader:
    name: Any = owned.description(path).get("loader")
    name = name or f"AutoModelFor{'SequenceClassification' if reward else 'CausalLM'}"
    if not (path / "adapter_config.json").is_file():
        return Loader("transformers", name, {})
    # peft finds a multimodal class from the adapter's own config. The base's config would give a score two labels.
    name = name.replace("Auto", "AutoPeft") if name.endswith(("CausalLM", "Classification")) else "AutoPeftModel"
    return Loader("peft", name, {"num_labels": 1} if reward else {})


def _size(values: Tensor) -> float:
    return float(values.square().mean().sqrt())
