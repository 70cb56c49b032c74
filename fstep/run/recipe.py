"""The recipe: the keys that decide a run's result. A resume inherits them, and may not change them."""

import itertools
import json
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import attrs
import msgspec
from msgspec.structs import replace

from fstep import secrets, user_code
from fstep.data.config import corpora
from fstep.errors import InputError
from fstep.run import places, schedule
from fstep.run.config.parsing import KeyPath, by_path, dotted, to_config
from fstep.run.config.sections import RunConfig
from fstep.run.console import note
from fstep.run.folder import RunFolder
from fstep.run.record import Record
from fstep.run.request import Request
from fstep.secrets import HIDDEN, scrub

_DATA_PATHS = ("data.path", "eval.path")
_LOCATIONS = ("model.name", "model.revision", *_DATA_PATHS, "data.picture_root")
"""What these name is known by its fingerprint, so it may move."""
_LENGTHS = ("train.epochs", "train.steps")
_STANDING = (
    *("checkpoint", "export", *_LENGTHS, "train.max_non_finite", schedule.KEY),
    *("eval.every", "eval.at_start", "eval.patience", "eval.min_delta", "eval.samples", "eval.max_new_tokens"),
    "eval.scores",
    *("execution.exact", "execution.deterministic"),
)
"""A resume may change these, and otherwise they stay as an earlier command gave them."""
_MAY_CHANGE = (
    *_STANDING,
    *("output", "model.trust_remote_code", "model.pictures", "execution", "log", "train.max_minutes"),
    "data.bad_rows",  # a stream that a bad row has stopped goes on without it. Stored examples have a fingerprint.
)
AUTOMATIC = ("microbatch_tokens", "sampling_gb", "precision", "matmul", "recompute", "chunked")
"""The keys of `[execution]` that are chosen for a machine. `plan.py` inherits them, and only on such a machine."""
_NEVER_INHERITED = (
    *(*_LOCATIONS, "output", "model.trust_remote_code", schedule.KEY),
    *(f"execution.{key}" for key in AUTOMATIC),
)
_FILLED_BY_THE_RUN = ("model.pictures",)
_CHANGED_INPUTS = {
    "model": "model.name: the model's weights or config are not those that the run started from (on the hub, "
    "model.revision chooses an earlier commit)",
    "data": "data.path: the examples have changed (the rows, their order, their pictures or data.picture_root, the "
    "tokenizer or the template)",
    "eval": "eval.path: the held-out examples, which choose the best checkpoint, have changed (with "
    "checkpoint.lowest=null or highest=null, they may)",
}


class Recipe(NamedTuple):
    """A request's config, with what it inherits from the run in its folder."""

    stated: RunConfig
    """As `config.json` shows it: a default that follows from the model, or from another key, is left open."""
    config: RunConfig
    """With the plan's answers, and absolute paths. This is what runs."""
    written: dict[str, Any]
    """The keys that the user wrote: those of the recipe when the run began, and the others as they now stand."""
    changes: list[str]
    """How the request differs from that run's recipe. A section that differs inherits nothing."""


def settle(request: Request, past: Record | None) -> Recipe:
    """Fill in the request's defaults, from the run that it goes on with if there is one."""
    for key, value in dotted(msgspec.to_builtins(request.config.objective)).items():
        if HIDDEN in json.dumps(value):
            raise InputError(
                f"objective.{key} has {HIDDEN} in place of a secret, as stored configs do. Give it as an override."
            )
    if past is None:
        stated = _with_objectives_defaults(request.config)
        return Recipe(stated, places.located(with_defaults(stated), request.places), dict(request.written), [])
    request = _with_standing(request, past)
    stated = _with_objectives_defaults(request.config)
    for key in secrets.changed(msgspec.to_builtins(stated), past.config, past.secrets):
        note("warning", f"{key} has changed since the run last ran. It is taken for a secret, so the new one is used.")
    kept, changes = _compare(request, stated, past)
    if (metric := past.plan.config.checkpoint.metric) and stated.eval is None and "eval" not in request.removed:
        changes["eval",] = f"eval: it is left out, and its {metric} chooses the best checkpoint (eval=null removes it)"
    changed_sections = {path[0] for path in changes}
    kept = {path: value for path, value in kept.items() if path[0] not in changed_sections}
    for path, value in kept.items():
        key = ".".join(path)
        if not changes and key not in request.written and key not in _FILLED_BY_THE_RUN:
            note("note", f"{key} stays {json.dumps(value)}, as this run has it.")
    stated = _with_values(stated, kept)
    answers = {path: value for path, value in _planned_values(stated, past).items() if path[0] not in changed_sections}
    config = with_defaults(_with_values(with_defaults(stated), answers))
    written = {key: value for key, value in past.written.items() if _is_recipe(key, stated)}
    written |= {key: value for key, value in request.written.items() if not _is_recipe(key, stated)}
    return Recipe(stated, places.located(config, request.places), written, list(changes.values()))


