"""Reads RTTM files. Each `SPEAKER` line is an event, whose speaker name is the label."""

import posixpath
import re
from collections import Counter

import numpy as np
import pyarrow as pa

from raytrainer.data.manifests.context import ReadContext, format_names
from raytrainer.data.manifests.directory import list_audio_files
from raytrainer.data.manifests.paths import get_audio_root
from raytrainer.data.manifests.schema import RawManifest
from raytrainer.data.manifests.text import iter_lines, open_text
from raytrainer.errors import InputError
from raytrainer.storage import StoragePath

_MIN_FIELD_COUNT = 8
_MAX_FIELD_COUNT = 10
_TRAILING_FIELD_PATTERN = re.compile(r"<?n/?a>?|[\d.e+-]+", re.IGNORECASE)


def read_rttm(manifest: StoragePath, context: ReadContext) -> RawManifest:
    """Read `manifest`, and look up its file ids under `data.root` or else its directory."""
    root = get_audio_root(manifest, context.options.root, is_common_voice=False)
    paths_by_file_id = _index_audio_files(root, context)
    row_numbers, records, channels = [], [], []
    ignored_types: Counter[str] = Counter()
    with open_text(manifest) as file:
        for row_number, line in enumerate(iter_lines(file, manifest), 1):
            fields = line.split()
            if not fields or fields[0].upper() != "SPEAKER":
                ignored_types.update(fields[:1])
                continue
            _check_fields(fields, f"{manifest}, row {row_number}", context)
            _, file_id, channel, start, duration, _, _, label = fields[:_MIN_FIELD_COUNT]
            paths = paths_by_file_id.get(file_id, [f"{file_id}.wav"])
            if len(paths) > 1:
                raise InputError(
                    f"{manifest}, row {row_number}: '{file_id}' matches both {paths[0]} and "
                    f"{paths[1]}. Set data.root to the directory that contains the correct file."
                )
            row_numbers.append(row_number)
            channels.append(channel)
            records.append(
                {"audio": paths[0], "start": start, "duration": duration, "label": label}
            )
    if ignored_types:
        description = f"{ignored_types.total():,} lines of type {format_names(ignored_types)}"
        context.report.add_ignored(manifest, description)
    table = pa.Table.from_pylist(records)
    # Tools write 1 or 0 for the entire recording, so only other values select channels.
    if not set(channels) <= {"0", "1", "<NA>", "NA"}:
        first = 0 if "0" in channels else 1
        indices = [
            str(int(text) - first) if re.fullmatch("[0-9]{1,2}", text) else text
            for text in channels
        ]
        table = table.append_column("channel", [indices])
    row_number_array = np.array(row_numbers, np.int64)
    return RawManifest(table, row_number_array, is_event=True, has_canonical_names=True)


def _check_fields(fields: list[str], origin: str, context: ReadContext) -> None:
    if len(fields) < _MIN_FIELD_COUNT:
        raise InputError(
            f"{origin}: expected at least {_MIN_FIELD_COUNT} fields, got {len(fields)}."
        )
    has_extra_words = len(fields) > _MAX_FIELD_COUNT or not all(
        map(_TRAILING_FIELD_PATTERN.fullmatch, fields[_MIN_FIELD_COUNT:])
    )
    if has_extra_words and not context.is_legacy:
        raise InputError(
            f"{origin} has unexpected fields after '{fields[_MIN_FIELD_COUNT - 1]}'. RTTM fields "
            "cannot contain spaces: write underscores in labels and file ids."
        )


def _index_audio_files(root: StoragePath, context: ReadContext) -> dict[str, list[str]]:
    """Index the audio files under `root` by name and relative path, with and without the suffix."""
    paths_by_file_id: dict[str, list[str]] = {}
    for path in list_audio_files(root, context):
        name = posixpath.basename(path)
        for file_id in {name, posixpath.splitext(name)[0], path, posixpath.splitext(path)[0]}:
            paths_by_file_id.setdefault(file_id, []).append(path)
    if context.is_legacy:
        return paths_by_file_id
    # A file id has underscores for whitespace. An exact match takes precedence.
    escaped_ids = {
        re.sub(r"\s", "_", file_id): paths for file_id, paths in paths_by_file_id.items()
    }
    return escaped_ids | paths_by_file_id
