"""Create and lock a run directory, and record the code and arguments of each launch in it."""

import contextlib
import inspect
import json
import linecache
import os
import re
import shlex
import shutil
import sys
import time
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gymnasium as gym
from torch import nn

from runtime.arguments import serialize_args
from runtime.checkpoint_files import save_atomic
from runtime.interfaces import CommonArgs, RunError, ScriptInfo


class RunDirectory:
    """The directory of a new run, of a run resumed in place, or of a fork: a resume into another --run-dir."""

    def __init__(self, script: ScriptInfo, args: CommonArgs, agent: nn.Module, launcher: str) -> None:
        self.launcher = launcher  # "python", or a torchrun command
        self.auto_resume = args.auto_resume
        self.saved_args = serialize_args(args)
        self.launches: list[dict[str, Any]] = []  # one record for each start and resume of this run
        self.script_path = Path(inspect.getfile(type(agent).__init__))  # in a notebook, the name of a cell
        self.script_name = self.script_path.name if self.script_path.is_file() else f"{script['name']}.py"

        self.resume_path = Path(args.resume).expanduser() if args.resume else None
        if self.resume_path and self.resume_path.is_file():
            self.resume_path = self.resume_path.parent
        self.path = Path(args.run_dir).expanduser() if args.run_dir else self.resume_path or self.generate_path()
        self.is_resumed_in_place = self.resume_path is not None and self.resume_path.resolve() == self.path.resolve()

    def generate_path(self) -> Path:
        env_name = self.saved_args["env_id"][-60:]
        timestamp = time.strftime("%Y%m%d-%H%M%S")
        name = f"{env_name}_{Path(self.script_name).stem}_{self.saved_args['seed']}_{timestamp}_{os.urandom(2).hex()}"
        return Path("runs", re.sub(r"[^\w-]", "_", name))

    @contextlib.contextmanager
    def open(self, step: int, env: gym.Env, copy_history: bool) -> Iterator[None]:
        """Create and lock the directory, and record this launch. `copy_history` copies a forked run's curves too."""
        with contextlib.ExitStack() as stack:
            try:
                self.validate_unused()
                self.path.mkdir(parents=True, exist_ok=True)
                stack.enter_context(lock_run_directory(self.path))
                self.record_launch(step, env, copy_history)
            except OSError as error:
                raise RunError(f"Cannot write the run directory {self.path}: {error}") from None
            yield

    def validate_unused(self) -> None:
        if self.is_resumed_in_place or not self.path.exists():
            return
        # These files show that training began. A fork has a copy of best.pt before it does.
        policy_pattern = "policy.pt" if self.resume_path else "*.pt"
        if self.auto_resume and any(self.path.glob("launches.*")) and not any(self.path.glob(policy_pattern)):
            return  # an earlier launch was killed before its first checkpoint
        if self.path.is_file() or any(self.path.iterdir()):
            raise RunError(f"{self.path} is in use. Continue it with --resume, or choose another --run-dir.")

    def record_launch(self, step: int, env: gym.Env, copy_history: bool) -> None:
        """Write launches.json, args.json and a copy of the script. Keep an earlier copy if the script has changed."""
        source = read_source(self.script_path)
        env_module = getattr(env.unwrapped, "source_module", type(env.unwrapped).__module__)  # SubEnv has one
        env_source = read_source(getattr(sys.modules.get(env_module), "__file__", ""))
        launch = {
            "step": step,
            "script": self.script_name,
            "env_module": env_module,
            "script_crc": zlib.crc32(source.encode()),
            "env_crc": zlib.crc32(env_source.encode()),
            "args": self.saved_args,
        }
        self.launches.append(launch)
        save_atomic(self.path / "launches.json", json.dumps(self.launches, indent=2) + "\n")
        if copy_history and self.resume_path:
            for path in self.resume_path.iterdir():
                if path.is_file() and path.name not in ("launches.json", "checkpoint.pt", "policy.pt"):  # rewritten
                    shutil.copy(path, self.path)
        save_atomic(self.path / "args.json", json.dumps(self.saved_args, indent=2) + "\n")

        script_copy = self.path / self.script_name
        if script_copy.exists() and script_copy.read_text("utf-8-sig") != source:
            backup = script_copy.with_stem(f"{script_copy.stem}_until_{step}")
            if backup.exists():
                backup = backup.with_stem(f"{backup.stem}_{time.time_ns()}")
            shutil.copy(script_copy, backup)
        save_atomic(script_copy, source)

    def format_resume_command(self) -> str:
        script_path = self.script_path if self.script_path.is_file() else self.path / self.script_name
        if script_path.is_relative_to(Path.cwd()):
            script_path = script_path.relative_to(Path.cwd())
        return f"{self.launcher} {quote_path(script_path)} --resume {quote_path(self.path)}"


@contextlib.contextmanager
def lock_run_directory(path: Path) -> Iterator[None]:
    """Keep a second process from training in `path`. The operating system releases the lock if this one dies."""
    if sys.platform == "win32":  # it has no flock
        yield
        return
    import fcntl

    descriptor = os.open(path, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise RunError(f"Another process is training in {path}. Stop it first.") from None
        except OSError:
            pass  # some network file systems do not support locks
        yield
    finally:
        os.close(descriptor)


def read_source(path: str | Path) -> str:
    """Return the code in a file, or in a notebook's cell."""
    linecache.checkcache(str(path))
    return "".join(linecache.getlines(str(path)))


def quote_path(path: Path) -> str:
    return f'"{path.as_posix()}"' if sys.platform == "win32" else shlex.quote(path.as_posix())


def is_same_task(checkpoint: dict[str, Any], saved_args: dict[str, Any]) -> bool:
    """Return True if env_id, env_kwargs and max_episode_steps match the checkpoint's.

    An env that had no time limit may be given one.
    """

    def parse_kwargs(args: dict[str, Any]) -> Any:
        return json.loads(args["env_kwargs"], object_hook=lambda value: value.get("unsaved_value", value))

    old_args = checkpoint["args"]
    had_time_limit = checkpoint.get("has_time_limit", True)
    return (
        old_args["env_id"] == saved_args["env_id"]
        and parse_kwargs(old_args) == parse_kwargs(saved_args)
        and (old_args["max_episode_steps"] == saved_args["max_episode_steps"] or not had_time_limit)
    )
