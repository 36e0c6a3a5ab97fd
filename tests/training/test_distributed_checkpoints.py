"""Saving, loading and resuming with several ranks. `run_job_*` functions run in the workers."""

import time
from functools import partial
from types import SimpleNamespace
from unittest import mock

import pytest
import torch.distributed as dist

from raytrainer.storage import StoragePath
from raytrainer.training import checkpoint_scheduler
from tests.support import (
    assert_runs_equal,
    read_epoch_records,
    read_last_checkpoint,
    run_job_on_cpu,
    train_in_process,
    train_on_gloo,
    train_until_interrupted,
)

ALL_AUGMENTATIONS = {name: {} for name in ("noise", "drop_freq", "drop_chunk", "speed")}


@pytest.mark.parametrize("world_size", [1, 2, 3])
def test_resumed_run_is_bit_equal_to_uninterrupted_run(make_config, world_size):
    settings = {
        "model": {"layerdrop": 0.3, "time_mask": 0.3},
        "augment": ALL_AUGMENTATIONS,
        "train": {"epochs": 3, "schedule": "newbob"},
    }
    baseline, resumed = (make_config(settings | {"name": name}) for name in ("baseline", "resumed"))
    train_on_gloo(baseline, world_size)
    for stop_step in (2, 6):
        train_until_interrupted(resumed, stop_step, world_size)
        assert read_last_checkpoint(resumed).name.endswith(f"step-{stop_step:08d}")
    assert train_on_gloo(resumed, world_size).metrics["restarts"] == 2
    assert_runs_equal(resumed, baseline)


def test_resume_with_different_world_size_reproduces_losses(make_config):
    settings = {"model.dropout": 0, "augment": ALL_AUGMENTATIONS}
    baseline, resumed = (make_config(settings | {"name": name}) for name in ("baseline", "resumed"))
    train_in_process(baseline)
    train_until_interrupted(resumed, 2, world_size=3)
    train_on_gloo(resumed, 2)
    actual = [record["train_loss"] for record in read_epoch_records(resumed)]
    expected = [record["train_loss"] for record in read_epoch_records(baseline)]
    assert actual == pytest.approx(expected, abs=1e-4)


def append_to_log(log_file, path):
    with log_file.open("a") as file:
        print(dist.get_rank(), path, file=file)


def read_log(log_file):
    """Return the (rank, path) pairs that `append_to_log` wrote."""
    entries = (line.split(" ", 1) for line in log_file.read_text().splitlines())
    return [(int(rank), path) for rank, path in entries]


def run_job_with_clock_skew(job, log_file):
    """Log writes. A checkpoint is due after nearly every step on rank 0, and never on rank 1."""
    clock_speed = 1000 if dist.get_rank() == 0 else 0
    skewed_time = SimpleNamespace(monotonic=lambda: time.monotonic() * clock_speed)
    write_bytes = StoragePath.write_bytes

    def log_write(path, data):
        append_to_log(log_file, path)
        return write_bytes(path, data)

    with (
        mock.patch.object(checkpoint_scheduler, "time", skewed_time),
        mock.patch.object(StoragePath, "write_bytes", log_write),
    ):
        return run_job_on_cpu(job)


def test_only_rank_0_writes_each_file_once_despite_clock_skew(make_config, tmp_path):
    config = make_config({"checkpoint.every_minutes": 0.01, "train.epochs": 30})
    log_file = tmp_path / "writes.log"
    train_on_gloo(config, 2, partial(run_job_with_clock_skew, log_file=log_file))
    writes = read_log(log_file)
    assert {rank for rank, _ in writes} == {0}
    paths = [path for _, path in writes if not path.endswith("metrics.jsonl")]
    assert len(paths) == len(set(paths))
    assert sum(path.endswith("checkpoint.json") for path in paths) > 5
    assert [record["epoch"] for record in read_epoch_records(config)] == list(range(1, 31))


def run_job_and_log_downloads(job, log_file):
    """Log each file that is passed to `open_local_directory`, which downloads remote files."""
    open_local_directory = StoragePath.open_local_directory

    def log_download(directory, *file_names):
        for file_name in file_names:
            append_to_log(log_file, directory / file_name)
        return open_local_directory(directory, *file_names)

    with mock.patch.object(StoragePath, "open_local_directory", log_download):
        return run_job_on_cpu(job)


def test_one_rank_per_node_downloads_each_checkpoint_file_once(make_config, tmp_path):
    config, log_file = make_config(), tmp_path / "downloads.log"
    train_until_interrupted(config, 2)  # so that there is optimizer state to load
    result = train_on_gloo(config, 3, partial(run_job_and_log_downloads, log_file=log_file))
    assert result.metrics["workers"] == 3
    expected_files = [
        "checkpoints/launch-0001/frozen.safetensors",
        "checkpoints/launch-0001/step-00000002/weights.safetensors",
        "checkpoints/launch-0001/step-00000002/optimizer.safetensors",
        f"{result.metrics['best_checkpoint']}/weights.safetensors",
    ]
    expected = [(0, f"{result.path}/{file}") for file in expected_files]
    assert sorted(read_log(log_file)) == sorted(expected)
