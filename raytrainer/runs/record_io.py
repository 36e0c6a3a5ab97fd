"""Reads and writes a run directory's JSON records. It does not import torch."""

import json
from typing import cast

from raytrainer.errors import InputError
from raytrainer.records import EpochRecord, RunMetadata, RunResult
from raytrainer.storage import StoragePath, run_files

FORMAT_VERSION = 3
_REQUIRED_METADATA_KEYS = {"settings", "length", "labels", "data"}


def require_known_format(version: object, file: StoragePath) -> None:
    """Raise `InputError` if `file`, which has format `version`, is from a later raytrainer."""
    if version not in range(1, FORMAT_VERSION + 1):
        raise InputError(
            f"{file} has format {version}, and this raytrainer reads formats up to "
            f"{FORMAT_VERSION}. Upgrade raytrainer."
        )


def read_metadata(run_path: StoragePath) -> RunMetadata | None:
    """Return the content of `run.json`, or None if it is missing, corrupt or another tool's."""
    file = run_path / run_files.METADATA
    metadata = file.read_json()
    if not isinstance(metadata, dict) or not isinstance(metadata.get("format"), int):
        return None
    require_known_format(metadata["format"], file)
    return cast(RunMetadata, metadata) if metadata.keys() >= _REQUIRED_METADATA_KEYS else None


def read_result(run_path: StoragePath) -> RunResult | None:
    """Return the content of `result.json`, or None if the run is not finished."""
    return (run_path / run_files.RESULT).read_json()


def read_history(run_path: StoragePath) -> list[EpochRecord]:
    """Return the records of the epochs that have been committed."""
    file = run_path / run_files.METRICS
    return [json.loads(line) for line in file.read_bytes().splitlines()] if file.stat() else []


def write_history(run_path: StoragePath, history: list[EpochRecord]) -> None:
    """Replace `metrics.jsonl`. Appending could repeat or skip a line on resume."""
    (run_path / run_files.METRICS).write_lines(map(json.dumps, history))


def get_trained_runs(run_path: StoragePath, result: RunResult) -> list[StoragePath]:
    """Return the directories of the folds in `result`, or `run_path` if it has no folds."""
    return [run_path / fold["name"] for fold in result.get("folds", ())] or [run_path]
