"""Maps a saved config and its weight names to transformers' own classes and parameter names."""

import re
from collections.abc import Mapping
from typing import Any

import torch
import transformers

from raytrainer.errors import InputError
from raytrainer.models.encoder import FAMILIES

HEAD_PREFIXES = ("classifier.", "projector.", "layer_weights")
MASK_EMBEDDING = "masked_spec_embed"  # only training reads it, so a saved model may lack it

_LEGACY_WEIGHT_NAMES = {
    "conv.weight_g": "conv.parametrizations.weight.original0",
    "conv.weight_v": "conv.parametrizations.weight.original1",
}
# Every encoder has this tensor once. What precedes it is the name of the encoder's module.
_ENCODER_WEIGHT_NAME = "feature_projection.projection.weight"
# Config keys that would make transformers download and run code.
_REMOTE_CODE_KEYS = re.compile("implementation|auto_map|custom_pipelines|quantization")

Weights = dict[str, torch.Tensor]


def get_architecture(config: Mapping[str, Any]) -> str:
    """Return the name of the transformers class that saved `config`, or an empty string."""
    architectures = config.get("architectures") or [""]
    return str(architectures[0] if isinstance(architectures, list) else architectures)


def get_class_prefix(config: Mapping[str, Any]) -> str:
    return FAMILIES[config["model_type"]].class_prefix


def parse_config(config: Mapping[str, Any]) -> Any:
    """Return `config` as an instance of transformers' config class."""
    config_class = getattr(transformers, get_class_prefix(config) + "Config")
    safe_values = {key: value for key, value in config.items() if not _REMOTE_CODE_KEYS.search(key)}
    try:
        return config_class.from_dict(safe_values)
    except Exception as error:  # transformers validates with several exception types
        raise InputError(f"The model's config.json cannot be used: {error}") from None


def build_on_meta_device(config: Mapping[str, Any]) -> Any:
    """Return the transformers classifier that `config` describes, without allocating weights."""
    name = get_architecture(config)
    if not name.startswith(get_class_prefix(config)) or not hasattr(transformers, name):
        raise InputError(f"The architecture {name} is not supported.")
    with torch.device("meta"):
        return getattr(transformers, name)(parse_config(config))


def normalize_weight_names(weights: Mapping[str, torch.Tensor], model_type: str) -> Weights:
    """Rename the encoder's `weights` as in a `model_type` classifier. Others keep their names."""
    prefixes = [
        name.removesuffix(_ENCODER_WEIGHT_NAME)
        for name in weights
        if name.endswith(_ENCODER_WEIGHT_NAME)
    ]
    encoder_prefix = prefixes[0] if len(prefixes) == 1 else f"{model_type}."

    def normalize_name(name: str) -> str:
        if name.startswith(HEAD_PREFIXES) or not name.startswith(encoder_prefix):
            return name
        for legacy, current in _LEGACY_WEIGHT_NAMES.items():
            name = name.replace(legacy, current)
        return f"{model_type}.{name.removeprefix(encoder_prefix)}"

    return {normalize_name(name): value for name, value in weights.items()}
