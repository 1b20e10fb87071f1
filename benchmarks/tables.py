"""Generate the Markdown tables of docs/results.md from the CSV files."""

import functools
import math
import re
from collections import defaultdict
from collections.abc import Callable
from statistics import mean, median

import numpy as np

from benchmarks import speed, time_to_threshold
from benchmarks.experiments import EXPERIMENTS, SCRIPTS
from benchmarks.records import Row, read_rows, select_rows

TABLE_PATTERN = re.compile(r"(<!-- table: (\w+) -->\n)(?:\|.*\n)*")
LIBRARY_HEADINGS = {"ours": "Compiled", "ours-eager": "Eager", "SB3": "SB3", "SBX": "SBX", "RLtools": "RLtools"}

Cells = dict[str, str]  # one table row, by column heading


def format_table(rows: list[Cells]) -> str:
    """Return a Markdown table, without the columns that are empty in every row."""
    headings = [heading for heading in rows[0] if any(row[heading] for row in rows)]
    lines = [f"| {' | '.join(headings)} |", "|---" * len(headings) + "|"]
    lines += [f"| {' | '.join(row[heading] for heading in headings)} |" for row in rows]
    return "\n".join(lines) + "\n"


def format_step_count(step_count: float) -> str:
    thousands = round(step_count / 1000)
    return f"{thousands // 1000}M" if thousands % 1000 == 0 else f"{thousands}k"


def format_env(env_id: str) -> str:
    return env_id.removesuffix("-v4")


def format_provenance(rows: list[Row]) -> Cells:
    """Rows are stored in the order of measurement, so the last has the latest commit."""
    return {"Processor": rows[-1]["processor"], "Commit": rows[-1]["commit"]}


def read_curves(name: str) -> list[np.ndarray]:
    """Return an array of (step, value) for each seed of an experiment."""
    experiment = EXPERIMENTS[name]
    rows = read_rows(f"curves/{name}")
    return [
        np.array([(row["step"], row[experiment.metric]) for row in select_rows(rows, seed=seed)])
        for seed in experiment.seeds
    ]


def compute_final_value(curve: np.ndarray) -> float:
    """Return the mean of the last three evaluations, excluding any before the last quarter of the run."""
    last_quarter = curve[curve[:, 0] >= 0.75 * curve[-1, 0]]
    return float(last_quarter[-3:, 1].mean())


def build_return_table(table: str) -> list[Cells]:
    rows = []
    for name, experiment in EXPERIMENTS.items():
        if experiment.table != table:
            continue
        format_value = ("{:.0%}" if experiment.metric == "success_rate" else "{:,.0f}").format
        final_values = [compute_final_value(curve) for curve in read_curves(name)]
        reference = experiment.get_reference_return(experiment.step_count)
        cells = {
            "Algorithm": re.sub(r"--.*", r"`\g<0>`", experiment.label),
            "Env": format_env(experiment.env_id),
            "Steps": format_step_count(experiment.step_count),
            "Mean": format_value(mean(final_values)),
            "Seeds": "/".join(map(format_value, final_values)),
            experiment.reference_source: "" if reference is None else format_value(reference),
        }
        rows.append(cells | format_provenance(select_rows(read_rows("provenance"), experiment=name)))

    # The text above each table names what all of its rows have in common.
    constant_headings = [
        heading for heading in ("Algorithm", "Env", "Steps") if len({row[heading] for row in rows}) == 1
    ]
    return [row | dict.fromkeys(constant_headings, "") for row in rows]


def build_speed_table() -> list[Cells]:
    measurements = read_rows("timings/speed")
    rows = []
    for case in speed.COMPARISONS:
        cells = {"Algorithm": case.algorithm, "Env": format_env(case.env_id), "Size": str(case.hidden_size or "")}
        for library, heading in LIBRARY_HEADINGS.items():
            library_rows = select_rows(measurements, **case._replace(library=library)._asdict())
            cells[heading] = f"{median(row['steps_per_second'] for row in library_rows):,.0f}" if library_rows else ""
        if our_rows := select_rows(measurements, **case._asdict()):  # a case that was never timed has no row
            rows.append(cells | format_provenance(our_rows))
    return rows


