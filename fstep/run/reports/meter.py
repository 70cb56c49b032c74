"""The metrics that the run itself measures, whatever the objective."""

from collections.abc import Sequence

from fstep.core import totals
from fstep.core.ranks import Ranks
from fstep.core.state import Params, TrainState
from fstep.data.batch.forest import Forest
from fstep.data.example import Example
from fstep.data.windows.window import Window, sequence_lengths, total_targets
from fstep.models.forward.flops import flops
from fstep.models.model import Model
from fstep.run.config.sections import RunConfig
from fstep.run.preflight.inputs import Inputs
from fstep.run.reports import hardware
from fstep.run.reports.metrics import Standard


class Meter:
    def __init__(self, config: RunConfig, inputs: Inputs, model: Model, params: Params, ranks: Ranks) -> None:
        self._inputs, self._device, self._ranks, self._memory = inputs, model.device, ranks, config.log.peak_memory
        self._peak = config.log.peak_flops or hardware.peak_flops(model.device, config.execution.precision)
        self._flops = flops(model, params) if self._peak else None

    def read(
        self,
        state: TrainState,
        window: Window,
        updates: Sequence[Sequence[Example]],
        batches: Sequence[Forest],
        seconds: float,
    ) -> tuple[TrainState, Standard]:
        """For the step that led to `state`, which keeps the tokens so far. `batches` are those that this rank ran."""
        own_work = sum(map(self._flops.of, batches)) if self._flops else 0
        own_nodes = sum(len(batch.computed.tokens) for batch in batches)
        computed, work = totals.to_host(self._ranks.all_reduce_sum([own_nodes, own_work]))
        counts, devices = {**self._counts(window, updates), "computed_tokens": int(computed)}, self._ranks.size
        rates = {
            "tokens_per_second": counts["input_tokens"] / seconds,
            "target_tokens_per_second": counts["target_tokens"] / seconds,
            "tokens_per_second_per_device": counts["input_tokens"] / seconds / devices,
        }
        if self._peak:
            rates["mfu"] = work / seconds / devices / self._peak
        so_far = {"total_tokens": (state.extra or {}).get("total_tokens", 0) + counts["input_tokens"]}
        levels = {"epoch": self._inputs.windows.epochs(state.cursor), **so_far}
        if self._memory:
            levels["peak_memory_bytes"] = self._ranks.all_reduce_max(hardware.peak_memory(self._device), everyone=True)
        return state.with_extra((state.extra or {}) | so_far), Standard(
            levels, {**counts, "step_seconds": seconds}, rates
        )

    def _counts(self, window: Window, updates: Sequence[Sequence[Example]]) -> dict[str, int]:
        examples: Sequence[Example] = window
        # An update that is a Window has the same tokens. An example that several updates train on counts once.
        if len(updates) != 1 or not isinstance(updates[0], Window):
            examples = list({id(example): example for update in updates for example in update}.values())
        drawn = window.by_corpus()
        return {
            "examples": len(window),
            **{f"examples/{name}": count for name, count in drawn.items() if len(drawn) > 1},
            "input_tokens": int(sequence_lengths(examples)[0].sum()),
            "target_tokens": total_targets(examples),
        }
