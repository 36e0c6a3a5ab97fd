"""Reads a saved model from a directory, S3 or the Hub, without executing code from its files."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from raytrainer.errors import InputError
from raytrainer.models.encoder import FAMILIES
from raytrainer.models.model_files import ModelFiles, open_model_files
from raytrainer.models.speechbrain import SpeechBrainEncoder, read_speechbrain_encoder

log = logging.getLogger(__name__)

_WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)


@dataclass
class PretrainedModel:
    """A saved model: its config, its preprocessor's config, and weights by their saved names."""

    name: str
    config: dict[str, Any]
    preprocessor: dict[str, Any]
    weights: dict[str, torch.Tensor]


def read_pretrained(name: str) -> PretrainedModel:
    """Read the model `name`: a Hub id, or a transformers, run or SpeechBrain directory."""
    with open_model_files(name) as files:
        config = files.read_json(files.get_path("config.json"))
        # A SpeechBrain config.json can have a model_type too, so the weight files decide.
        if str(config.get("model_type")) in FAMILIES:
            _require_supported_architecture(name, config)
            if weights_path := files.get_path(*_WEIGHT_FILES):
                preprocessor = _read_preprocessor_config(files, config)
                weights = _read_transformers_weights(files, weights_path)
                return PretrainedModel(name, config, preprocessor, weights)
        if encoder := read_speechbrain_encoder(files):
            return _add_base_model_configs(name, encoder)
    if "model_type" not in config:
        raise InputError(
            f"{name} is not a transformers, run or SpeechBrain directory: it has no config.json "
            "with a model_type, and no hyperparams.yaml with an encoder such as wav2vec2.ckpt."
        )
    _require_supported_architecture(name, config)
    raise InputError(f"{name} has no model.safetensors or pytorch_model.bin.")


def _require_supported_architecture(name: str, config: dict[str, Any]) -> None:
    if str(config["model_type"]) not in FAMILIES:
        raise InputError(
            f"{name} is a '{config['model_type']}' model. "
            f"The supported architectures are {', '.join(FAMILIES)}."
        )
    for feature in ("add_adapter", "adapter_attn_dim", "conv_pos_batch_norm"):
        if config.get(feature):
            raise InputError(f"{name} uses {feature}, which is not supported.")


def _read_preprocessor_config(files: ModelFiles, config: dict[str, Any]) -> dict[str, Any]:
    """Return the feature extractor's settings. If none are saved, infer them from `config`."""
    path = files.get_path("preprocessor_config.json", "processor_config.json")
    preprocessor = files.read_json(path)
    if path and path.name == "processor_config.json":
        preprocessor = preprocessor.get("feature_extractor", {})
    if not preprocessor:
        preprocessor = {"do_normalize": config.get("feat_extract_norm") == "layer"}
        log.warning(
            "%s has no preprocessor_config.json. Assuming 16 kHz and do_normalize=%s, the "
            "convention for its feat_extract_norm.",
            files.name,
            preprocessor["do_normalize"],
        )
    supported_keys = ("do_normalize", "sampling_rate", "return_attention_mask")
    return {key: preprocessor[key] for key in supported_keys if key in preprocessor}


def _read_transformers_weights(files: ModelFiles, path: Path) -> dict[str, torch.Tensor]:
    """Read the weights at `path`, or the shards that the index at `path` lists."""
    if path.suffix != ".json":
        return files.read_tensors(path)
    weights: dict[str, torch.Tensor] = {}
    weight_map = files.read_json(path).get("weight_map", {})
    for shard_name in sorted({Path(shard).name for shard in weight_map.values()}):
        if not (shard_path := files.get_path(shard_name)):
            raise InputError(f"{files.name} has no {shard_name}, which {path.name} lists.")
        weights |= files.read_tensors(shard_path)
    return weights


def _add_base_model_configs(name: str, encoder: SpeechBrainEncoder) -> PretrainedModel:
    """Return the SpeechBrain model `name`, with the configs of `encoder.base_model`."""
    try:
        with open_model_files(encoder.base_model) as files:
            config = files.read_json(files.get_path("config.json"))
            if "model_type" not in config:
                raise InputError("It has no config.json with a model_type.")
            _require_supported_architecture(encoder.base_model, config)
            preprocessor = _read_preprocessor_config(files, config)
    except InputError as error:
        raise InputError(
            f"{name} is based on {encoder.base_model}, whose config.json cannot be loaded. {error}"
        ) from None
    config["architectures"] = ["SpeechBrain"]  # the base model's head is not in `encoder.weights`
    return PretrainedModel(name, config, preprocessor, encoder.weights)
