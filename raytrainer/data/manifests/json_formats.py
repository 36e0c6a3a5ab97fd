"""Reads JSON and JSON Lines manifests."""

import contextlib
import itertools
import json
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any, TextIO

import numpy as np
import pyarrow as pa

from raytrainer.config import ReadingConfig
from raytrainer.data.manifests.columns import find_columns, normalize_column_name
from raytrainer.data.manifests.context import ReadContext
from raytrainer.data.manifests.directory import has_audio_suffix
from raytrainer.data.manifests.label_studio import convert_label_studio_task
from raytrainer.data.manifests.schema import RawManifest
from raytrainer.data.manifests.split_names import is_split_like
from raytrainer.data.manifests.text import (
    MAX_COLUMNS,
    MAX_LINE_LENGTH,
    ROWS_PER_BATCH,
    iter_lines,
    open_text,
)
from raytrainer.data.manifests.times import RANGE_WORDS
from raytrainer.data.manifests.values import split_words
from raytrainer.errors import InputError
from raytrainer.storage import StoragePath

_EVENT_LIST_KEYS = ("emotion", "events")
_MAX_NESTED_MEMBERS = 50
_MAX_DOCUMENT_BYTES = 2**30  # it is parsed in memory, unlike JSON Lines

type _JsonObject = dict[str, Any]


def read_json(manifest: StoragePath, context: ReadContext) -> RawManifest:
    """Read `manifest`: an object keyed by id, a list, or JSON Lines, regardless of its suffix."""
    raw = RawManifest(pa.table({}), row_numbers=None)
    tables, row_number_arrays = [], [np.zeros(0, np.int64)]
    with open_text(manifest) as file:
        numbered_records = _read_records(file, raw, manifest, context)
        for batch in itertools.batched(numbered_records, ROWS_PER_BATCH):
            row_numbers, records = zip(*batch, strict=True)
            keys = dict.fromkeys(itertools.chain.from_iterable(records))
            if len(keys) > MAX_COLUMNS:
                raise InputError(f"{manifest} has more than {MAX_COLUMNS:,} distinct keys.")
            label_keys = (
                [] if context.is_legacy else find_columns("label", list(keys), context.options)
            )
            columns = {key: _build_column(records, key, key in label_keys) for key in keys}
            tables.append(pa.table(columns))
            row_number_arrays.append(np.array(row_numbers))
    if tables:
        raw.table = pa.concat_tables(tables, promote_options="default")
    raw.row_numbers = np.concatenate(row_number_arrays)
    return raw


def _read_records(
    file: TextIO, raw: RawManifest, manifest: StoragePath, context: ReadContext
) -> Iterator[tuple[int, _JsonObject]]:
    """Yield (row number, flat record) for each clip or event. Sets the flags of `raw`."""
    is_legacy, unannotated_count = context.is_legacy, 0
    for row_number, entry in _read_entries(file, manifest, context.options):
        if set(map(type, entry.values())) == {str} and "annotation_id" not in entry:
            yield row_number, entry  # the common case
            continue
        annotations = [entry] if is_legacy else convert_label_studio_task(entry)
        if not annotations and not context.labelled:
            annotations = [entry["data"]]
        unannotated_count += not annotations
        for annotation in annotations:
            for record in _flatten_entry(annotation, raw, context):
                yield row_number, record if is_legacy else _flatten_objects(record)
    if unannotated_count:
        context.report.add_ignored(manifest, f"{unannotated_count:,} tasks without annotations")


def _read_entries(
    file: TextIO, manifest: StoragePath, options: ReadingConfig
) -> Iterator[tuple[int, _JsonObject]]:
    """Yield (row number, entry) for each clip. Entries that are keyed by id have row number 0."""
    # Numbers keep their source text, because they may be labels.
    decoder = json.JSONDecoder(
        parse_int=str,
        parse_float=str,
        parse_constant=lambda constant: None if constant == "NaN" else constant,
        object_pairs_hook=partial(_build_object, manifest),
    )

    def parse_json(text: str, first_line_number: int) -> Any:
        try:
            return decoder.decode(text)
        except json.JSONDecodeError as error:
            line_number = first_line_number + error.lineno - 1
            raise InputError(
                f"{manifest}, line {line_number} is not valid JSON: {error.msg}."
            ) from None
        except RecursionError:
            raise InputError(f"{manifest} is nested too deeply.") from None

    def require_object(entry: Any, location: str) -> _JsonObject:
        if not isinstance(entry, dict):
            raise InputError(f"{manifest}, {location} must be an object that describes a clip.")
        return entry

    if _is_json_lines(file):
        for row_number, line in enumerate(iter_lines(file, manifest), 1):
            try:  # the common case, without the overhead of `parse_json`
                entry, end = decoder.raw_decode(line)
                is_complete = type(entry) is dict and not line[end:].strip()
            except (json.JSONDecodeError, RecursionError):
                is_complete = False
            if is_complete:
                yield row_number, entry
            elif line.strip():
                yield row_number, require_object(parse_json(line, row_number), f"row {row_number}")
        return
    if (file_stat := manifest.stat()) and file_stat.size > _MAX_DOCUMENT_BYTES:
        raise InputError(
            f"{manifest} is larger than 1 GiB, the limit for one JSON document. "
            "Write it as JSON Lines, with one clip per line."
        )
    entries = _unwrap_document(parse_json(file.read() or "[]", 1), options)
    if isinstance(entries, dict) and not options.is_legacy:
        entries = _expand_groups(entries, options)
    if isinstance(entries, dict):
        for key in list(entries):  # entries are popped to free their memory early
            yield 0, {"id": key} | require_object(entries.pop(key), f"entry '{key}'")
    else:
        for row_number, entry in enumerate(entries, 1):
            yield row_number, require_object(entry, f"row {row_number}")


