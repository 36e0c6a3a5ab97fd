"""Finds a manifest's split column by its name or its content."""

import pyarrow as pa
import pyarrow.compute as pc

from raytrainer.config import ReadingConfig
from raytrainer.data.manifests.split_names import (
    are_one_split,
    get_split_map,
    guess_split,
    is_split_like,
)
from raytrainer.data.manifests.values import (
    FALSE_VALUES,
    cast_to_text,
    get_distinct_values,
    is_boolean,
    map_values,
    split_words,
)

_MAX_SPLIT_VALUES = 100
_TEXT_WORDS = {"text", "transcript", "transcription", "sentence", "word", "prompt"}
_FLAG_WORDS = {"is", "in", "for", "use", "used", "set", "out", "flag"}  # `in_test_set`
_SPLIT_ABBREVIATIONS = {"tr", "cv", "va", "dt", "te", "ts", "tt", "et"}


def find_split_columns(table: pa.Table, names: list[str], options: ReadingConfig) -> list[str]:
    """Return those of the columns `names` that assign the rows of `table` to splits.

    Several are returned only if they disagree.
    """
    columns: dict[str, pa.ChunkedArray] = {}
    constant_names = []
    for name, column in zip(table.column_names, table.columns, strict=True):
        values = get_distinct_values(column, _MAX_SPLIT_VALUES) if name in names else None
        if not values or not _is_split_column(name, column, values, options):
            continue
        if len(values) == 1 and name.lower() != "split":
            constant_names.append(name)
        elif not any(column.equals(other) for other in columns.values()):
            columns[name] = column
    # A validity flag or a numbered `set` has lower priority than a column of split names.
    certain_names = [
        name for name, column in columns.items() if not _is_uncertain(name, column, options)
    ]
    return certain_names or list(columns) or constant_names[:1]


def _is_uncertain(name: str, column: pa.ChunkedArray, options: ReadingConfig) -> bool:
    values = get_distinct_values(column, _MAX_SPLIT_VALUES) or []
    has_split_names = any(is_split_like(value, options) for value in values)
    return not has_split_names and set(split_words(name)) <= {"is", "valid", "set", "subset"}


def merge_split_flags(table: pa.Table) -> tuple[pa.Table, list[str]]:
    """Replace exclusive flags, such as `is_dev` and `is_test`, with a `split` column.

    Also returns their names. A row without a flag is for training, unless that has a flag too.
    """
    names = [name for name in table.column_names if _is_flag_name(name)]
    splits = list(map(guess_split, names))
    if len(names) < 2 or len(set(splits) - {None}) < len(names) or "split" in table.column_names:
        return table, []
    merged = pa.nulls(len(table), pa.string())
    for name, split in zip(names, splits, strict=True):
        if not is_boolean(table[name]):
            return table, []
        text = pc.utf8_lower(pc.fill_null(cast_to_text(table[name]), ""))
        is_set = pc.invert(pc.is_in(text, pa.array(FALSE_VALUES)))
        if pc.any(pc.and_(is_set, pc.is_valid(merged))).as_py():
            return table, []
        merged = pc.if_else(is_set, split, merged)
    merged = pc.fill_null(merged, "" if "train" in splits else "train")
    return table.drop_columns(names).append_column("split", merged), names


def convert_split_flags(
    text: pa.ChunkedArray, name: str, options: ReadingConfig
) -> pa.ChunkedArray:
    """Return split names for a boolean column such as `is_test`, and any other column unchanged.

    `is_train`, `is_valid` and `test` do not identify both splits, so they need `data.split_map`.
    """
    words = split_words(name)
    split_by_alias = get_split_map(options)
    subjects = [word for word in words if word not in _FLAG_WORDS]
    split = split_by_alias.get(subjects[0]) if len(subjects) == 1 else None
    if split in (None, "train") or len(words) == 1 or subjects == ["valid"]:
        return text
    values = get_distinct_values(text, _MAX_SPLIT_VALUES) or []
    if not is_boolean(text) or any(value.lower() in split_by_alias for value in values):
        return text
    splits = {value: "train" if value.lower() in FALSE_VALUES else split for value in values}
    return map_values(text, splits, pa.string())


def _is_flag_name(name: str) -> bool:
    subjects = set(split_words(name)) - _FLAG_WORDS
    return bool(subjects) and all(map(guess_split, subjects))


def _is_split_column(
    name: str, column: pa.ChunkedArray, values: list[str], options: ReadingConfig
) -> bool:
    """Judge by the `name` and the distinct `values` of `column`."""
    words = set(split_words(name))
    known_names = [value for value in values if value.lower() in get_split_map(options)]
    if words & _TEXT_WORDS or (are_one_split(values) and not known_names):
        return False
    if words & {"split", "partition"}:
        return True
    if _is_flag_name(name) and is_boolean(column):
        return True
    if "tr" in (lowercase := set(map(str.lower, values))) and lowercase <= _SPLIT_ABBREVIATIONS:
        return True
    split_names = [value for value in values if is_split_like(value, options)]
    if words in ({"set"}, {"subset"}):
        return bool(split_names) or set(values) <= {"0", "1", "2", "3"}
    if len(values) == len(column):  # ids, such as `train_1`
        split_names = known_names
    return 2 * sum(not value.isdigit() for value in split_names) >= sum(map(bool, values)) > 0
