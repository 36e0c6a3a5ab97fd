"""Reads CSV and TSV manifests, detecting their delimiter and header row."""

import csv
import itertools
from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa

from raytrainer.data.manifests.columns import is_common_voice
from raytrainer.data.manifests.context import ReadContext
from raytrainer.data.manifests.headers import Header, find_header
from raytrainer.data.manifests.schema import RawManifest
from raytrainer.data.manifests.text import MAX_COLUMNS, ROWS_PER_BATCH, iter_lines, open_text
from raytrainer.errors import InputError
from raytrainer.storage import StoragePath

_HEADER_SEARCH_LINES = 50
_DELIMITERS = ",\t;|"


def read_delimited(manifest: StoragePath, context: ReadContext) -> RawManifest:
    """Read the columns of `manifest` as strings. Column names in the options locate the header."""
    with open_text(manifest) as file:
        return parse_delimited(iter_lines(file, manifest), manifest, context, _DELIMITERS)


def parse_delimited(
    lines: Iterator[str], manifest: StoragePath, context: ReadContext, delimiters: str
) -> RawManifest:
    """Parse the `lines` of `manifest`, whose delimiter is one of `delimiters`, or spaces."""
    first_lines = list(itertools.islice(lines, _HEADER_SEARCH_LINES))
    try:
        header = find_header(first_lines, delimiters, manifest, context)
    except csv.Error as error:
        raise InputError(f"{manifest} has no header row with column names: {error}.") from None
    if len(header.column_names) > MAX_COLUMNS:
        raise InputError(f"{manifest} has more than {MAX_COLUMNS:,} columns.")
    if header.line_number > 1:
        context.report.add_ignored(
            manifest, f"the lines above the header in row {header.line_number}"
        )
    lines = itertools.chain(first_lines[header.line_number :], lines)
    schema = pa.schema([(name, pa.string()) for name in header.column_names])
    record_batches, row_number_arrays = [], [np.zeros(0, np.int64)]
    numbered_records = _parse_records(lines, header, manifest, context.audio_suffixes)
    for batch in itertools.batched(numbered_records, ROWS_PER_BATCH):
        row_numbers, records = zip(*batch, strict=True)
        columns = list(zip(*records, strict=True))
        record_batches.append(pa.record_batch(columns, schema=schema))
        row_number_arrays.append(np.array(row_numbers))
    return RawManifest(
        pa.Table.from_batches(record_batches, schema),
        np.concatenate(row_number_arrays),
        has_escaped_formulas=not context.is_legacy,
    )


def _parse_records(
    lines: Iterable[str], header: Header, manifest: StoragePath, audio_suffixes: tuple[str, ...]
) -> Iterator[tuple[int, list[str]]]:
    """Yield (line number, fields) for the `lines` after `header`, padded to its column count.

    Blank records and repetitions of the header are skipped.
    """
    # Common Voice's sentences contain unbalanced quotes.
    ignore_quotes = header.delimiter == "\t" and is_common_voice(header.column_names)
    reader = csv.reader(
        lines,
        delimiter=header.delimiter,
        skipinitialspace=True,
        quoting=csv.QUOTE_NONE if ignore_quotes else csv.QUOTE_MINIMAL,
    )
    column_count, last_line = len(header.column_names), header.line_number
    try:
        for fields in reader:
            first_line, last_line = last_line + 1, header.line_number + reader.line_num
            if last_line > first_line and _has_unclosed_quote(fields, audio_suffixes):
                raise InputError(f"{manifest}, row {first_line} has an unclosed quote.")
            if len(fields) != column_count:
                if "".join(fields[column_count:]).strip():
                    raise InputError(
                        f"{manifest}, row {first_line} has {len(fields)} fields, but the header "
                        f"has {column_count}. Quote values that contain '{header.delimiter}'."
                    )
                fields = (fields + [""] * column_count)[:column_count]
            if "".join(fields).strip() and fields != header.column_names:
                yield first_line, fields
    except csv.Error as error:
        raise InputError(f"{manifest}, row {last_line + 1}: {error}.") from None


def _has_unclosed_quote(fields: list[str], audio_suffixes: tuple[str, ...]) -> bool:
    """Return whether a multi-line field contains later rows, judging by audio file suffixes."""
    continuations = "".join(field.replace("\r", "\n").partition("\n")[2] for field in fields)
    continuations = continuations.lower()
    return any(suffix in continuations for suffix in audio_suffixes)
