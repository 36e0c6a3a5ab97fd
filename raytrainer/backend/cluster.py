"""Connects to Ray: the caller's session, else a running cluster, else a temporary local cluster."""

import contextlib
import logging
import os
import socket
from collections.abc import Iterator
from pathlib import Path

import ray

from raytrainer.backend import ray_compat
from raytrainer.backend.environment import override_environment
from raytrainer.backend.local_cluster import QUIET_INIT_OPTIONS, start_local_cluster
from raytrainer.errors import InputError

log = logging.getLogger(__name__)

_MAX_WORKERS_PER_CORE = 2
_CONNECT_TIMEOUT_SECONDS = 2


@contextlib.contextmanager
def connect_to_ray(min_workers: int) -> Iterator[bool]:
    """Connect to Ray, and yield whether this started a local cluster, which cannot scale up.

    A local cluster oversubscribes the cores, up to a limit, if `min_workers` requires it.
    """
    if ray.is_initialized():
        yield False
        return
    with ray_compat.suppress_log_forwarding():
        if address := _find_running_cluster():
            with _join_cluster(address):
                yield False
        else:
            log.info("Starting Ray on this machine.")
            core_count = ray_compat.get_cpu_count()
            oversubscribe = core_count < min_workers <= _MAX_WORKERS_PER_CORE * core_count
            with (
                start_local_cluster(min_workers if oversubscribe else core_count),
                override_environment(ray_compat.NO_TRAIN_MONITORING_ENV),
            ):
                yield True


@contextlib.contextmanager
def _join_cluster(address: str) -> Iterator[None]:
    display_address = address.rpartition("@")[2]  # without credentials
    log.info("Joining the Ray cluster at %s.", display_address)
    try:
        with ray_compat.preserve_loopback_address():
            _init_driver(address)
    except (ConnectionError, ray.exceptions.RayError) as error:
        raise InputError(f"Cannot join the Ray cluster at {display_address}: {error}") from None
    try:
        yield
    finally:
        ray.shutdown()


def _init_driver(address: str) -> None:
    """Connect to `address`, and upload only this package, so that nodes run the driver's version.

    A job defines its runtime environment at submission, including whether its workers use uv.
    """
    if ray_compat.is_inside_ray_job():
        ray.init(address, runtime_env={}, **QUIET_INIT_OPTIONS)
        return
    runtime_env = {"py_modules": [str(Path(__file__).parents[1])]}
    with ray_compat.disable_uv_run_hook():
        ray.init(address, runtime_env=runtime_env, **QUIET_INIT_OPTIONS)


def _find_running_cluster() -> str | None:
    """Return RAY_ADDRESS, else the address of a `ray start` cluster that accepts connections."""
    if address := os.environ.get("RAY_ADDRESS"):
        return None if address == "local" else address
    if address := ray_compat.read_last_cluster_address():
        host, _, port = address.rpartition(":")
        with (
            contextlib.suppress(OSError, ValueError),
            socket.create_connection((host.strip("[]"), int(port)), _CONNECT_TIMEOUT_SECONDS),
        ):
            return address
    return None
