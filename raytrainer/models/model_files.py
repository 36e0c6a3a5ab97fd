"""Finds and reads a model's files in a directory, in S3 or on the Hub."""

import json
import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from raytrainer.errors import InputError
from raytrainer.models import hub
from raytrainer.storage import StoragePath, run_files

log = logging.getLogger(__name__)


@dataclass
class ModelFiles:
    """Provides a model's files as local paths, downloading them on demand.

    Attributes:
        name: The path or Hub id that the user specified.
        directory: The directory that contains the files, or None for a Hub repository.
        downloads: Deletes the temporary copies of S3 objects on exit.
    """

    name: str
    directory: StoragePath | None
    downloads: ExitStack

    def get_path(self, *file_names: str) -> Path | None:
        """Return the local path of the first of `file_names` that exists, or None."""
        if self.directory is None:
            return hub.download_first(self.name, file_names)
        for file_name in file_names:
            if (self.directory / file_name).stat():
                download = self.directory.open_local_directory(file_name)
                return self.downloads.enter_context(download) / file_name
        return None

    def read_json(self, path: Path | None) -> dict[str, Any]:
        """Return the JSON object at `path`, from `get_path`, or an empty dict if it is None."""
        if path is None:
            return {}
        try:
            return dict(json.loads(path.read_bytes()))
        except (ValueError, TypeError, RecursionError):
            raise InputError(f"{self.name}: {path.name} is not a JSON object.") from None

    def read_tensors(self, path: Path) -> dict[str, torch.Tensor]:
        """Return the tensors at `path`, from `get_path`, without executing code from the file."""
        try:
            if path.suffix == ".safetensors":
                return safetensors.torch.load_file(path)
            state_dict = torch.load(path, map_location="cpu", weights_only=True)
            return {key: value for key, value in state_dict.items() if torch.is_tensor(value)}
        except Exception as error:  # a corrupt pickle can raise any exception
            raise InputError(
                f"{self.name}/{path.name} is corrupt, or contains more than plain tensors "
                f"({type(error).__name__})."
            ) from None


@contextmanager
def open_model_files(name: str) -> Iterator[ModelFiles]:
    directory = _resolve_model_directory(name)
    with ExitStack() as downloads:
        yield ModelFiles(name, directory, downloads)


def _resolve_model_directory(name: str) -> StoragePath | None:
    """Return the directory with the files of the model `name`, or None if `name` is a Hub id."""
    directory = StoragePath.parse(name)
    entries = directory.list_directory()
    if not entries:
        if directory.stat():
            raise InputError(f"{name} is a file. Specify the model's directory.")
        if not hub.is_valid_hub_id(name):
            raise InputError(f"There is no model at {name}.")
        return None
    if run_files.MODEL in entries and "config.json" not in entries:
        return directory / run_files.MODEL
    result = (directory / run_files.RESULT).read_json() or {}
    if best_fold := result.get("best_fold"):
        log.info(
            "%s has one model per fold. Using %s, which has the best validation score.",
            name,
            best_fold,
        )
        return directory / best_fold / run_files.MODEL
    if run_files.METADATA in entries:
        raise InputError(f"The run {name} has no model yet. Finish training it first.")
    if "save" in entries:  # a SpeechBrain output directory
        save_directory = directory / "save"
        checkpoints = [
            entry for entry in save_directory.list_directory() if entry.startswith("CKPT")
        ]
        if len(checkpoints) > 1:
            raise InputError(
                f"{name}/save has several checkpoints: {', '.join(checkpoints)}. Specify one."
            )
        if checkpoints:
            return save_directory / checkpoints[0]
    return directory
