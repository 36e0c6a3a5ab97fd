"""Prefetches this worker's part of each step, as microbatches that are ready to upload."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from raytrainer.config import TrainConfig
from raytrainer.data.audio.reader import AudioReader
from raytrainer.data.corpus import Corpus
from raytrainer.data.dataset import ExampleSpec, TrainingDataset
from raytrainer.data.prefetch import prefetch_map
from raytrainer.data.sampler import GlobalBatchSampler, partition_by_cost, split_microbatches
from raytrainer.models.batch import ClipInput, ClipMask, PackedBatch
from raytrainer.models.feature_cache import NullFeatureCache
from raytrainer.models.packed_model import PackedModel
from raytrainer.ops.transfer import StagedTensors
from raytrainer.seeding import Stream, create_rng
from raytrainer.tasks import Task
from raytrainer.training.job import Job
from raytrainer.training.runtime import Runtime


@dataclass(frozen=True)
class Example:
    clip: ClipInput
    cache_index: int | None  # None if it is cropped or augmented
    targets: np.ndarray  # [outputs] class indices
    weights: np.ndarray  # [outputs] loss weights
    mask: ClipMask
    seconds: float
    position: tuple[int, int]  # the step, and the index in its global batch


class MicrobatchTensors(NamedTuple):
    batch: PackedBatch
    targets: Tensor  # [outputs]
    weights: Tensor  # [outputs]


class Microbatch:
    """The examples of one forward pass. They are packed eagerly unless there is a cache miss."""

    def __init__(self, examples: list[Example], model: PackedModel, cache: NullFeatureCache):
        self.examples, self._model, self._cache = examples, model, cache
        self.weight = sum(float(example.weights.sum(dtype=np.float64)) for example in examples)
        self.seconds = sum(example.seconds for example in examples)
        is_ready = all(example.clip.stage == cache.stage for example in examples)
        self._staged = self._stage() if is_ready else None

    def get_clips(self) -> list[ClipInput]:
        """Return the clips at the cache's stage, and compute those that are not cached."""
        indices = [example.cache_index for example in self.examples]
        return self._cache.get_or_compute([example.clip for example in self.examples], indices)

    def upload(self) -> MicrobatchTensors:
        return (self._staged or self._stage()).upload()

    def _stage(self) -> StagedTensors[MicrobatchTensors]:
        tensors = MicrobatchTensors(
            self._model.pack(self.get_clips(), [example.mask for example in self.examples]),
            torch.from_numpy(np.concatenate([example.targets for example in self.examples])),
            torch.from_numpy(np.concatenate([example.weights for example in self.examples])),
        )
        return StagedTensors(tensors, self._model.ops.device)


def compute_class_weights(config: TrainConfig, corpus: Corpus, task: Task) -> np.ndarray:
    """Return the [labels] loss weights that `config.class_weights` asks for on `corpus`."""
    if config.class_weights == "balanced":
        durations = corpus.get_label_durations()
        class_indices = [task.label_to_index[label] for label in durations["label"].to_pylist()]
        totals = np.bincount(class_indices, task.get_loss_weights(durations["seconds"].to_numpy()))
        return (totals.mean() / totals).astype(np.float32)
    return np.array(
        [(config.class_weights or {}).get(label, 1) for label in task.labels], np.float32
    )


class DataLoader:
    """Every rank samples the same global batch, and loads only its own partition of it."""

    def __init__(
        self,
        job: Job,
        sampler: GlobalBatchSampler,
        model: PackedModel,
        task: Task,
        reader: AudioReader,
        cache: NullFeatureCache,
        runtime: Runtime,
    ) -> None:
        self._config, self._sampler, self._model, self._task = job.config, sampler, model, task
        self._cache, self._runtime, self.batch_size = cache, runtime, job.config.train.batch_size
        corpus = job.splits.corpora["train"]
        self._dataset = TrainingDataset(job.config, corpus, job.splits.noise, reader)
        self._class_weights = compute_class_weights(job.config.train, corpus, task)

    def iterate_steps(self, start: int, stop: int) -> Iterator[list[Microbatch]]:
        """Yield this worker's microbatches for each step in `range(start, stop)`."""
        return prefetch_map(self._load_step, range(start, stop), prefetch_count=4, thread_count=4)

    def _load_step(self, step: int) -> list[Microbatch]:
        specs = [
            self._dataset.sample_spec(step, *item)
            for item in enumerate(self._sampler.get_batch(step))
        ]
        partition = partition_by_cost([spec.seconds for spec in specs], self._runtime.world_size)
        examples = [self._load_example(specs[index]) for index in partition[self._runtime.rank]]
        if not examples:
            # DDP waits for every rank's backward pass, so run one frame with a loss weight of 0.
            silence = self._make_example(ClipInput(torch.zeros(1)), specs[0])
            examples = [replace(silence, cache_index=None, weights=silence.weights * 0, seconds=0)]
        groups = split_microbatches(
            examples, lambda e: e.seconds, self._config.train.max_batch_seconds
        )
        return [Microbatch(group, self._model, self._cache) for group in groups]

    def _load_example(self, spec: ExampleSpec) -> Example:
        clip = self._cache.get(spec.cache_index)
        clip = clip or ClipInput(torch.from_numpy(self._dataset.load_waveform(spec)))
        return self._make_example(clip, spec)

    def _make_example(self, clip: ClipInput, spec: ExampleSpec) -> Example:
        frame_count = self._model.count_frames(clip)
        targets = self._task.make_targets(spec.timeline, frame_count)
        rng = create_rng(self._config.seed, Stream.MASK, *spec.position)
        mask = self._model.encoder.sample_mask(frame_count, rng)
        weights = self._class_weights[targets]
        return Example(clip, spec.cache_index, targets, weights, mask, spec.seconds, spec.position)
