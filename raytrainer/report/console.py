"""Progress on standard error: live progress bars in a terminal, periodic lines otherwise."""

import logging
import math
import threading
import time
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskID, TextColumn, TimeRemainingColumn

from raytrainer.observer import Observer, StepProgress
from raytrainer.records import EpochRecord
from raytrainer.report.summaries import format_metrics

_LOG_INTERVAL_SECONDS = 30  # between progress lines, if standard error is not a terminal


def _filter_connection_errors(record: logging.LogRecord) -> bool:
    """Drop the traceback that the S3 client logs for each request that it retries in an outage."""
    return not (record.exc_info and isinstance(record.exc_info[1], ConnectionError))


class ConsoleObserver(logging.Handler, Observer):
    """Shows progress. As a context manager, it also handles the `raytrainer` logger's records."""

    def __init__(self) -> None:
        super().__init__(logging.INFO)
        self._console = Console(
            stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True
        )
        self._progress = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(bar_width=20),
            TextColumn("{task.fields[status]}", markup=False),
            TimeRemainingColumn(compact=True),
            console=self._console,
            transient=True,
            refresh_per_second=4,
            speed_estimate_period=600,
            redirect_stdout=False,
            disable=not self._console.is_interactive,
        )
        # By phase. Each phase has a progress bar, and each fold's training is a separate phase.
        self._task_ids: dict[str, TaskID] = {}
        self._last_log_times: dict[str, float] = {}
        self._progress_lock = threading.RLock()
        self._logger = logging.getLogger("raytrainer")

    def __enter__(self) -> Self:
        self._previous_level = self._logger.level
        self._previous_propagate = self._logger.propagate
        self._logger.addHandler(self)
        self._logger.setLevel(logging.INFO)
        self._logger.propagate = False
        logging.getLogger("asyncio").addFilter(_filter_connection_errors)
        return self

    def __exit__(self, *_: object) -> None:
        self.clear_progress()
        logging.getLogger("asyncio").removeFilter(_filter_connection_errors)
        self._logger.removeHandler(self)
        self._logger.setLevel(self._previous_level)
        self._logger.propagate = self._previous_propagate

    def clear_progress(self, *phases: str) -> None:
        """Remove the progress bars of `phases`, or all of them if no phase is given."""
        with self._progress_lock:
            for phase in phases or list(self._task_ids):
                if phase in self._task_ids:
                    self._progress.remove_task(self._task_ids.pop(phase))
            if not self._task_ids and not self._progress.disable:
                self._progress.stop()

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno >= logging.WARNING:
            self._console.print(f"Warning: {record.getMessage()}", style="yellow")
        else:
            self._console.print(record.getMessage())

    def on_probe_progress(self, file_count: int, total: int) -> None:
        status = f"{file_count:,}/{total:,} files"
        self._update_progress("probe", "Validating audio", file_count, total, status)

    def on_inference_progress(self, audio_seconds: float, total: float) -> None:
        status = f"{audio_seconds:,.0f}/{total:,.0f} s"
        self._update_progress("inference", "Predicting", audio_seconds, total, status)

    def on_batch_inference_progress(self, clip_count: int, total: int) -> None:
        status = f"{clip_count:,}/{total:,}"
        self._update_progress("batch_inference", "Predicting", clip_count, total, status)

    def on_head_init_progress(self, batch_count: int, total: int) -> None:
        status = f"{batch_count}/{total} batches"
        self._update_progress("head_init", "Fitting the head", batch_count, total, status)

    def on_step_end(self, progress: StepProgress) -> None:
        status = (
            f"step {progress.step}/{progress.total_steps}  loss {progress.loss:.3f}  "
            f"{progress.audio_seconds_per_second:.1f} audio s/s"
        )
        self._update_progress(
            _get_training_phase(progress.fold),
            _format_epoch(progress.fold, progress.epoch),
            progress.step,
            progress.total_steps,
            status,
            log_first_update=True,  # a log should show immediately that training has started
        )

    def on_validation_end(self, record: EpochRecord) -> None:
        fold, skipped_steps = record.get("fold"), record["skipped_steps"]
        loss = "none" if record["train_loss"] is None else f"{record['train_loss']:.3f}"
        skipped_text = f", {skipped_steps} steps skipped so far" if skipped_steps else ""
        self._console.print(
            f"{_format_epoch(fold, record['epoch'])}: loss {loss}, "
            f"{record['audio_seconds_per_second']:.1f} audio s/s{skipped_text}"
            f" | valid {format_metrics(record['valid'])}"
        )
        self._last_log_times[_get_training_phase(fold)] = time.monotonic()

    def _update_progress(
        self,
        phase: str,
        description: str,
        completed: float,
        total: float,
        status: str,
        log_first_update: bool = False,
    ) -> None:
        """Create or update the progress bar of `phase`. Remove it once `completed` is `total`."""
        with self._progress_lock:
            if completed >= total:
                self.clear_progress(phase)
                return
            if phase not in self._task_ids:
                self._task_ids[phase] = self._progress.add_task(
                    description, total=total, completed=int(completed), status=""
                )
                self._progress.start()
                self._last_log_times[phase] = -math.inf if log_first_update else time.monotonic()
            task_id = self._task_ids[phase]
            self._progress.update(
                task_id, description=description, completed=completed, status=status
            )
            seconds_since_log = time.monotonic() - self._last_log_times[phase]
            if self._progress.disable and seconds_since_log > _LOG_INTERVAL_SECONDS:
                self._print_progress_line(task_id)
                self._last_log_times[phase] = time.monotonic()

    def _print_progress_line(self, task_id: TaskID) -> None:
        task = next(task for task in self._progress.tasks if task.id == task_id)
        line = f"{task.description}  {task.fields['status']}"
        if remaining_seconds := task.time_remaining:
            line += f"  {remaining_seconds / 60:.1f} min left"
        self._console.print(line)


def _get_training_phase(fold: int | None) -> str:
    return f"train {fold}"


def _format_epoch(fold: int | None, epoch: int) -> str:
    return f"Fold {fold}, epoch {epoch}" if fold else f"Epoch {epoch}"
