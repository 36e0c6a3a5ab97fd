"""The training loop.

A step never synchronizes with the GPU, and makes one host all-reduce. That carries the next step's
loss weight, the previous step's loss, and rank 0's control flags, which depend on clocks and
signals.
"""

import contextlib
import logging
import math
import resource
import sys
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch

from raytrainer.models.packed_model import PackedModel
from raytrainer.observer import StepProgress
from raytrainer.ops.transfer import AsyncHostCopy
from raytrainer.records import EpochRecord, Scores
from raytrainer.runs.checkpoints import (
    OPTIMIZER_FILE,
    Checkpoint,
    CheckpointStore,
)
from raytrainer.runs.state import EpochSums, TrainingState, get_validation_error
from raytrainer.training.checkpoint_scheduler import CheckpointScheduler
from raytrainer.training.data_loader import DataLoader, Microbatch
from raytrainer.training.job import Job, get_selection_metric
from raytrainer.training.optimizer import Optimizer, make_non_finite_error
from raytrainer.training.runtime import Runtime
from raytrainer.training.schedule import compute_learning_rates
from raytrainer.training.train_step import GradientAccumulator

log = logging.getLogger(__name__)

_LOSS_CURVE_POINTS = 200  # per run, in addition to one at the end of each epoch


class _PendingStepMetrics(NamedTuple):
    """A step that is queued on the device, and whose metrics have not been read."""

    step: int
    values: AsyncHostCopy  # [4]: this rank's loss, and then the result of `Optimizer.step`
    total_weight: float
    local_seconds: float


