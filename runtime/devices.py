"""Select the device, configure torch for it, and allocate memory."""

import contextlib
import os
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from runtime.cpu_threads import limit_spinning_under_load, set_flush_denormal
from runtime.interfaces import CommonArgs, RunError

# SAC's defaults, a batch of 256 and two hidden layers of 256, are the smallest sizes at which a GPU was faster.
MIN_GPU_WORKLOAD = 256 * (256**2 + 256**2)


def select_device(args: CommonArgs) -> torch.device:
    """Resolve --device. "auto" selects CUDA for large networks, if every local rank can have a working GPU."""
    name = args.device
    if name == "auto":
        workload = args.batch_size * sum(size**2 for size in args.hidden_sizes)  # about the multiplications of a pass
        if workload < MIN_GPU_WORKLOAD and not args.cudagraphs:
            if torch.cuda.is_available():
                print("Using the CPU, since the networks are small. --device cuda selects the GPU.")
            return torch.device("cpu")
        rank_count = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        if torch.cuda.device_count() >= rank_count and is_device_available("cuda"):
            return torch.device("cuda")
        if torch.cuda.is_available():
            print("Using the CPU: this PyTorch has no kernels for the GPU, or there are more ranks than GPUs.")
        return torch.device("cpu")
    if not is_device_available(name):
        raise RunError(f"--device must be a device that PyTorch can use here, such as cpu, got {name}.")
    if name.startswith("cuda:"):
        torch.cuda.set_device(name)
    return torch.device(name)


def is_device_available(name: str) -> bool:
    """Run one kernel, since torch.cuda.is_available() is also True for a GPU that this build does not support."""
    try:
        return torch.ones(1, device=name).exp().item() > 0
    except Exception:  # each backend raises a different type
        return False


@contextlib.contextmanager
def configure_torch(args: CommonArgs, device: torch.device) -> Iterator[None]:
    """Apply the process-wide torch settings for training, and restore the caller's on exit."""
    unset_invalid_cache_directory()
    with contextlib.ExitStack() as undo:
        undo.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(args.threads or min(2, torch.get_num_threads()))
        undo.enter_context(limit_spinning_under_load())

        # Adam's moments for dead ReLU units decay below 1e-38, where CPU arithmetic is slow.
        undo.callback(set_flush_denormal, torch.tensor(1e-40).item() == 0)
        set_flush_denormal(True)

        is_amd = "AMD" in torch.cpu.get_capabilities().get("cpu_name", "")
        if is_amd and min((args.batch_size, *args.hidden_sizes)) >= 256:
            undo.enter_context(use_onednn_matmul())

        if device.type == "cuda":  # some CUDA kernels sum in a varying order, so that a seed would not repeat
            undo.callback(
                torch.use_deterministic_algorithms,
                torch.are_deterministic_algorithms_enabled(),
                warn_only=torch.is_deterministic_algorithms_warn_only_enabled(),
            )
            torch.use_deterministic_algorithms(True, warn_only=True)
            deterministic: Any = torch.utils.deterministic  # that mode also fills each new tensor, at a kernel each
            undo.callback(setattr, deterministic, "fill_uninitialized_memory", deterministic.fill_uninitialized_memory)
            deterministic.fill_uninitialized_memory = False
        yield


def unset_invalid_cache_directory() -> None:
    """Unset TORCHINDUCTOR_CACHE_DIR if it cannot be created, since torch would then fail to build an optimizer."""
    try:
        os.makedirs(os.environ.get("TORCHINDUCTOR_CACHE_DIR") or ".", exist_ok=True)
    except OSError as error:
        print(f"Cannot create TORCHINDUCTOR_CACHE_DIR, so using PyTorch's default cache directory: {error}")
        del os.environ["TORCHINDUCTOR_CACHE_DIR"]


@contextlib.contextmanager
def use_onednn_matmul() -> Iterator[None]:
    """On AMD processors, oneDNN multiplies large matrices faster than MKL. Allowing bf16 is how torch selects it."""
    matmul: Any = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    previous_precision = matmul.fp32_precision
    matmul.fp32_precision = "bf16"
    probe = torch.full((256, 256), 1 + 2**-20)
    if not torch.equal(probe @ torch.eye(256), probe):  # this processor does round to bf16
        matmul.fp32_precision = previous_precision
    try:
        yield
    finally:
        matmul.fp32_precision = previous_precision


def allocate_buffer(capacity: int, width: int, flag: str = "--buffer-size") -> np.ndarray:
    """Allocate a (capacity, width) float32 array. Pages are committed lazily, so check physical memory now."""
    byte_count = 4 * capacity * width
    if sys.platform == "win32" or byte_count < os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"):
        with contextlib.suppress(MemoryError):
            return np.zeros((capacity, width), np.float32)
    raise RunError(f"The buffer needs {byte_count / 1e9:,.1f} GB, more than the available memory. Lower {flag}.")
