"""Utterance-level classification: one label per clip."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from raytrainer.data.corpus import Clip, Corpus, Event
from raytrainer.tasks.base import Task
from raytrainer.tasks.class_scores import ClassScores
from raytrainer.tasks.metrics import compute_classification_statistics, log_softmax


class UtteranceTask(Task):
    name = "utterance"
    head_suffix = "ForSequenceClassification"
    auto_class = "AutoModelForAudioClassification"
    metrics = ("uar", "accuracy", "macro_f1", "loss")
    has_events = False

    @staticmethod
    def get_epoch_indices(corpus: Corpus, window_seconds: float) -> np.ndarray:
        return np.arange(len(corpus))

    def get_loss_weights(self, durations: np.ndarray) -> np.ndarray:
        return np.ones_like(durations)

    def make_targets(self, timeline: Sequence[Event], frame_count: int) -> np.ndarray:
        return np.array([self.label_to_index[timeline[0].label]])

    def merge_windows(self, window_logits: list[np.ndarray], frame_counts: list[int]) -> np.ndarray:
        return np.average(window_logits, axis=0, weights=frame_counts)

    def decode_prediction(self, logits: np.ndarray, clip: Clip) -> dict[str, Any]:
        probabilities = np.exp(log_softmax(logits[0]))
        return {
            "label": self.labels[logits.argmax()],
            "scores": ClassScores(self.label_to_index, probabilities),
        }

    def compute_clip_statistics(self, logits: np.ndarray, clip: Clip) -> dict[str, Any]:
        targets = self.make_targets(clip.timeline, frame_count=1)
        return compute_classification_statistics(logits, targets, logits.argmax(1))

    def get_reference(self, clip: Clip) -> Any:
        return clip.label
