"""What a saved config meant under the versions of transformers and raytrainer that wrote it.

A pre-norm encoder ends in a LayerNorm. Before transformers 5.16, the layer mix read the last state
after that norm, and since then it reads the state before it. From 5.18, the config key
`tie_last_hidden_states: true` selects the earlier behaviour. A loaded config always has that key
where it applies, so checkpoints, workers and exports do not depend on `transformers_version`.
"""

import logging
import re
from collections.abc import Mapping
from typing import Any

from raytrainer.models.packed_model import PackedModel

log = logging.getLogger(__name__)

TIE_KEY = "tie_last_hidden_states"
# Part of a config's `raytrainer` settings. raytrainer 0.1.0 and 0.2.0 wrote no format version.
CONFIG_FORMAT = {"format_version": 1}

_UNTIED_SINCE = (5, 16)
_TIE_KEY_SINCE = (5, 18)
_OLDEST_TESTED_VERSION = "4.57.1"


def is_pooling_key(key: str) -> bool:
    """Return whether `key` is like `pooling_mode`. Only custom heads read such config keys."""
    return "pool" in key.lower()


def remove_head_settings(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return `config` without the keys that describe another head than raytrainer's default."""
    return {
        key: value
        for key, value in config.items()
        if key not in ("problem_type", TIE_KEY) and not is_pooling_key(key)
    }


def upgrade_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return a config that means to the installed libraries what `config` meant when saved."""
    settings = config.get("raytrainer")
    if isinstance(settings, dict) and "format_version" not in settings:
        # These releases copied such keys from the pretrained model, and did not apply them.
        config = remove_head_settings(config) | {"raytrainer": settings | CONFIG_FORMAT}
    if not _has_pre_norm_layer_mix(config):
        return dict(config)
    return {**config, TIE_KEY: _was_tied(config)}


def get_minimum_transformers_version(model: PackedModel) -> str:
    """Return the version from which every transformers release reproduces `model`'s logits."""
    config = model.config.to_dict()
    if not _has_pre_norm_layer_mix(config):
        return _OLDEST_TESTED_VERSION
    major, minor = _TIE_KEY_SINCE if config.get(TIE_KEY) else _UNTIED_SINCE
    return f"{major}.{minor}.0"


def _has_pre_norm_layer_mix(config: Mapping[str, Any]) -> bool:
    return bool(config.get("do_stable_layer_norm") and config.get("use_weighted_layer_sum"))


def _was_tied(config: Mapping[str, Any]) -> bool:
    """Return whether the layer mix read the normalized last state when `config` was saved."""
    match = re.match(r"(\d+)\.(\d+)", str(config.get("transformers_version")))
    if match and (version := (int(match[1]), int(match[2]))) < _TIE_KEY_SINCE:
        return version < _UNTIED_SINCE
    if not match and config.get(TIE_KEY) is None:
        log.warning(
            "The model's config.json has no transformers_version, so its layer mix is computed "
            "as in the installed transformers. If it was saved before 5.16, add %s: true.",
            TIE_KEY,
        )
    return bool(config.get(TIE_KEY))
