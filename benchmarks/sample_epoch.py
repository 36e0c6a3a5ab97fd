"""Reads a manifest and partitions one epoch's batches among workers, without opening any audio.

`benchmarks.data manifest` measures this process: python -m benchmarks.sample_epoch MANIFEST
"""

import sys

import numpy as np

from raytrainer.config import ReadingConfig
from raytrainer.data.manifests import read_rows
from raytrainer.data.sampler import GlobalBatchSampler, partition_by_cost

BATCH_SIZE = 64
WORLD_SIZE = 8
SEED = 0


def main() -> None:
    table = read_rows(sys.argv[1], ReadingConfig(), labelled=True)
    durations = table["duration"].to_numpy()
    sampler = GlobalBatchSampler(np.arange(len(table)), BATCH_SIZE, SEED)
    for step in range(sampler.steps_per_epoch):
        partition_by_cost(durations[sampler.get_batch(step)], WORLD_SIZE)


if __name__ == "__main__":
    main()
