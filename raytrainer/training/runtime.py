"""Collectives and the hooks that the loop needs from its backend. The base class needs no Ray."""

import contextlib
import os
import tempfile
import threading
import uuid
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from functools import cached_property
from typing import Any, cast

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import ArrayLike

from raytrainer.observer import Observer
from raytrainer.storage import StoragePath


class Runtime:
    def __init__(self, device: torch.device, observer: Observer | None = None) -> None:
        self.device = device
        self.observer = observer or Observer()
        self.rank = dist.get_rank() if dist.is_initialized() else 0
        self.world_size = dist.get_world_size() if dist.is_initialized() else 1

    def all_reduce_sum(self, values: ArrayLike) -> np.ndarray:
        """Sum `values` over all ranks. It runs on the host, so it never synchronizes a GPU."""
        array = np.array(values, dtype=np.float64)
        if self.world_size > 1:
            dist.all_reduce(torch.from_numpy(array))
        return array

    def all_gather[T](self, value: T) -> list[T]:
        """Return each rank's `value`, in rank order."""
        values = [value] * self.world_size
        if self.world_size > 1:
            dist.all_gather_object(values, value)
        return values

    def all_gather_sorted[T](self, local_values: dict[Any, T]) -> list[T]:
        """Return the values of every rank's `local_values`, sorted by key."""
        values = {
            key: value for part in self.all_gather(local_values) for key, value in part.items()
        }
        return [values[key] for key in sorted(values)]

    def barrier(self) -> None:
        """Wait for all ranks, on the host."""
        self.all_reduce_sum([0])

    @contextlib.contextmanager
    def share_per_node[T](self, create: Callable[[], AbstractContextManager[T]]) -> Iterator[T]:
        """Enter `create()` on one rank per node, and yield its value on all ranks of that node.

        This is a collective. The context stays open until every rank has left it.
        """
        with contextlib.ExitStack() as stack:
            is_leader = self.rank == self._node_leader_rank
            value = stack.enter_context(create()) if is_leader else None
            yield cast(T, self.all_gather(value)[self._node_leader_rank])
            self.barrier()

    @cached_property
    def _node_leader_rank(self) -> int:
        """The lowest rank whose temporary files this rank sees. Host names can be duplicates."""
        with tempfile.NamedTemporaryFile(prefix=f"raytrainer-{uuid.uuid4().hex}") as file:
            is_visible = [os.path.exists(path) for path in self.all_gather(file.name)]
            self.barrier()
        return is_visible.index(True)

    def report_checkpoint(
        self, directory: StoragePath, metrics: dict[str, Any], save: Callable[[], None] | None
    ) -> None:
        """Report the checkpoint in `directory` with its `metrics`. Every rank calls this.

        Rank 0 passes `save`, which runs in the background and commits the checkpoint.
        """
        if save:
            threading.Thread(target=save, name="raytrainer-checkpoint").start()

    def send_heartbeat(self) -> None:
        """Tell the driver that this worker is not hung."""

    def report_fused_kernels(self) -> None:
        """Tell the driver that the fused kernels may be the cause if this worker dies or hangs."""

    def is_stop_requested(self) -> bool:
        """Whether the driver has asked to save and exit. Only rank 0 calls this."""
        return False

    def is_node_draining(self) -> bool:
        """Whether a new preemption notice has arrived for a node. Only rank 0 calls this."""
        return False
