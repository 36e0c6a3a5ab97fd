"""Stops OpenMP threads from spin-waiting while other processes compete for the cores.

Between operators, torch's threads spin for milliseconds. On an idle machine that saves a wake-up
per operator. On a busy one it uses up the time slices that the awaited thread needs, and steps
take up to ten times as long. GNU OpenMP reads its wait policy only at start-up, but it spins
briefly whenever it manages more threads than there are CPUs. So a pool of sleeping threads is
held during contention. The threads that compute stay the same, and so do the results.
"""

import contextlib
import ctypes
import os
import threading
import time
from collections.abc import Iterator
from pathlib import Path

_POLL_SECONDS = 0.5
# Contention is when threads wait for a core for more than this fraction of the time, in sum. Ray's
# own processes cause about 0.1.
_MAX_WAIT_FRACTION = 0.3


@contextlib.contextmanager
def limit_spinning_under_contention() -> Iterator[None]:
    """Has no effect without Linux's scheduler statistics and torch's GNU OpenMP."""
    try:
        libgomp = ctypes.CDLL("libgomp.so.1", os.RTLD_NOLOAD)
    except OSError:
        libgomp = None
    stopped = threading.Event()
    if libgomp:
        threading.Thread(
            target=_monitor_contention,
            args=(libgomp, stopped),
            name="raytrainer-spin-control",
            daemon=True,
        ).start()
    try:
        yield
    finally:
        stopped.set()


def _monitor_contention(libgomp: ctypes.CDLL, stopped: threading.Event) -> None:
    uncontended = threading.Event()
    uncontended.set()
    wait_seconds, poll_time = _read_wait_seconds(), time.monotonic()
    while not stopped.wait(_POLL_SECONDS):
        previous_wait_seconds, previous_time = wait_seconds, poll_time
        wait_seconds, poll_time = _read_wait_seconds(), time.monotonic()
        if wait_seconds - previous_wait_seconds < _MAX_WAIT_FRACTION * (poll_time - previous_time):
            uncontended.set()
        elif uncontended.is_set():
            uncontended = threading.Event()
            threading.Thread(
                target=_hold_idle_pool, args=(libgomp, uncontended), daemon=True
            ).start()
    uncontended.set()


def _hold_idle_pool(libgomp: ctypes.CDLL, released: threading.Event) -> None:
    """Run an empty parallel region. Its pool lasts until the calling thread ends."""
    libgomp.GOMP_parallel(libgomp.omp_get_thread_num, None, (os.cpu_count() or 1) + 1, 0)
    released.wait()


def _read_wait_seconds() -> float:
    """Return the total time that this process's threads have waited in the run queue."""
    nanoseconds = 0
    for file in Path("/proc/self/task").glob("*/schedstat"):
        with contextlib.suppress(OSError):  # the thread has ended
            nanoseconds += int(file.read_text().split()[1])
    return nanoseconds / 1e9
