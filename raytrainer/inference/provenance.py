"""Determines whether raytrainer wrote an existing output file, so that replacing it loses nothing.

CSV and JSON Lines have no field for a signature. Instead, the cache directory records the content
hash of each file that `--output` writes. A file without a record comes from another machine, an
earlier version or the user, and only a comparison with the new predictions can attribute it.
"""

import contextlib
import csv
import io
import itertools
import json
import logging
import math
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import PurePosixPath
from typing import Any

import pyarrow as pa
import xxhash

from raytrainer.errors import StorageError
from raytrainer.inference.formats import format_json_lines, unescape_formula
from raytrainer.inference.prediction_io import get_suffix, iter_parquet_predictions
from raytrainer.storage import StoragePath, get_cache_directory

log = logging.getLogger(__name__)

# A frame model's `path,start,end,label` has none of these keys: it is also a manifest's header.
_PREDICTION_KEYS = ("scores", "segments", "values", "eder")
_MAX_LINE_LENGTH = 2**26
_PARSE_ERRORS = (ValueError, TypeError, LookupError, AttributeError, RecursionError, OSError)
# A computed number, whose last digits depend on the hardware. Numbers that people type are shorter.
_COMPUTED_NUMBER_PATTERN = re.compile(r"(\d\.\d{10,}(?:e-\d+)?)")
_RELATIVE_TOLERANCE = 1e-4


def record_hash(path: StoragePath, content_hash: str) -> None:
    """Record that raytrainer wrote `path` with `content_hash`, if the cache is writable."""
    try:
        _get_record_path(path).write_json(content_hash)
    except StorageError as error:
        log.debug("The hash of %s is not recorded: %s", path, error)


def read_recorded_hash(path: StoragePath) -> str | None:
    """Return the hash of what raytrainer last wrote to `path`, or None if there is no record."""
    try:
        return _get_record_path(path).read_json()
    except OSError:
        return None


def has_prediction_layout(path: StoragePath) -> bool:
    """Return whether the first row of `path`, other than errors, has the keys of a prediction."""
    with contextlib.suppress(*_PARSE_ERRORS, csv.Error, pa.ArrowException):
        row = next((row for row in _iter_rows(path) if not row.get("error")), {})
        if "label" in row and "segments" not in row and "eder" not in row:
            return "path" in row and row["label"] in row.get("scores", ())
        return "path" in row and any(row.get(key) is not None for key in _PREDICTION_KEYS)
    return False


def could_be_predictions_for(path: StoragePath, audio_paths: Iterable[str]) -> bool:
    """Return whether `path` has self-consistent predictions for exactly `audio_paths`.

    This rejects most users' files before inference. It does not prove that `path` is unedited.
    """
    if not has_prediction_layout(path):
        return False
    with contextlib.suppress(*_PARSE_ERRORS, csv.Error, pa.ArrowException):
        predicted_paths = set()
        for row in _iter_rows(path):
            scores, label = row.get("scores"), row.get("label")
            if scores and label is not None and scores[label] < max(scores.values()):
                return False
            predicted_paths.add(row["path"])
        return _get_stems(predicted_paths) == _get_stems(audio_paths)
    return False


def have_same_predictions(first: StoragePath, second: StoragePath) -> bool:
    """Return whether two files of one format are equal, except for floating-point error."""
    with contextlib.suppress(*_PARSE_ERRORS, pa.ArrowException):
        line_pairs = zip(_iter_lines(first), _iter_lines(second), strict=True)
        return all(itertools.starmap(_are_lines_close, line_pairs))
    return False


def _get_record_path(path: StoragePath) -> StoragePath:
    url = path.url if path.is_remote else os.path.realpath(path.url)
    name = xxhash.xxh3_128_hexdigest(os.fsencode(url))
    return StoragePath(str(get_cache_directory() / "outputs" / f"{name}.json"))


def _get_stems(paths: Iterable[str | None]) -> set[str]:
    """Drop directories and suffixes, which validation may add to a manifest's audio names."""
    return {PurePosixPath(path).stem for path in paths if path}


def _iter_lines(path: StoragePath) -> Iterator[str]:
    """Yield the lines of a text file, or the rows of a Parquet file as JSON."""
    if get_suffix(path) == ".parquet":
        yield from format_json_lines(iter_parquet_predictions(path))
        return
    with io.TextIOWrapper(path.open(), encoding="utf-8", newline="") as file:
        while line := file.readline(_MAX_LINE_LENGTH):
            yield line


def _iter_rows(path: StoragePath) -> Iterator[dict[str, Any]]:
    if get_suffix(path) == ".parquet":
        return iter_parquet_predictions(path)
    if get_suffix(path) == ".jsonl":
        return map(json.loads, _iter_lines(path))
    return map(_parse_csv_row, csv.DictReader(_iter_lines(path)))


def _parse_csv_row(cells: Mapping[str, str]) -> dict[str, Any]:
    """Group the `score_*` and `value_*` columns of `cells`, as in a prediction row."""
    row: dict[str, Any] = {}
    for name, cell in cells.items():
        prefix, separator, key = name.partition("_")
        if separator and prefix in ("score", "value"):
            row.setdefault(f"{prefix}s", {})[key] = float(cell)
        else:
            row[name] = unescape_formula(cell)
    return row


def _are_lines_close(first: str, second: str) -> bool:
    if first == second:
        return True
    # Splitting on a pattern with one group alternates between text and numbers.
    first_parts, second_parts = map(_COMPUTED_NUMBER_PATTERN.split, (first, second))
    return first_parts[::2] == second_parts[::2] and all(
        math.isclose(float(first_number), float(second_number), rel_tol=_RELATIVE_TOLERANCE)
        for first_number, second_number in zip(first_parts[1::2], second_parts[1::2], strict=True)
    )
