"""Detects the layout of a directory: Kaldi, metadata, splits, shards or audio files."""

import posixpath
from collections.abc import Iterable

import pyarrow as pa
import pyarrow.compute as pc

from raytrainer.data.corpus import set_columns
from raytrainer.data.manifests.context import ReadContext, format_names
from raytrainer.data.manifests.directory import (
    build_audio_rows,
    is_hidden,
    list_files,
    report_ignored_files,
)
from raytrainer.data.manifests.directory_levels import infer_splits_from_paths, read_audio_files
from raytrainer.data.manifests.files import has_manifest_suffix, read_file
from raytrainer.data.manifests.predictions import is_prediction_table
from raytrainer.data.manifests.schema import ROW_SCHEMA
from raytrainer.data.manifests.sidecar_validation import require_no_split_table
from raytrainer.data.manifests.sidecars import SPLIT_LIST_SUFFIXES, apply_split_lists
from raytrainer.data.manifests.split_names import (
    filter_legacy_splits,
    get_split_map,
    get_split_stem,
    guess_split,
    is_split_like,
    reads_splits,
    set_splits,
)
from raytrainer.errors import InputError
from raytrainer.storage import StoragePath

_SHARD_SUFFIXES = (".parquet", ".rttm")
_METADATA_FILE_NAMES = ("metadata.csv", "metadata.jsonl", "metadata.parquet")


def read_directory(directory: StoragePath, context: ReadContext) -> pa.Table:
    """Read `directory` in the first layout that matches."""
    manifests, subdirectories = _list_entries(directory, context)
    if "wav.scp" in manifests:
        return read_file(directory / "wav.scp", context)
    if not context.labelled and len(rows := _read_audio(directory, context)) > 0:
        return rows
    for name in _METADATA_FILE_NAMES:
        if name in manifests:
            rows = read_file(directory / name, context)
            _report_unused_files(directory, [name], rows, context)
            if context.is_legacy:
                return infer_legacy_splits(rows, directory)
            return infer_splits(rows, directory / name, context)
    if names := _find_split_entries(directory, manifests, subdirectories, context):
        return _read_split_entries(directory, names, subdirectories, context)
    if shards := [name for name in manifests if name.lower().endswith(_SHARD_SUFFIXES)]:
        return _read_shards(directory, shards, context)
    rows = _read_audio(directory, context)
    if len(rows) == 0 and "data" in subdirectories:  # Hugging Face stores dataset shards there
        return read_directory(directory / "data", context)
    if len(rows) == 0 and manifests and not context.is_legacy:
        raise InputError(
            f"{directory} has no audio files, and no manifests named train, valid or test. "
            f"Specify the manifests instead of the directory: {format_names(manifests)}."
        )
    return rows


def has_own_manifest(directory: StoragePath, context: ReadContext) -> bool:
    """Return whether `read_directory` would take the rows of `directory` from manifests."""
    manifests, subdirectories = _list_entries(directory, context)
    return any(
        name in ("wav.scp", *_METADATA_FILE_NAMES)
        or name.lower().endswith(_SHARD_SUFFIXES)
        or _is_split_name(name, context)
        for name in manifests
    ) or any(
        has_own_manifest(directory / name, context)
        for name in subdirectories
        if name == "data" or _is_split_name(name, context)
    )


def infer_splits(rows: pa.Table, manifest: StoragePath, context: ReadContext) -> pa.Table:
    """Set the splits of the `rows` of `manifest` from split lists beside it or from their paths.

    This does not apply if the manifest has a split column, or is named after a split.
    """
    has_splits = rows["split"].null_count < len(rows) or guess_split(manifest.name)
    if has_splits or context.is_legacy or not reads_splits(context):
        return rows
    directory = manifest.parent
    names = []
    if not directory.is_remote:  # permission to read a manifest does not imply listing
        names = [name for name in directory.list_directory() if name != manifest.name]
        rows, used_lists = apply_split_lists(rows, directory, names, context)
        if used_lists:
            return rows
    rows = infer_splits_from_paths(rows, context)
    if rows["split"].null_count == len(rows):
        require_no_split_table(rows, directory, names, context)
    return rows


