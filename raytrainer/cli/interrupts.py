"""Handles Ctrl-C outside training, which has its own handler in `backend/signals.py`."""

import atexit
import contextlib
import os
import signal
import threading
from collections.abc import Iterator
from types import FrameType

from raytrainer.cli import INTERRUPTED_EXIT_STATUS


@contextlib.contextmanager
def handle_interrupts() -> Iterator[None]:
    """Make SIGINT either raise `KeyboardInterrupt` from this context, or end the process.

    A library that is being imported may print that exception, convert it to another, or abort.
    """
    if signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield  # for example, a shell's background job ignores the signal
        return
    is_interrupted = False

    def handle_signal(signal_number: int, frame: FrameType | None) -> None:
        nonlocal is_interrupted
        is_interrupted = True
        # Whatever needs cleanup, such as a cluster or a run's lease, has a thread.
        if _is_importing(frame) and threading.active_count() == 1:
            os._exit(INTERRUPTED_EXIT_STATUS)
        raise KeyboardInterrupt

    signal.signal(signal.SIGINT, handle_signal)
    try:
        yield
    except Exception as error:
        if is_interrupted:
            raise KeyboardInterrupt from error
        raise
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        # Python would print a `KeyboardInterrupt` that is raised in an exit handler.
        atexit.register(signal.signal, signal.SIGINT, signal.SIG_DFL)


def _is_importing(frame: FrameType | None) -> bool:
    """Return whether `frame` or one of its callers belongs to the import system."""
    while frame and not frame.f_code.co_filename.startswith("<frozen importlib"):
        frame = frame.f_back
    return frame is not None
