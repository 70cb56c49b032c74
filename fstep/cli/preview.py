"""`fstep preview`: what would be trained, whether it fits a device, and if not, what would. No weights are read."""

import functools
import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import attrs
import numpy as np
import torch
from msgspec.structs import replace

from fstep.core.ranks import device_memory, find_device
from fstep.data.batch import Trie, pack
from fstep.data.dataset import Dataset
from fstep.data.example import Example
from fstep.data.loader import dataset_of, resolve
from fstep.data.preview import preview
from fstep.errors import InputError, one_line
from fstep.hf.pretrained import Pretrained
from fstep.hf.weights import build_on_meta
from fstep.models.execution import Execution, find_precision
from fstep.parallel.axes import Axes
from fstep.parallel.placement import why_undivided
from fstep.run import announcement, disk, estimate, inputs, memory, origin, recipe
from fstep.run.config.sections import RunConfig
from fstep.run.folder import RunFolder
from fstep.run.places import Places
from fstep.run.request import Request

_MOST_RANKS = 1024
_HOST = 8  # GPUs. Between hosts, sending the tokens is estimated to be slower than gathering the experts.
_UNSET = (
    memory.Remedy("execution", "microbatch_tokens", None),
    memory.Remedy("execution", "recompute", "auto"),
    memory.Remedy("execution", "chunked", "auto"),
)
"""These undo a setting of the user's, so that fstep chooses it."""


def show_preview(request: Request, examples: int, card: float | None, ranks: int | None) -> None:
    """Print some examples, the adapter, the disk and the memory. `ranks` defaults to the layout's fewest."""
    config = recipe.settle(request, request.folder.past()).config
    source = origin.open_model(config, request.folder)
    ranks = ranks or config.execution.fewest_ranks
    axes = Axes.of(ranks, **config.execution.splits)  # it refuses a layout that these ranks cannot have
    if axes.expert > 1 and (why := why_undivided(build_on_meta(source, config.objective.head == "reward"), axes)):
        raise InputError(why)
    adapter = None
    if config.lora:
        from fstep.hf import adapters  # peft takes seconds to import

        adapter = adapters.preview(source, config.lora, config.objective.head == "reward")
    planner = Planner(config, source, card, ranks, request.places)
    text = preview(
        config.data,
        source.tokenizer,
        kinds=config.objective.kinds,
        context_length=planner.context,
        examples=examples,
        colour=sys.stdout.isatty() and not os.environ.get("NO_COLOR"),
        output=request.folder.path,
    )
    text = announcement.as_it_applies(text, config)
    print(f"{text}\n\n{adapter}" if adapter else text)
    try:
        print("\n" + "\n".join(_describe_disk(planner, request.folder)))
        print("\n" + "\n".join(_describe_memory(planner)))
    except InputError as error:  # a teacher or a GPU may be out of reach where the rows are looked at
        print(f"\nThere is no estimate of memory: {error}")


def _describe_disk(planner: "Planner", folder: RunFolder) -> Iterator[str]:
    parts = disk.estimate(planner.config, planner.sizes(planner.config), planner.source, folder)
    free = disk.free(folder.path)
    where = f"for the local copy of {folder.shown()}" if folder.mirror else f"for {folder.shown()}"
    yield f"Estimated peak disk {one_line(where)}, where {free / 1e9:.0f} GB are free:"
    for name, size in {**parts, "in total": sum(parts.values())}.items():
        if size:
            yield f"  {name:<18}{size / 1e9:>8.1f} GB"
    if (lacking := sum(parts.values()) - free) > 0 and lacking > disk.used(folder.path):
        advice = "set FSTEP_CACHE to a folder" if folder.mirror else "choose an output"
        yield f"The disk has no room for that. Lower checkpoint.keep, or {advice} on a larger one."


