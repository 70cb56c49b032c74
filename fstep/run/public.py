"""What may leave the machine, on a model card or to a tracker. All of it is listed here, and nothing else does.

That is numbers, flags, fstep's own words, and the base model where it is on the hub. So a new setting is private,
unless its type is a number, a flag or a `Literal`.
"""

import re
from collections.abc import Iterable
from typing import Any

import msgspec
from msgspec.inspect import LiteralType
from msgspec.structs import asdict

from fstep import settings
from fstep.data.config import corpora
from fstep.objectives.config import BUILT_IN, POLICY_LOSSES
from fstep.objectives.rl.checks import CHECKS
from fstep.run.config.parsing import eval_data, to_config
from fstep.run.config.sections import KINDS, TRACKERS, Config, RunConfig
from fstep.run.record import Record
from fstep.secrets import HIDDEN

_BUILT_IN_NAMES = frozenset({*BUILT_IN, *POLICY_LOSSES, *CHECKS, *KINDS, *TRACKERS})
_BUILT_IN_METRICS = frozenset({"eval/loss", "eval/accuracy", "eval/perplexity", "eval/reward", "eval/reward/accuracy"})
_PATTERNED_KEYS = ("export.shard_size", "execution.device")
"""These are strings, but their patterns leave no room for text."""


def recipe(record: Record) -> dict[str, Any]:
    """The run's config, with `HIDDEN` in place of each value that may not leave."""
    config = to_config(record.config)
    types = settings.keys(Config[type(config.objective)])  # type: ignore[misc]
    choices = {choice for _, info in types if isinstance(info, LiteralType) for choice in info.values}
    words = choices | _BUILT_IN_NAMES | _BUILT_IN_METRICS

    def shown(value: Any, key: str) -> Any:
        if isinstance(value, msgspec.Struct):
            return {name: shown(part, f"{key}.{name}".lstrip(".")) for name, part in asdict(value).items()}
        if isinstance(value, list | tuple):
            return [shown(item, key) for item in value]
        is_listed = isinstance(value, str) and (value in words or key in _PATTERNED_KEYS)
        return value if is_listed or isinstance(value, int | float | None) or value == {} else HIDDEN

    tree: dict[str, Any] = shown(config, "")
    if commit := hub_commit(config.model.name, record):
        tree["model"] |= {"name": config.model.name, "revision": commit}
    return tree


def hub_commit(name: str, record: Record) -> str | None:
    """The commit at which the run read this model from the hub. None for a folder, even one that looks like an id."""
    label = f"{name}@{record.plan.config.model.revision or 'main'}"
    commits = record.plan.commits
    return commits.get(label) or next((commits[other] for other in commits if other.startswith(f"{name}@")), None)


def metric_names(keys: Iterable[str], config: RunConfig) -> list[str]:
    """The keys of one row of metrics, with each set, reward and score of the user's numbered in place of its name.

    Those names come from paths and settings. The name that the user's code gives a metric of its own stays.
    """
    names = list(keys)
    has_rewards = hasattr(config.objective, "rewards")
    if len(corpora(config.data)) > 1:
        names = _numbered(names, "examples/(.+)")
    if config.eval and len(corpora(eval_data(config) or config.data)) > 1:
        # The name of a set, a reward or a score may have slashes.
        of_scores = "|score/.+|stderr/.+" if config.eval.scores else ""
        metric = f"(?:[^/]+|loss/[^/]+|reward/{'.+' if has_rewards else '[^/]+'}{of_scores})"
        names = _numbered(names, f"eval/(?!{metric}$)(.+?)/{metric}")
    if has_rewards:
        names = _numbered(names, r"(?:eval/(?:[^/]+/)??)?reward/(.+)")
    if config.eval and config.eval.scores:
        names = _numbered(names, r"eval/(?:[^/]+/)??(?:score|stderr)/(.+)")
    return names


def _numbered(keys: list[str], pattern: str) -> list[str]:
    """Replace the name that `pattern` finds in a key by its position among such names, unless it is built in."""
    positions: dict[str, int] = {}
    renamed = []
    for key in keys:
        if match := re.fullmatch(pattern, key, re.DOTALL):
            position = positions.setdefault(match[1], len(positions) + 1)
            name = match[1] if match[1] in CHECKS else position
            renamed.append(f"{key[: match.start(1)]}{name}{key[match.end(1) :]}")
        else:
            renamed.append(key)
    return renamed
