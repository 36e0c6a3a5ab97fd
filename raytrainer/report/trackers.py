"""Experiment trackers: TensorBoard, MLflow and Weights & Biases.

A resumed run continues the same run in each tracker.
"""

import tempfile
import time
from abc import ABC, abstractmethod
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

from raytrainer.records import EpochRecord, RunResult
from raytrainer.runs import record_io
from raytrainer.storage import StoragePath, run_files

MetricsByStep = dict[int, dict[str, float]]

_LOGGED_EPOCH_KEYS = ("epoch", "train_loss", "lr", "head_lr", "audio_seconds_per_second")


class Tracker(ABC):
    """Logs one run's metrics.

    Args:
        run_path: The run directory.
        settings: The run's config by dotted key.
        run_id: Identifies the run in the tracker, across drivers.
        resume_step: The last step of the epochs that earlier drivers committed, or 0.
    """

    display_name: str

    def __init__(
        self, run_path: StoragePath, settings: dict[str, Any], run_id: str, resume_step: int
    ) -> None:
        self._run_path = run_path
        self._settings = settings
        self._run_id = run_id
        self._resume_step = resume_step
        fold = settings.get("data.fold")
        is_fold = fold is not None and run_path.name == run_files.format_fold_name(fold)
        self._run_name = f"{run_path.parent.name}/{run_path.name}" if is_fold else run_path.name
        self._last_logged_step: int | None = None

    def log_new_epochs(self, run_path: StoragePath, history: list[EpochRecord]) -> None:
        """Log the steps of `history` that are not logged yet, using `run_path` for file access."""
        for record in history:
            if self._last_logged_step is None:
                self._last_logged_step = self._read_last_logged_step(run_path)
            new_metrics = {
                step: metrics
                for step, metrics in _get_metrics_by_step(record).items()
                if step > self._last_logged_step
            }
            if new_metrics:
                self._log_metrics(run_path, new_metrics)
                self._last_logged_step = record["step"]

    def close(self, result: RunResult | None) -> None:
        """End the tracker's run with the test metrics of `result`, or as interrupted if None."""
        if result:
            self._end_run(_select_scalars(result.get("test", {}), "test/"), is_finished=True)
        elif self._last_logged_step is not None:
            self._end_run({}, is_finished=False)

    @abstractmethod
    def _read_last_logged_step(self, run_path: StoragePath) -> int:
        """Return the last step that earlier drivers logged."""

    @abstractmethod
    def _log_metrics(self, run_path: StoragePath, metrics_by_step: MetricsByStep) -> None: ...

    @abstractmethod
    def _end_run(self, test_metrics: dict[str, float], is_finished: bool) -> None: ...


class _TensorBoardTracker(Tracker):
    """Writes one event file per epoch, because S3 objects cannot be appended to."""

    display_name = "TensorBoard"
    _FILE_PREFIX = "events.out.tfevents.step-"

    def _read_last_logged_step(self, run_path: StoragePath) -> int:
        file_names = (run_path / run_files.TENSORBOARD).list_directory()
        steps = (name.removeprefix(self._FILE_PREFIX) for name in file_names)
        return max((int(step) for step in steps if step.isdecimal()), default=0)

    def _log_metrics(
        self, run_path: StoragePath, metrics_by_step: MetricsByStep, file_suffix: str = ""
    ) -> None:
        from tensorboardX.event_file_writer import EventsWriter
        from tensorboardX.proto.event_pb2 import Event

        with tempfile.TemporaryDirectory() as directory:
            writer = EventsWriter(f"{directory}/events")
            for step, metrics in metrics_by_step.items():
                values = [{"tag": tag, "simple_value": value} for tag, value in metrics.items()]
                writer.write_event(
                    Event(wall_time=time.time(), step=step, summary={"value": values})
                )
            writer.close()
            content = next(Path(directory).iterdir()).read_bytes()
        file_name = f"{self._FILE_PREFIX}{max(metrics_by_step):010d}{file_suffix}"
        (run_path / run_files.TENSORBOARD / file_name).write_bytes(content)

    def _end_run(self, test_metrics: dict[str, float], is_finished: bool) -> None:
        if test_metrics:
            self._log_metrics(self._run_path, {self._last_logged_step or 0: test_metrics}, ".test")


