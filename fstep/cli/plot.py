"""`fstep plot`: the curves of one run, or of several on the same axes."""

import io
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from fstep import extras
from fstep.errors import InputError, one_line, suggest
from fstep.run import history
from fstep.run.folder import RunFolder
from fstep.run.mirror import local
from fstep.settings import using_path
from fstep.storage import owned

Rows = list[dict[str, Any]]
Style = dict[str, Any]
_ALWAYS_DRAWN = ("lr", "tokens_per_second")
_LINE_STYLES = ("-", "--", "-.", ":")
_SMOOTHED_FROM = 60  # points in a curve
_MARKED_UP_TO = 25
_MAKER = "drawn by fstep plot"


class Run(NamedTuple):
    rows: Rows
    main: Sequence[str] = ("loss", "eval/loss")
    """The metrics that its objective is judged by."""
    best: dict[str, Any] | None = None
    """The row of its best checkpoint."""


def plot(names: Sequence[str], output: Path, keys: Sequence[str], x: str) -> None:
    if output.suffix.lower() not in (".png", ".svg"):
        raise InputError(f"--output: {output} must end in .png or .svg.")
    runs = [_run(name) for name in names]
    drawn = figure(dict(zip(history.labels(names), runs, strict=True)), keys, x)
    picture = io.BytesIO()
    drawn.savefig(picture, format=output.suffix[1:].lower(), dpi=130, metadata={"Creator": _MAKER})
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        owned.replace_file(output, picture.getvalue(), lambda content: _MAKER.encode() in content)
    except OSError as error:
        raise InputError(f"--output: cannot write {output} ({error.strerror}). Choose another file.") from None


def figure(runs: dict[str, Run], keys: Sequence[str], x: str) -> Any:
    """Draw a matplotlib figure with a panel for each key, and a colour for each run."""
    keys = _keys(runs, keys)
    try:
        from matplotlib.figure import Figure
        from matplotlib.lines import Line2D
        from matplotlib.ticker import MaxNLocator
    except ImportError as error:
        raise InputError(extras.needs("fstep plot", "plot")) from error
    columns = 2 if len(keys) == 4 else min(len(keys), 3)
    lines = math.ceil(len(keys) / columns)
    drawn = Figure(figsize=(max(4.8 * columns, 6.4), 3.2 * lines + 0.4), layout="constrained")
    styles: list[Style] = [{"color": f"C{n % 10}", "linestyle": _LINE_STYLES[n % 4]} for n in range(len(runs))]
    for index, key in enumerate(keys, 1):
        axes = drawn.add_subplot(lines, columns, index, sharex=drawn.axes[0] if drawn.axes else None)
        for (rows, _, best), style in zip(runs.values(), styles, strict=True):
            # The baseline of step 0 comes before any epoch or token.
            points = [(row.get(x, 0), row[key]) for row in rows if key in row and (x in row or not row["step"])]
            _curve(axes, points, style, key)
            if best and key.startswith("eval/") and isinstance(best.get(key), int | float):
                axes.scatter(best[x], best[key], s=140, marker="*", color=style["color"], zorder=3)
        axes.set_title(one_line(key), parse_math=False)
        axes.set_xlabel(x)
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=x != "epoch", steps=[1, 2, 5, 10]))
        axes.ticklabel_format(axis="y", scilimits=(-3, 6), useOffset=False)
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
        if key == "lr" or "_per_second" in key:
            axes.set_ylim(0, 1.05 * axes.get_ylim()[1])
    labels = [one_line(label).replace("$", r"\$") for label in runs]
    handles = [Line2D([], [], **style) for style in styles]
    if any(run.best for run in runs.values()):
        labels.append("best checkpoint")
        handles.append(Line2D([], [], color="grey", marker="*", markersize=11, linestyle=""))
    drawn.legend(handles, labels, loc="outside upper center", ncols=min(len(labels), 2 * columns), frameon=False)
    return drawn


def _curve(axes: Any, points: list[tuple[float, Any]], style: Style, key: str) -> None:
    """Draw one run's curve. A long one is drawn faintly under its running mean. An undefined value leaves a gap."""
    xs = [x for x, _ in points]
    ys = [y if isinstance(y, int | float) else math.nan for _, y in points]
    if len(xs) >= _SMOOTHED_FROM and key not in ("lr", "epoch", "total_tokens") and not key.startswith("eval/"):
        axes.plot(xs, ys, color=style["color"], alpha=0.2, linewidth=0.8)
        ys = _running_mean(ys, len(xs) // _SMOOTHED_FROM + 1)
    axes.plot(xs, ys, marker="o" if len(xs) <= _MARKED_UP_TO else None, markersize=3.5, **style)


def _running_mean(values: list[float], reach: int) -> list[float]:
    """Average `reach` values on each side, and fewer near the ends, so that the mean neither lags nor leads."""
    import numpy as np  # matplotlib needs it too

    index = np.arange(len(values))
    sides = np.minimum(reach, np.minimum(index, index[::-1]))
    known = np.isfinite(values)
    sums = (np.concatenate([[0], np.cumsum(part)]) for part in (np.where(known, values, 0), known))
    total, count = (running[index + sides + 1] - running[index - sides] for running in sums)
    return list(np.where(count > 0, total / np.maximum(count, 1), np.nan))


def _keys(runs: dict[str, Run], asked: Sequence[str]) -> list[str]:
    """Choose the metrics to draw: those asked for, or else the usual ones that were logged."""
    logged = {key for run in runs.values() for row in run.rows for key in row if isinstance(row[key], int | float)}
    for key in asked:
        if key not in logged:
            raise InputError(f"--keys: no run has logged {key}. {suggest(key, logged)}")
    usual = dict.fromkeys([*(key for run in runs.values() for key in run.main), *_ALWAYS_DRAWN])
    return list(asked) or [key for key in usual if key in logged] or ["step"]


def _run(name: str) -> Run:
    with using_path(name, "the run"):
        folder = RunFolder(Path(local(name)).expanduser())
        rows = history.read(folder)
        config = folder.record.plan.config if folder.record else None
    if not rows:
        raise InputError(f"{name} has no metrics.jsonl with a step in it. Give the folder of a run that has begun.")
    best = history.best_row(config, rows) if config and config.checkpoint.metric else None
    return Run(rows, history.main_metrics(config, rows), best)
