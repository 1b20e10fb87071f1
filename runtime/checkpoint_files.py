"""Write and read the .pt files of a run directory."""

import contextlib
import os
import pickle
import time
import zipfile
from pathlib import Path
from typing import Any

import torch

from runtime.interfaces import RunError, ScriptInfo
from runtime.serialization import encode_value

# Each file is a dict. "agent" is the agent's state_dict, "counters" its numeric attributes, and "attributes" its other
# ones. checkpoint.pt adds "optimizers", "param_groups" and "process", which has the buffers and the RNG states.
CHECKPOINT_FORMAT = 3
RENAMED_IN_FORMAT_3 = {
    "reward_unit.size": "reward_scaler.scale",
    "reward_unit.count": "reward_scaler.count",
    "recent_rewards": "discounted_return",
    "actor_allowance": "actor_update_budget",
    "added": "insert_count",
    "filled": "step_count",
    "highest": "max_priority",
}


def save_atomic(path: Path, contents: str | dict[str, Any]) -> None:
    """Write text or a checkpoint to a temporary file, then rename it, so that a failure leaves the old file intact."""
    temporary_path = path.with_suffix(".partial")
    try:
        with temporary_path.open("wb") as file:
            if isinstance(contents, str):
                file.write(contents.encode())
            else:
                torch.save(contents, file)
            file.flush()
            os.fsync(file.fileno())
        if not isinstance(contents, str):
            torch.load(temporary_path, weights_only=True, mmap=True)  # a file that cannot be loaded replaces nothing
        replace_file(temporary_path, path)
    except pickle.UnpicklingError:
        names = ", ".join(torch.serialization.get_unsafe_globals_in_checkpoint(temporary_path))
        raise RunError(f"Cannot write {path}: a state_dict holds {names}; expected tensors and numbers.") from None
    except (OSError, RuntimeError) as error:
        cause = error if isinstance(error, OSError) else error.__context__ or error  # torch.save wraps the OSError
        raise RunError(f"Cannot write {path}: {cause}\n--resume continues from the last checkpoint.") from None
    finally:
        temporary_path.unlink(missing_ok=True)


def replace_file(source: Path, destination: Path) -> None:
    """Retry os.replace for 10 seconds, since on Windows it fails while another process reads `destination`."""
    for _ in range(100):
        with contextlib.suppress(PermissionError):
            return os.replace(source, destination)
        time.sleep(0.1)
    os.replace(source, destination)


def load_checkpoint(path: str | Path, name: str, script: ScriptInfo, verify: bool = True) -> dict[str, Any]:
    """Load the file `path`, or the file `name` in the directory `path`. No code from the file is run.

    Tensors are memory-mapped, and use no memory until they are read. `verify` checks the file's checksums.
    """
    path = Path(path).expanduser()
    if not path.is_file():
        path = path / name
    if not path.is_file():
        raise RunError(f"{path} does not exist; expected the path of a run directory.")
    try:
        with zipfile.ZipFile(path) as archive:
            if verify and archive.testzip():  # torch.load ignores the checksums
                raise zipfile.BadZipFile
        checkpoint = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
        version = int(checkpoint["format"])
        algorithm = checkpoint["algorithm"]
    except Exception:  # a corrupt file can fail in any way
        raise RunError(f"{path} is damaged, or is not a saved run. Restore a backup, or start a new run.") from None
    if version > CHECKPOINT_FORMAT or algorithm != script["name"]:
        raise RunError(
            f"{path} was saved by {algorithm}.py in format {version}; expected {script['name']}.py and at most format "
            f"{CHECKPOINT_FORMAT}. Open it with the script in its run directory."
        )
    if name == "checkpoint.pt" and "process" not in checkpoint:
        raise RunError(f"{path} holds only a policy. To resume, pass the run directory or its checkpoint.pt.")
    if name == "checkpoint.pt" and path.name != name:
        raise RunError(f"Cannot resume from {path}; expected a file named checkpoint.pt, in a directory of its own.")
    return migrate_checkpoint(checkpoint, script)


def migrate_checkpoint(checkpoint: dict[str, Any], script: ScriptInfo) -> dict[str, Any]:
    """Convert a policy or a checkpoint to the current format, in place. "format" keeps its saved value."""

    def rename_keys(mapping: dict[str, Any]) -> dict[str, Any]:
        return {RENAMED_IN_FORMAT_3.get(key, key): value for key, value in mapping.items()}

    process = checkpoint.get("process", [])
    process_states = process if isinstance(process, list) else [process]  # a list has one state per rank
    if checkpoint["format"] < 2:
        checkpoint["launches"] = [{"step": 0, "args": checkpoint["args"]}]
        checkpoint["args"] = script["format_1_args"] | checkpoint["args"]
        checkpoint["updates"] = 0
        for state in process_states:
            state["random"]["agent"] = state["random"]["numpy"]
    if checkpoint["format"] < 3:
        checkpoint["agent"] = rename_keys(checkpoint["agent"])
        checkpoint["counters"] = rename_keys(checkpoint.get("counters", {}))
        checkpoint["args"] = script.get("format_2_args", {}) | checkpoint["args"]
        checkpoint["agent_kwargs"] = {}
        checkpoint["attributes"] = {}
        checkpoint["param_groups"] = {}
        if script["name"] == "xqc_continuous":
            migrate_xqc_agent(checkpoint["agent"], checkpoint["attributes"])
        for state in process_states:
            state["buffers"] = [(rows, rename_keys(counters)) for rows, counters in state["buffers"]]
            state["episode"] = None
            if script["name"] == "ddpg_her":  # format 3 has a column for the extra reward
                ((rows, counters),) = state["buffers"]
                state["buffers"] = [(torch.hstack([rows[:, :-2], torch.zeros(len(rows), 1), rows[:, -2:]]), counters)]
    return checkpoint


def migrate_xqc_agent(weights: dict[str, torch.Tensor], attributes: dict[str, Any]) -> None:
    """In format 3, XQC has an average of its actor, and the statistics of its returns are a NumPy array."""
    weights |= {f"average_{name}": tensor for name, tensor in weights.items() if name.startswith("actor.")}
    weights["average_window"] = torch.tensor(1.0)
    attributes["reward_scaler.moments"] = encode_value(weights.pop("reward_unit.moments").numpy().copy())
