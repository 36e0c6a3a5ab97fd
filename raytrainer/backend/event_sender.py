"""The worker-side client of the `EventQueue` actor."""

import logging
import time
from typing import Any

import ray

from raytrainer.backend import events
from raytrainer.observer import Observer, StepProgress
from raytrainer.records import EpochRecord

_THROTTLE_SECONDS = 0.1
_FLUSH_TIMEOUT_SECONDS = 10


class EventSender(logging.Handler, Observer):
    """Sends log records, progress and heartbeats to the driver without blocking."""

    def __init__(self, event_queue: Any, rank: int) -> None:
        super().__init__()
        self._event_queue = event_queue
        self._rank = rank
        self._last_send_times: dict[type, float] = {}  # by event type
        self._last_put_ref: Any = None
        self._stop_ref = event_queue.wait_for_stop.remote()

    def send(self, event: events.Event) -> None:
        self._last_put_ref = self._event_queue.put.remote(events.serialize_event(event))

    def send_throttled(self, event: events.Event) -> None:
        """Send `event`, or drop it if one of its type was sent within `_THROTTLE_SECONDS`."""
        now = time.monotonic()
        if now - self._last_send_times.get(type(event), 0) > _THROTTLE_SECONDS:
            self._last_send_times[type(event)] = now
            self.send(event)

    def send_heartbeat(self) -> None:
        self.send_throttled(events.Heartbeat())

    def flush(self) -> None:
        """Block until the queue has received the last event, or until the timeout."""
        ray.wait([self._last_put_ref], timeout=_FLUSH_TIMEOUT_SECONDS)

    def is_stop_requested(self) -> bool:
        """Return whether the driver has requested a stop, or its queue actor has died."""
        ready_refs, _ = ray.wait([self._stop_ref], timeout=0)
        return bool(ready_refs)

    def emit(self, record: logging.LogRecord) -> None:
        """Forward `record` to the driver. A DEBUG record only sends a heartbeat."""
        if record.levelno > logging.DEBUG:
            self.send(events.LogMessage(self._rank, record.levelno, record.getMessage()))
        else:
            self.send_heartbeat()

    def on_head_init_progress(self, batch_count: int, total: int) -> None:
        self.send(events.HeadInitProgress(batch_count, total))

    def on_step_end(self, progress: StepProgress) -> None:
        # The last step closes the progress bar, so it must not be dropped.
        if progress.step == progress.total_steps:
            self.send(events.StepEnded(progress))
        else:
            self.send_throttled(events.StepEnded(progress))

    def on_validation_end(self, record: EpochRecord) -> None:
        self.send(events.ValidationEnded(record))
