"""Converts a `RawManifest`, with the user's column names and units, to rows of `ROW_SCHEMA`."""

from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raytrainer.data.manifests.audio_index import locate_audio_files
from raytrainer.data.manifests.channels import parse_channels
from raytrainer.data.manifests.columns import (
    find_columns,
    is_common_voice,
    is_speechbrain_csv,
    match_columns,
)
from raytrainer.data.manifests.context import ReadContext, format_names
from raytrainer.data.manifests.filename_pattern import extract_filename_columns
from raytrainer.data.manifests.ignored_columns import find_rater_column, inspect_ignored_columns
from raytrainer.data.manifests.label_validation import (
    MULTILABEL_HINT,
    require_one_label_per_clip,
    validate_label_values,
)
from raytrainer.data.manifests.paths import get_audio_root, resolve_audio_paths
from raytrainer.data.manifests.schema import ROW_SCHEMA, RawManifest, build_rows
from raytrainer.data.manifests.split_columns import convert_split_flags, merge_split_flags
from raytrainer.data.manifests.split_names import filter_legacy_splits, reads_splits
from raytrainer.data.manifests.times import convert_times
from raytrainer.data.manifests.values import cast_to_text, get_distinct_values
from raytrainer.errors import InputError
from raytrainer.storage import StoragePath

_MAX_LISTED_COLUMNS = 20
# `NA` and `Nan` are omitted: they can be initials and a name.
_UNKNOWN_SPEAKERS = ("unknown", "Unknown", "UNKNOWN", "n/a", "N/A", "#N/A", "nan", "NaN", "?", "-")


def convert_to_rows(raw: RawManifest, manifest: StoragePath, context: ReadContext) -> pa.Table:
    """Convert `raw`, which was read from `manifest`, and report the role of each column."""
    row_count = len(raw.table)
    if row_count == 0:
        return ROW_SCHEMA.empty_table()
    from_common_voice = is_common_voice(raw.table.column_names)
    root = get_audio_root(manifest, context.options.root, from_common_voice)
    paths = None
    if context.options.filename_pattern and not (raw.is_listing or raw.has_embedded_audio):
        raw, paths = _add_filename_columns(raw, root, manifest, context)
    if not context.is_legacy and not raw.is_listing:
        raw = replace(raw, table=_prepare_columns(raw.table, manifest, context))
    name_by_field = match_columns(raw, manifest, context)
    columns: dict[str, Any] = {
        field: _read_column(raw, field, name, manifest) for field, name in name_by_field.items()
    }
    if not context.is_legacy and not raw.is_listing:
        inspect_ignored_columns(raw.table, name_by_field, columns, manifest, context)
        if "label" in columns:
            validate_label_values(
                columns["label"], name_by_field["label"], manifest, context.options
            )
        if "speaker" in columns and name_by_field["speaker"] != name_by_field.get("label"):
            columns["speaker"] = _clear_unknown_speakers(columns["speaker"], manifest, context)
    manifest_indices = np.zeros(row_count, np.int32)
    columns["manifest"] = pa.DictionaryArray.from_arrays(manifest_indices, [manifest.url])
    columns["row_number"] = (
        np.zeros(row_count, np.int64) if raw.row_numbers is None else raw.row_numbers
    )
    units = _parse_columns(raw, columns, name_by_field, manifest, context)
    columns["audio"] = paths or _resolve_audio(raw, columns["audio"], root, manifest, context)
    rows = build_rows(
        row_count,
        **columns,
        data=raw.audio_bytes,
        in_samples="samples" in units.values(),
        is_label_optional=raw.is_label_optional or from_common_voice,
        is_event=raw.is_event,
    )
    are_events = raw.is_event or (context.has_events and "start" in columns)
    if "label" in columns and not (context.is_legacy or are_events or raw.is_listing):
        require_one_label_per_clip(rows, find_rater_column(raw.table.column_names), context.options)
    _report_columns(raw, name_by_field, units, manifest, context)
    return rows


def _prepare_columns(table: pa.Table, manifest: StoragePath, context: ReadContext) -> pa.Table:
    """Name the unnamed columns that have values, except a leading index. Merge split flags."""
    names = table.column_names
    for index in range(1, len(names)):
        if not names[index] and get_distinct_values(table.column(index), 1) != [""]:
            names[index] = f"column_{index + 1}"
    table = table.rename_columns(names)
    if reads_splits(context) and not context.options.split_column:
        table, flag_names = merge_split_flags(table)
        if flag_names:
            context.report.add_line(manifest, f"'split' combines {format_names(flag_names)}")
    return table


