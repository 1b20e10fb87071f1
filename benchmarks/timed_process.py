"""Run one benchmark case, of our scripts or of another library, in a new process, and time it.

The timer wraps the simulator's `step`, so the same code times every library. Libraries are imported only in the
child process, after its CPU affinity is set.
"""

import importlib
import json
import math
import os
import resource
import runpy
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from benchmarks.experiments import CHEETAH, SCRIPTS
from benchmarks.records import Row

ROOT = Path(__file__).parent.parent
SB3_COMPATIBLE_MODULES = {"SB3": "stable_baselines3", "SBX": "sbx"}
LEARNING_STARTS = 300  # random steps before the first update, with equal hyperparameters
EVAL_EVERY = 5_000
EVAL_EPISODES = 10
FALLBACK_MESSAGE = "uncompiled"  # in what a script prints when compilation fails


class BenchmarkCase(NamedTuple):
    library: str  # ours, ours-eager, ours-one-thread, SB3, SBX or RLtools
    algorithm: str
    hyperparameters: str = "equal"  # equal in every library, the library's default, or our quick preset
    env_id: str = CHEETAH
    hidden_size: int | None = None  # of both layers, and the batch size; None keeps the library's own
    core_count: int = 2


class StopCondition(NamedTuple):
    timed_steps: tuple[int, int] | None = None  # measure the speed between these env steps, then stop
    return_threshold: float | None = None  # or stop at the first evaluation that reaches this return
    max_steps: int = 1_000_000
    timeout_seconds: float | None = None  # since launch; applies to SB3 and SBX only


def run_case(case: BenchmarkCase, stop: StopCondition, seed: int = 1, first_core: int = 0) -> Row:
    """Run `case` in a new process, pinned to `case.core_count` cores from `first_core`, and return its measurements."""
    python = os.environ.get("RLTOOLS_PYTHON", sys.executable) if case.library == "RLtools" else sys.executable
    command = [python, "-m", __name__, json.dumps([case, stop, seed, first_core, time.time()])]
    with tempfile.TemporaryDirectory() as directory:
        environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")])}
        process = subprocess.run(command, cwd=directory, env=environment, capture_output=True, text=True)
    output = process.stdout + process.stderr
    if process.returncode:
        sys.exit(f"{case} exited with code {process.returncode}. Other libraries need the bench extra.\n{output}")
    if FALLBACK_MESSAGE in output:
        sys.exit(f"{case} fell back to eager mode, expected a compiled run.\n{output}")
    return case._asdict() | {"seed": seed} | json.loads(process.stdout.splitlines()[-1])


