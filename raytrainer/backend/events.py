"""The events that workers send to the driver: `EventSender` -> `EventQueue` -> `Supervisor`."""

from dataclasses import dataclass
from typing import Any

import ray.cloudpickle

from raytrainer.observer import StepProgress
from raytrainer.records import EpochRecord, RunResult


@dataclass(frozen=True)
class WorkerStarted:
    """A worker's first event. It has the handles that the driver needs for the teardown."""

    actor: Any
    node_id: str
    placement_group: Any


@dataclass(frozen=True)
class WorkerFailed:
    """A worker raised an error that a restart with the same config would not fix."""

    error: Exception


@dataclass(frozen=True)
class RunFinished:
    result: RunResult


@dataclass(frozen=True)
class Heartbeat:
    """A worker is not hung. Every other event also counts as a heartbeat."""


@dataclass(frozen=True)
class FusedKernelsSelected:
    """The fused kernels are a possible cause if a worker dies or hangs after this."""


@dataclass(frozen=True)
class LogMessage:
    rank: int
    level: int
    message: str


@dataclass(frozen=True)
class HeadInitProgress:
    batch_count: int
    total: int


@dataclass(frozen=True)
class StepEnded:
    progress: StepProgress


@dataclass(frozen=True)
class ValidationEnded:
    record: EpochRecord


type Event = (
    WorkerStarted
    | WorkerFailed
    | RunFinished
    | Heartbeat
    | FusedKernelsSelected
    | LogMessage
    | HeadInitProgress
    | StepEnded
    | ValidationEnded
)


def serialize_event(event: Event) -> bytes:
    """Pickle `event`, so that Ray does not unpickle it in the `EventQueue` actor.

    Unpickling an actor handle or an exception there would import Ray Train and torch.
    """
    return ray.cloudpickle.dumps(event)


def deserialize_event(payload: bytes) -> Event:
    return ray.cloudpickle.loads(payload)