def _read_column(raw: RawManifest, field: str, name: str, manifest: StoragePath) -> pa.ChunkedArray:
    if raw.table.column_names.count(name) > 1:
        raise InputError(f"{manifest} has several columns called '{name}'. Rename all but one.")
    text = cast_to_text(raw.table[name])
    if text is None:
        hint = f" {MULTILABEL_HINT}" if field == "label" else ""
        raise InputError(
            f"{manifest}: the column '{name}' has type {raw.table[name].type}; "
            f"expected text or numbers.{hint}"
        )
    if raw.has_escaped_formulas and pc.any(pc.starts_with(text, "'")).as_py():
        return pc.replace_substring_regex(text, r"^'([=+\-@])", r"\1")
    return text


def _clear_unknown_speakers(
    speakers: pa.ChunkedArray, manifest: StoragePath, context: ReadContext
) -> pa.ChunkedArray:
    """Replace placeholders with null, so that their clips do not count as one speaker's."""
    is_unknown = pc.is_in(speakers, pa.array(_UNKNOWN_SPEAKERS))
    if names := speakers.filter(is_unknown).unique().to_pylist():
        context.report.add_line(manifest, f"the speaker {format_names(names)} is read as blank")
    return pc.if_else(is_unknown, None, speakers)


def _parse_columns(
    raw: RawManifest,
    columns: dict[str, Any],
    name_by_field: dict[str, str],
    manifest: StoragePath,
    context: ReadContext,
) -> dict[str, str]:
    """Parse the times, channels and splits in `columns`, in place. Return the units by field."""
    format_unit = "samples" if raw.in_samples else "seconds" if raw.has_canonical_names else None
    default_unit = "samples" if is_speechbrain_csv(raw.table.column_names) else None
    units = convert_times(columns, name_by_field, format_unit, default_unit, manifest, context)
    if "channel" in columns:
        format_first_channel = 0 if raw.has_canonical_names else None
        columns["channel"], units["channel"] = parse_channels(
            columns["channel"], name_by_field["channel"], format_first_channel, manifest, context
        )
    if "split" in columns and context.is_legacy:
        columns["split"] = filter_legacy_splits(columns["split"])
    elif "split" in columns:
        names = pc.fill_null(columns["split"], "")
        columns["split"] = convert_split_flags(names, name_by_field["split"], context.options)
        context.report.split_origin = f"the column '{name_by_field['split']}'"
    return units


def _resolve_audio(
    raw: RawManifest,
    text: pa.ChunkedArray,
    root: StoragePath,
    manifest: StoragePath,
    context: ReadContext,
) -> pa.ChunkedArray:
    if raw.is_listing:
        return raw.table["path"]  # untrimmed
    if raw.audio_bytes is not None:
        return pc.if_else(pc.is_null(raw.audio_bytes), resolve_audio_paths(text, root), text)
    if raw.has_embedded_audio:
        return text
    paths = resolve_audio_paths(text, root)
    return paths if context.is_legacy else locate_audio_files(paths, root, manifest, context)


def _add_filename_columns(
    raw: RawManifest, root: StoragePath, manifest: StoragePath, context: ReadContext
) -> tuple[RawManifest, pa.ChunkedArray]:
    """Return `raw` with the groups of `data.filename_pattern` that it lacks, and its paths."""
    audio_only_context = ReadContext(context.options, labelled=False)
    name = match_columns(raw, manifest, audio_only_context)["audio"]
    paths = _resolve_audio(raw, _read_column(raw, "audio", name, manifest), root, manifest, context)
    table = raw.table
    is_required = not find_columns("label", table.column_names, context.options)
    groups = extract_filename_columns(paths.to_pylist(), is_required, manifest, context)
    for group, column in groups.items():
        if group in table.column_names:
            context.report.add_ignored(manifest, f"the group '{group}': a column has that name")
        else:
            table = table.append_column(group, column)
    return replace(raw, table=table), paths


def _report_columns(
    raw: RawManifest,
    name_by_field: dict[str, str],
    units: dict[str, str],
    manifest: StoragePath,
    context: ReadContext,
) -> None:
    used_names = {
        field: name
        for field, name in name_by_field.items()
        if field != "duration" or field in units
    }
    roles = [
        f"{field} '{name}'" + (f" ({units[field]})" if field in units else "")
        for field, name in used_names.items()
    ]
    context.report.add_line(manifest, ", ".join(roles))
    ignored_names = [name for name in raw.table.column_names if name not in used_names.values()]
    if ignored_names := [name for name in ignored_names if name]:
        description = f"the columns {format_names(ignored_names, _MAX_LISTED_COLUMNS)}"
        context.report.add_ignored(manifest, description)
