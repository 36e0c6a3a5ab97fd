"""Waveform augmentations that preserve a clip's length and labels."""

from enum import Enum, auto

import numpy as np

from raytrainer.config import AugmentConfig
from raytrainer.data.audio.reader import AudioReader
from raytrainer.data.corpus import Corpus

_MIN_RMS = 1e-8


class Effect(Enum):
    NOISE = auto()
    DROP_FREQ = auto()
    DROP_CHUNK = auto()


def compute_rms(waveform: np.ndarray) -> float:
    """Return the root mean square of `waveform`, clamped to be positive so that it can divide."""
    if len(waveform) == 0:
        return _MIN_RMS
    return max(float(np.sqrt(np.mean(np.square(waveform)))), _MIN_RMS)


def sample_effects(config: AugmentConfig, rng: np.random.Generator) -> tuple[Effect, ...]:
    """Select each effect that `config` enables with its probability, in order of application."""
    effect_configs = {
        Effect.NOISE: config.noise,
        Effect.DROP_FREQ: config.drop_freq,
        Effect.DROP_CHUNK: config.drop_chunk,
    }
    return tuple(
        effect
        for effect, effect_config in effect_configs.items()
        if effect_config and rng.random() < effect_config.probability
    )


class Augmenter:
    """Applies effects to waveforms of shape [samples]. No method modifies its input."""

    def __init__(
        self, config: AugmentConfig, noise_corpus: Corpus | None, reader: AudioReader
    ) -> None:
        self._config, self._noise_corpus, self._reader = config, noise_corpus, reader

    def apply_effects(
        self, waveform: np.ndarray, effects: tuple[Effect, ...], rng: np.random.Generator
    ) -> np.ndarray:
        """Apply `effects` to `waveform` in order, drawing their parameters from `rng`."""
        if len(waveform) == 0:
            return waveform
        for effect in effects:
            match effect:
                case Effect.NOISE:
                    waveform = self.add_noise(waveform, rng)
                case Effect.DROP_FREQ:
                    waveform = self.drop_frequency_bands(waveform, rng)
                case Effect.DROP_CHUNK:
                    waveform = self.drop_chunks(waveform, rng)
            waveform = waveform.astype(np.float32, copy=False)
        return waveform

    def add_noise(self, waveform: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Add a random crop of the noise corpus, or else white noise, at a random SNR."""
        assert self._config.noise
        if self._noise_corpus is None:
            noise = rng.standard_normal(len(waveform), dtype=np.float32)
        else:
            clip = self._noise_corpus[int(rng.integers(len(self._noise_corpus)))]
            duration = min(len(waveform) / self._reader.sample_rate, clip.duration)
            clip = clip.crop(rng.uniform(0, clip.duration - duration), duration)
            noise = np.resize(self._reader.read(clip), len(waveform))
        snr_db = rng.uniform(*self._config.noise.snr_db)
        gain = 10 ** (-snr_db / 20)
        return waveform + noise * (gain * compute_rms(waveform) / compute_rms(noise))

    def drop_frequency_bands(self, waveform: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Zero random bands of the spectrum of `waveform`."""
        assert self._config.drop_freq
        width = self._config.drop_freq.width  # as a fraction of the spectrum
        fft_size = 1 << len(waveform).bit_length()  # a power of two is many times faster
        spectrum = np.fft.rfft(waveform, fft_size)
        bin_count = len(spectrum)
        band_count = rng.integers(*self._config.drop_freq.count, endpoint=True)
        for lower_edge in rng.uniform(0, 1 - width, band_count):
            spectrum[round(lower_edge * bin_count) : round((lower_edge + width) * bin_count)] = 0
        return np.fft.irfft(spectrum, fft_size)[: len(waveform)]

    def drop_chunks(self, waveform: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Zero random time ranges, which together cover at most half of `waveform`."""
        assert self._config.drop_chunk
        chunk_count = rng.integers(*self._config.drop_chunk.count, endpoint=True)
        waveform = waveform.copy()
        for duration in rng.uniform(*self._config.drop_chunk.seconds, chunk_count):
            max_length = len(waveform) // (2 * chunk_count)
            length = min(round(duration * self._reader.sample_rate), max_length)
            start = rng.integers(len(waveform) - length, endpoint=True)
            waveform[start : start + length] = 0
        return waveform
