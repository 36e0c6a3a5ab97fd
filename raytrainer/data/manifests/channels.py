"""Converts the values of a channel column to zero-based indices."""

import re

import pyarrow as pa

from raytrainer.data.manifests.context import ReadContext, format_names
from raytrainer.data.manifests.values import get_distinct_values, map_values
from raytrainer.errors import InputError
from raytrainer.storage import StoragePath

_MAX_CHANNELS = 64
_INDEX_COLUMN = "channel_index"  # always zero-based
_INDEX_BY_NAME = {"left": 0, "right": 1, "l": 0, "r": 1, "a": 0, "b": 1}
_ALL_CHANNELS_NAMES = ("both", "all", "mix", "mono", "stereo")


def _parse_number(value: str) -> int | None:
    match = re.fullmatch(r"(?:ch|channel)?[ _]?([0-9]{1,2})(?:\.0)?", value.lower())
    return int(match[1]) if match and int(match[1]) <= _MAX_CHANNELS else None


def is_channel_name(value: str) -> bool:
    return value.lower() in _INDEX_BY_NAME


def has_channel_values(column: pa.ChunkedArray) -> bool:
    """Return whether at least half of the distinct values of `column` denote audio channels."""
    values = [value for value in get_distinct_values(column, _MAX_CHANNELS + 1) or () if value]
    count = sum(is_channel_name(value) or _parse_number(value) is not None for value in values)
    return count > 0 and 2 * count >= len(values)


def parse_channels(
    text: pa.ChunkedArray,
    name: str,
    first_channel: int | None,
    manifest: StoragePath,
    context: ReadContext,
) -> tuple[pa.ChunkedArray, str]:
    """Return the indices for the column `name`, and a description of its numbering.

    `first_channel` is the number of the first channel if the format defines it.
    """
    values = text.unique().drop_null().to_pylist()
    numbers = {value: number for value in values if (number := _parse_number(value)) is not None}
    indices = {value: _INDEX_BY_NAME[value.lower()] for value in values if is_channel_name(value)}
    if first_channel is None:
        first_channel = 0 if name == _INDEX_COLUMN else context.options.first_channel
    if first_channel is None and numbers:
        first_channel = _infer_first_channel(set(numbers.values()), name, manifest, context)
    indices |= {value: number - (first_channel or 0) for value, number in numbers.items()}
    if invalid_values := [
        value
        for value in values
        if indices.get(value, -1) < 0 and value.lower() not in _ALL_CHANNELS_NAMES
    ]:
        raise InputError(
            f"{manifest}: the channel column '{name}' has {format_names(invalid_values)}; expected "
            f"a number from {first_channel or 0}, A, B, left or right. To ignore the column, set "
            "data.channel_column=off."
        )
    description = f"counted from {first_channel}" if numbers else "by name"
    return map_values(text, indices, pa.int32()), description


def _infer_first_channel(
    numbers: set[int], name: str, manifest: StoragePath, context: ReadContext
) -> int:
    report = context.report
    if 0 in numbers:
        report.first_channel = 0
    elif report.first_channel is None and max(numbers) == 2:
        report.first_channel = 1
    if report.first_channel is None:
        raise InputError(
            f"{manifest}: the channel column '{name}' has {', '.join(map(str, sorted(numbers)))}, "
            "which could count from 0 or from 1. Set data.first_channel to 0 or 1, or set "
            "data.channel_column=off to ignore the column."
        )
    return report.first_channel
