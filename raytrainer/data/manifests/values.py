"""Conversions of a manifest's names and cells that the readers and their checks share."""

import re

import pyarrow as pa
import pyarrow.compute as pc

SAMPLE_ROW_COUNT = 2000  # the rows that a check of a column's content reads
FALSE_VALUES = {"", "0", "0.0", "false", "no", "n"}
_BOOLEAN_VALUES = {*FALSE_VALUES, "1", "1.0", "true", "yes", "y", "x"}
_WORD_PATTERN = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[^\W\dA-Z_]+")


def split_words(name: str) -> list[str]:
    """Return the lowercase words of `name`, without digits: `SpkrID_2` has `spkr` and `id`."""
    return [word.lower() for word in _WORD_PATTERN.findall(name)]


def cast_to_text(column: pa.ChunkedArray) -> pa.ChunkedArray | None:
    """Return `column` as trimmed strings, with null for empty ones. None if it is nested."""
    if pa.types.is_duration(column.type):  # audformat's times
        nanoseconds = column.cast(pa.duration("ns")).cast(pa.int64()).cast(pa.float64(), safe=False)
        column = pc.divide(nanoseconds, 1e9)
    try:
        text = pc.utf8_trim_whitespace(column.cast(pa.string()))
    except pa.ArrowException:
        return None
    return pc.if_else(pc.equal(text, ""), None, text)


def get_distinct_values(column: pa.ChunkedArray, limit: int) -> list[str] | None:
    """Return the distinct cells of `column`, with "" for null. None if they exceed `limit`."""
    for part in (column[:SAMPLE_ROW_COUNT], column):  # most columns are rejected by the sample
        text = cast_to_text(part)
        if text is None or len(values := text.unique()) > limit:
            return None
    return [value or "" for value in values.to_pylist()]


def is_boolean(column: pa.ChunkedArray) -> bool:
    values = get_distinct_values(column, len(_BOOLEAN_VALUES))
    return values is not None and set(map(str.lower, values)) <= _BOOLEAN_VALUES


def map_values(column: pa.ChunkedArray, mapping: dict, value_type: pa.DataType) -> pa.ChunkedArray:
    """Look up the strings of `column` in `mapping`. Those that it lacks become null."""
    indices = pc.index_in(column, pa.array(list(mapping), pa.string()))
    return pc.take(pa.array(list(mapping.values()), value_type), indices)


def has_repeats(column: pa.ChunkedArray) -> bool:
    return pc.count_distinct(column).as_py() < len(column) - column.null_count
