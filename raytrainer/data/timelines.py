"""Groups rows of timed events by audio file, into timelines that cover each file without gaps."""

import itertools
from collections.abc import Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from raytrainer.data.corpus import format_origin, set_columns

_OVERLAP_TOLERANCE_SECONDS = 0.0101  # annotation tools round times
_MAX_IGNORED_GAP_SECONDS = 1e-6
_EVENTS_TYPE = pa.list_(
    pa.struct({"start": pa.float64(), "end": pa.float64(), "label": pa.string()})
)
_TIMELINE_COLUMNS = ["audio", "start", "end", "label", "file_duration"]
_ERROR_COLUMNS = ["manifest", "row_number", "id", "row_index"]


class EventOverlapError(Exception):
    """The event in `row` overlaps an earlier event that has a different label."""

    def __init__(self, row: dict[str, Any], message: str) -> None:
        super().__init__(message)
        self.row = row


def group_events_by_file(
    rows: pa.Table, background: str
) -> tuple[pa.Table, list[EventOverlapError]]:
    """Merge the validated `rows` of each audio file into one row with an `events` column.

    Time that no row covers is labelled `background`. Files with conflicting events are omitted
    from the table, and have one error each in the returned list.
    """
    file_indices = pc.index_in(rows["audio"], rows["audio"].unique())
    rows = set_columns(rows, file_index=file_indices)
    rows = rows.sort_by([("file_index", "ascending"), ("start", "ascending")])
    batches = rows.select([*_TIMELINE_COLUMNS, *_ERROR_COLUMNS]).to_batches(4096)
    records = (record for batch in batches for record in batch.to_pylist())
    first_row_indices, timelines, errors = [], [], []
    row_index = 0
    for _, group in itertools.groupby(records, key=lambda record: record["audio"]):
        file_rows = list(group)
        try:
            timelines.append(_build_timeline(file_rows, background))
            first_row_indices.append(row_index)
        except EventOverlapError as error:
            errors.append(error.with_traceback(None))  # the traceback would retain the file's rows
        row_index += len(file_rows)
    files = rows.take(pa.array(first_row_indices, pa.int64()))
    nulls = pa.nulls(len(files), pa.float64())
    events = pa.array(timelines, _EVENTS_TYPE)
    files = set_columns(files, start=nulls, end=nulls, duration=files["file_duration"])
    return set_columns(files, events=events), errors


def _build_timeline(
    rows: Sequence[dict[str, Any]], background: str
) -> list[tuple[float, float, str]]:
    """Return contiguous (start, end, label) events from 0 to the end of the file of `rows`."""
    events: list[tuple[float, float, str]] = []
    file_duration = rows[0]["file_duration"]
    timeline_end = 0.0
    last_ending_row = rows[0]

    def extend_timeline(end: float, label: str) -> None:
        """Cover the time up to `end`, merging with the last event if it has the same `label`."""
        nonlocal timeline_end
        if end > timeline_end:
            start = events.pop()[0] if events and events[-1][2] == label else timeline_end
            events.append((start, end, label))
            timeline_end = end

    for row in sorted(rows, key=lambda row: row["start"] or 0):
        label, previous_label = row["label"], last_ending_row["label"]
        if label is None:
            continue
        start, end = row["start"] or 0.0, row["end"] or file_duration
        if start < timeline_end - _OVERLAP_TOLERANCE_SECONDS and label != previous_label:
            raise EventOverlapError(
                row,
                f"is both '{label}' and '{previous_label}' at {start:g} s "
                f"(see {format_origin(last_ending_row)})",
            )
        if start - timeline_end > _MAX_IGNORED_GAP_SECONDS:
            extend_timeline(start, background)
        if end > timeline_end:
            last_ending_row = row
        extend_timeline(end, label)
    has_trailing_gap = file_duration - timeline_end > _MAX_IGNORED_GAP_SECONDS
    extend_timeline(file_duration, background if has_trailing_gap else events[-1][2])
    return events
