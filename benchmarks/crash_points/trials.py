"""One trial: inject a fault into a short run in a child process, and resume it in another."""

import logging
import multiprocessing
import multiprocessing.connection
import os
import pickle
import threading
import uuid
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from benchmarks.crash_points.delayed_saves import DelayedSaveRuntime
from benchmarks.crash_points.injection import (
    CRASH_EXIT_CODE,
    CrashPoint,
    Operation,
    instrument_storage,
)
from benchmarks.crash_points.outcome import describe_outcome
from benchmarks.s3_server import BUCKET
from raytrainer import demo
from raytrainer.config import load_config
from raytrainer.driver.cluster import Cluster
from raytrainer.driver.run import run_driver
from raytrainer.errors import RaytrainerError
from raytrainer.observer import Observer
from raytrainer.records import RunResult
from raytrainer.runs import lease
from raytrainer.runs.checkpoints import Checkpoint, CheckpointStore
from raytrainer.storage import StoragePath
from raytrainer.training.job import Job
from raytrainer.training.worker import run_job

# `Process.start` also polls other threads' processes, and an exit code can be read only once.
_PROCESS_LOCK = threading.Lock()

RUN_NAME = "run"
PRELOADED_MODULES = [
    "benchmarks.crash_points.trials",
    "pandas",  # pyarrow imports it
    "s3fs",
    "torch._dynamo",
    "transformers.models.auto.feature_extraction_auto",
    "transformers.models.wav2vec2.feature_extraction_wav2vec2",
    "transformers.models.wavlm.modeling_wavlm",
]


@dataclass(frozen=True)
class Scenario:
    """A short run.

    Attributes:
        overrides: Config overrides.
        save_delay_steps: How many steps each save takes.
        uses_s3: Whether the run is stored in S3. The server must be running.
        earlier_crash: If set, the run first crashes after it writes a path that ends with this,
            so that the trial's crash interrupts a recovery.
    """

    overrides: dict[str, Any] = field(default_factory=dict)
    save_delay_steps: int = 0
    uses_s3: bool = False
    earlier_crash: str | None = None


_SLOW_STORAGE = {"train.epochs": 7, "train.batch_size": 6, "checkpoint.keep": 2}
SCENARIOS = {
    "every-step": Scenario({"checkpoint.every_steps": 1}),
    "slow-storage": Scenario(_SLOW_STORAGE, save_delay_steps=3),
    "recovery": Scenario(_SLOW_STORAGE, 3, earlier_crash="00000004/optimizer.safetensors"),
    "cross-validation": Scenario({"data.folds": 2, "train.max_steps": 2}),
    "s3": Scenario(_SLOW_STORAGE, save_delay_steps=3, uses_s3=True),
}


def write_inputs(directory: Path) -> None:
    """Write the corpus and the encoder that trials in `directory` use."""
    demo.write_corpus(directory, {"train": 2, "valid": 1, "test": 1}, clips_per_speaker=3)
    tiny_config = {"hidden_size": 16, "num_hidden_layers": 2, "conv_dim": [4] * 7, "layerdrop": 0.3}
    demo.write_encoder(directory / "encoder", **demo.SMALL_ENCODER_CONFIG | tiny_config)


