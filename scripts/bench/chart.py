"""`chart.py RESULTS.json docs/speed.svg` draws what `compare.py --json` wrote."""

import itertools
import json
import statistics
import sys
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

if __name__ == "__main__":
    results = json.loads(Path(sys.argv[1]).read_text())
    best = [list(group)[-1] for _, group in itertools.groupby(results, lambda result: result["work"])][::-1]
    medians = [statistics.median(result["ratios"]) for result in best]
    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "fstep"})
    figure = Figure(figsize=(6.5, 2.6), layout="constrained")
    axes = figure.subplots()
    axes.barh([result["work"] for result in best], medians, color="#4878a8", height=0.6)
    for row, (result, median) in enumerate(zip(best, medians, strict=True)):
        axes.plot([min(result["ratios"]), max(result["ratios"])], [row, row], color="black", linewidth=1)
        axes.text(0.06, row, f"{median:.1f}x", va="center", color="white", fontweight="bold")
    axes.axvline(1, color="grey", linestyle=":")
    axes.set_xlabel("fstep's speed over TRL's best setting (median and range)")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(sys.argv[2], metadata={"Date": None})
