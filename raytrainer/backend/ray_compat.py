"""Every use of a private or undocumented part of Ray.

tests/test_ray_compat.py checks each item against the installed Ray. Run it when upgrading Ray.

Imports are inside the functions, so that a process loads Ray Train, Ray Data and torch only if it
needs them.
"""

import contextlib
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import ray

# Ray runs workers at niceness 15 by default, which leaves them 3% of a core next to a busy process.
NORMAL_PRIORITY_ENV = {"RAY_worker_niceness": "0"}

# Binds Ray's ports to loopback. Despite its name, the variable also applies on Linux.
LOOPBACK_ONLY_ENV = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}

# A head node can send one usage report even if RAY_USAGE_STATS_ENABLED is 0.
NO_USAGE_REPORT_ENV = {"RAY_USAGE_STATS_REPORT_URL": "disabled"}

# Nothing reads a local cluster's metrics, and each periodic task stalls all of torch's threads.
LOW_OVERHEAD_ENV = {"AUTOSCALER_UPDATE_INTERVAL_S": "600", "REPORTER_UPDATE_INTERVAL_MS": "600000"}
LOW_OVERHEAD_SYSTEM_CONFIG = {
    "enable_metrics_collection": False,
    "task_events_report_interval_ms": 0,
    "metrics_report_interval_ms": 600_000,
    "raylet_report_resources_period_milliseconds": 500,
    "raylet_check_gc_period_milliseconds": 2000,
    "local_fs_monitor_interval_ms": 2000,
}

# A local cluster is never drained, and nothing reads its Ray Train metrics.
NO_TRAIN_MONITORING_ENV = {
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",
    "RAY_TRAIN_METRICS_ENABLED": "0",
}

# Ray Train's default intervals delay checkpoint reports and drain notices by seconds.
TRAIN_POLL_INTERVAL_ENV = {
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.25",  # Ray consumes one report per health check
    "RAY_TRAIN_PREEMPTION_POLL_INTERVAL_S": "1",
}

# Ray Train fails a run if `RunConfig.storage_filesystem` does not report this file as existing.
STORAGE_MARKER_FILENAME = ".validate_storage_marker"

# Ray Train's errors report a dead worker process, and its cause, only in their message text.
WORKER_DIED_MESSAGE = "health check"
OUT_OF_MEMORY_MESSAGE = "running low on memory"


def is_inside_ray_job() -> bool:
    """Return whether `ray job submit` started this process. Ray has no public query for it."""
    return "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ


def get_cpu_count() -> float:
    """Return the CPU count that `ray.init` would detect, which respects cgroup limits."""
    from ray._private.utils import get_num_cpus

    return get_num_cpus()


def read_last_cluster_address() -> str | None:
    """Return the address that `ray start` last recorded on this machine, without connecting.

    The record outlives a killed cluster, for which `ray.init` would wait for minutes.
    """
    from ray._private.utils import read_ray_address

    return read_ray_address()


def get_autoscaler_max_resources() -> dict[str, int]:
    """Return the resources that the autoscaler may scale up to, or {} without an autoscaler.

    The public API reports only the nodes that are already running.
    """
    from ray._private.state import state

    return state.get_max_resources_from_cluster_config() or {}


def disable_cloud_detection(home_directory: str) -> None:
    """Keep a head node with HOME=`home_directory` from querying every cloud's metadata service.

    Ray sends those requests before it checks the usage-stats opt-out, unless this file exists.
    """
    Path(home_directory, "ray_bootstrap_config.yaml").write_text("{}")


def reset_auth_token_cache() -> None:
    """Make Ray read RAY_AUTH_TOKEN again. It otherwise caches the token until the process exits."""
    from ray._raylet import AuthenticationTokenLoader  # type: ignore[attr-defined]

    AuthenticationTokenLoader.instance().reset_cache()


def init_loopback_cluster(temp_directory: str, **init_options: Any) -> None:
    """Call `ray.init` with `init_options` to start a low-overhead cluster on 127.0.0.1.

    Its sockets and logs go to `temp_directory`. These settings have no public arguments.
    """
    ray.init(
        "local",
        _temp_dir=temp_directory,
        _system_config=LOW_OVERHEAD_SYSTEM_CONFIG,
        _node_ip_address="127.0.0.1",
        **init_options,
    )


def preserve_loopback_address() -> AbstractContextManager[None]:
    """Keep Ray from replacing 127.0.0.1 with the routable address, where nothing may be listening.

    `LOOPBACK_ONLY_ENV` has no effect on this process, because Ray reads it on import.
    """
    from ray._private import ray_constants

    return _patch_attribute(ray_constants, "ENABLE_RAY_CLUSTER", False)


def disable_uv_run_hook() -> AbstractContextManager[None]:
    """Keep `ray.init` under `uv run` from uploading the working directory, to run uv in a copy.

    Setting RAY_ENABLE_UV_RUN_RUNTIME_ENV would have no effect, because Ray reads it on import.
    """
    from ray._private import ray_constants

    return _patch_attribute(ray_constants, "RAY_ENABLE_UV_RUN_RUNTIME_ENV", False)


def suppress_log_forwarding() -> AbstractContextManager[None]:
    """Keep Ray from printing pages of a dead node's log, as it does despite `log_to_driver`."""
    from ray._private import worker

    return _patch_attribute(worker, "print_to_stdstream", lambda *_, **__: None)


def set_data_context(context: Any) -> None:
    """Make `context` the current `ray.data.DataContext`. Ray has only a public getter."""
    from ray.data import DataContext

    DataContext._set_current(context)


def get_preemption_info() -> Any:
    """Return the latest drain notice that this Ray Train worker has received, or None.

    `ray.train.get_preemption_info` broadcasts the same value, which costs a collective.
    """
    from ray.train.v2._internal.execution.context import get_train_context

    return get_train_context().preemption_context.preemption_info


def create_torch_trainer(*args: Any, is_local_cluster: bool, **kwargs: Any) -> Any:
    """Return `TorchTrainer(*args, **kwargs)` without the callbacks that start unused actors.

    Each such actor adds seconds to every restart, and on a small machine stalls torch's threads
    whenever it polls. If `is_local_cluster`, the placement group cleaner is removed too: that
    cluster exits with its driver, so it cannot leak resources.
    """
    from ray.train.torch import TorchTrainer
    from ray.train.v2._internal.callbacks import DatasetsCallback
    from ray.train.v2._internal.callbacks.placement_group_callback import (
        PlacementGroupCleanerCallback,
    )
    from ray.train.v2._internal.execution.callback import WorkerGroupCallback

    excluded_types: tuple[type, ...] = (DatasetsCallback,)
    if is_local_cluster:
        excluded_types += (PlacementGroupCleanerCallback,)

    class NoDatasetsCallback(WorkerGroupCallback):
        """Supplies the `TrainContext` argument that `DatasetsCallback` would supply."""

        def before_init_train_context(self, workers: list[Any]) -> dict[str, list[Any]]:
            return {"dataset_shard_provider": [None] * len(workers)}

    class MinimalTorchTrainer(TorchTrainer):
        def _create_default_callbacks(self) -> list[Any]:
            defaults = super()._create_default_callbacks()
            kept = [callback for callback in defaults if not isinstance(callback, excluded_types)]
            return [NoDatasetsCallback(), *kept]

    return MinimalTorchTrainer(*args, **kwargs)


@contextlib.contextmanager
def _patch_attribute(target: object, name: str, value: object) -> Iterator[None]:
    original = getattr(target, name)
    setattr(target, name, value)
    try:
        yield
    finally:
        setattr(target, name, original)
