"""A prediction whose targets lie on the several ranks that split a microbatch. Each rank gets the whole result."""

import functools
from collections.abc import Callable
from typing import Any, cast

import attrs
import torch
from torch import Tensor

from fstep.data.batch.forest import Forest, Targets
from fstep.data.batch.split import Dealt
from fstep.models.forward.prediction import Prediction

Predict = Callable[[Forest, Tensor], Prediction]


def of(predict: Predict, batch: Forest, features: Tensor, dealt: Dealt) -> Prediction:
    """`features` has a row for each of this rank's targets, and `predict` makes a prediction of such rows."""
    return cast(Prediction, _SplitPrediction(predict, batch, features, dealt))


class _SplitPrediction:
    """The usual results are found where their targets lie, and gathered. For any other, the features are gathered."""

    def __init__(self, predict: Predict, batch: Forest, features: Tensor, dealt: Dealt) -> None:
        targets = Targets(*map(dealt.keep, attrs.astuple(batch.targets, recurse=False)))
        self._own, self._dealt = predict(attrs.evolve(batch, targets=targets), features), dealt
        self.params, self.router_logits = self._own.params, self._own.router_logits
        self.last_hidden = self._own.last_hidden
        gathered = torch.set_grad_enabled(torch.is_grad_enabled())(lambda: predict(batch, dealt.gather(features)))
        self._whole = functools.cache(gathered)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._whole(), name)

    def logprobs(self) -> Tensor:
        return self._dealt.gather(self._own.logprobs())

    def values(self) -> Tensor:
        return self._dealt.gather(self._own.values())

    def with_entropy(self, temperature: float) -> tuple[Tensor, Tensor]:
        logprobs, entropy = self._dealt.gather(torch.stack(self._own.with_entropy(temperature), -1)).unbind(-1)
        return logprobs, entropy.detach()

    def token_totals(self) -> dict[str, Tensor]:
        own = self._own.token_totals()
        loss, accuracy = self._dealt.group.all_gather(torch.stack([own["loss"], own["accuracy"]])[None]).sum(0)
        return {"loss": loss, "cross_entropy": loss, "accuracy": accuracy.detach()}
