"""Commits, verifies, loads and prunes checkpoints. docs/checkpoint-format.md has the format."""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
import xxhash
from torch import Tensor

from raytrainer.errors import StorageError
from raytrainer.records import CheckpointFile
from raytrainer.runs.lease import confirm_ownership
from raytrainer.runs.record_io import FORMAT_VERSION, require_known_format
from raytrainer.storage import StoragePath, run_files

COMMIT_FILE = "checkpoint.json"
WEIGHTS_FILE = "weights.safetensors"
OPTIMIZER_FILE = "optimizer.safetensors"
FROZEN_FILE = "frozen.safetensors"
_RAY_SNAPSHOT_FILE = "checkpoint_manager_snapshot.json"

_NAME_PATTERN = r"(?P<checkpoint>launch-(?P<launch>\d+)/step-(?P<step>\d+))"
# Pruning deletes no other file.
_MANAGED_FILE_PATTERN = re.compile(
    rf"{_NAME_PATTERN}/({COMMIT_FILE}|{WEIGHTS_FILE}|{OPTIMIZER_FILE})"
    rf"|launch-\d+/({FROZEN_FILE}|{_RAY_SNAPSHOT_FILE})"
)

type Download = Callable[[], AbstractContextManager[Path]]
type ShareDownload = Callable[[Download], AbstractContextManager[Path]]


class CorruptCheckpointError(StorageError):
    """A checkpoint's file is missing, or does not match its size or hash."""


def format_checkpoint_name(launch: int, step: int) -> str:
    return f"{format_launch_name(launch)}/step-{step:08d}"


def format_launch_name(launch: int) -> str:
    return f"launch-{launch:04d}"


@dataclass(frozen=True)
class Checkpoint:
    """The content of `checkpoint.json`. All fields but `name` are stored keys."""

    name: str
    model: dict[str, Any]  # transformers' `config` and `preprocessor`
    state: dict[str, Any]  # `TrainingState.to_json()`
    files: dict[str, CheckpointFile]  # by file name
    needs: list[str]  # also retained: the previous checkpoint and the best ones

    @property
    def is_resumable(self) -> bool:
        """False for a weights-only checkpoint, which holds one of the best models."""
        return OPTIMIZER_FILE in self.files or self.state["step"] == 0


