"""Frame-level classification: one label per frame, decoded into segments."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from raytrainer.data.corpus import Clip, Corpus, Event
from raytrainer.tasks.base import Task
from raytrainer.tasks.metrics import compute_classification_statistics, compute_eder, log_softmax


class FrameTask(Task):
    name = "frame"
    head_suffix = "ForAudioFrameClassification"
    auto_class = "AutoModelForAudioFrameClassification"
    metrics = ("eder", "accuracy", "uar", "macro_f1", "loss")
    has_events = True

    @staticmethod
    def get_epoch_indices(corpus: Corpus, window_seconds: float) -> np.ndarray:
        """Repeat each index of `corpus` once per crop of `window_seconds` needed to cover it."""
        crop_counts = np.ceil(corpus.durations / window_seconds).astype(int)
        return np.repeat(np.arange(len(corpus)), crop_counts)

    def get_loss_weights(self, durations: np.ndarray) -> np.ndarray:
        return durations

    def make_targets(self, timeline: Sequence[Event], frame_count: int) -> np.ndarray:
        """Assign each of `frame_count` frames the class of the `timeline` event at its center."""
        boundary_times = [event.start for event in timeline[1:]]
        event_classes = np.array([self.label_to_index[event.label] for event in timeline])
        center_times = self.frame_spec.get_center_times(frame_count)
        return event_classes[np.searchsorted(boundary_times, center_times, side="right")]

    def merge_windows(self, window_logits: list[np.ndarray], frame_counts: list[int]) -> np.ndarray:
        return np.concatenate(window_logits)

    def decode_prediction(self, logits: np.ndarray, clip: Clip) -> dict[str, Any]:
        segments = self._make_segments(self._decode_classes(logits), clip)
        return {"segments": [segment._asdict() for segment in segments]}

    def compute_clip_statistics(self, logits: np.ndarray, clip: Clip) -> dict[str, Any]:
        predictions = self._decode_classes(logits)
        eder = compute_eder(clip.timeline, self._make_segments(predictions, clip))
        targets = self.make_targets(clip.timeline, len(logits))
        return compute_classification_statistics(logits, targets, predictions) | {"eder": eder}

    def get_reference(self, clip: Clip) -> Any:
        return [event._asdict() for event in clip.timeline]

    def _decode_classes(self, logits: np.ndarray) -> np.ndarray:
        frame_spec = self.frame_spec
        min_frames = math.ceil(
            self.min_segment_seconds * frame_spec.sample_rate / frame_spec.hop - 1e-9
        )
        return decode_min_duration(np.exp(log_softmax(logits)), min_frames)

    def _make_segments(self, classes: np.ndarray, clip: Clip) -> list[Event]:
        """Merge consecutive frames of equal `classes` into segments that cover `clip`."""
        boundary_frames = (np.flatnonzero(np.diff(classes)) + 1).tolist()
        times = [0.0, *map(self.frame_spec.get_boundary_time, boundary_frames), clip.duration]
        return [
            Event(times[index], times[index + 1], self.labels[classes[start_frame]])
            for index, start_frame in enumerate([0, *boundary_frames])
        ]


def decode_min_duration(probabilities: np.ndarray, min_frames: int) -> np.ndarray:
    """Find the class sequence that maximizes the expected number of correct frames.

    Args:
        probabilities: [frames, classes].
        min_frames: The minimum length of a segment, clamped to between 1 and the frame count.

    Returns:
        [frames] class indices.
    """
    frame_count, class_count = probabilities.shape
    min_frames = min(max(min_frames, 1), frame_count)
    prefix_sums = np.concatenate([np.zeros((1, class_count)), np.cumsum(probabilities, axis=0)])

    # Dynamic programming: best_scores[t] is the best score of the first t frames. A segment from s
    # to t adds prefix_sums[t] - prefix_sums[s], so each class only needs the running maximum of
    # best_scores[s] - prefix_sums[s], and the s that attains it.
    best_scores = np.full(frame_count + 1, -np.inf)
    best_scores[0] = 0
    running_max = np.full((1, class_count), -np.inf)
    running_argmax = np.zeros((1, class_count), int)
    # Backpointers: the class and the start of the segment that ends at t.
    segment_classes, segment_starts = np.zeros((2, frame_count + 1), int)
    # A block of `min_frames` ends is vectorized, since all its segments start before the block.
    for block_start in range(min_frames, frame_count + 1, min_frames):
        ends = np.arange(block_start, min(block_start + min_frames, frame_count + 1))
        starts = ends[:, None] - min_frames  # [block, 1]: the latest start for each end
        candidates = best_scores[starts] - prefix_sums[ends - min_frames]  # [block, classes]
        running_max = np.maximum.accumulate(np.concatenate([running_max[-1:], candidates]))
        is_new_max = candidates > running_max[:-1]
        running_argmax = np.maximum.accumulate(np.where(is_new_max, starts, running_argmax[-1:]))
        scores = running_max[1:] + prefix_sums[ends]  # [block, classes]
        best_scores[ends], segment_classes[ends] = scores.max(1), scores.argmax(1)
        segment_starts[ends] = running_argmax[np.arange(len(ends)), segment_classes[ends]]

    classes = np.empty(frame_count, int)
    end = frame_count
    while end > 0:
        start = segment_starts[end]
        classes[start:end] = segment_classes[end]
        end = start
    return classes
