"""What a run says before its first step, and after its last."""

import shlex
from pathlib import Path

import torch

from fstep.core.state import Params, TrainState
from fstep.data.dataset import Dataset, overlap
from fstep.data.encode.encoder import NO_TEMPLATE
from fstep.kernels import choice
from fstep.models.model import Model
from fstep.run import history, terminators
from fstep.run.card import say_how_to_load
from fstep.run.config.sections import RunConfig
from fstep.run.console import note
from fstep.run.folder import RunFolder
from fstep.run.plan import layout
from fstep.run.preflight import Preflight
from fstep.run.record import Plan, Record
from fstep.run.restoring import say_corrections
from fstep.settings import shown

_KEEPS_EXACT = ("ranks", "threads", "shard", "shard_group", "expert_parallel", "recompute", "offload", "deterministic")


def as_it_applies(summary: str, config: RunConfig) -> str:
    """A summary of data, for this run. An agent writes its own messages, so its prompts need no chat template."""
    return "\n".join(line for line in summary.split("\n") if not (config.objective.has_agent and NO_TEMPLATE in line))


def describe_data(ready: Preflight) -> None:
    def described(dataset: Dataset) -> str:
        return as_it_applies(dataset.summary(), ready.config)

    note("data", described(ready.inputs.train))
    if ready.config.objective.has_agent and any(action == "cut" for _, action, _ in ready.inputs.train.changes()):
        note("warning", 'the agent gets the prompts that count as cut whole. data.truncation = "drop" leaves them out.')
    held_out = ready.inputs.held_out
    if ready.config.eval and held_out:
        account = described(held_out) if ready.config.eval.path else f"{len(held_out):,} examples held out"
        caveat = " (only the stream's first rows were compared)" if ready.config.data.stream else ""
        note("eval", f"{account}\n{overlap(held_out, ready.inputs.train)}{caveat}")


def announce(ready: Preflight, plan: Plan, model: Model, state: TrainState) -> None:
    """Say what trains, how, and what has changed since the run last ran."""
    config = plan.config
    steps = ready.inputs.steps
    note("model", f"{ready.stated.model.name}: {_count_parameters(model, state.params)}")
    if config.lora:
        note("adapter", model.meta_model.module.summary)
    note("path", model.path)
    _say_layout(plan, ready.inputs.longest + config.objective.room)
    kernels = [f"{name} ({', '.join(ops)})" for name, ops in choice.in_use(model.device, model.execution.dtype).items()]
    note("kernels", "; ".join(kernels) or "torch's own")
    if ready.mesh.size > 1:
        note("ranks", "\n".join([f"{ready.mesh.size}: {ready.mesh.axes.describe()}", *model.placement.notes]))
    length = f"{steps:,} step{'s' if steps > 1 else ''} of {config.train.batch_size} examples"
    resumed = f", resumed from step {state.step}" if ready.past else ""
    note("run", f"{config.objective.kind}, {length}{resumed}")
    if ready.past:
        _say_what_changed(ready.past, plan, model)
        if plan.earlier_decays != ready.past.plan.earlier_decays:
            schedule = f"a schedule of {config.optimizer.decay_steps:,} steps"
            note("note", f"from step {state.step + 1:,} on, the rate is that of {schedule}.")
    for token in terminators.unlearnable(ready.inputs.train.terminators, model, state.params):
        text = model.tokenizer.convert_ids_to_tokens(token)
        note(
            "warning",
            f"the terminator {text} looks untrained and its row is frozen, so the result may never stop generating. "
            f"To train that row, start a run with an adapter and model.add_tokens = [{text!r}].",
        )


def _count_parameters(model: Model, params: Params) -> str:
    trained = sum(param.numel() for param in params.values())
    frozen = sum(weight.shape.numel() for weight in model.frozen.values())
    if vision := model.capabilities.vision:
        frozen += sum(weight.numel() for weight in vision.frozen.values())
    return f"{trained:,} of {trained + frozen:,} parameters train"


def _say_layout(plan: Plan, longest: int) -> None:
    now = layout(plan)
    text = f"{now['device']}, {now['precision']}, up to {now['microbatch_tokens']:,} tokens a microbatch"
    text += ", recomputing layers" if now["recompute"] else ""
    if now["chunked"] and longest > now["microbatch_tokens"] * now["context_parallel"]:
        text += ", longer examples in chunks"
    text += ", offloading to the host" if now["offload"] and now["device"] != "cpu" else ""
    text += f", sampling in {now['sampling_gb']:g} GB" if now["sampling_gb"] else ""
    text += ", compiled, so a resume is equal to rounding" if now["compile"] else ""
    text += ", exact" if now["exact"] else ""
    note("layout", text)
    if now["exact"] and " and " in now["processor"]:
        note("warning", f"the ranks have different processors ({now['processor']}), so this run is not exact.")
    if now["device"] == "cpu" and torch.backends.mps.is_available():
        note("note", "the CPU trains, since fstep does not run on Apple's GPU.")


def _say_what_changed(past: Record, plan: Plan, model: Model) -> None:
    then, now = layout(past.plan), layout(plan)
    is_exact = then["exact"] and now["exact"]
    keys = [key for key in now if then[key] not in (now[key], "") and not (is_exact and key in _KEEPS_EXACT)]
    changes = [f"{key} {then[key]} -> {now[key]}" for key in keys]
    if past.plan.kernels.items() - plan.kernels.items():
        changes.append("other kernels")
    if changes:
        result = "the result will be equal to rounding"
        if then["exact"]:
            result = "the run is no longer exact as a whole: it will equal an unbroken one only to rounding"
        note("note", f"the layout has changed ({', '.join(changes)}), so {result}.")
    say_corrections(past, model)


def already_finished(ready: Preflight) -> None:
    conclude(ready.config, ready.folder, f"this run already finished at step {ready.done or ready.inputs.steps}")


def conclude(config: RunConfig, folder: RunFolder, when: str) -> None:
    """Say where the result is, which checkpoint is the best, how to load the export, and what did not train."""
    note("finished", f"{when}. The result is in {folder.shown(folder.export)}")
    if best := folder.best():
        advice = f"For those weights: fstep export {shlex.quote(folder.shown())} FOLDER --step best"
        if config.eval and config.eval.patience:
            advice = "The export holds those weights."
        note("best", f"{best.name}, by {config.checkpoint.metric}. {advice}")
    say_how_to_load(Path(shown(folder.export)), config.objective.head == "reward", folder.shown())
    warn_of_skipped_steps(folder)


def warn_of_skipped_steps(folder: RunFolder) -> None:
    if skipped := history.skipped_steps(folder):
        note("warning", f"{skipped} In metrics.jsonl they have the key skipped.")
