"""Monitors a run's worker groups from the driver.

It dispatches the workers' events, enforces the heartbeat timeout, and turns the way that a launch
ended into a result or an exception. `raytrainer.driver.run` then decides whether to restart.
"""

import contextlib
import logging
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, assert_never

import ray

from raytrainer.backend import events
from raytrainer.backend.error_classification import raise_if_module_missing, summarize_error
from raytrainer.backend.nodes import NodeMonitor
from raytrainer.backend.signals import StopEvent
from raytrainer.driver.cluster import ScaleUpRequested, WorkerGroupError
from raytrainer.errors import Interrupted
from raytrainer.observer import Observer
from raytrainer.records import RunResult
from raytrainer.training.job import Job

log = logging.getLogger(__name__)

_POLL_INTERVAL_SECONDS = 0.5
_SHUTDOWN_TIMEOUT_SECONDS = 30
# Identical log messages from other ranks are dropped within this window.
_LOG_DEDUPLICATION_SECONDS = 30
# The heartbeat timeout is at least this multiple of the launch's longest gap between heartbeats.
_HEARTBEAT_GAP_FACTOR = 5


@dataclass
class _LaunchState:
    fit_future: Future[Any]
    event_queue: Any
    worker_count: int
    node_monitor: NodeMonitor = field(default_factory=NodeMonitor)
    worker_actors: list[Any] = field(default_factory=list)
    placement_group: Any = None
    last_heartbeat_time: float = field(default_factory=time.monotonic)
    max_heartbeat_gap_seconds: float = 0.0
    has_completed_step: bool = False
    uses_fused_kernels: bool = False
    is_stop_requested: bool = False  # whether the workers were told to save a checkpoint and exit
    fatal_error: Exception | None = None
    result: RunResult | None = None


