"""Helpers that train without Ray, in this process or on gloo, and read the run directory."""

import contextlib
import csv
import json
import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor
from datetime import timedelta
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from benchmarks.crash_points.trials import PRELOADED_MODULES
from benchmarks.without_ray import open_in_process_cluster
from raytrainer.driver.cluster import Cluster
from raytrainer.driver.run import run_driver
from raytrainer.errors import Interrupted
from raytrainer.models.feature_cache import NullFeatureCache
from raytrainer.observer import Observer
from raytrainer.runs.checkpoints import CheckpointStore
from raytrainer.runs.resume import load_model
from raytrainer.storage import StoragePath, run_files
from raytrainer.training.runtime import Runtime
from raytrainer.training.worker import Worker, run_job

REPOSITORY_ROOT = Path(__file__).parents[1]
CPU = torch.device("cpu")
# The source of a sitecustomize module, which every Python process of a run imports, Ray's
# included. It logs each host that is resolved or connected to, and blocks all but loopback.
SOCKET_AUDIT_HOOK_SOURCE = """
import os, sys
def audit_socket_event(event, arguments):
    address = arguments[1] if event == "socket.connect" else arguments
    if event in ("socket.connect", "socket.getaddrinfo") and isinstance(address, tuple):
        with open(os.environ["CONNECTION_LOG"], "a") as file:
            print(address[0], file=file)
        if address[0] not in (None, "127.0.0.1", "::1", "localhost"):
            raise OSError(f"connection to non-loopback host {address[0]} is blocked")
sys.addaudithook(audit_socket_event)
"""
LOOPBACK_HOSTS = {"None", "127.0.0.1", "::1", "localhost"}
_FORKSERVER_CONTEXT = multiprocessing.get_context("forkserver")
_FORKSERVER_CONTEXT.set_forkserver_preload(["tests.support", *PRELOADED_MODULES])


def _run_in_process_group(rank, world_size, store_path, function, arguments):
    torch.set_num_threads(1)
    dist.set_debug_level(dist.DebugLevel.DETAIL)  # checks that the ranks' collectives match
    dist.init_process_group("gloo", f"file://{store_path}", timedelta(seconds=60), world_size, rank)
    try:
        return function(*arguments)
    finally:
        dist.destroy_process_group()


def run_on_gloo(world_size, function, *arguments):
    """Call `function(*arguments)` in `world_size` new processes. Return the results by rank."""
    with (
        tempfile.TemporaryDirectory() as directory,
        ProcessPoolExecutor(world_size, _FORKSERVER_CONTEXT) as pool,
    ):
        store_path = f"{directory}/store"
        futures = [
            pool.submit(_run_in_process_group, rank, world_size, store_path, function, arguments)
            for rank in range(world_size)
        ]
        return [future.result() for future in futures]


class StopAtStepRuntime(Runtime, Observer):
    """Requests a stop, as Ctrl-C would, so that `stop_step` is the last step. None never stops."""

    def __init__(self, stop_step=None):
        super().__init__(CPU, self)
        self._stop_step = stop_step
        self._reported_step = None

    def on_step_end(self, progress):
        self._reported_step = progress.step

    def is_stop_requested(self):
        # The loop polls after it runs a step and before it reports that step.
        return self._stop_step is not None and self._reported_step == self._stop_step - 1


def run_job_on_cpu(job, stop_step=None):
    return run_job(job, StopAtStepRuntime(stop_step))


def run_job_and_compare_ranks(job):
    """Run `job`, and assert that all ranks have bit-equal weights after the last step."""
    runtime = Runtime(torch.device("cuda:0") if job.config.scaling.device == "cuda" else CPU)
    worker = Worker(job, runtime)
    state = worker.train(NullFeatureCache())
    rank_0_weights, *other_weights = runtime.all_gather(worker.model.network.state_dict())
    for weights in other_weights:
        assert_close(weights, rank_0_weights)
    return worker.evaluate_and_export(state, NullFeatureCache())


def train_in_process(config):
    return run_driver(config, open_in_process_cluster, Observer())


def train_with_launcher(config, launch):
    """Run the driver, which calls `launch(job)` in this process to start each worker group."""
    return run_driver(config, lambda *_: contextlib.nullcontext(Cluster(launch)), Observer())


def train_on_gloo(config, world_size, worker_function=run_job_on_cpu):
    """Run the driver, with `worker_function(job)` in `world_size` processes for each launch."""
    return train_with_launcher(config, lambda job: run_on_gloo(world_size, worker_function, job)[0])


def train_until_interrupted(config, stop_step, world_size=None):
    """Train up to `stop_step` and stop: on gloo, or in this process if `world_size` is None."""
    worker_function = partial(run_job_on_cpu, stop_step=stop_step)
    with pytest.raises(Interrupted):
        if world_size is None:
            train_with_launcher(config, worker_function)
        else:
            train_on_gloo(config, world_size, worker_function)


def train_baseline(make_config):
    """Train the default config without interruption, as the run `baseline`. Return its config."""
    config = make_config({"name": "baseline"})
    train_in_process(config)
    return config


def get_run_directory(config):
    """Return the `Path` of a run whose `config.storage` is local."""
    return Path(config.storage, config.name)


def get_checkpoint_store(config):
    return CheckpointStore(StoragePath(config.storage) / config.name)


def read_last_checkpoint(config):
    store = get_checkpoint_store(config)
    return store.read_checkpoint(store.list_names()[0])


def load_last_weights(config):
    model = load_model(get_checkpoint_store(config), read_last_checkpoint(config))
    return model.network.state_dict()


def read_epoch_records(config):
    """Parse `metrics.jsonl`. Unlike `read_history`, this fails if the file is missing."""
    file = StoragePath(config.storage) / config.name / run_files.METRICS
    return [json.loads(line) for line in file.read_bytes().splitlines()]


def read_learning_curve(config):
    """Return the fields of each epoch record that do not depend on timing or restarts."""
    return [
        (record["epoch"], record["step"], record["train_loss"], record["valid"])
        for record in read_epoch_records(config)
    ]


def assert_close(actual, expected, tolerance=0):
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)


def assert_runs_equal(actual_config, expected_config):
    """Assert that two runs have bit-equal final weights and equal learning curves."""
    assert_close(load_last_weights(actual_config), load_last_weights(expected_config))
    assert read_learning_curve(actual_config) == read_learning_curve(expected_config)


def read_csv_rows(manifest):
    """Return the rows of the CSV file `manifest` as dicts, with `path` made absolute."""
    rows = csv.DictReader(manifest.read_text().splitlines())
    return [row | {"path": str(manifest.parent / row["path"])} for row in rows]


def write_csv(path, rows):
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    return path
