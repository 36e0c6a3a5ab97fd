"""A batch inference job for several workers, and the splitting of its rows into shards."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raytrainer.config import Kernels, Precision
from raytrainer.models.pretrained import PretrainedModel

_MAX_CLIPS_PER_SHARD = 256


@dataclass(frozen=True)
class InferenceJob:
    """The model, inputs and options of batch inference on a cluster."""

    pretrained: PretrainedModel
    precision: Precision
    kernels: Kernels
    rows: pa.Table  # manifest rows, not validated yet
    has_references: bool
    background: str | None  # the label between events; None unless the rows are labelled events
    worker_count: int


def shard_rows(rows: pa.Table, shard_count: int, by_file: bool) -> Iterator[pa.Table]:
    """Split `rows` into about `shard_count` tables, or more to respect `_MAX_CLIPS_PER_SHARD`.

    With `by_file`, all rows (events) of an audio file are one clip, and stay in one shard.
    """
    clip_ids = np.arange(len(rows))
    if by_file:
        clip_ids = pc.index_in(rows["audio"], rows["audio"].unique()).to_numpy()
    max_clip_id = int(clip_ids.max())
    shard_size = min(max_clip_id // shard_count + 1, _MAX_CLIPS_PER_SHARD)
    order = np.argsort(clip_ids, kind="stable")
    bounds = np.searchsorted(clip_ids[order], range(0, max_clip_id + shard_size + 1, shard_size))
    rows = rows.combine_chunks()
    # `take` instead of `slice`: a pickled slice includes the buffers of the entire table.
    return (rows.take(order[start:end]) for start, end in itertools.pairwise(bounds))
