"""Confidence intervals, per-speaker metrics, and significance tests between models.

One speaker's errors are correlated, so the independent unit is the speaker or, for a clip without
one, its recording. Variances come from a leave-one-unit-out jackknife, with Student's t.
`benchmarks/coverage.py` measures the coverage and the false positive rate.
"""

from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from raytrainer.metric_specs import LOWER_IS_BETTER, MetricName
from raytrainer.records import Scores
from raytrainer.tasks.caveats import UNKNOWN_SPEAKERS
from raytrainer.tasks.metrics import ClipStatistics, MetricAccumulator

_SIGNIFICANCE_LEVEL = 0.05
_UPPER_QUANTILE = 1 - _SIGNIFICANCE_LEVEL / 2
_MIN_UNIT_COUNT = 4
# The correlation of a unit's errors cannot be estimated if there are almost none. A prior of full
# correlation has the weight of this many misclassified clips.
_PRIOR_ERROR_COUNT = 0.1


class _Units(NamedTuple):
    """A partition of clips into groups that are assumed to be independent."""

    name: str  # plural
    indices: np.ndarray  # [clips]

    @property
    def unit_count(self) -> int:
        return int(self.indices.max()) + 1

    def describe_shortage(self) -> str:
        return (
            f"the test set has too few {self.name}: "
            f"{self.unit_count}, where at least {_MIN_UNIT_COUNT} are needed"
        )


class _Jackknife(NamedTuple):
    """How an estimate depends on each unit."""

    estimate: float
    influences: np.ndarray  # [units]: the estimate minus the estimate without the unit
    weights: np.ndarray  # [units]: the unit's share of the estimate

    @property
    def variance(self) -> float:
        return float(np.square(self.influences).sum() * (1 - 1 / len(self.influences)))

    @property
    def effective_unit_count(self) -> float:
        """Kish's count, which is less than the number of units if their weights are unequal."""
        return float(1 / np.square(self.weights).sum())

    @property
    def degrees_of_freedom(self) -> float:
        return max(self.effective_unit_count - 1, 1)

    @property
    def critical_value(self) -> float:
        return float(special.stdtrit(self.degrees_of_freedom, _UPPER_QUANTILE))


def compute_scores_with_intervals(rows: Sequence[ClipStatistics], labels: Sequence[str]) -> Scores:
    """Return the scores of `rows`, with per-speaker metrics, caveats and 95% intervals.

    `rows` are prediction rows with references, whose class indices refer to `labels`. With too few
    independent units, there is no `intervals` key, and a caveat says so.
    """
    accumulator, units = MetricAccumulator(rows, labels), _find_units(rows)
    scores, caveats = accumulator.compute_scores(), _find_caveats(rows)
    if units.unit_count < _MIN_UNIT_COUNT:
        caveats.append(f"No confidence intervals are given, since {units.describe_shortage()}.")
    else:
        by_unit = _run_jackknife(accumulator, units.indices)
        by_clip = _run_jackknife(accumulator, np.arange(len(rows)))
        scores["intervals"] = {
            metric: _compute_interval(by_unit[metric], by_clip[metric]) for metric in by_unit
        }
    return scores | {
        "resampled": units.name,
        "caveats": caveats,
        "per_speaker": _compute_speaker_metrics(accumulator, [row["speaker"] for row in rows]),
    }


def run_paired_test(
    baseline_rows: Sequence[ClipStatistics],
    candidate_rows: Sequence[ClipStatistics],
    labels: Sequence[str],
    metric: MetricName,
) -> dict[str, Any]:
    """Run a two-sided paired t-test on the difference in `metric` between two models.

    `baseline_rows` and `candidate_rows` are prediction rows for the same clips, in the same order.

    Returns:
        gap: The candidate's `metric` minus the baseline's.
        better: "first" (the baseline), "other" (the candidate), or None if not significant.
        resampled: The name of the independent units.
        caveats: Why the test may not hold for new speakers.
        interval: The 95% interval of `gap`.
        p: The p-value.
        untested: The reason, in place of `interval` and `p`, if there are too few units.
    """
    baseline = MetricAccumulator(baseline_rows, labels)
    candidate = MetricAccumulator(candidate_rows, labels)
    units = _find_units(baseline_rows)
    gap = candidate.compute_metrics()[metric] - baseline.compute_metrics()[metric]
    caveats = _find_caveats(baseline_rows)
    result = {"gap": gap, "better": None, "resampled": units.name, "caveats": caveats}
    if units.unit_count < _MIN_UNIT_COUNT:
        return result | {"untested": units.describe_shortage()}

    def run_gap_jackknife(unit_indices: np.ndarray) -> _Jackknife:
        first = _run_jackknife(baseline, unit_indices)[metric]
        second = _run_jackknife(candidate, unit_indices)[metric]
        return _Jackknife(gap, second.influences - first.influences, first.weights)

    by_unit = run_gap_jackknife(units.indices)
    by_clip = run_gap_jackknife(np.arange(len(baseline_rows)))
    # A few units can agree by chance, so the gap must also be significant over clips.
    p_value, margin = 0.0, 0.0
    for jackknife, variance in (
        (by_unit, by_unit.variance),
        (by_clip, _compute_null_variance(by_clip)),
    ):
        standard_error = variance**0.5
        t_statistic = abs(gap) / max(standard_error, 1e-12)
        p_value = max(p_value, 2 * float(special.stdtr(jackknife.degrees_of_freedom, -t_statistic)))
        margin = max(margin, jackknife.critical_value * standard_error)
    if p_value < _SIGNIFICANCE_LEVEL:
        result["better"] = "first" if (gap > 0) == (metric in LOWER_IS_BETTER) else "other"
    return result | {"interval": [max(gap - margin, -1.0), min(gap + margin, 1.0)], "p": p_value}


