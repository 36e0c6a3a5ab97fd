"""Finds clips that share audio: identical files, or overlapping segments of one recording.

A recording is identified by the hash of its decoded channel, so copies of a file are one recording.
Silent clips overlap nothing: they are identical without coming from the same source.
"""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raytrainer.data.corpus import Corpus
from raytrainer.data.splits.messages import format_clips

# Annotation tools round times, so adjacent segments may overlap by this much.
_TOLERANCE_SECONDS = 0.0101
_TICKS_PER_SECOND = 1_000_000
_TICK_BITS = 37  # enough for 24 hours


class _Intervals(NamedTuple):
    """The audible clips of a corpus, on one time axis for all recordings, sorted by start."""

    clip_indices: np.ndarray
    starts: np.ndarray
    ends: np.ndarray


def find_overlapping_clips(corpus: Corpus, other: Corpus) -> np.ndarray:
    """Return, for each clip of `corpus`, the index of a clip of `other` that it overlaps, or -1."""
    matches = np.full(len(corpus), -1)
    hashes = other.table["samples_hash"].unique()
    queries, targets = _build_intervals(corpus, hashes), _build_intervals(other, hashes)
    if len(targets.starts) == 0:
        return matches
    # Among the targets that start before a query ends, take the one that ends last.
    max_ends = np.maximum.accumulate(targets.ends)
    last_indices = np.searchsorted(targets.starts, queries.ends) - 1
    has_overlap = (last_indices >= 0) & (max_ends[last_indices] > queries.starts)
    target_indices = np.searchsorted(max_ends, max_ends[last_indices[has_overlap]])
    matches[queries.clip_indices[has_overlap]] = targets.clip_indices[target_indices]
    return matches


def link_overlapping_clips(corpus: Corpus) -> np.ndarray:
    """Return [2, links] clip indices: pairs that connect every chain of overlapping clips."""
    hashes = corpus.table["samples_hash"].unique()
    clip_indices, starts, ends = _build_intervals(corpus, hashes)
    continues_chain = starts[1:] < np.maximum.accumulate(ends)[:-1]
    return np.stack([clip_indices[:-1][continues_chain], clip_indices[1:][continues_chain]])


def format_overlaps(corpus: Corpus, other: Corpus, matches: np.ndarray) -> list[str]:
    """Describe the pairs in `matches`, the result of `find_overlapping_clips(corpus, other)`."""
    indices = np.flatnonzero(matches >= 0)
    pairs = zip(format_clips(corpus, indices), format_clips(other, matches[indices]), strict=True)
    return [f"{clip} shares audio with {other_clip}" for clip, other_clip in pairs]


def _build_intervals(corpus: Corpus, hashes: pa.Array) -> _Intervals:
    """Return the intervals of the audible clips whose recording is among `hashes`."""
    table = corpus.table
    recording_ids = pc.fill_null(pc.index_in(table["samples_hash"], hashes), -1).to_numpy()
    clip_indices = np.flatnonzero((recording_ids >= 0) & ~table["is_silent"].to_numpy())
    offsets = recording_ids[clip_indices].astype(np.int64) << _TICK_BITS
    start_times = pc.fill_null(table["start"], 0.0).to_numpy()[clip_indices]
    durations = corpus.durations[clip_indices]
    margins = np.minimum(_TOLERANCE_SECONDS / 2, durations / 4)
    starts = offsets + ((start_times + margins) * _TICKS_PER_SECOND).astype(np.int64)
    ends = offsets + ((start_times + durations - margins) * _TICKS_PER_SECOND).astype(np.int64)
    order = np.argsort(starts, kind="stable")
    return _Intervals(clip_indices[order], starts[order], ends[order])
