"""Assigns clips to cross-validation folds. Runs with any `seed` share their folds."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raytrainer.config import DataConfig
from raytrainer.data.corpus import Corpus
from raytrainer.data.splits.groups import (
    bundle_groups,
    count_classes,
    iterate_speaker_groupings,
    sort_for_grouping,
)
from raytrainer.errors import InputError, format_error_list
from raytrainer.seeding import Stream, create_rng

_MAX_FOLDS = 1000
_SIZE_JITTER = 0.25  # lets data.split_seed reorder speakers of similar size


def assign_folds(corpus: Corpus, config: DataConfig) -> np.ndarray:
    """Return [clips] one-based numbers of the fold in which each clip of `corpus` is tested."""
    if config.folds:
        sorted_corpus, restore_indices = sort_for_grouping(corpus, config.is_legacy)
        return _assign_by_speaker(sorted_corpus, config.folds, config)[restore_indices]
    return _assign_by_column(corpus, config.fold_column)


def _assign_by_speaker(corpus: Corpus, fold_count: int, config: DataConfig) -> np.ndarray:
    """Assign speakers in descending size, each to the fold with the least of their classes."""
    for group_ids in iterate_speaker_groupings(corpus, config.is_legacy):
        if (group_count := group_ids.max() + 1) >= fold_count:
            break
    else:
        raise InputError(f"data.folds is {fold_count}, but there are {group_count} speakers.")
    rng = create_rng(config.split_seed, Stream.SPLIT)
    if not config.is_legacy:
        group_ids = bundle_groups(corpus, group_ids, 1 / fold_count, rng)
    counts_by_group, class_totals = count_classes(corpus, group_ids)
    group_sizes = np.array([sum(counts.values()) for counts in counts_by_group], float)
    if not config.is_legacy:
        group_sizes *= rng.uniform(1 - _SIZE_JITTER, 1 + _SIZE_JITTER, len(group_sizes))
    loads = np.zeros((fold_count, len(class_totals)))  # [folds, classes] fraction of each class
    fold_by_group = np.zeros(len(group_sizes), int)
    for group_id in np.argsort(-group_sizes, kind="stable"):
        counts = counts_by_group[group_id]
        class_indices = list(counts)
        fractions = np.array(list(counts.values())) / np.take(class_totals, class_indices)
        # The lowest load in this group's classes; ties go to the lowest total load.
        fold = np.lexsort((loads.sum(1), loads[:, class_indices] @ fractions))[0]
        fold_by_group[group_id] = fold
        loads[fold, class_indices] += fractions
    return fold_by_group[group_ids] + 1


def _assign_by_column(corpus: Corpus, column_name: str | None) -> np.ndarray:
    column = corpus.table["fold"]
    if column.null_count:
        clips = corpus.filter(pc.is_null(column).to_numpy())
        heading = f"Some clips have no '{column_name}'"
        raise InputError(format_error_list(heading, [str(clip) for clip in clips]))
    column = pc.utf8_lower(column)
    values = sorted(column.unique().to_pylist(), key=_get_natural_sort_key)
    if not 2 <= len(values) <= _MAX_FOLDS:
        raise InputError(
            f"data.fold_column '{column_name}' has {len(values)} distinct values; "
            f"expected 2 to {_MAX_FOLDS:,}."
        )
    return pc.index_in(column, pa.array(values)).to_numpy() + 1


def _get_natural_sort_key(text: str) -> str:
    """Zero-pad the numbers in `text`, so that "fold 10" sorts after "fold 9"."""
    return re.sub(r"\d+", lambda match: match[0].zfill(20), text)
