"""The metrics that the run itself measures, whatever the objective. None of them waits for the device."""

from collections import Counter
from collections.abc import Sequence

from fstep.core.ranks import Ranks
from fstep.core.state import Params, TrainState
from fstep.data.batch.forest import Forest
from fstep.data.example import Example
from fstep.models.forward.flops import flops
from fstep.models.model import Model
from fstep.run.config.sections import RunConfig
from fstep.run.inputs import Inputs
from fstep.run.reports import hardware
from fstep.run.reports.metrics import Standard


class Meter:
    def __init__(self, config: RunConfig, inputs: Inputs, model: Model, params: Params, ranks: Ranks) -> None:
        self._inputs, self._device, self._ranks, self._memory = inputs, model.device, ranks, config.log.peak_memory
        self._peak = config.log.peak_flops or hardware.peak_flops(model.device, config.execution.precision)
        self._flops = flops(model, params) if self._peak else None

    def read(
        self, state: TrainState, window: Sequence[Example], batches: Sequence[Forest], seconds: float
    ) -> tuple[TrainState, Standard]:
        """For the step that led to `state`, which keeps the tokens so far. `batches` are those of all ranks."""
        counts, devices = self._counts(window, batches), self._ranks.size
        rates = {
            "tokens_per_second": counts["input_tokens"] / seconds,
            "target_tokens_per_second": counts["target_tokens"] / seconds,
            "tokens_per_second_per_device": counts["input_tokens"] / seconds / devices,
        }
        if self._flops and self._peak:
            rates["mfu"] = sum(map(self._flops.of, batches)) / seconds / devices / self._peak
        so_far = {"total_tokens": (state.extra or {}).get("total_tokens", 0) + counts["input_tokens"]}
        levels = {"epoch": state.cursor.epoch + state.cursor.window / self._inputs.order.steps_per_epoch, **so_far}
        if self._memory:
            levels["peak_memory_bytes"] = self._ranks.all_reduce_max(hardware.peak_memory(self._device), everyone=True)
        return state.with_extra((state.extra or {}) | so_far), Standard(
            levels, {**counts, "step_seconds": seconds}, rates
        )

    def _counts(self, window: Sequence[Example], batches: Sequence[Forest]) -> dict[str, int]:
        # An example that several updates train on counts once.
        examples = {id(example): example for batch in batches for example in batch.examples}.values()
        sequences = [tokens for example in examples for tokens in example.sequences]
        corpora, drawn = self._inputs.train.corpora, Counter(example.corpus for example in window)
        return {
            "examples": len(window),
            **{f"examples/{name}": drawn[name] for name in corpora if len(corpora) > 1},
            "input_tokens": sum(map(len, sequences)),
            "target_tokens": sum(len(tokens.targets) for tokens in sequences),
            "computed_tokens": sum(len(batch._computed.tokens) for batch in batches),
        }
