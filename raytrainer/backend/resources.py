"""Decides how many workers to launch, and the CPUs, GPUs and threads of each."""

import contextlib
import logging
import math
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import ray

from raytrainer.backend import ray_compat
from raytrainer.backend.nodes import find_unreachable_nodes, get_alive_nodes, get_node_address
from raytrainer.config import ScalingConfig
from raytrainer.errors import InputError, Interrupted

log = logging.getLogger(__name__)

_CPUS_PER_GPU = 4  # for decoding and augmenting audio
_MEMORY_BYTES_PER_CPU_WORKER = 6e9  # a base model's peak; it limits the concurrent folds per node
_DEFAULT_TIMEOUT_SECONDS = 60
_AUTOSCALER_TIMEOUT_SECONDS = 1200
_RESOURCE_RELEASE_SECONDS = 5  # for Ray to free the resources of workers that have exited


@dataclass(frozen=True)
class WorkerResources:
    """The size of a worker group, and the resources of each worker.

    Attributes:
        cpus_per_worker: The logical CPUs to reserve from Ray.
        thread_count: Torch threads per worker. It depends on the cluster's size and not on its
            load, because floating-point sums depend on the number of threads.
        label_selector: Excludes unreachable nodes. Empty if there are none.
    """

    worker_count: int
    use_gpu: bool
    cpus_per_worker: int
    thread_count: int
    label_selector: dict[str, str]


class _EligibleNodes(NamedTuple):
    """The reachable nodes that have at least one of the device that a worker needs."""

    resources: list[dict[str, float]]  # the total resources of each node
    label_selector: dict[str, str]  # excludes unreachable nodes

    def sum_resource(self, name: str) -> float:
        return sum(node[name] for node in self.resources)


