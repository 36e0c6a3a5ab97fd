"""Global batches, and their division among ranks and into microbatches."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from raytrainer.data.sampler import GlobalBatchSampler, partition_by_cost, split_microbatches


@given(
    durations=st.lists(st.floats(0.01, 30), min_size=1, max_size=40),
    batch_size=st.integers(1, 12),
    world_size=st.integers(1, 5),
    max_seconds=st.floats(1, 60),
)
def test_each_clip_is_sampled_once_per_epoch(durations, batch_size, world_size, max_seconds):
    durations = np.array(durations)
    sampler = GlobalBatchSampler(np.arange(len(durations)), batch_size, seed=3)
    for epoch in (1, 0):
        sampled_indices = []
        for step in range(sampler.steps_per_epoch):
            batch = np.array(sampler.get_batch(epoch * sampler.steps_per_epoch + step))
            for local_indices in partition_by_cost(durations[batch], world_size):
                local_batch = batch[local_indices].tolist()
                for microbatch in split_microbatches(local_batch, durations.item, max_seconds):
                    assert len(microbatch) == 1 or durations[microbatch].sum() <= max_seconds + 1e-9
                    sampled_indices += microbatch
        assert sorted(sampled_indices) == list(range(len(durations)))


def test_partition_balances_cost_instead_of_clip_count():
    assert partition_by_cost([1, 1, 9, 1, 1], world_size=2) == [[2], [0, 1, 3, 4]]


def test_order_differs_between_epochs():
    sampler = GlobalBatchSampler(np.arange(50), batch_size=50, seed=0)
    assert sampler.get_batch(0) != sampler.get_batch(1)
