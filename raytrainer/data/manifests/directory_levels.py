"""Reads audio files that have no manifest: their directories and names give labels and splits."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from raytrainer.data.corpus import set_columns
from raytrainer.data.manifests.class_directories import (
    Level,
    are_numbered,
    are_speaker_names,
    get_names,
    require_class_directories,
)
from raytrainer.data.manifests.columns import DIRECTORY_COLUMN, find_columns
from raytrainer.data.manifests.context import ReadContext, format_names
from raytrainer.data.manifests.conversion import convert_to_rows
from raytrainer.data.manifests.directory import report_ignored_files
from raytrainer.data.manifests.filename_pattern import extract_filename_columns
from raytrainer.data.manifests.schema import ROW_SCHEMA, RawManifest
from raytrainer.data.manifests.sidecar_validation import (
    require_no_directory_sheet,
    require_no_event_files,
    require_no_split_table,
)
from raytrainer.data.manifests.sidecars import (
    apply_split_lists,
    find_label_sheets,
    has_split_names,
    is_redundant_sheet,
)
from raytrainer.data.manifests.split_names import (
    get_split_map,
    guess_split,
    has_several_splits,
    infer_splits_from_file_names,
    reads_splits,
    set_splits,
)
from raytrainer.data.manifests.values import map_values
from raytrainer.errors import InputError
from raytrainer.storage import StoragePath

_NOISE_DIRECTORY = "_background_noise_"  # in Speech Commands
_CONTAINER_NAMES = {"audio", "audios", "wav", "wavs", "clips", "data"}


def read_audio_files(
    root: StoragePath,
    paths: Sequence[str],
    other_paths: Sequence[str],
    context: ReadContext,
    class_depth: int = 0,
) -> pa.Table:
    """Return labelled rows for the audio `paths`, which like `other_paths` are relative to `root`.

    `class_depth` is the index of the directory that is the class by default; -1 is the parent.
    """
    noise_paths = {path for path in paths if path.startswith(f"{_NOISE_DIRECTORY}/")}
    report_ignored_files(root, sorted(noise_paths), "noise recordings", context)
    paths = [path for path in paths if path not in noise_paths]
    if not paths:
        return ROW_SCHEMA.empty_table()
    directories = [path.split("/")[:-1] for path in paths]
    levels = _get_levels(directories)
    split_depth = _find_split_depth(levels, context, is_listing=True)
    class_depth, classes = _get_classes(root, directories, levels, split_depth, class_depth)
    columns: dict[str, Any] = {"path": [(root / path).url for path in paths]}
    columns[DIRECTORY_COLUMN] = classes
    columns |= {f"{DIRECTORY_COLUMN}_{depth + 1}": level for depth, level in enumerate(levels)}
    if context.options.filename_pattern:
        columns = extract_filename_columns(columns["path"], True, root, context) | columns
    label_names = find_columns("label", list(columns), context.options)
    split_name = None if split_depth is None else f"{DIRECTORY_COLUMN}_{split_depth + 1}"
    rows = _convert_columns(columns, label_names, class_depth, split_name, root, context)
    used_lists: list[str] = []
    if reads_splits(context) and rows["split"].null_count == len(rows):
        rows, used_lists = apply_split_lists(rows, root, other_paths, context)
        rows = rows if used_lists else infer_splits_from_file_names(rows, context)
    other_paths = [path for path in other_paths if path not in used_lists]
    if not label_names:
        _require_no_label_sheet(rows, root, paths, other_paths, context)
        deeper_levels = {
            depth: level
            for depth, level in enumerate(levels)
            if depth > class_depth and depth != split_depth
        }
        require_class_directories(root, paths, classes, deeper_levels)
        require_no_directory_sheet(root, get_names(classes), other_paths, context)
        if context.has_events:
            require_no_event_files(root, paths, other_paths)
    elif reads_splits(context) and rows["split"].null_count == len(rows):
        _require_no_split_sheet(root, paths, other_paths, context)
    if reads_splits(context) and rows["split"].null_count == len(rows):
        require_no_split_table(rows, root, other_paths, context)
    report_ignored_files(root, other_paths, "files that are not audio", context)
    return rows


def infer_splits_from_paths(rows: pa.Table, context: ReadContext) -> pa.Table:
    """Set the splits of a manifest's `rows` from split names in a directory level or file names."""
    parts = pc.split_pattern(rows["audio"], "/", max_splits=1, reverse=True)
    parents = pc.list_element(parts, 0)
    directories = parents.unique().drop_null().to_pylist()
    levels = _get_levels([directory.split("/") for directory in directories])
    depth = _find_split_depth(levels, context, is_listing=False)
    if depth is None:
        return infer_splits_from_file_names(rows, context)
    names = map_values(parents, dict(zip(directories, levels[depth], strict=True)), pa.string())
    return set_splits(rows, names, "the directories in its audio paths", context)


def _get_levels(directories: list[list[str]]) -> list[Level]:
    return [
        [parts[depth] if depth < len(parts) else None for parts in directories]
        for depth in range(max(map(len, directories), default=0))
    ]


