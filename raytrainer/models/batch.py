"""A model's inputs: single clips, and the packed batch that a loader builds from them."""

from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor


class Stage(IntEnum):
    """How much of the model has been applied to a clip."""

    WAVEFORM = 0  # [samples]
    FEATURES = 1  # [frames, channels]: the feature encoder's output
    STATES = 2  # [outputs, layers, hidden]: the states that the head reads, already pooled


class ClipInput(NamedTuple):
    values: Tensor
    stage: Stage = Stage.WAVEFORM
    output_frames: slice = slice(None)  # the frames that the head reads; the others are context


class ClipMask(NamedTuple):
    """One clip's SpecAugment masks. True marks what is masked."""

    frames: np.ndarray  # [frames] bool
    channels: np.ndarray  # [hidden] bool


class PackedBatch(NamedTuple):
    """Clips of one stage, concatenated without padding, with every index that the forward needs.

    `PackedModel.pack` builds it on the host, so that the forward runs no code per clip.
    """

    stage: Stage
    values: Tensor  # the clips along dimension 0; the encoder defines the layout of waveforms
    encoder_plan: Any  # the encoder's own indices and masks; None at `Stage.STATES`
    frame_counts: np.ndarray  # [clips], on the host
    output_ranges: np.ndarray  # [clips, 2], on the host: the packed frames that the head reads
    output_bounds: Tensor  # `output_ranges`, flattened, on the device
