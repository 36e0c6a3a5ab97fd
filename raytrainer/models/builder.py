"""Builds a `PackedModel` from a saved model: unchanged, or as the start of a new classifier."""

import json
import logging
from dataclasses import replace
from typing import Any

import torch
import transformers

from raytrainer.config import Config
from raytrainer.errors import InputError, format_error_list
from raytrainer.models.compatibility import (
    CONFIG_FORMAT,
    TIE_KEY,
    remove_head_settings,
    upgrade_config,
)
from raytrainer.models.network import (
    HEAD_PREFIXES,
    MASK_EMBEDDING,
    Weights,
    build_on_meta_device,
    get_class_prefix,
    normalize_weight_names,
    parse_config,
)
from raytrainer.models.packed_model import PackedModel
from raytrainer.models.pretrained import PretrainedModel
from raytrainer.models.saved_head import SavedHead

log = logging.getLogger(__name__)

DROPOUT_KEYS = ("hidden_dropout", "attention_dropout", "activation_dropout", "feat_proj_dropout")
_EXPORTED_MODEL_KEYS = {"window_seconds", "min_segment_seconds"}
_STALE_CONFIG_KEYS = ("_name_or_path", "num_labels", "torch_dtype", "gradient_checkpointing")


def load_classifier(pretrained: PretrainedModel) -> PackedModel:
    """Return `pretrained` for inference. Raise `InputError` if its outputs are not reproduced."""
    saved_head = SavedHead(pretrained)
    if incompatibility := saved_head.find_inference_incompatibility():
        raise InputError(
            f"{pretrained.name} is not a trained classifier that raytrainer can run: "
            f"{incompatibility}. To fine-tune its encoder, set it as model.encoder and run "
            "`raytrainer train`."
        )
    return restore_classifier(replace(pretrained, config=saved_head.config))


def restore_classifier(pretrained: PretrainedModel) -> PackedModel:
    """Return the classifier with all of its saved weights."""
    network = build_on_meta_device(upgrade_config(pretrained.config))
    weights = normalize_weight_names(pretrained.weights, pretrained.config["model_type"])
    for name, parameter in network.named_parameters():
        if name.endswith(MASK_EMBEDDING):
            weights.setdefault(name, torch.zeros(parameter.shape))
    return _load_weights(network, weights, pretrained)


def serialize_configs(model: PackedModel) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the content of `model`'s `config.json` and `preprocessor_config.json`."""
    config = json.loads(model.config.to_json_string(use_diff=False))
    return config, json.loads(model.preprocessor.to_json_string())


def to_pretrained(model: PackedModel) -> PretrainedModel:
    """The inverse of `restore_classifier`."""
    config, preprocessor = serialize_configs(model)
    weights = {  # pickling a view of a flat parameter would write all of that parameter
        name: value.to("cpu", copy=value.untyped_storage().nbytes() > value.nbytes)
        for name, value in model.network.state_dict().items()
    }
    return PretrainedModel("The model", config, preprocessor, weights)


def build_classifier(
    pretrained: PretrainedModel, config: Config, head: str, labels: list[str]
) -> PackedModel:
    """Add `head`, such as `ForSequenceClassification`, to the encoder of `pretrained`.

    The saved head is kept only if the result has the saved model's logits.
    """
    classifier_config = make_classifier_config(pretrained, config, head, labels)
    saved_head = SavedHead(pretrained)
    incompatibility = saved_head.find_reuse_incompatibility(config.model, head, labels)
    if not incompatibility and config.model.layer_mix and saved_head.reads_final_norm:
        classifier_config[TIE_KEY] = True
    network = build_on_meta_device(classifier_config)
    saved = normalize_weight_names(pretrained.weights, network.config.model_type)
    weights = {name: value for name, value in saved.items() if not name.startswith(HEAD_PREFIXES)}
    rng = torch.Generator().manual_seed(config.seed)
    for name, parameter in network.named_parameters():
        if name.endswith(MASK_EMBEDDING):
            weights.setdefault(name, torch.rand(parameter.shape, generator=rng))
        elif name.startswith(HEAD_PREFIXES):
            std = network.config.initializer_range if name.endswith(".weight") else 0
            weights[name] = torch.randn(parameter.shape, generator=rng) * std
    if not incompatibility:
        weights |= saved_head.get_weights(labels)
        log.info(
            "The encoder and the head of %s are kept: same task, same labels.", pretrained.name
        )
    elif saved_head.exists:
        log.info(
            "The encoder of %s is kept. The head is new, since %s.",
            pretrained.name,
            incompatibility,
        )
    model = _load_weights(network, weights, pretrained)
    model.head_is_new = incompatibility is not None
    if model.head_is_new and config.train.fit_head and not config.train.head_lr:
        log.warning("train.head_lr is 0, so the new head is not fitted, and stays random.")
    return model


