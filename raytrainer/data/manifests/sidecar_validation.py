"""Stops for files beside a corpus that no reader joins: speaker, split and event tables."""

import itertools
import posixpath
import re
from collections.abc import Iterator, Sequence

import pyarrow as pa

from raytrainer.data.manifests.audio_index import AudioIndex
from raytrainer.data.manifests.columns import find_columns
from raytrainer.data.manifests.context import ReadContext, format_names
from raytrainer.data.manifests.sidecars import (
    MAX_INSPECTED_FILES,
    SHEET_SUFFIXES,
    get_file_name,
    get_group_names,
    read_file_start,
)
from raytrainer.data.manifests.split_names import has_several_splits
from raytrainer.data.manifests.spreadsheet import SPREADSHEET_SUFFIXES
from raytrainer.data.manifests.values import SAMPLE_ROW_COUNT
from raytrainer.errors import InputError
from raytrainer.storage import StoragePath

_TABLE_SUFFIXES = (".csv", ".tsv", *SPREADSHEET_SUFFIXES)
_ANNOTATION_SUFFIXES = (".textgrid", ".eaf", ".rttm", ".trs")
_MAX_SPLIT_NAMES = 10
_MAX_CELLS_IN_ROW = 200
_TIME_PAIR_PATTERN = re.compile(r"\d\.\d+[\s,;]+\d+\.\d")


def _iter_tables(
    root: StoragePath, paths: Sequence[str]
) -> Iterator[tuple[str, list[str], list[list[str]]]]:
    """Yield (path, header, first rows) for the tables among `paths`, the shallowest first."""
    tables = [path for path in paths if path.lower().endswith(_TABLE_SUFFIXES)]
    for path in sorted(tables, key=lambda path: path.count("/"))[:MAX_INSPECTED_FILES]:
        lines = read_file_start(root / path).splitlines()[:SAMPLE_ROW_COUNT]
        if rows := [
            [cell.strip(' "') for cell in re.split(r"[,;\t|]", line)[:_MAX_CELLS_IN_ROW]]
            for line in lines
        ]:
            yield path, rows[0], rows[1:]


def require_no_split_table(
    rows: pa.Table, root: StoragePath, other_paths: Sequence[str], context: ReadContext
) -> None:
    """Raise `InputError` if a table assigns the files or the speakers of `rows` to splits.

    A table with audio and labels is another manifest, so it is not reported.
    """
    options = context.options
    for path, header, table_rows in _iter_tables(root, other_paths):
        if all(find_columns(field, header, options) for field in ("audio", "label")):
            continue
        columns = [
            set(column) - {""} for column in itertools.zip_longest(*table_rows, fillvalue="")
        ]
        if not any(
            len(column) <= _MAX_SPLIT_NAMES and has_several_splits(column, options)
            for column in columns
        ):
            continue
        prefix = (root / "").url
        paths = [url.removeprefix(prefix) for url in rows["audio"].unique().drop_null().to_pylist()]
        index, groups = AudioIndex(paths), get_group_names(rows, paths)
        if any(
            2 * sum(cell in groups or index.has_name(get_file_name(cell)) for cell in column)
            > len(column)
            > 1
            for column in columns
        ):
            raise InputError(
                f"{root / path} assigns files or speakers to splits, but tables are not joined. "
                "Add its splits to a manifest as a column, or set data.split_column=off to "
                "ignore it."
            )


def require_no_directory_sheet(
    root: StoragePath, names: list[str], other_paths: Sequence[str], context: ReadContext
) -> None:
    """Raise `InputError` if a table lists the directories `names` as speakers, with attributes."""
    ids = {*names, *(re.split(r"[_\-]", name)[0] for name in names)}  # `300_P` is speaker 300
    for path, header, rows in _iter_tables(root, other_paths):
        for name in find_columns("speaker", header, context.options) if len(header) > 1 else ():
            index = header.index(name)
            if len(ids & {row[index] for row in rows if index < len(row)}) > 1:
                raise InputError(
                    f"{root}: the directories {format_names(names, 3)} are the speakers in "
                    f"{path}, which may have their labels. Specify a manifest with a row for each "
                    "file. If the speakers are the classes, set data.label_column=directory."
                )


def require_no_event_files(
    root: StoragePath, audio_paths: Sequence[str], other_paths: Sequence[str]
) -> None:
    """Raise `InputError` if audio files have timed annotations in files with the same stem."""
    index = AudioIndex(audio_paths)
    annotations = [
        path for path in other_paths if index.has_name(posixpath.splitext(get_file_name(path))[0])
    ]
    for path in annotations[:MAX_INSPECTED_FILES]:
        if path.lower().endswith(_ANNOTATION_SUFFIXES) or (
            path.lower().endswith((*SHEET_SUFFIXES, ".lab"))
            and _TIME_PAIR_PATTERN.search(read_file_start(root / path))
        ):
            raise InputError(
                f"{root / path} has timed annotations, which are not read from one file per "
                "recording. Export them as one table with the columns path, start, end and label. "
                "To label each entire file with its directory, set data.label_column=directory."
            )
