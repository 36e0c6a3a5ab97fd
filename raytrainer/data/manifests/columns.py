"""Matches a manifest's columns to the fields of `ROW_SCHEMA`, by option, name or content."""

import re
from collections.abc import Sequence

import pyarrow as pa

from raytrainer.config import OFF, ReadingConfig
from raytrainer.data.manifests.channels import has_channel_values
from raytrainer.data.manifests.context import MissingColumnError, ReadContext, format_names
from raytrainer.data.manifests.schema import RawManifest
from raytrainer.data.manifests.split_columns import find_split_columns
from raytrainer.data.manifests.split_names import reads_splits
from raytrainer.data.manifests.times import UNIT_BY_WORD
from raytrainer.data.manifests.values import is_boolean, split_words
from raytrainer.errors import InputError
from raytrainer.storage import StoragePath

DIRECTORY_COLUMN = "directory"  # as data.label_column, it confirms that directories are classes
SPEAKER_WORDS = "speaker|spk|spkr|talker|actor|subject|subj|patient|participant"
# For each field, groups of space-separated column names in descending priority. Two matches in
# one group are ambiguous. Stored runs depend on these: add new names to `_NAME_PATTERNS`.
_COLUMN_ALIASES = {
    "audio": [
        "path audio wav audio_filepath audio_path audio_file wav_path wav_file file_path filepath",
        "file file_name filename",
        "clip recording",
    ],
    "label": [
        "label labels class target",
        "emotion emo command language lang category intent keyword digit",
    ],
    "speaker": ["speaker speaker_id spk spk_id spkid client_id", "actor actor_id subject"],
    "start": ["start start_time start_s start_sec start_seconds onset begin", "offset"],
    "end": ["end end_time end_s end_sec end_seconds stop"],
    "duration": ["duration length duration_s dur"],
    "id": ["id", "key", "utt_id utterance_id"],
    "fold": [],  # matched only through data.fold_column
    "channel": [],
    "split": ["split", "subset set partition"],
}
_TIME_PREFIX = "(seg|segment|event|utt|utterance)?(t|time|timestamp|sample)?"
_TIME_SUFFIX = f"(time|timestamp)?(in)?({'|'.join(UNIT_BY_WORD)})?"
# The lowest priority: regular expressions for a name's words, joined without separators.
_NAME_PATTERNS = {
    "audio": "(audio|wav|slice|sound)?(filename|filepath|fname)",
    "label": "(event|scene|class|emotion)label|classname",
    "speaker": f"({SPEAKER_WORDS})(id|name|code|no|num|number)?",
    "start": f"({_TIME_PREFIX}(start|begin|beg|onset|offset)|tmin|xmin){_TIME_SUFFIX}",
    "end": f"({_TIME_PREFIX}(end|stop|finish)|tmax|xmax){_TIME_SUFFIX}",
    "duration": f"(duration|length|dur){_TIME_SUFFIX}",
    "channel": "(audio)?(channel|chan|ch)(id|index|idx|no|number)?",
}
_SPEAKER_ATTRIBUTES = ("gender", "age", "accent", "accents")
RECOGNIZED_NAMES = {
    *_SPEAKER_ATTRIBUTES,
    *(alias for groups in _COLUMN_ALIASES.values() for group in groups for alias in group.split()),
}
_MAX_LISTED_COLUMNS = 30


def normalize_column_name(name: str) -> str:
    """Return `name` in snake case and without a unit: `Start Time (s)` becomes `start_time`."""
    without_unit = re.sub(r"[(\[](s|sec|seconds)[)\]]", "", name.lower())
    return re.sub(r"[\s\-./]+", "_", without_unit.strip())


def is_common_voice(column_names: Sequence[str]) -> bool:
    return {"client_id", "sentence"} <= set(map(normalize_column_name, column_names))


def is_speechbrain_csv(column_names: Sequence[str]) -> bool:
    return {"id", "wav", "start", "stop"} <= set(map(normalize_column_name, column_names))


def find_columns(field: str, column_names: Sequence[str], options: ReadingConfig) -> list[str]:
    """Return the `column_names` that match `field` with the highest priority.

    A name that is set in `options`, such as `label_column`, replaces the field's aliases.
    """
    configured_name = getattr(options, f"{field}_column", None)
    if configured_name in column_names:
        return [name for name in column_names if name == configured_name]
    if configured_name and (field, configured_name) != ("label", DIRECTORY_COLUMN):
        return _find_aliases([normalize_column_name(configured_name)], column_names)
    return _detect_columns(field, column_names, options)


def _find_aliases(groups: list[str], column_names: Sequence[str]) -> list[str]:
    for group in groups:
        aliases = group.split()
        if matches := [name for name in column_names if normalize_column_name(name) in aliases]:
            return matches
    return []


def _detect_columns(field: str, column_names: Sequence[str], options: ReadingConfig) -> list[str]:
    matches = _find_aliases(_COLUMN_ALIASES[field], column_names)
    if matches or options.is_legacy or field not in _NAME_PATTERNS:
        return matches
    pattern = _NAME_PATTERNS[field]
    matches = [name for name in column_names if re.fullmatch(pattern, "".join(split_words(name)))]
    # `offset` is a start only without an `onset`, and an id is preferred to a name.
    return [name for name in matches if not re.search("offset|name$", name.lower())] or matches


