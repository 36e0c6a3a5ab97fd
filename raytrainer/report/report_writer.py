"""Updates a run's `report.html` and trackers in the background. Their errors never fail a run."""

import contextlib
import logging
import re
import threading
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from raytrainer.errors import StorageError
from raytrainer.records import EpochRecord, RunResult
from raytrainer.report.trackers import create_trackers
from raytrainer.runs import record_io
from raytrainer.storage import StoragePath, run_files

log = logging.getLogger(__name__)

# Rendering takes about a second, which is too long to spend after every short epoch.
_MIN_UPDATE_INTERVAL_SECONDS = 20
_MAX_ERROR_LENGTH = 500


class ReportWriter:
    """Reports on the run in `run_path`, whose config by dotted key is `settings`."""

    def __init__(self, run_path: StoragePath, settings: dict[str, Any]) -> None:
        self._run_path = run_path
        self._retrying_run_path = replace(run_path, retry_on_outage=True)
        self._settings = settings
        self._history = record_io.read_history(self._retrying_run_path)
        self._result: RunResult | None = None
        self._trackers = create_trackers(self._retrying_run_path, settings, self._history)
        self._failed_outputs: set[str] = set()
        self._is_dirty = False
        self._flush_lock = threading.Lock()
        self._update_requested = threading.Event()
        self._close_requested = threading.Event()
        self._thread = threading.Thread(
            target=self._run_update_loop, name="raytrainer-report", daemon=True
        )
        self._thread.start()

    def add_epoch(self, record: EpochRecord) -> None:
        """Schedule an update with `record`, which replaces the same epoch and any later ones."""
        earlier_records = [other for other in self._history if other["epoch"] < record["epoch"]]
        self._history = [*earlier_records, record]
        self._is_dirty = True
        self._update_requested.set()

    def write_result(self, result: RunResult) -> None:
        """Update the outputs with `result` synchronously, retrying during a storage outage."""
        self._result = result
        self._is_dirty = True
        self._flush_outputs(self._retrying_run_path)

    def close(self) -> None:
        self._close_requested.set()
        self._update_requested.set()
        self._thread.join()
        self._flush_outputs(self._run_path)
        # A cross-validation's partial result has neither split.
        result = self._result
        is_final = result is not None and ("valid" in result or "test" in result)
        for tracker in self._trackers:
            with self._log_errors(tracker.display_name):
                tracker.close(result if is_final else None)

    def _run_update_loop(self) -> None:
        while self._update_requested.wait() and not self._close_requested.is_set():
            self._update_requested.clear()
            self._flush_outputs(self._run_path)
            if self._close_requested.wait(_MIN_UPDATE_INTERVAL_SECONDS):
                return

    def _flush_outputs(self, run_path: StoragePath) -> None:
        """Write pending changes through `run_path`, which determines the retry policy."""
        with self._flush_lock:
            if not self._is_dirty:
                return
            self._is_dirty = False
            history, result = self._history, self._result
            for tracker in self._trackers:
                with self._log_errors(tracker.display_name):
                    tracker.log_new_epochs(run_path, history)
            with self._log_errors(run_files.REPORT):
                from raytrainer.report.page import render_report  # matplotlib is slow to import

                page = render_report(run_path, self._settings, history, result)
                (run_path / run_files.REPORT).write_bytes(page)

    @contextlib.contextmanager
    def _log_errors(self, output_name: str) -> Iterator[None]:
        """Suppress exceptions, and log a warning for the first one of `output_name`."""
        try:
            yield
        except Exception as error:  # a tracker's client can raise anything
            # Until there is a result, a later update repeats the write.
            is_transient = isinstance(error, StorageError) and not self._result
            if not is_transient and output_name not in self._failed_outputs:
                self._failed_outputs.add(output_name)
                message = re.sub(r"://[^/\s]*@", "://", str(error))  # remove credentials from URIs
                log.warning("Failed to update %s: %s", output_name, message[:_MAX_ERROR_LENGTH])
