"""Running out of memory. Work that only reads the state is cut finer and tried again, so no step is lost."""

import gc
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

import attrs
import torch

from fstep.core.ranks import Ranks
from fstep.data.example import Example
from fstep.models.execution import Execution
from fstep.run.reports.notes import note
from fstep.validation.errors import InputError

T = TypeVar("T")
SMALLER = 'Use [lora], model.quantize = "nf4" or optimizer.moments = "bf16", or more ranks with execution.shard = true.'


def exhausted(error: BaseException) -> bool:
    """The CPU allocator has no error class of its own."""
    on_cpu = isinstance(error, RuntimeError) and "can't allocate memory" in str(error)
    return on_cpu or isinstance(error, torch.OutOfMemoryError | MemoryError)


@attrs.frozen(eq=False)
class Retry:
    loaded: Execution
    """The settings that the run's models were loaded with."""
    ranks: Ranks
    may_recompute: bool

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
        sizes = [sum(map(len, example.sequences)) + room for example in window]
        # No microbatch is smaller than the longest example, so a budget below that would only cost speed.
        longest, used = max(sizes), how.microbatch_tokens if room else min(how.microbatch_tokens, sum(sizes))
        smaller = max(longest, used // 2) if used > longest else None
        change = f"execution.microbatch_tokens={smaller}" if smaller else "execution.recompute=true"
        advice = f"Run again with {change}."
        if not smaller:
            origin = window[sizes.index(longest)].origin
            last = f"Start a run with a lower data.max_length, or smaller weights. {SMALLER}"
            advice = f"{origin} does not fit alone, with its {longest:,} tokens. {last if how.recompute else advice}"
        if self.ranks.size > 1:
            raise InputError(f"Rank {self.ranks.rank} ran out of memory. {advice}")
        if not smaller and (how.recompute or not self.may_recompute):
            raise InputError(f"Out of memory: {advice}")
        note("memory", f"ran out, so the work is done again with {change}. The result is the same, to rounding.")
        return attrs.evolve(how, microbatch_tokens=smaller) if smaller else attrs.evolve(how, recompute=True)
