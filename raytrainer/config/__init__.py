"""The config schema, and loading a config from a file or a dict, with overrides."""

from raytrainer.config.loading import flatten_keys, load_config, parse_overrides
from raytrainer.config.reading import ReadingConfig
from raytrainer.config.schema import (
    AugmentConfig,
    CheckpointConfig,
    Config,
    DataConfig,
    ModelConfig,
    ScalingConfig,
    TrackingConfig,
    TrainConfig,
)
from raytrainer.config.section import OFF
from raytrainer.config.types import Kernels, Precision

__all__ = [
    "OFF",
    "AugmentConfig",
    "CheckpointConfig",
    "Config",
    "DataConfig",
    "Kernels",
    "ModelConfig",
    "Precision",
    "ReadingConfig",
    "ScalingConfig",
    "TrackingConfig",
    "TrainConfig",
    "flatten_keys",
    "load_config",
    "parse_overrides",
]
