import dataclasses
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from benchmarks import coverage
from raytrainer.tasks.caveats import UNKNOWN_SPEAKERS
from raytrainer.tasks.statistics import compute_scores_with_intervals, run_paired_test

LABELS = ["a", "b"]


def make_rows(is_correct, speakers=None, paths=None):
    """Return one prediction row per element of `is_correct`, with alternating target classes."""
    return [
        {
            "path": paths[index] if paths else f"{index}.wav",
            "speaker": speakers[index] if speakers else None,
            "counts": [[index % 2, (index + (not correct)) % 2, 1]],
            "loss": 0.0,
        }
        for index, correct in enumerate(is_correct)
    ]


def make_speaker_rows(correct_counts, clips_per_speaker=50):
    """Return the rows of one speaker for each of `correct_counts`."""
    is_correct = [index < count for count in correct_counts for index in range(clips_per_speaker)]
    speakers = [f"s{index // clips_per_speaker}" for index in range(len(is_correct))]
    return make_rows(is_correct, speakers)


@pytest.mark.parametrize(("correct_count", "clip_count"), [(240, 300), (3, 7), (12, 12), (0, 12)])
def test_interval_of_independent_clips_is_clopper_pearson(correct_count, clip_count):
    scores = compute_scores_with_intervals(make_rows(np.arange(clip_count) < correct_count), LABELS)
    expected = stats.binomtest(correct_count, clip_count).proportion_ci()
    assert scores["intervals"]["accuracy"] == pytest.approx(expected)
    assert (scores["resampled"], scores["per_speaker"]) == ("clips", {})
    assert scores["caveats"] == [UNKNOWN_SPEAKERS]


def test_interval_of_equal_speakers_is_close_to_the_t_interval_of_their_scores():
    correct_counts = [18, 22, 24, 26, 30, 32, 34, 16]
    scores = compute_scores_with_intervals(make_speaker_rows(correct_counts), LABELS)
    expected = stats.ttest_1samp(np.array(correct_counts) / 50, 0).confidence_interval()
    assert scores["intervals"]["uar"] == pytest.approx(expected, abs=0.01)
    assert (scores["resampled"], scores["caveats"]) == ("speakers", [])
    assert scores["per_speaker"]["s1"] == pytest.approx(
        {"clips": 50, "accuracy": 0.44, "uar": 0.44, "macro_f1": 0.44}
    )


def test_speakers_with_identical_scores_get_the_interval_over_clips():
    scores = compute_scores_with_intervals(make_speaker_rows([30] * 4), LABELS)
    assert scores["intervals"]["accuracy"] == pytest.approx(
        stats.binomtest(120, 200).proportion_ci()
    )


def test_perfect_score_gets_the_binomial_bound_of_its_speaker_count():
    scores = compute_scores_with_intervals(make_speaker_rows([50] * 5), LABELS)
    assert scores["intervals"]["uar"] == pytest.approx(stats.binomtest(5, 5).proportion_ci())


def test_clips_without_a_speaker_are_grouped_by_recording():
    groups = [f"g{index // 20}" for index in range(120)]
    is_correct = [group not in ("g0", "g5") for group in groups]
    expected = compute_scores_with_intervals(make_rows(is_correct, groups), LABELS)["intervals"]
    for speakers, unit in ((None, "recordings"), (groups[:60] + [None] * 60, "speakers")):
        scores = compute_scores_with_intervals(make_rows(is_correct, speakers, groups), LABELS)
        assert (scores["intervals"], scores["resampled"]) == (expected, unit)
        assert scores["caveats"] == [UNKNOWN_SPEAKERS]


@pytest.mark.parametrize(("key", "unit"), [("speakers", "speakers"), ("paths", "recordings")])
@pytest.mark.parametrize("unit_count", [1, 3])
def test_too_few_units_give_no_interval_and_no_test(key, unit, unit_count):
    groups = {key: [str(index % unit_count) for index in range(60)]}
    rows, worse_rows = make_rows([True] * 60, **groups), make_rows([False] * 60, **groups)
    scores = compute_scores_with_intervals(rows, LABELS)
    result = run_paired_test(rows, worse_rows, LABELS, "uar")
    assert not {"intervals", "interval", "p"} & {*scores, *result}
    assert (result["gap"], result["better"]) == (-1, None)
    for text in (scores["caveats"][-1], result["untested"]):
        assert f"too few {unit}: {unit_count}," in text


