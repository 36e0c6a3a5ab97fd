"""Splits a stream of samples into overlapping windows."""

from collections.abc import Iterable, Iterator

import numpy as np

from raytrainer.models.frame_spec import FrameSpec

# Where a window adjoins another, 1/12 of its frames are context only: their outputs are discarded.
_CONTEXT_DIVISOR = 12


def split_windows(
    blocks: Iterable[np.ndarray], frame_spec: FrameSpec, window_seconds: float
) -> Iterator[tuple[np.ndarray, slice]]:
    """Yield each window of `window_seconds` as its [samples] and the slice of its output frames.

    `blocks` are the consecutive parts of one waveform. Each of its frames, as `frame_spec` defines
    them, is an output of exactly one window. Only the last window's slice has a `stop` of None.
    """
    # Resampling may round a clip's length up by one sample.
    window_samples = round(window_seconds * frame_spec.sample_rate) + 1
    window_frames = frame_spec.count_frames(window_samples)
    context_frames = max(window_frames // _CONTEXT_DIVISOR, 1)
    stride_samples = (window_frames - 2 * context_frames) * frame_spec.hop
    buffer = np.zeros(0, np.float32)
    first_output_frame = 0
    for block in blocks:
        buffer = np.concatenate([buffer, block])
        while len(buffer) > window_samples:
            yield buffer[:window_samples], slice(first_output_frame, window_frames - context_frames)
            buffer = buffer[stride_samples:]
            first_output_frame = context_frames
    yield buffer, slice(first_output_frame, None)
