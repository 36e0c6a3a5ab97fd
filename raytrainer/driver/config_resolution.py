"""Resolves the paths and class names in the user's config, for the workers."""

import os
from typing import Any

from raytrainer.config import Config
from raytrainer.data.labels import normalize_label
from raytrainer.errors import InputError
from raytrainer.storage import StoragePath


def resolve_paths(config: Config) -> Config:
    """Make paths absolute: workers and users of the saved config have another working directory."""

    def make_absolute(source: Any) -> Any:
        return StoragePath.parse(source).absolute().url if isinstance(source, str) else source

    data, noise = config.data, config.augment.noise
    values = {"storage": make_absolute(config.storage), "data.root": make_absolute(data.root)}
    for split in ("train", "valid", "test"):
        if sources := getattr(data, split):
            values[f"data.{split}"] = [make_absolute(source) for source in sources]
    if noise:
        values["augment.noise.folder"] = make_absolute(noise.folder)
    if os.path.exists(StoragePath.parse(config.model.encoder).url):  # otherwise a Hub id or a URI
        values["model.encoder"] = make_absolute(config.model.encoder)
    return config.with_values(values)


def resolve_class_weights(config: Config, labels: list[str]) -> Config:
    """Respell the keys of `train.class_weights` as in `labels`, and reject unknown ones."""
    if not isinstance(config.train.class_weights, dict):
        return config
    labels_by_key = {normalize_label(label): label for label in labels}
    weights = {}
    for name, weight in config.train.class_weights.items():
        if normalize_label(name) not in labels_by_key:
            raise InputError(
                f"train.class_weights names '{name}', but the labels are: {', '.join(labels)}."
            )
        weights[labels_by_key[normalize_label(name)]] = weight
    return config.with_values({"train.class_weights": weights})
