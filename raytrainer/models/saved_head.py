"""Decides whether a saved head is reproduced, for inference or as the start of a run."""

from collections.abc import Mapping
from typing import Any

import torch
import transformers

from raytrainer.config import ModelConfig
from raytrainer.models.compatibility import TIE_KEY, is_pooling_key, upgrade_config
from raytrainer.models.network import (
    HEAD_PREFIXES,
    MASK_EMBEDDING,
    Weights,
    build_on_meta_device,
    get_architecture,
    get_class_prefix,
    normalize_weight_names,
    parse_config,
)
from raytrainer.models.pretrained import PretrainedModel

SINGLE_LABEL = "single_label_classification"

_UTTERANCE_HEAD, _FRAME_HEAD = "ForSequenceClassification", "ForAudioFrameClassification"
_MEAN_POOLING_NAMES = ("mean", "avg", "average")
# After the softmax, each other layer has a weight of 1e-13, which is below fp32's resolution.
_LAST_LAYER_LOGIT = 30.0
_MAX_LISTED_NAMES = 4


def get_problem_type(config: Any) -> str:
    """Return the `problem_type` of the transformers `config`. A single output is a regression."""
    return config.problem_type or ("regression" if config.num_labels == 1 else SINGLE_LABEL)


class SavedHead:
    """The head of `pretrained`. Each `find_` method returns a message, or None if compatible."""

    def __init__(self, pretrained: PretrainedModel) -> None:
        self.config = upgrade_config(pretrained.config)
        self._parsed_config = parse_config(self.config)
        self._weights = normalize_weight_names(pretrained.weights, self.config["model_type"])
        self._architecture = get_architecture(self.config)

    @property
    def exists(self) -> bool:
        """False for a bare encoder, with or without its pretraining modules."""
        suffix = self._architecture.removeprefix(get_class_prefix(self.config))
        has_head_tensors = any(name.startswith(HEAD_PREFIXES) for name in self._weights)
        return has_head_tensors or suffix not in ("", "Model", "ForPreTraining")

    def find_inference_incompatibility(self) -> str | None:
        """Return why `PackedModel` would not compute the outputs that the saved model did."""
        if not self.exists:
            return "it is an encoder without a head"
        return (
            self._find_architecture_incompatibility()
            or self._find_config_incompatibility()
            or self._find_tensor_incompatibility()
        )

    def find_reuse_incompatibility(
        self, settings: ModelConfig, head: str, labels: list[str]
    ) -> str | None:
        """Return why a run with `settings`, `head` and `labels` would not reproduce the logits."""
        if incompatibility := self.find_inference_incompatibility():
            return incompatibility
        config = self._parsed_config
        if not self._architecture.endswith(head):
            return "the saved head was for another task"
        if (problem_type := get_problem_type(config)) != SINGLE_LABEL:
            return f"the saved head has problem_type {problem_type}"
        if sorted(self._get_labels()) != sorted(labels):
            return "the saved head was for other labels"
        if settings.layers not in (None, config.num_hidden_layers):
            return (
                f"the saved head was trained on {config.num_hidden_layers} layers, "
                f"and model.layers is {settings.layers}"
            )
        if config.use_weighted_layer_sum and not settings.layer_mix:
            return "the saved head reads a layer mix, and model.layer_mix is false"
        return None

    def get_weights(self, labels: list[str]) -> Weights:
        """Return the head's weights, with its outputs in the order of `labels`.

        A head that read only the last layer gets `layer_weights` that select that layer.
        """
        saved_labels = self._get_labels()
        order = [saved_labels.index(label) for label in labels]
        last_layer_mask = torch.eye(self._parsed_config.num_hidden_layers + 1)[-1]
        return {"layer_weights": _LAST_LAYER_LOGIT * last_layer_mask} | {
            name: value[order] if name.startswith("classifier.") else value
            for name, value in self._weights.items()
            if name.startswith(HEAD_PREFIXES)
        }

    @property
    def reads_final_norm(self) -> bool:
        """Whether the encoder is pre-norm, and the head's input includes its final LayerNorm."""
        config = self._parsed_config
        is_tied = not config.use_weighted_layer_sum or bool(self.config.get(TIE_KEY))
        return config.do_stable_layer_norm and is_tied

    def _get_labels(self) -> list[str]:
        return [str(label) for _, label in sorted(self._parsed_config.id2label.items())]

    def _find_architecture_incompatibility(self) -> str | None:
        architecture, prefix = self._architecture, get_class_prefix(self.config)
        supported_names = [
            prefix + head
            for head in (_UTTERANCE_HEAD, _FRAME_HEAD)
            if hasattr(transformers, prefix + head)
        ]
        if architecture not in supported_names:
            return (
                f"its architecture is {architecture or 'not named in config.json'}, "
                f"not {' or '.join(supported_names)}"
            )
        if f".{architecture}" in str(self.config.get("auto_map")):
            return f"its {architecture} is custom code (auto_map in config.json)"
        return None

    def _find_config_incompatibility(self) -> str | None:
        config = self._parsed_config
        if pooling := _find_other_pooling(self.config):
            return f"its config.json has {pooling}, and only mean pooling is reproduced"
        has_unique_labels = len(set(self._get_labels())) == config.num_labels
        if set(config.id2label) != set(range(config.num_labels)) or not has_unique_labels:
            return "its id2label does not map each index from 0 to a different name"
        problem_type = get_problem_type(config)
        if self._architecture.endswith(_FRAME_HEAD) and problem_type != SINGLE_LABEL:
            return f"it is a frame classifier with problem_type {problem_type}"
        return None

    def _find_tensor_incompatibility(self) -> str | None:
        expected = build_on_meta_device(self.config).state_dict()
        head_shapes = {
            name: value.shape for name, value in expected.items() if name.startswith(HEAD_PREFIXES)
        }
        names_by_mismatch = {
            "unexpected": [
                name
                for name in self._weights
                if name not in expected and not name.endswith(MASK_EMBEDDING)
            ],
            "missing": [name for name in head_shapes if name not in self._weights],
            "wrong shape": [
                name
                for name, value in self._weights.items()
                if value.shape != head_shapes.get(name, value.shape)
            ],
        }
        mismatches = "; ".join(
            f"{mismatch}: {_format_names(names)}"
            for mismatch, names in names_by_mismatch.items()
            if names
        )
        if mismatches:
            return f"its tensors are not those of {self._architecture} ({mismatches})"
        return None


def _find_other_pooling(config: Mapping[str, Any]) -> str | None:
    """Return the entry of `config` that selects another pooling than the mean, as text."""
    for key, value in config.items():
        is_other_name = isinstance(value, str) and value.lower() not in _MEAN_POOLING_NAMES
        is_other_flag = value is True and not any(name in key for name in _MEAN_POOLING_NAMES)
        if is_pooling_key(key) and (is_other_name or is_other_flag):
            return f"{key}: {value}"
    return None


def _format_names(names: list[str]) -> str:
    listed_names = ", ".join(sorted(names)[:_MAX_LISTED_NAMES])
    omitted_count = len(names) - _MAX_LISTED_NAMES
    return f"{listed_names} and {omitted_count} more" if omitted_count > 0 else listed_names
