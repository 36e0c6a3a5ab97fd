"""Reads and writes prediction files, locally or in S3. Writes are atomic.

Files are encoded and decoded in batches, so memory use exceeds that of the rows by a constant.
"""

import contextlib
import itertools
import logging
import posixpath
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from raytrainer.errors import StorageError
from raytrainer.inference.formats import Predictions, format_csv, format_json_lines
from raytrainer.storage import StoragePath, run_files
from raytrainer.tasks.class_scores import ClassScores

log = logging.getLogger(__name__)

_TEXT_FORMATTERS = {".jsonl": format_json_lines, ".csv": format_csv}
SUFFIXES = (".parquet", *_TEXT_FORMATTERS)
_BATCH_SIZE = 1024
_MAX_SCORES_PER_ROW_GROUP = 2_000_000


def get_suffix(path: StoragePath) -> str:
    """Return the lowercase suffix of `path`, which selects the format."""
    return posixpath.splitext(path.name)[1].lower()


def save_predictions(predictions: Predictions, path: StoragePath) -> None:
    """Write `predictions` to `path`, replacing any existing file."""
    with encode_predictions(predictions, get_suffix(path)) as local_path:
        path.upload_file(local_path)


def save_run_predictions(predictions: list[dict[str, Any]], run_path: StoragePath) -> None:
    """Write `predictions` to the run directory `run_path`, as both CSV and Parquet."""
    for name in (run_files.PREDICTIONS_CSV, run_files.PREDICTIONS_PARQUET):
        save_predictions(predictions, run_path / name)


@contextlib.contextmanager
def encode_predictions(predictions: Predictions, suffix: str) -> Iterator[Path]:
    """Yield a temporary file that contains `predictions`, in the format that `suffix` selects."""
    with tempfile.NamedTemporaryFile(prefix="raytrainer-predictions-", suffix=suffix) as file:
        local_path = Path(file.name)
        try:
            if suffix == ".parquet":
                _write_parquet(list(predictions), local_path)
            else:
                _write_lines(_TEXT_FORMATTERS[suffix](predictions), local_path)
        except OSError as error:
            raise StorageError(
                f"Cannot write the predictions to the temporary file {local_path}: {error}. "
                "TMPDIR selects its directory."
            ) from error
        yield local_path


def read_predictions(path: StoragePath, include_scores: bool = True) -> list[dict[str, Any]]:
    """Return the rows of the Parquet file at `path`, or an empty list if it is missing.

    Unless `include_scores` is set, the `scores` column, most of the file, is not read.
    """
    return list(iter_parquet_predictions(path, include_scores)) if path.stat() else []


def iter_parquet_predictions(
    path: StoragePath, include_scores: bool = True
) -> Iterator[dict[str, Any]]:
    """Yield the rows of the Parquet file at `path`, with `scores` only if `include_scores`."""
    with path.open() as file:
        parquet = pq.ParquetFile(file, pre_buffer=False)
        names = [name for name in parquet.schema_arrow.names if include_scores or name != "scores"]
        for batch in parquet.iter_batches(_BATCH_SIZE, columns=names, use_threads=False):
            columns = [
                _decode_scores(batch[name]) if name == "scores" else batch[name].to_pylist()
                for name in names
            ]
            yield from (dict(zip(names, row, strict=True)) for row in zip(*columns, strict=True))


def _write_lines(lines: Iterator[str], local_path: Path) -> None:
    with local_path.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
        for index, line in enumerate(lines):
            file.write(f"{line}\n")
            if index % _BATCH_SIZE == 0:
                log.debug("Writing %s", local_path)  # the driver counts log events as heartbeats


def _write_parquet(predictions: list[dict[str, Any]], local_path: Path) -> None:
    """Write `predictions`. It takes a list, because the schema depends on all rows."""
    table = _build_table_without_scores(predictions)
    all_scores = [prediction.get("scores") for prediction in predictions]
    labels = list(next(filter(None, all_scores), ()))
    if not labels:
        pq.write_table(table, local_path)
        return
    scores_field = pa.field("scores", pa.struct([(label, pa.float64()) for label in labels]))
    scores_index = table.column_names.index("scores")
    group_size = max(_MAX_SCORES_PER_ROW_GROUP // len(labels), 1)
    schema = table.schema.set(scores_index, scores_field)
    with pq.ParquetWriter(local_path, schema, use_dictionary=False) as writer:
        for start in range(0, len(table), group_size):
            scores = _encode_scores(all_scores[start : start + group_size], labels)
            row_group = table.slice(start, group_size)
            writer.write_table(row_group.set_column(scores_index, scores_field, scores))


def _build_table_without_scores(predictions: list[dict[str, Any]]) -> pa.Table:
    """Return a table whose columns are the union of the keys in `predictions`. `scores` is null."""
    tables = [pa.table({"path": pa.array([], pa.string())})]  # the schema if there are no rows
    for batch in itertools.batched(predictions, _BATCH_SIZE):
        rows = [row | {"scores": None} if "scores" in row else row for row in batch]
        # Struct inference reads every row's keys, whereas `from_pylist` reads only the first's.
        tables.append(pa.Table.from_struct_array(pa.array(rows)))
    if any("labels" in table.column_names for table in tables):  # its type, if every list is empty
        tables.append(pa.table({"labels": pa.array([], pa.list_(pa.string()))}))
    return pa.concat_tables(tables, promote_options="permissive")


def _encode_scores(
    all_scores: Sequence[Mapping[str, float] | None], labels: list[str]
) -> pa.StructArray:
    """Return a struct with the fields `labels` for each of `all_scores`, or null for None."""
    matrix = np.zeros((len(labels), len(all_scores)))  # [labels, rows]
    for row_index, scores in enumerate(all_scores):
        if isinstance(scores, ClassScores) and list(scores) == labels:
            matrix[:, row_index] = scores.array[list(scores.label_to_index.values())]
        elif scores is not None:
            matrix[:, row_index] = [scores[label] for label in labels]
    is_null = pa.array([scores is None for scores in all_scores])
    return pa.StructArray.from_arrays(list(matrix), labels, mask=is_null)


def _decode_scores(column: pa.Array) -> list[ClassScores | None]:
    """Invert `_encode_scores`."""
    if not pa.types.is_struct(column.type):
        return column.to_pylist()
    label_to_index = {label: index for index, label in enumerate(column.type.names)}
    fields = [field.to_numpy(zero_copy_only=False) for field in column.flatten()]
    matrix = np.stack(fields, axis=1)  # [rows, labels]
    return [
        ClassScores(label_to_index, array) if is_valid else None
        for array, is_valid in zip(matrix, column.is_valid().to_pylist(), strict=True)
    ]
