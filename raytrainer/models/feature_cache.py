"""Caches the output of a model's frozen part for clips that recur unchanged."""

import contextlib
import math
import os
from collections.abc import Sequence
from typing import IO

import numpy as np
import torch

from raytrainer.models.batch import ClipInput, Stage
from raytrainer.models.packed_model import PackedModel

_HEADER_BYTES = 8  # the row count, written last; 0 marks an empty entry


class NullFeatureCache:
    """Stores nothing, and leaves clips as waveforms."""

    stage = Stage.WAVEFORM

    def get(self, index: int | None) -> ClipInput | None:
        return None

    def get_or_compute(
        self, clips: Sequence[ClipInput], indices: Sequence[int | None]
    ) -> list[ClipInput]:
        """Return `clips` at `self.stage`. A clip whose index is None is never stored."""
        return list(clips)


class FeatureCache(NullFeatureCache):
    """Each clip has a fixed entry in a sparse `file` that a node's workers share.

    Entries end at `budget_bytes`. Nothing is evicted: epochs are shuffled, so no clip is more
    likely to be needed next than another.
    """

    def __init__(
        self,
        file: IO[bytes],
        model: PackedModel,
        durations: np.ndarray,
        budget_bytes: int,
        stage: Stage,
    ) -> None:
        self._file, self._model, self.stage = file, model, stage
        spec = model.frame_spec
        row_counts = (durations * spec.sample_rate / spec.hop).astype(np.int64) + 2
        self._dtype = model.ops.dtype
        self._row_shape: tuple[int, ...] = (model.encoder.feature_size,)
        if stage == Stage.STATES:
            self._dtype = torch.float32
            self._row_shape = (model.state_count, model.config.hidden_size)
            row_counts = row_counts.clip(max=model.head.count_outputs(row_counts.max()))
        self._fits_one_window = durations <= model.window_seconds
        sizes = _HEADER_BYTES + row_counts * math.prod(self._row_shape) * self._dtype.itemsize
        offsets = np.concatenate([[0], np.cumsum(sizes * self._fits_one_window)])
        self._offsets = offsets[offsets <= budget_bytes]

    def get(self, index: int | None) -> ClipInput | None:
        offset, capacity = self._locate_entry(index)
        header = os.pread(self._file.fileno(), _HEADER_BYTES, offset) if capacity else b""
        if not (row_count := int.from_bytes(header)):
            return None
        values = torch.empty(row_count, *self._row_shape, dtype=self._dtype)
        buffer = values.view(torch.uint8).numpy().data
        os.preadv(self._file.fileno(), [buffer], offset + _HEADER_BYTES)
        return ClipInput(values, self.stage)

    def get_or_compute(
        self, clips: Sequence[ClipInput], indices: Sequence[int | None]
    ) -> list[ClipInput]:
        results, cacheable, uncacheable = list(clips), [], []
        for position, (clip, index) in enumerate(zip(clips, indices, strict=True)):
            if clip.stage == self.stage:
                continue
            if cached := self.get(index):  # it may have been stored since the prefetch
                results[position] = cached
            elif index is not None and self._fits_one_window[index]:
                cacheable.append(position)
            else:
                uncacheable.append(position)
        # On a CPU, each cacheable clip is computed separately, so that its output is bit-identical
        # for any batch and any `budget_bytes`.
        groups = [uncacheable, *([position] for position in cacheable)]
        if self._model.ops.is_launch_bound:
            groups = [uncacheable + cacheable]
        for group in filter(None, groups):
            computed = self._model.precompute([clips[position] for position in group], self.stage)
            for position, clip in zip(group, computed, strict=True):
                results[position] = clip
                self._store(indices[position], clip.values)
        return results

    def _store(self, index: int | None, values: torch.Tensor) -> None:
        offset, capacity = self._locate_entry(index)
        if values.nbytes > capacity:
            return
        data = values.view(torch.uint8).numpy().data
        with contextlib.suppress(OSError):  # a full disk only costs speed
            if os.pwrite(self._file.fileno(), data, offset + _HEADER_BYTES) == data.nbytes:
                os.pwrite(self._file.fileno(), len(values).to_bytes(_HEADER_BYTES), offset)

    def _locate_entry(self, index: int | None) -> tuple[int, int]:
        """Return the entry's offset and its capacity in bytes, which is 0 if it has none."""
        if index is None or index + 1 >= len(self._offsets):
            return 0, 0
        start, end = self._offsets[index : index + 2].tolist()
        return start, max(end - start - _HEADER_BYTES, 0)
