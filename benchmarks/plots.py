"""Draw the learning curves of docs/results.md from the CSV files."""

import math
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.experiments import EXPERIMENTS, REFERENCE_RETURNS
from benchmarks.tables import read_curves
from labkit.runs import curves

# The experiments in each image, by file name.
PLOTS = {
    "main": ["main"],
    "quick": [name for name, row in EXPERIMENTS.items() if row.table == "quick" and not row.variant_flags],
    "xqc": [name for name in EXPERIMENTS if name.endswith("-300k")],
    "ablation": [name for name, row in EXPERIMENTS.items() if row.table == "ablation"],
    "ppo": [name for name, row in EXPERIMENTS.items() if row.table == "ppo"],
}
MAX_COLUMN_COUNT = 2  # with more, the legends are illegible at the width of a page


def draw_env(axes: Axes, env_id: str, names: list[str]) -> None:
    """Draw the mean curve of each experiment, and a diamond at each published reference return."""
    bands = {EXPERIMENTS[name].label: curves.compute_band(read_curves(name)) for name in names}
    curves.draw_bands(axes, bands, "steps", "evaluation return")
    title = env_id
    for line, name in zip(list(axes.lines), names, strict=True):
        experiment = EXPERIMENTS[name]
        for step in {step for _, step in REFERENCE_RETURNS if step <= experiment.step_count}:
            if reference := experiment.get_reference_return(step):
                axes.plot(step, reference, "D", color=line.get_color(), markeredgecolor="black")
                title = f"{env_id} (◆ {experiment.reference_source})"
    axes.set_title(title)


def save_plot(path: Path, names: list[str]) -> None:
    """Save one panel for each env of the experiments `names`."""
    env_ids = list(dict.fromkeys(EXPERIMENTS[name].env_id for name in names))
    column_count = min(len(env_ids), MAX_COLUMN_COUNT)
    row_count = math.ceil(len(env_ids) / column_count)
    figure = Figure(figsize=(4 + 3 * column_count, 4 * row_count), layout="constrained")
    for index, env_id in enumerate(env_ids, 1):
        axes = figure.add_subplot(row_count, column_count, index)
        draw_env(axes, env_id, [name for name in names if EXPERIMENTS[name].env_id == env_id])
    figure.savefig(path, dpi=100)
