"""A causal language model, or a reward model, as a pure function of (params, microbatch, key)."""

import functools
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, cast

import attrs
import torch
from torch import Tensor

from fstep.core import loss_scale
from fstep.core.autograd import transformed
from fstep.core.ranks import Ranks, to_device
from fstep.core.rng import Key
from fstep.core.state import Params
from fstep.data.batch import Forest
from fstep.data.example import Example, Tokens
from fstep.errors import InputError
from fstep.hf.config import HeadKind
from fstep.hf.meta_model import MetaModel
from fstep.hf.pretrained import Pretrained
from fstep.hf.quantized import Weights
from fstep.models import guards, probe
from fstep.models.batcher import Batcher, Microbatches
from fstep.models.capabilities import Capabilities, node_features
from fstep.models.execution import Execution
from fstep.models.forward_pass import ForwardPass
from fstep.models.heads import Prediction, SplitPrediction
from fstep.models.offload import Offload
from fstep.models.routing import Replay
from fstep.models.weights import Placement

VALUE_HEAD = ("value_head.weight", "value_head.bias")
_ONE_TOKEN = Example((Tokens([0], [0]),))


@attrs.frozen(eq=False)
class ModelInfo:
    """Facts about a loaded model, at `model.info`.

    Attributes:
        name: The hub name or folder of its base.
        head: "lm", "reward" or "value".
        context_length: The most tokens in a sequence, or None if its config sets no limit.
        vocab_size: How many of the logits are real tokens. A head may be padded beyond them.
        stop_ids: The tokens that end a generation: the tokenizer's EOS, and those of the generation config.
        router_balance: The weight of a mixture of experts' balancing term, or 0.

    Example:
        >>> info = fstep.testing.tiny_model()[0].info
        >>> info.vocab_size, info.stop_ids
        (259, frozenset({2}))
    """

    name: str
    head: HeadKind
    context_length: int | None
    router_balance: float
    _width: int = attrs.field(repr=False)
    _tokenizer: Any = attrs.field(repr=False)
    _generation_config: Any = attrs.field(repr=False)

    @property
    def vocab_size(self) -> int:
        tokens: int = max(self._tokenizer.get_vocab().values()) + 1
        return tokens if self.head == "reward" else min(tokens, self._width)

    @property
    def stop_ids(self) -> frozenset[int]:
        configured = getattr(self._generation_config, "eos_token_id", None)
        ids = self._tokenizer.eos_token_id, *(configured if isinstance(configured, list) else [configured])
        return frozenset(token for token in ids if token is not None)


