"""The rules for the batch, the optimizer, adapters and the run's rhythm.

They read the names of transformers' `TrainingArguments`. A trainer with other names lists them in `Draft.aliases`.
"""

import math
import re

from fstep.convert.draft import Draft
from fstep.errors import InputError
from fstep.run.config.sections import TRACKERS

DEFAULTS = {
    "per_device_train_batch_size": 8,
    "num_train_epochs": 3,
    "learning_rate": 5e-5,
    "lr_scheduler_type": "linear",
    "max_grad_norm": 1.0,
}
"""transformers' defaults, where fstep's own is another or may become so."""
BATCH = "per_device_train_batch_size gradient_accumulation_steps"
_SCHEDULES = {
    "linear": "linear",
    "cosine": "cosine",
    "cosine_with_min_lr": "cosine",
    "constant": "constant",
    "constant_with_warmup": "constant",
}
_FLOOR = "min_lr cosine_min_lr_ratio lr_scheduler_kwargs.min_lr lr_scheduler_kwargs.min_lr_rate"
_ALL_LINEAR = ("all", "all-linear")


def replicas(draft: Draft, splits: str = "", least: int = 1) -> int:
    """Return the number of data-parallel ranks.

    Args:
        draft: The config.
        splits: The keys that count the GPUs which share one batch, as in tensor parallelism.
        least: The number that the config implies, for when the GPUs are not known.
    """
    sharing = math.prod(draft.count(name) for name in splits.split())
    if draft.gpus is None:
        draft.gpus = sharing * least
        assumed = "1 GPU" if draft.gpus == 1 else f"{draft.gpus} GPUs"
        draft.differs("", f"train.batch_size is that of a run on {assumed}. For another number, convert with --gpus")
    if draft.gpus % sharing:
        keys = " and ".join(draft.given(splits))
        raise InputError(f"by {keys}, {sharing} GPUs share a batch, and {draft.gpus} is no multiple. Check --gpus.")
    return draft.gpus // sharing


def batch(draft: Draft, ranks: int) -> None:
    per_device = draft.count("per_device_train_batch_size")
    accumulation = draft.count("gradient_accumulation_steps")
    draft.put("train.batch_size", per_device * accumulation * ranks, BATCH)
    draft.origins["train.batch_size"].append(f"as {per_device} a device x {accumulation} steps x {ranks} in parallel")


def length(draft: Draft) -> None:
    if (draft.get("max_steps", int) or 0) > 0:
        draft.put("train.steps", _steps(draft, draft.need("max_steps", int)), "max_steps")
        draft.leave("num_train_epochs", "the number of steps sets the run's length")
    else:
        epochs = draft.need("num_train_epochs", float)
        draft.put("train.epochs", int(epochs) if epochs == int(epochs) else epochs, "num_train_epochs max_steps")


def optimizer(draft: Draft) -> None:
    """Set the optimizer's kind and its options. The rate, the decay and clipping are plain renames."""
    name = draft.get("optim", str) or "adamw"
    lowered = name.lower().rpartition(".")[2]
    if re.fullmatch(r"(paged_?)?adamw(_?(torch|hf|bnb|apex|npu|fused|xla|\d+bit))*|adam", lowered):
        draft.put("optimizer.kind", "adamw", "optim")
        if re.search("[48]bit", lowered):
            draft.put("optimizer.moments", "8bit", "optim")
        if "4bit" in lowered:
            draft.differs("optim", "Adam's moments take 8 bits here, and not 4")
    elif lowered == "sgd":
        draft.put("optimizer.kind", "sgd", "optim")
        draft.carry("optimizer.momentum", "momentum", float)
        return
    elif lowered == "muon":
        draft.put("optimizer.kind", "muon", "optim")
        draft.differs("optim", "Muon's updates are scaled to the size of AdamW's here. See optimizer.adjust_lr")
    else:
        draft.refuse(f"the optimizer {name}", "optim")
    betas = [draft.get("adam_beta1", float), draft.get("adam_beta2", float)]
    if betas != [None, None]:
        filled = [usual if beta is None else beta for beta, usual in zip(betas, (0.9, 0.999), strict=True)]
        draft.put("optimizer.betas", filled, "adam_beta1 adam_beta2")
    draft.carry("optimizer.eps", "adam_epsilon", float)


