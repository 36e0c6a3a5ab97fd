"""Handles SIGINT and SIGTERM. The first signal stops after a checkpoint, the second immediately."""

import contextlib
import signal
import threading
from collections.abc import Iterator

from raytrainer.errors import Interrupted


class StopEvent(threading.Event):
    """Set when a stop is requested. If `is_forced`, the stop does not wait for a checkpoint."""

    is_forced = False


@contextlib.contextmanager
def handle_stop_signals() -> Iterator[StopEvent]:
    """Yield an event that the first signal sets. The second signal raises `Interrupted`.

    Signal handlers can be installed only on the main thread. On any other, no signal is handled.
    """
    stop_event = StopEvent()

    def handle_signal(*_: object) -> None:
        if stop_event.is_set():
            stop_event.is_forced = True
            raise Interrupted
        stop_event.set()

    previous_handlers = {}
    if threading.current_thread() is threading.main_thread():
        for signal_number in (signal.SIGINT, signal.SIGTERM):
            previous_handlers[signal_number] = signal.signal(signal_number, handle_signal)
    try:
        yield stop_event
    finally:
        for signal_number, handler in previous_handlers.items():
            signal.signal(signal_number, handler or signal.SIG_DFL)
