"""`fstep compare`: the settings that differ among runs, and each one's best and last figures."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from fstep.errors import one_line
from fstep.run import history, recipe
from fstep.run.config.parsing import dotted
from fstep.run.console import shorten
from fstep.run.folder import open_run
from fstep.secrets import scrub
from fstep.settings import using_path

Summary = dict[str, Any]
_WIDEST_CELL = 40


def compare(names: Sequence[str], as_json: bool) -> None:
    runs = dict(zip(history.labels(names), map(_summary, names), strict=True))
    settings = [run["settings"] for run in runs.values()]
    keys = [key for key in dict.fromkeys(key for each in settings for key in each) if _differs(key, settings)]
    for run in runs.values():
        run["settings"] = {key: run["settings"].get(key) for key in keys}
    print(json.dumps(runs, indent=2) if as_json else _table(runs, keys))


def _summary(name: str) -> Summary:
    folder, record = open_run(name)
    with using_path(name, "the run"):
        rows = history.read(folder)
    config = record.plan.config
    settings = dotted(scrub(msgspec.to_builtins(config)))
    # What a run has chosen for its machine is no setting, unless the user gave it.
    chosen = {f"execution.{key}" for key in recipe.AUTOMATIC if key != "precision"} - record.written.keys()
    best = history.best_row(config, rows)
    last = {key: value for row in rows for key, value in row.items()}
    return {
        "settings": {key: value for key, value in settings.items() if key not in {"output", *chosen}},
        "finished": bool(record.exported),
        "best_by": best and history.ranking(config, rows).metric,
        "best": best and _figures(best),
        "last": _figures(last),
        "main": history.main_metrics(config, rows),
    }


def _figures(row: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in row.items() if isinstance(value, int | float | None)}


def _differs(key: str, settings: Sequence[Mapping[str, Any]]) -> bool:
    return any(each.get(key) != settings[0].get(key) for each in settings)


def _table(runs: Mapping[str, Summary], keys: Sequence[str]) -> str:
    """A row for each run. One that is not finished has a star after its last step."""
    metrics = list(dict.fromkeys(key for run in runs.values() for key in run["main"]))
    columns = {"run": list(runs)}
    columns["steps"] = [f"{run['last'].get('step', 0)}{'' if run['finished'] else '*'}" for run in runs.values()]
    columns |= {key: [_cell(run["last"].get(key)) for run in runs.values()] for key in metrics}
    for metric in dict.fromkeys(filter(None, (run["best_by"] for run in runs.values()))):
        columns[f"best {metric}"] = [
            f"{_cell(run['best'][metric])} at {run['best']['step']}" if run["best_by"] == metric else "-"
            for run in runs.values()
        ]
    columns |= {key: [_cell(run["settings"][key]) for run in runs.values()] for key in keys}
    cells = [list(map(one_line, (title, *values))) for title, values in columns.items()]
    padded = [[cell.ljust(max(map(len, column))) for cell in column] for column in cells]
    lines = ["  ".join(row).rstrip() for row in zip(*padded, strict=True)]
    unfinished = not all(run["finished"] for run in runs.values())
    return "\n".join([*lines, "* not finished"] if unfinished else lines)


def _cell(value: Any) -> str:
    if value is None:
        return "-"
    text = f"{value:.4g}" if isinstance(value, float) else value if isinstance(value, str) else json.dumps(value)
    return shorten(text[::-1], _WIDEST_CELL)[::-1]  # paths differ at their ends
