"""`raytrainer.train` in a process that has already called `ray.init`."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import psutil
import pytest

import raytrainer
from raytrainer.config import ScalingConfig
from raytrainer.report.console import ConsoleObserver
from tests.support import (
    assert_close,
    get_checkpoint_store,
    load_last_weights,
    read_csv_rows,
    read_last_checkpoint,
    read_learning_curve,
    train_in_process,
    train_on_gloo,
    write_csv,
)

ray = pytest.importorskip("ray")

# Each epoch of 3 steps then waits for the previous save. By default, training would run ahead of
# the checkpoints, and could finish before a test's fault takes effect.
CHECKPOINT_EVERY_EPOCH = {"checkpoint.every_steps": 3}


@pytest.fixture(scope="module", autouse=True)
def ray_cluster():
    from raytrainer.backend.local_cluster import start_local_cluster

    with start_local_cluster(cpu_count=2):
        yield
        assert ray.is_initialized()


def find_worker_processes():
    workers = []
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            if "RayTrainWorker" in "".join(process.cmdline()[:1]):
                workers.append(process)
    return workers


def list_checkpoint_names(config):
    """Return the names of the run's committed checkpoints, newest first."""
    return get_checkpoint_store(config).list_names()


def read_train_losses(config):
    return [train_loss for _, _, train_loss, _ in read_learning_curve(config)]


@pytest.fixture
def schedule_after_epochs(monkeypatch):
    """A function that takes {epoch: action}, and runs each action once, after that epoch."""

    def schedule_actions(actions):
        def on_validation_end(_, record):
            if action := actions.pop(record["epoch"], None):
                action()

        monkeypatch.setattr(ConsoleObserver, "on_validation_end", on_validation_end)

    return schedule_actions


def test_restart_after_heartbeat_timeout_and_sigint_is_bit_identical(
    make_config, schedule_after_epochs, monkeypatch, capsys
):
    overrides = {"train.epochs": 26, "scaling": {"workers": 2, "stall_seconds": 5}}
    config = make_config(overrides | CHECKPOINT_EVERY_EPOCH)

    def suspend_worker():
        # Otherwise the timeout is a multiple of the workers' start-up time.
        monkeypatch.setattr("raytrainer.backend.supervisor._HEARTBEAT_GAP_FACTOR", 0)
        find_worker_processes()[-1].suspend()

    schedule_after_epochs({2: suspend_worker, 12: lambda: os.kill(os.getpid(), signal.SIGINT)})
    with pytest.raises(raytrainer.Interrupted, match="with a checkpoint"):
        raytrainer.train(config)
    assert "No worker sent a heartbeat" in capsys.readouterr().err

    launch_directory = Path(config.storage, "run/checkpoints/launch-0002")
    ray_snapshot = json.loads((launch_directory / "checkpoint_manager_snapshot.json").read_text())
    ray_checkpoint_name = ray_snapshot["latest_checkpoint_result"]["checkpoint_dir_name"]
    assert list_checkpoint_names(config)[0].endswith(ray_checkpoint_name)

    assert train_on_gloo(config, 2).metrics["restarts"] == 2
    baseline_config = make_config(overrides | {"name": "baseline"})
    train_on_gloo(baseline_config, 2)
    assert_close(load_last_weights(config), load_last_weights(baseline_config))
    assert read_learning_curve(config) == read_learning_curve(baseline_config)


def test_elastic_run_scales_up_without_losing_steps(make_config, capsys):
    overrides = {"train": {"epochs": 20, "lr": 1e-4}, "model.dropout": 0}
    config = make_config(overrides | CHECKPOINT_EVERY_EPOCH | {"scaling.workers": [1, 3]})
    reported_epochs = []
    cpu_reservation = ray.util.placement_group([{"CPU": 1}])
    assert cpu_reservation.wait(30)

    def release_cpu_after_first_epoch(record):
        reported_epochs.append(record["epoch"])
        if record["epoch"] == 1:
            ray.util.remove_placement_group(cpu_reservation)

    result = raytrainer.train(config, callbacks=[release_cpu_after_first_epoch])
    log = capsys.readouterr().err
    assert "to scale up from 1 to 2" in log and log.count("to scale up") == 1
    assert (result.metrics["workers"], result.metrics["restarts"]) == (2, 0)
    assert reported_epochs == list(range(1, 21))
    baseline_config = make_config(overrides | {"name": "baseline"})
    train_in_process(baseline_config)
    assert read_train_losses(config) == pytest.approx(read_train_losses(baseline_config), abs=1e-3)


