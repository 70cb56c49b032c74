"""Running out of memory. Work that only reads the state is cut finer and tried again, so no step is lost."""

import gc
from collections.abc import Callable, Sequence
from typing import TypeVar

import attrs
import torch
from msgspec.structs import replace

from fstep.data.example import Example
from fstep.errors import InputError
from fstep.models.execution import Execution
from fstep.parallel import Mesh
from fstep.run.console import note
from fstep.run.folder import RunFolder

T = TypeVar("T")
SMALLER = (
    'Use [lora], model.quantize = "nf4" or optimizer.moments = "bf16", or more ranks with execution.shard = true.'
)


class LoneError(InputError):
    """One rank has it and the others do not know, so nothing that needs them all can follow, not even a save."""


def exhausted(error: BaseException) -> bool:
    """The CPU allocator has no error class of its own."""
    on_cpu = isinstance(error, RuntimeError) and "can't allocate memory" in str(error)
    return on_cpu or isinstance(error, torch.OutOfMemoryError | MemoryError)


@attrs.frozen(eq=False)
class Retry:
    execution: Execution
    mesh: Mesh
    may_recompute: bool
    room: int
    """The tokens that sampling may add to an example."""
    folder: RunFolder | None = None
    """Where the lowered values are kept for a resume."""

    def __call__(self, work: Callable[[], T], window: Sequence[Example]) -> T:
        """`work` must cut the window afresh each time that it is called."""
        while True:
            try:
                return work()
            except (RuntimeError, MemoryError) as error:
                if not exhausted(error):
                    raise
            gc.collect()  # out here, since the error's traceback holds the failed attempt's tensors
            torch.cuda.empty_cache()
            self._lower(window)

    def _lower(self, window: Sequence[Example]) -> None:
        how, sizes = self.execution, [sum(map(len, example.sequences)) + self.room for example in window]
        longest = max(sizes)
        # No microbatch can be smaller than the longest example, so a budget below it would only cost speed.
        smaller = max(longest, (how.microbatch_tokens if self.room else min(how.microbatch_tokens, sum(sizes))) // 2)
        if smaller < how.microbatch_tokens:
            change = f"execution.microbatch_tokens={smaller}"
        elif not how.recompute:
            change = "execution.recompute=true"
        else:
            change = ""
        alone = f"The example at {window[sizes.index(longest)].origin}, of {longest:,} tokens, does not fit in memory"
        advice = f"Run again with {change}." if change else f"Lower data.max_length in a new run. Or: {SMALLER}"
        if self.mesh.size > 1:
            raise LoneError(f"Rank {self.mesh.rank} ran out of memory. {advice if change else f'{alone}. {advice}'}")
        if smaller < how.microbatch_tokens:
            how.microbatch_tokens = smaller
        elif change and self.may_recompute:
            how.recompute = True
        else:
            raise InputError(f"{alone}. {advice}")
        note("memory", f"ran out, so the step is tried again with {change}. The result stays the same, to rounding.")
        if self.folder and (record := self.folder.record()):
            now = attrs.asdict(how)
            config = record.config | {"execution": record.config["execution"] | now}
            self.folder.write_record(replace(record, config=config, layout=record.layout | now))
