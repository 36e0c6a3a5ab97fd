"""Reads a SpeechBrain model's encoder. Its head follows a norm that transformers' heads lack."""

import re
from pathlib import Path
from typing import NamedTuple

import torch
import yaml

from raytrainer import plain_yaml
from raytrainer.errors import InputError
from raytrainer.models.model_files import ModelFiles

# The names that SpeechBrain recipes use for the encoder module.
_ENCODER_MODULES = ("wav2vec2", "wavlm", "hubert", "ssl_model")


class SpeechBrainEncoder(NamedTuple):
    base_model: str  # the Hub id or directory whose config gives the architecture
    weights: dict[str, torch.Tensor]


def read_speechbrain_encoder(files: ModelFiles) -> SpeechBrainEncoder | None:
    """Return the encoder in `files`, or None if they are not a SpeechBrain model."""
    if not (hyperparams_path := _find_hyperparams(files)):
        return None
    if not (checkpoint_path := files.get_path(*(f"{name}.ckpt" for name in _ENCODER_MODULES))):
        return None
    base_model = _read_base_model_name(files.name, hyperparams_path, checkpoint_path.stem)
    return SpeechBrainEncoder(base_model, files.read_tensors(checkpoint_path))


def _find_hyperparams(files: ModelFiles) -> Path | None:
    path = files.get_path("hyperparams.yaml")
    if path is None and files.directory:
        # A SpeechBrain run stores it two levels above save/CKPT+<time>/.
        output_directory = files.directory.absolute().parent.parent
        path = ModelFiles(files.name, output_directory, files.downloads).get_path(
            "hyperparams.yaml"
        )
    return path


def _read_base_model_name(name: str, hyperparams_path: Path, module_name: str) -> str:
    """Return the `source` of `module_name` in `hyperparams_path`, with `<key>` expanded."""
    # BaseLoader ignores tags such as !new:, so no object in the file is constructed.
    hyperparams = plain_yaml.parse_yaml(
        hyperparams_path.read_bytes(), f"{name}/hyperparams.yaml", yaml.BaseLoader
    )
    try:
        source = hyperparams[module_name]["source"]
        return re.sub(r"<(\w+)>", lambda reference: hyperparams[reference[1]], source)
    except (KeyError, TypeError):
        raise InputError(
            f"{name}: hyperparams.yaml has no `source` under `{module_name}`."
        ) from None
