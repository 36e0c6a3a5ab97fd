"""Simulates slow storage deterministically: a save is committed a fixed number of steps later."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch

from raytrainer.observer import Observer, StepProgress
from raytrainer.runs.checkpoint_writer import CheckpointWriter
from raytrainer.storage import StoragePath
from raytrainer.training.runtime import Runtime


class DelayedSaveRuntime(Runtime, Observer):
    """Runs each save in the training thread, after `delay_steps` steps or when the loop waits.

    Attributes:
        blocked_at_steps: The steps after which the loop waited for a save.
    """

    def __init__(self, delay_steps: int) -> None:
        super().__init__(torch.device("cpu"), self)
        self.blocked_at_steps: list[int] = []
        self._delay_steps = delay_steps
        self._pending_save: Callable[[], None] | None = None
        self._step = self._due_step = 0

    def report_checkpoint(
        self, directory: StoragePath, metrics: dict[str, Any], save: Callable[[], None] | None
    ) -> None:
        self._pending_save, self._due_step = save, metrics["step"] + self._delay_steps

    def on_step_end(self, progress: StepProgress) -> None:
        self._step = progress.step
        if self._step >= self._due_step:
            self._run_pending_save()

    @contextlib.contextmanager
    def patch_writer_wait(self) -> Iterator[None]:
        """Train within this context, or waiting for a pending save deadlocks."""
        wait = CheckpointWriter.wait

        def save_and_wait(writer: CheckpointWriter) -> None:
            if self._pending_save:
                self.blocked_at_steps.append(self._step)
            self._run_pending_save()
            wait(writer)

        with mock.patch.object(CheckpointWriter, "wait", save_and_wait):
            yield

    def _run_pending_save(self) -> None:
        save, self._pending_save = self._pending_save, None
        if save:
            save()
