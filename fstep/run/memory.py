"""What to try when memory is short. The plan, the preview and the retry all follow the one order of `remedies`."""

import bisect
import gc
import json
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import attrs
import torch

from fstep.core.ranks import Ranks, device_memory
from fstep.data.example import Example
from fstep.data.split import SMALLEST
from fstep.errors import InputError, out_of_host_memory
from fstep.hf.config import LoraConfig, Precision
from fstep.hf.pretrained import Pretrained
from fstep.models.decoding import CPU_SHARE
from fstep.models.execution import Execution
from fstep.parallel import Mesh
from fstep.run import estimate
from fstep.run.config.sections import RunConfig
from fstep.run.console import note
from fstep.run.estimate import Job, Microbatch

T = TypeVar("T")
MOST_TOKENS = {"cpu": 2048, "cuda": 16384}  # beyond these, matmuls run no faster
_AGENTS_TOKENS = 8192  # episodes share a long system prompt only within a microbatch
USABLE = 0.85
"""The share of a device that tensors may fill. CUDA itself and the allocator's fragments take the rest."""
_FEWEST_TOKENS = 256
_LEAST_CHUNK = 1024  # below it, chunks cost much time and save little
_SPARE = 1 / 3
_LEAST_SAMPLING_GB = 0.1


class Remedy(NamedTuple):
    """A change of the config that saves memory."""

    section: str
    """Empty where the key is a section itself."""
    key: str
    value: object

    def __str__(self) -> str:
        """As an override on the command line."""
        if not self.section:
            return f"{self.key}={{}}"
        return f"{self.section}.{self.key}={self.value if isinstance(self.value, str) else json.dumps(self.value)}"


AT_THE_START = (
    Remedy("execution", "shard", True),
    Remedy("execution", "offload", True),
    Remedy("optimizer", "moments", "bf16"),
    Remedy("optimizer", "moments", "8bit"),
    Remedy("", "lora", LoraConfig()),
    Remedy("model", "quantize", "nf4"),
)
"""What comes after `remedies`, since only a new command can do it. Those that leave the result as it is are first."""
LAST_RESORT = "Lower data.max_length, split each example with execution.context_parallel, or use a smaller model."
ADVICE = f"Try {', '.join(map(str, AT_THE_START))}, or several of them. {LAST_RESORT}"


