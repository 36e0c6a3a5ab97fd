"""The Python API. Slow imports (torch, Ray) are deferred until the config has been validated."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

from raytrainer.config import Config, Kernels, Precision, load_config
from raytrainer.observer import Observer
from raytrainer.result import Result

if TYPE_CHECKING:
    from raytrainer.driver.cluster import Cluster
    from raytrainer.inference.classifier import Classifier
    from raytrainer.inference.sharding import InferenceJob

ConfigSource = str | os.PathLike[str] | Mapping[str, Any] | Config


def train(
    config: ConfigSource,
    overrides: Mapping[str, Any] | None = None,
    callbacks: Sequence[Callable[[dict[str, Any]], object]] = (),
) -> Result:
    """Train a model, evaluate the best checkpoint on `data.test`, and export it.

    A repeated call resumes the run, or returns its result if it is finished. Training uses the
    caller's Ray connection, else a running cluster, else a local cluster that is stopped on return.

    Args:
        config: The path of a YAML file, a nested dict or a `Config`.
        overrides: Values that replace those in `config`, by dotted key: `{"scaling.workers": 4}`.
        callbacks: Called in this process with each epoch's record from `metrics.jsonl`. If one
            raises, the workers are stopped and the exception propagates to the caller.
    """
    config = load_config(config, overrides)
    from raytrainer.driver.run import run_driver
    from raytrainer.report.training_observer import TrainingObserver

    with TrainingObserver(callbacks) as observer:
        return run_driver(config, _open_ray_cluster, observer)


def check(config: ConfigSource, overrides: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """Run the preflight checks of `train` without starting Ray, and return the data audit.

    `config` and `overrides` are as in `train`.
    """
    config = load_config(config, overrides)
    from raytrainer.driver.preflight import run_preflight
    from raytrainer.report.console import ConsoleObserver

    with ConsoleObserver() as observer:
        return run_preflight(config, observer).audit


def load(
    model: str | os.PathLike[str],
    precision: Precision = "auto",
    device: str | None = None,
    kernels: Kernels = "auto",
) -> "Classifier":
    """Load a trained model for prediction and evaluation.

    Args:
        model: A run directory, its `model/` directory, an `s3://` URI of either, or a Hub id.
        precision: The compute precision. `auto` is the fastest that the hardware supports.
        device: A torch device name. Default: a GPU if there is one, else the CPU.
        kernels: The kernel implementation, as in the config key `model.kernels`.
    """
    from raytrainer.inference.classifier import Classifier

    return Classifier(os.fspath(model), precision, device, predict_on_ray, kernels=kernels)


def compare(*runs: str | os.PathLike[str]) -> dict[str, Any]:
    """Compare the finished runs in the directories `runs`.

    Returns their scores, the config values that differ, and a significance test of each run's
    score against the first run's.
    """
    from raytrainer.report.comparison import compare_runs

    return compare_runs([os.fspath(run_path) for run_path in runs])


def doctor(
    config: ConfigSource | None = None, overrides: Mapping[str, Any] | None = None
) -> dict[str, Any]:
    """Return library versions, local devices, and the kernels that `config` selects on each device.

    On a GPU, the kernel self-test runs even if a result is cached. `overrides` is as in `train`.
    """
    # No data is read, so a placeholder satisfies the required key.
    config = load_config(config or {}, {**(overrides or {}), "data.train": "."})
    from raytrainer import __version__
    from raytrainer.driver.doctor import diagnose_environment
    from raytrainer.report.console import ConsoleObserver

    with ConsoleObserver():
        return {"raytrainer": __version__, **diagnose_environment(config)}


def predict_on_ray(job: "InferenceJob", observer: Observer) -> Iterator[dict[str, Any]]:
    """Run `job` on Ray workers, reporting progress to `observer`. Ray is imported on first use."""
    from raytrainer.backend.batch_inference import predict_on_ray

    return predict_on_ray(job, observer)


def _open_ray_cluster(
    config: Config, run_count: int, observer: Observer
) -> AbstractContextManager["Cluster"]:
    """Open the Ray cluster. Ray is imported here, so a run that fails preflight never loads it."""
    from raytrainer.backend.launcher import open_ray_cluster

    return open_ray_cluster(config, run_count, observer)