def _with_standing(request: Request, past: Record) -> Request:
    """Add the `_STANDING` keys that an earlier command gave and this one leaves out, as far as they fit beside it."""
    config = request.config
    written = dict(request.written)
    then = _values(to_config(past.config))
    left_out = [
        tuple(key.split("."))
        for key in past.written
        if _is_under(key, _STANDING) and key not in written and not _is_under(key, tuple(request.removed))
    ]
    for path in left_out * 3:  # one may need another: min_delta needs patience, which needs a metric
        key = ".".join(path)
        if key in written or path not in then or getattr(config, path[0]) is None:
            continue
        with suppress(InputError):
            before = config
            config = _with_values(config, {path: then[path]})
            written[key] = then[path]
            if config != before:
                note("note", f"{key} stays {json.dumps(then[path])}, as this run has it. {key}=null removes it.")
    return attrs.evolve(request, config=config, written=written)


def _compare(request: Request, stated: RunConfig, past: Record) -> tuple[dict[KeyPath, Any], dict[KeyPath, str]]:
    """Sort the keys that differ from the run's: those that keep the run's value, and those that change its recipe."""
    now = _values(stated)
    then = _values(to_config(past.config))
    planned = _values(with_defaults(past.plan.config))
    kept: dict[KeyPath, Any] = {}
    changes: dict[KeyPath, str] = {}
    for path in then | now:
        key = ".".join(path)
        if secrets.fits(now.get(path), then.get(path)) or _is_under(key, _NEVER_INHERITED):
            continue
        # Where the user wrote the same then and now, or nothing, it is a default that has changed.
        is_default = request.written.get(key) == past.written.get(key) and getattr(stated, path[0]) is not None
        if is_default and path in then and _may_inherit(then[path]):
            kept[path] = then[path]
        elif not _is_recipe(key, stated):
            continue
        elif _is_same(key, now.get(path), planned.get(path)) or (key in _FILLED_BY_THE_RUN and now.get(path) is None):
            kept[path] = then.get(path)
        else:
            was = planned.get(path) if then.get(path) is None else then[path]
            changes[path] = f"{key}: was {json.dumps(was)}, now {json.dumps(now.get(path))}"
    if ("objective", "kind") in changes:  # its other keys would only add noise
        changes = {path: text for path, text in changes.items() if path[0] != "objective" or path[1] == "kind"}
    return kept, changes


def _planned_values(stated: RunConfig, past: Record) -> dict[KeyPath, Any]:
    """The plan's values that today's defaults would not give: for the recipe, and for data that has not moved."""
    now = _values(with_defaults(stated))
    then = _values(to_config(past.config))
    answers = {}
    for path, value in _values(with_defaults(past.plan.config)).items():
        key = ".".join(path)
        is_unmoved_data = key in _DATA_PATHS and now.get(path) == then.get(path)
        if (_is_recipe(key, stated) or is_unmoved_data) and value not in (None, now.get(path)) and _may_inherit(value):
            answers[path] = value
    return answers


def _with_objectives_defaults(config: RunConfig) -> RunConfig:
    """Fill in the dropout and the rate."""
    model = config.model
    if model.dropout is None:
        model = replace(model, dropout=config.objective.dropout)
    optimizer = config.optimizer
    if optimizer.lr is None:
        optimizer = replace(optimizer, lr=config.objective.default_rates[config.lora is not None])
    return replace(config, model=model, optimizer=optimizer)


def with_defaults(config: RunConfig) -> RunConfig:
    """Fill in every default that follows from other keys."""
    config = _with_objectives_defaults(config)
    return replace(
        config,
        data=config.data.with_defaults(),
        objective=config.objective.with_defaults(),
        optimizer=config.optimizer.with_defaults(),
    )


