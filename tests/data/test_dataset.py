"""Splicing, cropping and augmentation of training examples."""

import numpy as np
import pytest
import soundfile

from raytrainer import InputError
from raytrainer.data.audio.reader import AudioReader
from raytrainer.data.augment import Effect, compute_rms
from raytrainer.data.dataset import TrainingDataset
from raytrainer.data.splits.loading import load_splits
from tests.support import write_csv

FREQUENCY_BY_LABEL = {"neutral": 400, "angry": 2400}


def make_tone(label, seconds, amplitude=0.3):
    sample_indices = np.arange(round(seconds * 16000))
    return amplitude * np.sin(2 * np.pi * FREQUENCY_BY_LABEL[label] * sample_indices / 16000)


@pytest.fixture
def create_dataset(make_config, tmp_path):
    """Return a factory. The default clips are neutral and angry for speaker a, then for b."""
    rows = []
    for speaker in "ab":
        for label, amplitude in (("neutral", 0.05), ("angry", 0.8)):
            file_name = f"{speaker}-{label}.wav"
            soundfile.write(tmp_path / file_name, make_tone(label, 2, amplitude), 16000)
            rows.append({"path": file_name, "label": label, "speaker": speaker})
    manifest = write_csv(tmp_path / "tones.csv", rows)

    def create_dataset(overrides, train_manifest=manifest):
        data = {"train": train_manifest, "valid": manifest, "test": None, "allow_overlap": True}
        config = make_config({"task": "frame", "data": data} | overrides)
        splits = load_splits(config, config.data.background, on_progress=None)
        return TrainingDataset(config, splits.corpora["train"], splits.noise, AudioReader())

    return create_dataset


def assert_timeline_matches_waveform(timeline, waveform):
    """Check the peak frequency in 10 ms at each end of each event."""
    assert timeline[0].start == 0
    assert timeline[-1].end == pytest.approx(len(waveform) / 16000, abs=1e-3)
    for start, end, label in timeline:
        if end - start <= 0.03:
            continue
        for window_start in (start + 0.002, end - 0.012):
            window = waveform[round(window_start * 16000) :][:160]
            peak_frequency = np.abs(np.fft.rfft(window, 1600)).argmax() * 10
            assert 0.6 < peak_frequency / FREQUENCY_BY_LABEL[label] < 1.4


def test_splice_concatenates_same_speaker_clips_at_equal_rms(create_dataset):
    dataset, patterns = create_dataset({"augment.splice": {}}), set()
    for step in range(40):
        spec = dataset.sample_spec(step, index_in_batch=0, clip_index=3)
        waveform = dataset.load_waveform(spec)
        patterns.add("".join(event.label[0] for event in spec.timeline))
        assert {clip.speaker for clip in spec.clips} == {"b"}
        assert np.ptp([compute_rms(samples) for samples in waveform.reshape(-1, 32000)]) < 1e-3
        assert_timeline_matches_waveform(spec.timeline, waveform)
    assert patterns == {"a", "na", "an", "nan"}  # the initials of angry and neutral
    with pytest.raises(InputError, match="needs clips labelled 'calm'"):
        create_dataset({"augment.splice": {}, "data.background": "calm"})


@pytest.mark.parametrize("source", ["spliced", "events"])
def test_timeline_stays_aligned_after_speed_change_and_crop(create_dataset, tmp_path, source):
    overrides = {
        "augment.speed": {"probability": 1, "factor": [0.8, 1.25]},
        "model.window_seconds": 3,
    }
    if source == "spliced":
        dataset = create_dataset(overrides | {"augment.splice": {"probability": 1}})
        clip_index = 1
    else:
        tones = [make_tone("neutral", 2), make_tone("angry", 1.5), make_tone("neutral", 3)]
        soundfile.write(tmp_path / "long.wav", np.concatenate(tones), 16000)
        event = {"path": "long.wav", "start": 2, "end": 3.5, "label": "angry"}
        dataset = create_dataset(overrides, write_csv(tmp_path / "events.csv", [event]))
        clip_index = 0
    for step in range(30):
        spec = dataset.sample_spec(step, index_in_batch=0, clip_index=clip_index)
        assert spec.seconds == pytest.approx(3)
        assert spec.cache_index is None
        assert_timeline_matches_waveform(spec.timeline, dataset.load_waveform(spec))


@pytest.mark.parametrize("use_recordings", [False, True])
def test_noise_has_configured_snr_and_is_seeded_by_step(create_dataset, corpus, use_recordings):
    def load_example(dataset, step):
        return dataset.load_waveform(dataset.sample_spec(step, index_in_batch=0, clip_index=1))

    clean = load_example(create_dataset({}), step=0)
    noise_directory = corpus / "audio" if use_recordings else None
    noisy_dataset = create_dataset(
        {"augment.noise": {"probability": 1, "snr_db": 12, "folder": noise_directory}}
    )
    noisy = load_example(noisy_dataset, step=0)
    snr_db = 20 * np.log10(compute_rms(clean) / compute_rms(noisy - clean))
    assert snr_db == pytest.approx(12, abs=0.01)
    assert np.array_equal(noisy, load_example(noisy_dataset, step=0))
    assert not np.array_equal(noisy, load_example(noisy_dataset, step=1))


def test_drop_effects_have_configured_size_and_probability(create_dataset):
    augment = {"drop_freq": {"count": 1, "width": 0.2}, "drop_chunk": {"count": 1, "seconds": 0.25}}
    dataset = create_dataset({"augment": augment})
    rng = np.random.default_rng(0)
    white_noise = rng.standard_normal(32000).astype(np.float32)
    assert np.sum(dataset._augmenter.drop_chunks(white_noise, rng) == 0) == 4000
    filtered = dataset._augmenter.drop_frequency_bands(white_noise, rng)
    assert compute_rms(filtered) ** 2 == pytest.approx(0.8, abs=0.03)
    specs = [dataset.sample_spec(step, index_in_batch=0, clip_index=0) for step in range(400)]
    drop_freq_rate = np.mean([Effect.DROP_FREQ in spec.effects for spec in specs])
    assert drop_freq_rate == pytest.approx(0.5, abs=0.08)
