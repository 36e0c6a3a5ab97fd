"""Recognizes split names, such as `dev` for `valid`, and selects rows by split.

Readers put the corpus's own names in the `split` column, and `resolve_splits` then maps them.
"""

import re
from collections.abc import Collection, Iterable
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from raytrainer.config import OFF, ReadingConfig
from raytrainer.data.corpus import set_columns
from raytrainer.data.manifests.context import ReadContext, format_names
from raytrainer.data.manifests.values import map_values, split_words
from raytrainer.errors import InputError

_SPLIT_BY_ALIAS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("valid", "validation", "dev", "devel", "development", "val"), "valid"),
    **dict.fromkeys(("test", "testing", "eval"), "test"),
}
_SPLIT_BY_PHRASE = {  # `Training Set`, `devset`, `test_data`
    f"{alias}{separator}{noun}": split
    for alias, split in _SPLIT_BY_ALIAS.items()
    for separator in ("", " ", "_", "-")
    for noun in ("set", "data")
}
# Words that show that a name refers to a split. Such a name must be in `data.split_map`.
_SPLIT_BY_WORD = {
    **_SPLIT_BY_ALIAS,
    **dict.fromkeys(("trainset", "trainval", "trainlist", "trn"), "train"),
    **dict.fromkeys(("devset", "valset", "validset", "validate", "vallist"), "valid"),
    **dict.fromkeys(("evaluation", "evalset", "testset", "testlist", "tst"), "test"),
    **dict.fromkeys(("holdout", "heldout", "held"), "test"),
    **dict.fromkeys(("entrenamiento", "entraînement", "apprentissage", "treino"), "train"),
    **dict.fromkeys(("validierung", "validación", "validacion", "validação"), "valid"),
    **dict.fromkeys(("prueba", "teste", "测试", "测试集"), "test"),
    **dict.fromkeys(("训练", "训练集"), "train"),
    **dict.fromkeys(("验证", "验证集"), "valid"),
}
_MAX_WORDS_IN_SPLIT_NAME = 3
# RE2 syntax: a split name that is a word of a path's last component.
_FILE_NAME_PATTERN = rf"(?i)(?:^|[^a-z])(?P<name>{'|'.join(_SPLIT_BY_ALIAS)})[^a-z/][^/]*$"


def get_split_stem(file_name: str) -> str:
    """Return `file_name` without a suffix or shard number: `train` for `train-0-of-4.parquet`."""
    return re.sub(r"(-\d+-of-\d+[\w-]*)?\.\w+$", "", file_name, flags=re.IGNORECASE)


def get_split_map(options: ReadingConfig) -> dict[str, str | None]:
    """Return the split, or None to drop it, of each known lowercase name."""
    defaults = _SPLIT_BY_ALIAS if options.is_legacy else _SPLIT_BY_ALIAS | _SPLIT_BY_PHRASE
    return defaults | {name.lower(): split for name, split in options.split_map.items()}


def guess_split(name: str) -> str | None:
    """Return the split that the words of `name` suggest, such as `test` for `Test1`."""
    splits = {_SPLIT_BY_WORD[word] for word in split_words(name) if word in _SPLIT_BY_WORD}
    return splits.pop() if len(splits) == 1 else None


def is_split_like(name: str, options: ReadingConfig) -> bool:
    """Return whether the cell or directory `name` is in `data.split_map` or suggests a split."""
    if name.lower() in get_split_map(options):
        return True
    return len(split_words(name)) <= _MAX_WORDS_IN_SPLIT_NAME and guess_split(name) is not None


def has_several_splits(names: Iterable[str], options: ReadingConfig) -> bool:
    """Return whether `names` refer to at least two different splits."""
    split_map = get_split_map(options)
    split_names = [name for name in names if is_split_like(name, options)]
    return len({split_map.get(name.lower(), guess_split(name)) for name in split_names}) > 1


def reads_splits(context: ReadContext) -> bool:
    return context.labelled and context.options.split_column != OFF


def set_splits(rows: pa.Table, names: Any, origin: str, context: ReadContext) -> pa.Table:
    """Set the `split` column to `names`, a string or an array, which were read from `origin`."""
    context.report.split_origin = origin
    return set_columns(rows, split=pa.repeat(names, len(rows)) if isinstance(names, str) else names)


def infer_splits_from_file_names(rows: pa.Table, context: ReadContext) -> pa.Table:
    """Set the splits of `rows` if every file name has one, as `devel_0001.wav` does."""
    for paths in (rows["audio"][:1], rows["audio"]):  # the first row rules out most corpora
        matches = pc.extract_regex(paths, _FILE_NAME_PATTERN)
        if matches.null_count:
            return rows
    names = pc.struct_field(matches, "name")
    if not has_several_splits(names.unique().to_pylist(), context.options):
        return rows
    return set_splits(rows, names, "the names of its audio files", context)


