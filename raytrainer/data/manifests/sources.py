"""Reads a data source: a file, a directory, a glob or an in-memory table."""

import glob
import logging
import os
import re
from dataclasses import replace
from typing import Any

import pyarrow as pa

from raytrainer.config import ReadingConfig
from raytrainer.data.audio.reader import get_container_path
from raytrainer.data.corpus import set_columns
from raytrainer.data.manifests.arrow import read_in_memory_table
from raytrainer.data.manifests.class_directories import are_numbered
from raytrainer.data.manifests.columns import DIRECTORY_COLUMN
from raytrainer.data.manifests.context import ReadContext, format_names
from raytrainer.data.manifests.conversion import convert_to_rows
from raytrainer.data.manifests.directory import (
    build_audio_rows,
    has_audio_suffix,
    is_hidden,
    list_files,
    report_ignored_files,
)
from raytrainer.data.manifests.directory_levels import read_audio_files
from raytrainer.data.manifests.files import has_manifest_suffix, read_file
from raytrainer.data.manifests.layouts import (
    concat_named_tables,
    concat_rows,
    has_own_manifest,
    infer_legacy_splits,
    infer_splits,
    read_directory,
    set_split_from_name,
)
from raytrainer.data.manifests.predictions import is_prediction_table
from raytrainer.data.manifests.schema import ROW_SCHEMA
from raytrainer.data.manifests.split_names import (
    get_split_map,
    get_split_stem,
    is_split_like,
    resolve_splits,
)
from raytrainer.errors import InputError, MissingFileError
from raytrainer.storage import StoragePath

log = logging.getLogger(__name__)


def read_rows(
    source: Any,
    options: ReadingConfig,
    labelled: bool,
    report: list[str] | None = None,
    has_events: bool = False,
) -> pa.Table:
    """Return the rows of `source`, a path, a glob or an in-memory table, with `ROW_SCHEMA`.

    Args:
        labelled: If false, no label column is required, splits are not read, and a directory that
            has audio files is read as those files, ignoring its manifests other than `wav.scp`.
        report: Receives lines that say how `source` was read. Without it, they are logged if
            anything was ignored.
        has_events: Whether the rows are the timed events of `task: frame`.
    """
    context = ReadContext(options, labelled, has_events)
    rows = read_source(source, context)
    context.report.require_used_keys()
    if report is not None:
        report += context.report.format_lines()
    elif context.report.has_ignored_input:
        for line in context.report.format_lines():
            log.info("%s", line)
    return rows


def read_source(source: Any, context: ReadContext) -> pa.Table:
    """Read one of several sources that share `context`, as `read_rows` does.

    After the last one, call `context.report.require_used_keys`.
    """
    source_name = source if isinstance(source, str) else "The table"
    if isinstance(source, str):
        path = StoragePath.parse(source)
        try:
            rows = _read_path(path, context)
        except UnicodeEncodeError as error:
            raise InputError(f"The file name {error.object!a} is not UTF-8. Rename it.") from None
        except OSError as error:
            raise InputError(f"Cannot read {error.filename or path}: {error.strerror}.") from None
    else:
        # Make paths absolute, because workers have a different working directory.
        options = context.options.model_copy(update={"root": context.options.root or os.getcwd()})
        raw = read_in_memory_table(source, context.is_legacy)
        rows = convert_to_rows(raw, StoragePath("the table"), replace(context, options=options))
    if len(rows) == 0:
        lines = context.report.format_lines() if context.report.has_ignored_input else []
        raise InputError("\n  ".join([f"{source_name} contains no clips.", *lines]))
    rows = resolve_splits(rows, source_name, context)
    if len(rows) == 0:
        raise InputError(f"data.split_map drops every row of {source_name}.")
    return rows


def _read_path(path: StoragePath, context: ReadContext) -> pa.Table:
    if StoragePath(get_container_path(path.url)).stat():
        rows = read_file(path, context)
        return rows if rows["manifest"].null_count else infer_splits(rows, path, context)
    if path.list_directory():
        return read_directory(path, context)
    is_pattern = glob.has_magic(path.url)
    matches = [match for match in path.glob() if not is_hidden(match.name)]
    if not matches:
        raise MissingFileError(f"{path} {'matches no files' if is_pattern else 'does not exist'}.")
    if not is_pattern:
        return ROW_SCHEMA.empty_table()  # an empty directory
    root = StoragePath(re.split(r"[*?[]", path.url)[0]).parent
    return _read_glob_matches(root, matches, context)