def test_folds_run_concurrently_when_resources_allow(make_config, monkeypatch):
    monkeypatch.setattr("raytrainer.backend.resources._MEMORY_BYTES_PER_CPU_WORKER", 1e8)
    barrier = threading.Barrier(2, timeout=60)
    monkeypatch.setattr(ConsoleObserver, "on_validation_end", lambda *_: barrier.wait())
    result = raytrainer.train(make_config({"data.folds": 2, "scaling.workers": 1}))
    assert [fold["test"]["clips"] for fold in result.metrics["folds"]] == [12, 12]


def test_autoscaler_limits_select_gpu_device_and_longer_timeout(monkeypatch):
    from raytrainer.backend import ray_compat, resources

    monkeypatch.setattr(ray_compat, "get_autoscaler_max_resources", lambda: {"CPU": 64, "GPU": 8})
    monkeypatch.setattr(resources, "_DEFAULT_TIMEOUT_SECONDS", 0)
    monkeypatch.setattr(resources, "_AUTOSCALER_TIMEOUT_SECONDS", 2)
    allocator = resources.ResourceAllocator(
        ScalingConfig(), run_count=1, is_local_cluster=False, option_name="scaling.workers"
    )
    with pytest.raises(raytrainer.InputError, match=r"after [23] s .* 1 worker with 1 GPU"):
        allocator.wait_for_resources(threading.Event())


def test_resource_timeout_reports_requested_and_available_resources(make_config):
    with pytest.raises(raytrainer.InputError, match=r"requires 9 workers .* has 2 CPUs"):
        raytrainer.train(make_config({"scaling": {"workers": 9, "wait_seconds": 1}}))


def test_drain_notice_saves_checkpoint_and_missing_audio_fails_without_restart(
    make_config, corpus, tmp_path, s3, monkeypatch, capsys
):
    """Also checks that workers receive the driver's S3 credentials, which the cluster lacks.

    It drains the cluster's only node, so it must be the last test in this module.
    """
    context = ray.get_runtime_context()
    drain_command = [
        *(sys.executable, "-m", "ray.scripts.scripts", "drain-node"),
        *("--address", context.gcs_address),
        *("--node-id", context.get_node_id()),
        *("--reason", "DRAIN_NODE_REASON_PREEMPTION"),
        *("--reason-message", "test"),
        *("--deadline-remaining-seconds", "300"),
    ]
    drain_thread = threading.Thread(target=subprocess.run, args=(drain_command,))
    rows = read_csv_rows(corpus / "train.csv")
    audio_path = tmp_path / "deleted.wav"
    audio_path.write_bytes(Path(rows[0]["path"]).read_bytes())
    manifest = write_csv(tmp_path / "train.csv", [*rows, rows[0] | {"path": audio_path.name}])
    config = make_config(
        {
            "storage": "s3://bucket/drain",
            "data.train": [manifest] * 500,
            "model.freeze": "none",  # so that each step reads its audio
            "train": {"batch_size": 2, "max_steps": 3000, "fit_head": False},
            "scaling.workers": 2,
        }
    )

    def drain_then_delete_audio(*_):
        if not drain_thread.ident:
            drain_thread.start()
        elif not list_checkpoint_names(config)[0].endswith("step-00000000"):
            audio_path.unlink(missing_ok=True)

    monkeypatch.setattr(ConsoleObserver, "on_step_end", drain_then_delete_audio)
    with pytest.raises(
        raytrainer.InputError, match=r"row 14: .*deleted\.wav does not exist\. \(worker \d\)"
    ):
        raytrainer.train(config)
    log = capsys.readouterr().err
    assert "being drained" in log and "Restarting" not in log
    checkpoint_state = read_last_checkpoint(config).state
    assert checkpoint_state["step"] > 0 and not checkpoint_state["history"]  # before an epoch's end
