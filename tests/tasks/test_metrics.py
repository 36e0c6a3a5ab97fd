import itertools
from typing import get_args

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pyannote.core import Annotation, Segment, Timeline
from pyannote.metrics.identification import IdentificationErrorRate
from sklearn import metrics

from raytrainer.data.corpus import Event
from raytrainer.metric_specs import METRIC_SPECS, MetricName
from raytrainer.tasks import TASKS
from raytrainer.tasks.metrics import (
    MetricAccumulator,
    compute_classification_statistics,
    compute_eder,
    log_softmax,
)

RNGS = st.integers(0, 10**6).map(np.random.default_rng)


def test_metric_specs_cover_all_names_and_list_primary_metrics_first():
    assert set(METRIC_SPECS) == set(get_args(MetricName))
    for task_class in TASKS.values():
        assert task_class.metrics[0] == min(task_class.metrics, key=list(METRIC_SPECS).index)


@pytest.mark.filterwarnings("ignore::UserWarning")
@given(RNGS, st.integers(1, 30))
def test_scores_match_scikit_learn(rng, clip_count):
    logits, targets = rng.normal(size=(clip_count, 4)), rng.integers(0, 4, clip_count)
    predictions = logits.argmax(1)
    statistics = [
        compute_classification_statistics(logits[[index]], targets[[index]], predictions[[index]])
        for index in range(clip_count)
    ]
    scores = MetricAccumulator(statistics, "abcd").compute_scores()
    expected = {
        "accuracy": metrics.accuracy_score(targets, predictions),
        "uar": metrics.balanced_accuracy_score(targets, predictions),
        "macro_f1": metrics.f1_score(
            targets, predictions, labels=np.unique(targets), average="macro"
        ),
        "loss": metrics.log_loss(targets, np.exp(log_softmax(logits)), labels=range(4)),
    }
    assert {name: scores[name] for name in expected} == pytest.approx(expected)
    expected_confusion = metrics.confusion_matrix(targets, predictions, labels=range(4))
    assert scores["confusion"] == expected_confusion.tolist()


def test_macro_f1_ignores_a_class_that_is_only_predicted():
    counts = [[0, 0, 5], [0, 2, 3], [1, 1, 3], [1, 3, 1]]
    scores = MetricAccumulator([{"counts": counts, "loss": 0}], "abcd").compute_scores()
    assert scores["macro_f1"] == pytest.approx((10 / 13 + 6 / 7) / 2)


@given(RNGS, st.integers(2, 6))
def test_group_and_leave_one_out_metrics_match_recomputation(rng, group_count):
    group_indices = rng.permutation([*range(group_count), *rng.integers(group_count, size=4)])
    statistics = [
        compute_classification_statistics(np.zeros((size, 7)), *rng.integers(7, size=(2, size)))
        | {"eder": rng.random()}
        for size in rng.integers(1, 4, len(group_indices))
    ]
    accumulator = MetricAccumulator(statistics, "abcdefg")
    for actual, is_selected in (
        (accumulator.compute_group_metrics(group_indices), np.equal),
        (accumulator.compute_leave_one_out_metrics(group_indices), np.not_equal),
    ):
        for group in range(group_count):
            selected = list(itertools.compress(statistics, is_selected(group_indices, group)))
            expected = MetricAccumulator(selected, "abcdefg").compute_metrics()
            assert {name: actual[name][group] for name in actual} == pytest.approx(expected)


@pytest.mark.parametrize(
    ("frame_labels", "duration", "expected"),
    [
        ("nnaa", 0.8, 0),
        ("nnna", 0.8, 0.25),
        ("nnhh", 0.8, 0.5),
        ("nnaa", 1.0, 0.2),
        ("nnaaaa", 0.8, 0),
    ],
)
def test_eder_matches_speechbrain_values(frame_labels, duration, expected):
    reference = [Event(0, 0.4, "n"), Event(0.4, duration, "a")]
    predicted = [
        Event(0.2 * index, 0.2 * (index + 1), label) for index, label in enumerate(frame_labels)
    ]
    assert compute_eder(reference, predicted) == pytest.approx(expected)


@given(RNGS)
def test_eder_matches_pyannote(rng):
    def sample_events():
        times = [0, *np.sort(rng.uniform(0, 10, rng.integers(6))), 10]
        return [Event(start, end, str(rng.integers(3))) for start, end in itertools.pairwise(times)]

    def to_annotation(events):
        return Annotation.from_records(
            (Segment(start, end), 0, label) for start, end, label in events
        )

    reference, predicted = sample_events(), sample_events()
    expected = IdentificationErrorRate()(
        to_annotation(reference), to_annotation(predicted), uem=Timeline([Segment(0, 10)])
    )
    assert compute_eder(reference, predicted) == pytest.approx(expected, abs=1e-6)