class CheckpointStore:
    """The checkpoints of the run in `run_path`.

    `share_download` lets the workers of a node load a file from one download.
    """

    def __init__(
        self, run_path: StoragePath, share_download: ShareDownload = lambda download: download()
    ) -> None:
        self._run_path, self._share_download = run_path, share_download
        self.directory = run_path / run_files.CHECKPOINTS

    def list_names(self) -> list[str]:
        """Return the names of the committed checkpoints, newest first."""
        pattern = re.compile(rf"{_NAME_PATTERN}/{COMMIT_FILE}")
        matches = list(filter(None, map(pattern.fullmatch, self.directory.list_files())))
        matches.sort(key=lambda match: (int(match["step"]), int(match["launch"])), reverse=True)
        return [match["checkpoint"] for match in matches]

    def read_checkpoint(self, name: str) -> Checkpoint:
        """Read and verify the commit file of the checkpoint `name`, but not its tensor files."""
        file = self.directory / name / COMMIT_FILE
        document = file.read_json()
        if not isinstance(document, dict) or "format" not in document:
            raise CorruptCheckpointError(f"{file} is missing or truncated")
        require_known_format(document["format"], file)
        if document.pop("xxh3", None) != _hash_document(document):
            raise CorruptCheckpointError(f"{file} does not match its hash")
        return Checkpoint(name, *(document[key] for key in ("model", "state", "files", "needs")))

    def verify(self, checkpoint: Checkpoint, *file_names: str) -> None:
        """Raise `CorruptCheckpointError` unless `file_names`, or else all files, are intact."""
        for file_name in file_names or checkpoint.files:
            entry = checkpoint.files[file_name]
            _verify_file(self.directory / entry["path"], entry)

    def load_tensors(self, checkpoint: Checkpoint, file_name: str) -> dict[str, Tensor]:
        """Return the verified tensors in `file_name`, or none if `checkpoint` has no such file."""
        if file_name not in checkpoint.files:
            return {}
        with self._share_download(lambda: self._download_file(checkpoint.files[file_name])) as path:
            return safetensors.torch.load_file(path)

    @contextmanager
    def _download_file(self, entry: CheckpointFile) -> Iterator[Path]:
        file = self.directory / entry["path"]
        try:
            with file.parent.open_local_directory(file.name) as directory:
                local_file = directory / file.name
                _verify_file(StoragePath(str(local_file)), entry, display_path=file)
                yield local_file
        except FileNotFoundError:
            raise CorruptCheckpointError(f"{file} is missing") from None

    def write_file(self, path: str, data: bytes | bytearray) -> CheckpointFile:
        """Write `data` to `path`, relative to `checkpoints/`, and verify it."""
        entry = CheckpointFile(path=path, size=len(data), xxh3=xxhash.xxh3_128_hexdigest(data))
        is_confirmed_by_server = (self.directory / path).write_bytes(data)
        if not is_confirmed_by_server:
            _verify_file(self.directory / path, entry, bypass_cache=True)
        return entry

    def commit(self, checkpoint: Checkpoint, launch: int) -> None:
        """Write the commit file, if `launch` still owns the run. The tensor files must exist."""
        document = {"format": FORMAT_VERSION, **vars(checkpoint)}
        del document["name"]
        document["xxh3"] = _hash_document(document)
        confirm_ownership(self._run_path, launch)
        (self.directory / checkpoint.name / COMMIT_FILE).write_json(document)
        self.read_checkpoint(checkpoint.name)

    def prune(self, latest: Checkpoint | None, launch: int) -> None:
        """Delete every checkpoint file, except those of `latest` and of what it needs."""
        names_to_keep = {latest.name, *latest.needs} if latest else set()
        paths_to_keep = {entry["path"] for entry in latest.files.values()} if latest else set()
        launch_names = {_get_launch_name(name) for name in names_to_keep}
        launch_names.add(format_launch_name(launch))
        paths_to_keep |= {f"{name}/{_RAY_SNAPSHOT_FILE}" for name in launch_names}
        paths_to_delete = [
            path
            for path in self.directory.list_files()
            if (match := _MANAGED_FILE_PATTERN.fullmatch(path))
            and path not in paths_to_keep
            and match["checkpoint"] not in names_to_keep
        ]
        self._delete_files(paths_to_delete, launch)

    def remove_superseded(self, previous: Checkpoint, latest: Checkpoint, launch: int) -> None:
        """Delete what `previous` needed and `latest` does not, without listing the storage."""
        names = set(previous.needs) - {latest.name, *latest.needs}
        file_names = (COMMIT_FILE, WEIGHTS_FILE, OPTIMIZER_FILE)
        self._delete_files([f"{name}/{file}" for name in names for file in file_names], launch)

    def _delete_files(self, paths: list[str], launch: int) -> None:
        if paths:
            confirm_ownership(self._run_path, launch)
        # Commit files first, so that a partly deleted checkpoint does not count as corrupt.
        for path in sorted(paths, key=lambda path: not path.endswith(COMMIT_FILE)):
            file = self.directory / path
            file.remove()
            file.parent.remove_if_empty()
            if _get_launch_name(path) != format_launch_name(launch):
                (self.directory / _get_launch_name(path)).remove_if_empty()


def _get_launch_name(path: str) -> str:
    return path.partition("/")[0]


def _hash_document(document: Mapping[str, Any]) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(document).encode())


def _verify_file(
    file: StoragePath,
    entry: CheckpointFile,
    display_path: StoragePath | None = None,
    bypass_cache: bool = False,
) -> None:
    stat = file.stat()
    if stat is None:
        raise CorruptCheckpointError(f"{display_path or file} is missing")
    if stat.size != entry["size"] or file.compute_hash(bypass_cache) != entry["xxh3"]:
        raise CorruptCheckpointError(f"{display_path or file} does not match its size and hash")
