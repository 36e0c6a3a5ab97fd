"""The job that the driver sends to each worker, and the errors that both sides interpret."""

import re
from dataclasses import dataclass

import torch.distributed as dist

from raytrainer.config import Config
from raytrainer.data.sampler import GlobalBatchSampler
from raytrainer.data.splits.loading import Splits
from raytrainer.storage import StoragePath
from raytrainer.tasks import TASKS


@dataclass(frozen=True)
class Job:
    config: Config
    splits: Splits
    run_path: StoragePath
    launch: int
    checkpoint: str  # the name of the checkpoint to start from; a new run has one at step 0
    restart_count: int
    warnings: list[str]
    is_relaunch: bool  # whether this driver process has launched workers for the run before
    max_concurrent_runs: int  # how many jobs may share a node, this one included

    @property
    def log_prefix(self) -> str:
        """Distinguishes this job's log messages from those of concurrent folds."""
        return f"Fold {self.config.data.fold}: " if self.config.data.fold else ""


class FusedKernelError(Exception):
    """A worker raised an exception that the reference kernels may not raise."""


def is_lost_peer(error: Exception) -> bool:
    """Whether `error` is a collective's failure, which another worker's death causes."""
    return isinstance(error, dist.DistError) or (
        isinstance(error, RuntimeError) and bool(re.search("gloo|nccl", str(error), re.IGNORECASE))
    )


def create_sampler(config: Config, splits: Splits) -> tuple[GlobalBatchSampler, int]:
    """Return the sampler of training batches, and the run's total number of steps."""
    corpus, window_seconds = splits.corpora["train"], config.model.window_seconds
    indices = TASKS[config.task].get_epoch_indices(corpus, window_seconds)
    sampler = GlobalBatchSampler(indices, config.train.batch_size, config.seed)
    return sampler, config.train.max_steps or config.train.epochs * sampler.steps_per_epoch


def get_selection_metric(config: Config) -> str:
    """Return the name of the validation metric that selects the best checkpoint."""
    return config.checkpoint.metric or TASKS[config.task].metrics[0]
