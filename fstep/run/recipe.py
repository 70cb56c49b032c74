"""The recipe is what decides a run's result. Its automatic values are settled once, and a resume may not change it."""

import json
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import msgspec
from msgspec.structs import replace

from fstep import user_code
from fstep.data.config import corpora
from fstep.errors import InputError
from fstep.run.config.sections import RunConfig
from fstep.run.folder import RunFolder
from fstep.secrets import HIDDEN, scrub

# These are known by a fingerprint of what they name.
_PLACES = ("model.name", "model.revision", "data.path", "eval.path")
_NOT_RECIPE = (
    *("output", "model.trust_remote_code", "model.pictures", "execution", "checkpoint", "export", "log"),
    "data.bad_rows",  # a stream that a bad row has stopped goes on without it. Stored examples have a fingerprint.
    *("train.epochs", "train.steps", "train.max_minutes", "train.max_non_finite"),
    *("eval.every", "eval.at_start", "eval.patience", "eval.min_delta", "eval.samples", "eval.max_new_tokens"),
)
_NAMED = {
    "model": "model.name: the model's weights or config are not those that the run started from (on the hub, "
    "model.revision chooses an earlier commit)",
    "data": "data.path: the examples have changed (the rows, their pictures or order, the tokenizer or the template)",
    "eval": "eval.path: the held-out examples, which choose the best checkpoint, have changed",
}


def with_defaults(config: RunConfig) -> RunConfig:
    """Fill in the defaults that follow from other keys. A secret that a stored config lacks has none."""
    for key, value in _dotted(msgspec.to_builtins(config), "", ()):
        if key.startswith("objective.") and HIDDEN in json.dumps(value):
            raise InputError(f"{key} has {HIDDEN} in place of a secret, as stored configs do. Give it as an override.")
    model, optimizer = config.model, config.optimizer
    if model.dropout is None:
        model = replace(model, dropout=config.objective.dropout)
    if optimizer.lr is None:
        optimizer = replace(optimizer, lr=config.objective.default_rates[config.lora is not None])
    return replace(config, model=model, optimizer=optimizer)


def with_length(config: RunConfig, steps: int, earlier: RunConfig | None) -> RunConfig:
    """The decay keeps the run's first length, so that more steps leave the past rates as they were."""
    if not config.optimizer.needs_length or config.optimizer.decay_steps:
        return config
    first = earlier and earlier.optimizer.decay_steps
    return replace(config, optimizer=replace(config.optimizer, decay_steps=first or steps))


def sources(config: RunConfig, given: Mapping[str, Callable[..., Any]]) -> dict[str, str]:
    """A hash of the file behind each of the user's functions, or of the source of one that was `given` itself."""
    named = {corpus.function or config.data.function: "data.function" for corpus in corpora(config.data)}
    named |= (config.objective.functions() | config.optimizer.functions()).items()
    return {
        name: user_code.code_digest(given[name]) if name in given else user_code.source_digest(name, key)
        for name, key in named.items()
        if name
    }


def differences(earlier: RunConfig, config: RunConfig) -> list[str]:
    old, new = flat(earlier, _NOT_RECIPE), flat(config, _NOT_RECIPE)
    if config.optimizer.decay_steps is None:
        del old["optimizer.decay_steps"], new["optimizer.decay_steps"]
    if earlier.objective.kind != config.objective.kind:  # its other keys would only add noise
        old, new = (
            {k: v for k, v in side.items() if k == "objective.kind" or "objective." not in k} for side in (old, new)
        )
    changed = [key for key in old | new if old.get(key) != new.get(key)]
    return [f"{key}: was {json.dumps(old.get(key))}, now {json.dumps(new.get(key))}" for key in changed]


def changed_inputs(config: RunConfig, earlier: dict[str, str], fingerprints: dict[str, str]) -> list[str]:
    others = config.objective.models().items()
    named = _NAMED | {
        label: f"{other.key}: the weights or config of the {label} have changed" for label, other in others
    }
    return [named[name] for name, digest in fingerprints.items() if earlier.get(name) != digest]


def refuse(changes: list[str], folder: RunFolder) -> None:
    if changes:
        run, checkpoint = folder.path, max(folder.checkpoints().items(), default=(0, folder.path))[1]
        revision = (record := folder.record()) and record.config["model"].get("revision")
        branch = f"model.name={checkpoint}" + " model.revision=null" * bool(revision)
        raise InputError(
            f"{run} cannot resume, because its recipe has changed:\n"
            + "".join(f"  {change}\n" for change in changes)
            + "To go on with it, undo the change. Otherwise change these keys:\n"
            f"  to start afresh:            output={run}-2\n"
            f"  to branch from its weights: output={run}-2 {branch}"
        )


def flat(config: RunConfig, without: tuple[str, ...] = ()) -> dict[str, Any]:
    """The config by dotted key. Its secrets are hidden, so they are no part of the recipe."""
    without += (*_PLACES, *(f"objective.{key}" for key in config.objective.movable))
    return dict(_dotted(scrub(msgspec.to_builtins(config)), "", without))


def _dotted(tree: Any, path: str, without: tuple[str, ...]) -> Iterator[tuple[str, Any]]:
    if path in without:
        return
    if not isinstance(tree, dict):
        yield path, tree
        return
    if path == "lora":  # its presence matters even when it holds no key
        yield path, True
    for key, value in tree.items():
        yield from _dotted(value, f"{path}.{key}".lstrip("."), without)
