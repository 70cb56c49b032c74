"""The automatic values of `[execution]`: the fastest that the estimate says will fit."""

import bisect

import attrs

from fstep.models.config import Precision
from fstep.models.execution import Execution
from fstep.models.sampling.memory import CPU_SHARE
from fstep.run.plan.estimate import Job, Microbatch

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
