"""Holds out validation or test clips, stratified by class and with disjoint speakers."""

from collections.abc import Iterator

import numpy as np

from raytrainer.data.corpus import Corpus
from raytrainer.data.splits.groups import (
    bundle_groups,
    count_classes,
    count_speakers,
    group_by_recording,
    iterate_speaker_groupings,
    merge_overlapping_groups,
    sort_for_grouping,
)

_MAX_GROUP_EVALUATIONS = 20_000  # over all attempts, unless one attempt needs more
_MAX_ATTEMPTS = 5  # low, so that different seeds still produce different splits
_MIN_SPEAKERS = 2  # if more than that many remain


def hold_out_clips(
    corpus: Corpus,
    fraction: float,
    rng: np.random.Generator,
    allow_overlap: bool = False,
    is_legacy: bool = False,
) -> tuple[Corpus, Corpus] | None:
    """Split `corpus` into (remaining, held out), holding out about `fraction` of each class.

    Entire speakers are held out. If that is impossible, as when each speaker is a class, entire
    recordings are, then chains of overlapping clips and, with `allow_overlap`, single clips.
    Returns None if holding out any of those would leave a class with no remaining clips.
    """
    sorted_corpus, restore_indices = sort_for_grouping(corpus, is_legacy)
    for group_ids, is_by_speaker in _iterate_groupings(sorted_corpus, allow_overlap, is_legacy):
        speaker_counts = None
        if not is_legacy:
            group_ids = bundle_groups(sorted_corpus, group_ids, fraction, rng)
            speaker_counts = count_speakers(sorted_corpus, group_ids) if is_by_speaker else None
        if selected_groups := _select_groups(
            sorted_corpus, group_ids, speaker_counts, fraction, rng
        ):
            mask = np.isin(group_ids, selected_groups)[restore_indices]
            return corpus.filter(~mask), corpus.filter(mask)
    return None


def _iterate_groupings(
    corpus: Corpus, allow_overlap: bool, is_legacy: bool
) -> Iterator[tuple[np.ndarray, bool]]:
    """Yield [clips] group ids, and whether they keep each speaker together."""
    for group_ids in iterate_speaker_groupings(corpus, is_legacy):
        yield group_ids, True
    yield group_by_recording(corpus, is_legacy), False
    clip_ids = np.arange(len(corpus))
    if not is_legacy:
        yield merge_overlapping_groups(corpus, clip_ids), False
    if allow_overlap or is_legacy:
        yield clip_ids, False


def _select_groups(
    corpus: Corpus,
    group_ids: np.ndarray,
    speaker_counts: np.ndarray | None,
    fraction: float,
    rng: np.random.Generator,
) -> list[int]:
    """Return the groups to hold out: the best of several greedy passes in random orders.

    `speaker_counts` is [groups], or None if `_MIN_SPEAKERS` does not apply.
    """
    counts_by_group, class_totals = count_classes(corpus, group_ids)
    group_sizes = np.bincount(group_ids)

    def compute_cost(class_index: int, held_out_count: int) -> float:
        """Return the squared deviation from `fraction`, plus a large penalty for a count of 0."""
        deviation = held_out_count / class_totals[class_index] - fraction
        return deviation**2 + (1 if held_out_count == 0 else 0)

    def add_group(held_out_counts: dict[int, int], group_id: int, max_cost_change: float) -> bool:
        """Add the group to `held_out_counts` if the cost changes by less than `max_cost_change`."""
        new_counts, cost_changes = {}, []
        for index, count in counts_by_group[group_id].items():
            old_count = held_out_counts[index]
            new_counts[index] = new_count = old_count + count
            if new_count >= class_totals[index]:
                return False  # the class would have no remaining clips
            cost_changes.append(compute_cost(index, new_count) - compute_cost(index, old_count))
        if sum(cost_changes) >= max_cost_change:
            return False
        held_out_counts.update(new_counts)
        return True

    def select_greedily(group_order: np.ndarray) -> tuple[tuple[int, float], list[int]]:
        """Select each group that lowers the cost, then more until there are enough speakers.

        Returns (the number of missing speakers, the final cost), and the selected groups.
        """
        held_out_counts = dict.fromkeys(range(len(class_totals)), 0)
        selected = [i for i in group_order.tolist() if add_group(held_out_counts, i, 0)]
        missing_count = 0
        if speaker_counts is not None and speaker_counts.sum() > 2 * _MIN_SPEAKERS:
            missing_count = _MIN_SPEAKERS - speaker_counts[selected].sum()
            is_candidate = (speaker_counts[group_order] > 0) & ~np.isin(group_order, selected)
            for group_id in group_order[is_candidate]:
                if missing_count <= 0:
                    break
                new_size = group_sizes[[*selected, group_id]].sum()
                if new_size <= len(corpus) / 2 and add_group(held_out_counts, group_id, np.inf):
                    selected.append(group_id)
                    missing_count -= speaker_counts[group_id]
        total_cost = sum(compute_cost(index, count) for index, count in held_out_counts.items())
        return (max(missing_count, 0), total_cost), selected

    group_count = len(counts_by_group)
    attempt_count = min(max(_MAX_GROUP_EVALUATIONS // group_count, 1), _MAX_ATTEMPTS)
    orders = (rng.permutation(group_count) for _ in range(attempt_count))
    _, best_groups = min(map(select_greedily, orders), key=lambda attempt: attempt[0])
    return best_groups