class Trial:
    """A run of `scenario` on the inputs in `directory`, in a storage root of its own."""

    def __init__(self, scenario: Scenario, directory: Path) -> None:
        self._scenario, self._directory = scenario, directory
        self._id = uuid.uuid4().hex
        parent = f"s3://{BUCKET}" if scenario.uses_s3 else str(directory)
        self.storage = StoragePath(parent) / self._id

    def run_baseline(self) -> tuple[list[Operation], dict[str, Any]]:
        """Return the run's storage operations, and its outcome."""
        self._prepare_storage()
        return self._call_in_child(self._train_and_describe, None)

    def train_until_crash(self, crash_point: CrashPoint) -> None:
        self._prepare_storage()
        if self._call_in_child(self._train_and_describe, crash_point) is not None:
            raise AssertionError(f"The run did not reach {crash_point}.")

    def train_until_error(self) -> str | None:
        """Train, and return the message of the expected error that ended the run, if any."""
        return self._call_in_child(self._train_until_error)

    def resume_run(self) -> dict[str, Any]:
        """Finish the run and return its outcome. Fails if a committed checkpoint was lost."""
        return self._call_in_child(self._train_and_describe, None)[1]

    def _prepare_storage(self) -> None:
        if not self.storage.is_remote:
            os.mkdir(self.storage.url)
        if self._scenario.earlier_crash:
            assert self._call_in_child(self._train_until_earlier_crash) is None

    def _call_in_child(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Return `function(*arguments)`, or None if the process crashed as planned."""
        result_file = self._directory / f"{self._id}.pickle"
        process = multiprocessing.get_context("forkserver").Process(
            target=_save_result, args=(result_file, dict(os.environ), function, arguments)
        )
        with _PROCESS_LOCK:
            process.start()
        multiprocessing.connection.wait([process.sentinel])
        with _PROCESS_LOCK:
            process.join()
        if process.exitcode == CRASH_EXIT_CODE:
            return None
        if process.exitcode:
            raise AssertionError(f"The child process failed with exit code {process.exitcode}.")
        return pickle.loads(result_file.read_bytes())

    # The methods below run in a child process, and never undo their patches.

    def _train_and_describe(
        self, crash_point: CrashPoint | None
    ) -> tuple[list[Operation], dict[str, Any]]:
        operations = instrument_storage(self.storage.url, crash_point)
        self._train()
        return list(operations), describe_outcome(self.storage, RUN_NAME)

    def _train_until_error(self) -> str | None:
        try:
            self._train()
        except RaytrainerError as error:
            return str(error)
        return None

    def _train_until_earlier_crash(self) -> None:
        write_file = CheckpointStore.write_file

        def write_and_crash(store: CheckpointStore, path: str, data: Any) -> Any:
            entry = write_file(store, path, data)
            if path.endswith(str(self._scenario.earlier_crash)):
                os._exit(CRASH_EXIT_CODE)
            return entry

        CheckpointStore.write_file = write_and_crash  # type: ignore[assignment,method-assign]
        self._train()
        raise AssertionError(f"The run did not write {self._scenario.earlier_crash}.")

    def _train(self) -> None:
        torch.set_num_threads(1)
        logging.disable(logging.WARNING)
        # Heartbeats would make the sequence of operations depend on timing. They are the same
        # write as the lease's release, which remains. A lease that no one renews expires instantly.
        lease.HEARTBEAT_SECONDS, lease.MAX_MISSED_HEARTBEATS = 3600, 0
        self._log_commits()
        directory = self._directory
        values = {
            "name": RUN_NAME,
            "storage": self.storage.url,
            "data": {split: directory / f"{split}.csv" for split in ("train", "valid", "test")},
            "model": {"encoder": directory / "encoder"},
            "train": {"epochs": 2, "batch_size": 3, "fit_head": False, "precision": "fp32"},
            "checkpoint": {"metric": "loss"},
        }
        config = load_config(values, self._scenario.overrides)
        run_driver(config, lambda *_: nullcontext(Cluster(self._launch_job)), Observer())

    def _launch_job(self, job: Job) -> RunResult | None:
        committed_steps = self._get_commit_log(job.run_path).read_text().split()
        start_step = int(job.checkpoint.rpartition("-")[2])
        if start_step < max(map(int, committed_steps), default=0):
            raise AssertionError(f"Resuming from {start_step}; committed: {committed_steps}.")
        runtime = DelayedSaveRuntime(self._scenario.save_delay_steps)
        with runtime.patch_writer_wait():
            return run_job(job, runtime)

    def _log_commits(self) -> None:
        """Record the step of each resumable checkpoint once its commit has returned."""
        commit = CheckpointStore.commit

        def commit_and_log(store: CheckpointStore, checkpoint: Checkpoint, launch: int) -> None:
            commit(store, checkpoint, launch)
            if checkpoint.is_resumable:
                with self._get_commit_log(store.directory.parent).open("a") as log_file:
                    print(checkpoint.state["step"], file=log_file)

        CheckpointStore.commit = commit_and_log  # type: ignore[assignment,method-assign]

    def _get_commit_log(self, run_path: StoragePath) -> Path:
        path = self._directory / f"{self._id}-{run_path.name}.commits"
        path.touch()
        return path


def _save_result(
    result_file: Path,
    environment: dict[str, str],
    function: Callable[..., Any],
    arguments: tuple[Any, ...],
) -> None:
    os.environ.update(environment)  # the fork server may have started before the S3 server
    result_file.write_bytes(pickle.dumps(function(*arguments)))
    os._exit(0)  # interpreter shutdown takes longer than the run
