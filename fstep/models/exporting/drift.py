"""How far an exported model's outputs lie from those of the model that was trained."""

from pathlib import Path

import torch
import transformers
from torch import Tensor

from fstep.core.state import Params
from fstep.data.example import Example, Tokens
from fstep.models.loading.weights import auto_class
from fstep.models.model import Model

PROBE = (
    "The ferry leaves at half past seven, so we should be at the harbour by seven. If 3 tickets cost 27 euros, then "
    "one costs 9. Question: why does ice float? Answer: because water expands as it freezes, and ice is less dense.\n"
    "def mean(values):\n    return sum(values) / len(values)\n"
)


@torch.no_grad()
def outputs(model: Model, params: Params) -> Tensor:
    """The logits after each of the probe's tokens but the last, or its score. On a mesh, every rank calls it."""
    ids = _ids(model)
    return model(params, model.batch([Example((Tokens(ids, [1] * len(ids)),))])).logits().float().cpu()


@torch.no_grad()
def describe(model: Model, trained: Tensor, path: Path) -> str:
    """The export is run as its users will: by transformers, in the dtype that it is stored in."""
    kind = getattr(transformers, auto_class(model.pretrained, model.info.head == "reward", exported=True))
    ids = _ids(model)
    try:
        exported = kind.from_pretrained(path, dtype="auto", trust_remote_code=model.pretrained.trust)
        found = exported(torch.tensor([ids])).logits[0].float()
    except Exception as error:  # the export is whole, and a run must not fail to finish over a remark on it
        return f"How far the outputs moved could not be measured: {error!r:.200}"
    if model.info.head == "reward":
        return f"On a probe of {len(ids)} tokens, the score moved from {trained.item():.4f} to {found.item():.4f}."
    before, after = trained.double().log_softmax(-1), found[:-1].double().log_softmax(-1)
    kl, same = (before.exp() * (before - after)).sum(-1).mean(), (before.argmax(-1) == after.argmax(-1)).sum()
    return (
        f"On a probe of {len(before)} tokens, the outputs moved by a mean KL of {abs(kl):.1e} nats, and the likeliest "
        f"token is the same at {same} of them."
    )


def _ids(model: Model) -> list[int]:
    return list(model.tokenizer.encode(PROBE))[: model.info.context_length]
