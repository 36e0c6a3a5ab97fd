"""The output of a format's reader (`RawManifest`), and the schema that it is converted to."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

ROW_SCHEMA = pa.schema(
    {
        "audio": pa.string(),
        "data": pa.large_binary(),  # the encoded audio file, if the source is an in-memory table
        "start": pa.float64(),
        "end": pa.float64(),
        "in_samples": pa.bool_(),  # whether `start` and `end` are in samples instead of seconds
        "duration": pa.float64(),
        "channel": pa.int32(),  # zero-based, or null for the mean of all channels
        "label": pa.string(),
        "is_label_optional": pa.bool_(),  # whether the format allows unlabelled clips
        "is_event": pa.bool_(),  # whether the format defines `start` and `end` as event times
        "speaker": pa.string(),
        "id": pa.string(),
        "split": pa.string(),
        "fold": pa.string(),
        "manifest": pa.dictionary(pa.int32(), pa.string()),
        "row_number": pa.int64(),  # one-based, or 0 if messages identify the entry by `id`
    }
)


@dataclass
class RawManifest:
    """A manifest with its original column names and units, and the conventions of its format."""

    table: pa.Table
    row_numbers: np.ndarray | None  # [rows] one-based numbers in the file
    # These three become the `ROW_SCHEMA` columns of the same names.
    in_samples: bool = False
    is_label_optional: bool = False
    is_event: bool = False
    # The reader used `ROW_SCHEMA`'s names, so options such as data.audio_column do not apply.
    has_canonical_names: bool = False
    has_embedded_audio: bool = False  # `audio` references files that are stored in the table
    audio_bytes: pa.ChunkedArray | None = None  # the encoded files of an in-memory table
    is_listing: bool = False  # the rows are a directory's files, whose `path` is resolved
    has_escaped_formulas: bool = False  # a cell such as `-1` may be written as `'-1`


def build_rows(row_count: int, **columns: object) -> pa.Table:
    """Return a table of `row_count` rows with `ROW_SCHEMA`.

    Scalars in `columns` are repeated. An omitted column is false if boolean, and otherwise null.
    """

    def build_column(field: pa.Field) -> object:
        default = False if field.type == pa.bool_() else None
        value = columns.get(field.name, default)
        if value is None or isinstance(value, bool | str):
            return pa.repeat(pa.scalar(value, field.type), row_count)
        return value

    return pa.table([build_column(field) for field in ROW_SCHEMA], schema=ROW_SCHEMA)
