"""The lease that decides which driver may write to a run.

Each launch creates the next numbered file in `launches/`, and the highest number owns the run.
The number is a fencing token: a writer first checks that no higher number exists, so an expired
lease cannot lead to two writers.
"""

import contextlib
import itertools
import json
import logging
import os
import re
import socket
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Self, Unpack

import psutil

from raytrainer.errors import InputError, Interrupted, StorageError, TrainingError
from raytrainer.records import LaunchRecord
from raytrainer.storage import StoragePath, run_files
from raytrainer.storage.s3_errors import S3Error

log = logging.getLogger(__name__)

HEARTBEAT_SECONDS = 2.0
MAX_MISSED_HEARTBEATS = 5
_POLLS_PER_HEARTBEAT = 4


def get_launch_file(run_path: StoragePath, launch: int) -> StoragePath:
    return run_path / run_files.LAUNCHES / f"{launch:04d}.json"


def get_latest_launch(run_path: StoragePath) -> int:
    """Return the highest launch number in `run_path`, or 0 if there is none."""
    names = (run_path / run_files.LAUNCHES).list_directory()
    matches = (re.fullmatch(r"(\d+)\.json", name) for name in names)
    return max((int(match[1]) for match in matches if match), default=0)


def has_launch_record(run_path: StoragePath) -> bool:
    """Whether a raytrainer driver has ever taken the lease of `run_path`."""
    launches = range(1, min(get_latest_launch(run_path), 2) + 1)  # one may be corrupt
    records = (get_launch_file(run_path, launch).read_json() for launch in launches)
    return any(isinstance(r, dict) and r.keys() >= {"driver", "machine", "pid"} for r in records)


def confirm_ownership(run_path: StoragePath, launch: int) -> None:
    """Raise `TrainingError` if a launch after `launch` has taken the lease."""
    if get_launch_file(run_path, launch + 1).stat():
        raise TrainingError(f"Another driver has taken over {run_path}, so this one stops.")


class Lease:
    """Acquires the lease of `run_path`, and renews it with heartbeats until the context exits."""

    def __init__(self, run_path: StoragePath) -> None:
        self._run_path = run_path
        self.launch = get_latest_launch(run_path)
        previous = self._wait_until_released() if self.launch else LaunchRecord()
        self.restart_count = previous.get("restarts", 0)
        self._record = LaunchRecord(
            host=socket.gethostname(),
            driver=uuid.uuid4().hex,
            machine=_get_pid_namespace_id(),
            pid=os.getpid(),
        )
        self._permanent_error: S3Error | None = None
        self._request_stop: Callable[[], None] = lambda: None
        self._lock = threading.Lock()
        self._closed = threading.Event()
        self.start_next_launch()
        self._heartbeat_thread = threading.Thread(
            target=self._send_heartbeats, name="raytrainer-lease", daemon=True
        )
        self._heartbeat_thread.start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._closed.set()
        self._heartbeat_thread.join()
        self._write_record(released=True)

    def start_next_launch(self) -> None:
        """Take the next launch number, which also fences off the previous launch's workers."""
        with self._lock:
            file = get_launch_file(self._run_path, self.launch + 1)
            if not file.create_exclusive(self._serialize_record()):
                raise InputError(f"Another driver has just started on {self._run_path}.")
            self.launch += 1

    def enable_retries(self) -> StoragePath:
        """Retry during storage outages from now on. Returns the run's path with that setting."""
        self._run_path = StoragePath(self._run_path.url, retry_on_outage=True)
        return self._run_path

    @contextlib.contextmanager
    def stop_on_permanent_error(self, request_stop: Callable[[], None]) -> Iterator[None]:
        """Call `request_stop` if S3 rejects a heartbeat, and raise that error once training stops.

        Otherwise the run would train until its next checkpoint, which could not be saved either.
        """
        self._request_stop = request_stop
        try:
            yield
        except Interrupted:
            if self._permanent_error:
                raise self._permanent_error from None
            raise

    def record_restart(self) -> None:
        self.restart_count += 1
        self._write_record()

    def _serialize_record(self, **fields: Unpack[LaunchRecord]) -> bytes:
        return json.dumps({**self._record, "restarts": self.restart_count, **fields}).encode()

    def _write_record(self, **fields: Unpack[LaunchRecord]) -> None:
        """Best effort, and without waiting for an outage to end."""
        with self._lock:
            file = get_launch_file(StoragePath(self._run_path.url), self.launch)
            try:
                file.write_bytes(self._serialize_record(**fields))
            except StorageError as error:
                if isinstance(error, S3Error) and not error.is_transient:
                    self._permanent_error = error
                    self._request_stop()

    def _send_heartbeats(self) -> None:
        counter = itertools.count(1)
        while not self._closed.wait(HEARTBEAT_SECONDS):
            self._write_record(beat=next(counter))

    def _wait_until_released(self) -> LaunchRecord:
        """Return the last owner's record once its lease is released or expired.

        Clocks are never compared: an owner on another machine is alive if its file changes.
        """
        file = get_launch_file(self._run_path, self.launch)
        owner: LaunchRecord = file.read_json() or LaunchRecord()
        if owner.get("released"):
            return owner
        if owner.get("machine") == _get_pid_namespace_id() and not _is_running(owner["pid"]):
            return owner
        log.info("Checking whether the last driver of this run is still alive.")
        for _ in range(MAX_MISSED_HEARTBEATS * _POLLS_PER_HEARTBEAT):
            time.sleep(HEARTBEAT_SECONDS / _POLLS_PER_HEARTBEAT)
            current: LaunchRecord = file.read_json() or LaunchRecord()
            if current.get("released"):
                return current
            if current != owner:
                raise InputError(
                    f"{self._run_path} is being trained by another driver (process "
                    f"{current.get('pid')} on {current.get('host')}). Wait for it, stop it, or set "
                    "a new `name`."
                )
        return owner


def _get_pid_namespace_id() -> str:
    """Return an id that changes with a reboot, and differs between machines and containers."""
    try:
        boot_id = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot_id} {os.readlink('/proc/self/ns/pid')}"
    except OSError:
        return f"{socket.gethostname()} {psutil.boot_time()}"


def _is_running(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.Error as error:
        return not isinstance(error, psutil.NoSuchProcess)
