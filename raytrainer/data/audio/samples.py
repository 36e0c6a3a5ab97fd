"""Operations on decoded samples: scaling, channel selection and silence detection."""

import numpy as np

from raytrainer.data.audio.errors import AudioDecodeError

# The rate of all supported encoders. Validation runs before the encoder is loaded.
ENCODER_SAMPLE_RATE = 16000
VALID_SAMPLE_RATES = range(1000, 768001)
_MAX_ARRAY_CHANNELS = 64
# The energy of the channels' sum over the sum of their energies is 1 for independent channels.
_MAX_CANCELLED_ENERGY_RATIO = 0.1
_SILENCE_AMPLITUDE = 1e-4  # -80 dBFS, which includes 16-bit dither
_MIN_SILENCE_SECONDS = 0.1


def convert_to_float(samples: np.ndarray) -> np.ndarray:
    """Convert `samples` of any PCM type to float32. Integers are scaled to the range -1 to 1."""
    dtype_kind, full_scale = samples.dtype.kind, 2.0 ** (8 * samples.itemsize - 1)
    samples = samples.astype(np.float32, copy=False)
    if dtype_kind == "i":
        return samples / full_scale
    return samples / full_scale - 1 if dtype_kind == "u" else samples


def normalize_array(array: np.ndarray, sample_rate: float | None) -> np.ndarray:
    """Validate a user's `array` and its `sample_rate`, and return [samples, channels] float32.

    `array` is [samples], [samples, channels] or [channels, samples].
    """
    if sample_rate is None or sample_rate not in VALID_SAMPLE_RATES:
        raise AudioDecodeError(f"has a sample rate of {sample_rate}; expected 1000 to 768000 Hz")
    if array.dtype.kind not in "fiu":
        raise AudioDecodeError(f"has samples of type {array.dtype}; expected numbers")
    if array.size == 0:
        raise AudioDecodeError("is empty")
    samples = array[:, None] if array.ndim == 1 else array
    if samples.ndim != 2 or min(samples.shape) > _MAX_ARRAY_CHANNELS:
        raise AudioDecodeError(
            f"has shape {array.shape}; "
            f"expected one clip with at most {_MAX_ARRAY_CHANNELS} channels"
        )
    if samples.shape[0] < samples.shape[1]:
        samples = samples.T
    if samples.dtype == np.int64:  # as Python's integers are, whatever the recording's bit depth
        for dtype in (np.int16, np.int32):
            if np.array_equal(samples.astype(dtype), samples):
                return convert_to_float(samples.astype(dtype))
    return convert_to_float(samples)


def convert_to_mono(samples: np.ndarray, channel: int | None) -> np.ndarray:
    """Return `channel` of `samples`, [samples, channels], or their mean if `channel` is None."""
    channel_count = samples.shape[1]
    if channel is None:
        waveform = samples[:, 0] if channel_count == 1 else samples.mean(1)
    elif 0 <= channel < channel_count:
        waveform = np.ascontiguousarray(samples[:, channel])
    else:
        raise AudioDecodeError(
            f"has no channel {channel} (counting from 0): its channel count is {channel_count}"
        )
    if not np.isfinite(waveform).all():
        raise AudioDecodeError("contains NaN or Inf samples")
    return waveform


def is_too_short(sample_count: np.ndarray | int, sample_rate: np.ndarray | int) -> np.ndarray:
    """Return whether `sample_count` samples last less than one sample of the encoder's input."""
    return np.asarray(sample_count * ENCODER_SAMPLE_RATE < sample_rate)


class CancellationDetector:
    """Detects channels that cancel in their mean, as when one has inverted polarity."""

    def __init__(self) -> None:
        self._channel_energy = self._sum_energy = 0.0

    def add_block(self, samples: np.ndarray, mean: np.ndarray) -> None:
        """Add the next `samples`, [samples, channels], and their `mean`, [samples]."""
        if (channel_count := samples.shape[1]) > 1:
            self._channel_energy += float(np.square(samples).sum())
            self._sum_energy += float(np.square(mean).sum()) * channel_count**2

    @property
    def channels_cancel(self) -> bool:
        return self._sum_energy < _MAX_CANCELLED_ENERGY_RATIO * self._channel_energy


class SilenceDetector:
    """Finds the silent ranges of a waveform that arrives in blocks."""

    def __init__(self) -> None:
        self._ranges: list[list[int]] = []  # [start, end) in samples
        self._sample_count = 0
        self._min_length = 0

    def add_block(self, waveform: np.ndarray, sample_rate: int) -> None:
        """Add the next `waveform`, [samples]."""
        self._min_length = round(_MIN_SILENCE_SECONDS * sample_rate)
        is_silent = np.zeros(len(waveform) + 2, bool)  # padded, so that every range has two edges
        np.less(np.abs(waveform), _SILENCE_AMPLITUDE, out=is_silent[1:-1])
        ranges = np.flatnonzero(is_silent[1:] != is_silent[:-1]).reshape(-1, 2)
        is_kept = ranges[:, 1] - ranges[:, 0] >= self._min_length
        is_kept[:1] = is_kept[-1:] = True  # they may continue in the adjacent blocks
        for start, end in (ranges[is_kept] + self._sample_count).tolist():
            if self._ranges and self._ranges[-1][1] == start:
                self._ranges[-1][1] = end
                continue
            if self._ranges and not self._is_reported(*self._ranges[-1]):
                self._ranges.pop()
            self._ranges.append([start, end])
        self._sample_count += len(waveform)

    def get_ranges(self) -> np.ndarray:
        """Return the [ranges, 2] int64 start and end sample of each silent range, in order."""
        ranges = [bounds for bounds in self._ranges if self._is_reported(*bounds)]
        return np.array(ranges, np.int64).reshape(-1, 2)

    def _is_reported(self, start: int, end: int) -> bool:
        return end - start >= self._min_length or (start, end) == (0, self._sample_count)
