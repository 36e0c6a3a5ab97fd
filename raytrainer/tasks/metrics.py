"""Metrics from per-clip statistics, so that clips can be sharded, regrouped and left out."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from raytrainer.data.corpus import Event
from raytrainer.metric_specs import MetricName
from raytrainer.records import Scores

type ClipStatistics = Mapping[str, Any]
"""One clip's contribution to the metrics. A prediction row with a reference also has these keys.

`counts` is a sparse confusion matrix: a list of [target class, predicted class, count].
`loss` is the cross-entropy summed over the clip's outputs. The frame task adds `eder`.
"""


def compute_classification_statistics(
    logits: np.ndarray, targets: np.ndarray, predictions: np.ndarray
) -> dict[str, Any]:
    """Return the `counts` and `loss` of one clip's `ClipStatistics`.

    Args:
        logits: [outputs, labels].
        targets: [outputs] reference class indices.
        predictions: [outputs] predicted class indices.
    """
    class_count = logits.shape[1]
    flat_indices, counts = np.unique(targets * class_count + predictions, return_counts=True)
    target_classes, predicted_classes = np.divmod(flat_indices, class_count)
    target_log_probabilities = log_softmax(logits)[np.arange(len(targets)), targets]
    return {
        "counts": np.stack([target_classes, predicted_classes, counts], 1).tolist(),
        "loss": float(-target_log_probabilities.sum()),
    }


class _ClassCounts(NamedTuple):
    """Counts of outputs, as arrays of one shape. Each element belongs to one class."""

    true_positives: np.ndarray
    support: np.ndarray
    predicted: np.ndarray

    def compute_terms(self) -> np.ndarray:
        """Return the terms that `_compute_ratios` needs summed over classes, as [5, elements].

        A class without support adds to neither UAR nor macro F1.
        """
        recall = self.true_positives / np.maximum(self.support, 1)
        f1 = 2 * self.true_positives / np.maximum(self.support + self.predicted, 1)
        return np.stack([self.true_positives, self.support, recall, f1, self.support > 0])


def _compute_ratios(term_sums: np.ndarray) -> dict[MetricName, np.ndarray]:
    """Return the classification metrics from `term_sums`, which is [5, ...]."""
    true_positives, support, recall_sum, f1_sum, class_count = term_sums
    return {
        "accuracy": true_positives / support,
        "uar": recall_sum / class_count,
        "macro_f1": f1_sum / class_count,
    }


class MetricAccumulator:
    """Aggregates the `statistics` of one or more clips, whose class indices refer to `labels`.

    "Metrics" are the scalar metrics except the loss. `group_indices` is [clips], and has every
    value from 0 to its maximum. Time and memory do not depend on groups times classes.
    """

    def __init__(self, statistics: Sequence[ClipStatistics], labels: Sequence[str]) -> None:
        self._clip_count = len(statistics)
        self._labels = list(labels)
        # All clips' sparse confusion entries, as four arrays of shape [entries].
        entry_counts = [len(clip["counts"]) for clip in statistics]
        entries = np.array([entry for clip in statistics for entry in clip["counts"]])
        self._clip_indices = np.repeat(np.arange(self._clip_count), entry_counts)
        self._targets, self._predictions, self._counts = entries.T
        self._totals = self._count_outputs(self._targets, self._predictions, len(self._labels))
        self._losses = np.array([clip["loss"] for clip in statistics])
        has_eder = "eder" in statistics[0]
        self._eders = np.array([clip["eder"] for clip in statistics]) if has_eder else None

    def compute_metrics(self) -> dict[MetricName, float]:
        """Return the metrics of all clips."""
        metrics = _compute_ratios(self._totals.compute_terms().sum(1))
        if self._eders is not None:
            metrics["eder"] = self._eders.mean()
        return {name: float(value) for name, value in metrics.items()}

    def compute_group_metrics(self, group_indices: np.ndarray) -> dict[MetricName, np.ndarray]:
        """Return the metrics of each group's clips, each as [groups]."""
        groups, _, counts = self._count_per_group_and_class(group_indices)
        metrics = _compute_ratios(_sum_by_group(groups, counts.compute_terms()))
        if self._eders is not None:
            metrics["eder"] = np.bincount(group_indices, self._eders) / np.bincount(group_indices)
        return metrics

    def compute_leave_one_out_metrics(
        self, group_indices: np.ndarray
    ) -> dict[MetricName, np.ndarray]:
        """Return the metrics of the clips outside each of two or more groups, each as [groups]."""
        groups, classes, counts = self._count_per_group_and_class(group_indices)
        remaining_counts = _ClassCounts(*(np.stack(self._totals)[:, classes] - np.stack(counts)))
        # Only the terms of the classes that occur in a group change when it is left out.
        terms = self._totals.compute_terms()
        changes = _sum_by_group(groups, remaining_counts.compute_terms() - terms[:, classes])
        metrics = _compute_ratios(terms.sum(1, keepdims=True) + changes)
        if self._eders is not None:
            remaining_sums = self._eders.sum() - np.bincount(group_indices, self._eders)
            metrics["eder"] = remaining_sums / (self._clip_count - np.bincount(group_indices))
        return metrics

    def compute_clip_weights(self, metric: MetricName) -> np.ndarray:
        """Return each clip's share of `metric`, as [clips] that sum to 1."""
        if metric == "eder":
            return np.full(self._clip_count, 1 / self._clip_count)
        entry_weights = self._counts
        if metric != "accuracy":  # every class has the same weight
            entry_weights = entry_weights / self._totals.support[self._targets]
        return np.bincount(self._clip_indices, entry_weights) / entry_weights.sum()

    def compute_scores(self) -> Scores:
        """Return the scalar metrics, the per-class metrics and the confusion matrix."""
        true_positives, support, recall, f1, _ = self._totals.compute_terms()
        precision = true_positives / np.maximum(self._totals.predicted, 1)
        confusion = np.zeros((len(self._labels), len(self._labels)), np.int64)
        np.add.at(confusion, (self._targets, self._predictions), self._counts)
        per_class = {
            label: {
                "precision": float(precision[index]),
                "recall": float(recall[index]),
                "f1": float(f1[index]),
                "support": int(support[index]),
            }
            for index, label in enumerate(self._labels)
        }
        return {
            "clips": self._clip_count,
            "loss": float(self._losses.sum() / support.sum()),
            **{str(name): value for name, value in self.compute_metrics().items()},
            "labels": self._labels,
            "per_class": per_class,
            "confusion": confusion.tolist(),
        }

    def _count_per_group_and_class(
        self, group_indices: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, _ClassCounts]:
        """Return the group, the class and the counts of each pair that occurs, each as [pairs]."""
        class_count = len(self._labels)
        offsets = group_indices[self._clip_indices] * class_count
        pair_ids, pair_indices = np.unique(
            np.concatenate([offsets + self._targets, offsets + self._predictions]),
            return_inverse=True,
        )
        target_bins, prediction_bins = np.split(pair_indices, 2)
        groups, classes = np.divmod(pair_ids, class_count)
        return groups, classes, self._count_outputs(target_bins, prediction_bins, len(pair_ids))

    def _count_outputs(
        self, target_bins: np.ndarray, prediction_bins: np.ndarray, bin_count: int
    ) -> _ClassCounts:
        """Sum the entries' counts into `bin_count` bins. The other arguments are [entries]."""
        correct_counts = np.where(self._targets == self._predictions, self._counts, 0)
        return _ClassCounts(
            np.bincount(target_bins, correct_counts, bin_count),
            np.bincount(target_bins, self._counts, bin_count),
            np.bincount(prediction_bins, self._counts, bin_count),
        )


def _sum_by_group(groups: np.ndarray, terms: np.ndarray) -> np.ndarray:
    """Sum [terms, pairs] into [terms, groups], given the group of each pair in `groups`."""
    return np.stack([np.bincount(groups, row) for row in terms])


def log_softmax(logits: np.ndarray) -> np.ndarray:
    """Compute the log-softmax of `logits` over the last axis, in float64."""
    shifted = logits.astype(np.float64) - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def compute_eder(reference: Sequence[Event], predicted: Sequence[Event]) -> float:
    """Return the emotion diarization error rate: the misclassified fraction of a clip's duration.

    `reference` and `predicted` are sorted and do not overlap, and `reference` covers the clip.
    """
    correct_seconds, first_index = 0.0, 0
    for start, end, label in reference:
        while first_index < len(predicted) and predicted[first_index].end <= start:
            first_index += 1
        for index in range(first_index, len(predicted)):
            segment = predicted[index]
            if segment.start >= end:
                break
            if segment.label == label:
                correct_seconds += min(end, segment.end) - max(start, segment.start)
    return max(1 - correct_seconds / reference[-1].end, 0.0)