def _read_glob_matches(
    root: StoragePath, matches: list[StoragePath], context: ReadContext
) -> pa.Table:
    """Read the audio files in `matches` or, if there are none, its directories and manifests."""
    infers_labels = context.labelled and not context.is_legacy
    audio_files = [file for file in matches if has_audio_suffix(file.url, context.audio_suffixes)]
    if audio_files and infers_labels:
        other_paths = _list_sidecars(
            root, [file for file in matches if not has_audio_suffix(file.url)]
        )
        paths = [_get_relative_path(file, root) for file in audio_files]
        return read_audio_files(root, paths, other_paths, context, class_depth=-1)
    if audio_files:
        labels = [file.parent.name for file in audio_files]
        rows = build_audio_rows([file.url for file in audio_files], labels)
        return infer_legacy_splits(rows, root) if context.is_legacy else rows
    directories = [match for match in matches if not match.stat()]
    if infers_labels and not any(has_own_manifest(match, context) for match in directories):
        rows = _read_class_directories(root, directories, context)
        if len(rows) > 0:
            return rows
    tables, ignored_paths = [], []
    for match in matches:
        if match in directories:
            tables.append((match.name, read_directory(match, context)))
        elif has_manifest_suffix(match.url, context) and (
            context.is_legacy or not is_prediction_table(match)
        ):
            tables.append((match.name, read_file(match, context)))
        else:
            ignored_paths.append(_get_relative_path(match, root))
    report_ignored_files(root, ignored_paths, "predictions and other files", context)
    if context.is_legacy:
        return concat_rows(_complete_legacy_match(rows, name, context) for name, rows in tables)
    return concat_named_tables([(name, rows) for name, rows in tables if len(rows)], context)


def _complete_legacy_match(rows: pa.Table, name: str, context: ReadContext) -> pa.Table:
    """Take the split, or else a missing label, from the `name` of a match, as 0.2.0 did."""
    if get_split_stem(name).lower() in get_split_map(context.options):
        return set_split_from_name(rows, name, context)
    if rows["manifest"].null_count and rows["label"].null_count == len(rows):
        return set_columns(rows, label=pa.repeat(name, len(rows)))
    return rows


def _read_class_directories(
    root: StoragePath, directories: list[StoragePath], context: ReadContext
) -> pa.Table:
    """Read the `directories` that a glob matches. They are classes, or else contain classes."""
    if not directories:
        return ROW_SCHEMA.empty_table()
    paths, other_paths, child_names = [], _list_sidecars(root, []), set()
    for directory in directories:
        prefix = _get_relative_path(directory, root)
        audio_paths, non_audio_paths = list_files(directory, context)
        paths += [f"{prefix}/{path}" for path in audio_paths]
        other_paths += [f"{prefix}/{path}" for path in non_audio_paths]
        child_names |= {path.partition("/")[0] for path in audio_paths if "/" in path}
    depth = _get_relative_path(directories[0], root).count("/")
    names, options = [directory.name for directory in directories], context.options
    has_other_children = len(child_names) > 1 and not are_numbered(child_names)
    if has_other_children and not any(is_split_like(n, options) for n in (*names, *child_names)):
        if are_numbered(names):
            depth += 1
        elif len(set(names)) == len(names) and not (
            options.label_column or options.filename_pattern
        ):
            raise InputError(
                f"{root}: the classes could be {format_names(names, 3)} or their subdirectories "
                f"{format_names(sorted(child_names), 3)}. Set data.label_column to "
                f"{DIRECTORY_COLUMN}_{depth + 1} or {DIRECTORY_COLUMN}_{depth + 2}, respectively."
            )
    return read_audio_files(root, paths, other_paths, context, class_depth=depth)


def _list_sidecars(root: StoragePath, matches: list[StoragePath]) -> list[str]:
    """Return the relative paths of the non-audio files directly in `root` and in `matches`."""
    names = [
        name
        for name, file_stat in root.list_directory().items()
        if file_stat and not is_hidden(name) and not has_audio_suffix(name)
    ]
    return sorted({*names, *(_get_relative_path(file, root) for file in matches if file.stat())})


def _get_relative_path(path: StoragePath, root: StoragePath) -> str:
    return path.url.removeprefix((root / "").url)
