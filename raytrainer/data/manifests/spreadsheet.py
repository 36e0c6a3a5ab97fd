"""Reads Excel and OpenDocument spreadsheets, with the header detection of CSV files."""

import csv
import io
import zipfile
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from raytrainer.data.manifests.columns import find_columns
from raytrainer.data.manifests.context import ReadContext, format_names
from raytrainer.data.manifests.delimited import parse_delimited
from raytrainer.data.manifests.schema import RawManifest
from raytrainer.data.manifests.split_names import is_split_like
from raytrainer.errors import InputError
from raytrainer.storage import StoragePath

SPREADSHEET_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods")
_MAX_FILE_BYTES = 64 * 2**20
_MAX_UNCOMPRESSED_BYTES = 512 * 2**20
_MAX_CELLS = 20_000_000


def read_spreadsheet(manifest: StoragePath, context: ReadContext) -> RawManifest:
    """Read the sheet that has an audio column, or all such sheets if named after splits."""
    sheets, errors = {}, []
    lines_by_sheet = read_sheets_as_csv(manifest)
    for name, lines in lines_by_sheet.items():
        try:
            sheets[name] = parse_delimited(iter(lines), manifest, context, delimiters=",")
        except InputError as error:
            errors.append((name, error))
    names = [
        name
        for name, raw in sheets.items()
        if find_columns("audio", raw.table.column_names, context.options)
    ]
    for name, sheet_error in errors:
        if not names or is_split_like(name, context.options):
            raise sheet_error
    names = names or list(sheets)[:1]
    if not names:
        return RawManifest(pa.table({}), row_numbers=None)
    if ignored_names := [name for name in lines_by_sheet if name not in names]:
        context.report.add_ignored(manifest, f"the sheets {format_names(ignored_names)}")
    if len(names) == 1:
        return sheets[names[0]]
    tables = [
        sheets[name].table.append_column("sheet", pa.repeat(name, len(sheets[name].table)))
        for name in names
    ]
    has_same_columns = all(table.schema == tables[0].schema for table in tables)
    if not has_same_columns or not all(is_split_like(name, context.options) for name in names):
        raise InputError(
            f"{manifest} lists audio in several sheets: {format_names(names)}. Keep one, or give "
            "them the same columns and the names train, valid and test."
        )
    row_numbers: list[Any] = [sheets[name].row_numbers for name in names]
    return RawManifest(pa.concat_tables(tables), np.concatenate(row_numbers))


def read_sheets_as_csv(manifest: StoragePath) -> dict[str, list[str]]:
    """Return one CSV line per row of each visible, non-empty sheet, by sheet name."""
    from python_calamine import CalamineError, CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

    size_error = InputError(
        f"{manifest} exceeds a limit for spreadsheets: 64 MiB, 512 MiB uncompressed or "
        f"{_MAX_CELLS:,} cells. Save it as CSV."
    )
    if (file_stat := manifest.stat()) and file_stat.size > _MAX_FILE_BYTES:
        raise size_error
    content = io.BytesIO(manifest.read_bytes())
    lines_by_sheet = {}
    try:
        if zipfile.is_zipfile(content):
            members = zipfile.ZipFile(content).infolist()
            if sum(member.file_size for member in members) > _MAX_UNCOMPRESSED_BYTES:
                raise size_error
        content.seek(0)
        workbook = CalamineWorkbook.from_filelike(content)
        for metadata in workbook.sheets_metadata:
            if (metadata.typ, metadata.visible) == (
                SheetTypeEnum.WorkSheet,
                SheetVisibleEnum.Visible,
            ):
                sheet = workbook.get_sheet_by_name(metadata.name, load_merged_cells=False)
                if (sheet.total_height + 1) * (sheet.total_width + 1) > _MAX_CELLS:
                    raise size_error
                if sheet.height:
                    rows = sheet.to_python(skip_empty_area=False)
                    lines_by_sheet[metadata.name] = list(_format_lines(rows))
    except (CalamineError, zipfile.BadZipFile) as error:
        raise InputError(f"{manifest} cannot be read as a spreadsheet: {error}.") from None
    return lines_by_sheet


def _format_lines(rows: list[list[Any]]) -> Iterator[str]:
    for row in rows:
        buffer = io.StringIO()
        csv.writer(buffer).writerow(map(_format_cell, row))
        yield buffer.getvalue()


def _format_cell(value: Any) -> str:
    """Spreadsheets store every number as a float, so 3.0 is the label or the speaker `3`."""
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return " ".join(str(value).splitlines())
