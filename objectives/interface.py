"""The `Objective` that the training loop runs, how one is made, and what a run gives a method to make it from.

For a mixture of E experts, `objective` adds a load-balancing term (Fedus et al., 2022), over all layers together as in
transformers:

    balance = E sum_e f_e P_e

f_e is the share of tokens routed to expert e, and P_e is its mean router probability. f is taken over the whole step,
in the first pass, so the term is a plain sum over tokens. A shared node counts once for each of its sequences.
"""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

import attrs
import torch
from torch import Tensor

from fstep.core.checks import as_loss, with_context
from fstep.core.rng import Key, seeded
from fstep.core.state import Params, TrainState
from fstep.core.step import Stats
from fstep.core.sums import Context, Loss, Sum
from fstep.data.batch import Forest
from fstep.data.config import DataConfig
from fstep.data.example import Example
from fstep.data.windows import Annotate, Window
from fstep.errors import InputError
from fstep.hf.config import ModelConfig
from fstep.models.heads import Prediction
from fstep.models.model import Model
from fstep.storage.tensors import as_loaded

if TYPE_CHECKING:
    from fstep.objectives.rl.episode import Episode

Prepared = Iterable[Sequence[Example]]
Prepare = (
    Callable[[Params, Sequence[Example], Key | None], Prepared]
    | Callable[[Params, Sequence[Example], Key | None, "PrepareContext"], Prepared]
)
MeasureForest = Callable[[Params, Forest, Context], Stats]


def _nothing_to_draw(count: int) -> list[Example]:
    raise InputError(
        "There are no further rows to draw here. Only a run's training steps have them, so draw nothing in "
        "evaluation, where key is None. In your own loop, pass prepare a fstep.objectives.PrepareContext(draw=...)."
    )


@attrs.frozen(eq=False)
class PrepareContext:
    """The optional fourth argument of `prepare`.

    Args:
        step: The steps that are taken before the one that trains on this window.
        extra: The `extra` of the state that the params are from.
        lag: How many steps older the params are than those that will train.
        draw: `draw(count)` gives the next rows in the data's order, and the run's cursor moves past them.

    Example:
        >>> def counted(params, window, key, context):
        ...     return fstep.objectives.Updates([window], extra=(context.extra or 0) + len(window))
        >>> counted({}, fstep.testing.ragged_examples(count=5), None, fstep.objectives.PrepareContext(extra=2)).extra
        7
    """

    step: int = 0
    extra: Any = None
    lag: int = 0
    draw: Callable[[int], Sequence[Example]] = _nothing_to_draw


_ENCLOSING: ContextVar[PrepareContext] = ContextVar("context", default=PrepareContext())  # noqa: B039 - it is frozen


def context_in_force(context: PrepareContext | Context | None) -> PrepareContext:
    """The context that was given, or else that of the `prepare` which is running."""
    if isinstance(context, Context):
        return PrepareContext(context.step, context.extra)
    return context or _ENCLOSING.get()


@attrs.frozen(eq=False)
class Updates:
    """What `prepare` returns when it has something to report beside each update's examples.

    Args:
        updates: The examples of each update. Iterating gives them.
        metrics: Numbers for the step's row. Those whose name ends in "_seconds" add up over steps.
        samples: A few rows for `samples.jsonl`, such as completions for people to read.
        extra: The state's new `extra`, which this step's loss already sees. It may be a function from the state's
            latest `extra` to the new one, and with a lag it must be. None leaves it alone, as evaluation does.
        episodes: All that were played, scored, if it is a rollout's.

    Example:
        >>> def halves(params, window, key):
        ...     return fstep.objectives.Updates([window[::2], window[1::2]], metrics={"halves": 2})
        >>> [len(update) for update in halves({}, fstep.testing.ragged_examples(count=5), None)]
        [3, 2]
    """

    updates: Sequence[Sequence[Example]]
    metrics: Mapping[str, float | None] = attrs.field(factory=dict)
    samples: Sequence[Mapping[str, Any]] = ()
    extra: Any = None
    episodes: Sequence["Episode"] = attrs.field(default=(), repr=False)

    def __iter__(self) -> Iterator[Sequence[Example]]:
        return iter(self.updates)


def one_update(params: Params, window: Sequence[Example], key: Key | None, context: object = None) -> Prepared:
    return [window]


@attrs.frozen
class Annotating:
    """A `prepare` that makes one update, by adding fields to each example. A rank then reads only what it needs."""

    annotate: Annotate

    def __call__(self, params: Params, window: Sequence[Example], key: Key | None, context: object = None) -> Prepared:
        yield [self.annotate(window, index) for index in range(len(window))]