def infer_legacy_splits(rows: pa.Table, root: StoragePath) -> pa.Table:
    """Set `split` from audio paths such as `root/train/...`, as version 0.2.0 did."""
    if rows["split"].null_count < len(rows):
        return rows
    relative_paths = pc.utf8_slice_codeunits(rows["audio"], len((root / "").url))
    top_level_names = pc.replace_substring_regex(relative_paths, "/.*", "")
    return set_columns(rows, split=filter_legacy_splits(top_level_names))


def set_split_from_name(rows: pa.Table, name: str, context: ReadContext) -> pa.Table:
    """Assign `rows` to the split that the file or directory `name` is named after.

    The rows of a training manifest keep their own splits if it has several.
    """
    stem = get_split_stem(name)
    is_divided = guess_split(stem) == "train" and len(rows["split"].unique()) > 1
    if not context.is_legacy and (is_divided or not reads_splits(context)):
        return rows
    return set_splits(rows, stem, "the names of its files or directories", context)


def concat_rows(tables: Iterable[pa.Table]) -> pa.Table:
    return pa.concat_tables([ROW_SCHEMA.empty_table(), *tables])


def _list_entries(directory: StoragePath, context: ReadContext) -> tuple[list[str], list[str]]:
    """Return the names of the possible manifests in `directory`, and of its subdirectories."""
    entries = {
        name: stat for name, stat in directory.list_directory().items() if not is_hidden(name)
    }
    manifests = [
        name
        for name, file_stat in entries.items()
        # A .txt file in a directory is often documentation.
        if file_stat
        and has_manifest_suffix(name, context)
        and not name.lower().endswith(SPLIT_LIST_SUFFIXES)
    ]
    if not context.is_legacy:
        manifests = [
            name
            for name in manifests
            if not (_may_be_selected(name, context) and is_prediction_table(directory / name))
        ]
    return manifests, [name for name, file_stat in entries.items() if file_stat is None]


def _may_be_selected(name: str, context: ReadContext) -> bool:
    """Return False for the files that no layout reads, which may be one per clip."""
    return (
        name in _METADATA_FILE_NAMES
        or name.lower().endswith(".parquet")
        or is_split_like(get_split_stem(name), context.options)
    )


def _is_split_name(name: str, context: ReadContext) -> bool:
    return get_split_stem(name).lower() in get_split_map(context.options)


def _read_audio(directory: StoragePath, context: ReadContext) -> pa.Table:
    paths, other_paths = list_files(directory, context)
    if context.labelled and not context.is_legacy:
        return read_audio_files(directory, paths, other_paths, context)
    if paths:
        report_ignored_files(directory, other_paths, "files that are not audio", context)
    labels = [path.partition("/")[0] if "/" in path else None for path in paths]
    return build_audio_rows([(directory / path).url for path in paths], labels)


def _find_split_entries(
    directory: StoragePath, manifests: list[str], subdirectories: list[str], context: ReadContext
) -> list[str]:
    """Return the `manifests`, or else the `subdirectories`, that each are or hold one split."""
    split_map = get_split_map(context.options)
    split_manifests, split_directories = (
        {
            name: split_map[get_split_stem(name).lower()]
            for name in names
            if _is_split_name(name, context)
        }
        for names in (manifests, subdirectories)
    )
    if len({posixpath.splitext(name)[1].lower() for name in split_manifests}) > 1:
        raise InputError(
            f"{directory} has manifests in several formats: {', '.join(split_manifests)}. "
            "Specify one."
        )
    has_single_split_directory = len(split_directories) == 1 and len(subdirectories) > 1
    # That directory may be a class with a split's name, such as `test`.
    directory_splits = set() if has_single_split_directory else set(split_directories.values())
    if split_manifests and set(split_manifests.values()) >= directory_splits:
        if context.is_legacy:
            return list(split_manifests)
        suffix = posixpath.splitext(next(iter(split_manifests)))[1]
        return [
            name
            for name in manifests
            if name in split_manifests
            or (name.endswith(suffix) and is_split_like(get_split_stem(name), context.options))
        ]
    if context.is_legacy:
        return [] if has_single_split_directory else list(split_directories)
    if not any(has_own_manifest(directory / name, context) for name in split_directories):
        return []  # `read_audio_files` finds the splits
    return [
        name
        for name in subdirectories
        if is_split_like(name, context.options) or has_own_manifest(directory / name, context)
    ]


