"""Whether a run's long examples go in chunks."""

from fstep.core.state import Params
from fstep.models.loading.probing import splitting
from fstep.models.model import Model
from fstep.run.config.sections import ExecutionConfig
from fstep.run.reports.notes import note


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
