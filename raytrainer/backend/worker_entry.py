"""The entry point of a Ray Train worker, and the `Runtime` that connects the loop to Ray."""

import logging
from collections.abc import Callable
from typing import Any

import psutil
import ray
import ray.train
import ray.train.torch
import torch

from raytrainer.backend import events, ray_compat
from raytrainer.backend.aws import apply_aws_environment
from raytrainer.backend.error_classification import get_fatal_error
from raytrainer.backend.event_sender import EventSender
from raytrainer.backend.gpu_check import require_usable_gpu
from raytrainer.backend.process_group import init_process_group
from raytrainer.backend.ray_filesystem import create_ray_filesystem
from raytrainer.storage import StoragePath
from raytrainer.training.runtime import Runtime
from raytrainer.training.worker import run_job

log = logging.getLogger(__name__)


def run_worker(
    job_ref: Any, event_queue: Any, thread_count: int, aws_environment: dict[str, str]
) -> None:
    """Set up this worker process and run the job.

    Args:
        job_ref: The `ObjectRef` of the `Job`.
        event_queue: The handle of the `EventQueue` actor, which receives logs, progress, and the
            result or the fatal error.
        thread_count: The number of torch threads, before it is capped by the physical cores.
        aws_environment: The driver's AWS variables. Empty if the job does not use S3.
    """
    train_context = ray.train.get_context()
    rank = train_context.get_world_rank()
    sender = EventSender(event_queue, rank)
    runtime_context = ray.get_runtime_context()
    sender.send(
        events.WorkerStarted(
            runtime_context.current_actor,
            runtime_context.get_node_id(),
            ray.util.get_current_placement_group(),
        )
    )
    _redirect_logging(sender)
    try:
        core_count = psutil.cpu_count(logical=False) or thread_count
        cores_per_worker = core_count // train_context.get_local_world_size()
        torch.set_num_threads(max(min(thread_count, cores_per_worker), 1))
        device = ray.train.torch.get_device()
        if device.type == "cuda":
            require_usable_gpu(device, "set scaling.device=cpu")
            torch.cuda.set_device(device)
        apply_aws_environment(aws_environment)
        init_process_group(rank, train_context.get_world_size(), device)
        if result := run_job(ray.get(job_ref), _RayRuntime(device, sender)):
            sender.send(events.RunFinished(result))
        sender.flush()
    except Exception as error:
        if fatal_error := get_fatal_error(error, rank):
            sender.send(events.WorkerFailed(fatal_error))
        sender.flush()
        raise


def _redirect_logging(sender: EventSender) -> None:
    logger = logging.getLogger("raytrainer")
    logger.addHandler(sender)
    logger.setLevel(logging.DEBUG)  # DEBUG records serve as heartbeats
    logger.propagate = False


class _RayRuntime(Runtime):
    def __init__(self, device: torch.device, sender: EventSender) -> None:
        super().__init__(device, sender)
        self._sender = sender
        self._last_drain_notice: Any = None

    def report_checkpoint(
        self, directory: StoragePath, metrics: dict[str, Any], save: Callable[[], None] | None
    ) -> None:
        def upload_checkpoint(checkpoint: Any, name: str) -> Any:
            assert save
            save()
            return checkpoint

        filesystem, path = create_ray_filesystem(directory)
        ray.train.report(
            metrics,
            checkpoint=ray.train.Checkpoint(path, filesystem) if save else None,
            checkpoint_dir_name=directory.name,
            checkpoint_upload_mode=ray.train.CheckpointUploadMode.ASYNC,
            checkpoint_upload_fn=upload_checkpoint,
            delete_local_checkpoint_after_upload=False,
        )

    def send_heartbeat(self) -> None:
        self._sender.send_heartbeat()

    def report_fused_kernels(self) -> None:
        self._sender.send(events.FusedKernelsSelected())

    def is_stop_requested(self) -> bool:
        return self._sender.is_stop_requested()

    def is_node_draining(self) -> bool:
        notice = ray_compat.get_preemption_info()
        is_new_notice = notice not in (None, self._last_drain_notice)
        self._last_drain_notice = notice
        if is_new_notice:
            log.warning("A node is being drained. Saving a checkpoint.")
        return is_new_notice
