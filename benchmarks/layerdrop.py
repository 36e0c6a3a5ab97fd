"""Measures the step time of each LayerDrop mode on 2 workers with one core each.

The modes differ by less than the timing drift between runs on a shared machine, so their steps
are interleaved.
"""

import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from benchmarks import corpora
from benchmarks.common import create_parser, describe_environment, print_table
from raytrainer.config import load_config
from raytrainer.models.batch import ClipInput, Stage
from raytrainer.models.builder import build_classifier
from raytrainer.models.feature_cache import NullFeatureCache
from raytrainer.models.packed_model import PackedModel
from raytrainer.models.pretrained import read_pretrained
from raytrainer.ops import create_ops
from raytrainer.ops.precision import DTYPES, resolve_precision
from raytrainer.runs.state import TrainingState
from raytrainer.tasks.utterance import UtteranceTask
from raytrainer.training.allocator import ALLOCATOR_ENVIRONMENT
from raytrainer.training.data_loader import Example, Microbatch
from raytrainer.training.optimizer import Optimizer
from raytrainer.training.runtime import Runtime
from raytrainer.training.train_step import GradientAccumulator

# The first mode is the baseline.
OVERRIDES_BY_MODE: dict[str, dict[str, Any]] = {
    "The same layers on both workers (the default)": {},
    "Each worker's own layers, found as unused parameters": {"model.layerdrop_sync": False},
    "Off": {"model.layerdrop": 0},
}
WORLD_SIZE = 2
CLIPS_PER_WORKER = 4
CLIP_SECONDS = 3
WARMUP_STEP_COUNT = 2
BOOTSTRAP_SAMPLE_COUNT = 2000


def create_examples(model: PackedModel, rank: int) -> list[Example]:
    """Return random clips for worker `rank`, with their features precomputed by `model`.

    Training reads such features from its cache in every epoch after the first.
    """
    waveforms = torch.randn(CLIPS_PER_WORKER, CLIP_SECONDS * model.frame_spec.sample_rate)
    clips = model.precompute([ClipInput(waveform) for waveform in waveforms], Stage.FEATURES)
    rng = np.random.default_rng(rank)
    return [
        Example(
            clip=clip,
            cache_index=None,
            targets=np.array([index % 2]),
            weights=np.ones(1, np.float32),
            mask=model.encoder.sample_mask(model.count_frames(clip), rng),
            seconds=CLIP_SECONDS,
            position=(0, index),
        )
        for index, clip in enumerate(clips)
    ]


def create_step_timer(encoder_directory: Path, overrides: dict[str, Any]) -> Callable[[int], float]:
    """Build a classifier on `encoder_directory` with the config `overrides`.

    Returns a function that runs the given training step and returns its duration in seconds.
    """
    config = load_config({"data": {"train": "."}}, overrides)
    runtime = Runtime(torch.device("cpu"))
    pretrained = read_pretrained(str(encoder_directory))
    model = build_classifier(pretrained, config, UtteranceTask.head_suffix, ["a", "b"])
    model.freeze(config.model.freeze)
    model.set_ops(create_ops(runtime.device, DTYPES[resolve_precision("auto", runtime.device)]))
    accumulator = GradientAccumulator(config, model, runtime)
    optimizer = Optimizer(model, config.train, TrainingState())
    examples = create_examples(model, runtime.rank)

    def time_step(step: int) -> float:
        dist.barrier()
        start_time = time.monotonic()
        microbatch = Microbatch(examples, model, NullFeatureCache())
        accumulator.accumulate(step, [microbatch], loss_factor=1)
        optimizer.step(config.train.lr, config.train.head_lr)
        dist.barrier()
        return time.monotonic() - start_time

    return time_step


def print_results(step_seconds: np.ndarray) -> None:
    """Print each mode's mean of `step_seconds` [steps, modes], and its ratio to the baseline's."""
    step_count = len(step_seconds)
    rng = np.random.default_rng(0)
    step_indices = rng.integers(step_count, size=(BOOTSTRAP_SAMPLE_COUNT, step_count))
    bootstrap_means = step_seconds[step_indices].mean(axis=1)  # [samples, modes]
    bootstrap_ratios = bootstrap_means / bootstrap_means[:, :1]
    intervals = np.percentile(bootstrap_ratios, [2.5, 97.5], axis=0).T  # [modes, 2]
    means = step_seconds.mean(axis=0)
    print_table(
        ["LayerDrop 0.1", "Seconds per step", "The default's speedup", "95% interval"],
        [
            (mode, f"{mean:.2f}", f"{mean / means[0]:.2f}x", f"{lower:.2f} to {upper:.2f}")
            for mode, mean, (lower, upper) in zip(OVERRIDES_BY_MODE, means, intervals, strict=True)
        ],
    )


def run_worker(rank: int, encoder_directory: Path, step_count: int) -> None:
    """Time `step_count` steps of each mode as worker `rank`. Rank 0 prints the results."""
    torch.set_num_threads(1)
    rendezvous_url = f"file://{encoder_directory}.rendezvous"
    dist.init_process_group("gloo", rendezvous_url, rank=rank, world_size=WORLD_SIZE)
    step_timers = [
        create_step_timer(encoder_directory, overrides) for overrides in OVERRIDES_BY_MODE.values()
    ]
    step_seconds = [
        [time_step(step) for time_step in step_timers]
        for step in range(WARMUP_STEP_COUNT + step_count)
    ]
    if rank == 0:
        print_results(np.array(step_seconds[WARMUP_STEP_COUNT:]))
    dist.destroy_process_group()


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("--steps", type=int, default=40, help="the number of timed steps per mode")
    step_count = parser.parse_args().steps
    print(describe_environment(), flush=True)
    os.environ.update(ALLOCATOR_ENVIRONMENT)
    with tempfile.TemporaryDirectory() as directory:
        encoder_directory = corpora.get_or_create_encoder(Path(directory), "base")
        torch.multiprocessing.spawn(run_worker, (encoder_directory, step_count), nprocs=WORLD_SIZE)


if __name__ == "__main__":
    main()
