"""Trains in this process, for tests and for machines without Ray.

python -m benchmarks.without_ray CONFIG [KEY=VALUE ...]
"""

import sys
from contextlib import AbstractContextManager, nullcontext

import torch

from raytrainer.config import Config, load_config, parse_overrides
from raytrainer.driver.cluster import Cluster
from raytrainer.driver.run import run_driver
from raytrainer.observer import Observer
from raytrainer.training.runtime import Runtime
from raytrainer.training.worker import run_job


class _StoppableRuntime(Runtime):
    _is_stop_requested = False

    def request_stop(self) -> None:
        self._is_stop_requested = True

    def is_stop_requested(self) -> bool:
        return self._is_stop_requested


def open_in_process_cluster(
    config: Config, run_count: int, observer: Observer
) -> AbstractContextManager[Cluster]:
    """Return a cluster that runs each job in the calling thread. Implements `OpenCluster`."""
    use_cuda = config.scaling.device != "cpu" and torch.cuda.is_available()
    device = torch.device("cuda:0" if use_cuda else "cpu")
    runtime = _StoppableRuntime(device, observer)
    return nullcontext(Cluster(lambda job: run_job(job, runtime), 1, runtime.request_stop))


def main() -> None:
    config = load_config(sys.argv[1], parse_overrides(sys.argv[2:]))
    run_driver(config, open_in_process_cluster, Observer())


if __name__ == "__main__":
    main()