def format_times(measurements: list[Row], benchmark: time_to_threshold.Benchmark) -> Cells:
    """A run that stopped below the threshold gives only a lower bound, marked >. So may the median."""
    seconds = [row["seconds"] for row in measurements]
    upper_bounds = [
        row["seconds"] if row["mean_return"] >= benchmark.stop.return_threshold else math.inf for row in measurements
    ]

    def format_time(lower_bound: float, upper_bound: float) -> str:
        return f"{'>' if upper_bound > lower_bound else ''}{lower_bound:,.0f}"

    is_complete = len(measurements) == len(benchmark.seeds)
    return {
        "Median": format_time(median(seconds), median(upper_bounds)) if is_complete else "incomplete",
        "Seeds": "/".join(map(format_time, seconds, upper_bounds)),
        "Steps": format_step_count(median(row["step_count"] for row in measurements)),
    }


def build_time_to_threshold_table() -> list[Cells]:
    all_measurements = read_rows(time_to_threshold.DATA_FILE)
    processors = dict.fromkeys(row["processor"] for row in all_measurements)
    rows = []
    for env_id, benchmark in time_to_threshold.BENCHMARKS.items():
        for processor in processors:
            for case in time_to_threshold.get_cases(env_id):
                if not (measurements := time_to_threshold.read_measurements(case, processor)):
                    continue
                label = time_to_threshold.format_label(case)
                cells = {"Env": format_env(env_id), "Configuration": label} | format_times(measurements, benchmark)
                rows.append(cells | format_provenance([row for row in all_measurements if row in measurements]))
    return rows


def build_conditions_table() -> list[Cells]:
    rows = read_rows("timings/conditions")
    return [{"Measurement": row["label"], "Value": f"{row['value']:,.0f}"} | format_provenance([row]) for row in rows]


def build_mutation_table() -> list[Cells]:
    """One column for each algorithm: the detected fraction of the mutants that change behaviour."""
    mutants = [row for row in read_rows("mutation") if row["change"] not in ("none", "harmless")]
    groups = {algorithm: select_rows(mutants, script=script) for algorithm, script in SCRIPTS.items()}
    cells = {}
    for heading, group in (groups | {"All": mutants}).items():
        detected_count = sum(row["verdict"] != "passed" for row in group)
        cells[heading] = f"{detected_count}/{len(group)}" if group else ""
    return [cells]


def build_lesson_table() -> list[Cells]:
    """One row for each processor and commit, with the duration of each lesson measured there."""
    durations: dict[tuple[str, str], list[str]] = defaultdict(list)
    for row in {row["name"]: row for row in read_rows("lessons")}.values():
        link = f"[{row['page'].removesuffix('.md')}]({row['page']})"
        durations[row["processor"], row["commit"]].append(f"{link}: {row['seconds']}")
    return [
        {"Seconds": ", ".join(entries), "Processor": processor, "Commit": commit}
        for (processor, commit), entries in durations.items()
    ]


TABLE_BUILDERS: dict[str, Callable[[], list[Cells]]] = {
    **{
        experiment.table: functools.partial(build_return_table, experiment.table) for experiment in EXPERIMENTS.values()
    },
    "speed": build_speed_table,
    "time_to_threshold": build_time_to_threshold_table,
    "conditions": build_conditions_table,
    "mutation": build_mutation_table,
    "lessons": build_lesson_table,
}


def update_tables(page: str) -> str:
    """Return `page` with the table below each `<!-- table: NAME -->` regenerated."""
    return TABLE_PATTERN.sub(lambda match: match[1] + format_table(TABLE_BUILDERS[match[2]]()), page)