def check_ids(example: Example, rows: int, tokenizer: Any) -> None:
    """Refuse a token beyond the embedding's `rows`. Some published tokenizers have more, which is harmless unused."""
    for sequence in example.sequences:
        token = 0 if sequence.media else int(sequence.ids.max())  # a placeholder is never looked up
        if token >= rows:
            raise InputError(
                f"{example.origin or f'Example {example.id}'} has the token {tokenizer.decode([token])!r}, id {token}, "
                f"and the model has rows for {rows:,}. Take it out of the data, use the model's own tokenizer, or give "
                "the model the rows with resize_token_embeddings."
            )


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
        self, params: Params, batch: Forest, key: Key | None = None, *, last_hidden: bool = False, replay: bool = False
    ) -> Prediction:
        """Run `batch` with the weights `params`, up to the head. Dropout is keyed by `key`, and off without one.

        Tokens after a sequence's last target are skipped. With `last_hidden` they are run too, which saves
        `Prediction.last_hidden` a pass of its own. With `replay`, a token that a mixture of experts has sampled goes to
        the experts that it had then.
        """
        if transformed() and guards.obstacles(self):
            raise guards.refusal(self, "A torch.func transform")
        capabilities = self.capabilities
        tracking = torch.is_grad_enabled()
        if len(batch.tokens) < len(batch.paths) and not capabilities.packs(batch.examples):
            batch = self.batch(batch.examples)  # packed for another model; its targets keep their order
        body = batch if batch.spans else self.batch([_ONE_TOKEN])  # an empty microbatch must still reach every weight
        if self.batcher.trims(body.examples) and not last_hidden:
            body = body.computed
        held = Replay(capabilities.picks, body) if replay and body.routes is not None else None
        call, (features, *routers) = self._run(params, body, key, held)
        # Ranks that share a forest each have only their own nodes' rows.
        shared = call.split if call.split and call.split.dealt.group.size > 1 else None
        if shared:
            routers = [shared.dealt.gather(logits) for logits in routers]
        rerouted = features.new_zeros(0) if replay and capabilities.picks else None
        if held:
            by_node = shared.dealt.gather(shared.dealt.keep(held.changed())) if shared else held.changed()
            rerouted = by_node[body.targets.node]

        def rows(nodes: Callable[[Forest], Tensor]) -> Tensor:
            return shared.rows_of(features, nodes(batch.on_host)) if shared else features.index_select(0, nodes(batch))

        lasts = rows(Forest.lasts) if last_hidden else None

        @functools.cache
        def last_features() -> Tensor:
            with torch.set_grad_enabled(tracking):
                return (
                    self(params, batch, key, last_hidden=True, replay=replay).last_hidden() if lasts is None else lasts
                )

        def predict(batch: Forest, features: Tensor) -> Prediction:
            return Prediction(
                batch,
                features,
                functools.partial(capabilities.logits, call.execution.dtype),
                capabilities.head_weights(call),
                capabilities.width,
                params,
                last_features if capabilities.to_head else None,
                functools.partial(guards.first_order_only, self),
                router_logits=tuple(logits[: len(batch.tokens)] for logits in routers),
                value_head=tuple(params[name] for name in VALUE_HEAD if name in params),
                linear=capabilities.linear_head(call, features),
                budget=call.split.budget if call.split else None,
                watch=call.watch,
                rerouted=rerouted,
            )

        if self.info.head == "reward":
            return predict(batch, rows(functools.partial(_scored_nodes, pad_token=self.config.pad_token_id)))
        if shared:
            return cast(Prediction, SplitPrediction(predict, batch, *shared.pick(features, body.on_host.targets.node)))
        return predict(batch, features.index_select(0, body.targets.node))

    def _run(
        self, params: Params, batch: Forest, key: Key | None, held: Replay | None
    ) -> tuple[ForwardPass, list[Tensor]]:
        """Run the layers on `batch`, under their guards. It returns the pass and `node_features`' outputs."""
        first_order = bool(guards.obstacles(self))
        call = attrs.evolve(self.forward_pass(params, key), split=probe.of(self, params, batch), routing=held)
        if call.execution.offload and torch.is_grad_enabled() and self.device.type != "cpu":
            call = attrs.evolve(call, offload=Offload())
        if call.execution.precision == "fp16":
            if attempt := loss_scale.running():
                attempt.needs_scale |= torch.is_grad_enabled()
            call = attrs.evolve(call, watch=guards.OverflowWatch.of(self.info.name))
        with guards.formulas(differentiable=not first_order):
            outputs = node_features(self.capabilities, call, batch)
        if call.watch:
            call.watch.report()
        if first_order:
            guards.first_order_only(self, outputs)
        return call, outputs

    def weights(self, params: Params) -> Weights:
        """All the weights of the transformers model, frozen or not, except its towers'."""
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
        capabilities, execution = self.capabilities, self.execution
        placed = self.meta_model.placed(self.weights(params))
        # Recomputation is for when memory is short, and the bf16 copies would take half as much again as the weights.
        weights = capabilities.plain.supply(placed, execution.dtype, keep=not execution.recompute)
        weights = attrs.evolve(weights, library=execution.matmul)
        call = ForwardPass(weights, key, execution, capabilities.dropout, routers=bool(self.info.router_balance))
        return capabilities.vision.given(call, params) if capabilities.vision else call


def _scored_nodes(batch: Forest, pad_token: int | None) -> Tensor:
    """Each sequence's last node that is not the pad token, which is where transformers' classifiers score."""
    indices = []
    start = 0
    for sequence in (sequence for example in batch.examples for sequence in example.sequences):
        (real,) = (sequence.ids != pad_token).nonzero()
        indices.append(start + int(real.max(initial=0)))
        start += len(sequence)
    return batch.paths[to_device(torch.tensor(indices, dtype=torch.long), batch.paths.device)]


class Flops(NamedTuple):
    """The FLOPs of a node, of a target, and of a node attending to another, whatever kernels do the work."""

    node: float
    target: float
    pair: float

    def of(self, batch: Forest) -> float:
        batch = batch.computed
        pairs = sum((span.length - span.shared) * (span.length + span.shared + 1) / 2 for span in batch.spans)
        return self.node * len(batch.tokens) + self.target * len(batch.targets) + self.pair * pairs


def flops(model: Model, params: Params, backward: bool = True) -> Flops:
    """Count a model's arithmetic, without recomputation. Sliding windows are counted as full attention.

    A matrix costs 2 an element forward, 2 for its input's gradient, and 2 for its own if it trains. Only the experts
    that a token takes count.
    """
    runner, config = model.capabilities.plain, model.config
    layers = tuple(runner.layer_weight_names)
    node = target = 0.0
    for name, weight in model.meta_model.placed(model.weights(params)).items():
        if len(weight.shape) < 2:
            continue
        matmuls = 3 if model.meta_model.names[name] in params else 2
        cost = 2.0 * weight.shape.numel() * (matmuls if backward else 1)
        if name.startswith(runner.head_prefix):
            target += 0 if model.info.head == "reward" else cost
        elif name.startswith(layers):
            experts = weight.shape[0] if len(weight.shape) == 3 and "experts" in name else 0
            if ".lora_" in name:  # an adapter on a stack holds the factors of all its experts
                experts = getattr(runner.template.get_submodule(name.partition(".lora_")[0]), "num_experts", 0)
            node += cost * min(getattr(config, "num_experts_per_tok", 1) / experts, 1) if experts else cost
    heads = getattr(config, "num_attention_heads", None) or 0
    width = heads * (getattr(config, "head_dim", None) or getattr(config, "hidden_size", 0) // max(heads, 1))
    return Flops(node, target, 4.0 * width * len(layers) * (3 if backward else 1))