def _describe_memory(planner: "Planner") -> Iterator[str]:
    plan = planner.plan()
    whose = f" of each of {planner.ranks} ranks" if planner.ranks > 1 else ""
    where = "a card" if planner.card else f"this {planner.device.type}"
    if planner.ranks > 1 and planner.device.type == "cpu":
        where = "its share of this cpu,"
    yield f"Estimated peak memory{whose}, on {where} of {planner.capacity / 1e9:.0f} GB:"
    for name, size in {**plan.estimate.parts, "in all": plan.estimate.peak}.items():
        if size:
            yield f"  {name:<18}{size / 1e9:>8.1f} GB"
    budget = f"up to {plan.execution.microbatch_tokens:,} tokens a microbatch"
    recomputing = ", recomputing layers" if plan.execution.recompute else ""
    yield f"That is in {plan.execution.precision}, at {budget}{recomputing}{_on_host(plan)}."
    if plan.fits:
        return
    yield f"It does not fit, since tensors can fill about {memory.USABLE:.0%} of a device."
    remedies = list(planner.remedies())
    for keys, remedied in remedies:
        yield f"  It takes {remedied.estimate.peak / 1e9:.1f} GB{_on_host(remedied)}, with {keys}"
    if not remedies:
        yield f"  {memory.LAST_RESORT}"
    if planner.device.type == "cpu":
        yield "  To plan for a GPU, give its memory in GB, such as --card 80."


def _on_host(plan: "Forecast") -> str:
    return f", and {plan.estimate.host / 1e9:.1f} GB on the host" if plan.estimate.host else ""


class Forecast(NamedTuple):
    execution: Execution
    estimate: estimate.Estimate
    fits: bool