class ResourceAllocator:
    """Finds free resources with placement groups, which it removes before the workers start.

    Placement groups account for the reservations of other jobs, and trigger the autoscaler.

    Args:
        scaling: The requested number of workers, the device and the timeout.
        run_count: How many runs will be trained: the number of folds, or 1.
        is_local_cluster: Whether raytrainer started the cluster, which then cannot scale up.
        option_name: The config key or CLI option for the number of workers, for error messages.
    """

    def __init__(
        self, scaling: ScalingConfig, run_count: int, is_local_cluster: bool, option_name: str
    ) -> None:
        self._scaling = scaling
        self._is_local_cluster = is_local_cluster
        self._option_name = option_name
        max_resources = {} if is_local_cluster else ray_compat.get_autoscaler_max_resources()
        current_resources = ray.cluster_resources()
        has_gpus = max_resources.get("GPU", 0) + current_resources.get("GPU", 0) > 0
        self._use_gpu = scaling.device == "cuda" or (scaling.device == "auto" and has_gpus)
        self._resource_name = name = "GPU" if self._use_gpu else "CPU"
        can_autoscale = max_resources.get(name, 0) > current_resources.get(name, 0)
        default_timeout = _AUTOSCALER_TIMEOUT_SECONDS if can_autoscale else _DEFAULT_TIMEOUT_SECONDS
        self._timeout_seconds = scaling.wait_seconds or default_timeout
        self.max_concurrent_runs = max(min(run_count, self._compute_run_capacity()), 1)

    def wait_for_resources(self, stop_event: threading.Event) -> WorkerResources:
        """Block until the minimum number of workers can be scheduled.

        Returns resources for as many workers as can be scheduled then, up to the maximum.

        Raises:
            Interrupted: If `stop_event` is set during the wait.
            InputError: On timeout, or if a local cluster is too small.
        """
        start_time = time.monotonic()
        has_warned = False
        while True:  # once per change in the cluster's nodes
            nodes = self._find_eligible_nodes()
            auto_workers = max(self._get_auto_worker_count(nodes) // self.max_concurrent_runs, 1)
            min_workers, max_workers = self._scaling.get_worker_range(auto_workers)
            device_count = nodes.sum_resource(self._resource_name)
            if self._is_local_cluster and min_workers > device_count:
                shortage = self._describe_shortage(min_workers)
                raise InputError(f"{shortage} Change {self._option_name}.")
            with self._reserve_workers([min_workers], nodes.label_selector) as count_ready_groups:
                while not count_ready_groups() and self._find_eligible_nodes() == nodes:
                    elapsed_seconds = time.monotonic() - start_time
                    # `stop_event.wait` could deadlock with the signal handler that sets it.
                    time.sleep(0.05 if elapsed_seconds < _RESOURCE_RELEASE_SECONDS else 0.5)
                    if stop_event.is_set():
                        raise Interrupted
                    if elapsed_seconds > self._timeout_seconds:
                        raise InputError(
                            f"Timed out after {elapsed_seconds:.0f} s waiting for resources. "
                            f"{self._describe_shortage(min_workers)} "
                            f"Change {self._option_name} or scaling.wait_seconds."
                        )
                    if elapsed_seconds > _RESOURCE_RELEASE_SECONDS and not has_warned:
                        shortage = self._describe_shortage(min_workers)
                        log.warning("%s Waiting up to %g s.", shortage, self._timeout_seconds)
                        has_warned = True
                if count_ready_groups():
                    max_extra_workers = min(max_workers, int(device_count)) - min_workers
                    extra_workers = self._count_schedulable_workers(
                        max_extra_workers, nodes.label_selector
                    )
                    return self._size_workers(min_workers + extra_workers, nodes.label_selector)

    @contextlib.contextmanager
    def request_scale_up(self, resources: WorkerResources) -> Iterator[Callable[[], int]]:
        """Request the workers by which `resources` is below an elastic run's maximum.

        Yields a function that returns how many of those workers can be scheduled.
        """
        _, max_workers = self._scaling.get_worker_range(resources.worker_count)
        missing_workers = 0 if self._is_local_cluster else max_workers - resources.worker_count
        group_sizes = [1] * missing_workers
        with self._reserve_workers(group_sizes, resources.label_selector) as count_ready_groups:
            yield count_ready_groups

    def _count_schedulable_workers(self, max_count: int, label_selector: dict[str, str]) -> int:
        """Return how many of `max_count` workers fit once the previous launch has been released."""
        deadline = time.monotonic() + _RESOURCE_RELEASE_SECONDS
        with self._reserve_workers([1] * max_count, label_selector) as count_ready_groups:
            while count_ready_groups() < max_count and time.monotonic() < deadline:
                time.sleep(0.1)
            return count_ready_groups()

    def _find_eligible_nodes(self) -> _EligibleNodes:
        alive_nodes = get_alive_nodes()
        unreachable_ids = find_unreachable_nodes(alive_nodes)
        node_resources = [
            node["Resources"]
            for node in alive_nodes
            if node["NodeID"] not in unreachable_ids
            and node["Resources"].get(self._resource_name, 0) >= 1
        ]
        label_selector = {}
        if unreachable_ids:
            label_selector["ray.io/node-id"] = f"!in({','.join(sorted(unreachable_ids))})"
        return _EligibleNodes(node_resources, label_selector)

    def _get_auto_worker_count(self, nodes: _EligibleNodes) -> int:
        """Return the number of workers for `scaling.workers=auto`: one per GPU or per CPU node."""
        # On a CPU node, threads share one model. A second worker would repeat the optimizer step.
        return int(nodes.sum_resource("GPU")) if self._use_gpu else len(nodes.resources)

    def _compute_run_capacity(self) -> int:
        """Return how many runs fit on the cluster, each with its maximum number of workers."""
        nodes = self._find_eligible_nodes()
        if self._use_gpu or self._scaling.workers == "auto":
            worker_slots = self._get_auto_worker_count(nodes)
        else:
            worker_slots = 0
            for node in nodes.resources:
                slots_by_memory = max(node.get("memory", 0) / _MEMORY_BYTES_PER_CPU_WORKER, 1)
                worker_slots += int(min(node["CPU"], slots_by_memory))
        _, max_workers = self._scaling.get_worker_range()
        return worker_slots // max_workers

    @contextlib.contextmanager
    def _reserve_workers(
        self, group_sizes: list[int], label_selector: dict[str, str]
    ) -> Iterator[Callable[[], int]]:
        """Create a placement group per entry of `group_sizes`, with that many one-worker bundles.

        Yields a function that returns how many of the groups have been scheduled.
        """
        groups: list[Any] = [
            ray.util.placement_group(
                [{self._resource_name: 1}] * size,
                bundle_label_selector=[label_selector] * size if label_selector else None,
            )
            for size in group_sizes
        ]

        def count_ready_groups() -> int:
            states = [ray.util.placement_group_table(group)["state"] for group in groups]
            return states.count("CREATED")

        try:
            yield count_ready_groups
        finally:
            for group in reversed(groups):
                ray.util.remove_placement_group(group)

    def _size_workers(self, worker_count: int, label_selector: dict[str, str]) -> WorkerResources:
        """Choose the CPUs and threads for `worker_count` workers, whose bundles are reserved."""
        thread_count = self._compute_thread_count(worker_count)
        min_cpus = 0 if self._use_gpu else 1  # the CPUs in a worker's bundle
        # The CPUs that are reserved for this run are available to it.
        free_cpus = ray.available_resources().get("CPU", 0) + min_cpus * worker_count
        cpus_per_worker = max(min(thread_count, math.floor(free_cpus / worker_count)), min_cpus)
        return WorkerResources(
            worker_count, self._use_gpu, cpus_per_worker, max(thread_count, 1), label_selector
        )

    def _compute_thread_count(self, worker_count: int) -> int:
        """Return the most threads per worker for which the workers of all concurrent runs fit."""
        nodes = self._find_eligible_nodes().resources
        if self._use_gpu:
            cpus_per_gpu = [int(node.get("CPU", 0) // node["GPU"]) for node in nodes]
            return min([_CPUS_PER_GPU, *cpus_per_gpu])
        cpu_counts = [int(node["CPU"]) for node in nodes]
        total_workers = worker_count * self.max_concurrent_runs
        for thread_count in range(max(cpu_counts, default=0), 0, -1):
            if sum(cpu_count // thread_count for cpu_count in cpu_counts) >= total_workers:
                return thread_count
        return 1

    def _describe_shortage(self, worker_count: int) -> str:
        """Return a message that compares `worker_count` with the cluster's resources."""
        total, free = ray.cluster_resources(), ray.available_resources()
        capacity = " and ".join(
            f"{total.get(name, 0):g} {name}s ({free.get(name, 0):g} free)"
            for name in ("CPU", "GPU")
        )
        noun = "workers" if worker_count > 1 else "worker"
        message = (
            f"{self._option_name} requires {worker_count} {noun} with 1 {self._resource_name} "
            f"each. The cluster has {capacity}."
        )
        alive_nodes = get_alive_nodes()
        if unreachable_ids := find_unreachable_nodes(alive_nodes):
            addresses = ", ".join(
                "{}:{}".format(*get_node_address(node))
                for node in alive_nodes
                if node["NodeID"] in unreachable_ids
            )
            message += f" The driver cannot connect to {addresses}."
        return message