class Supervisor:
    """Monitors the successive launches of one run."""

    def __init__(self, job: Job, observer: Observer, stop_event: StopEvent) -> None:
        self._log_prefix = job.log_prefix
        self._observer = observer
        self._stop_event = stop_event
        self._heartbeat_timeout_seconds = job.config.scaling.stall_seconds
        self._logged_messages: dict[str, tuple[int, float]] = {}  # message -> (rank, time)

    def monitor_launch(
        self,
        fit_future: Future[Any],
        event_queue: Any,
        worker_count: int,
        scale_up_request: AbstractContextManager[Callable[[], int]],
    ) -> RunResult | None:
        """Block until the worker group exits or fails, then release its resources.

        Args:
            fit_future: The running `TorchTrainer.fit` call.
            event_queue: The handle of this launch's `EventQueue` actor.
            worker_count: The size of the worker group.
            scale_up_request: From `ResourceAllocator.request_scale_up`, not yet entered.

        Returns:
            The run's result, or None if the workers saved a checkpoint after a stop request.

        Raises:
            WorkerGroupError: If a worker died or hung. A restart may succeed.
            ScaleUpRequested: If the workers saved a checkpoint to restart as a larger group.
            Interrupted: If a stop was requested and the workers did not exit cleanly.
            Exception: A worker's fatal error, as classified by `get_fatal_error`.
        """
        launch = _LaunchState(fit_future, event_queue, worker_count)
        try:
            error = self._poll_until_exit(launch, scale_up_request)
        finally:
            self._tear_down(launch)
        if launch.result:
            return launch.result
        if launch.fatal_error:
            raise launch.fatal_error
        if error and self._stop_event.is_set():
            raise Interrupted
        if error:
            raise_if_module_missing(error)
            raise WorkerGroupError(summarize_error(error), launch.uses_fused_kernels)
        if not self._stop_event.is_set():
            raise ScaleUpRequested
        return None

    def _poll_until_exit(
        self, launch: _LaunchState, scale_up_request: AbstractContextManager[Callable[[], int]]
    ) -> BaseException | None:
        """Dispatch events until `launch` ends. Return the error that Ray or the driver detected."""
        count_extra_workers = None
        with contextlib.ExitStack() as stack:
            while True:
                is_done = bool(wait([launch.fit_future], timeout=_POLL_INTERVAL_SECONDS).done)
                try:
                    payloads = ray.get(launch.event_queue.drain.remote())
                except ray.exceptions.RayError as error:
                    return error
                for payload in payloads:
                    self._dispatch_event(launch, events.deserialize_event(payload))
                if is_done:
                    return launch.fit_future.exception()
                if launch.fatal_error:
                    return None
                if self._stop_event.is_forced:
                    raise Interrupted
                if host := launch.node_monitor.unreachable_host:
                    return ConnectionError(f"Node {host} is unreachable.")

                # Before the first step, the request could take the resources of these workers.
                if launch.has_completed_step and count_extra_workers is None:
                    count_extra_workers = stack.enter_context(scale_up_request)
                # Workers that have finished or died free their resources, which are not extra.
                extra_workers = 0
                if count_extra_workers and payloads and not launch.result:
                    extra_workers = count_extra_workers()
                self._request_stop_if_needed(launch, extra_workers)

                if timeout_error := self._check_heartbeat(launch, has_events=bool(payloads)):
                    return timeout_error

    def _request_stop_if_needed(self, launch: _LaunchState, extra_workers: int) -> None:
        """Tell the workers to save and exit, after a stop signal or to add `extra_workers`."""
        if launch.is_stop_requested:
            return
        if self._stop_event.is_set():
            log.info(
                "%sSaving a checkpoint, then stopping. Press Ctrl-C again to stop without one.",
                self._log_prefix,
            )
        elif extra_workers:
            log.info(
                "%sSaving a checkpoint to scale up from %d to %d workers.",
                self._log_prefix,
                launch.worker_count,
                launch.worker_count + extra_workers,
            )
        else:
            return
        launch.event_queue.request_stop.remote()
        launch.is_stop_requested = True

    def _check_heartbeat(self, launch: _LaunchState, has_events: bool) -> TimeoutError | None:
        """Record a heartbeat if `has_events`. Return an error if the heartbeat has timed out.

        The timeout does not apply until a worker has started.
        """
        now = time.monotonic()
        gap_seconds = now - launch.last_heartbeat_time
        if has_events or not launch.worker_actors:
            launch.last_heartbeat_time = now
            launch.max_heartbeat_gap_seconds = max(launch.max_heartbeat_gap_seconds, gap_seconds)
            return None
        adaptive_timeout = _HEARTBEAT_GAP_FACTOR * launch.max_heartbeat_gap_seconds
        if gap_seconds <= max(self._heartbeat_timeout_seconds, adaptive_timeout):
            return None
        # The workers may have been slow and not hung, so allow more time after the restart.
        self._heartbeat_timeout_seconds *= 2
        return TimeoutError(
            f"No worker sent a heartbeat for {gap_seconds:.0f} s (see scaling.stall_seconds)."
        )

    def _dispatch_event(self, launch: _LaunchState, event: events.Event) -> None:
        match event:
            case events.WorkerStarted(actor, node_id, placement_group):
                launch.worker_actors.append(actor)
                launch.placement_group = placement_group
                if node_id != ray.get_runtime_context().get_node_id():
                    launch.node_monitor.node_ids |= {node_id}
            case events.WorkerFailed(error):
                launch.fatal_error = launch.fatal_error or error
            case events.RunFinished(result):
                launch.result = result
            case events.Heartbeat():
                pass  # `_check_heartbeat` counts every event
            case events.FusedKernelsSelected():
                launch.uses_fused_kernels = True
            case events.LogMessage(rank, level, message):
                self._log_deduplicated(rank, level, message)
            case events.HeadInitProgress(batch_count, total):
                self._observer.on_head_init_progress(batch_count, total)
            case events.StepEnded(progress):
                launch.has_completed_step = True
                self._observer.on_step_end(progress)
            case events.ValidationEnded(record):
                self._observer.on_validation_end(record)
            case _:
                assert_never(event)

    def _log_deduplicated(self, rank: int, level: int, message: str) -> None:
        last_rank, last_time = self._logged_messages.get(message, (rank, 0.0))
        if last_rank == rank or time.monotonic() - last_time > _LOG_DEDUPLICATION_SECONDS:
            self._logged_messages[message] = (rank, time.monotonic())
            log.log(level, "%s%s", self._log_prefix, message)

    def _tear_down(self, launch: _LaunchState) -> None:
        launch.node_monitor.close()
        for actor in (*launch.worker_actors, launch.event_queue):
            ray.kill(actor)
        if launch.placement_group:
            ray.util.remove_placement_group(launch.placement_group)
        # With an unreachable node, `fit` blocks until Ray marks that node as dead.
        if not (launch.node_monitor.unreachable_host or self._stop_event.is_forced):
            wait([launch.fit_future], timeout=_SHUTDOWN_TIMEOUT_SECONDS)
