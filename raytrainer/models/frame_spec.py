"""The mapping between an encoder's frames, samples and seconds."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class FrameSpec:
    """Frame `i` is computed from `receptive_field` samples that start at sample `i * hop`."""

    sample_rate: int
    hop: int
    receptive_field: int

    def count_frames(self, sample_count: int) -> int:
        """A clip shorter than one frame is padded to one."""
        return max(sample_count - self.receptive_field, 0) // self.hop + 1

    def count_samples(self, frame_count: int) -> int:
        """Return the smallest number of samples that yields `frame_count` frames."""
        return (frame_count - 1) * self.hop + self.receptive_field

    def get_center_times(self, frame_count: int) -> np.ndarray:
        """Return the time in seconds at the center of each frame."""
        return (np.arange(frame_count) * self.hop + self.receptive_field / 2) / self.sample_rate

    def get_boundary_time(self, frame: int) -> float:
        """Return the time in seconds halfway between the centers of `frame - 1` and `frame`."""
        return (frame * self.hop + (self.receptive_field - self.hop) / 2) / self.sample_rate
