"""Keep torch's CPU threads fast, both on an idle machine and beside other processes."""

import contextlib
import ctypes
import os
import sys
import threading
from collections.abc import Iterator

import torch

POLL_SECONDS = 0.5
MAX_PREEMPTION_COUNT = 25  # per poll; with more, another process is competing for the cores
IDLE_POLL_COUNT = 20  # sleeping threads are preempted less, so the machine counts as idle only after this many polls


def find_openmp() -> ctypes.CDLL | None:
    """Return the OpenMP runtime that torch has loaded on Linux, or None."""
    if sys.platform != "linux":
        return None
    library = ctypes.CDLL(None)
    return library if hasattr(library, "GOMP_parallel") else None


def stop_openmp_threads() -> None:
    """Stop the OpenMP threads that the calling thread has started. The next parallel operation starts new ones."""
    if openmp := find_openmp():
        openmp.omp_pause_resource_all(1)  # 1 is omp_pause_soft


def set_flush_denormal(enabled: bool) -> None:
    """Set the mode in every thread. OpenMP's threads inherit it when they start, so stop the existing ones."""
    torch.set_flush_denormal(enabled)
    stop_openmp_threads()


def get_preemption_count() -> int:
    import resource  # Windows has no such module

    return resource.getrusage(resource.RUSAGE_SELF).ru_nivcsw


@contextlib.contextmanager
def limit_spinning_under_load() -> Iterator[None]:
    """OpenMP's threads spin while they wait for each other. That is fastest, unless another process needs the cores.

    GNU OpenMP makes them sleep instead whenever the process has more OpenMP threads than cores. So while the machine
    is busy, a monitor thread keeps a pool of idle ones. The threads that compute stay the same, as do their results.
    """
    openmp = find_openmp()
    if openmp is None or torch.get_num_threads() == 1:
        yield
        return
    stop_event = threading.Event()

    def monitor_load() -> None:
        previous_count = get_preemption_count()
        idle_poll_count = 0
        while not stop_event.wait(POLL_SECONDS):
            count = get_preemption_count()
            if count - previous_count > MAX_PREEMPTION_COUNT:
                thread_count = len(os.sched_getaffinity(0)) + 1
                openmp.GOMP_parallel(openmp.getpid, None, thread_count, 0)  # start the pool, with a trivial task
                idle_poll_count = 0
            else:
                idle_poll_count += 1
            if idle_poll_count == IDLE_POLL_COUNT:
                stop_openmp_threads()
            previous_count = count
        stop_openmp_threads()

    monitor = threading.Thread(target=monitor_load, daemon=True)
    monitor.start()
    try:
        yield
    finally:
        stop_event.set()
        monitor.join()