@attrs.frozen(eq=False, slots=False)
class Planner:
    """Forecasts a config's memory on a card of `card` bytes or, without one, on this machine's own device."""

    config: RunConfig
    source: Pretrained
    card: float | None
    ranks: int
    places: Places = attrs.field(factory=dict)
    _sizes: dict[str, estimate.ModelSizes] = attrs.field(factory=dict, init=False)

    def plan(self, config: RunConfig | None = None, ranks: int | None = None) -> Forecast:
        """Choose the automatic settings as a run would, and estimate its peak on a window of the longest examples."""
        config = config or self.config
        axes = Axes.of(ranks or self.ranks, **config.execution.splits)
        job = estimate.Job(config, self.sizes(config), self._other_sizes, axes, self.device.type)
        precision = config.execution.precision
        if not self.card:
            precision = find_precision(precision, self.device, self.source.width)
        elif precision == "auto":
            precision = "bf16"
        execution = memory.fastest_that_fits(job, precision, self.capacity, self._longest + config.objective.room)
        estimates = (job.estimate(execution, batch) for batch in self._microbatches(execution, axes))
        largest = max(estimates, key=lambda candidate: candidate.peak)
        return Forecast(execution, largest, largest.peak <= memory.USABLE * self.capacity)

    def sizes(self, config: RunConfig) -> estimate.ModelSizes:
        """The sizes of the model that trains under `config`."""
        model = replace(config.model, pictures=True) if self._has_pictures else config.model
        key = repr((config.lora, model))
        if key not in self._sizes:
            self._sizes[key] = estimate.without_loading(self.source, model, config.lora, config.objective.head)
        return self._sizes[key]

    def remedies(self) -> Iterator[tuple[str, Forecast]]:
        """Yield the cheapest keys that fit on these ranks, and the fewest ranks on which splitting the weights does."""
        candidates = (*_UNSET, *memory.AT_THE_START)
        useful = [remedy for remedy in candidates if _changed(self.config, [remedy]) != self.config]
        # Counting in binary tries every set of remedies, and each one only after all sets of those before it.
        dividing = self._dividing(self.config, self.ranks)  # it costs nothing, so every set has it
        for number in range(0 if dividing else 1, 2 ** len(useful)):
            changes = dividing + [remedy for bit, remedy in enumerate(useful) if number >> bit & 1]
            config = _changed(self.config, changes)
            if config and (plan := self.plan(config)).fits:
                yield " ".join(map(str, changes)), plan
                break
        sharding = [memory.Remedy("execution", "shard", True)]
        if self.config.execution.shard_group:
            sharding.append(memory.Remedy("execution", "shard_group", None))
        sharded = _changed(self.config, sharding)
        ranks = 2 * self.ranks
        while sharded and self.device.type == "cuda" and ranks <= _MOST_RANKS:
            dividing = self._dividing(sharded, ranks)
            if (plan := self.plan(_changed(sharded, dividing), ranks)).fits:
                yield f"{' '.join(map(str, sharding + dividing))}, on {ranks} ranks", plan
                break
            ranks *= 2

    def _dividing(self, config: RunConfig, ranks: int) -> list[memory.Remedy]:
        """The remedy that divides a mixture's experts among the most ranks of one host, if there is one."""
        count = self.sizes(config).expert_count
        sizes = Axes.of(ranks, **config.execution.splits).expert_sizes(count) if count else [1]
        most = max(size for size in sizes if size <= _HOST)
        return [memory.Remedy("execution", "expert_parallel", most)] if most > config.execution.expert_parallel else []

    def _microbatches(self, execution: Execution, axes: Axes) -> Iterator[estimate.Microbatch]:
        """Yield the sizes of the largest window's microbatches, with what the objective may sample."""
        budget = execution.microbatch_tokens * axes.context
        sampled = self.config.objective.room * self.config.objective.samples
        most = max(budget, self._longest + sampled)
        # Of a stream only the first rows are known, and an agent writes its own prompts.
        if self.config.data.stream or self.config.objective.has_agent:
            yield estimate.Microbatch(most, most)
        groups = pack(self._largest_window[:: axes.data], budget)
        for group in groups:
            trie = Trie("all")
            for example in group:
                trie.add(example)
            targets = sum(len(tokens.targets) for example in group for tokens in example.sequences)
            tokens = trie.nodes + sampled * len(group)
            size = min(tokens, most)
            yield estimate.Microbatch(size, min(size, targets + sampled * len(group)), len(groups) > 1 or size < tokens)

    @functools.cached_property
    def device(self) -> torch.device:
        return torch.device("cuda") if self.card else find_device(self.config.execution.device)

    @property
    def capacity(self) -> float:
        """The bytes of memory that one rank has."""
        return self.card or device_memory(self.device) / (self.ranks if self.device.type == "cpu" else 1)

    @functools.cached_property
    def context(self) -> int | None:
        """The most tokens that a row may have."""
        try:
            others = self._other_sources
        except InputError:  # the rows can be looked at without a teacher, and `plan` says what is wrong
            others = {}
        return inputs.row_context(self.config, self.source, others)

    @functools.cached_property
    def _other_sources(self) -> dict[str, Pretrained]:
        return inputs.open_others(self.config, self.source, self.places)

    @functools.cached_property
    def _other_sizes(self) -> list[estimate.ModelSizes]:
        return estimate.of_others(self.config.objective, self._other_sources)

    @functools.cached_property
    def _examples(self) -> Dataset:
        """The training examples, from the cache that the preview has filled. Of a stream, its first rows."""
        resolved = resolve(self.config.data, self.context, "data.path", {}, Path(self.config.output).expanduser())
        return dataset_of(*resolved, self.source.tokenizer, self.config.objective.kinds, "data.path")

    @functools.cached_property
    def _has_pictures(self) -> bool:
        return inputs.takes_pictures(self.config, [self._examples])

    @functools.cached_property
    def _longest(self) -> int:
        return inputs.longest_example(self.config.data, self._examples)

    @functools.cached_property
    def _largest_window(self) -> list[Example]:
        sizes = self._examples.sizes_at(np.arange(len(self._examples)))
        tokens = np.add.reduceat(sizes.lengths, np.cumsum(sizes.sequences) - sizes.sequences)
        return [self._examples[index] for index in np.argsort(-tokens, kind="stable")[: self.config.train.batch_size]]


def _changed(config: RunConfig, changes: Sequence[memory.Remedy]) -> RunConfig | None:
    """Apply remedies to a config, or return None if the result would be refused."""
    try:
        for section, key, value in changes:
            new = replace(getattr(config, section), **{key: value}) if section else getattr(config, key) or value
            config = replace(config, **{section or key: new})
    except InputError:
        return None
    return config
