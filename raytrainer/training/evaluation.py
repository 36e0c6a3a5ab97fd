"""Distributed evaluation: each rank runs the model on its shard of a split."""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from raytrainer.data.audio.reader import AudioReader
from raytrainer.data.corpus import Clip
from raytrainer.data.sampler import partition_by_cost
from raytrainer.inference.predictor import PredictionRow
from raytrainer.inference.windowed_inference import WindowedInference
from raytrainer.models.feature_cache import NullFeatureCache
from raytrainer.models.packed_model import PackedModel
from raytrainer.records import Scores
from raytrainer.tasks import Task
from raytrainer.tasks.metrics import MetricAccumulator
from raytrainer.training.calibration import (
    LogitBuffer,
    OutputSampler,
    fit_temperature,
    fold_temperature,
)
from raytrainer.training.job import Job
from raytrainer.training.runtime import Runtime

# Evaluation saves no activations, so a batch can be this many times a training microbatch.
_GPU_BATCH_FACTOR = 4


class Evaluator:
    """Its methods are collectives, and return the same value on every rank."""

    def __init__(
        self,
        job: Job,
        runtime: Runtime,
        model: PackedModel,
        task: Task,
        reader: AudioReader,
        cache: NullFeatureCache,
    ) -> None:
        self._corpora, self._runtime = job.splits.corpora, runtime
        self._model, self._task, self._reader, self._cache = model, task, reader, cache
        self._batch_seconds = job.config.train.max_batch_seconds
        if model.ops.is_launch_bound:
            self._batch_seconds *= _GPU_BATCH_FACTOR

    def validate(self) -> Scores:
        """Return the model's scores on the validation split."""
        rows = self._map_logits("valid", self._cache, self._task.compute_clip_statistics)
        return MetricAccumulator(rows, self._task.labels).compute_scores()

    def calibrate_and_validate(self) -> tuple[float, Scores]:
        """Fit a temperature on the validation split, and fold it into the model's head.

        Return it with the calibrated model's validation scores. The model runs once per clip.
        """
        corpus, runtime, task = self._corpora["valid"], self._runtime, self._task
        sampler = OutputSampler(task, corpus)
        local_samples = {}
        with contextlib.closing(LogitBuffer(len(task.labels))) as buffer:
            for index, clip, logits in self._compute_local_logits("valid", self._cache):
                local_samples[index] = sampler.sample_outputs(index, clip, logits)
                buffer.append(logits)
            samples = runtime.all_gather_sorted(local_samples)
            temperature = fit_temperature(samples) if runtime.rank == 0 else 1.0
            temperature = runtime.all_gather(temperature)[0]
            # The loss depends on the temperature, and so do a frame task's decoded segments.
            local_rows = {}
            clips = corpus.take(list(local_samples))
            for index, clip, logits in zip(local_samples, clips, buffer, strict=True):
                local_rows[index] = task.compute_clip_statistics(logits / temperature, clip)
                runtime.send_heartbeat()
        fold_temperature(self._model, temperature)
        rows = runtime.all_gather_sorted(local_rows)
        return temperature, MetricAccumulator(rows, task.labels).compute_scores()

    def predict_test_split(self) -> list[PredictionRow]:
        """Return each test clip's prediction with its reference; none without a test split."""
        if "test" not in self._corpora:
            return []
        make_row = partial(self._task.make_prediction_row, has_references=True)
        return self._map_logits("test", NullFeatureCache(), make_row)

    def _map_logits[T](
        self, split: str, cache: NullFeatureCache, function: Callable[[np.ndarray, Clip], T]
    ) -> list[T]:
        """Return `function(logits, clip)` for each clip of `split`, in the split's order."""
        local_results = {
            index: function(logits, clip)
            for index, clip, logits in self._compute_local_logits(split, cache)
        }
        return self._runtime.all_gather_sorted(local_results)

    def _compute_local_logits(
        self, split: str, cache: NullFeatureCache
    ) -> Iterator[tuple[int, Clip, np.ndarray]]:
        """Yield the index in `split`, the clip and the logits of each clip in this rank's shard."""
        corpus, runtime = self._corpora[split], self._runtime
        inference = WindowedInference(
            self._model,
            self._task,
            self._reader,
            self._batch_seconds,
            cache,
            lambda _: runtime.send_heartbeat(),
        )
        local_indices = partition_by_cost(corpus.durations, runtime.world_size)[runtime.rank]
        # In the cache, the validation clips follow the training clips.
        cache_indices = [len(self._corpora["train"]) + index for index in local_indices]
        outputs = inference.compute_logits(
            zip(cache_indices, corpus.take(local_indices), strict=True)
        )
        for index, (clip, logits) in zip(local_indices, outputs, strict=True):
            yield index, clip, logits