@pytest.mark.parametrize(
    ("improved_count", "regressed_count"), [(4, 0), (6, 0), (12, 2), (2, 12), (20, 10), (0, 0)]
)
def test_p_value_of_independent_clips_is_close_to_mcnemar(improved_count, regressed_count):
    baseline = [False] * improved_count + [True] * regressed_count + [True] * 80
    candidate = [True] * improved_count + [False] * regressed_count + [True] * 80
    result = run_paired_test(make_rows(baseline), make_rows(candidate), LABELS, "accuracy")
    discordant_count = improved_count + regressed_count
    expected_p = stats.binomtest(improved_count, discordant_count).pvalue if discordant_count else 1
    assert result["p"] == pytest.approx(expected_p, abs=0.02)
    assert result["gap"] == pytest.approx((improved_count - regressed_count) / len(baseline))
    if expected_p > 0.05:
        assert result["better"] is None
    else:
        assert result["better"] == ("other" if improved_count > regressed_count else "first")


@pytest.mark.parametrize(
    ("candidate_counts", "expected_better"), [([50, 40, 48, 36], "other"), ([50, 20, 24, 22], None)]
)
def test_gap_on_four_speakers_matches_the_paired_t_test(candidate_counts, expected_better):
    baseline_counts = [20, 20, 24, 22]
    result = run_paired_test(
        make_speaker_rows(baseline_counts), make_speaker_rows(candidate_counts), LABELS, "uar"
    )
    expected = stats.ttest_rel(np.array(candidate_counts) / 50, np.array(baseline_counts) / 50)
    assert result["p"] == pytest.approx(expected.pvalue)
    assert result["interval"] == pytest.approx(expected.confidence_interval())
    assert result["better"] == expected_better


@given(st.integers(0, 10**6), st.sampled_from([0, 0.1, 0.5, 0.95, 1]))
def test_intervals_contain_their_estimates_and_agree_with_p_values(seed, accuracy):
    rng = np.random.default_rng(seed)
    speakers = np.repeat(list("abcde"), rng.choice([1, 2, 40], 5)).tolist()
    rows, other_rows = (make_rows(rng.random(len(speakers)) < p, speakers) for p in (accuracy, 0.9))
    scores = compute_scores_with_intervals(rows, [*LABELS, "absent"])
    for metric, (low, high) in scores["intervals"].items():
        assert 0 <= low <= scores[metric] <= high <= 1
        assert low < high
        result = run_paired_test(rows, other_rows, LABELS, metric)
        low, high = result["interval"]
        assert low <= result["gap"] <= high
        assert (result["better"] is None) == (low <= 0 <= high)


@pytest.mark.parametrize("name", ["unequal speakers", "meaningless labels", "frames (EDER)"])
def test_simulated_coverage_and_false_positive_rate(name):
    scenario = dataclasses.replace(coverage.SCENARIOS[name], clips_per_speaker=8)
    true_metrics = coverage.compute_true_metrics(scenario, speaker_count=1000)
    rates = [
        coverage.measure_rates(scenario, true_metrics, speaker_count, trial_count=40)
        for speaker_count in coverage.SPEAKER_COUNTS
    ]
    mean_rates = coverage.Rates(*np.mean(rates, 0))
    assert mean_rates.coverage >= coverage.MIN_COVERAGE
    assert mean_rates.false_positive_rate <= coverage.MAX_FALSE_POSITIVE_RATE
    assert rates[-1].power > 0.3


def test_memory_does_not_grow_with_speakers_times_classes():
    rows = [
        {"speaker": str(index), "counts": [[index % 1000, index % 999, 1]], "loss": 0.0}
        for index in range(10_000)
    ]
    tracemalloc.start()
    scores = compute_scores_with_intervals(rows, list(map(str, range(1000))))
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert len(scores["per_speaker"]) == 10_000
    assert peak_bytes < 10_000 * 1000 * 4
