"""Reads Parquet files and in-memory tables, which may have embedded audio."""

import json
import uuid
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from raytrainer.data.audio.errors import AudioDecodeError
from raytrainer.data.audio.parquet_audio import (
    find_embedded_audio_column,
    get_audio_bytes,
    has_decoded_arrays,
)
from raytrainer.data.manifests.schema import RawManifest
from raytrainer.errors import InputError
from raytrainer.storage import StoragePath


def read_parquet(shard: StoragePath, is_legacy: bool = False) -> RawManifest:
    """Read the scalar columns of `shard`. Embedded audio is referenced as `shard#row`, not read.

    With `is_legacy`, a column of decoded arrays is ignored.
    """
    try:
        with shard.open() as file:
            parquet = pq.ParquetFile(file)
            schema = parquet.schema_arrow
            audio_column = find_embedded_audio_column(schema, is_legacy)
            scalar_columns = [
                field.name
                for field in schema
                if not pa.types.is_nested(field.type) and "binary" not in str(field.type)
            ]
            table = parquet.read(scalar_columns)
            audio_references = None
            if audio_column and (
                has_decoded_arrays(schema.field(audio_column).type)
                or _has_audio_bytes(parquet.metadata, audio_column)
            ):
                audio_references = [f"{shard}#{row}" for row in range(parquet.metadata.num_rows)]
            elif audio_column:
                paths = parquet.read([f"{audio_column}.path"]).flatten()[0]
                table = table.append_column(audio_column, paths)
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"{shard} cannot be read as Parquet: {error}") from None
    return _build_raw_manifest(table, schema, audio_references)


def read_in_memory_table(source: Any, is_legacy: bool = False) -> RawManifest:
    """Read `source`: an Arrow table, a pandas DataFrame or a Hugging Face dataset.

    With `is_legacy`, a column of decoded arrays is ignored.
    """
    try:
        is_huggingface_dataset = hasattr(source, "with_format")
        table = source.with_format("arrow")[:] if is_huggingface_dataset else pa.table(source)
    except (pa.ArrowException, KeyError, TypeError, ValueError) as error:
        raise InputError(
            f"The {type(source).__name__} cannot be read as a table: {error}"
        ) from None
    audio_column = find_embedded_audio_column(table.schema, is_legacy)
    if not audio_column:
        return _build_raw_manifest(table, table.schema, audio_references=None)
    if has_decoded_arrays(table[audio_column].type):
        audio_bytes = _encode_arrays(table[audio_column], audio_column)
    else:
        audio_bytes = pc.struct_field(table[audio_column], "bytes").cast(pa.large_binary())
    table_name = f"<table {uuid.uuid4().hex[:6]}>"
    audio_references = pa.array([f"{table_name}#{row}" for row in range(len(table))], pa.string())
    if audio_bytes.null_count:
        paths = pc.struct_field(table[audio_column], "path")
        audio_references = pc.if_else(pc.is_null(audio_bytes), paths, audio_references)
    raw = _build_raw_manifest(table.drop_columns(audio_column), table.schema, audio_references)
    raw.audio_bytes = audio_bytes
    return raw


def _encode_arrays(column: pa.ChunkedArray, column_name: str) -> pa.ChunkedArray:
    """Return each `struct<array, sampling_rate>` in `column` as an encoded file."""

    def encode_row(row_number: int, audio: pa.StructScalar) -> bytes:
        try:
            return get_audio_bytes(audio)
        except AudioDecodeError as error:
            raise InputError(f"The table, row {row_number}: '{column_name}' {error}.") from None

    files = (encode_row(row_number, audio) for row_number, audio in enumerate(column, 1))
    return pa.chunked_array([pa.array(files, pa.large_binary(), size=len(column))])


def _has_audio_bytes(metadata: pq.FileMetaData, audio_column: str) -> bool:
    """Return False only if the statistics show that all `bytes` in `audio_column` are null."""
    row_groups = (metadata.row_group(index) for index in range(metadata.num_row_groups))
    return any(
        chunk.statistics is None or chunk.statistics.null_count < row_group.num_rows
        for row_group in row_groups
        for chunk in map(row_group.column, range(row_group.num_columns))
        if chunk.path_in_schema == f"{audio_column}.bytes"
    )


def _build_raw_manifest(table: pa.Table, schema: pa.Schema, audio_references: Any) -> RawManifest:
    """Decode the Hugging Face `ClassLabel` columns that `schema` declares, and set `audio`."""
    metadata = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    has_class_labels = False
    for name, feature in metadata.get("info", {}).get("features", {}).items():
        if isinstance(feature, dict) and "names" in feature and name in table.column_names:
            class_names = pa.array(feature["names"], pa.string())
            # Indices out of range become null. Hugging Face uses -1 for unlabelled rows.
            indices = pc.index_in(table[name].cast(pa.int64()), pa.array(range(len(class_names))))
            labels = pc.take(class_names, indices)
            table = table.set_column(table.column_names.index(name), name, labels)
            has_class_labels = True
    if audio_references is not None:
        other_columns = {name: table[name] for name in table.column_names if name != "audio"}
        table = pa.table({"audio": audio_references} | other_columns)
    return RawManifest(
        table,
        row_numbers=np.arange(1, len(table) + 1),
        is_label_optional=has_class_labels,
        has_embedded_audio=audio_references is not None,
    )
