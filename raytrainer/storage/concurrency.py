"""A concurrent, ordered `map` with bounded memory, for the parts of a large transfer."""

import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, wait


def map_concurrently[T, R](
    function: Callable[[T], R], items: Iterable[T], thread_count: int, cancelled: threading.Event
) -> Generator[R]:
    """Yield `function(item)` in order, with at most `thread_count` calls pending.

    When the generator ends, fails or is closed, it sets `cancelled` and waits for running calls.
    """
    pending: deque[Future[R]] = deque()
    try:
        for item in items:
            pending.append(_call_in_daemon_thread(function, item))
            if len(pending) == thread_count:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        cancelled.set()
        wait(pending)


def _call_in_daemon_thread[T, R](function: Callable[[T], R], item: T) -> Future[R]:
    """A `ThreadPoolExecutor` would keep the process from exiting until an outage has ended."""
    future: Future[R] = Future()

    def call_function() -> None:
        try:
            future.set_result(function(item))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=call_function, name="raytrainer-transfer", daemon=True).start()
    return future
