"""A causal language model, or a reward model, as a pure function of (params, microbatch, key)."""

import functools
import itertools
import math
from collections.abc import Iterable
from typing import Any

import attrs
import torch
from torch import Tensor

from fstep.core.rng import Key, seeded
from fstep.core.state import Params
from fstep.data.batch.balance import cost, deal
from fstep.data.batch.forest import Forest, Sharing, forest, pack, to_device
from fstep.data.example import Example, Tokens
from fstep.models.execution import Execution
from fstep.models.forward.layer_weights import LayerWeights
from fstep.models.forward.prediction import Prediction
from fstep.models.forward.runner import Call, Runner
from fstep.models.loading.pretrained import Pretrained
from fstep.models.meta_model import MetaModel
from fstep.models.placement import Placement
from fstep.models.quantized import Weights

VALUE_HEAD = ("value_head.weight", "value_head.bias")


@attrs.frozen
class LogitTransform:
    """What a model does to its head's output: cap * tanh(scale * x / cap)."""

    scale: float = 1.0
    cap: float | None = None

    def __call__(self, logits: Tensor) -> Tensor:
        logits = logits if self.scale == 1 else logits * self.scale
        return logits if self.cap is None else torch.tanh(logits / self.cap) * self.cap


@attrs.frozen(eq=False)
class Capabilities:
    """How a model is run: what the self-check found."""

    plain: Runner
    """The model's own forward, a sequence at a time."""
    packed: Runner | None = None
    why_plain: str = ""
    max_packed_length: float = math.inf
    """The longest sequence that packs exactly. Longer ones take the plain path."""
    logit_transform: LogitTransform | None = None
    """None where the head cannot be run apart from the model."""
    width: int = 1
    """The size of the head's output."""
    dropout: bool = True

    @property
    def linear_head(self) -> bool:
        """Whether the fused head can stand for the model's own."""
        return (
            bool(self.packed) and type(self.plain.head) is torch.nn.Linear and self.logit_transform == LogitTransform()
        )


