"""Running out of memory. Work that only reads the state is cut finer and tried again, so no step is lost."""

import gc
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

import attrs
import torch
from msgspec.structs import replace

from fstep.data.example import Example
from fstep.models.execution import Execution
from fstep.parallel import Mesh
from fstep.run.folder import RunFolder
from fstep.run.reports.console import note
from fstep.validation.errors import InputError

T = TypeVar("T")
SMALLER = 'Use [lora], model.quantize = "nf4" or optimizer.moments = "bf16", or more ranks with execution.shard = true.'


def exhausted(error: BaseException) -> bool:
    """The CPU allocator has no error class of its own."""
    on_cpu = isinstance(error, RuntimeError) and "can't allocate memory" in str(error)
    return on_cpu or isinstance(error, torch.OutOfMemoryError | MemoryError)


@attrs.frozen(eq=False)
class Retry:
    execution: Execution
    mesh: Mesh
    may_recompute: bool
    folder: RunFolder | None
    """Where the lowered values are kept for a resume."""

    @contextmanager
    def without_gradients(self) -> Iterator["Retry"]:
        """For evaluation, which must leave training's layout as it was, and which recomputation cannot help."""
        tokens, recompute = self.execution.microbatch_tokens, self.execution.recompute
        self.execution.recompute = True
        try:
            yield attrs.evolve(self, folder=None)
        finally:
            self.execution.microbatch_tokens, self.execution.recompute = tokens, recompute

    def __call__(self, work: Callable[[], T], window: Iterable[Example], room: int = 0) -> T:
        """`work` must cut the window afresh each time. `room` is the tokens that it may sample for an example."""
        while True:
            try:
                return work()
            except (RuntimeError, MemoryError) as error:
                if not exhausted(error):
                    raise
            gc.collect()  # out here, since the error's traceback holds the failed attempt's tensors
            torch.cuda.empty_cache()
            self._lower(list(window), room)

    def _lower(self, window: Sequence[Example], room: int) -> None:
        how, sizes = self.execution, [sum(map(len, example.sequences)) + room for example in window]
        # No microbatch is smaller than the longest example, so a budget below that would only cost speed.
        longest, used = max(sizes), how.microbatch_tokens if room else min(how.microbatch_tokens, sum(sizes))
        smaller = max(longest, used // 2) if used > longest else None
        change = f"execution.microbatch_tokens={smaller}" if smaller else "execution.recompute=true"
        advice = f"Run again with {change}."
        if not smaller:
            origin = window[sizes.index(longest)].origin
            last = f"Start a run with a lower data.max_length, or smaller weights. {SMALLER}"
            advice = f"{origin} does not fit alone, with its {longest:,} tokens. {last if how.recompute else advice}"
        if self.mesh.size > 1:
            error = InputError(f"Rank {self.mesh.rank} ran out of memory. {advice}")
            error._lone = True
            raise error
        if not smaller and (how.recompute or not self.may_recompute):
            raise InputError(f"Out of memory: {advice}")
        how.microbatch_tokens, how.recompute = smaller or how.microbatch_tokens, how.recompute or not smaller
        note("memory", f"ran out, so the work is done again with {change}. The result is the same, to rounding.")
        if self.folder and (record := self.folder.record()):
            config = record.config | {"execution": record.config["execution"] | attrs.asdict(how)}
            self.folder.write_record(replace(record, config=config, layout=record.layout | attrs.asdict(how)))
