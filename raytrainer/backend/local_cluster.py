"""A temporary single-node Ray cluster.

It listens only on loopback, has a random auth token, and makes no outbound connections.
"""

import contextlib
import logging
import os
import secrets
import site
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil
import ray

from raytrainer.backend import ray_compat
from raytrainer.backend.environment import override_environment

QUIET_INIT_OPTIONS: dict[str, Any] = {"log_to_driver": False, "logging_level": logging.ERROR}


@contextlib.contextmanager
def start_local_cluster(cpu_count: float) -> Iterator[None]:
    """Start a cluster with `cpu_count` logical CPUs, and connect to it.

    Its processes and files are removed on exit, even if this process is killed.
    """
    with contextlib.ExitStack() as stack:
        # Not under TMPDIR, which can exceed the length limit of Ray's Unix socket paths.
        parent_directory = os.environ.get("RAY_TMPDIR", "/tmp")
        os.makedirs(parent_directory, exist_ok=True)
        temp_directory = tempfile.mkdtemp(prefix="rt-", dir=parent_directory)
        reaper = stack.enter_context(_start_reaper(temp_directory))
        ray_compat.disable_cloud_detection(temp_directory)
        stack.callback(ray_compat.reset_auth_token_cache)
        stack.enter_context(override_environment(_build_cluster_environment()))
        stack.enter_context(ray_compat.preserve_loopback_address())
        stack.enter_context(ray_compat.disable_uv_run_hook())
        ray_compat.reset_auth_token_cache()
        stack.callback(ray.shutdown)
        # Before the shutdown, register the processes that have started in the meantime.
        stack.callback(_register_processes, reaper, temp_directory)
        user_home = os.path.expanduser("~")
        with override_environment({"HOME": temp_directory, "PYTHONUSERBASE": site.getuserbase()}):
            ray_compat.init_loopback_cluster(
                temp_directory,
                num_cpus=cpu_count,
                include_dashboard=False,
                runtime_env={"env_vars": {"HOME": user_home}},  # workers need the user's ~/.aws
                **QUIET_INIT_OPTIONS,
            )
        _register_processes(reaper, temp_directory)
        yield


def _build_cluster_environment() -> dict[str, str]:
    loopback_interface = "lo0" if sys.platform == "darwin" else "lo"
    return {
        **ray_compat.NORMAL_PRIORITY_ENV,
        **ray_compat.LOOPBACK_ONLY_ENV,
        **ray_compat.LOW_OVERHEAD_ENV,
        **ray_compat.NO_USAGE_REPORT_ENV,
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        "GLOO_SOCKET_IFNAME": loopback_interface,
        "NCCL_SOCKET_IFNAME": loopback_interface,
    }


def _start_reaper(temp_directory: str) -> subprocess.Popen[bytes]:
    script = Path(__file__).with_name("process_reaper.py")
    command = [sys.executable, "-P", str(script), temp_directory]
    return subprocess.Popen(command, stdin=subprocess.PIPE, bufsize=0, start_new_session=True)


def _register_processes(reaper: subprocess.Popen[bytes], temp_directory: str) -> None:
    """Send `reaper` the PIDs of the children that use `temp_directory`, and their descendants."""
    assert reaper.stdin
    for child in psutil.Process().children():
        with contextlib.suppress(psutil.Error, BrokenPipeError):
            if child.pid != reaper.pid and any(temp_directory in arg for arg in child.cmdline()):
                for process in (child, *child.children(recursive=True)):
                    reaper.stdin.write(b"%d\n" % process.pid)
