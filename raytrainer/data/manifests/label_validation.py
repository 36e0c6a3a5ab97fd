"""Rejects label columns that do not hold one class per clip: ratings, lists and raters' votes."""

import re
from collections import Counter

import pyarrow as pa
import pyarrow.compute as pc

from raytrainer.config import ReadingConfig
from raytrainer.data.corpus import format_origin, set_columns
from raytrainer.data.labels import apply_label_map, normalize_label
from raytrainer.data.manifests.context import format_names
from raytrainer.data.manifests.number_parsing import parse_numbers
from raytrainer.data.manifests.values import has_repeats, map_values, split_words
from raytrainer.errors import InputError
from raytrainer.storage import StoragePath

MULTILABEL_HINT = (
    "Several labels per clip need a multilabel target, which is not supported yet. Keep one label "
    "per clip, or choose another column with data.label_column."
)
_MAX_RATING_CLASSES = 11  # a scale from 0 to 10
_RATING_WORDS = {"rating", "score", "mos", "age", "valence", "arousal", "dominance", "activation"}
_JSON_PATTERN = re.compile(r"""\[\s*(["'{\[\d].*|.*,.*)?\]|\{.*:.*\}""", re.DOTALL)
_CLIP_KEYS = ["audio", "start", "end", "channel", "split", "fold"]


def validate_label_values(
    labels: pa.ChunkedArray, name: str, manifest: StoragePath, options: ReadingConfig
) -> None:
    """Raise `InputError` unless the column `name` has classes. Keys of `label_map` are classes."""
    mapped_labels = set(map(normalize_label, options.label_map))
    all_values = labels.unique().drop_null().to_pylist()
    values = [value for value in all_values if normalize_label(value) not in mapped_labels]
    prefix = f"{manifest}: the label column '{name}' has"
    if json_values := [value for value in values if _JSON_PATTERN.fullmatch(value)]:
        raise InputError(
            f"{prefix} a list or a JSON object: {format_names(json_values, 1)}. "
            f"{MULTILABEL_HINT} For regions from Label Studio, use its JSON export and "
            "`task: frame`."
        )
    if placeholders := _find_placeholders(values):
        raise InputError(
            f"{prefix} {format_names(placeholders)}, which marks a missing label. To drop those "
            f"rows, set \"data.label_map={{'{placeholders[0]}': null}}\". To keep them as a class, "
            "map it to a name."
        )
    if combinations := _find_combinations(values, all_values):
        raise InputError(
            f"{prefix} lists of labels: {format_names(combinations, 3)}. {MULTILABEL_HINT} To "
            "make each combination a class, or to drop it, list it in data.label_map."
        )
    if _are_ratings(values, name, len(labels)):
        raise InputError(
            f"{prefix} {len(values):,} different numbers, such as {format_names(values[:3])}. "
            "They need a regression target, which is not supported yet. Bin them into classes, "
            "or choose another column with data.label_column. If they are class names, list them "
            "in data.label_map."
        )


def _find_placeholders(values: list[str]) -> list[str]:
    """Return the `values` that mark missing labels. `nan` and `n/a` do so only among numbers."""
    texts = [value for value in values if not re.fullmatch(r"-?\d+(\.\d+)?", value)]
    if len(texts) == 1 and len(values) > 2 and texts[0].lower() in ("nan", "n/a"):
        return texts
    return [value for value in texts if value in ("?", "#N/A", "<NA>")]


def _find_combinations(values: list[str], all_values: list[str]) -> list[str]:
    """Return the `values` whose parts recur. Those of `Male speech, man speaking` do not."""
    parts_by_value = {
        value: {normalize_label(part) for part in re.split(r"[;|]|(?<!\d),|,(?!\d)", value)} - {""}
        for value in all_values
    }
    for value in all_values:  # "1,5" is a decimal number, but "1,5,7" is a list, and "1,2" may be
        parts = set(value.split(","))
        is_pair = re.fullmatch(r"\d+,(?!5$)\d+", value) and parts <= parts_by_value.keys()
        if is_pair or re.fullmatch(r"\d+(,\d+){2,}", value):
            parts_by_value[value] = parts
    single_labels = {part for parts in parts_by_value.values() if len(parts) == 1 for part in parts}
    counts = Counter(part for parts in parts_by_value.values() for part in parts)
    return [
        value
        for value in values
        if len(parts := parts_by_value[value]) > 1
        and (parts & single_labels or all(counts[part] > 1 for part in parts))
    ]


def _are_ratings(values: list[str], name: str, row_count: int) -> bool:
    numbers = parse_numbers(pa.chunked_array([values], pa.string()), False).drop_null()
    if len(numbers) < max(0.8 * len(values), 1):  # the others may be `NA` or `unknown`
        return False
    has_many = len(numbers) > _MAX_RATING_CLASSES
    if pc.all(pc.equal(numbers, pc.floor(numbers))).as_py():  # class or speaker ids
        return has_many and bool(_RATING_WORDS & set(split_words(name)))
    return has_many or len(numbers) > max(row_count / 2, 5)


def require_one_label_per_clip(
    rows: pa.Table, rater_column: str | None, options: ReadingConfig
) -> None:
    """Raise `InputError` if a clip has rows with different labels, or rows of several raters.

    Identical rows without a `rater_column` are allowed: they oversample a clip.
    """
    if not has_repeats(rows["audio"]):
        return
    rows = apply_label_map(rows, options.label_map, background=None)
    rows = rows.filter(pc.and_(pc.is_valid(rows["label"]), pc.is_valid(rows["audio"])))
    keys = {label: normalize_label(label) for label in rows["label"].unique().to_pylist()}
    votes = set_columns(
        rows.select(_CLIP_KEYS),
        vote=map_values(rows["label"], keys, pa.string()),
        index=pa.arange(0, len(rows)),
    )
    clips = votes.group_by(_CLIP_KEYS, use_threads=False).aggregate(
        [("vote", "count" if rater_column else "count_distinct"), ("index", "list")]
    )
    vote_counts = clips["vote_count" if rater_column else "vote_count_distinct"]
    index = pc.index(pc.greater(vote_counts, 1), True).as_py()
    if index < 0:
        return
    clip_rows = rows.take(clips["index_list"][index].as_py()[:1000]).to_pylist()
    labels = dict.fromkeys(row["label"] for row in clip_rows)
    raters = f" (the column '{rater_column}')" if rater_column else ""
    raise InputError(
        f"{format_origin(clip_rows[0])}: {clip_rows[0]['audio']} has several rows, with the labels "
        f"{format_names(labels)}. Votes of several raters{raters} need a distribution target, and "
        "several tags need a multilabel target; neither is supported yet. Keep one row per clip, "
        "such as the majority label. If the rows are different parts of the file, set "
        "data.start_column and data.end_column."
    )
