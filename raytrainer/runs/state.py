"""The training state besides tensors. Everything else follows from the seed and the step.

The fields of both classes are stored keys of `checkpoint.json`.
"""

import itertools
from dataclasses import dataclass, field, replace
from typing import Any, Self

from raytrainer.metric_specs import LOWER_IS_BETTER
from raytrainer.records import EpochRecord, RankedCheckpoint, Scores


@dataclass
class EpochSums:
    """Running sums over the steps of the current epoch."""

    loss: float = 0.0  # weighted
    weight: float = 0.0
    audio_seconds: float = 0.0
    seconds: float = 0.0
    data_wait_seconds: float = 0.0
    checkpoint_pause_seconds: float = 0.0
    resumed_at: list[int] = field(default_factory=list)
    marks: list[list[float]] = field(default_factory=list)  # [step, `loss`, `weight`] snapshots

    def compute_loss_curve(self) -> list[list[float]]:
        """Return [step, mean loss since the previous snapshot] for each snapshot in `marks`."""
        snapshots = [[0, 0.0, 0.0], *self.marks]
        return [
            [step, (loss - previous_loss) / (weight - previous_weight)]
            for (_, previous_loss, previous_weight), (step, loss, weight) in itertools.pairwise(
                snapshots
            )
            if weight > previous_weight
        ]

    @property
    def mean_loss(self) -> float | None:
        return self.loss / self.weight if self.weight else None

    @property
    def throughput(self) -> float:
        """Audio seconds per second."""
        return self.audio_seconds / max(self.seconds, 1e-9)


@dataclass
class TrainingState:
    step: int = 0
    head_is_new: bool = False  # randomly initialized; true until the first step
    loss_scale: float = 2.0**14  # fp16 only
    steps_at_this_scale: int = 0
    skipped_steps: int = 0
    skipped_in_a_row: int = 0
    epoch: EpochSums = field(default_factory=EpochSums)
    history: list[EpochRecord] = field(default_factory=list)
    best: list[RankedCheckpoint] = field(default_factory=list)  # best first

    @classmethod
    def from_json(cls, values: dict[str, Any]) -> Self:
        return replace(cls(**values), epoch=EpochSums(**values["epoch"]))

    def to_json(self) -> dict[str, Any]:
        """Return a shallow copy, which is a snapshot because lists are replaced, not mutated."""
        return vars(self) | {"epoch": dict(vars(self.epoch))}

    def add_epoch(
        self, record: EpochRecord, checkpoint_name: str, metric: str, keep_count: int
    ) -> None:
        """Append `record` to the history, and keep the `keep_count` best by `metric`."""
        # An epoch that `max_steps` truncated is recorded again when the run is extended.
        self.history = [old for old in self.history if old["epoch"] != record["epoch"]] + [record]
        candidate = RankedCheckpoint(
            checkpoint=checkpoint_name, epoch=record["epoch"], valid=record["valid"]
        )
        self.best = sorted(
            [*self.best, candidate],
            key=lambda entry: (
                get_validation_error(entry["valid"], metric),
                entry["valid"]["loss"],
            ),
        )[:keep_count]

    def count_epochs_without_improvement(self, metric: str) -> int:
        errors = [get_validation_error(record["valid"], metric) for record in self.history]
        return len(errors) - 1 - errors.index(min(errors)) if errors else 0


def get_validation_error(scores: Scores, metric: str) -> float:
    """Return `scores[metric]`, converted so that lower is better."""
    return scores[metric] if metric in LOWER_IS_BETTER else 1 - scores[metric]
