"""Time the scripts beside another run, with an empty compilation cache, and on a slow simulator.

Requires Linux and an idle machine. Replaces the measured rows of benchmarks/timings/conditions.csv.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import mean
from typing import Any

from gymnasium.envs.classic_control import PendulumEnv

from benchmarks.records import get_provenance, read_rows, write_rows
from benchmarks.timed_process import LEARNING_STARTS, ROOT, BenchmarkCase, StopCondition, run_case

DATA_FILE = "timings/conditions"


class SlowPendulum(PendulumEnv):
    def step(self, action: Any) -> Any:
        time.sleep(0.02)
        return super().step(action)


def measure_contention() -> dict[str, float]:
    """Return the steps per second of each of two compiled SAC runs on the same two cores, in two rounds."""
    stop = StopCondition(timed_steps=(LEARNING_STARTS + 200, LEARNING_STARTS + 1200))
    speeds: dict[str, list[float]] = {"ours": [], "ours-one-thread": []}
    for library in speeds:
        run_case(BenchmarkCase(library, "SAC", hidden_size=256), StopCondition((LEARNING_STARTS, LEARNING_STARTS + 9)))
    for library in [*speeds, *reversed(speeds)]:
        case = BenchmarkCase(library, "SAC", hidden_size=256)
        with ThreadPoolExecutor(2) as pool:
            speeds[library] += [row["steps_per_second"] for row in pool.map(run_case, [case] * 2, [stop] * 2, (1, 2))]
    return {
        "Two SAC runs at once, steps/s of each": mean(speeds["ours"]),
        "The same with `--threads 1`": mean(speeds["ours-one-thread"]),
    }


def time_first_compilation(script_path: Path) -> float:
    """Return the seconds of a whole process that compiles, and then stops after a few updates."""
    flags = "--compile --device cpu --threads 1 --learning-starts 300 --total-timesteps 310 --eval-episodes 1"
    with tempfile.TemporaryDirectory() as directory:  # torch keeps its precompiled headers under TMPDIR
        environment = os.environ | {"TMPDIR": directory, "TORCHINDUCTOR_CACHE_DIR": f"{directory}/cache"}
        command = [sys.executable, str(script_path), *flags.split()]
        start_time = time.monotonic()
        subprocess.run(command, cwd=directory, env=environment, check=True)
        return time.monotonic() - start_time


def measure_compilation() -> dict[str, float]:
    with ThreadPoolExecutor(2) as pool:
        seconds = pool.map(time_first_compilation, [ROOT / "sac_continuous.py", ROOT / "xqc_continuous.py"])
        return dict(zip(["SAC's first compilation, seconds", "XQC's"], seconds, strict=True))


def measure_collection(env_count: int) -> float:
    """Return XQC's env steps per second with SlowPendulum, while it acts, and updates only rarely."""
    import xqc_continuous
    from labkit.runs.events import read_curves

    with tempfile.TemporaryDirectory() as directory:
        args = xqc_continuous.Args(
            env_id="benchmarks.conditions:SlowPendulum",
            max_episode_steps=200,
            num_envs=env_count,
            async_envs=env_count > 1,
            learning_starts=0,
            train_every=500,
            total_timesteps=500 * env_count,
            eval_episodes=1,
            device="cpu",
            run_dir=directory,
        )
        xqc_continuous.train(args)
        return float(read_curves(Path(directory))["charts/SPS"][-1, 1])


def measure_slow_env() -> dict[str, float]:
    return {
        "XQC collecting from an env that sleeps 20 ms, steps/s": measure_collection(1),
        "The same with `--num-envs 8 --async-envs`": measure_collection(8),
    }


CONDITIONS: dict[str, Callable[[], dict[str, float]]] = {
    "contention": measure_contention,
    "compilation": measure_compilation,
    "slow-env": measure_slow_env,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--conditions", nargs="+", choices=CONDITIONS, default=list(CONDITIONS))
    for condition in parser.parse_args().conditions:
        rows = [row for row in read_rows(DATA_FILE) if row["condition"] != condition]
        for label, value in CONDITIONS[condition]().items():
            rows.append({"condition": condition, "label": label, "value": round(value, 1)} | get_provenance())
            print(rows[-1], flush=True)
        write_rows(DATA_FILE, rows)


if __name__ == "__main__":
    main()
