"""Reads Kaldi data directories: `wav.scp`, `segments` and the `utt2*` files."""

import re
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from raytrainer.data.manifests.context import MissingColumnError, ReadContext, format_names
from raytrainer.data.manifests.schema import RawManifest
from raytrainer.data.manifests.text import iter_lines, open_text
from raytrainer.errors import InputError
from raytrainer.storage import StoragePath

_NON_LABEL_FILES = ("utt2spk", "utt2dur", "utt2num_frames", "utt2num_samples", "utt2uniq")
_CHANNEL_FILE = "reco2file_and_channel"
_FIELDS = ("id", "audio", "start", "end", "channel", "speaker", "label")

type _Utterance = tuple[int, dict[str, str]]  # (row number, values by field)


class _MapEntry(NamedTuple):
    row_number: int
    value: str


def read_kaldi(directory: StoragePath, context: ReadContext) -> tuple[RawManifest, StoragePath]:
    """Return the utterances in `directory`, and the file that their row numbers refer to."""
    file_names = list(directory.list_directory())
    manifest = directory / "wav.scp"
    recordings = _read_recordings(manifest)
    if "segments" in file_names:
        manifest = directory / "segments"
        utterances = list(_read_segments(manifest, recordings))
    else:
        utterances = [
            (row_number, {"id": recording_id, "audio": path})
            for recording_id, (row_number, path) in recordings.items()
        ]
    records = [record for _, record in utterances]
    file_by_field = {"speaker": "utt2spk"} if "utt2spk" in file_names else {}
    if context.labelled:
        file_by_field["label"] = _find_label_file(
            directory, file_names, context.options.label_column
        )
    used_names = {"wav.scp", "segments", *file_by_field.values()}
    if _CHANNEL_FILE in file_names and not context.is_legacy:
        used_names.add(_CHANNEL_FILE)
        _set_channels(records, recordings, _read_map(directory / _CHANNEL_FILE))
    for field, file_name in file_by_field.items():
        context.report.add_line(directory, f"{field} from {file_name}")
    if ignored_names := [name for name in file_names if name not in used_names]:
        context.report.add_ignored(directory, format_names(ignored_names))
    for field, file_name in file_by_field.items():
        entries = _read_map(directory / file_name)
        for record in records:
            entry = entries.get(record["id"])
            record[field] = entry.value if entry else ""
    row_numbers = np.array([row_number for row_number, _ in utterances], np.int64)
    names = [name for name in _FIELDS if any(name in record for record in records)]
    table = pa.Table.from_pylist(records, pa.schema(dict.fromkeys(names, pa.string())))
    return RawManifest(table, row_numbers, has_canonical_names=True), manifest


def _set_channels(
    records: list[dict[str, str]], recordings: dict[str, _MapEntry], channels: dict[str, _MapEntry]
) -> None:
    """Apply `channels` where recordings share a file. Otherwise each file is one channel."""
    path_counts = Counter(entry.value for entry in recordings.values())
    for record in records:
        entry = channels.get(record.get("recording", record["id"]))
        if entry and path_counts[record["audio"]] > 1:
            channel = entry.value.split()[-1]
            record.setdefault("channel", {"1": "A", "2": "B"}.get(channel, channel))


def _read_recordings(file: StoragePath) -> dict[str, _MapEntry]:
    recordings = _read_map(file)
    for row_number, path in recordings.values():
        if path.endswith("|"):
            raise InputError(
                f"{file}, row {row_number} is a shell command, which raytrainer never runs. "
                "Use the audio file's path: formats and sample rates are converted automatically."
            )
    return recordings


def _read_segments(file: StoragePath, recordings: dict[str, _MapEntry]) -> Iterator[_Utterance]:
    for row_number, (utterance_id, recording_id, start, end) in _read_fields(file, 4):
        if recording_id not in recordings:
            raise InputError(f"{file}, row {row_number}: '{recording_id}' is not in wav.scp.")
        end, *channel = end.split(maxsplit=1)  # an optional fifth field, zero-based
        if re.fullmatch(r"-1(\.0*)?", end):  # the end of the recording
            end = ""
        path = recordings[recording_id].value
        record = {"id": utterance_id, "recording": recording_id, "audio": path}
        record |= {"start": start, "end": end} | ({"channel": channel[0]} if channel else {})
        yield row_number, record


def _find_label_file(
    directory: StoragePath, file_names: list[str], label_column: str | None
) -> str:
    """Return the `utt2*` file that `label_column` names, or else the only one with labels."""
    map_files = [name for name in file_names if re.fullmatch(r"utt2\w+", name)]
    if label_column:
        matches = [name for name in map_files if name in (label_column, f"utt2{label_column}")]
    else:
        matches = [name for name in map_files if name not in _NON_LABEL_FILES]
    if len(matches) != 1:
        choices = ", ".join(map_files) or "a utt2* file"
        raise MissingColumnError(
            f"{directory}: cannot determine the label file. Set data.label_column to {choices}.",
            "label_column",
        )
    return matches[0]


def _read_map(file: StoragePath) -> dict[str, _MapEntry]:
    """Read the `key value` lines of `file`."""
    entries: dict[str, _MapEntry] = {}
    for row_number, (key, value) in _read_fields(file, 2):
        if key in entries:
            raise InputError(f"{file}, row {row_number}: '{key}' appears twice.")
        entries[key] = _MapEntry(row_number, value)
    return entries


def _read_fields(file: StoragePath, field_count: int) -> Iterator[tuple[int, list[str]]]:
    """Yield (row number, fields) for each non-blank line. The last field may contain spaces."""
    with open_text(file) as text:
        for row_number, line in enumerate(iter_lines(text, file), 1):
            fields = line.strip().split(maxsplit=field_count - 1)
            if not fields:
                continue
            if len(fields) < field_count:
                raise InputError(
                    f"{file}, row {row_number}: expected {field_count} fields, got {len(fields)}."
                )
            yield row_number, fields
