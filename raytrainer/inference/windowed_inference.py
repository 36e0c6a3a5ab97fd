"""Batched sliding-window inference: logits for clips of any length, in bounded memory."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch

from raytrainer.data.audio.reader import AudioReader
from raytrainer.data.corpus import Clip
from raytrainer.data.prefetch import prefetch_map
from raytrainer.data.sampler import split_microbatches
from raytrainer.inference.windows import split_windows
from raytrainer.models.batch import ClipInput, PackedBatch
from raytrainer.models.feature_cache import NullFeatureCache
from raytrainer.models.packed_model import PackedModel
from raytrainer.ops.transfer import AsyncHostCopy, StagedTensors
from raytrainer.tasks import Task

IndexedClip = tuple[int | None, Clip]  # a clip's index in the feature cache, and the clip


class _Window(NamedTuple):
    clip: Clip
    cache_index: int | None
    input: ClipInput
    duration: float  # seconds


class WindowedInference:
    """Runs `model` on batches of windows, and lets `task` merge each clip's windows.

    Args:
        batch_seconds: The audio duration of a batch.
        cache: Stores and supplies the outputs of the model's frozen stages.
        on_batch: Called after each batch with its audio duration in seconds.
    """

    def __init__(
        self,
        model: PackedModel,
        task: Task,
        reader: AudioReader,
        batch_seconds: float,
        cache: NullFeatureCache | None = None,
        on_batch: Callable[[float], None] = lambda seconds: None,
    ) -> None:
        self._model = model
        self._task = task
        self._reader = reader
        self._batch_seconds = batch_seconds
        self._cache = cache or NullFeatureCache()
        self._on_batch = on_batch

    def compute_logits(self, clips: Iterable[IndexedClip]) -> Iterator[tuple[Clip, np.ndarray]]:
        """Yield each of `clips` with its [outputs, labels] logits, in order."""
        model = self._model.eval()
        window_logits, frame_counts = [], []  # of the current clip
        for batch, batch_logits in self._run_batches(clips):
            self._on_batch(sum(window.duration for window in batch))
            end_offsets = np.cumsum([model.count_outputs(window.input) for window in batch])
            for window, logits in zip(batch, np.split(batch_logits, end_offsets[:-1]), strict=True):
                window_logits.append(logits)
                frame_counts.append(model.count_output_frames(window.input))
                if window.input.output_frames.stop is None:  # the clip's last window
                    yield window.clip, self._task.merge_windows(window_logits, frame_counts)
                    window_logits, frame_counts = [], []

    def _run_batches(
        self, clips: Iterable[IndexedClip]
    ) -> Iterator[tuple[list[_Window], np.ndarray]]:
        """Yield each batch of windows with its logits.

        A GPU computes the next batch while the host processes the results of the current one.
        """
        is_async = self._model.ops.is_launch_bound
        prefetch_count = 2 if is_async else 0
        max_in_flight = 1 if is_async else 0
        windows = chain.from_iterable(prefetch_map(self._load_windows, clips, 64, thread_count=4))
        batches = split_microbatches(windows, lambda window: window.duration, self._batch_seconds)
        in_flight: deque[tuple[list[_Window], AsyncHostCopy]] = deque()
        for batch, staged in prefetch_map(
            self._stage_if_ready, batches, prefetch_count, thread_count=2
        ):
            with torch.no_grad():
                logits = self._model((staged or self._stage_batch(batch)).upload())
            in_flight.append((batch, AsyncHostCopy(logits)))
            if len(in_flight) > max_in_flight:
                oldest_batch, host_copy = in_flight.popleft()
                yield oldest_batch, host_copy.read().numpy()
        for batch, host_copy in in_flight:
            yield batch, host_copy.read().numpy()

    def _stage_if_ready(
        self, batch: list[_Window]
    ) -> tuple[list[_Window], StagedTensors[PackedBatch] | None]:
        """Stage `batch` in a loader thread, unless that would write to the feature cache.

        Only the main thread may write to the cache.
        """
        is_ready = all(window.input.stage == self._cache.stage for window in batch)
        return batch, self._stage_batch(batch) if is_ready else None

    def _stage_batch(self, batch: list[_Window]) -> StagedTensors[PackedBatch]:
        cache_indices = [window.cache_index for window in batch]
        inputs = self._cache.get_or_compute([window.input for window in batch], cache_indices)
        return StagedTensors(self._model.pack(inputs), self._model.ops.device)

    def _load_windows(self, indexed_clip: IndexedClip) -> Iterable[_Window]:
        cache_index, clip = indexed_clip
        if cached_input := self._cache.get(cache_index):
            return [_Window(clip, cache_index, cached_input, clip.duration)]
        frame_spec, window_seconds = self._model.frame_spec, self._model.window_seconds
        waveforms = split_windows(self._reader.stream(clip), frame_spec, window_seconds)
        windows = (
            _Window(
                clip,
                cache_index,
                ClipInput(torch.from_numpy(waveform), output_frames=output_frames),
                len(waveform) / frame_spec.sample_rate,
            )
            for waveform, output_frames in waveforms
        )
        # A clip that is longer than one window is decoded lazily.
        return list(windows) if clip.duration <= window_seconds else windows
