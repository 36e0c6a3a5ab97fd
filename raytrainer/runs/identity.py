"""Decides whether a config describes the run in a run directory, and so may resume it."""

import json
import os
from collections.abc import Iterator
from typing import Any

import xxhash

from raytrainer.config import Config, flatten_keys
from raytrainer.data.splits.loading import Splits
from raytrainer.records import RunIdentity

# Prefixes of keys that may change on resume. They do not change what is computed, or the data
# fingerprints or the step count cover them.
_MUTABLE_KEYS = (
    "name",
    "storage",
    "scaling.",
    "tracking.",
    "data.",
    "augment.noise.folder",
    "model.gradient_checkpointing",
    "model.kernels",
    "checkpoint.every_",
    "checkpoint.keep",
    "train.max_batch_seconds",
    "train.epochs",
    "train.max_steps",
)
# The defaults of each earlier version, where the current default differs.
_FORMAT_2_DEFAULTS = {"data.allow_overlap": True, "train.calibrate": False}
_EARLIER_DEFAULTS: dict[int, dict[str, Any]] = {
    1: _FORMAT_2_DEFAULTS | {"train.fit_head": False},
    2: _FORMAT_2_DEFAULTS,
}
_FOLD_HASH_KEY = "a hash of the folds"  # a stored key


def _get_earlier_defaults(defaults_version: int, seed: int) -> dict[str, Any]:
    if defaults_version not in _EARLIER_DEFAULTS:
        return {}
    return _EARLIER_DEFAULTS[defaults_version] | {"data.split_seed": seed}


def apply_versioned_defaults(defaults_version: int, config: Config) -> Config:
    """Give the keys that `config` leaves unset the defaults of `defaults_version`.

    The command that started a run then resumes it after a default has changed.
    """
    if defaults_version not in _EARLIER_DEFAULTS:
        return config
    values: dict[str, Any] = {"data": config.data.as_legacy()}
    for key, value in _get_earlier_defaults(defaults_version, config.seed).items():
        section, name = key.split(".")
        if name not in getattr(config, section).model_fields_set:
            values[key] = value
    return config.with_values(values)


def add_missing_defaults(stored: dict[str, Any], defaults_version: int) -> dict[str, Any]:
    """Complete a run's `stored` dotted settings with the keys added to the schema since.

    A new key's default must therefore reproduce the earlier behavior, or else the earlier value
    goes into `_EARLIER_DEFAULTS`. A key stays absent if its section is disabled.
    """
    sections = {"", *(key.rpartition(".")[0] for key in stored)}
    defaults = {
        key: json.loads(json.dumps(field.default))
        for key, field in Config.iter_keys()
        if isinstance(field.default, str | int | float | tuple)
        and key.rpartition(".")[0] in sections
    }
    return defaults | _get_earlier_defaults(defaults_version, stored.get("seed", 0)) | stored


def compute_identity(
    config: Config, splits: Splits, total_steps: int, defaults_version: int
) -> RunIdentity:
    """Return all that determines the result of training with `config` on `splits`."""
    all_settings = dict(flatten_keys(config.model_dump(mode="json")))
    settings = {
        key: value for key, value in all_settings.items() if not key.startswith(_MUTABLE_KEYS)
    }
    if config.augment.splice:
        settings["data.background"] = config.data.background
    if splits.folds is not None:
        settings |= {key: all_settings[key] for key in ("data.folds", "data.split")}
        if not config.data.is_legacy:
            settings |= {
                key: all_settings[key] for key in ("data.split_seed", "data.allow_overlap")
            }
        settings[_FOLD_HASH_KEY] = xxhash.xxh3_64_hexdigest(splits.folds.tobytes())
    corpora = splits.corpora | ({"noise": splits.noise} if splits.noise else {})
    return {
        "defaults": defaults_version,
        "settings": settings,
        "encoder_path": os.path.abspath(os.path.expanduser(config.model.encoder)),
        "length": {
            "steps": total_steps,
            "epochs": config.train.epochs,
            "max_steps": config.train.max_steps,
        },
        "labels": splits.labels,
        "data": {
            name: {"clips": len(corpus), "fingerprint": corpus.compute_fingerprint()}
            for name, corpus in corpora.items()
        },
    }


def find_conflicts(stored: RunIdentity, requested: RunIdentity) -> list[str]:
    """Return a message for each difference that prevents `requested` from resuming `stored`."""
    had_folds, has_folds = ("data.folds" in run["settings"] for run in (stored, requested))
    if had_folds != has_folds:
        return [f"data.folds: it is {'a' if had_folds else 'not a'} cross-validation"]
    conflicts = [*_compare_settings(stored, requested), *_compare_data(stored, requested)]
    return conflicts or list(_compare_lengths(stored, requested))


def _compare_settings(stored: RunIdentity, requested: RunIdentity) -> Iterator[str]:
    stored_settings = add_missing_defaults(stored["settings"], stored.get("defaults", 1))
    for key in dict.fromkeys([*stored["settings"], *requested["settings"]]):
        if key == "model.encoder" and stored["encoder_path"] == requested["encoder_path"]:
            continue  # another spelling of the same path
        old, new = stored_settings.get(key), requested["settings"].get(key)
        if old != new:
            yield f"{key}: was {json.dumps(old)}, now {json.dumps(new)}"


def _compare_data(stored: RunIdentity, requested: RunIdentity) -> Iterator[str]:
    if stored["labels"] != requested["labels"]:
        yield f"labels: were {stored['labels']}, now {requested['labels']}"
    for split in dict.fromkeys([*stored["data"], *requested["data"]]):
        old, new = stored["data"].get(split), requested["data"].get(split)
        key = "augment.noise.folder" if split == "noise" else f"data.{split}"
        old_count, new_count = (entry["clips"] if entry else 0 for entry in (old, new))
        if old_count != new_count:
            yield f"{key}: had {old_count} clips, now {new_count}"
        elif old != new:
            yield f"{key}: its audio, labels, speakers or their order changed"


def _compare_lengths(stored: RunIdentity, requested: RunIdentity) -> Iterator[str]:
    if requested["length"]["steps"] < stored["length"]["steps"]:
        for key in ("epochs", "max_steps"):
            old, new = stored["length"].get(key), requested["length"].get(key)
            if old != new:
                yield f"train.{key}: was {old}, now {new}; a run can only be extended"