def _read_split_entries(
    directory: StoragePath, names: list[str], subdirectories: list[str], context: ReadContext
) -> pa.Table:
    split_map, tables = get_split_map(context.options), []
    for name in names:
        if reads_splits(context) and split_map.get(get_split_stem(name).lower(), "") is None:
            context.report.used_keys.add("split_map")
            context.report.add_ignored(directory, f"'{name}', which data.split_map drops")
            continue
        read_entry = read_directory if name in subdirectories else read_file
        tables.append(set_split_from_name(read_entry(directory / name, context), name, context))
    rows = concat_rows(tables)
    unlisted_paths = _report_unused_files(directory, names, rows, context)
    has_train = any(split_map.get(get_split_stem(name).lower()) == "train" for name in names)
    has_classes = len({path.partition("/")[0] for path in unlisted_paths if "/" in path}) > 1
    if has_classes and not has_train and reads_splits(context):
        raise InputError(
            f"{directory} has {format_names(names)} but no training manifest, and unlisted "
            f"audio, such as {unlisted_paths[0]}. Specify each split's own path."
        )
    return rows


def _read_shards(directory: StoragePath, names: list[str], context: ReadContext) -> pa.Table:
    tables = [read_file(directory / name, context) for name in names]
    if context.is_legacy:
        return concat_rows(tables)
    if names[0].lower().endswith(".rttm"):
        _require_disjoint_audio(directory, names, tables)
    rows = concat_named_tables(zip(names, tables, strict=True), context)
    _report_unused_files(directory, names, rows, context)
    return rows


def concat_named_tables(tables: Iterable[tuple[str, pa.Table]], context: ReadContext) -> pa.Table:
    """Concatenate (file name, rows) pairs. If most names suggest a split, each name is one."""
    pairs = list(tables)
    stems = {get_split_stem(name) for name, _ in pairs}
    split_like_count = sum(
        bool(guess_split(stem)) or _is_split_name(stem, context) for stem in stems
    )
    if 2 * split_like_count >= len(stems) or any(
        _is_split_name(name, context) for name, _ in pairs
    ):
        return concat_rows(set_split_from_name(rows, name, context) for name, rows in pairs)
    return concat_rows(rows for _, rows in pairs)


def _require_disjoint_audio(
    directory: StoragePath, names: list[str], tables: list[pa.Table]
) -> None:
    """RTTM files of predictions look like references, but annotate the same audio again."""
    name_by_audio: dict[str, str] = {}
    for name, rows in zip(names, tables, strict=True):
        for audio in rows["audio"].unique().to_pylist():
            if (other_name := name_by_audio.setdefault(audio, name)) != name:
                raise InputError(
                    f"{directory}: both {other_name} and {name} annotate {audio}, so one may hold "
                    "predictions. Specify the reference files instead of the directory."
                )


def _report_unused_files(
    directory: StoragePath, used_names: list[str], rows: pa.Table, context: ReadContext
) -> list[str]:
    """Report what `used_names` and their `rows` do not cover. Return the unlisted audio files."""
    if context.is_legacy:
        return []
    audio_paths, other_paths = list_files(directory, context)
    used_entries = set(used_names)
    other_paths = [path for path in other_paths if path.partition("/")[0] not in used_entries]
    audio_paths = [path for path in audio_paths if path.partition("/")[0] not in used_entries]
    urls = pa.array([(directory / path).url for path in audio_paths], pa.string())
    is_unlisted = pc.invert(pc.is_in(urls, rows["audio"].unique()))
    unlisted_paths = pa.array(audio_paths, pa.string()).filter(is_unlisted).to_pylist()
    report_ignored_files(directory, unlisted_paths, "audio files that no manifest lists", context)
    report_ignored_files(directory, other_paths, "other files", context)
    return unlisted_paths
