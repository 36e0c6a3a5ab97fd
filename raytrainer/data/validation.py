"""Validates manifest rows against their audio files, and builds a corpus of the valid ones."""

from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raytrainer.data.audio.probe import ProgressCallback, probe_files
from raytrainer.data.audio.samples import ENCODER_SAMPLE_RATE, is_too_short
from raytrainer.data.corpus import Corpus, format_origin, index_tracks, set_columns
from raytrainer.data.manifests import resolve_path_variants
from raytrainer.data.timelines import group_events_by_file
from raytrainer.errors import InputError, MissingFileError, format_error_list

# Annotation tools round times, and lossy codecs change a file's length.
_END_TOLERANCE_SECONDS = 0.1
# A corpus also has `label` or `events`.
_CORPUS_COLUMNS = [
    "audio",
    "data",
    "start",
    "end",
    "duration",
    "channel",
    "speaker",
    "fold",
    "id",
    "manifest",
    "row_number",
    "samples_hash",
    "portable_hash",
    "version_hash",
    "channels_cancel",
    "is_silent",
]
_SAMPLE_INDEX_BITS = 37  # enough for 24 hours at 768 kHz


class RowError(NamedTuple):
    row_index: int  # the row's index in the table that was validated
    audio: str | None
    message: str
    is_missing: bool  # whether the audio file does not exist


def validate_rows(
    rows: pa.Table,
    labelled: bool,
    background: str | None,
    on_progress: ProgressCallback | None = None,
    is_legacy: bool = False,
) -> tuple[Corpus, list[RowError]]:
    """Return a corpus of the valid `rows`, and an error for each invalid one.

    Args:
        labelled: Whether a row without a label is invalid.
        background: If not None, rows are timed events, each channel of a file becomes one clip,
            and unannotated time has this label.
        on_progress: Receives the number of audio files probed, and their total.
        is_legacy: Accept and decode the rows as before format 3, to resume a stored run.
    """
    rows = set_columns(rows, row_index=np.arange(len(rows)))
    if is_legacy:
        rows = set_columns(rows, channel=pa.nulls(len(rows), pa.int32()))
    rows, silent_ranges = _add_probe_columns(rows, on_progress, is_legacy)
    rows = _set_error(rows, pc.is_null(rows["audio"]), "has no audio path")
    has_only_end = pc.and_(pc.is_null(rows["start"]), pc.is_valid(rows["end"]))
    rows = _set_error(rows, has_only_end, "has an end but no start")
    rows = _resolve_times(rows)
    start_samples, end_samples = _get_sample_bounds(rows, are_events=background is not None)
    if not is_legacy:
        is_empty = is_too_short(end_samples - start_samples, rows["sample_rate"].to_numpy())
        reason = f"is empty: it is shorter than one sample at {ENCODER_SAMPLE_RATE} Hz"
        rows = _set_error(rows, pa.array(is_empty), reason)
    is_silent = _find_silent_rows(rows, start_samples, end_samples, silent_ranges)
    rows = set_columns(rows, is_silent=is_silent)
    if labelled:
        rows = _set_error(rows, _find_missing_labels(rows, background is not None), "has no label")
    is_invalid = pc.is_valid(rows["error"])
    invalid_rows = rows.filter(is_invalid)
    errors = [_make_row_error(row, row["error"]) for row in invalid_rows.to_pylist()]
    if background is None:
        valid_rows = rows.filter(pc.invert(is_invalid)) if errors else rows
        return Corpus(valid_rows.select([*_CORPUS_COLUMNS, "label"])), errors
    tracks, overlap_errors = _group_events_by_track(rows, background)
    return Corpus(tracks.select([*_CORPUS_COLUMNS, "events"])), errors + overlap_errors