class _MLflowTracker(Tracker):
    display_name = "MLflow"

    @cached_property
    def _session(self) -> tuple[Any, str]:
        """A client and the MLflow run ID. A client does not affect the caller's active run."""
        import mlflow

        client = mlflow.MlflowClient()
        experiment_name = self._settings["tracking.mlflow"]
        if experiment := client.get_experiment_by_name(experiment_name):
            experiment_id = experiment.experiment_id
        else:
            experiment_id = client.create_experiment(experiment_name)

        filter_string = f"tags.raytrainer_id = '{self._run_id}'"
        if existing_runs := client.search_runs([experiment_id], filter_string):
            mlflow_run_id = existing_runs[0].info.run_id
            client.update_run(mlflow_run_id, "RUNNING")
            return client, mlflow_run_id

        run = client.create_run(
            experiment_id, tags={"raytrainer_id": self._run_id}, run_name=self._run_name
        )
        params = [
            mlflow.entities.Param(key, str(value)[:500])
            for key, value in self._settings.items()
            # These keys contain labels, which may not be valid in an MLflow parameter name.
            if not key.startswith(("data.label_map.", "data.split_map.", "train.class_weights."))
        ]
        client.log_batch(run.info.run_id, params=params)
        return client, run.info.run_id

    def _read_last_logged_step(self, run_path: StoragePath) -> int:
        client, mlflow_run_id = self._session
        epoch_metrics = client.get_metric_history(mlflow_run_id, "epoch")
        return max((metric.step for metric in epoch_metrics), default=0)

    def _log_metrics(self, run_path: StoragePath, metrics_by_step: MetricsByStep) -> None:
        from mlflow.entities import Metric

        client, mlflow_run_id = self._session
        timestamp_ms = round(time.time() * 1000)
        batch = [
            Metric(name, value, timestamp_ms, step)
            for step, metrics in metrics_by_step.items()
            for name, value in metrics.items()
        ]
        client.log_batch(mlflow_run_id, batch)

    def _end_run(self, test_metrics: dict[str, float], is_finished: bool) -> None:
        self._log_metrics(self._run_path, {self._last_logged_step or 0: test_metrics})
        client, mlflow_run_id = self._session
        client.set_terminated(mlflow_run_id, "FINISHED" if is_finished else "KILLED")


class _WandbTracker(Tracker):
    display_name = "Weights & Biases"

    @cached_property
    def _wandb_run(self) -> Any:
        import wandb

        return wandb.init(
            project=self._settings["tracking.wandb"],
            name=self._run_name,
            id=self._run_id,
            resume="allow",
            reinit="create_new",
            config=self._settings,
            allow_val_change=True,
            settings=wandb.Settings(silent=True, console="off"),
        )

    def _read_last_logged_step(self, run_path: StoragePath) -> int:
        # In offline mode there is no server to query. `wandb sync` merges runs with the same ID.
        return self._resume_step if self._wandb_run.offline else self._wandb_run.step - 1

    def _log_metrics(self, run_path: StoragePath, metrics_by_step: MetricsByStep) -> None:
        for step, metrics in metrics_by_step.items():
            self._wandb_run.log(metrics, step=step, commit=True)

    def _end_run(self, test_metrics: dict[str, float], is_finished: bool) -> None:
        self._wandb_run.summary.update(test_metrics)
        self._wandb_run.finish(0 if is_finished else 1)


_TRACKER_CLASSES: dict[str, type[Tracker]] = {
    "tracking.tensorboard": _TensorBoardTracker,
    "tracking.mlflow": _MLflowTracker,
    "tracking.wandb": _WandbTracker,
}


def create_trackers(
    run_path: StoragePath, settings: dict[str, Any], history: list[EpochRecord]
) -> list[Tracker]:
    """Return the trackers that `settings` enables, for the run in `run_path` after `history`."""
    metadata = record_io.read_metadata(run_path)
    assert metadata is not None  # the driver writes it before it opens reporting
    resume_step = history[-1]["step"] if history else 0
    return [
        tracker_class(run_path, settings, metadata["id"], resume_step)
        for key, tracker_class in _TRACKER_CLASSES.items()
        if settings[key]
    ]


def _get_metrics_by_step(record: EpochRecord) -> MetricsByStep:
    metrics_by_step = {int(step): {"loss": loss} for step, loss in record.get("losses", ())}
    fields = dict(record)
    epoch_metrics = _select_scalars({key: fields[key] for key in _LOGGED_EPOCH_KEYS})
    epoch_metrics |= _select_scalars(record["valid"], "valid/")
    metrics_by_step.setdefault(record["step"], {}).update(epoch_metrics)
    return metrics_by_step


def _select_scalars(values: Mapping[str, Any], key_prefix: str = "") -> dict[str, float]:
    """Return the numbers in `values`, except the clip count, with `key_prefix` on their keys."""
    return {
        key_prefix + key: value
        for key, value in values.items()
        if isinstance(value, int | float) and key != "clips"
    }
