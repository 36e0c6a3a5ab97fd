"""Inspects the columns that no field uses, and stops if ignoring one could change the result."""

import itertools
import re
from collections.abc import Iterator
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from raytrainer.config import OFF
from raytrainer.data.manifests.channels import has_channel_values, is_channel_name
from raytrainer.data.manifests.columns import (
    RECOGNIZED_NAMES,
    SPEAKER_WORDS,
    normalize_column_name,
)
from raytrainer.data.manifests.context import ReadContext
from raytrainer.data.manifests.times import RANGE_WORDS, parse_times
from raytrainer.data.manifests.values import (
    SAMPLE_ROW_COUNT,
    cast_to_text,
    has_repeats,
    split_words,
)
from raytrainer.errors import InputError
from raytrainer.storage import StoragePath

_MAX_TIME_CANDIDATES = 30
_MIN_ORDERED_FRACTION = 0.9  # of the rows of a time pair; annotations have errors
_START_WORDS = {
    *("start", "starts", "begin", "beg", "onset", "from", "anfang", "beginn", "von", "startzeit"),
    *("debut", "début", "inicio", "início", "inizio", "начало", "开始", "开始时间", "開始"),
}
_END_WORDS = {
    *("end", "ends", "stop", "offset", "to", "until", "finish", "ende", "bis", "endzeit"),
    *("fin", "fim", "fine", "einde", "конец", "结束", "结束时间", "終了"),
}
# The names of a start and an end column, joined by a space, that suggest times only as a pair.
_TIME_PAIR_PATTERN = re.compile(
    r"(t|time)_?\d (t|time)_?\d|(\w+_)?in(_\w+)? (\w+_)?out(_\w+)?|t_?[sb] t_?e|s e|[sb]t et"
    r"|[sb]_?time e_?time"
)
_TIME_PATTERN = r"(\d+:)*\d+(?:\.\d+)?"
_RANGE_PATTERN = re.compile(  # `0.5-1.5`, `[0.5, 1.5]`
    rf"[\[(]?(?P<start>{_TIME_PATTERN}) ?(-|\u2013|-->|,|to) ?(?P<end>{_TIME_PATTERN})[\])]?"
)
_LENGTH_WORDS = {"len", "length", "dur", "duration"}
# Words in the names of columns that describe a clip or a speaker, and so are not times or ids.
_ATTRIBUTE_WORDS = {
    *("age", "gender", "sex", "accent", "dialect", "language", "country", "height", "weight"),
    *("votes", "score", "rating", "confidence", "valence", "arousal", "dominance", "snr"),
    *("count", "n", "size", "rate", "sr", "channels", "year", "date", "fold", "level"),
    *("type", "role", "group", "status", "diagnosis", "text", "transcript", "comment", "notes"),
}
_RATER_WORDS = {"rater", "annotator", "worker", "judge", "labeler", "labeller", "listener", "coder"}
_NON_TIME_WORDS = {*_ATTRIBUTE_WORDS, *_RATER_WORDS, "id", "unnamed", "session", "take"}
_PERSON_WORDS = {
    *SPEAKER_WORDS.split("|"),
    *("user", "person", "pid", "child", "caller", "informant", "reader", "singer", "narrator"),
    *("interviewee", "student", "volunteer", "contributor", "sprecher", "proband", "spreker"),
    *("locuteur", "locutor", "hablante", "falante", "parlante", "диктор", "说话人", "話者", "화자"),
}
_PERSON_NAMES = {"voice", "voice_id", "voice_name", "sub_id"}  # their words alone are too common
_LABEL_WORDS = {"label", "class", "target", "emotion", "emo", "sentiment"}

type _Samples = dict[str, pa.ChunkedArray]  # text from evenly spaced rows, by column name


