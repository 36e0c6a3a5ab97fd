"""Measures how commands behave when an S3 server returns errors.

transient:  run `check` (a corpus scan) and `predict` on a corpus in S3, while 5% of the requests
            get a 500 or a SlowDown, and compare the output with that of a fault-free run.
permanent:  return each permanent error to a run with short epochs, and measure the time from the
            first error until the process has exited. The run uses Ray only with --ray.
"""

import random
import subprocess
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from benchmarks.common import (
    RAYTRAINER_COMMAND,
    TRAIN_WITHOUT_RAY_COMMAND,
    create_parser,
    describe_environment,
    get_run_directory,
    measure_command,
    print_table,
    write_config,
)
from benchmarks.s3_proxy import S3_ERRORS, Fault, S3Proxy
from benchmarks.s3_server import BUCKET, run_s3_server, upload_corpus
from raytrainer import demo
from raytrainer.storage import run_files

ERROR_RATE = 0.05
TIMEOUT_SECONDS = 300
PERMANENT_CODES = [code for code, fault in S3_ERRORS.items() if not fault.is_transient]


class RandomFaultInjector:
    """Answers a share `ERROR_RATE` of the requests with a 500 or a SlowDown, and counts them."""

    def __init__(self) -> None:
        self.request_count = self.error_count = 0
        self._generator = random.Random(0)
        self._lock = threading.Lock()

    def __call__(self, method: str, path: str) -> Fault | None:
        with self._lock:
            self.request_count += 1
            if self._generator.random() >= ERROR_RATE:
                return None
            self.error_count += 1
            return S3_ERRORS[self._generator.choice(["InternalError", "SlowDown"])]


def write_training_config(directory: Path, name: str, **sections: object) -> Path:
    """Write a config for the small corpus and encoder in `directory`, updated with `sections`."""
    defaults = {
        "data": {split: directory / f"{split}.csv" for split in ("train", "valid")},
        "model": {"encoder": directory / "encoder"},
        "train": {"epochs": 1, "batch_size": 4},
        "scaling": {"workers": 1, "device": "cpu"},
    }
    return write_config(directory, name, **(defaults | sections))


def measure_transient_errors(
    directory: Path, proxy: S3Proxy, speaker_count: int
) -> Iterator[Sequence[object]]:
    """Yield a row for each command, on a corpus with 30 clips for each of `speaker_count`."""
    config_path = write_training_config(directory, "model")
    measure_command([*TRAIN_WITHOUT_RAY_COMMAND, config_path])
    demo.write_corpus(directory / "corpus", {"train": speaker_count}, clips_per_speaker=30)
    corpus = upload_corpus(directory / "corpus")
    scan_config_path = write_training_config(
        directory, "scan", data={"train": corpus / "train.csv"}
    )
    for arguments in (
        ["check", scan_config_path, "--json"],
        ["predict", get_run_directory(config_path), corpus / "audio", "--json"],
    ):
        injector = RandomFaultInjector()
        measurements = []
        for proxy.inject_fault in (injector, None):
            with tempfile.TemporaryDirectory() as cache_directory:  # no cached scan results
                command = [*RAYTRAINER_COMMAND, *arguments]
                measurements.append(measure_command(command, {"XDG_CACHE_HOME": cache_directory}))
        with_faults, fault_free = measurements
        yield (
            f"`{arguments[0]}` of {30 * speaker_count} clips",
            f"{injector.error_count} of {injector.request_count}",
            f"{with_faults.seconds:.1f}",
            f"{fault_free.seconds:.1f}",
            with_faults.stdout == fault_free.stdout,
        )


def measure_permanent_error(
    directory: Path, proxy: S3Proxy, fault: Fault, train_command: Sequence[str]
) -> Sequence[object]:
    """Answer every request after a run's first epoch with `fault`, and return the result row."""
    config_path = write_training_config(
        directory,
        fault.code.replace(".", "-"),
        storage=f"s3://{BUCKET}/runs",
        train={"epochs": 10_000, "batch_size": 4},
    )
    error_times: list[float] = []

    def fail_after_first_epoch(method: str, path: str) -> Fault | None:
        if error_times or (method == "PUT" and path.endswith(run_files.METRICS)):
            error_times.append(time.monotonic())
            return fault
        return None

    proxy.inject_fault = fail_after_first_epoch
    process = subprocess.run(
        [*train_command, config_path], capture_output=True, text=True, timeout=TIMEOUT_SECONDS
    )
    exit_time = time.monotonic()
    proxy.inject_fault = None
    if not error_times:
        raise SystemExit(f"The run ended before the first error:\n{process.stderr}")
    last_line = process.stderr.strip().splitlines()[-1]
    has_reason = fault.code in last_line and fault.message.rstrip(".") in last_line
    return fault.code, f"{exit_time - error_times[0]:.1f}", process.returncode, has_reason


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("benchmark", nargs="?", choices=["transient", "permanent"])
    parser.add_argument("--speakers", type=int, default=40, help="each has 30 clips")
    parser.add_argument("--codes", nargs="+", choices=PERMANENT_CODES, default=PERMANENT_CODES)
    parser.add_argument("--ray", action="store_true", help="train with `raytrainer train`")
    arguments = parser.parse_args()
    print(describe_environment())
    with tempfile.TemporaryDirectory() as directory_name, run_s3_server() as proxy:
        directory = Path(directory_name)
        demo.write_corpus(directory, {"train": 2, "valid": 1}, clips_per_speaker=6)
        demo.write_encoder(directory / "encoder", **demo.SMALL_ENCODER_CONFIG)
        if arguments.benchmark != "permanent":
            print_table(
                ["Command", "Failed requests", "Seconds", "Seconds without errors", "Same output"],
                measure_transient_errors(directory, proxy, arguments.speakers),
            )
        if arguments.benchmark != "transient":
            command = [*RAYTRAINER_COMMAND, "train"] if arguments.ray else TRAIN_WITHOUT_RAY_COMMAND
            print_table(
                ["Error", "Seconds until exit", "Exit status", "Last line has the server's reason"],
                (
                    measure_permanent_error(directory, proxy, S3_ERRORS[code], command)
                    for code in arguments.codes
                ),
            )


if __name__ == "__main__":
    main()
