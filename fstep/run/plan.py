"""Making the plan: a value for everything that the config leaves to the model, the data or the machine.

`recipe.settle` has filled in what follows from other keys. Whatever the run's record has already answered is inherited.
"""

import math
import os
import statistics
import warnings
from importlib.metadata import version
from typing import Any, NamedTuple

import attrs
import msgspec
import torch
from msgspec.structs import replace

from fstep.core import threads
from fstep.core.ranks import device_memory
from fstep.core.state import Params
from fstep.hf.config import ResolvedAdapter
from fstep.hf.pretrained import Pretrained
from fstep.kernels import choice, matmul
from fstep.models import probe
from fstep.models.execution import Execution, find_precision
from fstep.models.model import Model
from fstep.parallel import Mesh
from fstep.run import estimate, evaluation, memory
from fstep.run.config.sections import ExecutionConfig, RunConfig
from fstep.run.console import note
from fstep.run.inputs import Inputs
from fstep.run.record import Machine, Plan, Record

_SAMPLED_EXAMPLES = 64
_KERNEL_VARIABLES = (
    *(f"{prefix}_{name}" for prefix in ("ONEDNN", "DNNL") for name in ("MAX_CPU_ISA", "DEFAULT_FPMATH_MODE")),
    *("MKL_ENABLE_INSTRUCTIONS", "MKL_CBWR"),
)
"""The environment variables that make oneDNN or MKL take other kernels on the same processor."""


class Loaded(NamedTuple):
    """What a run has read by the time that its plan is made."""

    inputs: Inputs
    model: Model
    params: Params
    mesh: Mesh


def machine_of(mesh: Mesh) -> Machine:
    return Machine(
        device=mesh.device.type,
        ranks=mesh.size,
        threads=threads.count(),
        torch=version("torch"),
        transformers=version("transformers"),
        processor=" and ".join(sorted(set(mesh.all_gather_json(_processor(mesh.device))))),
    )


def _processor(device: torch.device) -> str:
    """What the libraries choose their kernels by."""
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    capabilities = torch.cpu.get_capabilities()
    in_bf16 = sorted(name for name, has in capabilities.items() if has and "bf16" in name)
    limits = [f"{name}={os.environ[name]}" for name in _KERNEL_VARIABLES if os.environ.get(name)]
    return " ".join([capabilities.get("cpu_name", "CPU"), torch.backends.cpu.get_cpu_capability(), *in_bf16, *limits])


def resolve(config: RunConfig, record: Record | None, machine: Machine, loaded: Loaded) -> Plan:
    """Make the plan of a run, or of the resume of the one that has this `record`."""
    inputs = loaded.inputs
    model = loaded.model
    source = model.pretrained
    adapter: ResolvedAdapter | None = getattr(model.meta_model.module, "resolved", None)
    if config.execution.exact:
        config = replace(config, execution=_exact_execution(config, record, loaded))
    config = replace(
        config,
        model=replace(config.model, router_balance=model.info.router_balance),
        lora=adapter.lora if adapter else config.lora,
        execution=_execution(config, _inherited(config.execution, record, machine), loaded),
    )
    if config.eval and (config.eval.samples or config.eval.scores):
        new_tokens = evaluation.new_tokens(config.eval, source.context_length)
        config = replace(config, eval=replace(config.eval, max_new_tokens=new_tokens))
    return Plan(
        config=config,
        machine=machine,
        kernels=choice.picks_for(model.device),
        base=source.adapter or source.base,
        dtype=str(source.dtype or source.dtypes()[0]).removeprefix("torch."),
        commits={label: commit for each in (*inputs.others.values(), source) for label, commit in each.commits.items()},
        token_rows=adapter.token_rows if adapter else None,
        held_out=inputs.held_out_members,
    )


def before_loading(config: RunConfig, record: Record | None, source: Pretrained, mesh: Mesh) -> Execution:
    """The settings that a model needs in order to load: its precision, and whether it is compiled or offloaded."""
    asked = config.execution
    precision = asked.precision
    if precision == "auto" and record and record.plan.machine.device == mesh.device.type:
        precision = record.plan.config.execution.precision
    precision = find_precision(precision, mesh.device, source.width)
    if mesh.device.type == "cpu":  # the hosts of one job may have other processors
        precision = mesh.group.from_first_rank(lambda: precision)
    return Execution(precision, compile=asked.compile, offload=asked.offload)


def execution_of(plan: Plan) -> Execution:
    """The part of the plan that a model runs by."""
    return Execution(**{key: getattr(plan.config.execution, key) for key in attrs.fields_dict(Execution)})


def layout(plan: Plan) -> dict[str, Any]:
    """The part of the plan that changes only speed, memory and rounding, by key."""
    return {**msgspec.structs.asdict(plan.config.execution), **msgspec.structs.asdict(plan.machine)}


