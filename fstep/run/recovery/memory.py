"""Running out of memory. Work that only reads the state is cut finer and tried again, so no step is lost."""

import gc
import json
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import attrs
import torch

from fstep.core.ranks import Ranks
from fstep.data.batch.split import SMALLEST
from fstep.data.example import Example
from fstep.models.execution import Execution
from fstep.run.reports.notes import note
from fstep.validation.errors import InputError, out_of_host_memory

T = TypeVar("T")
LONGER = (
    "Try execution.offload = true or execution.context_parallel. Else start a run with a lower data.max_length, or "
    "smaller weights."
)
SMALLER = 'Use [lora], model.quantize = "nf4" or optimizer.moments = "bf16", or more ranks with execution.shard = true.'
_LEAST_SAMPLING_GB = 0.1


def exhausted(error: BaseException) -> bool:
    return out_of_host_memory(error) or isinstance(error, torch.OutOfMemoryError)


@attrs.frozen(eq=False)
class Retry:
    loaded: Execution
    """The settings that the run's models were loaded with."""
    ranks: Ranks
    may_recompute: bool
    may_chunk: bool = False

    def __call__(
        self, work: Callable[[], T], execution: Execution, window: Iterable[Example], room: int = 0
    ) -> tuple[T, Execution]:
        """Its result, and the settings under which it fitted: `execution`, or smaller ones.

        `work` must cut the window afresh each time. `room` is the tokens that it may sample for an example.
        """
        while True:
            try:
                with self.loaded.replaced_by(execution):
                    return work(), execution
            except (RuntimeError, MemoryError) as error:
                if not exhausted(error):
                    raise
            gc.collect()  # out here, since the error's traceback holds the failed attempt's tensors
            torch.cuda.empty_cache()
            execution = self._smaller(execution, list(window), room)

    def _smaller(self, how: Execution, window: Sequence[Example], room: int) -> Execution:
        """Fewer examples at once, then recomputation, and then ever smaller chunks of one example."""
        sizes, parts = [sum(map(len, example.sequences)) + room for example in window], self.ranks.context_size
        longest, budget = -(-max(sizes) // parts), how.microbatch_tokens
        used = budget if room else min(budget, -(-sum(sizes) // parts))
        in_chunks = how.chunked and self.may_chunk and used < longest
        change: dict[str, Any] = {}
        if used > longest:
            change = {"microbatch_tokens": max(longest, used // 2)}
        elif not (how.recompute or in_chunks):
            change = {"recompute": True}
        elif self.may_chunk and (at_once := used if in_chunks else longest) > SMALLEST:
            change = {"microbatch_tokens": max(SMALLEST, min(used, at_once // 2))} | (
                {} if how.chunked else {"chunked": True}
            )
        fits_alone = "microbatch_tokens" in change
        if room and how.sampling_gb and how.sampling_gb > _LEAST_SAMPLING_GB:  # it may be sampling that ran out
            change["sampling_gb"] = float(f"{how.sampling_gb / 2:.2g}")
        keys = " ".join(f"execution.{key}={json.dumps(value)}" for key, value in change.items())
        advice = f"Run again with {keys}." if change else f"{LONGER} {SMALLER}"
        if not fits_alone:
            origin = window[sizes.index(max(sizes))].origin
            advice = f"{origin} does not fit alone, with its {max(sizes):,} tokens. {advice}"
        if self.ranks.size > 1:
            raise InputError(f"Rank {self.ranks.rank} ran out of memory. {advice}")
        if not change or ("recompute" in change and not self.may_recompute):
            raise InputError(f"Out of memory: {advice}")
        note("memory", f"ran out, so the work is done again with {keys}. The result is the same, to rounding.")
        return attrs.evolve(how, **change)
