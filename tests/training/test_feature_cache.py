"""Training with the outputs of frozen modules cached."""

import pytest

from raytrainer.models.feature_cache import FeatureCache
from raytrainer.models.wav2vec2 import Wav2Vec2Encoder
from raytrainer.training import worker
from tests.support import assert_close, load_last_weights, train_in_process


@pytest.mark.parametrize(
    "overrides",
    [{}, {"model.freeze": "encoder"}, {"model.freeze": "encoder", "task": "frame"}],
)
def test_cached_and_uncached_training_are_bit_equal(make_config, monkeypatch, overrides):
    settings = overrides | {"train.epochs": 6, "data.background": "ah", "model.window_seconds": 1.4}
    cached, uncached = (make_config(settings | {"name": name}) for name in ("cached", "uncached"))
    hit_indices, get_entry = [], FeatureCache.get

    def record_hit(cache, index):
        entry = get_entry(cache, index)
        if entry is not None:
            hit_indices.append(index)
        return entry

    def create_zero_capacity_cache(file, model, durations, budget_bytes, stage):
        return FeatureCache(file, model, durations, 0, stage)

    monkeypatch.setattr(FeatureCache, "get", record_hit)
    train_in_process(cached)
    assert len(hit_indices) > 3 * 18  # there are 18 training and validation clips
    hit_indices.clear()
    monkeypatch.setattr(worker, "FeatureCache", create_zero_capacity_cache)
    train_in_process(uncached)
    assert not hit_indices
    assert_close(load_last_weights(cached), load_last_weights(uncached))


def test_frozen_encoder_encodes_each_clip_once(make_config, monkeypatch):
    frame_counts, compute_states = [], Wav2Vec2Encoder.compute_states

    def record_frame_counts(encoder, batch, *arguments):
        frame_counts.extend(batch.frame_counts)
        return compute_states(encoder, batch, *arguments)

    monkeypatch.setattr(Wav2Vec2Encoder, "compute_states", record_frame_counts)
    train_in_process(make_config({"model.freeze": "encoder", "train.epochs": 5}))
    assert len(frame_counts) == 12 + 6 + 6 + 1  # the three splits, and the export's verification
