"""What a run says before its first step, and after its last."""

import shlex
from collections.abc import Iterable

import torch

from fstep.core.state import Params, TrainState
from fstep.data.dataset import overlap
from fstep.kernels import choice
from fstep.models.model import Model
from fstep.run.config.sections import RunConfig
from fstep.run.console import note
from fstep.run.folder import RunFolder
from fstep.run.plan import layout
from fstep.run.preflight import Preflight
from fstep.run.publishing import say_how_to_load
from fstep.run.record import Plan, Record


def describe_data(ready: Preflight) -> None:
    config, held_out = ready.config, ready.inputs.held_out
    note("data", ready.inputs.train.summary())
    if config.eval and held_out:
        account = held_out.summary() if config.eval.path else f"{len(held_out):,} examples held out"
        checked = " (only the stream's first rows were compared)" * config.data.stream
        note("eval", f"{account}\n{overlap(held_out, ready.inputs.train)}{checked}")


def announce(ready: Preflight, plan: Plan, model: Model, state: TrainState) -> None:
    """Say what trains, how, and what has changed since the run last ran."""
    config, past, steps = plan.config, ready.past, ready.inputs.steps
    now = layout(plan)
    note("model", f"{config.model.name}: {_sizes(model, state.params)}")
    if config.lora:
        note("adapter", model.meta_model.module.summary)
    note("path", model.path)
    extras = ", recomputing layers" if now["recompute"] else ""
    longest = ready.inputs.longest + config.objective.room
    over = now["chunked"] and longest > now["microbatch_tokens"] * now["context_parallel"]
    extras += ", longer examples in chunks" if over else ""
    extras += ", offloading to the host" if now["offload"] and now["device"] != "cpu" else ""
    extras += f", sampling in {now['sampling_gb']:g} GB" if now["sampling_gb"] else ""
    extras += ", compiled, so a resume is equal to rounding" if now["compile"] else ""
    note(
        "layout",
        f"{now['device']}, {now['precision']}, up to {now['microbatch_tokens']:,} tokens a microbatch{extras}",
    )
    if now["device"] == "cpu" and torch.backends.mps.is_available():
        note("note", "the CPU trains, since fstep does not run on Apple's GPU.")
    kernels = [f"{name} ({', '.join(ops)})" for name, ops in choice.in_use(model.device, model.execution.dtype).items()]
    note("kernels", "; ".join(kernels) or "torch's own")
    if ready.mesh.size > 1:
        note("ranks", "\n".join([f"{ready.mesh.size}: {ready.mesh.axes.describe()}", *model.placement.notes]))
    resumed = f", resumed from step {state.step}" if past else ""
    note(
        "run",
        f"{config.objective.kind}, {steps:,} step{'s' * (steps > 1)} of {config.train.batch_size} examples{resumed}",
    )
    if past:
        _say_what_changed(past, plan, model)
    decay = config.optimizer.schedule != "constant" and config.optimizer.decay_steps
    if decay and steps > decay and not config.optimizer.final_lr_ratio:
        note(
            "warning",
            f"the rate has decayed to 0 after step {decay}, so later steps change nothing. To train further, start a "
            f"new output with model.name={ready.folder.path}",
        )
    for token in stuck_tokens(model, state.params, ready.inputs.train.terminators):
        text = model.tokenizer.convert_ids_to_tokens(token)
        note(
            "warning",
            f"the terminator {text} looks untrained and its row is frozen, so the result may never stop generating. "
            f"To train that row beside an adapter, set model.add_tokens = [{text!r}].",
        )


def _say_what_changed(past: Record, plan: Plan, model: Model) -> None:
    then, now = layout(past.plan), layout(plan)
    moved = [f"{key} {then[key]} -> {now[key]}" for key in now if then[key] != now[key]]
    if past.plan.kernels.items() - plan.kernels.items():
        moved.append("other kernels")
    if moved:
        note("note", f"the layout has changed ({', '.join(moved)}), so the result will be equal to rounding.")
    if corrections := past.corrections(model):
        note("warning", "\n".join(["an earlier fstep began this run. From here on:", *corrections]))


def already_finished(ready: Preflight) -> None:
    conclude(ready.config, ready.folder, f"this run already finished at step {ready.done or ready.inputs.steps}")


def conclude(config: RunConfig, folder: RunFolder, when: str) -> None:
    note("finished", f"{when}. The result is in {folder.export}")
    if best := folder.best():
        metric, run = config.checkpoint.metric, shlex.quote(str(folder.path))
        how = f"For those weights: fstep export {run} FOLDER --step best"
        exported = config.eval and config.eval.patience
        note("best", f"{best.name}, by {metric}. {'The export holds those weights.' if exported else how}")
    say_how_to_load(folder.export, config.objective.head == "reward", folder.path)


def _sizes(model: Model, params: Params) -> str:
    trained = sum(param.numel() for param in params.values())
    frozen = sum(weight.shape.numel() for weight in model.frozen.values())
    if vision := model.capabilities.vision:
        frozen += sum(weight.numel() for weight in vision.frozen.values())
    return f"{trained:,} of {trained + frozen:,} parameters train"


@torch.no_grad()
def stuck_tokens(model: Model, params: Params, tokens: Iterable[int]) -> list[int]:
    """Those of `tokens` whose row in a frozen head is all but a copy of another. The model cannot learn to say them."""
    prefix = model.capabilities.plain.head_prefix
    names = [name for place, name in model.meta_model.names.items() if place.startswith(prefix)]
    whole = [name for name in names if "trainable_tokens_delta" not in name]
    if model.info.head == "reward" or any(name in params for name in whole):
        return []
    rows = model.frozen[whole[0]]
    assert isinstance(rows, torch.Tensor)
    rows = model.ranks.whole(rows).float()
    near = 0.05 * rows.norm(dim=1).median()
    frozen = sorted(set(tokens) - set(model.pretrained.trained_tokens) - set(model.pretrained.new_tokens))
    return [token for token in frozen if (torch.cdist(rows[None, token], rows) < near).sum() > 1]
