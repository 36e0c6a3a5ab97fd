import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from raytrainer.data.corpus import Clip, Event
from raytrainer.models.frame_spec import FrameSpec
from raytrainer.tasks.frame import FrameTask, decode_min_duration
from raytrainer.tasks.metrics import MetricAccumulator

FRAME_SPEC = FrameSpec(16000, 320, 400)


@given(st.integers(0, 10**6), st.integers(1, 8), st.integers(0, 5))
def test_min_duration_decoding_matches_exhaustive_search(seed, frame_count, min_frames):
    probabilities = np.random.default_rng(seed).dirichlet(np.ones(3), frame_count)

    def is_valid(classes):
        segment_lengths = [len(list(group)) for _, group in itertools.groupby(classes)]
        return min(segment_lengths) >= min(min_frames, frame_count)

    candidates = filter(is_valid, itertools.product(range(3), repeat=frame_count))
    expected = max(candidates, key=lambda classes: probabilities[range(frame_count), classes].sum())
    assert tuple(decode_min_duration(probabilities, min_frames)) == expected


@given(st.floats(0.5, 3), st.floats(0.5, 3))
def test_correct_logits_decode_to_boundary_within_half_a_frame(first_duration, second_duration):
    task = FrameTask(["a", "n"], FRAME_SPEC, 0.3)
    boundary, duration = first_duration, first_duration + second_duration
    clip = Clip("x", duration, events=(Event(0, boundary, "n"), Event(boundary, duration, "a")))
    targets = task.make_targets(clip.events, FRAME_SPEC.count_frames(round(duration * 16000)))
    logits = 9 * np.eye(2)[targets]

    first, second = task.decode_prediction(logits, clip)["segments"]
    assert (first["start"], first["label"]) == (0, "n")
    assert (second["end"], second["label"]) == (duration, "a")
    assert first["end"] == second["start"] == pytest.approx(boundary, abs=0.01 + 1e-9)

    statistics = task.compute_clip_statistics(logits, clip)
    scores = MetricAccumulator([statistics], task.labels).compute_scores()
    assert scores["eder"] == pytest.approx(abs(first["end"] - boundary) / duration, abs=1e-9)
