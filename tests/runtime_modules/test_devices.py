import os
import re
import sys
from pathlib import Path

import pytest
import torch
from harness import train_agent

from runtime import devices
from runtime.devices import allocate_buffer, configure_torch, select_device
from runtime.interfaces import RunError
from runtime_modules import minimal_script
from runtime_modules.minimal_script import Args

CPU = torch.device("cpu")
LARGE_ARGS = Args(hidden_sizes=(256, 256), batch_size=256, threads=2, device="auto")


@pytest.fixture
def amd_processor(monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"cpu_name": "AMD EPYC"})


@pytest.fixture
def two_threads():
    thread_count = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(thread_count)


def get_flushed_fraction():
    """Return the fraction of denormals that become 0 in a product that is large enough to use every thread."""
    denormals = torch.ones(2**20, dtype=torch.int32).view(torch.float32)
    return ((denormals * 2).view(torch.int32) == 0).float().mean().item()


def get_torch_settings():
    return {
        "thread_count": torch.get_num_threads(),
        "flushed_fraction": get_flushed_fraction(),
        "matmul_precision": torch.get_float32_matmul_precision(),
        "onednn_precision": torch.backends.mkldnn.matmul.fp32_precision,
        "deterministic": torch.are_deterministic_algorithms_enabled(),
        "fill_uninitialized_memory": torch.utils.deterministic.fill_uninitialized_memory,
    }


@pytest.mark.parametrize(("has_kernels", "rank_count", "expected"), [(1, 1, "cuda"), (0, 1, "cpu"), (1, 2, "cpu")])
def test_auto_selects_cuda_only_if_each_rank_has_a_working_gpu(has_kernels, rank_count, expected, monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(devices, "is_device_available", lambda name: has_kernels)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(rank_count))
    assert select_device(LARGE_ARGS).type == expected
    assert ("Using the CPU" in capsys.readouterr().out) == (expected == "cpu")


@pytest.mark.parametrize("cudagraphs", [False, True])
def test_auto_keeps_small_networks_on_the_cpu(script, cudagraphs, monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(devices, "is_device_available", lambda name: True)
    is_small = script.ALGORITHM in ("dqn_discrete", "xqc_continuous", "ppo_clip") and not cudagraphs
    assert select_device(script.Args(cudagraphs=cudagraphs)).type == ("cpu" if is_small else "cuda")
    assert ("--device cuda selects the GPU" in capsys.readouterr().out) == is_small


def test_numbered_gpu_becomes_the_current_device(monkeypatch):
    selected = []
    monkeypatch.setattr(devices, "is_device_available", lambda name: True)
    monkeypatch.setattr(torch.cuda, "set_device", selected.append)
    assert select_device(Args(device="cuda:1")) == torch.device("cuda", 1)
    assert selected == ["cuda:1"]


def test_cuda_uses_deterministic_algorithms_until_exit():
    expected = get_torch_settings()
    with configure_torch(Args(), torch.device("cuda")):
        assert torch.are_deterministic_algorithms_enabled()
    assert get_torch_settings() == expected


@pytest.mark.skipif(sys.platform != "linux", reason="restarts OpenMP's threads only on Linux")
@pytest.mark.parametrize("caller_flushes", [False, True])
def test_denormals_are_flushed_in_all_threads_until_exit(two_threads, caller_flushes):
    devices.set_flush_denormal(caller_flushes)
    try:
        assert get_flushed_fraction() == caller_flushes  # this also starts the caller's threads
        with configure_torch(LARGE_ARGS, CPU):
            assert get_flushed_fraction() == 1
        assert get_flushed_fraction() == caller_flushes
    finally:
        devices.set_flush_denormal(False)


def test_train_restores_the_callers_settings_also_after_an_error(amd_processor, two_threads):
    expected = get_torch_settings()
    overrides = {"hidden_sizes": (256,), "batch_size": 256, "threads": 1}
    train_agent(minimal_script, **overrides)
    assert get_torch_settings() == expected
    with pytest.raises(RunError, match="in use"):
        train_agent(minimal_script, **overrides)
    assert get_torch_settings() == expected


def test_processor_without_a_name_keeps_the_default_matmul(monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", dict)
    expected = torch.backends.mkldnn.matmul.fp32_precision
    with configure_torch(LARGE_ARGS, CPU):
        assert torch.backends.mkldnn.matmul.fp32_precision == expected


@pytest.mark.parametrize("sizes", [(256, 256, 256), (256, 23, 256), (1, 256, 256), (1024, 512, 512)])
def test_onednn_matmul_keeps_float32_precision(amd_processor, sizes):
    row_count, inner_size, column_count = sizes
    left = torch.randn(2, row_count, inner_size)
    right = torch.randn(2, inner_size, column_count)
    expected = left.double() @ right.double()
    with configure_torch(LARGE_ARGS, CPU):
        assert (left @ right - expected).abs().max() < 1e-3  # the error of bf16 is about 0.1
        assert (left[0] @ right[0] - expected[0]).abs().max() < 1e-3


def test_unusable_compiler_cache_is_reported_and_unset(monkeypatch, capsys):
    Path("file").touch()
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", "file/cache")
    devices.unset_invalid_cache_directory()
    assert "Cannot create TORCHINDUCTOR_CACHE_DIR" in capsys.readouterr().out
    assert "TORCHINDUCTOR_CACHE_DIR" not in os.environ


def test_buffer_larger_than_physical_memory_is_rejected():
    with pytest.raises(RunError, match=r"needs 400,000\.0 GB.*Lower --num-steps"):
        allocate_buffer(10**13, 10, "--num-steps")


@pytest.mark.skipif(sys.platform != "linux", reason="needs RLIMIT_DATA")
def test_buffer_larger_than_the_memory_limit_is_rejected():
    import resource

    used_bytes = 1024 * int(re.search(r"VmData:\s*(\d+)", Path("/proc/self/status").read_text())[1])
    limits = resource.getrlimit(resource.RLIMIT_DATA)
    resource.setrlimit(resource.RLIMIT_DATA, (used_bytes + 5 * 10**8, limits[1]))
    try:
        with pytest.raises(RunError, match=r"needs 1\.0 GB"):
            allocate_buffer(25 * 10**7, 1)
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, limits)
