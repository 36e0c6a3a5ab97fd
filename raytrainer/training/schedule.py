"""The learning rate schedule: a function of the step and of past validation errors."""

import itertools
import math
from collections.abc import Sequence

from raytrainer.config import TrainConfig


def compute_learning_rates(
    config: TrainConfig, step: int, total_steps: int, validation_errors: Sequence[float]
) -> tuple[float, float]:
    """Return the encoder's and the head's learning rate for `step`, which counts from 0.

    `validation_errors` has one value for each finished epoch. Only `newbob` uses it.
    """
    warmup_steps = round(config.warmup * total_steps)
    progress = (step - warmup_steps) / max(total_steps - warmup_steps, 1)
    if step < warmup_steps:
        factor = (step + 1) / warmup_steps
    elif config.schedule == "linear":
        factor = 1 - progress
    elif config.schedule == "cosine":
        factor = (1 + math.cos(math.pi * progress)) / 2
    else:
        factor = 1
    plateau_count = 0
    if config.schedule == "newbob":
        plateau_count = sum(
            previous == 0 or (previous - current) / previous < config.newbob.threshold
            for previous, current in itertools.pairwise(validation_errors)
        )
    return (
        config.lr * factor * config.newbob.factor**plateau_count,
        config.head_lr * factor * config.newbob.head_factor**plateau_count,
    )
