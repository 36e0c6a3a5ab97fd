"""Training throughput with an S3 server that is throttled so that a checkpoint takes four epochs.

The trainer, with its checkpoint writer, runs without Ray on one core. The server, which would be
remote, has the other cores. Runs without checkpoints alternate with the throttled ones.
"""

import contextlib
import multiprocessing
import os
import tempfile
import threading
from collections.abc import Iterator
from multiprocessing.synchronize import Event
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import torch
import xxhash

from benchmarks import corpora
from benchmarks.common import create_parser, describe_environment, print_table, write_config
from benchmarks.s3_proxy import S3Proxy
from benchmarks.s3_server import BUCKET, run_s3_server
from benchmarks.without_ray import open_in_process_cluster
from raytrainer import demo
from raytrainer.config import load_config
from raytrainer.driver.run import run_driver
from raytrainer.observer import Observer
from raytrainer.records import EpochRecord
from raytrainer.runs.checkpoints import FROZEN_FILE, CheckpointStore
from raytrainer.runs.record_io import read_history
from raytrainer.storage import StoragePath, run_files
from raytrainer.training.checkpoint_scheduler import CheckpointScheduler

EPOCH_COUNT = 11
EPOCHS_PER_CHECKPOINT = 4
_SPAWN = multiprocessing.get_context("spawn")


class Measurement(NamedTuple):
    epoch_seconds: float  # the mean from epoch 2 on, since epoch 1 fills the feature cache
    pause_seconds: float  # the part of that spent waiting for checkpoints
    state_bytes: int
    outputs: tuple[object, ...]  # the exported weights' hash, and the epochs' losses and scores


class _EpochSignals(Observer):
    def __init__(self, first_epoch: Event, last_epoch: Event) -> None:
        self._first_epoch, self._last_epoch = first_epoch, last_epoch

    def on_validation_end(self, record: EpochRecord) -> None:
        (self._last_epoch if record["epoch"] == EPOCH_COUNT else self._first_epoch).set()


def _train(config_path: Path, storage: str, has_checkpoints: bool, signals: _EpochSignals) -> None:
    os.sched_setaffinity(0, {0})
    torch.set_num_threads(1)

    def save_last_epoch_only(scheduler: CheckpointScheduler) -> None:
        scheduler.has_unsaved_epoch = True  # the export then falls back to the last epoch

    without_checkpoints = mock.patch.multiple(
        CheckpointScheduler, on_epoch_end=save_last_epoch_only, is_save_due=lambda _: False
    )
    with contextlib.nullcontext() if has_checkpoints else without_checkpoints:
        run_driver(load_config(config_path, {"storage": storage}), open_in_process_cluster, signals)


def measure_run(
    config_path: Path,
    storage: str,
    has_checkpoints: bool = True,
    throttle: tuple[S3Proxy, float] | None = None,
) -> Measurement:
    """Train in `storage`. `throttle` is a proxy and its bytes per second from epoch 1's end on."""
    first_epoch, last_epoch = _SPAWN.Event(), _SPAWN.Event()

    def throttle_while_training(proxy: S3Proxy, bytes_per_second: float) -> None:
        first_epoch.wait()
        proxy.upload_bytes_per_second = bytes_per_second
        last_epoch.wait()  # the final save is not part of any epoch, so it need not be slow
        proxy.upload_bytes_per_second = None

    if throttle:
        threading.Thread(target=throttle_while_training, args=throttle, daemon=True).start()
    arguments = (config_path, storage, has_checkpoints, _EpochSignals(first_epoch, last_epoch))
    process = _SPAWN.Process(target=_train, args=arguments)
    process.start()
    process.join()
    if process.exitcode:
        raise SystemExit(f"Training in {storage} failed.")
    run_path = StoragePath(storage) / config_path.stem
    store, history = CheckpointStore(run_path), read_history(run_path)
    files = store.read_checkpoint(store.list_names()[0]).files
    weights = (run_path / run_files.MODEL / "model.safetensors").read_bytes()
    return Measurement(
        sum(record["train_seconds"] for record in history[1:]) / (EPOCH_COUNT - 1),
        sum(record["checkpoint_pause_seconds"] for record in history[1:]) / (EPOCH_COUNT - 1),
        sum(entry["size"] for name, entry in files.items() if name != FROZEN_FILE),
        (xxhash.xxh3_128_hexdigest(weights), [(r["train_loss"], r["valid"]) for r in history]),
    )


def compare_runs(directory: Path, proxy: S3Proxy, pair_count: int) -> Iterator[list[object]]:
    demo.write_encoder(directory / "encoder", num_hidden_layers=2)
    config_path = write_config(
        directory,
        "slow",
        data=corpora.write_conversational_corpus(None, directory, 2, batch_size=8),
        model={"encoder": directory / "encoder"},
        train={"epochs": EPOCH_COUNT, "fit_head": False},
    )
    on_disk = measure_run(config_path, f"{directory}/disk")
    for index in range(pair_count):
        baseline = measure_run(config_path, f"{directory}/baseline-{index}", has_checkpoints=False)
        bytes_per_second = on_disk.state_bytes / (EPOCHS_PER_CHECKPOINT * baseline.epoch_seconds)
        throttle = (proxy, bytes_per_second)
        throttled = measure_run(config_path, f"s3://{BUCKET}/{index}", throttle=throttle)
        yield [
            f"{on_disk.state_bytes / 1e6:.0f} MB at {bytes_per_second / 1e6:.1f} MB/s",
            f"{baseline.epoch_seconds:.2f} s",
            f"{throttled.epoch_seconds:.2f} s",
            f"{throttled.pause_seconds:.3f} s",
            f"{baseline.epoch_seconds / throttled.epoch_seconds:.1%}",
            throttled.outputs == on_disk.outputs,
        ]


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("--pairs", type=int, default=3)
    pair_count = parser.parse_args().pairs
    print(describe_environment(), flush=True)
    os.sched_setaffinity(0, os.sched_getaffinity(0) - {0})
    header = ["Checkpoint", "Epoch without", "Epoch with", "Paused", "Throughput", "Same outputs"]
    with tempfile.TemporaryDirectory() as directory, run_s3_server() as proxy:
        print_table(header, compare_runs(Path(directory), proxy, pair_count))


if __name__ == "__main__":
    main()
