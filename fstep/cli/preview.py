"""`fstep preview`: what would be trained, and the memory that it would take. No weights are read."""

import os
import sys
from collections.abc import Iterator

from fstep.data.preview import preview
from fstep.errors import InputError
from fstep.parallel.mesh import Axes
from fstep.run import origin, recipe
from fstep.run.forecast import Planner
from fstep.run.memory import LAST_RESORT, USABLE
from fstep.run.request import Request


def show(request: Request, examples: int, card: float | None, ranks: int | None) -> None:
    """Without `ranks`, the plan is for the fewest that the layout can have."""
    config = recipe.settle(request, request.folder.past()).config
    asked = config.execution
    source = origin.open_model(config, request.folder)
    adapter = None
    ranks = ranks or asked.fewest_ranks
    Axes.of(ranks, **asked.splits)  # it refuses a layout that these ranks cannot have
    if config.lora:
        from fstep.hf import adapters  # peft takes seconds to import

        adapter = adapters.preview(source, config.lora, config.objective.head == "reward")
    colour = sys.stdout.isatty() and not os.environ.get("NO_COLOR")
    planner = Planner(config, source, card, ranks)
    text = preview(
        config.data,
        source.tokenizer,
        kinds=config.objective.kinds,
        context_length=planner.context,
        examples=examples,
        colour=colour,
        output=request.folder.path,
    )
    print(text)
    if adapter:
        print(f"\n{adapter}")
    try:
        print("\n" + "\n".join(_plan(planner)))
    except InputError as error:  # a teacher or a GPU may be out of reach where the rows are looked at
        print(f"\nThere is no estimate of memory: {error}")


def _plan(planner: Planner) -> Iterator[str]:
    how, estimate, fits = planner.plan()
    where = f"{'a card' if planner.card else f'this {planner.device.type}'} of {planner.memory / 1e9:.0f} GB"
    yield f"Estimated peak memory{f' of each of {planner.ranks} ranks' * (planner.ranks > 1)}, on {where}:"
    for name, size in {**estimate.parts, "in all": estimate.peak}.items():
        if size:
            yield f"  {name:<18}{size / 1e9:>8.1f} GB"
    extras = ", recomputing layers" * how.recompute + f", and {estimate.host / 1e9:.1f} GB on the host" * bool(
        estimate.host
    )
    yield f"That is in {how.precision}, at up to {how.microbatch_tokens:,} tokens a microbatch{extras}."
    if fits:
        return
    yield f"It does not fit, since tensors can fill about {USABLE:.0%} of a device."
    remedies = list(planner.remedies())
    for keys, plan in remedies:
        host = f", and {plan.estimate.host / 1e9:.1f} GB on the host" * bool(plan.estimate.host)
        yield f"  It takes {plan.estimate.peak / 1e9:.1f} GB{host}, with {keys}"
    if not remedies:
        yield f"  {LAST_RESORT}"