def inspect_ignored_columns(
    table: pa.Table,
    name_by_field: dict[str, str],
    columns: dict[str, Any],
    manifest: StoragePath,
    context: ReadContext,
) -> None:
    """Raise `InputError` if an unused column of `table` seems to have a role.

    `columns` has the text of the used columns, by field. Columns of split names are not ignored:
    `match_columns` finds them.
    """
    indices = pa.array(range(0, len(table), max(len(table) // SAMPLE_ROW_COUNT, 1)))
    samples = {}
    for name, column in zip(table.column_names, table.columns, strict=True):
        if name and name not in name_by_field.values() and not pa.types.is_nested(column.type):
            text = cast_to_text(column.take(indices))
            if text is not None and text.null_count < len(text):
                samples[name] = text
    if not samples:
        return
    options, audio = context.options, columns["audio"]
    checks = []
    if "start" not in columns and options.start_column != OFF:
        if "end" in columns:
            checks.append(
                _check_for_start(samples, columns["end"].take(indices), name_by_field["end"])
            )
        checks.append(_check_for_time_pair(samples, columns, context.has_events))
        checks.append(_check_for_time_range(samples))
    if "start" in columns and "end" not in columns and options.end_column != OFF:
        # `duration` gives the end, unless it is the duration of the file that the rows divide.
        needs_end = "duration" not in columns or context.has_events or has_repeats(audio)
        start = columns["start"].take(indices)
        checks.append(_check_for_end(samples, start, name_by_field, needs_end))
    if "channel" not in columns and options.channel_column != OFF:
        checks.append(_check_for_channel(samples, audio))
    if context.labelled and "speaker" not in columns and options.speaker_column != OFF:
        checks.append(_check_for_speaker(samples))
    if "label" in columns and not options.label_column:
        checks.append(_check_for_label(samples, columns["label"], name_by_field["label"]))
    if message := next(itertools.chain(*checks), None):
        raise InputError(f"{manifest}: {message}")


def find_rater_column(column_names: list[str]) -> str | None:
    return next((name for name in column_names if _RATER_WORDS & set(split_words(name))), None)


def _parse_time_candidates(samples: _Samples) -> _Samples:
    """Return the columns that have only non-negative numbers or clock times, parsed."""
    candidates: _Samples = {}
    for name, text in samples.items():
        if len(candidates) < _MAX_TIME_CANDIDATES and not _NON_TIME_WORDS & set(split_words(name)):
            times = parse_times(text, "seconds")
            if times.null_count == text.null_count and pc.min(times).as_py() >= 0:
                candidates[name] = times
    return candidates


def _is_ordered(start: pa.ChunkedArray, end: pa.ChunkedArray) -> bool:
    return (pc.mean(pc.greater(end, start)).as_py() or 0) >= _MIN_ORDERED_FRACTION


def _is_time_pair(start: str, end: str, samples: _Samples) -> bool:
    """Return whether the names or the notation of the columns `start` and `end` suggest times."""
    return bool(
        (set(split_words(start)) & _START_WORDS and set(split_words(end)) & _END_WORDS)
        or _TIME_PAIR_PATTERN.fullmatch(" ".join(map(normalize_column_name, (start, end))))
        or all(pc.all(pc.match_substring(samples[name], ":")).as_py() for name in (start, end))
    )


def _check_for_time_pair(
    samples: _Samples, columns: dict[str, Any], has_events: bool
) -> Iterator[str]:
    times = _parse_time_candidates(samples)
    words = {name: set(split_words(name)) for name in times}
    pairs = [
        (start, end)
        for start, end in itertools.permutations(times, 2)
        if _is_ordered(times[start], times[end]) and not words[start] & _LENGTH_WORDS
    ]
    named_pairs = [(a, b) for a, b in pairs if _is_time_pair(a, b, samples)]
    named_starts = [
        name for name in times if words[name] & _START_WORDS or name.endswith(".offset")
    ]
    needs_times = bool(pairs or named_starts) and (has_events or has_repeats(columns["audio"]))
    has_duration = "duration" in columns or any(words[name] & _LENGTH_WORDS for name in times)
    for start, end in named_pairs or (pairs if needs_times else []):
        yield (
            f"the columns '{start}' and '{end}' look like start and end times. To use them, set "
            f"'data.start_column={start}' and 'data.end_column={end}', and data.time_unit if they "
            "are not in seconds. To read entire files, set data.start_column=off."
        )
    for start in named_starts if needs_times or has_duration else []:
        yield (
            f"the column '{start}' looks like a start time. To use it, set "
            f"'data.start_column={start}'. To read entire files, set data.start_column=off."
        )


def _check_for_time_range(samples: _Samples) -> Iterator[str]:
    for name, text in samples.items():
        words, values = set(split_words(name)), text.drop_null().to_pylist()
        if words & _NON_TIME_WORDS or not all(map(_RANGE_PATTERN.fullmatch, values)):
            continue
        if words & RANGE_WORDS or all(re.search(r"[.:].*[.:]", value) for value in values):
            yield (
                f"the column '{name}' has time ranges, such as '{values[0]}'. To use them, divide "
                "it into `start` and `end` columns. To read entire files, set "
                "data.start_column=off."
            )


def _check_for_start(samples: _Samples, end_text: pa.ChunkedArray, end_name: str) -> Iterator[str]:
    end = parse_times(end_text, "seconds")
    for name, times in _parse_time_candidates(samples).items():
        if _is_ordered(times, end):
            yield (
                f"'{end_name}' is the end time, and the column '{name}' is not recognized. If it "
                f"is the start time, set 'data.start_column={name}'. To read entire files, set "
                "data.start_column=off."
            )


def _check_for_end(
    samples: _Samples, start_text: pa.ChunkedArray, name_by_field: dict[str, str], needs_end: bool
) -> Iterator[str]:
    """Unless `needs_end`, report only a column whose name also suggests an end."""
    start = parse_times(start_text, "seconds")
    for name, times in _parse_time_candidates(samples).items():
        words = set(split_words(name))
        if words & _LENGTH_WORDS:
            if "duration" in name_by_field:
                continue
            hint = "If it is the clip's duration, rename it to 'duration'"
        elif (needs_end or words & _END_WORDS) and _is_ordered(start, times):
            hint = f"If it is the end time, set 'data.end_column={name}'"
        else:
            continue
        yield (
            f"'{name_by_field['start']}' is the start time, and the column '{name}' is not "
            f"recognized. {hint}. Otherwise set data.end_column=off."
        )


def _check_for_channel(samples: _Samples, audio: pa.ChunkedArray) -> Iterator[str]:
    for name, text in samples.items():
        words, values = set(split_words(name)), text.unique().drop_null().to_pylist()
        if len(values) < 2 or words & _NON_TIME_WORDS - {"id"} or not has_channel_values(text):
            continue
        has_names = all(map(is_channel_name, values))
        if (
            words & {"channel", "chan", "kanal", "canal", "canale", "声道"}
            or ((has_names or words & {"side", "track", "mic"}) and has_repeats(audio))
            or (has_names and words & {"side", "track", "mic"})
        ):
            yield (
                f"the column '{name}' looks like an audio channel. To read that channel, set "
                f"'data.channel_column={name}'. To mix all channels, set data.channel_column=off."
            )


def _is_flag(values: list[str]) -> bool:
    return set(map(str.lower, values)) <= {"yes", "no", "true", "false"}


def _check_for_speaker(samples: _Samples) -> Iterator[str]:
    id_pattern = re.compile(rf"({SPEAKER_WORDS}|p)[_\- ]?\d+", re.IGNORECASE)
    for name, text in samples.items():
        words, values = set(split_words(name)), text.unique().drop_null().to_pylist()
        if len(values) < 2 or not has_repeats(text) or words & {*_ATTRIBUTE_WORDS, *_RATER_WORDS}:
            continue
        has_person_name = normalize_column_name(name) in _PERSON_NAMES or (
            words & _PERSON_WORDS and not words & {"is", "has", "num"} and not _is_flag(values)
        )
        if has_person_name or all(map(id_pattern.fullmatch, values)):
            yield (
                f"the column '{name}' looks like the speaker. To keep each speaker in one split, "
                f"set 'data.speaker_column={name}'. Otherwise set data.speaker_column=off."
            )


def _check_for_label(samples: _Samples, labels: pa.ChunkedArray, label_name: str) -> Iterator[str]:
    """Report the alternatives to a language column, which is often metadata."""
    if normalize_column_name(label_name) not in ("language", "lang"):
        return
    is_constant = pc.count_distinct(labels).as_py() == 1
    for name, text in samples.items():
        if normalize_column_name(name) in RECOGNIZED_NAMES or len(text.unique()) < 2:
            continue
        if _LABEL_WORDS & set(split_words(name)) or (is_constant and has_repeats(text)):
            yield (
                f"the label could be the column '{label_name}' or '{name}'. "
                "Set data.label_column to the correct one."
            )
