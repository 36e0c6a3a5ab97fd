"""SpecAugment masks and LayerDrop, at the rates in the encoder's config."""

from typing import Any

import numpy as np

from raytrainer.models.batch import ClipMask


def sample_mask(config: Any, frame_count: int, rng: np.random.Generator) -> ClipMask:
    def sample_spans(size: int, fraction: float, length: int, min_count: int) -> np.ndarray:
        mask = np.zeros(size, dtype=bool)
        if config.apply_spec_augment and fraction > 0:
            count = max(int(fraction * size / length + rng.random()), min_count)
            # At most half is masked, or a short clip would keep its label and lose its content.
            count = min(count, size // 2 // length)
            starts = rng.choice(max(size - length + 1, 1), count, replace=False)
            mask[starts[:, None] + np.arange(length)] = True
        return mask

    return ClipMask(
        sample_spans(
            frame_count, config.mask_time_prob, config.mask_time_length, config.mask_time_min_masks
        ),
        sample_spans(
            config.hidden_size,
            config.mask_feature_prob,
            config.mask_feature_length,
            getattr(config, "mask_feature_min_masks", 0),
        ),
    )


def sample_dropped_layers(config: Any, rng: np.random.Generator) -> frozenset[int]:
    is_dropped = rng.random(config.num_hidden_layers) < config.layerdrop
    # As in transformers, WavLM keeps its first layer, which owns the position bias.
    is_dropped[0] &= config.model_type != "wavlm"
    return frozenset(np.flatnonzero(is_dropped).tolist())
