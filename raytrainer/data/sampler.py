"""Batching: samples each step's global batch, and divides it among ranks and into microbatches."""

import heapq
import math
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from raytrainer.seeding import Stream, create_rng

# The clip duration at which attention, which is quadratic, costs as much as all other operations.
_ATTENTION_BREAK_EVEN_SECONDS = 90


class GlobalBatchSampler:
    """Shuffles `clip_indices` for each epoch, and splits them into batches of `batch_size`."""

    def __init__(self, clip_indices: np.ndarray, batch_size: int, seed: int) -> None:
        self._clip_indices, self._batch_size, self._seed = clip_indices, batch_size, seed
        # (epoch, shuffled indices): one tuple, so that prefetch threads read a consistent pair.
        self._cached_permutation = (-1, clip_indices)
        self.steps_per_epoch = math.ceil(len(clip_indices) / batch_size)

    def get_batch(self, step: int) -> list[int]:
        """Return the clip indices of the global batch at the zero-based `step`."""
        epoch, step_in_epoch = divmod(step, self.steps_per_epoch)
        cached_epoch, permutation = self._cached_permutation
        if cached_epoch != epoch:
            rng = create_rng(self._seed, Stream.ORDER, epoch)
            permutation = rng.permutation(self._clip_indices)
            self._cached_permutation = (epoch, permutation)
        start = step_in_epoch * self._batch_size
        return permutation[start : start + self._batch_size].tolist()


def partition_by_cost(durations: Sequence[float] | np.ndarray, world_size: int) -> list[list[int]]:
    """Return, for each of `world_size` ranks, sorted indices into `durations` (in seconds).

    Clips are assigned in descending order of compute cost, each to the rank with the lowest load.
    """
    seconds = np.asarray(durations, dtype=float)
    costs = seconds * (1 + seconds / _ATTENTION_BREAK_EVEN_SECONDS)
    load_heap = [(0.0, rank) for rank in range(world_size)]
    indices_by_rank: list[list[int]] = [[] for _ in range(world_size)]
    for index in np.argsort(-costs, kind="stable").tolist():
        load, rank = load_heap[0]
        heapq.heapreplace(load_heap, (load + costs[index], rank))
        indices_by_rank[rank].append(index)
    return [sorted(indices) for indices in indices_by_rank]


def split_microbatches[T](
    items: Iterable[T], get_seconds: Callable[[T], float], max_seconds: float
) -> Iterator[list[T]]:
    """Yield lists of consecutive `items` whose `get_seconds` sum to at most `max_seconds`.

    An item that is longer than `max_seconds` forms a microbatch of its own.
    """
    microbatch: list[T] = []
    total_seconds = 0.0
    for item in items:
        item_seconds = get_seconds(item)
        if microbatch and total_seconds + item_seconds > max_seconds:
            yield microbatch
            microbatch, total_seconds = [], 0.0
        microbatch.append(item)
        total_seconds += item_seconds
    if microbatch:
        yield microbatch