def _run_jackknife(
    accumulator: MetricAccumulator, unit_indices: np.ndarray
) -> dict[MetricName, _Jackknife]:
    leave_one_out_metrics = accumulator.compute_leave_one_out_metrics(unit_indices)
    return {
        metric: _Jackknife(
            estimate,
            estimate - leave_one_out_metrics[metric],
            np.bincount(unit_indices, accumulator.compute_clip_weights(metric)),
        )
        for metric, estimate in accumulator.compute_metrics().items()
    }


def _compute_interval(by_unit: _Jackknife, by_clip: _Jackknife) -> list[float]:
    """Return the Clopper-Pearson interval for an effective sample size (Korn and Graubard, 1998).

    It stays between 0 and 1, is asymmetric near them, and contains the interval over clips.
    """
    estimate = by_unit.estimate
    prior_weight = _PRIOR_ERROR_COUNT / by_clip.effective_unit_count

    def compute_sample_size(jackknife: _Jackknife) -> float:
        """Return how many Bernoulli trials would be as precise as the estimate."""
        unit_count = jackknife.effective_unit_count
        trial_variance = estimate * (1 - estimate) + prior_weight
        sample_size = trial_variance / (jackknife.variance + prior_weight / unit_count)
        sample_size *= (special.ndtri(_UPPER_QUANTILE) / jackknife.critical_value) ** 2
        return max(sample_size, unit_count)  # a unit is at least as informative as one trial

    sample_size = min(compute_sample_size(by_unit), compute_sample_size(by_clip))
    successes, failures = estimate * sample_size, (1 - estimate) * sample_size
    low = special.betaincinv(successes, failures + 1, 1 - _UPPER_QUANTILE) if successes > 0 else 0
    high = special.betaincinv(successes + 1, failures, _UPPER_QUANTILE) if failures > 0 else 1
    return [float(low), float(high)]


def _compute_null_variance(by_clip: _Jackknife) -> float:
    """Return the variance of a gap if each clip is equally likely to favor either model.

    Two pseudo-clips of typical size keep the p-value close to that of McNemar's exact test when
    the models differ on only a few clips.
    """
    clip_count = len(by_clip.weights)
    contributions = by_clip.influences * (1 - 1 / clip_count) + by_clip.estimate * by_clip.weights
    squares = np.square(contributions)
    if not squares.any():
        return 0.0
    return float(squares.sum() + 2 * np.average(squares, weights=squares))


def _find_units(rows: Sequence[ClipStatistics]) -> _Units:
    """Group `rows` by speaker, and those without a speaker by recording."""

    def get_unit_key(index: int, row: ClipStatistics) -> Hashable:
        if row["speaker"] is not None:
            return "speaker", row["speaker"]
        return "recording", row.get("path") or index  # in-memory audio has no path

    indices = _factorize(get_unit_key(index, row) for index, row in enumerate(rows))
    if any(row["speaker"] is not None for row in rows):
        return _Units("speakers", indices)
    return _Units("recordings" if indices.max() + 1 < len(rows) else "clips", indices)


def _find_caveats(rows: Sequence[ClipStatistics]) -> list[str]:
    return [UNKNOWN_SPEAKERS] if any(row["speaker"] is None for row in rows) else []


def _compute_speaker_metrics(
    accumulator: MetricAccumulator, speakers: list[str | None]
) -> dict[str, Scores]:
    """Return the metrics by speaker, given each clip's speaker in `speakers`."""
    speaker_indices = _factorize(speakers)
    columns = {"clips": np.bincount(speaker_indices)}
    columns.update(accumulator.compute_group_metrics(speaker_indices).items())
    index_by_speaker = dict(zip(speakers, speaker_indices.tolist(), strict=True))
    return {
        speaker: {key: values[index_by_speaker[speaker]].item() for key, values in columns.items()}
        for speaker in sorted(speaker for speaker in index_by_speaker if speaker is not None)
    }


def _factorize(keys: Iterable[Hashable]) -> np.ndarray:
    """Encode `keys` as integers from 0, in order of first occurrence."""
    index_by_key: dict[Hashable, int] = {}
    return np.array([index_by_key.setdefault(key, len(index_by_key)) for key in keys])