class TrainingLoop:
    """Trains `model` from `checkpoint` up to `total_steps`, validates it and saves checkpoints."""

    def __init__(
        self,
        job: Job,
        runtime: Runtime,
        model: PackedModel,
        checkpoint: Checkpoint,
        steps_per_epoch: int,
        total_steps: int,
    ) -> None:
        self._job, self._config, self._runtime, self._model = job, job.config, runtime, model
        self._steps_per_epoch, self._total_steps = steps_per_epoch, total_steps
        self._metric = get_selection_metric(job.config)
        self._state = TrainingState.from_json(checkpoint.state)
        if job.restart_count or job.is_relaunch:
            self._state.epoch.resumed_at = [*self._state.epoch.resumed_at, self._state.step]
        self._optimizer = Optimizer(model, job.config.train, self._state)
        store = CheckpointStore(job.run_path, runtime.share_per_node)
        self._optimizer.load_state_dict(store.load_tensors(checkpoint, OPTIMIZER_FILE))
        self._checkpoints = CheckpointScheduler(
            job, runtime, model, self._optimizer, self._state, checkpoint
        )
        self._pending: list[_PendingStepMetrics] = []
        self._last_step_time = time.monotonic()

    @contextlib.contextmanager
    def count_as_training_time(self) -> Iterator[None]:
        """Add the time spent in this context to the current epoch's `train_seconds`."""
        start_time = time.monotonic()
        yield
        self._state.epoch.seconds += time.monotonic() - start_time

    def run(
        self, loader: DataLoader, accumulator: GradientAccumulator, validate: Callable[[], Scores]
    ) -> TrainingState | None:
        """Return the final state once it is committed, or None after a request to stop."""
        state, should_stop = self._state, 0.0
        steps = loader.iterate_steps(state.step, self._total_steps)
        self._last_step_time = time.monotonic()
        try:
            microbatches = self._get_next_step(steps)
            (total_weight,) = self._all_reduce([_sum_weights(microbatches)])
            while (
                state.step < self._total_steps and not should_stop and not self._should_stop_early()
            ):
                self._train_step(accumulator, microbatches, total_weight)
                microbatches = self._get_next_step(steps)
                # A GPU's latest step stays pending, so that the GPU always has work queued.
                keep_latest_pending = self._model.ops.is_launch_bound and not self._is_epoch_end
                total_weight, should_save, should_stop = self._all_reduce(
                    [_sum_weights(microbatches), *self._get_control_flags()], keep_latest_pending
                )
                if self._is_epoch_end:
                    self._end_epoch(validate())
                elif should_save or should_stop:
                    if keep_latest_pending:
                        self._all_reduce([])
                    self._checkpoints.save()
            if self._checkpoints.has_unsaved_epoch:
                self._checkpoints.save(state.history[-1]["valid"])
        finally:
            self._checkpoints.wait_until_committed()
        return None if should_stop else state

    def _get_next_step(self, steps: Iterator[list[Microbatch]]) -> list[Microbatch]:
        start_time = time.monotonic()
        microbatches = next(steps, [])
        self._state.epoch.data_wait_seconds += time.monotonic() - start_time
        return microbatches

    def _train_step(
        self, accumulator: GradientAccumulator, microbatches: list[Microbatch], total_weight: float
    ) -> None:
        state = self._state
        loss_factor = self._optimizer.loss_scale / total_weight
        local_loss = accumulator.accumulate(state.step, microbatches, loss_factor)
        self._checkpoints.wait_until_copied()
        step_status = self._optimizer.step(*self._get_learning_rates(state.step))
        state.step, state.head_is_new = state.step + 1, False
        values = AsyncHostCopy(torch.cat([local_loss[None], step_status]))
        local_seconds = sum(microbatch.seconds for microbatch in microbatches)
        self._pending.append(_PendingStepMetrics(state.step, values, total_weight, local_seconds))

    def _all_reduce(self, values: list[float], keep_latest_pending: bool = False) -> list[float]:
        """Sum `values` over ranks. The same collective sums and records the pending metrics."""
        flush_count = len(self._pending) - keep_latest_pending
        flushed, self._pending = self._pending[:flush_count], self._pending[flush_count:]
        local_sums, step_statuses = [], []
        for metrics in flushed:
            local_loss, *step_status = metrics.values.read().tolist()
            local_sums.append((local_loss, metrics.local_seconds))
            step_statuses.append(step_status)
        sums = self._runtime.all_reduce_sum([*values, *np.ravel(local_sums)])
        step_sums = sums[len(values) :].reshape(-1, 2).tolist()
        for metrics, status, (loss, seconds) in zip(flushed, step_statuses, step_sums, strict=True):
            self._optimizer.record_step(*status)
            overflowed = status[0]
            self._record_step(metrics, None if overflowed else loss, seconds)
        return sums[: len(values)].tolist()

    def _record_step(
        self, metrics: _PendingStepMetrics, loss: float | None, audio_seconds: float
    ) -> None:
        """Add a step to the epoch's sums. `loss` is None if the step was skipped."""
        step, sums, now = metrics.step, self._state.epoch, time.monotonic()
        if loss is not None:
            sums.loss += loss
            sums.weight += metrics.total_weight
        ends_epoch = step == self._state.step and self._is_epoch_end
        if step % math.ceil(self._total_steps / _LOSS_CURVE_POINTS) == 0 or ends_epoch:
            sums.marks = [*sums.marks, [step, sums.loss, sums.weight]]
        sums.audio_seconds += audio_seconds
        sums.seconds += now - self._last_step_time
        self._last_step_time = now
        if self._runtime.rank == 0:
            progress = StepProgress(
                step=step,
                total_steps=self._total_steps,
                epoch=self._epoch,
                loss=math.nan if sums.mean_loss is None else sums.mean_loss,
                audio_seconds_per_second=sums.throughput,
                fold=self._config.data.fold,
            )
            self._runtime.observer.on_step_end(progress)

    def _get_control_flags(self) -> tuple[bool, bool]:
        """Return whether to save and whether to stop. Only rank 0 sets them."""
        if self._runtime.rank > 0:
            return False, False
        return self._checkpoints.is_save_due(), self._runtime.is_stop_requested()

    @property
    def _epoch(self) -> int:
        return math.ceil(self._state.step / self._steps_per_epoch)

    @property
    def _is_epoch_end(self) -> bool:
        step = self._state.step
        return step % self._steps_per_epoch == 0 or step == self._total_steps

    def _get_learning_rates(self, step: int) -> tuple[float, float]:
        finished_epochs = self._state.history[: step // self._steps_per_epoch]
        errors = [get_validation_error(record["valid"], self._metric) for record in finished_epochs]
        return compute_learning_rates(self._config.train, step, self._total_steps, errors)

    def _should_stop_early(self) -> bool:
        patience, state = self._config.train.patience, self._state
        if (
            not patience
            or state.step % self._steps_per_epoch
            or state.count_epochs_without_improvement(self._metric) < patience
        ):
            return False
        if self._runtime.rank == 0:
            log.info(
                "Stopping early: validation %s has not improved for %d epochs.",
                self._metric,
                patience,
            )
        return True

    def _end_epoch(self, valid_scores: Scores) -> None:
        state = self._state
        if not math.isfinite(valid_scores["loss"]):
            raise make_non_finite_error(
                f"The validation loss after step {state.step} is not finite"
            )
        if state.skipped_steps == state.step == self._total_steps:
            raise make_non_finite_error("No step had a finite gradient")
        record = self._make_epoch_record(valid_scores)
        name = self._checkpoints.checkpoint_name
        state.add_epoch(record, name, self._metric, self._config.checkpoint.keep)
        if state.step % self._steps_per_epoch == 0:
            state.epoch = EpochSums()
        if self._runtime.rank == 0:
            self._runtime.observer.on_validation_end(record)
        self._last_step_time = time.monotonic()  # validation is not training time, but saving is
        self._checkpoints.on_epoch_end()

    def _make_epoch_record(self, valid_scores: Scores) -> EpochRecord:
        state, sums, runtime = self._state, self._state.epoch, self._runtime
        encoder_lr, head_lr = self._get_learning_rates(state.step - 1)
        record: EpochRecord = {
            "epoch": self._epoch,
            "step": state.step,
            "train_loss": sums.mean_loss,
            "lr": encoder_lr,
            "head_lr": head_lr,
            "skipped_steps": state.skipped_steps,
            "audio_seconds_per_second": sums.throughput,
            "train_seconds": sums.seconds,
            "data_wait_seconds": sums.data_wait_seconds,
            "checkpoint_pause_seconds": sums.checkpoint_pause_seconds,
            "peak_memory_bytes": max(runtime.all_gather(get_peak_memory(runtime.device))),
            "workers": runtime.world_size,
            "kernels": self._model.ops.name,
            "restarts": self._job.restart_count,
            "resumed_at": sums.resumed_at,
            "losses": sums.compute_loss_curve(),
            "valid": {
                key: value for key, value in valid_scores.items() if isinstance(value, int | float)
            },
        }
        if self._config.data.fold:
            record["fold"] = self._config.data.fold
        return record


def _sum_weights(microbatches: list[Microbatch]) -> float:
    return sum(microbatch.weight for microbatch in microbatches)


def get_peak_memory(device: torch.device) -> int:
    """Return this process's peak memory on `device`, in bytes."""
    if device.type == "cuda":
        return torch.cuda.max_memory_reserved(device)  # graphs keep memory that counts as free
    unit_bytes = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit_bytes
