"""Finds the header row and the delimiter of a text table, or applies `data.column_names`."""

import csv
import re
from typing import NamedTuple

from raytrainer.data.manifests.columns import find_columns
from raytrainer.data.manifests.context import ReadContext
from raytrainer.data.manifests.directory import has_audio_suffix
from raytrainer.errors import InputError
from raytrainer.storage import StoragePath


class Header(NamedTuple):
    line_number: int  # one-based, or 0 if the table has no header row
    delimiter: str
    column_names: list[str]


def find_header(
    lines: list[str], delimiters: str, manifest: StoragePath, context: ReadContext
) -> Header:
    """Try each of `lines`, the first ones of `manifest`, with each of `delimiters`."""
    options = context.options
    text_lines = [line for line in lines if line.strip(f"{delimiters} \r\n")]
    if (
        len(delimiters) > 1
        and not context.is_legacy
        and _is_space_separated(text_lines, delimiters)
    ):
        delimiters += " "

    def score_header(header: Header) -> tuple[bool, bool, int, int]:
        """Prefer an audio column, then a label column, then more columns, then an earlier line."""
        return (
            bool(find_columns("audio", header.column_names, options)),
            bool(find_columns("label", header.column_names, options)),
            sum(1 for name in header.column_names if name),
            -header.line_number,
        )

    candidates = [
        Header(line_number, delimiter, _split_line(line, delimiter))
        for line_number, line in enumerate(lines, 1)
        for delimiter in delimiters
        if line.strip("\r\n")
    ]
    if not text_lines:
        raise InputError(f"{manifest} is empty.")
    header = max(candidates, key=score_header)
    if context.is_legacy:
        return header
    has_audio_column = score_header(header)[0]
    rows = [_split_line(line, header.delimiter) for line in lines[header.line_number :]]
    is_data = _is_data_row(header.column_names, rows, context)
    if options.column_names:
        # The key also applies to the other manifests of a run, which may have a header.
        has_header = has_audio_column and not is_data
        return (
            header
            if has_header
            else _apply_column_names(text_lines[0], delimiters, manifest, context)
        )
    if not is_data:
        return header
    if (
        all(has_audio_suffix(line.strip()) for line in text_lines)
        and not any(delimiter in text_lines[0] for delimiter in delimiters.strip(" "))
        and len(rows and rows[0]) <= 1
    ):
        return Header(0, "\t", ["path"])  # a list of files
    raise InputError(
        f"{manifest} has no header row: it starts with '{text_lines[0].strip()[:200]}'. Set "
        f"data.column_names to the names of its {len(header.column_names)} columns, in order. "
        "Call the audio column `path` and the label column `label`."
    )


def _split_line(line: str, delimiter: str) -> list[str]:
    line = line.strip() if delimiter == " " else line
    fields = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    return [field.strip() for field in fields]


def _is_space_separated(lines: list[str], delimiters: str) -> bool:
    has_delimiter = any(delimiter in line for line in lines[:10] for delimiter in delimiters)
    return not has_delimiter and len({len(_split_line(line, " ")) for line in lines[:2]}) == 1


def _is_data_row(cells: list[str], rows: list[list[str]], context: ReadContext) -> bool:
    """Return whether `cells` resemble the `rows` below them, instead of naming their columns."""
    if any(map(has_audio_suffix, cells)):
        return True
    default_options = context.options.model_copy(update={"audio_column": None})
    if find_columns("audio", cells, default_options):
        return False
    return any(
        cell and re.sub(r"\d+", "0", cell) == re.sub(r"\d+", "0", other) and not cell.isdigit()
        for row in rows
        if row != cells
        for cell, other in zip(cells, row, strict=False)
    )


def _apply_column_names(
    line: str, delimiters: str, manifest: StoragePath, context: ReadContext
) -> Header:
    names = context.options.column_names or []
    field_counts = []
    for delimiter in delimiters:
        fields = _split_line(line, delimiter)
        if len(fields) >= len(names) and not any(fields[len(names) :]):
            return Header(0, delimiter, names)
        field_counts.append(len(fields))
    raise InputError(
        f"data.column_names has {len(names)} names, but the first row of {manifest} has "
        f"{max(field_counts)} fields: '{line.strip()[:200]}'."
    )
