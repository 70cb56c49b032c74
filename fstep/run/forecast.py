"""The forecast that `fstep preview` shows: whether a config fits a card, and if not, what would."""

import functools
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
from fstep.errors import InputError
from fstep.hf.config import Precision
from fstep.hf.pretrained import Pretrained
from fstep.models.execution import Execution, find_precision
from fstep.parallel.mesh import Axes
from fstep.run import estimate as sizes
from fstep.run import inputs as pictures
from fstep.run import memory
from fstep.run.config.sections import RunConfig
from fstep.run.estimate import Estimate, Job, Microbatch
from fstep.run.inputs import longest_example, open_others, row_context
from fstep.run.memory import Remedy

_MOST_RANKS = 1024


class Forecast(NamedTuple):
    how: Execution
    estimate: Estimate
    fits: bool


_UNSET = (
    Remedy("execution", "microbatch_tokens", None),
    Remedy("execution", "recompute", "auto"),
    Remedy("execution", "chunked", "auto"),
)
"""These leave a setting to `memory.remedies` again."""


@attrs.frozen(eq=False, slots=False)
class Planner:
    """For a card of `card` bytes, or without one for this machine's own device."""

    config: RunConfig
    source: Pretrained
    card: float | None
    ranks: int
    _sizes: dict[object, sizes.ModelSizes] = attrs.field(factory=dict, init=False)

    @functools.cached_property
    def device(self) -> torch.device:
        return torch.device("cuda") if self.card else find_device(self.config.execution.device)

    @property
    def memory(self) -> float:
        return self.card or device_memory(self.device) / (self.ranks if self.device.type == "cpu" else 1)

    def plan(self, config: RunConfig | None = None, ranks: int | None = None) -> Forecast:
        config, asked = config or self.config, (config or self.config).execution
        axes = Axes.of(ranks or self.ranks, **asked.splits)
        if self._has_pictures:
            config = replace(config, model=replace(config.model, pictures=True))
        if (key := repr((config.lora, config.model))) not in self._sizes:
            self._sizes[key] = sizes.without_loading(self.source, config.model, config.lora, config.objective.head)
        job = Job(config, self._sizes[key], self._others, axes, self.device.type)
        on_card: Precision = "bf16" if asked.precision == "auto" else asked.precision
        precision = on_card if self.card else find_precision(asked.precision, self.device)
        how = memory.fastest_that_fits(job, precision, self.memory, self._longest + config.objective.room)
        estimates = (job.estimate(how, batch) for batch in self._microbatches(how, axes))
        estimate = max(estimates, key=lambda estimate: estimate.peak)
        return Forecast(how, estimate, estimate.peak <= memory.USABLE * self.memory)

    def remedies(self) -> Iterator[tuple[str, Forecast]]:
        """The cheapest keys that fit on these ranks, and the fewest ranks on which sharding alone does."""
        useful = [
            remedy for remedy in (*_UNSET, *memory.AT_THE_START) if _changed(self.config, [remedy]) != self.config
        ]
        # Counting in binary tries every set of remedies, and each one only after all sets of those before it.
        for number in range(1, 2 ** len(useful)):
            changes = [remedy for bit, remedy in enumerate(useful) if number >> bit & 1]
            if (config := _changed(self.config, changes)) and (plan := self.plan(config)).fits:
                yield " ".join(map(str, changes)), plan
                break
        execution, ranks = replace(self.config.execution, shard=True, shard_group=None), 2 * self.ranks
        while self.device.type == "cuda" and ranks <= _MOST_RANKS:
            if (plan := self.plan(replace(self.config, execution=execution), ranks)).fits:
                keys = " execution.shard_group=null" * bool(self.config.execution.shard_group)
                yield f"execution.shard=true{keys}, on {ranks} ranks", plan
                break
            ranks *= 2

    @functools.cached_property
    def _others(self) -> list[sizes.ModelSizes]:
        return sizes.of_others(self.config.objective, self._opened)

    @functools.cached_property
    def _opened(self) -> dict[str, Pretrained]:
        return open_others(self.config, self.source)

    @functools.cached_property
    def context(self) -> int | None:
        """The most tokens that a row may have."""
        try:
            others = self._opened
        except InputError:  # the rows can be looked at without a teacher, and `plan` says what is wrong
            others = {}
        return row_context(self.config, self.source, others)

    @functools.cached_property
    def examples(self) -> Dataset:
        """From the cache that the preview has filled. Of a stream, its first rows."""
        output = Path(self.config.output).expanduser()
        found = resolve(self.config.data, self.context, "data.path", {}, output)
        return dataset_of(*found, self.source.tokenizer, self.config.objective.kinds, "data.path")

    @functools.cached_property
    def _has_pictures(self) -> bool:
        return pictures.wanted(self.config, [self.examples])

    @functools.cached_property
    def _longest(self) -> int:
        return longest_example(self.config.data, self.examples)

    @functools.cached_property
    def _largest_window(self) -> list[Example]:
        found = self.examples.sizes_at(np.arange(len(self.examples)))
        tokens = np.add.reduceat(found.lengths, np.cumsum(found.sequences) - found.sequences)
        return [self.examples[index] for index in np.argsort(-tokens, kind="stable")[: self.config.train.batch_size]]

    def _microbatches(self, how: Execution, axes: Axes) -> Iterator[Microbatch]:
        """Those of a window of the longest examples, with what the objective may sample."""
        objective, budget = self.config.objective, how.microbatch_tokens * axes.context
        sampled = objective.room * objective.samples
        if self.config.data.stream:  # only its first rows are known
            yield Microbatch(most := max(budget, self._longest + sampled), most)
        groups = pack(self._largest_window[:: axes.data], budget)
        for group in groups:
            trie = Trie("all")
            for example in group:
                trie.add(example)
            targets = sum(len(tokens.targets) for example in group for tokens in example.sequences)
            tokens = trie.nodes + sampled * len(group)
            held = min(tokens, max(budget, self._longest + sampled))
            yield Microbatch(held, min(held, targets + sampled * len(group)), len(groups) > 1 or held < tokens)


def _changed(config: RunConfig, changes: Sequence[Remedy]) -> RunConfig | None:
    """None where a config may not be so."""
    try:
        for section, key, value in changes:
            new = replace(getattr(config, section), **{key: value}) if section else getattr(config, key) or value
            config = replace(config, **{section or key: new})
    except InputError:
        return None
    return config
