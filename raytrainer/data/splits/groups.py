"""Groups of clips, such as one speaker's, that must be assigned to the same split."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raytrainer.data.corpus import Corpus, set_columns
from raytrainer.data.splits.overlap import link_overlapping_clips

_GROUPING_COLUMNS = {"speaker", "label", "events", "start", "duration", "samples_hash", "is_silent"}
# If shared audio chains more of the clips together, no split near the requested size exists.
_MAX_MERGED_FRACTION = 0.8
_MAX_UNBUNDLED_GROUPS = 20_000
_BUNDLES_PER_SPLIT = 20  # of each class, so that a split's size is accurate to 5%


def sort_for_grouping(corpus: Corpus, is_legacy: bool) -> tuple[Corpus, np.ndarray]:
    """Sort the clips by their content, so that the manifest's order cannot affect a split.

    Returns:
        The sorted clips, with only the columns that grouping needs; and [clips] indices that
        restore the order of `corpus` in any array about the sorted clips.
    """
    if is_legacy:
        return corpus, np.arange(len(corpus))
    table = corpus.table
    keys = ["speaker", "portable_hash", "channel", "start", "duration", "label", "audio"]
    key_table = table.select([key for key in keys if key in table.column_names])
    # Integers compare faster than strings, and most comparisons of speakers are ties.
    speaker_ranks = pc.index_in(table["speaker"], table["speaker"].unique().sort())
    key_table = set_columns(key_table, speaker=speaker_ranks).combine_chunks()
    order = pc.sort_indices(key_table, [(key, "ascending") for key in key_table.column_names])
    columns = [name for name in table.column_names if name in _GROUPING_COLUMNS]
    return Corpus(table.select(columns).take(order)), np.argsort(order.to_numpy())


def iterate_speaker_groupings(corpus: Corpus, is_legacy: bool) -> Iterator[np.ndarray]:
    """Yield [clips] zero-based group ids that keep each speaker together, the best first.

    The first also keeps shared audio together. Clips without a speaker are grouped by recording.
    """
    speakers = corpus.table["speaker"]
    recording_ids = group_by_recording(corpus, is_legacy)
    has_speaker = pc.is_valid(speakers).to_numpy()
    speaker_ids = _factorize(np.where(has_speaker, _factorize(speakers), -1 - recording_ids))
    if not is_legacy:
        merged_ids = merge_overlapping_groups(corpus, speaker_ids)
        is_different = merged_ids.max() < speaker_ids.max()
        if is_different and np.bincount(merged_ids).max() <= _MAX_MERGED_FRACTION * len(corpus):
            yield merged_ids
    yield speaker_ids


def group_by_recording(corpus: Corpus, is_legacy: bool) -> np.ndarray:
    """Return [clips] zero-based group ids, which are equal for files with the same samples."""
    hashes = corpus.table["samples_hash"].to_numpy()
    if is_legacy:
        return _factorize(hashes)
    # Silence is identical whatever its source, so each silent clip is a group.
    is_silent = corpus.table["is_silent"].to_numpy()
    return _factorize(np.where(is_silent, -1 - np.arange(len(corpus)), hashes))


def merge_overlapping_groups(corpus: Corpus, group_ids: np.ndarray) -> np.ndarray:
    """Return [clips] new ids, in which groups of `group_ids` that share audio are one group."""
    links = group_ids[link_overlapping_clips(corpus)]  # [2, links]
    # Union-find on arrays: attach each root to a lower linked root, then compress the paths.
    roots = np.arange(group_ids.max() + 1)
    while (links := links[:, links[0] != links[1]]).size:
        np.minimum.at(roots, links.max(0), links.min(0))
        while not np.array_equal(roots[roots], roots):
            roots = roots[roots]
        links = roots[links]
    return _factorize(roots[group_ids])


def bundle_groups(
    corpus: Corpus, group_ids: np.ndarray, fraction: float, rng: np.random.Generator
) -> np.ndarray:
    """If there are too many groups to assign one by one, merge random groups of the same class.

    Returns [clips] ids of bundles, which are small enough for a split of `fraction` of the clips.
    """
    group_count = group_ids.max() + 1
    if group_count <= _MAX_UNBUNDLED_GROUPS:
        return group_ids
    label_durations = corpus.get_label_durations()
    row_group_ids = group_ids[label_durations["clip_index"].to_numpy()]
    # A group counts as its rarest class, so that rare classes are spread over many bundles.
    class_indices = _factorize(label_durations["label"])
    class_ranks = np.argsort(np.argsort(-np.bincount(class_indices), kind="stable"))
    group_classes = np.zeros(group_count, np.int64)
    np.maximum.at(group_classes, row_group_ids, class_ranks[class_indices])
    order = rng.permutation(group_count)
    order = order[np.argsort(group_classes[order], kind="stable")]
    bundles_per_class = int(np.ceil(_BUNDLES_PER_SPLIT / fraction))
    bundle_ids = group_classes * bundles_per_class + np.argsort(order) % bundles_per_class
    return _factorize(bundle_ids[group_ids])


def count_speakers(corpus: Corpus, group_ids: np.ndarray) -> np.ndarray:
    """Return the [groups] number of known speakers, given `group_ids` that split no speaker."""
    speakers = corpus.table["speaker"].combine_chunks()
    first_clip_indices = pc.index_in(speakers.unique().drop_null(), speakers).to_numpy()
    return np.bincount(group_ids[first_clip_indices], minlength=group_ids.max() + 1)


def count_classes(corpus: Corpus, group_ids: np.ndarray) -> tuple[list[dict[int, int]], list[int]]:
    """Count the clips or events of each class, given each clip's group in `group_ids`.

    Returns:
        For each group, the nonzero counts by class index; and the total count of each class.
    """
    label_durations = corpus.get_label_durations()
    class_indices = _factorize(label_durations["label"])
    class_count = int(class_indices.max()) + 1
    row_group_ids = group_ids[label_durations["clip_index"].to_numpy()].astype(np.int64)
    pair_ids, counts = np.unique(row_group_ids * class_count + class_indices, return_counts=True)
    counts_by_group: list[dict[int, int]] = [{} for _ in range(group_ids.max() + 1)]
    for pair_id, count in zip(pair_ids.tolist(), counts.tolist(), strict=True):
        group_id, class_index = divmod(pair_id, class_count)
        counts_by_group[group_id][class_index] = count
    return counts_by_group, np.bincount(class_indices).tolist()


def _factorize(values: pa.ChunkedArray | np.ndarray) -> np.ndarray:
    """Encode `values` as integers from 0, in order of first occurrence."""
    return pc.index_in(values, pc.unique(values)).to_numpy()
