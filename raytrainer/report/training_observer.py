"""Dispatches training events to the console, the user's callbacks and the run's `ReportWriter`."""

import contextlib
import copy
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from raytrainer.config import flatten_keys
from raytrainer.records import EpochRecord, RunResult
from raytrainer.report.console import ConsoleObserver
from raytrainer.report.report_writer import ReportWriter
from raytrainer.storage import StoragePath


class TrainingObserver(ConsoleObserver):
    """Calls each of `callbacks` with a copy of each epoch's record, never concurrently."""

    def __init__(self, callbacks: Sequence[Callable[[dict[str, Any]], object]]) -> None:
        super().__init__()
        self._callbacks = callbacks
        self._callback_lock = threading.Lock()
        self._reported_steps: set[tuple[int | None, int]] = set()  # (fold, step)
        self._thread_local = threading.local()  # concurrent folds run in separate threads

    @contextlib.contextmanager
    def track_run(
        self, run_path: StoragePath, settings: dict[str, Any]
    ) -> Iterator[Callable[[RunResult], None]]:
        with contextlib.closing(ReportWriter(run_path, dict(flatten_keys(settings)))) as writer:
            self._thread_local.report_writer = writer
            yield writer.write_result

    def on_validation_end(self, record: EpochRecord) -> None:
        super().on_validation_end(record)
        self._thread_local.report_writer.add_epoch(record)
        fold_and_step = (record.get("fold"), record["step"])
        with self._callback_lock:
            # An epoch is repeated if its workers fail before its checkpoint is committed.
            if fold_and_step not in self._reported_steps:
                self._reported_steps.add(fold_and_step)
                for callback in self._callbacks:
                    callback(copy.deepcopy(dict(record)))
