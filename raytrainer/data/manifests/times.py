"""Parses start and end times: numbers in seconds, milliseconds or samples, and clock times."""

from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from raytrainer.data.corpus import format_origin
from raytrainer.data.manifests.context import ReadContext, format_names
from raytrainer.data.manifests.number_parsing import parse_numbers
from raytrainer.data.manifests.values import split_words
from raytrainer.errors import InputError
from raytrainer.storage import StoragePath

UNIT_BY_WORD = {
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), "seconds"),
    **dict.fromkeys(
        ("ms", "msec", "msecs", "millis", "millisecond", "milliseconds"), "milliseconds"
    ),
    **dict.fromkeys(("sample", "samples"), "samples"),
}
# Words in the name of a column that has both the start and the end.
RANGE_WORDS = {"time", "times", "timestamp", "timestamps", "segment", "interval", "span", "region"}
_EXPECTED_BY_UNIT = {
    "seconds": "a number of seconds, such as 1.25, or a time such as 00:01:02.5",
    "milliseconds": "a number of milliseconds",
    "samples": "an integer number of samples",
}
# RE2 syntax: `01:02.5`, `00:01:02,5`, and pandas' `0 days 00:01:02.5` and `0 days`.
_CLOCK_PATTERN = (
    r"^(?:(?P<days>\d+) days?,? ?)?"
    r"(?:(?:(?P<hours>\d+):)?(?P<minutes>\d+):(?P<seconds>[0-5]?\d(?:[.,]\d+)?))?$"
)
_DECIMAL_POINT_PATTERN = r"^0?\.|\d{4}\.|\.(\d{0,2}|\d{4,})$"
_SECONDS_BY_CLOCK_PART = {"days": 86400, "hours": 3600, "minutes": 60, "seconds": 1}
_MISSING_TIME = "NaT"  # audformat's end of the file


def parse_times(text: pa.ChunkedArray, unit: str) -> pa.ChunkedArray:
    """Return `text` in seconds or, if `unit` is samples, in samples. Invalid values become null."""
    numbers = parse_numbers(text, integers_only=unit == "samples")
    if unit == "milliseconds":
        # "1,500" and "1.500" are 1500, unless another value has a decimal point.
        if not pc.any(pc.match_substring_regex(text, _DECIMAL_POINT_PATTERN)).as_py():
            numbers = pc.coalesce(parse_numbers(text, integers_only=True), numbers)
        numbers = pc.divide(numbers, 1000)
    if unit == "samples" or numbers.null_count == text.null_count:
        return numbers
    parts = pc.extract_regex(text, _CLOCK_PATTERN)
    seconds = pa.scalar(0.0)
    for part, factor in _SECONDS_BY_CLOCK_PART.items():
        digits = pc.replace_substring(pc.struct_field(parts, part), ",", ".")
        seconds = pc.add(seconds, pc.multiply(pc.utf8_lpad(digits, 1, "0").cast("float64"), factor))
    return pc.coalesce(numbers, seconds)


def convert_times(
    columns: dict[str, Any],
    name_by_field: dict[str, str],
    format_unit: str | None,
    default_unit: str | None,
    manifest: StoragePath,
    context: ReadContext,
) -> dict[str, str]:
    """Parse `start`, `end` and `duration` in `columns`, in place. Return the unit of each used.

    Args:
        format_unit: The unit that the format defines, which `data.time_unit` does not override.
        default_unit: The unit that the set of column names implies.
    """
    fields: list[str] = [field for field in ("start", "end") if field in columns]
    if fields == ["start"] and "duration" in columns:
        fields.append("duration")
    elif "duration" in columns:  # validation recomputes it, so invalid values are not errors
        columns["duration"] = parse_numbers(columns["duration"], integers_only=False)
    names = {field: name_by_field[field] for field in fields}
    unit = format_unit or context.options.time_unit or default_unit
    units = dict.fromkeys(fields, unit) if unit else _get_units_from_names(names, manifest)
    for field, field_unit in units.items():
        columns[field] = _parse_column(columns, field, names[field], field_unit)
    if "duration" in units:
        columns["end"] = pc.add(columns["start"], columns["duration"])
    return units


def _get_units_from_names(names: dict[str, str], manifest: StoragePath) -> dict[str, str]:
    declared_units = {
        field: next((UNIT_BY_WORD[word] for word in split_words(name) if word in UNIT_BY_WORD), "")
        for field, name in names.items()
    }
    distinct_units = set(declared_units.values())
    if len(distinct_units) > 1 and distinct_units not in (
        {"seconds", ""},
        {"seconds", "milliseconds"},
    ):
        raise InputError(
            f"{manifest}: the time columns {format_names(names.values())} do not name the same "
            "unit. Set data.time_unit to seconds, milliseconds or samples."
        )
    return {field: unit or "seconds" for field, unit in declared_units.items()}


def _parse_column(columns: dict[str, Any], field: str, name: str, unit: str) -> pa.ChunkedArray:
    """Parse `columns[field]`, or raise `InputError` for its first invalid value."""
    text = columns[field]
    times = parse_times(text, unit)
    is_invalid = pc.and_(pc.not_equal(text, _MISSING_TIME), pc.is_null(times))
    index = pc.index(is_invalid, True).as_py()
    if index >= 0:
        origins = {key: columns[key] for key in ("manifest", "row_number", "id") if key in columns}
        origin = format_origin(pa.table(origins).slice(index, 1).to_pylist()[0])
        raise InputError(
            f"{origin}: '{name}' is '{text[index]}'; expected {_EXPECTED_BY_UNIT[unit]}. If the "
            "column is not a position in the audio file, set data.start_column=off."
        )
    return times
