"""Draws the samples of compare.py: python benchmarks/chart.py CHART.png SAMPLES.json ..."""

import json
import statistics
import sys
import textwrap
from pathlib import Path

import matplotlib.pyplot as plt

COLOURS = {"portackpt": "#1f6feb", "bare loop": "#d0d7de"}
COLUMNS = 3


def draw(axes, title, samples):
    times = {name: [1000 * s for s in each["seconds"]] for name, each in samples.items()}
    names = sorted(times, key=lambda name: -statistics.median(times[name]))
    medians = [statistics.median(times[name]) for name in names]
    axes.barh(names, medians, color=[COLOURS.get(name, "#8c959f") for name in names])
    for position, (name, median) in enumerate(zip(names, medians, strict=True)):
        axes.plot([min(times[name]), max(times[name])], [position] * 2, color="#24292f", lw=0.6)
        label = f" {median:.0f}" if median >= 10 else f" {median:.1f}"
        axes.text(1.22 * max(medians), position, label, va="center", fontsize=8)
    axes.set_xlim(0, 1.2 * max(medians))
    axes.set_title(textwrap.fill(title, 30), fontsize=9, loc="left", weight="bold")
    axes.set_xlabel("ms, median and range", fontsize=8)
    axes.tick_params(labelsize=8)
    axes.spines[["top", "right"]].set_visible(False)


def main(destination, *sources):
    jobs = {}
    for source in sources:
        jobs |= json.loads(Path(source).read_text())
    rows = -(-len(jobs) // COLUMNS)
    figure, grid = plt.subplots(rows, COLUMNS, figsize=(13, 3 * rows), layout="constrained")
    for axes, (title, samples) in zip(grid.flat, jobs.items(), strict=False):
        draw(axes, title, samples)
    for axes in grid.flat[len(jobs) :]:
        axes.set_visible(False)
    figure.savefig(destination, dpi=90)


if __name__ == "__main__":
    main(*sys.argv[1:])
