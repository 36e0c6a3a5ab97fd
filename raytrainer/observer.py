"""The interface through which lower layers report progress. Log messages go through `logging`."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

from raytrainer.records import EpochRecord, RunResult
from raytrainer.storage import StoragePath


class StepProgress(NamedTuple):
    step: int
    total_steps: int
    epoch: int
    loss: float  # the mean over the epoch so far
    audio_seconds_per_second: float
    fold: int | None


class Observer:
    """Ignores every event. A subclass overrides the events that it handles."""

    def on_probe_progress(self, file_count: int, total: int) -> None:
        """`file_count` of `total` audio files have been decoded and validated."""

    def on_inference_progress(self, audio_seconds: float, total: float) -> None:
        """This process has run the model on `audio_seconds` of `total` seconds."""

    def on_batch_inference_progress(self, clip_count: int, total: int) -> None:
        """Ray workers have returned predictions for `clip_count` of `total` clips."""

    def on_head_init_progress(self, batch_count: int, total: int) -> None:
        """`batch_count` of `total` batches have been encoded for the linear probe."""

    def on_step_end(self, progress: StepProgress) -> None:
        """An optimizer step has finished."""

    def on_validation_end(self, record: EpochRecord) -> None:
        """An epoch has been validated. Its checkpoint is not committed yet."""

    def track_run(
        self, run_path: StoragePath, settings: dict[str, Any]
    ) -> AbstractContextManager[Callable[[RunResult], None]]:
        """Open reporting for the run in `run_path`, whose config as nested dicts is `settings`.

        The context lasts while this driver writes to the run. It yields a callback that takes the
        run's result, or a cross-validation's partial result.
        """
        return nullcontext(lambda result: None)
