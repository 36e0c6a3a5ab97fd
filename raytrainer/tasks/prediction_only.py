"""Decodes regression and multi-label heads, which were trained elsewhere and only predict here."""

from typing import Any

import numpy as np

from raytrainer.data.corpus import Clip
from raytrainer.tasks.class_scores import ClassScores
from raytrainer.tasks.utterance import UtteranceTask


class RegressionTask(UtteranceTask):
    """`values` maps each output's name to the head's raw output."""

    def decode_prediction(self, logits: np.ndarray, clip: Clip) -> dict[str, Any]:
        return {"values": dict(zip(self.labels, logits[0].tolist(), strict=True))}


class MultiLabelTask(UtteranceTask):
    """`scores` are the sigmoids of the logits, and `labels` are those with a score above 0.5."""

    def decode_prediction(self, logits: np.ndarray, clip: Clip) -> dict[str, Any]:
        probabilities = np.exp(-np.logaddexp(0, -logits[0]))  # a sigmoid that cannot overflow
        return {
            "labels": [self.labels[index] for index in np.flatnonzero(logits[0] > 0)],
            "scores": ClassScores(self.label_to_index, probabilities.astype(np.float64)),
        }
