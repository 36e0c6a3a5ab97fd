"""Writes and loads the audio files of the audio and split tests."""

import av
import numpy as np
import soundfile

from raytrainer.config import ReadingConfig
from raytrainer.data.inputs import load_unlabelled_corpus


def make_chirp(sample_rate, seconds=3.0):
    """Return a signal that is the same at every `sample_rate`, and has no repeating period."""
    time = np.arange(round(seconds * sample_rate)) / sample_rate
    return (0.5 * np.sin(2 * np.pi * (200 * time + 100 * time**2))).astype(np.float32)


def encode_chirp(path, codec, sample_rate, seconds=3.0):
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, rate=sample_rate, layout="mono")
        if codec == "wmav2":  # it has no default
            stream.codec_context.bit_rate = 64000
        samples = make_chirp(sample_rate, seconds)[None]
        for start in range(0, samples.shape[1], 4096):
            block = samples[:, start : start + 4096]
            frame = av.AudioFrame.from_ndarray(block, format="fltp", layout="mono")
            frame.sample_rate, frame.pts = sample_rate, start
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return path


def make_noise(seed, sample_count=800):
    """Return int16 samples that are the same on every machine and NumPy version."""
    return (np.arange(1, sample_count + 1) ** 2 * (2 * seed + 7919) % 20011 - 10000).astype("int16")


def write_noise(path, seed, sample_count=800):
    soundfile.write(path, make_noise(seed, sample_count), 16000)
    return str(path)


def load_corpus(source, **options):
    source = source if hasattr(source, "schema") else str(source)
    return load_unlabelled_corpus(
        [source], ReadingConfig(**options), one_clip_per_file=False, on_progress=None
    )
