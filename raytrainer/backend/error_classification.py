"""Classifies worker errors as fatal or recoverable by a restart, and formats them for the user."""

import re
import traceback

import ray
import torch

from raytrainer.backend import ray_compat
from raytrainer.errors import InputError, RaytrainerError, TrainingError
from raytrainer.runs.checkpoints import CorruptCheckpointError
from raytrainer.training.job import FusedKernelError, is_lost_peer


def get_fatal_error(error: Exception, rank: int) -> Exception | None:
    """Return the exception that the driver should raise for `error` on worker `rank`.

    Returns None if a restart with the same config could succeed.
    """
    if isinstance(error, FusedKernelError):
        return None if isinstance(error.__cause__, ray.exceptions.RayError) else error
    if is_lost_peer(error) or isinstance(
        error, (ray.exceptions.RayError, torch.AcceleratorError, CorruptCheckpointError)
    ):
        return None
    if isinstance(error, RaytrainerError):
        return type(error)(f"{error} (worker {rank})")
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return TrainingError(
            f"Worker {rank} ran out of memory. Lower train.max_batch_seconds or set "
            "model.gradient_checkpointing=true, and run again: neither changes the gradient."
        )
    frames = "".join(traceback.format_tb(error.__traceback__)[-4:])
    return TrainingError(f"Worker {rank} failed with {type(error).__name__}: {error}\n{frames}")


def raise_if_module_missing(error: BaseException) -> None:
    """Raise `InputError` if `error` reports a failed import, which a restart would not fix."""
    if match := re.search(r"No module named '([\w.]+)'", str(error)):
        raise InputError(
            f"A node cannot import {match[1]}. Install raytrainer on every node, or submit a job "
            "with --runtime-env cluster/runtime-env.yaml, which installs its dependencies."
        ) from None


def summarize_error(error: BaseException) -> str:
    """Return a one-line description of `error`, which ended a worker group."""
    failures_by_rank = getattr(error, "worker_failures", None) or {}
    for rank, failure in failures_by_rank.items():
        if ray_compat.WORKER_DIED_MESSAGE in str(failure).lower():
            is_out_of_memory = ray_compat.OUT_OF_MEMORY_MESSAGE in str(failure)
            cause = " It ran out of memory." if is_out_of_memory else ""
            return f"Worker {rank} died.{cause}"
    rank, failure = next(iter(failures_by_rank.items()), (None, error))
    if "gloo/transport" in str(failure):
        return f"Worker {rank} lost its connection to another worker."
    lines = str(failure).strip().splitlines()
    return f"{lines[-1].rstrip('.')[:500]}." if lines else type(error).__name__
