"""Converts in-memory waveforms (NumPy arrays and tensors) to clips."""

from typing import Any

import numpy as np
import torch

from raytrainer.data.audio.errors import AudioDecodeError
from raytrainer.data.audio.samples import (
    ENCODER_SAMPLE_RATE,
    VALID_SAMPLE_RATES,
    CancellationDetector,
    convert_to_mono,
    is_too_short,
    normalize_array,
)
from raytrainer.data.corpus import Clip
from raytrainer.errors import InputError


def is_array_input(item: Any) -> bool:
    """Return whether `item` is an array, a tensor or an `(array, sample_rate)` pair."""
    return isinstance(item, np.ndarray | torch.Tensor) or is_array_rate_pair(item)


def is_array_rate_pair(item: Any) -> bool:
    return (
        isinstance(item, tuple | list) and len(item) == 2 and isinstance(item[1], int | np.integer)
    )


def make_clip_from_array(item: Any, default_sample_rate: int | None) -> Clip:
    """Return a mono clip from `item`: an array at `default_sample_rate`, or `(array, rate)`.

    The array is [samples], [samples, channels] or [channels, samples].
    """
    array, sample_rate = item if is_array_rate_pair(item) else (item, default_sample_rate)
    if sample_rate is None or sample_rate not in VALID_SAMPLE_RATES:
        raise InputError(
            f"An array input requires a valid sample rate, got {sample_rate}. "
            "Pass sample_rate=, or an (array, sample_rate) pair."
        )
    array = np.asarray(array.detach().cpu() if isinstance(array, torch.Tensor) else array)
    try:
        waveform = _mix_channels(normalize_array(array, sample_rate))
    except AudioDecodeError as error:
        raise InputError(f"An array input must be one non-empty clip, but it {error}.") from None
    if is_too_short(len(waveform), sample_rate):
        raise InputError(
            f"An array input of shape {array.shape} at {sample_rate} Hz is empty: "
            f"it is shorter than one sample at {ENCODER_SAMPLE_RATE} Hz."
        )
    return Clip("", len(waveform) / sample_rate, data=(int(sample_rate), waveform))


def _mix_channels(samples: np.ndarray) -> np.ndarray:
    """Return the mean of `samples`, [samples, channels], or the first channel if they cancel."""
    mean, detector = convert_to_mono(samples, channel=None), CancellationDetector()
    detector.add_block(samples, mean)
    return convert_to_mono(samples, channel=0) if detector.channels_cancel else mean
