"""The CLI with no running cluster, so that it starts a temporary local one."""

import contextlib
import ipaddress
import json
import os
import random
import subprocess
import sys
import time

import psutil
import pytest
import torch

from benchmarks import faults
from benchmarks.training_process import TrainingProcess, read_run_outputs
from raytrainer.config import load_config
from raytrainer.storage import StoragePath
from tests.support import (
    LOOPBACK_HOSTS,
    REPOSITORY_ROOT,
    SOCKET_AUDIT_HOOK_SOURCE,
    run_job_on_cpu,
    train_on_gloo,
)

pytest.importorskip("ray")


def install_package(source_directory, target_directory):
    """Build a wheel from a copy of the repository, and install it without dependencies."""
    source_directory.mkdir()
    names = ("raytrainer", "pyproject.toml", "requirements.txt", "README.md")
    subprocess.run(
        ["cp", "-r", *(REPOSITORY_ROOT / name for name in names), source_directory], check=True
    )
    pip_install = [sys.executable, "-m", "pip", "install", "-q"]
    offline_options = ["--no-deps", "--no-index", "--no-build-isolation"]
    subprocess.run(
        [*pip_install, *offline_options, "--target", target_directory, source_directory], check=True
    )


def monitor_process_tree(driver):
    """Poll until `driver` exits. Return its processes and the IPs on which they listened."""
    processes, listen_ips = set(), set()
    while driver.poll() is None:
        with contextlib.suppress(psutil.Error):
            for process in [driver, *driver.children(recursive=True)]:
                processes.add(process)
                for connection in process.net_connections():
                    if connection.status == "LISTEN":
                        listen_ips.add(connection.laddr.ip)
        time.sleep(1)  # each poll takes CPU time from the run
    return processes, listen_ips


def is_loopback(ip):
    address = ipaddress.ip_address(ip)
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def is_alive(process):
    return process.is_running() and process.status() != psutil.STATUS_ZOMBIE


def test_installed_demo_trains_on_loopback_and_cleans_up(tmp_path):
    site_directory, home_directory = tmp_path / "site", tmp_path / "home"
    connection_log = tmp_path / "connections"
    home_directory.mkdir()
    install_package(tmp_path / "source", site_directory)
    (site_directory / "sitecustomize.py").write_text(SOCKET_AUDIT_HOOK_SOURCE)
    environment = {k: v for k, v in os.environ.items() if not k.startswith(("RAY_", "GLOO_"))}
    environment |= {
        "RAY_ADDRESS": "local",
        "HOME": str(home_directory),
        "PYTHONPATH": str(site_directory),
        "CONNECTION_LOG": str(connection_log),
    }
    options = {"cwd": tmp_path, "env": environment, "text": True}
    subprocess.run([sys.executable, "-m", "raytrainer.demo"], check=True, **options)

    command = [site_directory / "bin/raytrainer", "train", REPOSITORY_ROOT / "configs/demo.yaml"]
    driver = psutil.Popen(command, stdout=subprocess.PIPE, **options)
    processes, listen_ips = monitor_process_tree(driver)

    assert driver.returncode == 0
    result = json.loads((tmp_path / "runs/demo/result.json").read_text())
    assert result["workers"] == 2 and result["test"]["uar"] > 0.8
    assert f"UAR {result['test']['uar']:.3f}" in driver.stdout.read()
    assert listen_ips and all(map(is_loopback, listen_ips)), listen_ips
    assert set(connection_log.read_text().split()) <= LOOPBACK_HOSTS
    assert len(processes) > 5
    assert not [process for process in processes if is_alive(process)]
    assert not [path for path in home_directory.iterdir() if "ray" in path.name]


def run_job_with_local_cluster_threads(job):
    """Use as many threads as each of 2 local Ray workers, since sums depend on that count."""
    from raytrainer.backend.ray_compat import get_cpu_count

    core_count = min(get_cpu_count(), psutil.cpu_count(logical=False))
    torch.set_num_threads(max(int(core_count) // 2, 1))
    return run_job_on_cpu(job)


def test_weights_are_bit_identical_after_kills_and_storage_outage(s3, tmp_path):
    config_path = faults.write_corpus_and_config(tmp_path, epoch_count=7)
    outage_seconds = 3
    schedule = [faults.UPLOADING_WORKER, faults.DRIVER, outage_seconds]
    training = TrainingProcess(config_path, "faulted", s3)
    try:
        outputs, _ = faults.run_schedule(training, schedule, random.Random(0))
    finally:
        training.kill_process_tree()
    assert "died. Restarting" in training.read_log()

    baseline_config = load_config(config_path, {"storage": tmp_path / "baseline"})
    baseline = train_on_gloo(baseline_config, 2, run_job_with_local_cluster_threads)
    assert outputs == read_run_outputs(StoragePath(baseline.path))
