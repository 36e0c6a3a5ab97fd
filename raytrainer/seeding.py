"""Random generators derived from (seed, stream, position), so checkpoints need no RNG state."""

from enum import IntEnum

import numpy as np


class Stream(IntEnum):
    """The purpose of a generator. Stored runs depend on these values, so they must not change."""

    ORDER = 0
    EXAMPLE = 1
    AUGMENT = 2
    MASK = 3
    LAYERDROP = 4
    DROPOUT = 5
    SPLIT = 6


def create_rng(seed: int, stream: Stream, *position: int) -> np.random.Generator:
    """Return an independent generator for `seed`, `stream` and `position`, such as a step index."""
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(stream, *position)))
