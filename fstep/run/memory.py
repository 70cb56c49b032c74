"""The automatic values of `[execution]`: the fastest that the estimate says will fit."""

import bisect
import gc
import json
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import attrs
import torch

from fstep.core.ranks import Ranks
from fstep.core.state import Params
from fstep.data.example import Example
from fstep.data.split import SMALLEST
from fstep.errors import InputError, out_of_host_memory
from fstep.hf.config import Precision
from fstep.models import probe as splitting
from fstep.models.decoding import CPU_SHARE
from fstep.models.execution import Execution
from fstep.models.model import Model
from fstep.run.config.sections import ExecutionConfig
from fstep.run.console import note
from fstep.run.estimate import Job, Microbatch

MOST_TOKENS = {"cpu": 2048, "cuda": 16384}  # beyond these, matmuls run no faster
USABLE = 0.85
"""The share of a device that tensors may fill. CUDA itself and the allocator's fragments take the rest."""
_FEWEST, _SPARE = 256, 1 / 3
_LEAST_CHUNK = 1024  # below it, chunks cost much time and save little


def settings(job: Job, precision: Precision, memory: float, longest: int) -> Execution:
    """For a device of `memory` bytes and examples of up to `longest` tokens. What the config sets is kept."""
    asked, parts, room = job.config.execution, job.axes.context, USABLE * memory
    how = Execution(precision, compile=asked.compile, chunked=False, offload=asked.offload)

    def peak(how: Execution, tokens: int) -> float:
        return job.estimate(how, Microbatch(tokens, tokens)).peak

    longest = max(longest, _FEWEST * parts)
    offloads = asked.offload and job.device != "cpu"
    recompute = offloads or peak(how, longest) > room if asked.recompute == "auto" else asked.recompute
    how = attrs.evolve(how, recompute=recompute)
    whole = peak(how, longest) <= room
    chunked = not whole or asked.microbatch_tokens is not None if asked.chunked == "auto" else asked.chunked
    how = attrs.evolve(how, chunked=chunked)

    def peak_at(budget: int) -> float:
        return peak(attrs.evolve(how, microbatch_tokens=budget), budget * parts if whole else longest)

    # A larger budget gains little, and a rank that runs out of memory stops all the others, so some room is left.
    fewest = _FEWEST if whole or not chunked else _LEAST_CHUNK
    budgets, least = range(fewest, MOST_TOKENS[job.device] + 1, _FEWEST), peak_at(fewest)
    at = bisect.bisect_right(budgets, least + (1 - _SPARE) * (room - least), key=peak_at)
    how = attrs.evolve(how, microbatch_tokens=asked.microbatch_tokens or budgets[max(at - 1, 0)])
    if not job.config.objective.room:
        return how
    return attrs.evolve(how, sampling_gb=asked.sampling_gb or _sampling_gb(job, how, memory))


def _sampling_gb(job: Job, how: Execution, memory: float) -> float:
    """Most of what is free between two updates, when there are neither gradients nor activations."""
    parts = job.estimate(how, Microbatch(_FEWEST, _FEWEST)).parts
    held = parts["weights"] + parts["optimizer"] + parts["other models"] + parts["copies of weights"]
    free = max(0.9 * (USABLE * memory - held), 0.01 * memory)
    if job.device == "cpu":
        free = min(free, CPU_SHARE * memory)
    return float(f"{free / 1e9:.2g}")


# Whether a run's long examples go in chunks.


def chunked(asked: ExecutionConfig, fallback: ExecutionConfig, model: Model, params: Params, longest: int) -> bool:
    """`fallback` is the run's last layout, or the automatic one. The release's layouts have no such key."""
    budget = asked.microbatch_tokens or fallback.microbatch_tokens
    assert budget is not None
    if asked.context_parallel > 1:
        splitting.require("execution.context_parallel", model, params, longest)
    on = asked.chunked if asked.chunked != "auto" else fallback.chunked is True or budget != fallback.microbatch_tokens
    if not on or longest <= budget * asked.context_parallel:
        return on
    if asked.chunked is True:
        splitting.require("execution.chunked", model, params, longest)
    elif why := splitting.obstacle(model, params, longest):
        note("note", f"an example of more than {budget:,} tokens runs whole, since {why}.")
        return False
    return True


# Running out of memory. Work that only reads the state is cut finer and tried again, so no step is lost.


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
