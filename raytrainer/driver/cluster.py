"""The interface between the driver and a backend that runs workers."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import NamedTuple

from raytrainer.config import Config
from raytrainer.observer import Observer
from raytrainer.records import RunResult
from raytrainer.training.job import Job


class Cluster(NamedTuple):
    """A backend's interface to the driver.

    Attributes:
        launch: Starts a worker group for a job, and blocks until the group exits. Returns the
            result, or None if the workers saved a checkpoint and exited on request.
        max_concurrent_runs: How many jobs the cluster has resources for at once.
        request_stop: Asks every running job to save a checkpoint and exit.
    """

    launch: Callable[[Job], RunResult | None]
    max_concurrent_runs: int = 1
    request_stop: Callable[[], None] = lambda: None


type OpenCluster = Callable[[Config, int, Observer], AbstractContextManager[Cluster]]
"""Connects to a cluster, given the config, the number of runs to train, and the observer."""


class ScaleUpRequested(Exception):
    """The workers saved a checkpoint and exited, so that the next launch can have more of them."""


class WorkerGroupError(Exception):
    """A worker died or hung. Restarting the worker group may succeed."""

    def __init__(self, message: str, used_fused_kernels: bool = False) -> None:
        super().__init__(message)
        self.used_fused_kernels = used_fused_kernels
