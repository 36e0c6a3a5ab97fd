"""A validated corpus, stored as one Arrow table regardless of its source format."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash


class Event(NamedTuple):
    """A labelled time range, in seconds. The field names are stored keys."""

    start: float
    end: float
    label: str


@dataclass(frozen=True)
class Clip:
    """`duration` seconds of the file `audio`, from `start`. Event times are relative to `start`."""

    audio: str
    duration: float
    start: float = 0.0
    end: float | None = None  # None: the end of the file
    label: str | None = None
    events: tuple[Event, ...] = ()
    speaker: str | None = None
    id: str | None = None
    origin: str | None = None  # the manifest and row, for error messages
    data: Any = None  # in-memory audio: an encoded file's bytes, or (sample rate, samples)
    channel: int | None = None  # zero-based, as the manifest selects it
    # These three come from the file's probe.
    channels_cancel: bool = False
    portable_hash: int | None = None
    version_hash: int | None = None

    @property
    def decoded_channel(self) -> int | None:
        """The channel to read, or None for the mean of all channels."""
        return 0 if self.channels_cancel else self.channel

    @property
    def timeline(self) -> tuple[Event, ...]:
        """`events` or, if there are none, one event with `label` that spans the clip."""
        return self.events or (Event(0.0, self.duration, self.label or ""),)

    @property
    def id_fields(self) -> dict[str, Any]:
        """The fields that identify the clip in a prediction row."""
        bounds = {} if self.end is None else {"start": self.start, "end": self.end}
        channel = {} if self.channel is None else {"channel": self.channel}
        return {"path": self.audio or None, **channel, **bounds}

    def crop(self, offset: float, duration: float) -> "Clip":
        """Return `duration` seconds from `offset` in this clip, with events shifted and clamped."""
        events = tuple(
            Event(max(start - offset, 0.0), min(end - offset, duration), label)
            for start, end, label in self.events
            if end > offset and start < offset + duration
        )
        start = self.start + offset
        return replace(self, start=start, end=start + duration, duration=duration, events=events)

    def __str__(self) -> str:
        return f"{self.origin}: {self.audio}" if self.origin else self.audio

    def format_with_bounds(self) -> str:
        """Return `str(self)` with the channel and the times, if the clip has them."""
        channel = "" if self.channel is None else f", channel {self.channel}"
        bounds = "" if self.end is None else f" [{self.start:g} to {self.end:g} s]"
        return f"{self}{channel}{bounds}"


def format_origin(row: dict[str, Any]) -> str | None:
    """Return the manifest and the row number or id of `row`, or None if it has no manifest."""
    if row["row_number"] is None:
        return None
    if row["row_number"] > 0:
        return f"{row['manifest']}, row {row['row_number']}"
    return f"{row['manifest']}, entry '{row['id']}'"


def set_columns(table: pa.Table, **columns: Any) -> pa.Table:
    """Return a copy of `table` with `columns` replaced or appended."""
    return pa.table(dict(zip(table.column_names, table.columns, strict=True)) | columns)


def index_tracks(rows: pa.Table) -> tuple[pa.Array, pa.Array]:
    """Number the tracks of `rows`: their distinct pairs of `audio` and `channel`.

    Returns:
        The index of each track's first row; and each row's track index, null if it has no audio.
    """
    file_indices = pc.index_in(rows["audio"], rows["audio"].unique().drop_null())
    channels = pc.fill_null(rows["channel"].cast(pa.int64()), 2**31)
    keys = pc.add(pc.multiply(file_indices.cast(pa.int64()), 2**33), channels).combine_chunks()
    unique_keys = keys.unique().drop_null()
    return pc.index_in(unique_keys, keys), pc.index_in(keys, unique_keys)


class Corpus:
    """A table with one row per clip. It has `events` for the frame task, and otherwise `label`."""

    def __init__(self, table: pa.Table) -> None:
        self.table = table

    def __len__(self) -> int:
        return self.table.num_rows

    def __getitem__(self, index: int) -> Clip:
        return _row_to_clip(self.table.slice(index, 1).to_pylist()[0])

    def __iter__(self) -> Iterator[Clip]:
        for batch in self.table.to_batches(1024):
            yield from map(_row_to_clip, batch.to_pylist())

    def take(self, indices: Sequence[int] | np.ndarray) -> "Corpus":
        """Return a corpus of the clips at `indices`."""
        return Corpus(self.table.take(pa.array(indices, pa.int64())))

    def filter(self, mask: np.ndarray) -> "Corpus":
        """Return a corpus of the clips where `mask`, [clips], is true."""
        return self.take(np.flatnonzero(mask))

    @cached_property
    def durations(self) -> np.ndarray:
        """[clips] durations in seconds."""
        return self.table["duration"].to_numpy()

    @property
    def has_events(self) -> bool:
        return "events" in self.table.column_names

    def get_label_durations(self) -> pa.Table:
        """Return `clip_index`, `label` and `seconds` for each event or, without events, clip."""
        if self.has_events:
            event_lists = self.table["events"].combine_chunks()
            events = event_lists.flatten()
            durations = events.field("end").to_numpy() - events.field("start").to_numpy()
            columns = [event_lists.value_parent_indices(), events.field("label"), durations]
        else:
            columns = [np.arange(len(self)), self.table["label"], self.durations]
        return pa.table(columns, names=["clip_index", "label", "seconds"])

    def compute_fingerprint(self) -> str:
        """Return a hash of the audio, labels and speakers, in order. It excludes the file paths."""
        digest = xxhash.xxh3_128()
        clip_columns = self.table.select(["portable_hash", "start", "duration", "speaker"]).columns
        if self.table["channel"].null_count < len(self):  # stored runs have no channels
            clip_columns.append(self.table["channel"])
        for column in (*clip_columns, *self.get_label_durations().columns):
            if column.type == pa.string():
                unique_values = column.unique()
                digest.update(json.dumps(unique_values.to_pylist()).encode())
                column = pc.index_in(column, unique_values)
            digest.update(pc.fill_null(column, -1).to_numpy().tobytes())
        return digest.hexdigest()


def _row_to_clip(row: dict[str, Any]) -> Clip:
    return Clip(
        audio=row["audio"],
        duration=row["duration"],
        start=row["start"] or 0.0,
        end=row["end"],
        label=row.get("label"),
        events=tuple(Event(**event) for event in row.get("events", ())),
        speaker=row["speaker"],
        id=row["id"],
        origin=format_origin(row),
        data=row["data"],
        channel=row["channel"],
        channels_cancel=bool(row["channels_cancel"]),
        portable_hash=row["portable_hash"],
        version_hash=row["version_hash"],
    )