@attrs.frozen(eq=False)
class Model:
    """Made by `fstep.models.load`. It holds the weights that do not train; those that do are passed to each call."""

    _source: Pretrained = attrs.field(repr=False)
    _skeleton: MetaModel = attrs.field(repr=False)
    _frozen: Weights = attrs.field(repr=False)
    _route: Capabilities = attrs.field(repr=False)
    device: torch.device
    _placement: Placement = attrs.field(repr=False)
    _execution: Execution = attrs.field(factory=Execution)
    _reward: bool = False
    _router_balance: float = 0.0

    @property
    def tokenizer(self) -> Any:
        return self._source.tokenizer

    @property
    def config(self) -> Any:
        """The transformers config of the language model."""
        return self._route.plain.model.config.get_text_config()

    @property
    def path(self) -> str:
        """ "packed" or "plain", with the reason for any limit."""
        capabilities = self._route
        if not capabilities.packed:
            return f"plain ({capabilities.why_plain})"
        return (
            "packed"
            if capabilities.max_packed_length == math.inf
            else f"packed up to {capabilities.max_packed_length} tokens ({capabilities.why_plain})"
        )

    def batch(self, examples: Iterable[Example]) -> Forest:
        """One microbatch of all these examples."""
        return self._forest(list(examples), self.device)

    def microbatches(self, examples: Iterable[Example], tokens: int | None = None) -> list[Forest]:
        """A window, cut so that the model runs at most `tokens` positions at once, or else one example.

        The default is the model's `microbatch_tokens`. On a mesh the window is first dealt to the ranks by cost, and
        the list holds their microbatches in turn.
        """
        ranks, width = self._placement.ranks, getattr(self.config, "hidden_size", None) or 4096
        window, budget = list(examples), tokens or self._execution.microbatch_tokens
        shares = [self._groups(part, budget) for part in deal(window, ranks.data_size, width)]
        # A filler is a real example, so that a loss function does with it all that it does on the other ranks.
        cheapest = sorted(window, key=lambda e: (not any(len(s.targets) for s in e.sequences), cost(e, width)))[:1]
        return [
            self._forest(group or cheapest, self.device if rank == ranks.data_rank else "cpu", filler=not group)
            for turn in itertools.zip_longest(*shares)
            for rank, group in enumerate(turn)
        ]

    def __call__(self, params: Params, batch: Forest, key: Key | None = None) -> Prediction:
        """Run the model up to its head. Dropout is keyed by `key`, and off without one."""
        capabilities, how = self._route, self._execution
        if len(batch.tokens) < len(batch.paths) and not self._packs(batch.examples):
            batch = self.batch(batch.examples)  # packed for another model; its targets keep their order
        call = Call(
            self._supply(params), key, capabilities.dropout, how.recompute, bool(self._router_balance), how.compile
        )
        # An empty microbatch runs one token, so that it still reaches every weight.
        body = batch if batch.spans else self.batch([_FILLER])
        body = body._computed if self._trims(body.examples) else body
        with seeded(Key(0)):  # LayerDrop draws at a rate of 0 too, which would set off a SplitWarning
            features, *routers = self._nodes(call, body)
        features = features.index_select(0, self._scored(batch) if self._reward else body.targets.node)
        routers = [logits[: len(batch.tokens)] for logits in routers]
        if capabilities.logit_transform is None:
            return Prediction(batch, features, lambda _, logits: logits.float(), {}, capabilities.width, tuple(routers))
        logit_transform, head = (
            capabilities.logit_transform,
            functools.partial(capabilities.plain.apply_head, how.dtype),
        )
        own = capabilities.plain.head_weights(call)
        value = tuple(params[name] for name in VALUE_HEAD if name in params)
        wide = all(dtype == torch.float32 for dtype in (how.dtype, features.dtype, *(w.dtype for w in own.values())))
        linear = capabilities.linear_head and wide and features.is_cpu and len(features) > 0
        return Prediction(
            batch,
            features,
            lambda w, x: logit_transform(head(w, x)),
            own,
            capabilities.width,
            tuple(routers),
            value,
            linear,
        )

    def _weights(self, params: Params) -> Weights:
        """All those of the transformers model."""
        return {**self._frozen, **{name: param for name, param in params.items() if name not in VALUE_HEAD}}

    def _supply(self, params: Params) -> LayerWeights:
        return self._route.plain.supply(self._skeleton.placed(self._weights(params)), self._execution.dtype)

    @property
    def _sharing(self) -> Sharing:
        """A node that two examples shared would need two dropout masks."""
        return "example" if self._route.dropout else "all"

    def _groups(self, examples: list[Example], tokens: int) -> list[list[Example]]:
        packed, plain = ([e for e in examples if self._packs([e]) == packs] for packs in (True, False))
        return pack(packed, tokens, self._sharing) + pack(plain, tokens, "none")

    def _forest(self, examples: list[Example], device: torch.device | str, filler: bool = False) -> Forest:
        sharing = self._sharing if self._packs(examples) else "none"
        batch = attrs.evolve(forest(examples, sharing=sharing, device=device), filler=filler)
        if self._trims(examples):
            batch._trimmed.append(forest(examples, sharing=sharing, device=device, tails=False))
        return batch

    def _trims(self, examples: Iterable[Example]) -> bool:
        """A score and the experts' balance need every token, and on the plain path the length itself may count."""
        return not (self._reward or self._router_balance) and self._packs(examples)

    def _packs(self, examples: Iterable[Example]) -> bool:
        lengths = (len(sequence) for example in examples for sequence in example.sequences)
        return bool(self._route.packed) and max(lengths, default=0) <= self._route.max_packed_length

    def _nodes(self, call: Call, batch: Forest) -> list[Tensor]:
        """`Runner.run`'s outputs, with a row for each node."""
        capabilities, to_head = self._route, self._route.logit_transform is not None
        packed = capabilities.packed if self._packs(batch.examples) else None
        paths = batch.paths.split([span.length for span in batch.spans])
        own = 1 if packed else len(paths)
        needed = (
            own if capabilities.packed and capabilities.max_packed_length == math.inf else self._placement.runs(own)
        )
        if packed:
            runs = [packed.run(call, batch.tokens, batch.ids, batch, to_head)]
        else:
            runs = [capabilities.plain.run(call, batch.tokens[path], batch.ids[path], None, to_head) for path in paths]
        for _ in range(needed - own):  # their empty outputs keep them in the graph, so backward gathers too
            runs.append([x[:0] for x in capabilities.plain.run(call, batch.tokens[:1], batch.ids[:1], None, to_head)])
        return runs[0] if len(runs) == 1 else [torch.cat(outputs) for outputs in zip(*runs, strict=True)]

    def _scored(self, batch: Forest) -> Tensor:
        """Each sequence's last node that is not the pad token, which is where transformers' classifiers score."""
        places, start = [], 0
        for sequence in (sequence for example in batch.examples for sequence in example.sequences):
            (real,) = (sequence.ids != self.config.pad_token_id).nonzero()
            places.append(start + int(real.max(initial=0)))
            start += len(sequence)
        return batch.paths[to_device(torch.tensor(places, dtype=torch.long), self.device)]


_FILLER = Example((Tokens([0], [0]),))
