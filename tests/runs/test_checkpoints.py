"""Checkpoint retention, and recovery from corrupt files and storage failures."""

import errno
import os
import re
import shutil
import threading
import time

import pytest

import raytrainer
from raytrainer import StorageError
from raytrainer.runs.checkpoints import CheckpointStore
from raytrainer.training.worker import run_job
from tests.support import (
    StopAtStepRuntime,
    assert_runs_equal,
    get_checkpoint_store,
    get_run_directory,
    read_epoch_records,
    read_last_checkpoint,
    train_baseline,
    train_in_process,
    train_until_interrupted,
    train_with_launcher,
)


def get_checkpoints_directory(config):
    return get_run_directory(config) / "checkpoints"


def flip_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


def truncate_file(path):
    os.truncate(path, 100)


@pytest.mark.parametrize("corrupt_file", [flip_bit, os.unlink, truncate_file])
@pytest.mark.parametrize(
    "file_name", ["weights.safetensors", "optimizer.safetensors", "checkpoint.json"]
)
def test_resume_skips_corrupt_checkpoint(make_config, caplog, file_name, corrupt_file):
    config = make_config({"checkpoint.every_steps": 1})
    train_until_interrupted(config, 3)
    latest_checkpoint = get_checkpoints_directory(config) / "launch-0001/step-00000003"
    corrupt_file(latest_checkpoint / file_name)
    (latest_checkpoint / ".0000.raytrainer-partial").write_bytes(b"partial write")
    (latest_checkpoint.parent / "checkpoint_manager_snapshot.json").write_bytes(b"")
    caplog.set_level("INFO", "raytrainer")
    train_in_process(config)
    assert "Resuming from step 2" in caplog.text
    assert not latest_checkpoint.exists()
    assert_runs_equal(config, train_baseline(make_config))


def test_resume_without_valid_checkpoint_fails_instead_of_restarting(make_config):
    config = make_config({"checkpoint.every_steps": 1})
    train_until_interrupted(config, 5)
    directory = get_checkpoints_directory(config)
    message = rf"No .*checkpoint.* {re.escape(str(directory))}"
    for path in directory.glob("*/*/weights.safetensors"):
        flip_bit(path)
    paths_before = sorted(directory.rglob("*"))
    with pytest.raises(StorageError, match=message):
        train_in_process(config)
    assert sorted(directory.rglob("*")) == paths_before
    shutil.rmtree(directory)
    with pytest.raises(StorageError, match=message):
        train_in_process(config)


def test_corrupt_best_checkpoint_falls_back_to_latest(make_config, caplog):
    config = make_config({"train": {"epochs": 4, "lr": 0, "head_lr": 0}})  # epoch 1 stays the best
    train_until_interrupted(config, 10)
    best_weights = (
        get_checkpoints_directory(config) / "launch-0001/step-00000003/weights.safetensors"
    )
    flip_bit(best_weights)
    assert train_in_process(config).metrics["best_epoch"] == 4
    assert str(best_weights) in caplog.text


def test_retention_keeps_best_and_last_two_checkpoints_and_user_files(make_config):
    config = make_config(
        {"train.epochs": 8, "checkpoint": {"keep": 2, "every_steps": 2, "metric": "loss"}}
    )
    train_until_interrupted(config, 2)
    directory = get_checkpoints_directory(config)
    user_files = [directory / "notes.txt", directory / "launch-0001/step-00000002/user.safetensors"]
    for path in user_files:
        path.write_text("user data")
    train_in_process(config)
    retained_steps = {int(name[-8:]) for name in get_checkpoint_store(config).list_names()}
    records = sorted(read_epoch_records(config), key=lambda record: record["valid"]["loss"])
    assert retained_steps >= {22, 24, records[0]["step"], records[1]["step"]}
    assert len(retained_steps) <= 4
    assert all(path.exists() for path in user_files)
    assert len(list(directory.rglob("frozen.safetensors"))) == 1


def test_full_disk_is_reported_and_last_checkpoint_is_kept(make_config, monkeypatch):
    config = make_config()
    train_until_interrupted(config, 2)

    def raise_no_space(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    def run_job_with_full_disk(job):
        with monkeypatch.context() as patch:
            runtime = StopAtStepRuntime()
            runtime.on_step_end = lambda _: patch.setattr(os, "fsync", raise_no_space)
            run_job(job, runtime)

    with pytest.raises(StorageError, match="disk is full"):
        train_with_launcher(config, run_job_with_full_disk)
    assert read_last_checkpoint(config).state["step"] == 2
    train_in_process(config)
    assert_runs_equal(config, train_baseline(make_config))


def test_slow_checkpoint_writes_are_serialized_and_snapshot_their_step(make_config, monkeypatch):
    write_file = CheckpointStore.write_file
    paths_in_flight, in_flight_counts = set(), []

    def write_file_slowly(store, path, data):
        paths_in_flight.add(path)
        in_flight_counts.append(len(paths_in_flight))
        time.sleep(0.1)
        paths_in_flight.remove(path)
        return write_file(store, path, data)

    config = make_config({"checkpoint.every_steps": 1})
    with monkeypatch.context() as patch:
        patch.setattr(CheckpointStore, "write_file", write_file_slowly)
        train_until_interrupted(config, 5)
    assert max(in_flight_counts) == 1
    # Resume from step 4, which was written while step 5 ran.
    shutil.rmtree(get_checkpoints_directory(config) / "launch-0001/step-00000005")
    train_in_process(config)
    assert_runs_equal(config, train_baseline(make_config))


def test_s3_run_survives_outage_and_loads_from_s3(make_config, corpus, s3, caplog):
    def simulate_outage():
        with s3.simulate_outage():
            time.sleep(4)

    def start_outage_at_step_3(key):
        if "step-00000003" in key:
            s3.on_write = None
            threading.Thread(target=simulate_outage).start()

    s3.on_write = start_outage_at_step_3
    config = make_config({"storage": "s3://bucket/outage", "scaling.max_failures": 0})
    train_in_process(config)
    assert "Storage cannot be reached" in caplog.text
    assert_runs_equal(config, train_baseline(make_config))
    for url in ("s3://bucket/outage/run", "s3://bucket/outage/run/model/"):
        assert raytrainer.load(url).evaluate(corpus / "test.csv")["clips"] == 6
    second_config = make_config({"name": "second", "model.encoder": "s3://bucket/outage/run"})
    assert train_in_process(second_config).metrics["steps"] == 6
