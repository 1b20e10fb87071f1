"""Measure the wall-clock time of a whole process until an evaluation reaches a return threshold.

Requires Linux, the bench extra and an idle machine. Runs one process on each core, and appends the missing rows to
benchmarks/timings/time_to_threshold.csv. Times are compared only between rows with the same --machine.
"""

import argparse
import os
import queue
from concurrent.futures import ThreadPoolExecutor, as_completed
from statistics import median
from typing import NamedTuple

from benchmarks.experiments import CHEETAH, HOPPER, WALKER
from benchmarks.records import Row, get_provenance, read_rows, select_rows, write_rows
from benchmarks.timed_process import BenchmarkCase, StopCondition, run_case

DATA_FILE = "timings/time_to_threshold"
TIMEOUT_FACTOR = 10  # SBX times out at this multiple of the median time of a benchmark's first case


class Benchmark(NamedTuple):
    stop: StopCondition
    seeds: tuple[int, ...]
    configurations: list[tuple[str, str, str]]  # library, algorithm, hyperparameters


HALF_CHEETAH_BENCHMARK = Benchmark(
    StopCondition(return_threshold=5000, max_steps=150_000),
    seeds=(1, 2, 3, 4, 5),
    configurations=[
        ("ours", "SAC", "quick"),
        ("ours", "SAC-TTUR", "quick"),
        ("SBX", "SAC", "quick"),
        ("SBX", "SAC", "default"),
    ],
)
HOPPER_AND_WALKER_BENCHMARK = Benchmark(
    StopCondition(return_threshold=3000),
    seeds=(1, 2, 3),
    configurations=[
        ("ours", "XQC", "default"),
        ("ours", "SAC", "quick"),
        ("ours", "SAC-TTUR", "quick"),
        ("SBX", "SAC", "default"),
        ("SBX", "CrossQ", "default"),
    ],
)
BENCHMARKS = {CHEETAH: HALF_CHEETAH_BENCHMARK, HOPPER: HOPPER_AND_WALKER_BENCHMARK, WALKER: HOPPER_AND_WALKER_BENCHMARK}


def get_cases(env_id: str) -> list[BenchmarkCase]:
    return [BenchmarkCase(*configuration, env_id, core_count=1) for configuration in BENCHMARKS[env_id].configurations]


def format_label(case: BenchmarkCase) -> str:
    words = [case.library, case.algorithm, case.hyperparameters]
    return " ".join(word for word in words if word not in ("ours", "default"))


def read_measurements(case: BenchmarkCase, processor: str) -> list[Row]:
    """Return the stored rows of `case` on `processor`, ordered by seed."""
    rows = select_rows(read_rows(DATA_FILE), processor=processor, **case._asdict())
    return sorted(rows, key=lambda row: row["seed"])


def get_stop_condition(case: BenchmarkCase, processor: str) -> StopCondition:
    stop = BENCHMARKS[case.env_id].stop
    if case.library == "ours":
        return stop
    first_case_rows = read_measurements(get_cases(case.env_id)[0], processor)
    return stop._replace(timeout_seconds=TIMEOUT_FACTOR * median(row["seconds"] for row in first_case_rows))


def run_missing_seeds(cases: list[BenchmarkCase], processor: str) -> None:
    provenance = get_provenance() | {"processor": processor}
    free_cores: queue.Queue[int] = queue.Queue()
    for core in range(len(os.sched_getaffinity(0))):
        free_cores.put(core)

    def run_on_free_core(case: BenchmarkCase, stop: StopCondition, seed: int) -> Row:
        core = free_cores.get()
        try:
            return run_case(case, stop, seed, core) | provenance
        finally:
            free_cores.put(core)

    with ThreadPoolExecutor(free_cores.qsize()) as pool:
        futures = []
        for case in reversed(cases):  # the slowest first, so that no core idles for long at the end
            stored_seeds = {row["seed"] for row in read_measurements(case, processor)}
            for seed in sorted(set(BENCHMARKS[case.env_id].seeds) - stored_seeds):
                futures.append(pool.submit(run_on_free_core, case, get_stop_condition(case, processor), seed))
        for future in as_completed(futures):
            print(future.result(), flush=True)
            write_rows(DATA_FILE, [*read_rows(DATA_FILE), future.result()])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--env-ids", nargs="+", choices=BENCHMARKS, default=list(BENCHMARKS))
    parser.add_argument("--machine", help="the value of the processor column; default: the CPU model")
    labels = sorted({format_label(case) for env_id in BENCHMARKS for case in get_cases(env_id)})
    parser.add_argument("--configurations", nargs="+", choices=labels, default=labels)
    args = parser.parse_args()
    processor = args.machine or get_provenance()["processor"]
    cases = [case for env_id in args.env_ids for case in get_cases(env_id) if format_label(case) in args.configurations]
    timeout_env_ids = dict.fromkeys(case.env_id for case in cases if case.library != "ours")
    run_missing_seeds([get_cases(env_id)[0] for env_id in timeout_env_ids], processor)  # these determine the timeouts
    run_missing_seeds(cases, processor)


if __name__ == "__main__":
    main()
