"""Recognizes raytrainer's own prediction tables, so that they are not mistaken for manifests."""

import csv
import json
from collections.abc import Mapping
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from raytrainer.storage import StoragePath

_MAX_LINE_BYTES = 2**24


def is_prediction_table(file: StoragePath) -> bool:
    """Judge `file` by its first row. A file that cannot be parsed is not a prediction table."""
    try:
        row = _read_first_row(file)
    except (pa.ArrowException, csv.Error, ValueError, RecursionError):
        return False
    if not isinstance(row, Mapping) or "path" not in row:
        return False
    label = str(row.get("label")).removeprefix("'")
    return (
        bool({"scores", "segments", f"score_{label}"} & row.keys())
        or ("error" in row and "label" not in row)
        or ({"start", "end", "label"} <= row.keys() and bool({"reference", "eder"} & row.keys()))
    )


def _read_first_row(file: StoragePath) -> Any:
    name = file.name.lower()
    if not name.endswith((".parquet", ".csv", ".jsonl", ".json")):
        return None
    with file.open() as stream:
        if name.endswith(".parquet"):
            return dict.fromkeys(pq.read_schema(stream).names)
        lines = [stream.readline(_MAX_LINE_BYTES).decode("utf-8-sig") for _ in range(2)]
    return next(csv.DictReader(lines), None) if name.endswith(".csv") else json.loads(lines[0])
