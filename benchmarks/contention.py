"""Measures how much CPU training slows down when one busy-looping process runs on each core.

python -m benchmarks.contention --data DIRECTORY   (which contains emodb/)
"""

import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from benchmarks.common import create_parser, describe_environment, print_table, resolve_path
from benchmarks.workloads import EMODB_MANIFEST, Workload, run_workload, write_workload

WORKLOADS = {
    "A small WavLM, 20 batches": Workload(EMODB_MANIFEST, batch_count=20, model_size="small"),
    "WavLM-base, 2 batches": Workload(EMODB_MANIFEST, batch_count=2),
}


class TrainingTimes(NamedTuple):
    epoch_seconds: float  # the mean over all epochs but the first
    command_seconds: float


@contextlib.contextmanager
def run_busy_processes(process_count: int) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for _ in range(process_count):
            process = stack.enter_context(subprocess.Popen([sys.executable, "-c", "while 1: pass"]))
            stack.callback(process.kill)
        yield


def time_training(config_path: Path, busy_process_count: int) -> TrainingTimes:
    """Train `config_path` while `busy_process_count` other processes compete for the CPU."""
    with run_busy_processes(busy_process_count):
        history, command_seconds = run_workload(config_path)
    epoch_seconds = statistics.fmean(record["train_seconds"] for record in history[1:])
    return TrainingTimes(epoch_seconds, command_seconds)


def format_slowdown(idle_seconds: float, busy_seconds: float) -> str:
    return f"{idle_seconds:.1f}, {busy_seconds:.1f} ({busy_seconds / idle_seconds:.1f}x)"


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("--data", type=resolve_path, required=True)
    data_directory = parser.parse_args().data
    print(describe_environment(), flush=True)
    rows = []
    with tempfile.TemporaryDirectory() as directory:
        for name, workload in WORKLOADS.items():
            config_path = write_workload(workload, data_directory, Path(directory))
            idle = time_training(config_path, busy_process_count=0)
            busy = time_training(config_path, busy_process_count=os.cpu_count() or 1)
            epoch_slowdown = format_slowdown(idle.epoch_seconds, busy.epoch_seconds)
            command_slowdown = format_slowdown(idle.command_seconds, busy.command_seconds)
            rows.append((name, epoch_slowdown, command_slowdown))
    print_table(["Workload", "Epoch: idle, busy seconds", "Command: idle, busy seconds"], rows)


if __name__ == "__main__":
    main()