def schedule(draft: Draft) -> None:
    name = draft.need("lr_scheduler_type", str)
    shape = _SCHEDULES.get(name)
    if shape is None:
        shape = "wsd" if name.lower() in ("warmup_stable_decay", "wsd") else "cosine"
        draft.to_do("lr_scheduler_type", f"the rate follows fstep's {shape} schedule, not {name}. Check its keys")
    floor = _floor(draft)
    if floor >= 1:
        shape = "constant"
    draft.put("optimizer.schedule", shape, "lr_scheduler_type")
    if shape == "constant":
        draft.leave(_FLOOR, "the rate does not fall")
    elif draft.given(_FLOOR):
        draft.put("optimizer.final_lr_ratio", floor, _FLOOR)
    warmup = draft.get("warmup_steps", float) or 0
    if name == "constant" and not draft.given("lr_warmup_iters lr_warmup_fraction"):  # Megatron's does warm up
        draft.leave("warmup_steps warmup_ratio", "their constant schedule has no warm-up")
    elif warmup >= 1:
        draft.put("optimizer.warmup_steps", _steps(draft, warmup), "warmup_steps warmup_ratio")
    else:
        share = warmup or draft.get("warmup_ratio", float) or 0.0
        draft.put("optimizer.warmup_ratio", share, "warmup_steps warmup_ratio")


def _floor(draft: Draft) -> float:
    """Return where the rate ends, as a share of its peak."""
    peak = draft.need("learning_rate", float)
    lowest = draft.get("min_lr lr_scheduler_kwargs.min_lr", float) or 0
    share = draft.get("cosine_min_lr_ratio lr_scheduler_kwargs.min_lr_rate", float)
    return share or (round(lowest / peak, 12) if peak else 0)


def adapter(draft: Draft, targets: list[str], names: str) -> None:
    """Add a new LoRA adapter on these modules. Its rank, alpha and dropout are plain renames."""
    draft.put("lora", {})
    others = [target for target in targets if target not in _ALL_LINEAR]
    if not targets:
        draft.put("lora.targets", ["q_proj", "v_proj"])
        draft.differs("", "no targets are named, so peft chose by the family. lora.targets has its choice for Llama")
    elif others != targets:
        if others:
            draft.to_do(names, f"to adapt {', '.join(others)} too, list them and the linear layers in lora.targets")
        else:
            draft.leave(names, "the default of lora.targets is all linear layers, and with them a mixture's experts")
    elif all(re.fullmatch(r"[\w.]+", target) for target in targets):
        draft.put("lora.targets", targets, names)
    else:
        draft.put("lora.targets", _names_in(" ".join(targets)) or None, names)
        draft.differs(names, "lora.targets takes the ends of names, and no pattern. Check it against yours")
    draft.put("lora.train", draft.words("lora_modules_to_save", ",") or None, "lora_modules_to_save")
    if ratio := draft.get("loraplus_lr_ratio", float):
        group = {"pattern": "*lora_B*", "lr": ratio * draft.need("learning_rate", float)}
        draft.put("optimizer.groups", [group], "loraplus_lr_ratio")


def _names_in(pattern: str) -> list[str]:
    """Return the projections that a regular expression such as `(q|k)_proj` spells out."""
    groups = re.findall(r"\(([\w|]{1,200})\)_proj", pattern)
    names = [f"{start}_proj" for group in groups for start in group.split("|")]
    return list(dict.fromkeys([*names, *re.findall(r"\b[a-z]\w*_proj\b", pattern)]))


def continued_adapter(draft: Draft, names: str) -> bool:
    """Go on training the adapter that these keys name, if there is one. It keeps its own rank and targets."""
    folders = draft.words(names, ",")
    if len(folders) > 1:
        draft.refuse("several adapters on one model", names)
    if folders:
        draft.put("lora", {})
        draft.continues_adapter = True
        draft.put("model.name", folders[0], names)
        draft.differs(names, "the adapter goes on training with its own settings, on the base that it names")
    return draft.continues_adapter


