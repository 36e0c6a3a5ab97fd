"""Launches worker groups with Ray's `TorchTrainer`.

Each launch is a new Ray Train run with Ray's retries disabled. `raytrainer.driver.run` decides
whether to restart after a failure.
"""

import contextlib
import gc
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from typing import Any

import ray
import ray.train
from ray.train.torch import TorchTrainer

from raytrainer.backend import ray_compat
from raytrainer.backend.aws import get_aws_environment, has_s3_audio
from raytrainer.backend.cluster import connect_to_ray
from raytrainer.backend.environment import override_environment, read_environment
from raytrainer.backend.event_queue import EventQueue
from raytrainer.backend.process_group import ManualProcessGroupConfig
from raytrainer.backend.ray_filesystem import create_ray_filesystem
from raytrainer.backend.resources import ResourceAllocator, WorkerResources
from raytrainer.backend.signals import handle_stop_signals
from raytrainer.backend.supervisor import Supervisor
from raytrainer.config import Config
from raytrainer.driver.cluster import Cluster
from raytrainer.errors import Interrupted
from raytrainer.observer import Observer
from raytrainer.records import RunResult
from raytrainer.runs.checkpoints import CheckpointStore, format_launch_name
from raytrainer.training.allocator import ALLOCATOR_ENVIRONMENT
from raytrainer.training.job import Job


@contextlib.contextmanager
def open_ray_cluster(config: Config, run_count: int, observer: Observer) -> Iterator[Cluster]:
    """Connect to Ray, and yield a `Cluster` that launches jobs on it.

    Args:
        config: Its `scaling` section sets the number of workers and their device.
        run_count: How many runs will be trained: the number of folds, or 1.
        observer: Receives the workers' progress.
    """
    min_workers, _ = config.scaling.get_worker_range()
    poll_intervals = read_environment(ray_compat.TRAIN_POLL_INTERVAL_ENV)
    with (
        connect_to_ray(min_workers) as is_local_cluster,
        override_environment(poll_intervals),
        handle_stop_signals() as stop_event,
    ):
        allocator = ResourceAllocator(
            config.scaling, run_count, is_local_cluster, "scaling.workers"
        )
        supervisors: dict[str, Supervisor] = {}  # by run URL; each persists across restarts

        def launch_job(job: Job) -> RunResult | None:
            if stop_event.is_set():
                raise Interrupted
            resources = allocator.wait_for_resources(stop_event)
            event_queue = _start_event_queue()
            trainer = _create_trainer(job, resources, event_queue, is_local_cluster)
            fit_future = _fit_in_background(trainer)
            supervisor = supervisors.setdefault(
                job.run_path.url, Supervisor(job, observer, stop_event)
            )
            return supervisor.monitor_launch(
                fit_future,
                event_queue,
                resources.worker_count,
                allocator.request_scale_up(resources),
            )

        yield Cluster(launch_job, allocator.max_concurrent_runs, stop_event.set)


def _start_event_queue() -> Any:
    """Start an `EventQueue` actor on the driver's node, and return its handle."""
    driver_node = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
    make_actor_class = ray.remote(
        num_cpus=0, label_selector=driver_node, scheduling_strategy="DEFAULT"
    )
    return make_actor_class(EventQueue).remote()


def _create_trainer(
    job: Job, resources: WorkerResources, event_queue: Any, is_local_cluster: bool
) -> TorchTrainer:
    job_ref = ray.put(job)
    aws_environment = get_aws_environment() if uses_s3(job) else {}
    # Capturing `resources` would make the worker import its module before `gc.disable()`.
    thread_count = resources.thread_count

    def start_worker() -> None:
        gc.disable()  # collections during the imports would add seconds to every restart
        from raytrainer.backend.worker_entry import run_worker

        gc.freeze()
        gc.enable()
        run_worker(job_ref, event_queue, thread_count, aws_environment)

    filesystem, storage_path = create_ray_filesystem(CheckpointStore(job.run_path).directory)
    resources_per_worker = {"CPU": resources.cpus_per_worker}
    if resources.use_gpu:
        resources_per_worker["GPU"] = 1
    return ray_compat.create_torch_trainer(
        start_worker,
        is_local_cluster=is_local_cluster,
        torch_config=ManualProcessGroupConfig(),
        scaling_config=ray.train.ScalingConfig(
            num_workers=resources.worker_count,
            use_gpu=resources.use_gpu,
            resources_per_worker=resources_per_worker,
            label_selector=resources.label_selector or None,
        ),
        run_config=ray.train.RunConfig(
            name=format_launch_name(job.launch),
            storage_path=storage_path,
            storage_filesystem=filesystem,
            failure_config=ray.train.FailureConfig(
                controller_failure_limit=0, max_preemption_failures=0
            ),
            worker_runtime_env={"env_vars": _get_worker_environment(job, resources.use_gpu)},
        ),
    )


def uses_s3(job: Job) -> bool:
    """Return whether the workers of `job` access S3, for checkpoints or for audio."""
    corpora = [*job.splits.corpora.values(), job.splits.noise]
    return job.run_path.is_remote or any(
        has_s3_audio(corpus.table) for corpus in corpora if corpus is not None
    )


def _get_worker_environment(job: Job, use_gpu: bool) -> dict[str, str]:
    """Return the variables that a worker needs at start-up. The driver's values take precedence."""
    defaults = dict(ray_compat.NORMAL_PRIORITY_ENV)
    if not use_gpu:
        defaults |= ALLOCATOR_ENVIRONMENT
        if job.config.model.kernels == "fused":
            defaults["TRITON_INTERPRET"] = "1"
    return read_environment(defaults)


def _fit_in_background(trainer: TorchTrainer) -> Future[Any]:
    """Run `trainer.fit` in a daemon thread, which cannot block the exit of the process.

    On the main thread, Ray would replace the SIGINT handler.
    """
    fit_future: Future[Any] = Future()

    def run_fit() -> None:
        try:
            fit_future.set_result(trainer.fit())
        except BaseException as error:
            fit_future.set_exception(error)

    threading.Thread(target=run_fit, name="raytrainer-fit", daemon=True).start()
    return fit_future
