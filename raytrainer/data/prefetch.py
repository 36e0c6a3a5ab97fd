"""Prefetching in background threads."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor


def prefetch_map[Item, Result](
    function: Callable[[Item], Result],
    items: Iterable[Item],
    prefetch_count: int,
    thread_count: int,
) -> Iterator[Result]:
    """Yield `function(item)` for each of `items`, in order.

    `thread_count` threads compute at most `prefetch_count` results beyond the one being consumed.
    """
    pool = ThreadPoolExecutor(thread_count, thread_name_prefix="raytrainer-prefetch")
    pending: deque[Future[Result]] = deque()
    try:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > prefetch_count:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