def quantized(draft: Draft, bits: int | None, names: str) -> None:
    if bits == 4 and draft.has("lora"):
        draft.put("model.quantize", "nf4", names)
    elif bits:
        draft.differs(names, 'the base is not quantized. fstep has only model.quantize = "nf4", under an adapter')


def loaded_in_bits(draft: Draft) -> None:
    """Quantize the base as transformers' two flags ask."""
    bits = 4 if draft.is_on("load_in_4bit") else 8 if draft.is_on("load_in_8bit") else None
    quantized(draft, bits, "load_in_4bit load_in_8bit")


def vision(draft: Draft, tower: str, projector: str) -> None:
    """Train the parts that pictures pass through, where these keys unfreeze them."""
    names = f"{tower} {projector}"
    if draft.get(tower, bool) is False:
        draft.put("model.train_vision", "all", names)
        if draft.get(projector, bool) is not False:
            draft.differs(names, "the projector trains here too, since the tower does")
    elif draft.get(projector, bool) is False:
        draft.put("model.train_vision", "projector", names)
    else:
        draft.leave(names, "the tower and the projector are frozen here too")


def held_out(draft: Draft, names: str) -> None:
    """Hold out a share of the rows, unless there is a set to evaluate on."""
    share = draft.get(names, float)
    if not share or draft.has("eval"):
        draft.leave(names, "no rows are held out of the training data")
    elif share >= 1 or draft.ours.get("data.stream"):
        draft.to_do(names, "no rows are held out, so all of them train. Set eval.fraction, or eval.path for a stream")
    else:
        draft.put("eval.fraction", share, names)


def rhythm(draft: Draft) -> None:
    """Set how often the run evaluates, saves and logs, and where it logs to."""
    if draft.has("eval"):
        _every(draft, "eval.every", "eval_steps", "eval_strategy")
    else:
        draft.leave("eval_steps eval_strategy", "there is nothing to evaluate on")
    _every(draft, "checkpoint.every", "save_steps", "save_strategy")
    if (steps := draft.get("logging_steps", float) or 0) >= 1:
        draft.put("log.every", _steps(draft, steps), "logging_steps")
    draft.put("log.trackers", [name for name in TRACKERS if name in draft.words("report_to")] or None, "report_to")
    if set(draft.words("report_to")) - set(TRACKERS):
        draft.leave("report_to", f"log.trackers takes only {', '.join(TRACKERS)}")


def _every(draft: Draft, key: str, steps_name: str, strategy_name: str) -> None:
    names = f"{steps_name} {strategy_name}"
    strategy = draft.get(strategy_name, object)  # YAML reads a bare no as false
    steps = draft.get(steps_name, float) or 0
    if strategy == "epoch" and not draft.ours.get("data.stream"):
        draft.put(key, "epoch", names)
    elif steps >= 1 and strategy in (None, "steps"):
        draft.put(key, _steps(draft, steps), names)
    else:
        draft.leave(names, f'{key} is left at its default. It takes a number of steps, or "epoch"')


def _steps(draft: Draft, updates: float) -> int:
    return math.ceil(updates / draft.updates_per_step)


def sharding(draft: Draft) -> None:
    names = "deepspeed fsdp fsdp_config"
    if draft.is_on(names) and not re.search(r"z(ero)?0", str(draft.get("deepspeed", object))):
        draft.put("execution.shard", True, names)


def common(draft: Draft) -> None:
    """Apply the rules that are the same for every trainer. The objective and the data must be set."""
    draft.carry("output", "output_dir", str)
    draft.carry("seed", "seed", int)
    length(draft)
    optimizer(draft)
    schedule(draft)
    rhythm(draft)
    sharding(draft)
    if draft.get("weight_decay", float) and not draft.has("lora") and draft.source.trainer != "torchtune":
        draft.differs("", "weight decay also acts on biases and norms here. optimizer.groups can exempt them")