def _find_split_depth(levels: list[Level], context: ReadContext, is_listing: bool) -> int | None:
    split_map = get_split_map(context.options)
    for depth, level in enumerate(levels):
        names = get_names(level)
        if not reads_splits(context):  # pooled splits are still not classes, if they contain some
            if depth + 1 < len(levels) and all(name.lower() in split_map for name in names):
                return depth
        elif has_several_splits(names, context.options):
            # In a manifest, a few keywords or classes may happen to be split names.
            if is_listing or len(names) <= 6:
                return depth
        elif is_listing and any(name.lower() in split_map for name in names):
            # A single name can be a class, such as `train` beside `car`. It is a split if it is
            # alone, or if it has the same subdirectories as its few siblings.
            children = levels[depth + 1] if depth + 1 < len(levels) else []
            pairs = {pair for pair in zip(level, children, strict=False) if pair[1]}
            has_same_children = len(pairs) >= 2 * len(get_names(children)) > 2
            if (len(names) == 1 and children) or (len(names) == 2 and has_same_children):
                return depth
    return None


def _get_classes(
    root: StoragePath,
    directories: list[list[str]],
    levels: list[Level],
    split_depth: int | None,
    class_depth: int,
) -> tuple[int, Level]:
    """Return the depth and the names of the directories that are the default classes."""
    if class_depth < 0:
        parents: Level = [
            [root.name, *(name for depth, name in enumerate(parts) if depth != split_depth)][-1]
            for parts in directories
        ]
        return len(levels), parents
    for depth in range(class_depth, len(levels)):
        names = get_names(levels[depth])
        # An only directory is a class, unless it has several with names and no audio beside them.
        children = levels[depth + 1] if depth + 2 == len(levels) and class_depth == 0 else []
        has_classes = None not in children and _are_class_names(get_names(children))
        is_container = len(names) == 1 and (names[0].lower() in _CONTAINER_NAMES or has_classes)
        if depth != split_depth and not is_container:
            return depth, levels[depth]
    return len(levels), [None] * len(directories)


def _are_class_names(names: list[str]) -> bool:
    has_ids = are_numbered(names) or all(map(str.isdigit, names))
    return len(names) > 1 and not has_ids and not any(map(guess_split, names))


def _convert_columns(
    columns: dict[str, Any],
    label_names: list[str],
    class_depth: int,
    split_name: str | None,
    root: StoragePath,
    context: ReadContext,
) -> pa.Table:
    """Convert the `columns` of a listing as those of a manifest, so that options can name them."""
    options = context.options
    label_name = label_names[0] if label_names else DIRECTORY_COLUMN
    updates = {"audio_column": "path", "label_column": label_name}
    configured_names = {options.speaker_column, getattr(options, "fold_column", None), label_name}
    if split_name and reads_splits(context) and not find_columns("split", list(columns), options):
        updates["split_column"] = split_name
    # `directory` duplicates a level, which would be reported as ignored.
    class_name = f"{DIRECTORY_COLUMN}_{class_depth + 1}"
    if DIRECTORY_COLUMN not in configured_names:
        columns.pop(DIRECTORY_COLUMN)
    elif class_name not in configured_names:
        columns.pop(class_name, None)
    if not options.speaker_column and not find_columns("speaker", list(columns), options):
        for name, level in columns.items():
            is_unused_level = name.startswith(DIRECTORY_COLUMN) and name != label_name
            if is_unused_level and are_speaker_names(get_names(level)):
                updates["speaker_column"] = name
    table = pa.table({name: pa.array(values, pa.string()) for name, values in columns.items()})
    raw = RawManifest(table, row_numbers=None, is_listing=True)
    rows = convert_to_rows(raw, root, replace(context, options=options.model_copy(update=updates)))
    if "split_column" in updates:
        context.report.split_origin = "its directories"
    nulls = {name: pa.nulls(len(rows), rows[name].type) for name in ("manifest", "row_number")}
    return set_columns(rows, **nulls)


def _require_no_label_sheet(
    rows: pa.Table,
    root: StoragePath,
    paths: Sequence[str],
    other_paths: Sequence[str],
    context: ReadContext,
) -> None:
    sheets = find_label_sheets(root, paths, other_paths, context)
    sheets = [sheet for sheet in sheets if not is_redundant_sheet(root / sheet, rows)]
    names = rows["label"].unique().drop_null().to_pylist()
    if sheets:
        alternative = (
            f" If the directories {format_names(names, 3)} are the classes, set "
            f"data.label_column={DIRECTORY_COLUMN}."
        )
        raise InputError(
            f"{root} has a table that describes its audio files: {format_names(sheets)}. To use "
            f"it, specify {root / sheets[0]} instead of the directory."
            + (alternative if names else "")
        )
    if not names:
        raise InputError(
            f"{root} does not have one subdirectory per class, so its audio has no labels. Specify "
            "a manifest instead, or set data.filename_pattern if the labels are in the file names."
        )


def _require_no_split_sheet(
    root: StoragePath, paths: Sequence[str], other_paths: Sequence[str], context: ReadContext
) -> None:
    sheets = find_label_sheets(root, paths, other_paths, context)
    if sheets := [sheet for sheet in sheets if has_split_names(root / sheet, context.options)]:
        raise InputError(
            f"{root} has a table that assigns its audio files to splits: {format_names(sheets)}. "
            "Specify it instead of the directory, or set data.split_column=off to ignore it."
        )