def _build_object(manifest: StoragePath, pairs: list[tuple[str, Any]]) -> _JsonObject:
    """Return `pairs` as a dict, or raise `InputError` for a duplicate key."""
    json_object = dict(pairs)
    if len(json_object) < len(pairs):
        seen_keys = set()
        for key, _ in pairs:
            if key in seen_keys:
                raise InputError(f"{manifest}: the key '{key}' appears twice in one object.")
            seen_keys.add(key)
    return json_object


def _is_json_lines(file: TextIO) -> bool:
    """Inspect the first two non-blank lines of `file`, and rewind it."""
    stripped_lines = map(str.strip, iter(partial(file.readline, MAX_LINE_LENGTH), ""))
    lines = list(itertools.islice(filter(None, stripped_lines), 2))
    file.seek(0)
    if len(lines) < 2:
        return False
    return lines[0].startswith("{") and lines[0].endswith("}") and lines[1].startswith("{")


def _unwrap_document(document: Any, options: ReadingConfig) -> _JsonObject | list[Any]:
    """Return the entries in the top-level value `document`, as a list or keyed by id."""
    if isinstance(document, list):
        return document
    if not isinstance(document, dict):
        return [document]
    if all(isinstance(value, dict) for value in document.values()):
        return document
    if find_columns("audio", list(document), options):
        return [document]  # a single entry
    lists = [value for value in document.values() if isinstance(value, list)]
    return lists[0] if len(lists) == 1 else document  # as in {"version": 1, "data": [...]}


def _expand_groups(document: _JsonObject, options: ReadingConfig) -> _JsonObject | list[Any]:
    """Return the entries of `{path: label}`, `{split: entries}` or `{column: {index: value}}`.

    Any other `document` is returned unchanged.
    """
    names = find_columns("audio", list(document), options) if len(document) <= MAX_COLUMNS else []
    if names and all(
        isinstance(column, dict)
        and column.keys() == document[names[0]].keys()
        and all(map(str.isdigit, column))
        for column in (document[names[0]], *document.values())
    ):
        return [{name: document[name][index] for name in document} for index in document[names[0]]]
    if all(isinstance(label, str) and has_audio_suffix(path) for path, label in document.items()):
        return [{"path": path, "label": label} for path, label in document.items()]
    if not all(
        is_split_like(name, options)
        and isinstance(group, list | dict)
        and all(isinstance(entry, dict) for entry in _get_values(group))
        for name, group in document.items()
    ):
        return document
    return [
        entry | {"split": name} for name, group in document.items() for entry in _get_values(group)
    ]


def _get_values(group: _JsonObject | list[Any]) -> Iterable[Any]:
    return group.values() if isinstance(group, dict) else group


def _is_timed_event(value: Any, options: ReadingConfig) -> bool:
    return isinstance(value, dict) and all(
        find_columns(field, list(value), options) for field in ("start", "label")
    )


def _flatten_entry(entry: _JsonObject, raw: RawManifest, context: ReadContext) -> list[_JsonObject]:
    """Return one record for `entry`, or one for each of its events. Sets the flags of `raw`."""
    is_legacy = context.is_legacy
    for key, value in entry.items():
        if isinstance(value, dict) and "file" in value:  # SpeechBrain's {file, start, stop}
            raw.in_samples = True
            bounds = {name: value.get(name) for name in ("start", "stop")}
            return _flatten_entry(entry | bounds | {key: value["file"]}, raw, context)
        # A frame model's predictions have `segments`, and no label of their own.
        is_prediction = (
            key == "segments" and "path" in entry and not (is_legacy or "label" in entry)
        )
        if isinstance(value, list) and (
            is_prediction
            or normalize_column_name(key) in _EVENT_LIST_KEYS
            or (
                context.has_events
                and not is_legacy
                and any(_is_timed_event(event, context.options) for event in value[:1])
            )
        ):
            if not all(isinstance(event, dict) for event in value):
                continue
            raw.is_event = raw.is_label_optional = True
            clip_fields = {
                name: field_value
                for name, field_value in entry.items()
                if name != key and normalize_column_name(name) != "duration"
            }
            return [clip_fields | event for event in value] or [clip_fields]
    return [entry]


def _flatten_objects(record: _JsonObject) -> _JsonObject:
    """Add the members of nested objects as `key.member`, so that their content is inspected."""
    for key, value in list(record.items()):
        if isinstance(value, dict) and key != "scores":
            members = dict(value)
            if isinstance(value.get("path"), str):  # Hugging Face's audio
                record[key] = members.pop("path")
            if len(members) <= _MAX_NESTED_MEMBERS:
                record |= {f"{key}.{member}": item for member, item in members.items()}
        elif isinstance(value, list) and len(value) == 2 and set(split_words(key)) & RANGE_WORDS:
            record[key] = f"[{value[0]}, {value[1]}]"
    return record


def _build_column(records: Iterable[_JsonObject], key: str, is_label: bool) -> pa.Array:
    """Return the value of `key` in each of `records` as a string.

    Lists and objects become null or, if `is_label`, JSON text that label validation reports.
    """

    def format_non_string(value: Any) -> str | None:
        is_serialized = isinstance(value, bool) or (is_label and value)
        return json.dumps(value) if is_serialized else None

    values = [record.get(key) for record in records]
    with contextlib.suppress(pa.ArrowTypeError):
        return pa.array(values, pa.string())  # the common case
    strings = [value if type(value) is str else format_non_string(value) for value in values]
    return pa.array(strings, pa.string())