def _inherited(asked: ExecutionConfig, record: Record | None, machine: Machine) -> ExecutionConfig | None:
    """The run's last `[execution]`, if each rank then had as much memory, and as much of the work, as now."""
    if record is None:
        return None
    earlier = record.plan.config.execution
    earlier_machine = record.plan.machine
    same_machine = (earlier_machine.device, earlier_machine.ranks) == (machine.device, machine.ranks)
    return earlier if same_machine and earlier.splits == asked.splits else None


def _exact_execution(config: RunConfig, record: Record | None, loaded: Loaded) -> ExecutionConfig:
    """Settle the automatic values that an exact run's bits depend on. A resume keeps them, on any ranks."""
    asked = config.execution
    budget = asked.microbatch_tokens
    library = asked.matmul
    if record and record.plan.config.execution.exact:
        earlier = record.plan.config.execution
        budget = budget or earlier.microbatch_tokens
        library = earlier.matmul if library == "auto" else library
    return replace(asked, microbatch_tokens=budget or _exact_budget(config, loaded), matmul=library)


def _exact_budget(config: RunConfig, loaded: Loaded) -> int:
    """The largest budget that fits and gives every rank a microbatch, but none that would cut an example in chunks."""
    room = config.objective.room
    ranks = loaded.mesh.data_size
    longest = loaded.inputs.longest + room
    fitting = _from_memory(config, longest, loaded)
    if fitting.chunked:
        return fitting.microbatch_tokens
    budget = max(fitting.microbatch_tokens, longest)
    if ranks == 1 or config.objective.has_agent:
        return budget
    examples = loaded.inputs.train[:_SAMPLED_EXAMPLES]
    cuts = loaded.model.batcher.groups(examples, 0)
    sizes = [len(loaded.model.batcher.forest(alone).tokens) + room for alone in cuts]
    window = statistics.fmean(sizes) * config.train.batch_size
    # A window that needs over half of a power of two of microbatches is cut into that many.
    return min(budget, max(math.ceil(window / (0.75 * 2 ** math.ceil(math.log2(ranks)))), *sizes))


def _execution(config: RunConfig, earlier: ExecutionConfig | None, loaded: Loaded) -> ExecutionConfig:
    """Each value is the one asked for, or else the run's `earlier` one, or else the fastest that fits."""
    asked = config.execution
    longest = loaded.inputs.longest + config.objective.room
    fallback = earlier or _from_memory(config, longest, loaded)
    budget = asked.microbatch_tokens or fallback.microbatch_tokens
    assert budget is not None
    chunked = asked.chunked
    if chunked == "auto":
        chunked = asked.exact or fallback.chunked is True or budget != fallback.microbatch_tokens
    if config.objective.has_agent:
        longest = loaded.model.info.context_length or budget + 1
    return replace(
        asked,
        device=loaded.mesh.device.type,
        precision=loaded.model.execution.precision,
        microbatch_tokens=budget,
        sampling_gb=None if asked.exact else asked.sampling_gb or fallback.sampling_gb,
        recompute=bool(fallback.recompute if asked.recompute == "auto" else asked.recompute),
        matmul=_matmul(asked, earlier, loaded.model),
        chunked=_can_split(asked, chunked, budget, longest, loaded),
    )


def _from_memory(config: RunConfig, longest: int, loaded: Loaded) -> Execution:
    """The fastest settings that fit the rank that has least memory."""
    model = loaded.model
    mesh = loaded.mesh
    sizes = estimate.sizes_of(model.meta_model.module, model.pretrained, config.model)
    others = estimate.of_others(config.objective, loaded.inputs.others)
    job = estimate.Job(config, sizes, others, mesh.axes, mesh.device.type)
    least = min(mesh.all_gather_json(device_memory(mesh.device)))
    return memory.fastest_that_fits(job, model.execution.precision, least, longest)


def _matmul(asked: ExecutionConfig, earlier: ExecutionConfig | None, model: Model) -> matmul.Library:
    """The library for fp32 matmuls on a CPU. All ranks take the first one's, so that they round alike."""
    if (model.device.type, model.execution.precision) != ("cpu", "fp32") or not model.capabilities.packed:
        if asked.matmul == "onednn":
            warnings.warn("oneDNN is only for fp32 on a CPU's packed path, so execution.matmul is torch.", stacklevel=1)
        return "torch"
    if asked.matmul != "auto":
        return asked.matmul
    if earlier and earlier.matmul != "auto":
        return earlier.matmul
    return model.ranks.group.from_first_rank(lambda: matmul.fastest(model.width))


def _can_split(asked: ExecutionConfig, chunked: bool, budget: int, longest: int, loaded: Loaded) -> bool:
    """Prove that the model can run its long examples in parts, where it has to. Returns whether they go in chunks."""
    model = loaded.model
    params = loaded.params
    if asked.context_parallel > 1:
        probe.require("execution.context_parallel", model, params, longest)
    if not chunked or longest <= budget * asked.context_parallel:
        return chunked
    if asked.chunked is True:
        probe.require("execution.chunked", model, params, longest)
    elif why := probe.obstacle(model, params, longest):
        note("note", f"an example of more than {budget:,} tokens runs whole, since {why}.")
        return False
    return True