def remedies(
    execution: Execution, longest: int, at_once: int, may_recompute: bool = True, may_chunk: bool = True
) -> Iterator[Execution]:
    """Ever smaller settings: fewer examples at once, then recomputation, and then smaller chunks of one example.

    Args:
        execution: The settings that take too much memory.
        longest: The tokens that a rank has of the longest example.
        at_once: The tokens that a rank ran at once under `execution`.
        may_recompute: Whether recomputation may be turned on.
        may_chunk: Whether an example may run in chunks.
    """
    while at_once > longest:
        at_once = max(longest, at_once // 2)
        execution = attrs.evolve(execution, microbatch_tokens=at_once)
        yield execution
    in_chunks = execution.chunked and may_chunk and at_once < longest
    if may_recompute and not (execution.recompute or in_chunks):  # chunks recompute by themselves
        execution = attrs.evolve(execution, recompute=True)
        yield execution
    chunk = at_once if in_chunks else longest
    while may_chunk and chunk > SMALLEST:
        chunk = max(SMALLEST, min(at_once, chunk // 2))
        yield attrs.evolve(execution, microbatch_tokens=chunk, chunked=True)


def fastest_that_fits(job: Job, precision: Precision, memory: float, longest: int) -> Execution:
    """Choose the automatic values by the estimate. What the config sets is kept.

    Args:
        job: The run.
        precision: The dtype of its matmuls.
        memory: The bytes of a rank's device.
        longest: The most tokens in an example.
    """
    asked, ranks, room = job.config.execution, job.axes.context, USABLE * memory
    longest = max(longest, _FEWEST_TOKENS * ranks)

    def peak(execution: Execution, tokens: int) -> float:
        return job.estimate(execution, Microbatch(tokens, tokens)).peak

    # First, how the longest example runs by itself.
    alone = math.ceil(longest / ranks)
    offloads = asked.offload and job.device != "cpu"
    recompute = offloads if asked.recompute == "auto" else asked.recompute
    execution = Execution(precision, recompute, alone, asked.compile, chunked=False, offload=asked.offload)
    for smaller in remedies(execution, alone, alone, may_recompute=asked.recompute == "auto"):
        if execution.chunked or peak(execution, longest) <= room:
            break
        execution = smaller
    fits_whole = not execution.chunked
    has_agent = job.config.objective.has_agent
    chunked = not fits_whole or asked.microbatch_tokens is not None or has_agent
    execution = attrs.evolve(execution, chunked=chunked if asked.chunked == "auto" else asked.chunked)

    # Then the budget. A larger one gains little, and a rank that runs out stops all the others, so some room is left.
    def peak_at(budget: int) -> float:
        return peak(attrs.evolve(execution, microbatch_tokens=budget), budget * ranks if fits_whole else longest)

    fewest = _LEAST_CHUNK if execution.chunked and not fits_whole else _FEWEST_TOKENS
    most = max(MOST_TOKENS[job.device], _AGENTS_TOKENS if has_agent else 0)
    budgets = range(fewest, most + 1, _FEWEST_TOKENS)
    least = peak_at(fewest)
    fitting = bisect.bisect_right(budgets, least + (1 - _SPARE) * (room - least), key=peak_at)
    execution = attrs.evolve(execution, microbatch_tokens=asked.microbatch_tokens or budgets[max(fitting - 1, 0)])
    if not job.config.objective.room:
        return execution
    return attrs.evolve(execution, sampling_gb=asked.sampling_gb or _sampling_gb(job, execution, memory))


def _sampling_gb(job: Job, execution: Execution, memory: float) -> float:
    """Most of what is free between two updates, when there are neither gradients nor activations."""
    parts = job.estimate(execution, Microbatch(_FEWEST_TOKENS, _FEWEST_TOKENS)).parts
    held = parts["weights"] + parts["optimizer"] + parts["other models"] + parts["copies of weights"]
    if "older weights" in parts:  # with a lag, it also samples between two microbatches
        held += parts["older weights"] + parts["gradients"]
    free = max(0.9 * (USABLE * memory - held), 0.01 * memory)
    if job.device == "cpu":
        free = min(free, CPU_SHARE * memory)
    return float(f"{free / 1e9:.2g}")


def check_host(config: RunConfig, source: Pretrained, longest: int, mesh: Mesh, precision: Precision) -> None:
    """Refuse an offload that the host cannot hold, before the weights load. On a CPU nothing moves."""
    if not config.execution.offload or mesh.device.type == "cpu":
        return
    sizes = estimate.without_loading(source, config.model, config.lora, config.objective.head)
    job = Job(config, sizes, (), mesh.axes, mesh.device.type)
    execution = fastest_that_fits(job, precision, device_memory(mesh.device), longest)
    needed = job.estimate(execution, Microbatch(longest, longest)).host
    if needed > (room := device_memory(torch.device("cpu"))):
        first = "Lower data.max_length" if execution.recompute else "Set execution.recompute = true"
        raise InputError(
            f"execution.offload needs about {needed / 1e9:,.1f} GB of host memory on each rank, for the optimizer's "
            f"state and an example of {longest:,} tokens, and a rank has {room / 1e9:,.1f} GB. {first}, use "
            'optimizer.moments = "8bit", or spread the run over more hosts with execution.shard or context_parallel.'
        )


def check_lag(config: RunConfig, source: Pretrained, lag: int, mesh: Mesh, precision: Precision) -> None:
    """Refuse a lag whose copies of the weights do not fit beside the least that the run needs without them."""
    sizes = estimate.without_loading(source, config.model, config.lora, config.objective.head)
    job = Job(config, sizes, (), mesh.axes, mesh.device.type)
    least = Execution(precision, recompute=True, offload=config.execution.offload)
    parts = job.estimate(least, Microbatch(_FEWEST_TOKENS, _FEWEST_TOKENS)).parts
    rest = sum(size for part, size in parts.items() if part != "older weights")
    room = USABLE * min(mesh.all_gather_json(device_memory(mesh.device)))
    if rest + job.older_weights(lag) > room:
        fitting = int((room - rest) // job.older_weights(0)) - 1
        raise InputError(
            f"objective.lag = {lag} keeps {lag + 1} copies of the weights that train, which take "
            f"{job.older_weights(lag) / 1e9:,.1f} GB on each rank. The rest of the run needs {rest / 1e9:,.1f} GB, and "
            f"a rank has {room / 1e9:,.1f} GB to use. Lower it to {max(fitting, 0)}, train an adapter with "
            "lora={}, or spread the weights over more ranks with execution.shard=true."
        )


def exhausted(error: BaseException) -> bool:
    """Whether this error says that memory has run out, on the host or on a GPU."""
    return out_of_host_memory(error) or isinstance(error, torch.OutOfMemoryError)


@attrs.frozen(eq=False)
class Retry:
    """Runs work that only reads the state, and again with the next remedy whenever it runs out of memory."""

    loaded: Execution
    """The settings that the run's models were loaded with."""
    ranks: Ranks
    may_recompute: bool
    may_chunk: bool = False

    def __call__(
        self, work: Callable[[], T], execution: Execution, window: Iterable[Example], room: int = 0
    ) -> tuple[T, Execution]:
        """Returns the work's result, and the settings under which it fitted: `execution`, or smaller ones.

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

    def _smaller(self, execution: Execution, window: Sequence[Example], room: int) -> Execution:
        """Take the next remedy, or raise with advice where this run cannot."""
        sizes = [sum(map(len, example.sequences)) + room for example in window]
        longest = math.ceil(max(sizes) / self.ranks.context_size)
        at_once = execution.microbatch_tokens
        if not room:
            at_once = min(at_once, math.ceil(sum(sizes) / self.ranks.context_size))
        smaller = next(remedies(execution, longest, at_once, may_chunk=self.may_chunk), execution)
        sampling_gb = execution.sampling_gb or 0
        if self.ranks.exact:
            smaller = self._with_equal_bits(execution, smaller)
        elif room and sampling_gb > _LEAST_SAMPLING_GB:  # it may be sampling that ran out
            smaller = attrs.evolve(smaller, sampling_gb=float(f"{sampling_gb / 2:.2g}"))
        changes: dict[str, Any] = {
            key: value for key, value in attrs.asdict(smaller).items() if value != getattr(execution, key)
        }
        keys = " ".join(str(Remedy("execution", key, value)) for key, value in changes.items())
        advice = f"Run again with {keys}." if changes else ADVICE
        if not changes.keys() & {"microbatch_tokens", "chunked"}:
            origin = window[sizes.index(max(sizes))].origin
            advice = f"{origin} does not fit alone, with its {max(sizes):,} tokens. {advice}"
        if self.ranks.size > 1:
            raise InputError(f"Rank {self.ranks.rank} ran out of memory. {advice}")
        if not changes or ("recompute" in changes and not self.may_recompute):
            raise InputError(f"Out of memory: {advice}")
        limit = "the bit" if self.ranks.exact else "rounding"
        note("memory", f"ran out, so the work is done again with {keys}. The result is the same, to {limit}.")
        return smaller

    def _with_equal_bits(self, execution: Execution, smaller: Execution) -> Execution:
        """Recomputation is the only remedy that changes no bit."""
        if not execution.recompute:
            return attrs.evolve(execution, recompute=True)
        budget = min(smaller.microbatch_tokens, max(1, execution.microbatch_tokens // 2))
        raise InputError(
            "Out of memory, and an exact run does not lower its budget by itself. execution.offload=true and "
            f"execution.shard=true on more ranks keep its bits. execution.microbatch_tokens={budget} changes them."
        )
