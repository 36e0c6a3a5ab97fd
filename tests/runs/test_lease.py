"""At most one driver writes to a run directory."""

import json
import os
import subprocess
import sys

import pytest

from benchmarks.s3_proxy import S3_ERRORS
from benchmarks.without_ray import open_in_process_cluster
from raytrainer import InputError, StorageError, TrainingError
from raytrainer.driver.run import run_driver
from raytrainer.observer import Observer
from raytrainer.runs import lease
from raytrainer.runs.lease import Lease
from raytrainer.storage import StoragePath
from tests.support import (
    get_checkpoint_store,
    get_run_directory,
    read_last_checkpoint,
    run_job_on_cpu,
    train_in_process,
    train_until_interrupted,
    train_with_launcher,
)

EXIT_WITHOUT_RELEASE_SCRIPT = """
import os, sys
from raytrainer.runs.lease import Lease
from raytrainer.storage import StoragePath
Lease(StoragePath(sys.argv[1]))
os._exit(0)
"""


@pytest.fixture
def short_heartbeat_interval(monkeypatch):
    monkeypatch.setattr(lease, "HEARTBEAT_SECONDS", 0.1)


def test_second_driver_is_rejected_until_lease_is_released(make_config, short_heartbeat_interval):
    config = make_config()
    with (
        Lease(StoragePath(config.storage) / config.name),
        pytest.raises(InputError, match=rf"(?i)another driver.*\b{os.getpid()}\b"),
    ):
        train_in_process(config)
    assert train_in_process(config).metrics["steps"] == 6


def test_lease_of_dead_local_process_is_acquired_without_waiting(tmp_path, monkeypatch):
    subprocess.run([sys.executable, "-c", EXIT_WITHOUT_RELEASE_SCRIPT, tmp_path], check=True)
    with monkeypatch.context() as patch:
        patch.setattr(lease.time, "sleep", lambda _: pytest.fail("waited for a heartbeat"))
        with Lease(StoragePath(str(tmp_path))) as acquired_lease:
            assert acquired_lease.launch == 2


def test_lease_of_remote_process_expires_without_heartbeats(tmp_path, short_heartbeat_interval):
    (tmp_path / "launches").mkdir()
    (tmp_path / "launches/0003.json").write_text(json.dumps({"machine": "remote", "pid": 1}))
    with Lease(StoragePath(str(tmp_path))) as acquired_lease:
        assert acquired_lease.launch == 4


def test_superseded_launch_commits_and_deletes_no_checkpoint(make_config):
    config = make_config()
    train_until_interrupted(config, 2)
    names_before = get_checkpoint_store(config).list_names()

    def run_superseded_job(job):
        (get_run_directory(config) / f"launches/{job.launch + 1:04d}.json").write_text("{}")
        run_job_on_cpu(job)

    with pytest.raises(TrainingError, match=r"(?i)another driver"):
        train_with_launcher(config, run_superseded_job)
    assert get_checkpoint_store(config).list_names() == names_before


def test_permanent_s3_error_stops_training_before_the_next_checkpoint(make_config, s3, monkeypatch):
    monkeypatch.setattr(lease, "HEARTBEAT_SECONDS", 0.1)
    monkeypatch.setattr(s3, "inject_fault", None)
    steps = []

    class FailHeartbeats(Observer):
        def on_step_end(self, progress):
            steps.append(progress.step)
            error = S3_ERRORS["KMS.DisabledException"]
            s3.inject_fault = lambda method, path: error if "/launches/0001" in path else None

    config = make_config({"storage": "s3://bucket/permanent", "train.epochs": 1000})
    with pytest.raises(StorageError, match="KMS key is disabled"):
        run_driver(config, open_in_process_cluster, FailHeartbeats())
    assert read_last_checkpoint(config).state["step"] == steps[-1] < 3000
