"""A `raytrainer train` subprocess that checkpoints to S3, for the fault-injection benchmarks."""

import contextlib
import re
import subprocess
import time
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from benchmarks.common import RAYTRAINER_COMMAND
from benchmarks.s3_proxy import S3Proxy
from benchmarks.s3_server import BUCKET
from raytrainer.runs.checkpoints import COMMIT_FILE, CheckpointStore
from raytrainer.runs.record_io import read_history, read_result
from raytrainer.storage import StoragePath, run_files

STORAGE_URL = f"s3://{BUCKET}/faults"
PROGRESS_TIMEOUT_SECONDS = 240
EXIT_TIMEOUT_SECONDS = 600


class CheckpointId(NamedTuple):
    launch: int
    step: int


class RunOutputs(NamedTuple):
    """The outputs of a finished run that do not depend on timing or restarts."""

    checkpoint_hashes: dict[str, str]  # of the last checkpoint, by file name
    exported_weights: bytes
    epoch_metrics: list[dict[str, Any]]  # `epoch`, `step`, `train_loss` and `valid`


def read_run_outputs(run_path: StoragePath) -> RunOutputs:
    """Read the outputs of the finished run in `run_path`."""
    store = CheckpointStore(run_path)
    checkpoint = store.read_checkpoint(store.list_names()[0])
    metric_keys = ("epoch", "step", "train_loss", "valid")
    return RunOutputs(
        {name: entry["xxh3"] for name, entry in checkpoint.files.items()},
        (run_path / run_files.MODEL / "model.safetensors").read_bytes(),
        [
            {key: value for key, value in record.items() if key in metric_keys}
            for record in read_history(run_path)
        ],
    )


class TrainingProcess:
    """Starts training `config_path` as `run_name`, and observes its commits through `proxy`.

    The config must set `storage` to `STORAGE_URL`, and `checkpoint.every_steps`. Without that,
    training runs ahead of the commits, and some commits hold only weights and cannot be resumed.
    """

    def __init__(self, config_path: Path, run_name: str, proxy: S3Proxy) -> None:
        self.proxy = proxy
        self._command = [*RAYTRAINER_COMMAND, "train", config_path, f"name={run_name}"]
        self._run_path = StoragePath(STORAGE_URL) / run_name
        self._log_path = config_path.with_name(f"{run_name}.log")
        self._commit_key_pattern = re.compile(
            rf"{run_name}/{run_files.CHECKPOINTS}/launch-(\d+)/step-(\d+)/{re.escape(COMMIT_FILE)}"
        )
        self.start_driver()

    def start_driver(self) -> None:
        """Run the `train` command, which resumes if the run has a checkpoint."""
        with self._log_path.open("a") as log_file:
            self.driver = psutil.Popen(self._command, stdout=log_file, stderr=subprocess.STDOUT)

    def read_log(self) -> str:
        """Return the stdout and stderr of every driver that has been started."""
        return self._log_path.read_text()

    def get_latest_commit(self) -> CheckpointId:
        """Return the last commit that was sent to the S3 server, or (0, 0) if there is none."""
        for key in reversed(self.proxy.written_keys):
            if match := self._commit_key_pattern.search(key):
                return CheckpointId(int(match[1]), int(match[2]))
        return CheckpointId(0, 0)

    def read_committed_step(self) -> int:
        """Return the step of the latest checkpoint that the S3 server has stored."""
        latest_name = CheckpointStore(self._run_path).list_names()[0]
        return int(latest_name.rpartition("step-")[2])

    def read_resumed_step(self) -> int:
        """Return the step from which the log says that training last resumed."""
        return int(re.findall(r"Resuming from step (\d+)", self.read_log())[-1])

    def read_restart_count(self) -> int:
        """Return `restarts` from the finished run's result."""
        result = read_result(self._run_path)
        assert result is not None, self.read_log()
        return result["restarts"]

    def wait_for_checkpoint(self) -> None:
        """Block until a new checkpoint is committed at a step greater than 0."""
        previous_commit = self.get_latest_commit()
        deadline = time.monotonic() + PROGRESS_TIMEOUT_SECONDS
        while (commit := self.get_latest_commit()) == previous_commit or commit.step == 0:
            assert self.driver.poll() is None, f"The driver exited:\n{self.read_log()}"
            assert time.monotonic() < deadline, (
                f"No checkpoint within {PROGRESS_TIMEOUT_SECONDS} s:\n{self.read_log()}"
            )
            time.sleep(0.05)

    def wait_for_relaunch(self, failed_launch: int) -> float:
        """Block until a launch after `failed_launch` commits. Return the elapsed seconds."""
        start_time = time.monotonic()
        while self.get_latest_commit().launch <= failed_launch:
            self.wait_for_checkpoint()
        return time.monotonic() - start_time

    def wait_for_outputs(self) -> RunOutputs:
        """Block until the driver exits with code 0, and read the run's outputs."""
        assert self.driver.wait(EXIT_TIMEOUT_SECONDS) == 0, self.read_log()
        return read_run_outputs(self._run_path)

    def find_workers(self) -> list[psutil.Process]:
        """Return the Ray Train worker processes among the driver's descendants."""
        workers = []
        for process in self.driver.children(recursive=True):
            with contextlib.suppress(psutil.Error):
                command_line = process.cmdline()
                if command_line and "RayTrainWorker" in command_line[0]:
                    workers.append(process)
        return workers

    def kill_process_tree(self) -> None:
        with contextlib.suppress(psutil.Error):
            for process in [*self.driver.children(recursive=True), self.driver]:
                process.kill()