def resolve_splits(rows: pa.Table, source_name: str, context: ReadContext) -> pa.Table:
    """Map the `split` column to train, valid and test, and drop rows as `data.split_map` says."""
    options, report = context.options, context.report
    if options.split_map and reads_splits(context):
        report.errors_by_unused_key["split_map"] = (
            f"data.split_map has {format_names(options.split_map)}, but {source_name} has no such "
            "split. Set data.split_column to the column that has these values."
        )
    if rows["split"].null_count == len(rows):
        return rows
    if context.is_legacy:  # the column has known names, and null for train
        return set_columns(rows, split=_map_aliases(rows["split"]))
    column = pc.fill_null(rows["split"], "")
    counts = {entry["values"]: entry["counts"] for entry in pc.value_counts(column).to_pylist()}
    split_map = get_split_map(options)
    is_mapped = any(name.lower() in map(str.lower, counts) for name in options.split_map)
    if unknown_names := [name for name in counts if name.lower() not in split_map]:
        if is_mapped or not are_one_split(counts):
            suggestions = _suggest_splits(counts, split_map, report.split_origin)
            example = ", ".join(f"'{name}': {suggestions[name]}" for name in unknown_names[:4])
            raise InputError(
                f"{source_name} is divided into splits by {report.split_origin}, but "
                f"{format_names([name or '(blank)' for name in unknown_names])} is not train, "
                "valid or test. Map each name to one of those, or to null to drop it, as in "
                f'"data.split_map={{{example}}}". If these are not splits, set '
                "data.split_column=off."
            )
        return set_columns(rows, split=pa.nulls(len(rows), pa.string()))
    if is_mapped:
        report.used_keys.add("split_map")
    splits = {name: split_map[name.lower()] for name in counts}
    parts = [f"'{name}' is {splits[name] or 'dropped'} ({counts[name]:,})" for name in counts]
    report.add_line(
        source_name, f"splits from {report.split_origin}: {format_names(parts, 12, '')}"
    )
    report.has_ignored_input |= None in splits.values()
    rows = set_columns(rows, split=map_values(column, splits, pa.string()))
    return rows.filter(pc.is_valid(rows["split"])) if None in splits.values() else rows


def _suggest_splits(
    counts: dict[str, int], split_map: dict[str, str | None], origin: str
) -> dict[str, str]:
    """Return an example value of `data.split_map` for each name in `counts`, its row counts."""
    splits = {name: split_map.get(name.lower(), guess_split(name)) for name in counts}
    unknown_names = [name for name in counts if not splits[name] and name.lower() not in split_map]
    if unknown_names and "train" not in splits.values():  # an example must not drop every row
        unknown_names.sort(key=counts.__getitem__, reverse=True)
        held_out_split = "valid" if guess_split(origin) == "valid" else "test"
        splits |= dict.fromkeys(unknown_names, held_out_split) | {unknown_names[0]: "train"}
        if len(unknown_names) > 2:
            splits[unknown_names[1]] = "valid"
    return {name: split or "null" for name, split in splits.items()}


def are_one_split(names: Collection[str]) -> bool:
    """Return whether `names` are parts of one split, as `train-clean` and `train-other` are."""
    guesses = set(map(guess_split, names))
    return len(names) == 1 or (len(guesses) == 1 and None not in guesses)


def _map_aliases(names: pa.ChunkedArray) -> pa.ChunkedArray:
    return map_values(pc.utf8_lower(names), _SPLIT_BY_ALIAS, pa.string())


def filter_legacy_splits(names: pa.ChunkedArray) -> pa.ChunkedArray:
    """Return `names` if all are split names, and otherwise nulls, as version 0.2.0 did."""
    return pa.nulls(len(names), pa.string()) if _map_aliases(names).null_count else names


def has_splits(rows: pa.Table) -> bool:
    """Return whether `rows` belong to more than one split."""
    return len(rows["split"].unique().drop_null()) > 1


def select_split(rows: pa.Table, split: str, source: Any) -> pa.Table:
    """Return the `rows` in `split`, or all of them if their `source` has no splits.

    Where there are splits, a row without one belongs to train.
    """
    if not has_splits(rows):
        return rows
    split_rows = rows.filter(pc.fill_null(pc.equal(rows["split"], split), split == "train"))
    if len(split_rows) == 0:
        source_name = source if isinstance(source, str) else "The table"
        raise InputError(
            f"{source_name} is divided into splits, but has no '{split}' split. "
            "Specify the path of a single split."
        )
    return split_rows