def make_clip_error(errors: list[RowError], no_valid_clips: bool) -> InputError:
    """Return an error that lists `errors`. `no_valid_clips` means that skipping would not help."""
    messages = list(dict.fromkeys(error.message for error in errors))
    missing_count = sum(error.is_missing for error in errors)
    lines = [format_error_list("Some clips are invalid", messages)]
    if not no_valid_clips:
        lines.append("Fix them, or set data.skip_bad=true to skip them.")
    elif missing_count > len(errors) / 2:
        lines.append(
            "Paths in a manifest are relative to its directory, or to data.root if that is set."
        )
    return (MissingFileError if missing_count else InputError)("\n".join(lines))


def _group_events_by_track(rows: pa.Table, background: str) -> tuple[pa.Table, list[RowError]]:
    """Merge the `rows` of each file and channel, and return an error for each conflict."""
    tables, errors = [], []
    for channel in rows["channel"].unique().to_pylist() or [None]:
        channel_rows = rows.filter(pc.is_in(rows["channel"], pa.array([channel], pa.int32())))
        # Drop the entire track: dropping only the invalid event would label its time as background.
        invalid_files = channel_rows["audio"].filter(pc.is_valid(channel_rows["error"])).unique()
        valid_rows = channel_rows.filter(pc.invert(pc.is_in(channel_rows["audio"], invalid_files)))
        table, overlaps = group_events_by_file(valid_rows, background)
        tables.append(table)
        errors += [_make_row_error(overlap.row, str(overlap)) for overlap in overlaps]
    if len(tables) == 1:
        return tables[0], errors
    return pa.concat_tables(tables).sort_by("track_index"), errors


def _make_row_error(row: dict[str, Any], reason: str) -> RowError:
    message = f"{row['audio'] or 'the row'} {reason}"
    if origin := format_origin(row):
        message = f"{origin}: {message}"
    return RowError(row["row_index"], row["audio"], message, bool(row.get("is_missing")))


def _set_error(rows: pa.Table, mask: pa.ChunkedArray, reason: str) -> pa.Table:
    """Set the `error` column to `reason` where `mask` is true. A row keeps its first error."""
    new_errors = pc.if_else(mask, reason, pa.scalar(None, pa.string()))
    return set_columns(rows, error=pc.coalesce(rows["error"], new_errors))


def _find_missing_labels(rows: pa.Table, are_events: bool) -> pa.ChunkedArray:
    """Return a mask of the `rows` that require a label and have none."""
    is_unlabelled = pc.is_null(rows["label"])
    if not are_events:
        return is_unlabelled
    # In a table of events, a row with neither times nor a label lists a file without events.
    has_times = pc.is_valid(rows["start"])
    is_in_event_table = pc.or_(rows["is_event"], pc.any(has_times, min_count=0))
    return pc.and_not(is_unlabelled, pc.and_not(is_in_event_table, has_times))


def _add_probe_columns(
    rows: pa.Table, on_progress: ProgressCallback | None, is_legacy: bool
) -> tuple[pa.Table, pa.ChunkedArray]:
    """Add `track_index` and each row's probe as columns, and correct Windows and macOS paths.

    Returns the new rows, and the `silent_ranges` of each track, which are too large for each row.
    """
    first_row_indices, track_indices = index_tracks(rows)
    tracks = rows.select(["audio", "channel", "data"]).take(first_row_indices)
    probes = probe_files(tracks, on_progress, is_legacy)
    is_missing = probes["is_missing"].combine_chunks()
    if pc.any(is_missing).as_py():
        paths = tracks["audio"].combine_chunks()
        missing_paths = paths.filter(is_missing)
        resolved_paths = pa.array(resolve_path_variants(missing_paths.to_pylist()))
        if not resolved_paths.equals(missing_paths):
            paths = pc.replace_with_mask(paths, is_missing, resolved_paths)
            probes = probe_files(set_columns(tracks, audio=paths), on_progress, is_legacy)
            rows = set_columns(rows, audio=pc.take(paths, track_indices))
    row_probes = probes.drop_columns("silent_ranges").take(track_indices)
    columns = dict(zip(row_probes.column_names, row_probes.columns, strict=True))
    return set_columns(rows, track_index=track_indices, **columns), probes["silent_ranges"]