@attrs.frozen
class _Seeded:
    """A `prepare` whose draws from the global generators follow its key, so that a resume and all ranks repeat them."""

    prepare: Prepare

    def __call__(
        self,
        params: Params,
        window: Sequence[Example],
        key: Key | None,
        context: PrepareContext | Context | None = None,
    ) -> Prepared:
        context = context_in_force(context)
        token = _ENCLOSING.set(context)  # for another objective's `prepare`, which this one may call without it
        try:
            with seeded(key.fold("global"), exclusive=False) if key else nullcontext():
                prepared = with_context(self.prepare, 3)(params, window, key, context)
                updates = [list(update) for update in prepared]  # a generator draws only as it is read
        finally:
            _ENCLOSING.reset(token)
        return attrs.evolve(prepared, updates=updates) if isinstance(prepared, Updates) else updates


def _seeding(prepare: Prepare) -> Callable[..., Any]:
    return prepare if prepare is one_update or isinstance(prepare, Annotating | _Seeded) else _Seeded(prepare)


@attrs.frozen
class Objective:
    """A loss function over microbatches, with what must come before it. `objective` makes it.

    Attributes:
        measure: The first pass, which `accumulate` finds here.
        prepare: `prepare(params, window, key, context)` gives the examples of each update, before they are cut. The
            context may be left out.
        params: The first values of its own params. Start from `{**params, **objective.params}`.
        detached: The terms that stop a gradient on purpose, which the test kit leaves out of that check.
        lag: A run gives `prepare` the weights of this many steps ago, and calls it that far ahead.

    Example:
        >>> model, params = fstep.testing.tiny_model()
        >>> objective, window = fstep.objectives.sft(model), fstep.testing.ragged_examples()
        >>> [list(objective(params, model.batch(update)).terms) for update in objective.prepare(params, window, None)]
        [['loss']]
    """

    _loss_fn: Callable[[Params, Forest, Context], Sum | Loss]
    measure: MeasureForest | None = None
    prepare: Callable[..., Any] = attrs.field(default=one_update, converter=_seeding)
    params: Params = attrs.field(factory=dict, eq=False, repr=False)
    detached: tuple[str, ...] = ()
    lag: int = 0

    def __call__(self, params: Params, batch: Forest, context: Context = Context()) -> Any:  # noqa: B008
        """The `Sum` or the `Loss` of one `batch` at `params`. `context` is what `accumulate` passes."""
        return self._loss_fn(params, batch, context)


def objective(
    model: Model,
    loss: Callable[[Prediction, Forest, Context], Sum | Loss],
    *,
    measure: MeasureForest | None = None,
    prepare: Prepare = one_update,
    params: Params | None = None,
    last_hidden: bool = False,
) -> Objective:
    """An objective from a function of the model's prediction. For a mixture of experts it adds the balancing term.

    Args:
        model: From `fstep.models.load`. It is run with the step's key.
        loss: `loss(prediction, batch, context)`, which returns a `Sum` or a `Loss`.
        measure: `measure(params, batch, context)`, as for `accumulate`. It should give each term's count under the
            term's name, or under "loss" for a lone `Sum`.
        prepare: `prepare(params, window, key)`, which gives the examples of each update. Default: one of the window.
            It may take a `PrepareContext` too. The global generators of torch, Python and numpy are seeded from `key`.
        params: The first values of your own weights, such as a head's. `loss` reads them from `prediction.params`.
        last_hidden: Set it if `loss` calls `prediction.last_hidden()`, which otherwise runs the model again.

    Example:
        >>> def loss(prediction, batch, context):
        ...     return fstep.Sum(-prediction.logprobs().sum(), len(batch.targets))
        >>> model, params = fstep.testing.tiny_model()
        >>> objective = fstep.objectives.objective(model, loss)
        >>> fstep.testing.check(objective, params, fstep.testing.ragged_examples(), model.batch)
    """
    initial = _initial_params(model, {} if params is None else params)
    run = functools.partial(model, last_hidden=last_hidden, replay=True)

    def loss_fn(params: Params, batch: Forest, context: Context) -> Sum | Loss:
        if missing := initial.keys() - params.keys():
            raise InputError(
                f"params lacks the objective's own {min(missing)!r}. Start from {{**params, **objective.params}}."
            )
        prediction = run(params, batch, context.key)
        result = loss(prediction, batch, context)
        if not model.info.router_balance:
            return result
        result = as_loss(result)
        balance = _balance(prediction.router_logits, _node_counts(batch), context.stats["expert_load"].mean)
        return Loss({**result.terms, "balance": model.info.router_balance * balance}, result.metrics)

    def measure_with_load(params: Params, batch: Forest, context: Context) -> Stats:
        router_logits = model(params, batch, context.key, replay=True).router_logits
        load = _expert_load(router_logits, _node_counts(batch), model.config.num_experts_per_tok)
        stats = measure(params, batch, context) if measure else {}
        return {**stats, "expert_load": load, "balance": load.count}

    return Objective(loss_fn, measure_with_load if model.info.router_balance else measure, prepare, initial)


