"""Simulates test sets with speaker effects, to measure the intervals and the test of `compare`.

python -m benchmarks.coverage [--trials N]

Exits with status 1 if a 95% interval covers the truth in under 90% of the trials, or if two equal
models differ significantly in over 7%. Power is the rate for a model that is truly better.
"""

import argparse
import sys
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from raytrainer.metric_specs import MetricName
from raytrainer.tasks.metrics import MetricAccumulator
from raytrainer.tasks.statistics import compute_scores_with_intervals, run_paired_test

SPEAKER_COUNTS = (4, 8, 20)
MIN_COVERAGE = 0.90
MAX_FALSE_POSITIVE_RATE = 0.07
_IMPROVEMENT = 1.5  # of the better model, in log-odds of a correct prediction
_POPULATION_SPEAKER_COUNT = 6000
_FRAMES_PER_CLIP = 100

Rows = list[dict[str, Any]]


@dataclass(frozen=True)
class Scenario:
    """A population of speakers and models. Effects are standard deviations in log-odds."""

    log_odds: float = 1.0  # of a correct prediction for the median speaker
    speaker_effect: float = 0.7  # shared by all models
    interaction_effect: float = 0.5  # of a speaker, drawn again for each model
    class_probabilities: tuple[float, ...] = (0.25, 0.25, 0.25, 0.25)
    clips_per_speaker: int = 30
    size_spread: float = 0.0  # the standard deviation of the logarithm of a speaker's clip count
    has_speaker_labels: bool = False  # whether all clips of a speaker have one class
    has_frames: bool = False
    unknown_fraction: float = 0.0  # of speakers: they have no id, and one segmented recording

    @property
    def labels(self) -> list[str]:
        return [str(index) for index in range(len(self.class_probabilities))]

    @property
    def metric(self) -> MetricName:
        return "eder" if self.has_frames else "uar"


def _make_speaker_label_scenario(**fields: Any) -> Scenario:
    return Scenario(class_probabilities=(0.5, 0.5), has_speaker_labels=True, **fields)


SCENARIOS = {
    "no speaker effect": Scenario(speaker_effect=0, interaction_effect=0),
    "moderate effect": Scenario(),
    "strong effect": Scenario(speaker_effect=1.5, interaction_effect=1),
    "unequal speakers": Scenario(size_spread=1),
    "rare classes": Scenario(class_probabilities=(0.7, 0.2, 0.06, 0.04)),
    "nearly perfect": Scenario(log_odds=4, speaker_effect=1.2),
    "a few bad speakers": Scenario(log_odds=3, speaker_effect=2),
    "half without id": Scenario(unknown_fraction=0.5),
    "one class per speaker": _make_speaker_label_scenario(interaction_effect=1),
    "meaningless labels": _make_speaker_label_scenario(
        log_odds=0, speaker_effect=2, interaction_effect=2
    ),
    "meaningless, memorized": _make_speaker_label_scenario(
        log_odds=0, speaker_effect=0, interaction_effect=10
    ),
    "frames (EDER)": Scenario(has_frames=True, clips_per_speaker=10, size_spread=0.5),
}


class Rates(NamedTuple):
    coverage: float  # the lowest of any metric
    width: float  # the mean of the primary metric's interval
    false_positive_rate: float
    power: float


def simulate_models(
    scenario: Scenario, speaker_count: int, improvements: list[float], rng: np.random.Generator
) -> list[Rows]:
    """Draw a test set, and return the prediction rows of one model for each of `improvements`."""
    class_count = len(scenario.labels)
    sizes = scenario.clips_per_speaker * rng.lognormal(0, scenario.size_spread, speaker_count)
    speakers = np.repeat(np.arange(speaker_count), np.ceil(sizes).astype(int))  # [clips]
    if scenario.has_speaker_labels:  # every class occurs, but not equally often
        speaker_classes = rng.integers(class_count, size=speaker_count)
        speaker_classes[:class_count] = range(class_count)
        targets = speaker_classes[speakers]
    else:
        targets = rng.choice(class_count, len(speakers), p=scenario.class_probabilities)
    shared_effects = rng.normal(scenario.log_odds, scenario.speaker_effect, speaker_count)
    unknown_count = scenario.unknown_fraction * speaker_count
    output_count = _FRAMES_PER_CLIP if scenario.has_frames else 1

    def simulate_model(improvement: float) -> Rows:
        effects = rng.normal(shared_effects + improvement, scenario.interaction_effect)[speakers]
        if scenario.has_frames:  # a clip's frames are correlated too
            effects = rng.normal(effects, 1)
        correct_counts = rng.binomial(output_count, special.expit(effects))
        confusions = (targets + rng.integers(1, class_count, len(targets))) % class_count
        clips = np.stack([speakers, targets, confusions, correct_counts], 1).tolist()
        return [
            {
                "path": f"{speaker}.wav",
                "speaker": None if speaker < unknown_count else str(speaker),
                "counts": [[target, target, correct], [target, confusion, output_count - correct]],
                "loss": 0.0,
                **({"eder": 1 - correct / output_count} if scenario.has_frames else {}),
            }
            for speaker, target, confusion, correct in clips
        ]

    return [simulate_model(improvement) for improvement in improvements]


def compute_true_metrics(
    scenario: Scenario, speaker_count: int = _POPULATION_SPEAKER_COUNT
) -> dict[MetricName, float]:
    """Return the metrics of the population, estimated from `speaker_count` speakers."""
    (rows,) = simulate_models(scenario, speaker_count, [0], np.random.default_rng(0))
    return MetricAccumulator(rows, scenario.labels).compute_metrics()


def measure_rates(
    scenario: Scenario, true_metrics: dict[MetricName, float], speaker_count: int, trial_count: int
) -> Rates:
    rng, labels, metric = np.random.default_rng(speaker_count), scenario.labels, scenario.metric
    coverages, widths, false_positives, detections = [], [], [], []
    for _ in range(trial_count):
        rows, equal_rows, better_rows = simulate_models(
            scenario, speaker_count, [0, 0, _IMPROVEMENT], rng
        )
        intervals = compute_scores_with_intervals(rows, labels)["intervals"]
        coverages.append([low <= true_metrics[n] <= high for n, (low, high) in intervals.items()])
        widths.append(np.ptp(intervals[metric]))
        false_positives.append(bool(run_paired_test(rows, equal_rows, labels, metric)["better"]))
        detections.append(run_paired_test(rows, better_rows, labels, metric)["better"] == "other")
    return Rates(np.mean(coverages, 0).min(), *np.mean([widths, false_positives, detections], 1))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=1000, help="per row of the table")
    trial_count = parser.parse_args().trials
    print("| Scenario | Speakers | Coverage | Width | False positives | Power |")
    print("|---|---|---|---|---|---|")
    has_failure = False
    for name, scenario in SCENARIOS.items():
        true_metrics = compute_true_metrics(scenario)
        for speaker_count in SPEAKER_COUNTS:
            rates = measure_rates(scenario, true_metrics, speaker_count, trial_count)
            print(
                f"| {name} | {speaker_count} | {rates.coverage:.1%} | {rates.width:.2f} "
                f"| {rates.false_positive_rate:.1%} | {rates.power:.0%} |",
                flush=True,
            )
            has_failure |= rates.coverage < MIN_COVERAGE
            has_failure |= rates.false_positive_rate > MAX_FALSE_POSITIVE_RATE
    sys.exit(int(has_failure))


if __name__ == "__main__":
    main()
