"""The length of a run's decay, which follows the run's own length unless the user has set it."""

from collections.abc import Collection

from msgspec.structs import replace

from fstep.errors import InputError
from fstep.run.config.sections import RunConfig
from fstep.run.record import Decay, Record

KEY = "optimizer.decay_steps"


def with_decay(config: RunConfig, steps: int, written: Collection[str], past: Record | None) -> RunConfig:
    """Fill in `decay_steps` for a run of `steps`, and refuse one that would leave steps with a rate of 0."""
    optimizer = config.optimizer
    if not optimizer.needs_length:
        return config
    earlier = past.plan.config if past else None
    is_as_long = earlier and (earlier.train.epochs, earlier.train.steps) == (config.train.epochs, config.train.steps)
    ends_at_zero = optimizer.schedule != "constant" and not optimizer.final_lr_ratio
    is_settled = is_as_long and past and (past.exported or not ends_at_zero)

    if optimizer.decay_steps and (KEY in written or not past):
        if ends_at_zero and steps > optimizer.decay_steps and not is_settled:
            raise InputError(
                f"{KEY} is {optimizer.decay_steps:,}, so the rate is 0 for the rest of the run's {steps:,} steps, and "
                f"they would train nothing. Set {KEY}=null for a decay that lasts the whole run, or shorten the run."
            )
        return config
    length = steps
    if past and KEY not in past.written and (before := past.plan.config.optimizer.decay_steps):
        if is_settled:
            length = before
        elif not _is_shortened(config, past):
            length = max(before, steps)
    return replace(config, optimizer=replace(optimizer, decay_steps=length))


def _is_shortened(config: RunConfig, past: Record) -> bool:
    now, then = config.train, past.plan.config.train
    if now.steps and then.steps:
        return now.steps < then.steps
    return bool(now.steps or then.steps) or (now.epochs or 1) < (then.epochs or 1)


def earlier_decays(config: RunConfig, past: Record | None, done: int) -> list[Decay]:
    """The decays under which the run took its first `done` steps, where they differ from the config's."""
    if past is None:
        return []
    before = past.plan.config.optimizer.decay_steps
    if before is None or before == config.optimizer.decay_steps:
        return past.plan.earlier_decays
    decays = (*past.plan.earlier_decays, Decay(decay_steps=before, until=done))
    return [replace(decay, until=min(decay.until, done)) for decay in decays]