def make_classifier_config(
    pretrained: PretrainedModel, config: Config, head: str, labels: list[str]
) -> dict[str, Any]:
    """Return the pretrained model's transformers config with the run's `config.model` applied."""
    settings, values = config.model, parse_config(pretrained.config).to_dict()
    if not hasattr(transformers, get_class_prefix(values) + head):
        # HuBERT has no frame head, but its architecture is wav2vec2's.
        if not values.get("feat_proj_layer_norm", True):
            raise InputError(
                f"{pretrained.name} cannot be used for this task: transformers has no such head "
                "for HuBERT, and this one, without feat_proj_layer_norm, is not a wav2vec2 either."
            )
        values["model_type"] = "wav2vec2"
    layer_count = settings.layers or values["num_hidden_layers"]
    if layer_count > values["num_hidden_layers"]:
        raise InputError(
            f"model.layers is {layer_count}, but {pretrained.name} has "
            f"{values['num_hidden_layers']}."
        )
    if isinstance(settings.freeze, int) and settings.freeze > layer_count:
        raise InputError(
            f"model.freeze is {settings.freeze}, but there are only {layer_count} layers."
        )
    overrides = {
        "architectures": [get_class_prefix(values) + head],
        "num_hidden_layers": layer_count,
        "use_weighted_layer_sum": settings.layer_mix,
        "id2label": dict(enumerate(labels)),
        "label2id": {label: index for index, label in enumerate(labels)},
        "layerdrop": settings.layerdrop,
        "mask_time_prob": settings.time_mask,
        "apply_spec_augment": True if settings.time_mask else None,
        "dtype": "float32",
        "raytrainer": {
            "data": config.data.dump_exported_settings(),
            "model": config.model.model_dump(include=_EXPORTED_MODEL_KEYS),
            **CONFIG_FORMAT,
        },
        **dict.fromkeys(DROPOUT_KEYS, settings.dropout),
    }
    values = {key: value for key, value in values.items() if key not in _STALE_CONFIG_KEYS}
    return remove_head_settings(values) | {
        key: value for key, value in overrides.items() if value is not None
    }


def _load_weights(network: Any, weights: Weights, pretrained: PretrainedModel) -> PackedModel:
    errors, state_dict = [], {}
    for name, parameter in network.named_parameters():
        value = weights.get(name)
        if value is None:
            errors.append(f"{name} is missing")
        elif value.shape != parameter.shape:
            errors.append(f"{name} has shape {list(value.shape)}, not {list(parameter.shape)}")
        else:
            # A copy has the same alignment whatever its source, so results are reproducible.
            state_dict[name] = torch.empty(value.shape).copy_(value)
            if not state_dict[name].sum().isfinite():
                errors.append(f"{name} is not finite")
    if errors:
        heading = f"{pretrained.name} does not have the weights that its config requires"
        raise InputError(format_error_list(heading, errors, 10))
    network.load_state_dict(state_dict, assign=True)
    return PackedModel(network, transformers.Wav2Vec2FeatureExtractor(**pretrained.preprocessor))
