"""The interface through which training and inference use a task."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from raytrainer.data.corpus import Clip, Corpus, Event
from raytrainer.metric_specs import MetricName
from raytrainer.models.frame_spec import FrameSpec


class Task(ABC):
    """A clip's `logits` have shape [outputs, labels], with one output per clip or per frame."""

    name: ClassVar[str]
    head_suffix: ClassVar[str]  # the suffix of the transformers model class's name
    auto_class: ClassVar[str]  # the transformers auto class that loads an exported model
    metrics: ClassVar[tuple[MetricName, ...]]  # the first selects the best checkpoint by default
    has_events: ClassVar[bool]  # whether a manifest's times delimit events rather than clips

    def __init__(
        self, labels: list[str], frame_spec: FrameSpec, min_segment_seconds: float
    ) -> None:
        self.labels = labels
        self.frame_spec = frame_spec
        self.min_segment_seconds = min_segment_seconds
        self.label_to_index = {label: index for index, label in enumerate(labels)}

    @staticmethod
    @abstractmethod
    def get_epoch_indices(corpus: Corpus, window_seconds: float) -> np.ndarray:
        """Return the index in `corpus` of each example of an epoch, as [examples]."""

    @abstractmethod
    def get_loss_weights(self, durations: np.ndarray) -> np.ndarray:
        """Return the relative weight in the loss of labelled segments of `durations` seconds."""

    @abstractmethod
    def make_targets(self, timeline: Sequence[Event], frame_count: int) -> np.ndarray:
        """Return the class indices, as [outputs], of a clip with `timeline` and `frame_count`."""

    @abstractmethod
    def merge_windows(self, window_logits: list[np.ndarray], frame_counts: list[int]) -> np.ndarray:
        """Return a clip's logits from `window_logits`, which cover `frame_counts` frames each."""

    @abstractmethod
    def decode_prediction(self, logits: np.ndarray, clip: Clip) -> dict[str, Any]:
        """Decode the `logits` of `clip` into the task-specific fields of a prediction row."""

    @abstractmethod
    def compute_clip_statistics(self, logits: np.ndarray, clip: Clip) -> dict[str, Any]:
        """Compare `logits` with the reference of `clip`. `MetricAccumulator` takes the result."""

    @abstractmethod
    def get_reference(self, clip: Clip) -> Any:
        """Return the reference label or segments of `clip`, in the format of a prediction."""

    def make_prediction_row(
        self, logits: np.ndarray, clip: Clip, has_references: bool
    ) -> dict[str, Any]:
        """Decode `logits` into a row. `has_references` adds the reference and statistics."""
        row = clip.id_fields | self.decode_prediction(logits, clip)
        if has_references:
            row |= {"speaker": clip.speaker, "reference": self.get_reference(clip)}
            row |= self.compute_clip_statistics(logits, clip)
        return row