def _values(config: RunConfig) -> dict[KeyPath, Any]:
    """The config's values as they are stored. Its secrets are hidden, so they are no part of the recipe."""
    return by_path(json.loads(json.dumps(scrub(msgspec.to_builtins(config)))), whole=_DATA_PATHS)


def _with_values(config: RunConfig, values: Mapping[KeyPath, Any]) -> RunConfig:
    if not values:
        return config
    tree = msgspec.to_builtins(config)
    for (*sections, name), value in values.items():
        table = tree
        for section in sections:
            table = table.setdefault(section, {})
        table[name] = value
    return to_config(tree)


def _is_same(key: str, value: Any, planned: Any) -> bool:
    if key == "lora.targets" and value and planned:  # their order means nothing
        return set(value) == set(planned)
    return bool(value == planned)


def _is_under(key: str, names: tuple[str, ...]) -> bool:
    return f"{key}.".startswith(tuple(f"{name}." for name in names))


def _is_recipe(key: str, config: RunConfig) -> bool:
    return not (_is_location(key, config) or _is_under(key, _MAY_CHANGE))


def _is_location(key: str, config: RunConfig) -> bool:
    return _is_under(key, (*_LOCATIONS, *(f"objective.{name}" for name in config.objective.movable)))


def _may_inherit(value: Any) -> bool:
    """Whether a resume may take this stored value: not if it names code to run, or has lost a secret."""
    text = json.dumps(value)
    return ".py:" not in text and HIDDEN not in text


def portable(config: RunConfig) -> dict[str, Any]:
    """The config by dotted key, without the keys that may differ between the hosts of one job."""
    values = {".".join(path): value for path, value in _values(config).items()}
    return {key: value for key, value in values.items() if not _is_location(key, config)}


def sources(request: Request, only: Collection[str] | None = None) -> dict[str, str]:
    """Hash the file behind each of the user's functions, or the source of one that was given itself."""
    config = request.config
    given = request.functions
    named = {corpus.function or config.data.function: "data.function" for corpus in corpora(config.data)}
    named |= (config.objective.functions() | config.optimizer.functions()).items()
    named |= config.eval.functions().items() if config.eval else ()

    def digest(name: str, key: str) -> str:
        if name in given:
            return user_code.code_digest(given[name])
        return user_code.source_digest(places.of_function(name, request.places), key)

    return {name: digest(name, key) for name, key in named.items() if name and (only is None or name in only)}


def warn_of_new_code(past: Record, digests: Mapping[str, str]) -> None:
    for name, digest in digests.items():
        if not past.has_code(name, digest):
            note("warning", f"the code of {name} has changed since the run last ran. The new code is used.")


def changed_inputs(config: RunConfig, earlier: Mapping[str, str], fingerprints: Mapping[str, str]) -> list[str]:
    """Say which of the models and the data are not those that the run had."""
    texts = dict(_CHANGED_INPUTS)
    for label, other in config.objective.models().items():
        texts[label] = f"{other.key}: the weights or config of the {label} have changed"
    return [texts[name] for name, digest in fingerprints.items() if earlier.get(name) != digest]


def refuse(changes: list[str], folder: RunFolder) -> None:
    """Refuse a resume with these changes, if there are any, and say how to start afresh or to branch."""
    if not changes:
        return
    run = folder.shown()
    branch = f"model.name={folder.shown(folder.checkpoints().get(folder.result_step() or 0, folder.path))}"
    if folder.record and folder.record.plan.config.model.revision:
        branch += " model.revision=null"
    number = next(n for n in itertools.count(2) if not Path(f"{folder.path}-{n}").exists())
    output = f"output={run}-{number}"
    ways = [f"to start afresh:            {output}", f"to branch from its weights: {output} {branch}"]
    if _CHANGED_INPUTS["model"] in changes:  # a branch needs that model too
        ways[1] = "to go on from a copy:       model.name=THE_COPY"
    raise InputError(
        f"{run} cannot resume, because its recipe has changed:\n"
        + "".join(f"  {change}\n" for change in changes)
        + "To go on with it, undo the change. Otherwise change these keys:\n"
        + "\n".join(f"  {way}" for way in ways)
    )
