"""Decides when to save a checkpoint, and starts the save.

Training waits for storage only with `checkpoint.every_steps`, on a stop and at the end. Otherwise a
checkpoint that is due during a save is postponed until that save is committed.
"""

import time

from raytrainer.models.packed_model import PackedModel
from raytrainer.records import Scores
from raytrainer.runs.checkpoint_writer import CheckpointWriter
from raytrainer.runs.checkpoints import (
    OPTIMIZER_FILE,
    WEIGHTS_FILE,
    Checkpoint,
    CheckpointStore,
    format_checkpoint_name,
)
from raytrainer.runs.state import TrainingState
from raytrainer.training.job import Job
from raytrainer.training.optimizer import Optimizer, get_trainable_weights
from raytrainer.training.runtime import Runtime


class CheckpointScheduler:
    """Every rank has one. Only rank 0 reads the clock and writes."""

    def __init__(
        self,
        job: Job,
        runtime: Runtime,
        model: PackedModel,
        optimizer: Optimizer,
        state: TrainingState,
        start_checkpoint: Checkpoint,
    ) -> None:
        self._job, self._config, self._runtime = job, job.config.checkpoint, runtime
        self._model, self._optimizer, self._state = model, optimizer, state
        self._writer = CheckpointWriter(
            job.run_path, job.launch, start_checkpoint, runtime.send_heartbeat
        )
        self._last_save_time = time.monotonic()
        # Both refer to the time since the last save started.
        self.has_unsaved_epoch = self._has_drain_notice = False

    @property
    def checkpoint_name(self) -> str:
        """The name of the current step's checkpoint."""
        return format_checkpoint_name(self._job.launch, self._state.step)

    def is_save_due(self) -> bool:
        """Whether to save after the current step. Only rank 0 calls this."""
        is_writing = self._writer.is_busy
        self._has_drain_notice |= self._runtime.is_node_draining()
        if self._config.every_steps:
            return self._state.step % self._config.every_steps == 0 or self._has_drain_notice
        has_expired = time.monotonic() - self._last_save_time >= self._config.every_minutes * 60
        return not is_writing and (has_expired or self.has_unsaved_epoch or self._has_drain_notice)

    def on_epoch_end(self) -> None:
        """Save if the writer is idle, or else keep the weights if they are among the best."""
        should_save = self._runtime.rank == 0 and (
            self._config.every_steps is not None
            or not self._writer.is_busy
            or not self._writer.has_candidate_capacity
        )
        if self._runtime.all_reduce_sum([should_save])[0]:
            self.save(self._state.history[-1]["valid"])
            return
        self.has_unsaved_epoch = True
        if self._runtime.rank == 0:
            weights = get_trainable_weights(self._model)
            self._writer.update_candidates(self.checkpoint_name, weights, self._state.to_json())

    def save(self, metrics: Scores | None = None) -> None:
        """Wait for the save in flight, and start saving the current step. Every rank calls this."""
        state, pause_start = self._state, time.monotonic()
        save = None
        if self._runtime.rank == 0:
            tensors = {
                WEIGHTS_FILE: get_trainable_weights(self._model),
                OPTIMIZER_FILE: self._optimizer.state_dict(),
            }
            save = self._writer.prepare_save(self.checkpoint_name, tensors, state.to_json())
        try:
            directory = CheckpointStore(self._job.run_path).directory / self.checkpoint_name
            self._runtime.report_checkpoint(
                directory, {"step": state.step, **(metrics or {})}, save
            )
        except Exception:
            self._writer.cancel_save()
            raise
        self.has_unsaved_epoch = self._has_drain_notice = False
        self._last_save_time = time.monotonic()
        state.epoch.checkpoint_pause_seconds += self._last_save_time - pause_start

    def wait_until_copied(self) -> None:
        """Block until the weights and the optimizer state may change."""
        pause_start = time.monotonic()
        self._writer.wait_until_copied()
        self._state.epoch.checkpoint_pause_seconds += time.monotonic() - pause_start

    def wait_until_committed(self) -> None:
        self._writer.wait()