def _get_sample_bounds(rows: pa.Table, are_events: bool) -> tuple[np.ndarray, np.ndarray]:
    """Return the [rows] start and end sample of each row's clip, or NaN if its file is invalid."""
    sample_rate = rows["sample_rate"].to_numpy()
    if are_events:  # the clip is the entire file
        return np.zeros(len(rows)), np.round(rows["file_duration"].to_numpy() * sample_rate)
    start = pc.fill_null(rows["start"], 0.0).to_numpy()
    end = pc.coalesce(rows["end"], rows["file_duration"]).to_numpy()
    return np.round(start * sample_rate), np.round(end * sample_rate)


def _find_silent_rows(
    rows: pa.Table,
    start_samples: np.ndarray,
    end_samples: np.ndarray,
    silent_ranges: pa.ChunkedArray,
) -> np.ndarray:
    """Return a mask of the valid `rows` that lie within one of their track's `silent_ranges`."""
    is_silent = np.zeros(len(rows), bool)
    byte_counts = pc.binary_length(silent_ranges).to_numpy()
    if not byte_counts.any():
        return is_silent
    # Put all tracks on one axis, so that one binary search serves all rows.
    track_offsets = np.arange(len(silent_ranges)) << _SAMPLE_INDEX_BITS
    ranges = np.frombuffer(b"".join(silent_ranges.to_pylist()), np.int64).reshape(-1, 2)
    ranges = ranges + np.repeat(track_offsets, byte_counts // ranges[0].nbytes)[:, None]
    is_valid = pc.is_null(rows["error"]).to_numpy()
    row_offsets = track_offsets[rows["track_index"].filter(is_valid).to_numpy()]
    starts = row_offsets + start_samples[is_valid].astype(np.int64)
    ends = row_offsets + end_samples[is_valid].astype(np.int64)
    range_indices = np.searchsorted(ranges[:, 0], starts, side="right") - 1
    is_silent[is_valid] = (range_indices >= 0) & (ends <= ranges[range_indices, 1])
    return is_silent


def _resolve_times(rows: pa.Table) -> pa.Table:
    """Convert `start` and `end` to seconds, check them against the file, and set `duration`."""
    # Nulls become NaN in NumPy.
    file_duration = rows["file_duration"].to_numpy()
    in_samples = rows["in_samples"].to_numpy()
    units_per_second = np.where(in_samples, rows["sample_rate"].to_numpy(), 1)
    raw_start = rows["start"].to_numpy() / units_per_second
    raw_end = rows["end"].to_numpy() / units_per_second
    has_no_times = np.isnan(raw_start) & np.isnan(raw_end)
    # SpeechBrain, which counts in samples, reads the entire file if start equals stop.
    is_entire_file = has_no_times | ((raw_start == raw_end) & in_samples)
    start = np.where(is_entire_file, 0, np.nan_to_num(raw_start))
    end = np.where(is_entire_file | np.isnan(raw_end), file_duration, raw_end)
    max_end = file_duration + _END_TOLERANCE_SECONDS
    is_out_of_range = (start < 0) | (start >= file_duration) | (end > max_end)
    errors = np.full(len(rows), None)
    for index in np.flatnonzero(is_out_of_range | (end <= start)):
        times = f"{start[index]:g} to {end[index]:g} s"
        if is_out_of_range[index]:
            errors[index] = f"is {file_duration[index]:g} s long, so {times} is out of range"
        else:
            errors[index] = f"has an end that is not after its start: {times}"
    end = np.minimum(end, file_duration)
    return set_columns(
        rows,
        start=pa.array(start, mask=is_entire_file),
        end=pa.array(end, mask=is_entire_file),
        duration=end - start,
        error=pc.coalesce(rows["error"], pa.array(errors, pa.string())),
    )