def _initial_params(model: Model, params: Params) -> Params:
    """Check an objective's own params, and copy them to the model's device, where the caller cannot change them."""
    if not isinstance(params, Mapping):
        raise InputError(
            f"objective: params is a {type(params).__name__}. Give a dict of tensors by name; for a module, "
            "params, call = fstep.functional(module)."
        )
    for name, param in params.items():
        if not (isinstance(name, str) and isinstance(param, Tensor) and param.is_floating_point()):
            kind = param.dtype if isinstance(param, Tensor) else type(param).__name__
            raise InputError(f"objective: params[{name!r}] is {kind}. Give each a name and a floating-point tensor.")
    if taken := params.keys() - model.own_params(params).keys():
        name = min(taken)
        raise InputError(
            f"objective: params has {name!r}, but the model already has weights under {name.partition('.')[0]!r}. "
            "Give yours another name."
        )
    return {name: param.detach().to(model.device, copy=True) for name, param in params.items()}


def _node_counts(batch: Forest) -> Tensor:
    """How often each node counts. Sequences with no target do not, so a window of them still makes no update."""
    paths = batch.paths.split([span.length for span in batch.spans]) if batch.spans else ()
    idle_paths = [path for path, span in zip(paths, batch.spans, strict=True) if not span.targets]
    idle = torch.cat([batch.paths[:0], *idle_paths])
    return batch.multiplicity.index_add(0, idle, torch.ones_like(idle), alpha=-1)


def _expert_load(router_logits: Sequence[Tensor], node_counts: Tensor, top_k: int) -> Sum:
    """How many tokens chose each expert. Its mean is f."""
    logits = torch.stack(list(router_logits)).float()  # [layers, nodes, experts]
    chosen = torch.zeros_like(logits).scatter_(-1, logits.topk(top_k).indices, 1.0)
    return Sum((chosen * node_counts[:, None]).sum((0, 1)), len(logits) * node_counts.sum())


def _balance(router_logits: Sequence[Tensor], node_counts: Tensor, shares: Tensor | float) -> Sum:
    probabilities = torch.stack(list(router_logits)).float().softmax(-1)
    per_token = probabilities.shape[-1] * (probabilities * torch.as_tensor(shares).float()).sum(-1)
    return Sum((per_token * node_counts).sum(), len(probabilities) * node_counts.sum())


@attrs.frozen(eq=False)
class Preview:
    """What a run knows before any weights load. A method's `check` gets it before the rows are read and after."""

    tokenizer: Any
    other_tokenizers: Mapping[str, Any]
    """The tokenizers of the config's `models()`, by label."""
    functions: Mapping[str, Callable[..., Any]]
    """The config's `functions()`, loaded."""
    examples: Sequence[Example] = ()


@attrs.frozen(eq=False)
class Resources:
    """What a run gives a method's `build`."""

    model: Model
    start: Params
    """The starting policy as loaded, never a checkpoint's: a resume does not move the reference."""
    others: Mapping[str, tuple[Model, Params]]
    """The config's `models()`, loaded."""
    functions: Mapping[str, Callable[..., Any]]
    model_config: ModelConfig
    data_config: DataConfig

    @property
    def reference(self) -> Params:
        """`start` in less memory, for a method that only runs the model on it."""
        return self.model.frozen_copy(self.start)


def sole_update(objective: Objective, window: Sequence[Example]) -> Sequence[Example] | None:
    """The window's one update, still unread, where that is known without the weights."""
    if isinstance(objective.prepare, Annotating) and isinstance(window, Window):
        return window.annotated(objective.prepare.annotate)
    return window if objective.prepare is one_update else None


def updates_of(
    objective: Objective,
    params: Params,
    window: Sequence[Example],
    key: Key | None,
    context: PrepareContext | None = None,
) -> Updates:
    """Run the objective's `prepare`. Where it can, the window stays unread."""
    if (update := sole_update(objective, window)) is not None:
        return Updates([update])
    with seeded(Key(0), exclusive=False):  # for evaluation, which has no key and draws the same numbers every time
        prepared = objective.prepare(params, list(window), key, context)
    return prepared if isinstance(prepared, Updates) else Updates(list(prepared))


def with_extra_of(updates: Updates, state: TrainState, lag: int = 0) -> TrainState:
    """Give the state the `extra` that `prepare` has returned, if it has. It must be one that can be saved."""
    if updates.extra is None:
        return state
    if lag and not callable(updates.extra):
        raise InputError(
            "prepare returned an extra, but with a lag it began from an older one, so the steps in between would be "
            "lost. Return a function of the latest: Updates(..., extra=lambda extra: ...)."
        )
    extra = updates.extra(state.extra) if callable(updates.extra) else updates.extra
    try:
        return state.with_extra(as_loaded(extra, "extra"))  # so that it has the same types after a resume
    except TypeError as error:
        raise InputError(f"prepare's {error}") from None


def with_fields(example: Example, fields: Mapping[str, Any]) -> Example:
    return attrs.evolve(example, fields={**example.fields, **fields})