def match_columns(raw: RawManifest, manifest: StoragePath, context: ReadContext) -> dict[str, str]:
    """Return the name of the column in `raw` for each field that has one.

    `audio` is required. `label` is required if `context.labelled`, and otherwise ignored.
    `manifest` is the path for error messages.
    """
    column_names, options = raw.table.column_names, context.options
    name_by_field: dict[str, str] = {}
    for field in _COLUMN_ALIASES:
        if _is_disabled(field, raw, context):
            continue
        if field in column_names and (
            raw.has_canonical_names or (raw.has_embedded_audio and field == "audio")
        ):
            name_by_field[field] = field
            continue
        if raw.has_canonical_names and (context.is_legacy or not options.filename_pattern):
            continue
        if field in ("audio", "label"):
            matches = _match_required_field(field, raw, manifest, options)
        else:
            matches = _match_optional_field(field, raw, name_by_field, manifest, context)
        if len(matches) > 1:
            if field == "duration" and ("start" not in name_by_field or "end" in name_by_field):
                continue  # `duration` is used only to compute a missing `end`
            option = f"{field}_column"
            hint = f"Set data.{option} to one" if hasattr(options, option) else "Rename all but one"
            raise InputError(
                f"{manifest}: the {field} column is ambiguous: {format_names(matches)}. "
                f"{hint} of them."
            )
        if matches:
            name_by_field[field] = matches[0]
    return name_by_field


def _is_disabled(field: str, raw: RawManifest, context: ReadContext) -> bool:
    options = context.options
    if field == "label":
        return not context.labelled
    if context.is_legacy:  # `speaker_column: off` selected the default
        return field == "channel"
    if field == "split":
        return not reads_splits(context)
    if field in ("start", "end") and (raw.has_canonical_names or raw.is_event):
        return False  # the format defines them
    if field == "end" and options.start_column == OFF and not options.end_column:
        return True
    return getattr(options, f"{field}_column", None) == OFF


def _match_required_field(
    field: str, raw: RawManifest, manifest: StoragePath, options: ReadingConfig
) -> list[str]:
    column_names, option = raw.table.column_names, f"{field}_column"
    configured_name = getattr(options, option)
    matches = find_columns(field, column_names, options)
    if field == "label" and not matches:
        if raw.is_event and "start" not in column_names:
            return []  # no clip has an event
        if not configured_name:
            matches = _find_fallback_label_columns(column_names)
    if matches:
        return matches
    expected = f"column '{configured_name}'" if configured_name else f"recognized {field} column"
    message = f"{manifest} has no {expected}. {_format_choices(option, column_names)}"
    if field == "label" and not configured_name:
        message += " If the labels are in the file names, set data.filename_pattern."
    raise MissingColumnError(message, option)


def _match_optional_field(
    field: str,
    raw: RawManifest,
    name_by_field: dict[str, str],
    manifest: StoragePath,
    context: ReadContext,
) -> list[str]:
    table, options, option = raw.table, context.options, f"{field}_column"
    configured_name = getattr(options, option, None)
    if configured_name not in (None, OFF):
        if matches := find_columns(field, table.column_names, options):
            context.report.used_keys.add(option)
            return matches
        message = f"{manifest} has no column '{configured_name}'. "
        message += _format_choices(option, table.column_names)
        if field == "fold" and context.labelled:
            raise MissingColumnError(message, option)
        if not raw.is_listing and (context.labelled or field not in ("speaker", "fold")):
            context.report.errors_by_unused_key.setdefault(option, message)
    if context.is_legacy:
        matches = _detect_columns(field, table.column_names, options)
        return matches or _find_offset_column(field, table.column_names)
    # One column can be both the label and the speaker.
    used_names = {name for other, name in name_by_field.items() if other != "label"}
    names = [name for name in table.column_names if name not in used_names]
    if field == "split":
        names = [name for name in names if name != name_by_field.get("label")]
        return find_split_columns(table, ["split"] if raw.is_listing else names, options)
    matches = _detect_columns(field, names, options) or _find_offset_column(
        field, table.column_names
    )
    if field == "channel":  # not a YouTube channel, for example
        return [name for name in matches if has_channel_values(_get_column(table, name))]
    if field == "speaker":  # `patient` can be a diagnosis
        is_flag = matches and split_words(matches[0]) == ["patient"]
        return [] if is_flag and is_boolean(_get_column(table, matches[0])) else matches
    return matches


def _get_column(table: pa.Table, name: str) -> pa.ChunkedArray:
    """Return the first column called `name`. Unlike `table[name]`, this allows duplicates."""
    return table.column(table.column_names.index(name))


def _find_offset_column(field: str, column_names: Sequence[str]) -> list[str]:
    """Return `offset` as the `end` field if there is an `onset`. Alone, it is the start."""
    if field != "end":
        return []
    names = {normalize_column_name(name): name for name in column_names}
    offsets = [key for key in names if "offset" in key and key.replace("offset", "onset") in names]
    return [names["offset"]] if "offset" in offsets else [names[key] for key in offsets]


def _find_fallback_label_columns(column_names: Sequence[str]) -> list[str]:
    """Return the speaker attribute columns, or else `spk_id`, as candidates for the label.

    Returns none if there is an unrecognized column, which could be the label, except in Common
    Voice's format.
    """
    has_unrecognized_column = any(
        normalize_column_name(name) not in RECOGNIZED_NAMES for name in column_names if name
    )
    if has_unrecognized_column and not is_common_voice(column_names):
        return []
    matches = [name for name in column_names if normalize_column_name(name) in _SPEAKER_ATTRIBUTES]
    return matches or [name for name in column_names if normalize_column_name(name) == "spk_id"]


def _format_choices(option: str, column_names: Sequence[str]) -> str:
    return f"Set data.{option} to one of {format_names(column_names, _MAX_LISTED_COLUMNS)}."
