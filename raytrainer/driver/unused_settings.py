"""Finds settings that the user gave and that have no effect on the run."""

from collections.abc import Iterator

from raytrainer.config import Config
from raytrainer.data.splits.loading import Splits

_ENCODER_TRAINING_KEYS = (
    "model.layerdrop",
    "model.layerdrop_sync",
    "model.dropout",
    "model.time_mask",
    "model.gradient_checkpointing",
)
# The config.yaml of a run of any format has all of these.
_SAVED_CONFIG_KEYS = {"name", "storage", "task", "seed", "model", "train", "augment", "scaling"}


def find_unused_settings(config: Config, splits: Splits) -> Iterator[str]:
    """Yield a warning for each key in `config` that another key, or `splits`, makes ineffective."""
    for keys, reason in _get_ineffective_keys(config, splits):
        for key in keys:
            if _is_given(config, key):
                yield f"{key} has no effect {reason}."


def _get_ineffective_keys(config: Config, splits: Splits) -> Iterator[tuple[tuple[str, ...], str]]:
    if config.model.freeze == "encoder":
        yield ("train.lr",), "with model.freeze: encoder. The head's learning rate is train.head_lr"
        yield _ENCODER_TRAINING_KEYS, "with model.freeze: encoder"
    if config.train.schedule != "newbob":
        yield ("train.newbob",), "without train.schedule: newbob"
    if config.train.max_steps:
        yield ("train.epochs",), "with train.max_steps"
    if config.checkpoint.every_steps:
        yield ("checkpoint.every_minutes",), "with checkpoint.every_steps"
    if config.task != "frame":
        yield ("model.min_segment_seconds", "data.background"), "without task: frame"
    if not (splits.held_out or config.data.has_folds or config.data.is_legacy):
        yield ("data.split", "data.split_seed"), "because no split is held out from data.train"


def _is_given(config: Config, key: str) -> bool:
    section_name, name = key.split(".")
    section = getattr(config, section_name)
    # A saved config.yaml sets every key, so there only a value other than the default counts.
    if config.model_fields_set >= _SAVED_CONFIG_KEYS:
        return getattr(section, name) != type(section).model_fields[name].default
    return name in section.model_fields_set and getattr(section, name) is not None
