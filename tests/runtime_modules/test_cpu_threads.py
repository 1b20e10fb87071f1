import itertools
import os
import time

import pytest
import torch
from harness import TIMEOUT_SECONDS

from runtime import cpu_threads

pytestmark = pytest.mark.skipif(cpu_threads.find_openmp() is None, reason="needs GNU OpenMP")


def get_thread_ids():
    return set(os.listdir("/proc/self/task"))


def wait_until(predicate):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not predicate():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_idle_threads_outnumber_the_cores_only_under_load(monkeypatch):
    preemption_counts = itertools.count(step=100)
    monkeypatch.setattr(cpu_threads, "POLL_SECONDS", 0.01)
    monkeypatch.setattr(cpu_threads, "get_preemption_count", lambda: next(preemption_counts))
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    other_threads = get_thread_ids()
    with cpu_threads.limit_spinning_under_load():
        wait_until(lambda: len(get_thread_ids() - other_threads) > len(os.sched_getaffinity(0)))
        preemption_counts = itertools.repeat(0)
        wait_until(lambda: len(get_thread_ids() - other_threads) == 1)  # the monitor
    wait_until(lambda: get_thread_ids() <= other_threads)


def test_one_thread_needs_no_monitor(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    monkeypatch.setattr(cpu_threads.threading, "Thread", lambda **_: pytest.fail("a monitor was started"))
    with cpu_threads.limit_spinning_under_load():
        pass