def print_measurements_and_exit(measurements: dict[str, float], launch_time: float) -> NoReturn:
    """Print one JSON line for `run_case`, and exit without running any library's cleanup."""
    measurements["seconds"] = time.time() - launch_time
    measurements["peak_memory_mb"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3
    print(json.dumps({name: round(value, 2) for name, value in measurements.items()}), flush=True)
    os._exit(0)


def install_step_timer(env_id: str, first_step: int, last_step: int, launch_time: float) -> None:
    """Patch the simulator class so that the process reports its speed and exits at `last_step`."""
    import gymnasium as gym

    if env_id.startswith("Fetch"):
        importlib.import_module("gymnasium_robotics")
    simulator_class: Any = gym.envs.registration.load_env_creator(str(gym.spec(env_id).entry_point))
    original_step = simulator_class.step
    step_count = 0
    start_time = 0.0

    def timed_step(env: gym.Env, action: object) -> object:
        nonlocal step_count, start_time
        step_count += 1
        if step_count == first_step:
            start_time = time.time()
        if step_count == last_step:
            speed = (last_step - first_step) / (time.time() - start_time)
            measurements = {"steps_per_second": speed, "startup_seconds": start_time - launch_time}
            print_measurements_and_exit(measurements, launch_time)
        return original_step(env, action)

    simulator_class.step = timed_step


def train_script(case: BenchmarkCase, stop: StopCondition, seed: int) -> dict[str, float]:
    """Train one of our scripts through its command line."""
    import torch

    flags = f"--env-id {case.env_id} --seed {seed} --device cpu --run-dir run --total-timesteps {stop.max_steps}"
    if case.hyperparameters == "quick":
        flags += " --preset quick"
    if case.hyperparameters == "equal" and case.algorithm == "PPO":
        flags += " --preset classic"  # the defaults of SB3 and SBX
    if size := case.hidden_size:
        flags += f" --learning-starts {LEARNING_STARTS} --hidden-sizes {size} {size} --batch-size {size}"
    if case.hyperparameters == "equal" and case.algorithm == "DQN":
        flags += " --no-double-q --exploration-steps 1"  # SB3 and SBX have no Double DQN; ε is constant while timed
    if case.library == "ours-one-thread":
        flags += " --threads 1"
    if stop.timed_steps:  # the timed steps represent a long run, which would be compiled by then
        flags += " --eval-every 0 --no-compile" if case.library == "ours-eager" else " --eval-every 0 --compile"
    else:
        flags += f" --stop-at-return {stop.return_threshold} --eval-episodes {EVAL_EPISODES}"
        if case.hyperparameters != "quick":  # a preset has its own interval
            flags += f" --eval-every {EVAL_EVERY}"
    sys.argv = [str(ROOT / f"{SCRIPTS[case.algorithm]}.py"), *flags.split()]
    runpy.run_path(sys.argv[0], run_name="__main__")
    policy = torch.load("run/policy.pt")
    return {"step_count": policy["step"], "mean_return": policy["score"]}


def train_rltools(case: BenchmarkCase, seed: int) -> NoReturn:
    """Train RLtools' SAC until the step timer ends the process."""
    import gymnasium as gym
    import rltools

    def make_env() -> gym.Env:
        env: gym.Env = gym.wrappers.RescaleAction(gym.make(case.env_id), -1, 1)  # type: ignore[arg-type]
        env.reset(seed=seed)
        return env

    size_names = ["ACTOR_BATCH_SIZE", "CRITIC_BATCH_SIZE", "ACTOR_HIDDEN_DIM", "CRITIC_HIDDEN_DIM"]
    sac = rltools.SAC(
        make_env,
        enable_evaluation=False,
        interface_name=f"{case.env_id.partition('-')[0]}{case.hidden_size}",  # the key of its compilation cache
        N_WARMUP_STEPS=LEARNING_STARTS,
        **dict.fromkeys(size_names, case.hidden_size),
    )
    state = sac.State(seed)
    while not state.step():
        pass
    sys.exit("RLtools finished training before the last timed step.")


def get_sb3_hyperparameters(case: BenchmarkCase) -> dict[str, Any]:
    """Return the constructor arguments that differ from the defaults of SB3 and SBX."""
    if case.hyperparameters == "quick":
        args = importlib.import_module(SCRIPTS[case.algorithm]).Args(preset="quick")
        return {
            "gamma": args.gamma,
            "tau": args.tau,
            "learning_rate": args.learning_rate,
            "batch_size": args.batch_size,
            "learning_starts": args.learning_starts,
            "policy_kwargs": {"net_arch": list(args.hidden_sizes)},
            "ent_coef": f"auto_{args.alpha}",
            "policy_delay": args.policy_frequency,
            "target_entropy": args.target_entropy,
        }
    hyperparameters: dict[str, Any] = {}
    if size := case.hidden_size:
        hyperparameters["policy_kwargs"] = {"net_arch": [size, size]}
        hyperparameters |= {"batch_size": size, "learning_starts": LEARNING_STARTS}
    if case.hyperparameters == "equal" and case.algorithm == "DQN":
        args = importlib.import_module(SCRIPTS[case.algorithm]).Args()
        hyperparameters |= {
            "tau": args.tau,
            "train_freq": args.train_every,
            "target_update_interval": args.train_every,  # in env steps, so once for each update
            "exploration_initial_eps": args.final_epsilon,
            "exploration_final_eps": args.final_epsilon,
        }
    return hyperparameters


def train_sb3(case: BenchmarkCase, stop: StopCondition, seed: int, launch_time: float) -> dict[str, float]:
    """Train SB3 or SBX, which share one interface."""
    import gymnasium as gym
    import numpy as np
    from stable_baselines3.common.evaluation import evaluate_policy

    model_class = getattr(importlib.import_module(SB3_COMPATIBLE_MODULES[case.library]), case.algorithm)
    model = model_class("MlpPolicy", case.env_id, seed=seed, device="cpu", **get_sb3_hyperparameters(case))
    if stop.return_threshold is None:
        return {"step_count": model.learn(stop.max_steps).num_timesteps}

    def is_before_timeout(*_: object) -> bool:
        return stop.timeout_seconds is None or time.time() < launch_time + stop.timeout_seconds

    eval_env = gym.make(case.env_id)
    eval_env.reset(seed=seed)
    mean_return = -math.inf
    while mean_return < stop.return_threshold and model.num_timesteps < stop.max_steps and is_before_timeout():
        model.learn(EVAL_EVERY, callback=is_before_timeout, reset_num_timesteps=False)
        mean_return = float(np.mean(evaluate_policy(model, eval_env, EVAL_EPISODES)[0]))
    return {"step_count": model.num_timesteps, "mean_return": mean_return}


def main() -> None:
    case_fields, stop_fields, seed, first_core, launch_time = json.loads(sys.argv[1])
    case = BenchmarkCase(*case_fields)
    stop = StopCondition(*stop_fields)
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[first_core : first_core + case.core_count])
    if case.library == "RLtools":
        os.environ["MKL_NUM_THREADS"] = str(case.core_count)  # RLtools defaults to one thread
    warnings.simplefilter("ignore")
    if stop.timed_steps:
        install_step_timer(case.env_id, *stop.timed_steps, launch_time)

    if case.library == "RLtools":
        train_rltools(case, seed)
    elif case.library in SB3_COMPATIBLE_MODULES:
        measurements = train_sb3(case, stop, seed, launch_time)
    else:
        measurements = train_script(case, stop, seed)
    print_measurements_and_exit(measurements, launch_time)


if __name__ == "__main__":
    main()
