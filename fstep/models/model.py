"""A causal language model, or a reward model, as a pure function of (params, microbatch, key)."""

import functools
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import attrs
import torch
from torch import Tensor

from fstep.core import loss_scale
from fstep.core.autograd import transformed
from fstep.core.ranks import Ranks
from fstep.core.rng import Key
from fstep.core.state import Params
from fstep.data.batch import Forest
from fstep.data.example import Example, Tokens
from fstep.hf.meta_model import MetaModel
from fstep.hf.pretrained import Pretrained
from fstep.hf.quantized import Weights
from fstep.models import guards as higher_order
from fstep.models import heads as split_prediction
from fstep.models import probe as splitting
from fstep.models.batcher import Batcher, Microbatches
from fstep.models.capabilities import Capabilities
from fstep.models.execution import Execution
from fstep.models.features import node_features, scored_nodes
from fstep.models.forward_pass import ForwardPass
from fstep.models.guards import Watch
from fstep.models.heads import Prediction
from fstep.models.info import ModelInfo, check_ids
from fstep.models.offload import Offload
from fstep.models.weights import Placement

VALUE_HEAD = ("value_head.weight", "value_head.bias")
_ONE_TOKEN = Example((Tokens([0], [0]),))


@attrs.frozen(eq=False)
class Model:
    """A model as a pure function, which any number of threads may call at once. `fstep.models.load` makes it.

    It holds the weights that do not train. Those that do are passed to each call.

    Attributes:
        info: Its context length, vocabulary and stop tokens.
        tokenizer: The transformers tokenizer.
        config: The transformers config of the language model.
        device: Where it runs.
        path: "packed", "padded" or "plain", with the reason for any limit.
        ranks: The `Mesh` that it was loaded with, or its stand-in for one process.

    Example:
        >>> model, params = fstep.testing.tiny_model()
        >>> batch = model.batch([fstep.data.Example((fstep.data.Tokens([4, 5, 6], [0, 1, 1]),))])
        >>> model(params, batch).logprobs().shape
        torch.Size([2])
    """

    info: ModelInfo
    device: torch.device
    # These parts are fstep's own, and may change.
    pretrained: Pretrained = attrs.field(repr=False)
    meta_model: MetaModel = attrs.field(repr=False)
    frozen: Weights = attrs.field(repr=False)
    capabilities: Capabilities = attrs.field(repr=False)
    placement: Placement = attrs.field(repr=False)
    _execution: Execution = attrs.field(factory=Execution)
    _published: Mapping[str, torch.dtype] = attrs.field(factory=dict, repr=False)
    """The 16-bit dtypes of the trained matrices that a frozen copy can go back to."""

    @property
    def tokenizer(self) -> Any:
        return self.pretrained.tokenizer

    @property
    def config(self) -> Any:
        return self.capabilities.plain.template.config.get_text_config()

    @property
    def width(self) -> int:
        """The hidden size, for estimates of cost."""
        return getattr(self.config, "hidden_size", None) or 4096

    @property
    def path(self) -> str:
        return self.capabilities.describe()

    @property
    def ranks(self) -> Ranks:
        return self.placement.ranks

    @property
    def execution(self) -> Execution:
        return self._execution.in_force()

    @property
    def batcher(self) -> Batcher:
        needs_tails = self.info.head == "reward" or bool(self.info.router_balance)
        rows = max(getattr(self.config, "vocab_size", None) or sys.maxsize, self.capabilities.width)
        check = functools.partial(check_ids, rows=rows, tokenizer=self.tokenizer)
        return Batcher(self.capabilities, needs_tails, self.width, self.ranks, self.device, check)

    def batch(self, examples: Iterable[Example]) -> Forest:
        """One microbatch of all these `examples`."""
        return self.batcher.forest(list(examples)).to(self.device)

    def microbatches(self, examples: Iterable[Example], tokens: int | None = None) -> list[Forest] | Microbatches:
        """A window of `examples`, cut so that the model runs at most `tokens` positions at once.

        The default is the model's `microbatch_tokens`. A longer example is a microbatch of its own, which the model
        runs in chunks. On a mesh the window is first balanced over the ranks, and the list holds their microbatches in
        turn. Given that list as it is, a step builds only this rank's.
        """
        shares = self.batcher(examples, tokens or self.execution.microbatch_tokens)
        return shares.all() if self.ranks.data_size == 1 else Microbatches(shares)

    def local_microbatches(self, examples: Iterable[Example], tokens: int | None = None) -> list[Forest]:
        """This rank's part of `microbatches(examples, tokens)`, for passes outside a step. Every rank must call it.

        All ranks get equally many, so one with less to do gets a copy of another rank's example.
        """
        return self.batcher(examples, tokens or self.execution.microbatch_tokens).local()

    def __call__(
        self, params: Params, batch: Forest, key: Key | None = None, *, last_hidden: bool = False
    ) -> Prediction:
        """Run `batch` with the weights `params`, up to the head. Dropout is keyed by `key`, and off without one.

        Tokens after a sequence's last target are skipped. With `last_hidden` they are run too, which saves
        `Prediction.last_hidden` a pass of its own.
        """
        first_order = bool(higher_order.obstacles(self))
        if first_order and transformed():
            raise higher_order.refusal(self, "A torch.func transform")
        can, call, tracking = self.capabilities, self.forward_pass(params, key), torch.is_grad_enabled()
        if len(batch.tokens) < len(batch.paths) and not can.packs(batch.examples):
            batch = self.batch(batch.examples)  # packed for another model; its targets keep their order
        body = batch if batch.spans else self.batch([_ONE_TOKEN])  # an empty microbatch must still reach every weight
        body = body.computed if self.batcher.trims(body.examples) and not last_hidden else body
        split = splitting.of(self, params, body)
        offload = Offload() if call.execution.offload and tracking and self.device.type != "cpu" else None
        call = attrs.evolve(call, split=split, offload=offload)
        if call.execution.precision == "fp16":
            if attempt := loss_scale.running():
                attempt.needs_scale |= tracking
            call = attrs.evolve(call, watch=Watch.of(self.info.name))
        with higher_order.attention(differentiable=not first_order):
            features, *routers = node_features(can, call, body)
        if call.watch:
            call.watch.report()
        if first_order:
            higher_order.first_order_only(self, [features, *routers])
        shared = split if split and split.dealt.group.size > 1 else None  # this rank then has only its own nodes' rows
        routers = [shared.dealt.gather(logits) for logits in routers] if shared else routers

        def rows(nodes: Callable[[Forest], Tensor]) -> Tensor:
            return shared.rows_of(features, nodes(batch.on_host)) if shared else features.index_select(0, nodes(batch))

        lasts = rows(Forest.lasts) if last_hidden else None

        @functools.cache
        def last_features() -> Tensor:
            with torch.set_grad_enabled(tracking):
                return self(params, batch, key, last_hidden=True).last_hidden() if lasts is None else lasts

        def predict(batch: Forest, features: Tensor) -> Prediction:
            return Prediction(
                batch,
                features,
                functools.partial(can.logits, call.execution.dtype),
                can.head_weights(call),
                can.width,
                params,
                last_features if can.to_head else None,
                functools.partial(higher_order.first_order_only, self),
                router_logits=tuple(logits[: len(batch.tokens)] for logits in routers),
                value_head=tuple(params[name] for name in VALUE_HEAD if name in params),
                linear=can.linear_head(call, features),
                budget=split.budget if split else None,
                watch=call.watch,
            )

        if self.info.head == "reward":
            return predict(batch, rows(functools.partial(scored_nodes, pad_token=self.config.pad_token_id)))
        if shared:
            return split_prediction.of(predict, batch, *shared.pick(features, body.on_host.targets.node))
        return predict(batch, features.index_select(0, body.targets.node))

    def weights(self, params: Params) -> Weights:
        """All those of the transformers model, but for its towers'."""
        towers = self.tower_params(params)
        return {**self.frozen, **{n: p for n, p in params.items() if self.meta_model.covers(n) and n not in towers}}

    def tower_params(self, params: Params) -> dict[str, Tensor]:
        """Those of `params` that lie in a tower, which `weights` leaves out."""
        return {name: params[name] for name in (self.capabilities.vision.trained if self.capabilities.vision else ())}

    def own_params(self, params: Params) -> dict[str, Tensor]:
        """Those of `params` that are not the model's, such as an objective's own head."""
        built_in = VALUE_HEAD if self.info.head == "value" else ()
        return {name: p for name, p in params.items() if not self.meta_model.covers(name) and name not in built_in}

    def frozen_copy(self, params: Params) -> Params:
        """`params` for a reference policy. Matrices that were published in 16 bits go back to them, unchanged."""
        return {name: param.to(self._published.get(name, param.dtype)) for name, param in params.items()}

    def forward_pass(self, params: Params, key: Key | None = None) -> ForwardPass:
        can, execution = self.capabilities, self.execution
        # Recomputation is for when memory is short, and the bf16 copies would take half as much again as the weights.
        placed, keep = self.meta_model.placed(self.weights(params)), not execution.recompute
        weights = attrs.evolve(can.plain.supply(placed, execution.dtype, keep=keep), library=execution.matmul)
        call = ForwardPass(weights, key, execution, can.dropout, routers=bool(self.info.router_balance))
        return can.vision.given(call, params) if can.vision else call
